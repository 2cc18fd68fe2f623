//! The credentials that a request can bring: listed keys, a verified one, and tokens.
//!
//! The holders with one number have one tenant, and number 0 has the plan `gold`.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use futures_util::FutureExt;
use jsonwebtoken::{EncodingKey, Header};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::rule::{Key, Rule, Tier};
use crate::engine::tests::{Call, build, call};
use crate::engine::{AuthService, EngineState, KeyService, Refusal, Who};
use crate::policy::{ApiKey, AuthResponse, SignIn};
use crate::store::tests::START;

pub const SECRET: &str = "0123456789abcdef0123456789abcdef";
const VERIFY: &str = "verify: { url: 'http://127.0.0.1:1', cache: 1h }";

/// It vouches for `k2`, which is the only key that is not listed.
pub fn key_service() -> KeyService {
    Arc::new(|_| {
        let key = ApiKey::from_json(br#"{"id":"k2","tenant":"t2"}"#);
        std::future::ready(key.map(|key| key.map(Arc::new))).boxed()
    })
}

/// The header that the sign-on service takes as a session.
pub const SESSION: &str = "x-session";

/// It lets in each request that has a session, and names no user.
pub fn auth_service() -> AuthService {
    Arc::new(|auth, request| {
        let result = if request.head.headers.contains_key(SESSION) {
            Ok(SignIn {
                auth,
                ..SignIn::default()
            })
        } else {
            Err(Refusal::NotSignedIn(Arc::new(AuthResponse {
                status: 403,
                headers: Vec::new(),
                body: Default::default(),
            })))
        };
        std::future::ready(result).boxed()
    })
}

static TOKENS: LazyLock<[String; 3]> = LazyLock::new(|| {
    [0, 1, 2].map(|number| {
        let plan = if number == 0 { "gold" } else { "plain" };
        let claims = json!({ "sub": format!("u{number}"), "org": format!("t{number}"), "plan": plan, "exp": u32::MAX });
        jsonwebtoken::encode(&Header::default(), &claims, &EncodingKey::from_secret(SECRET.as_bytes()).unwrap()).unwrap()
    })
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Nobody,
    Key(usize),
    Token(usize),
}

impl Holder {
    pub fn any(random: &mut Rng) -> Holder {
        let number = random.usize(..3);
        random
            .choice([
                Holder::Nobody,
                Holder::Key(number),
                Holder::Key(number),
                Holder::Token(number),
                Holder::Token(number),
            ])
            .unwrap()
    }

    pub(in crate::engine::tests) fn sign(self, request: Call) -> Call {
        match self {
            Holder::Nobody => request,
            Holder::Key(number) => request.header("x-api-key", &format!("k{number}")),
            Holder::Token(number) => {
                request.header("authorization", &format!("Bearer {}", TOKENS[number]))
            }
        }
    }

    /// Its name under one of the keys that are of an identity.
    pub fn name(self, key: Key) -> Option<Who> {
        match (key, self) {
            (Key::Api, Holder::Key(number)) => Some(Who::ApiKey(format!("k{number}"))),
            (Key::User, Holder::Token(number)) => Some(Who::User(format!("u{number}"))),
            (Key::Tenant, Holder::Key(number) | Holder::Token(number)) => {
                Some(Who::Tenant(format!("t{number}")))
            }
            _ => None,
        }
    }

    /// What the file gives it in `rule`.
    pub fn tier(self, rule: &Rule) -> Option<Tier> {
        match self {
            Holder::Key(0) | Holder::Token(0) => rule.gold,
            Holder::Key(1) => rule.own,
            _ => None,
        }
    }
}

pub fn yaml(rules: &[Rule]) -> String {
    let own = |rule: &Rule| Some(format!("{}: {}, ", rule.name, rule.own?.yaml(rule)));
    let own: String = rules.iter().filter_map(own).collect();
    let [first, second] = ["k0", "k1"].map(|key| hex::encode(Sha256::digest(key)));
    format!(
        "jwt: {{ secret: {SECRET}, claims: {{ tenant: org, plan: plan }} }}
api_keys:
  from: header.X-API-Key
  {VERIFY}
  keys:
    k0: {{ sha256: '{first}', tenant: t0, plan: gold }}
    k1: {{ sha256: '{second}', tenant: t1, limits: {{ {own} }} }}"
    )
}

/// Has `k2` verified where no limit is. Its first check would be held against its address, by the
/// real clock.
pub async fn introduce(state: Arc<EngineState>) {
    let mut engine = build(&format!("api_keys: {{ {VERIFY} }}"), state, None, START);
    engine.key_service = Some(key_service());
    let request = Holder::Key(2).sign(call("GET /"));
    request
        .advance(&mut crate::engine::tests::Flight::new(&engine), START)
        .await;
    assert_eq!(engine.state.verified.count(), 1);
}
