//! One order for one host: its validation, and then the issue and download of the certificate.

use std::time::Duration;

use instant_acme::{
    AuthorizationStatus, ChallengeStatus, ChallengeType, Error, OrderStatus, RetryPolicy,
};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};

use super::errors::{Retries, other};
use super::stored_records::{CertificateRecord, Challenge};

/// How an order's status is polled.
const POLLING: RetryPolicy = RetryPolicy::new()
    .initial_delay(Duration::from_millis(200))
    .backoff(1.5)
    .timeout(Duration::from_secs(90));

const NOT_OFFERED: &str = "the authority does not offer this kind of challenge";

/// An order that the authority has accepted.
pub struct Order {
    order: instant_acme::Order,
    host: String,
}

impl Order {
    pub fn new(order: instant_acme::Order, host: &str) -> Order {
        Order {
            order,
            host: host.to_owned(),
        }
    }

    pub fn url(&self) -> &str {
        self.order.url()
    }

    /// The challenge to answer. `None` if the authority remembers an earlier validation.
    pub async fn challenge(&mut self, kind: &ChallengeType) -> Result<Option<Challenge>, Error> {
        let mut retries = Retries::default();
        loop {
            match self.try_challenge(kind).await {
                Err(error) => retries.wait_after(error).await?,
                done => return done,
            }
        }
    }

    async fn try_challenge(&mut self, kind: &ChallengeType) -> Result<Option<Challenge>, Error> {
        if let Some(mut authorization) = self.order.authorizations().next().await.transpose()?
            && authorization.status == AuthorizationStatus::Pending
        {
            let offered = authorization.challenge(kind.clone());
            let offered = offered.ok_or_else(|| other(NOT_OFFERED))?;
            return Ok(Some(Challenge {
                host: self.host.clone(),
                token: offered.token.clone(),
                proof: offered.key_authorization().as_str().to_owned(),
            }));
        }
        Ok(None)
    }

    /// Has the authority check the challenge, which the listeners must be answering by now.
    pub async fn validate(&mut self, kind: &ChallengeType) -> Result<(), Error> {
        let mut retries = Retries::default();
        loop {
            match self.try_validate(kind).await {
                Err(error) => retries.wait_after(error).await?,
                done => return done,
            }
        }
    }

    async fn try_validate(&mut self, kind: &ChallengeType) -> Result<(), Error> {
        // An earlier try may have started the validation, even if its response was lost.
        if let Some(mut authorization) = self.order.authorizations().next().await.transpose()?
            && authorization.refresh().await?.status == AuthorizationStatus::Pending
            && (authorization.challenges.iter())
                .all(|challenge| challenge.status == ChallengeStatus::Pending)
        {
            let offered = authorization.challenge(kind.clone());
            let mut offered = offered.ok_or_else(|| other(NOT_OFFERED))?;
            offered.set_ready().await?;
        }
        match self.order.poll_ready(&POLLING).await? {
            OrderStatus::Ready => Ok(()),
            _ => Err(self.cause_of_failure().await),
        }
    }

    /// The order only says that it is invalid. Its challenge says why.
    async fn cause_of_failure(&mut self) -> Error {
        if let Some(Ok(mut authorization)) = self.order.authorizations().next().await
            && let Ok(state) = authorization.refresh().await
            && let Some(problem) = state
                .challenges
                .iter()
                .find_map(|challenge| challenge.error.clone())
        {
            return Error::Api(problem);
        }
        other("the authority has refused the order")
    }

    /// Has the authority issue a certificate for `key`, unless it already has, and downloads it.
    pub async fn finish(&mut self, key: &str) -> Result<CertificateRecord, Error> {
        let mut retries = Retries::default();
        loop {
            match self.try_finish(key).await {
                Err(error) => retries.wait_after(error).await?,
                done => return done,
            }
        }
    }

    async fn try_finish(&mut self, key: &str) -> Result<CertificateRecord, Error> {
        if self.order.refresh().await?.status == OrderStatus::Ready {
            let request = signing_request(&self.host, key).map_err(key_error)?;
            self.order.finalize_csr(&request).await?;
        }
        Ok(CertificateRecord {
            chain: self.order.poll_certificate(&POLLING).await?,
            key: key.to_owned(),
        })
    }
}

/// A new private key for a certificate, in PEM.
pub fn generate_key() -> Result<String, Error> {
    Ok(KeyPair::generate().map_err(key_error)?.serialize_pem())
}

fn signing_request(host: &str, key: &str) -> Result<Vec<u8>, rcgen::Error> {
    let mut params = CertificateParams::new([host.to_owned()])?;
    params.distinguished_name = DistinguishedName::new();
    let request = params.serialize_request(&KeyPair::from_pem(key)?)?;
    Ok(request.der().to_vec())
}

fn key_error(error: rcgen::Error) -> Error {
    Error::Other(Box::new(error))
}
