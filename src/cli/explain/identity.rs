//! The part of `explain` that says who a request is from.

use super::report::Explanation;
use crate::cli::block_on;
use crate::clock;
use crate::gateway::{fetch_keys, key_service};
use crate::policy::SignIn;
use crate::policy::{Claims, Credential, Identity, Jwt, Policy, Value};
use crate::request::basic_credentials;
use crate::request::{Head, Invalid, Request, Source, Via};
use std::net::IpAddr;

impl Explanation {
    pub(super) fn find_client(&mut self, policy: &Policy, head: &Head<'_>, peer: IpAddr) -> IpAddr {
        let (ip, via) = policy.client_ip.resolve(peer, head.headers);
        let header = &policy.client_ip.header;
        self.client = Value::Network(policy.client_ip.client(ip)).to_string();
        self.client_reason = match via {
            Via::Peer if head.headers.contains_key(header) => {
                format!("the peer; {header} is ignored, since the peer is no trusted proxy")
            }
            Via::Peer => "the peer".to_owned(),
            Via::TrustedPeer => {
                format!("the peer, a trusted proxy that named no client in {header}")
            }
            Via::Header => format!("from {header}, since the peer {peer} is a trusted proxy"),
        };
        ip
    }

    pub(super) fn identify<'p>(
        &mut self,
        policy: &'p Policy,
        request: &Request<'_>,
    ) -> Result<Identity<'p>, Invalid> {
        let mut identity = Identity::default();
        if let Some(keys) = &policy.api_keys {
            let wall = clock::wall_now();
            let places = policy.key_places(keys, request);
            identity.key = keys.find(places, request, wall)?;
            for (verify, sha256) in keys
                .verify
                .iter()
                .cycle()
                .zip(keys.unlisted(places, request)?)
            {
                if identity.listed().is_none() {
                    let verdict = block_on(key_service(verify, policy)(sha256)).unwrap_or(Ok(None));
                    let key = verdict.map_err(|cause| {
                        Invalid::new(503, format!("the API key cannot be checked: {cause}"))
                    })?;
                    identity.key = key
                        .filter(|key| !key.has_expired(wall))
                        .map(Credential::Verified)
                        .unwrap_or_default();
                }
            }
        }
        if let Some(jwt) = &policy.jwt {
            identity.claims = self.verify(jwt, request)?;
        }
        if identity.api_key().is_none() && identity.claims.is_none() {
            let mut places = policy.api_keys.iter().flat_map(|keys| &keys.from);
            let filled = places.find(|place| matches!(place.value(request), Ok(Some(_))));
            self.unlisted_in = filled.map(ToString::to_string);
        }
        self.note_names(&identity);
        Ok(identity)
    }

    pub(super) fn note_names(&mut self, identity: &Identity<'_>) {
        self.api_key = identity.api_key().map(str::to_owned);
        self.user = identity.user().map(str::to_owned);
        self.tenant = identity.tenant().map(str::to_owned);
        self.plan = identity.plan().map(str::to_owned);
    }

    /// Goes on as if the client had signed in. No service is asked, and no password is checked.
    pub(super) fn assume_sign_in(
        &mut self,
        policy: &Policy,
        auth: usize,
        request: &Request<'_>,
        identity: &mut Identity<'_>,
    ) {
        let user = basic_credentials(request.head.headers)
            .map(|(name, _)| String::from_utf8_lossy(&name).into_owned());
        identity.sign_in = Some(
            SignIn {
                auth,
                user,
                ..SignIn::default()
            }
            .into(),
        );
        self.user = identity.user().map(str::to_owned);
        self.auth = Some(policy.auth[auth].name.clone());
    }

    fn verify(
        &mut self,
        jwt: &Jwt,
        request: &Request<'_>,
    ) -> Result<Option<std::sync::Arc<Claims>>, Invalid> {
        let Some(token) = Source::Bearer.value(request)? else {
            return Ok(None);
        };
        let keys = jwt.url.as_ref().map_or(Some(jwt.keys.clone()), |url| {
            block_on(fetch_keys(url)).ok().flatten()
        });
        let claims = keys
            .ok_or_else(|| "the JWKS could not be fetched".to_owned())
            .and_then(|keys| {
                jwt.inspect(&token, &keys, clock::now())
                    .and_then(|token| token.verify())
                    .map_err(|rejection| rejection.to_string())
            });
        Ok(claims
            .map_err(|cause| self.token_error = Some(cause))
            .ok()
            .map(Into::into))
    }
}
