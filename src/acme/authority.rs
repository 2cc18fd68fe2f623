//! The conversation with the authority: an account, one order, and when to renew.

use std::time::Duration;

use instant_acme::{
    AuthorizationStatus, CertificateIdentifier, ChallengeType, Error, ExternalAccountKey,
    Identifier, NewAccount, NewOrder, Order, OrderStatus, RetryPolicy,
};
use x509_parser::extensions::ParsedExtension;

use super::Account;
use super::records::{AccountRecord, CertificateRecord, Challenge};
use super::transport::Transport;
use crate::limit::Time;
use crate::wire::Certificate;

/// How the authority's progress is asked for.
const POLLING: RetryPolicy = RetryPolicy::new()
    .initial_delay(Duration::from_millis(200))
    .backoff(1.5)
    .timeout(Duration::from_secs(90));

/// An account that has been opened.
pub struct Authority(instant_acme::Account);

/// When the authority wants a certificate to be renewed (RFC 9773). Times are by the wall clock.
pub struct Advice {
    pub window: (Time, Time),
    pub ask_again_after: Duration,
}

/// An order that has been placed.
pub struct Placed {
    order: Order,
    kind: ChallengeType,
    /// `None` if the authority remembers an earlier proof.
    pub challenge: Option<Challenge>,
}

impl Authority {
    pub async fn register(account: &Account) -> Result<(Authority, AccountRecord), Error> {
        let contact = contact(account);
        let contacts = Vec::from_iter(contact.as_deref());
        let new = NewAccount {
            contact: &contacts,
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let external = account
            .external
            .as_ref()
            .map(|external| ExternalAccountKey::new(external.key_id.clone(), &external.hmac_key));
        let builder = instant_acme::Account::builder_with_http(Transport::to(account));
        let (opened, credentials) = builder
            .create(&new, account.directory.clone(), external.as_ref())
            .await?;
        let record = AccountRecord {
            credentials: serde_json::to_value(credentials)?,
            email: account.email.clone(),
        };
        Ok((Authority(opened), record))
    }

    pub async fn resume(account: &Account, record: &AccountRecord) -> Result<Authority, Error> {
        // The crate reads some fields only from text.
        let credentials = serde_json::from_str(&record.credentials.to_string())?;
        let builder = instant_acme::Account::builder_with_http(Transport::to(account));
        Ok(Authority(builder.from_credentials(credentials).await?))
    }

    pub async fn tell_contact(&self, account: &Account) -> Result<(), Error> {
        self.0
            .update_contacts(&Vec::from_iter(contact(account).as_deref()))
            .await
    }

    /// `replaces` lets the authority exempt a renewal from its rate limits.
    pub async fn place(
        &self,
        host: &str,
        kind: ChallengeType,
        replaces: Option<&Certificate>,
    ) -> Result<Placed, Error> {
        let identifiers = [Identifier::Dns(host.to_owned())];
        let mut new = NewOrder::new(&identifiers);
        if let Some(id) = replaces.and_then(identifier) {
            new = new.replaces(id);
        }
        let mut order = self.0.new_order(&new).await?;
        let mut challenge = None;
        if let Some(mut authorization) = order.authorizations().next().await.transpose()?
            && authorization.status == AuthorizationStatus::Pending
        {
            let offered = authorization.challenge(kind.clone()).ok_or(NOT_OFFERED)?;
            challenge = Some(Challenge {
                host: host.to_owned(),
                token: offered.token.clone(),
                proof: offered.key_authorization().as_str().to_owned(),
            });
        }
        Ok(Placed {
            order,
            kind,
            challenge,
        })
    }

    pub async fn advice(&self, certificate: &Certificate) -> Result<Advice, Error> {
        let id = identifier(certificate)
            .ok_or(Error::Unsupported("a certificate without a key identifier"))?;
        let (info, ask_again_after) = self.0.renewal_info(&id).await?;
        let window = info.suggested_window;
        let [start, end] = [window.start, window.end]
            .map(|time| Time::from_micros(time.unix_timestamp().max(0) as u64 * 1_000_000));
        Ok(Advice {
            window: (start, end),
            ask_again_after,
        })
    }
}

const NOT_OFFERED: &str = "the authority does not offer this kind of challenge";

impl Placed {
    /// Has the authority check the challenge, which must be on show by now, and issue.
    pub async fn complete(mut self) -> Result<CertificateRecord, Error> {
        if self.challenge.is_some()
            && let Some(mut authorization) = self.order.authorizations().next().await.transpose()?
        {
            authorization
                .challenge(self.kind.clone())
                .ok_or(NOT_OFFERED)?
                .set_ready()
                .await?;
        }
        if self.order.poll_ready(&POLLING).await? != OrderStatus::Ready {
            return Err(self.cause_of_failure().await);
        }
        let key = self.order.finalize().await?;
        let chain = self.order.poll_certificate(&POLLING).await?;
        Ok(CertificateRecord { chain, key })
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
        Error::Str("the authority has refused the order")
    }
}

/// Whether the authority no longer has the account.
pub fn is_account_gone(error: &Error) -> bool {
    matches!(error, Error::Api(problem) if problem.r#type.as_deref() == Some("urn:ietf:params:acme:error:accountDoesNotExist"))
}

fn contact(account: &Account) -> Option<String> {
    account
        .email
        .as_ref()
        .map(|email| format!("mailto:{email}"))
}

fn identifier(certificate: &Certificate) -> Option<CertificateIdentifier<'static>> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate.key.cert.first()?).ok()?;
    let issuer =
        parsed
            .extensions()
            .iter()
            .find_map(|extension| match extension.parsed_extension() {
                ParsedExtension::AuthorityKeyIdentifier(id) => id.key_identifier.as_ref(),
                _ => None,
            })?;
    Some(CertificateIdentifier::new(issuer.0.into(), parsed.raw_serial().into()).into_owned())
}
