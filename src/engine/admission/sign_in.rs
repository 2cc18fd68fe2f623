//! The stage in which a client signs in, by a password or by a service.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, HeaderValue};

use super::{Admission, Pass};
use crate::clock;
use crate::engine::identity::identify;
use crate::engine::login::client::LoginClient;
use crate::engine::refusal::Stop;
use crate::engine::{LoginAttempt, Refusal};
use crate::fair_cap::Cap;
use crate::limit::Time;
use crate::policy::{
    AuthKind, AuthResponse, BasicAuth, LoginResult, PasswordHash, SignIn, UpstreamResponse,
};
use crate::request::{Request, basic_credentials};

/// Asks the service of the `auth` at an index about a request.
pub type AuthService =
    Arc<dyn Fn(usize, &Request<'_>) -> BoxFuture<'static, Result<SignIn, Refusal>> + Send + Sync>;

/// How a request signs in, in a test of the policy.
pub struct AssumedSignIn {
    /// The user as whom it succeeds. Without one, its credentials are checked as usual.
    pub user: Option<String>,
}

impl<'e> Admission<'e> {
    pub fn assume(&mut self, sign_in: AssumedSignIn) {
        self.assumed = Some(Box::new(sign_in));
    }

    /// Signs the client in by the `auth` at index `auth`. Routes and limits may depend on its user, so the
    /// request is then routed again.
    pub(super) async fn sign_in(
        &mut self,
        request: &Request<'_>,
        auth: usize,
        now: Time,
    ) -> Result<Pass, Stop> {
        self.charges.commit_address(now);
        self.charges.give_back_unpaid(now).await;
        self.leave_queues();
        let (engine, began) = (self.engine, clock::now());
        let entry = &engine.policy.auth[auth];
        let assumed_user = self
            .assumed
            .as_ref()
            .and_then(|assumed| assumed.user.clone());
        let sign_in = match (&entry.kind, &engine.auth_service) {
            _ if assumed_user.is_some() => SignIn {
                auth,
                user: assumed_user,
                ..SignIn::default()
            },
            _ if self
                .recorded
                .as_ref()
                .is_some_and(|line| line.was_unauthorized) =>
            {
                return Err(ask_for_password(&entry.name).into());
            }
            // A log has no credentials, so any other line is taken to have signed in as the user that it names.
            _ if self.recorded.is_some() => SignIn {
                auth,
                ..SignIn::default()
            },
            (AuthKind::Basic(basic), _) => {
                let user = self.check_password(request, basic, now).await?;
                let user = Some(user.ok_or_else(|| ask_for_password(&entry.name))?);
                SignIn {
                    auth,
                    user,
                    ..SignIn::default()
                }
            }
            (AuthKind::Forward(_), Some(service)) => service(auth, request).await?,
            (AuthKind::Forward(_), None) => return Err(Refusal::SignInDown.into()),
        };
        self.info.identity.sign_in = Some(Arc::new(sign_in));
        self.pipeline = identify::pipeline(engine, request, &mut self.info, now)?;
        self.info.is_llm = self.pipeline.llm().is_some();
        if self.recorded.is_some() {
            self.pipeline = self.pipeline.clone().without_body();
            return Ok(Pass::Again(now));
        }
        // A test's clock does not follow the real one.
        if self.assumed.is_some() {
            return Ok(Pass::Again(now));
        }
        Ok(Pass::Again(now + clock::now().since(began)))
    }

    /// The user whose password the request has. `None` if it has none, or a wrong one.
    ///
    /// A right password also needs room in the budgets. Otherwise a client that is locked out could go on
    /// guessing, and tell the right one by its response.
    async fn check_password(
        &mut self,
        request: &Request<'_>,
        basic: &'e BasicAuth,
        now: Time,
    ) -> Result<Option<String>, Stop> {
        let (engine, found) = (self.engine, self.pipeline.found);
        let context = engine.policy.context(request, &self.info.identity, found);
        let guess = basic.login.guess(&context, false).ok().flatten();
        let Some(((name, password), mut guess)) =
            basic_credentials(request.head.headers).zip(guess)
        else {
            return Ok(None);
        };
        let user = str::from_utf8(&name)
            .ok()
            .and_then(|name| basic.users.get_key_value(name));
        let hash = user.map(|(_, hash)| hash);
        let stored = hash.map_or(&[][..], PasswordHash::as_bytes);
        // A password that was wrong is no repeat once the file has another hash.
        guess
            .password
            .iter_mut()
            .for_each(|parts| parts.push(stored.to_vec()));
        let digest = u128::from_le_bytes(engine.secret.sign(&[b"basic", &name, stored, &password]));
        let address = engine.policy.client_ip.id(request.ip);
        let turn = engine.state.passwords.take_turn(digest, address).await;
        let _turn = turn.ok_or(Refusal::Full(Cap::SignIns))?;

        let client =
            LoginClient::of(engine, found.route, &basic.login, request, guess, now).await?;
        if client.is_repeat {
            return Ok(None);
        }
        let start = self.charges.judged().len();
        self.login_clients.push(client);
        self.info.logins.push(LoginAttempt {
            route: found.route,
            result: None,
        });
        let taken = self.take_budgets(request, found.route, now).await;
        // The route may also have a login of its own, which must not see this attempt.
        self.info.logins.clear();
        let client = self.login_clients.pop();
        taken?;
        let is_known = self
            .info
            .attempt
            .take()
            .is_some_and(|attempt| attempt.known_as.is_some());

        let is_right = match hash {
            Some(hash) => {
                engine
                    .state
                    .passwords
                    .check(digest, hash, password, is_known)
                    .await
            }
            None => Some(false),
        };
        let (is_right, client) = is_right.zip(client).ok_or(Refusal::SignInDown)?;
        let status = if is_right { 200 } else { 401 };
        let result = client.judge(&UpstreamResponse::new(status, &HeaderMap::new()), now);
        self.charges
            .settle_from(start, result == LoginResult::Failure, now)
            .await;
        if is_right {
            self.info.account_digest = None;
            if !is_known {
                client.make_known(request.head.scheme, now).await;
            }
        }
        Ok(user.filter(|_| is_right).map(|(name, _)| name.clone()))
    }
}

fn ask_for_password(realm: &str) -> Refusal {
    let challenge = HeaderValue::try_from(format!("Basic realm=\"{realm}\", charset=\"UTF-8\""));
    Refusal::NotSignedIn(Arc::new(AuthResponse {
        status: 401,
        headers: challenge
            .into_iter()
            .map(|value| (WWW_AUTHENTICATE, value))
            .collect(),
        body: Bytes::new(),
    }))
}
