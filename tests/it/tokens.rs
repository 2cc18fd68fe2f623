//! Identity from a JWT.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};

use crate::assert_has;
use crate::support::*;

const SECRET: &str = "0123456789abcdef0123456789abcdef";
const LATER: u64 = 4_000_000_000;

fn signed_with(secret: &[u8], claims: &Value) -> String {
    jsonwebtoken::encode(
        &Header::new(Algorithm::HS256),
        claims,
        &EncodingKey::from_secret(secret).unwrap(),
    )
    .unwrap()
}

fn bearing(token: &str) -> Request {
    get("/").header("Authorization", format!("Bearer {token}"))
}

/// A JWKS with one new ES256 key, and a token that it verifies.
fn issuer(kid: &str) -> (Value, String) {
    let (algorithm, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
    let key = EcdsaKeyPair::from_pkcs8(
        algorithm,
        EcdsaKeyPair::generate_pkcs8(algorithm, &random)
            .unwrap()
            .as_ref(),
        &random,
    )
    .unwrap();
    let (x, y) = key.public_key().as_ref()[1..].split_at(32);
    let jwks = json!({ "keys": [{ "kty": "unknown" }, { "kty": "EC", "crv": "P-256", "kid": kid, "x": BASE64.encode(x), "y": BASE64.encode(y) }] });
    let parts = [
        json!({ "alg": "ES256", "kid": kid }),
        json!({ "sub": "pat", "aud": "api", "exp": LATER }),
    ];
    let message = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    (
        jwks,
        format!(
            "{message}.{}",
            BASE64.encode(key.sign(&random, message.as_bytes()).unwrap())
        ),
    )
}

#[test]
fn only_a_verified_unexpired_token_gives_an_identity() {
    let (weir, _) = serve(&format!(
        "jwt: {{ secret: {SECRET}, issuer: us, audience: api, claims: {{ tenant: org.id, plan: 'https://example.test/plan' }} }}
limits: {{ per-user: {{ key: user, rate: 1/h, plans: {{ pro: 3/h }} }}, per-tenant: {{ key: tenant, rate: 4/h }} }}
routes: [{{ require_auth: true }}]"
    ));
    let claims = |changes: Value| {
        let mut claims = json!({ "sub": "pat", "iss": "us", "aud": ["web", "api"], "exp": LATER, "org": { "id": 7 } });
        claims
            .as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        claims
    };
    let token = |changes| signed_with(SECRET.as_bytes(), &claims(changes));
    let unsigned = format!(
        "{}.{}.",
        BASE64.encode(r#"{"alg":"none"}"#),
        BASE64.encode(claims(json!({})).to_string())
    );
    let bad = [
        json!({ "exp": 1 }),
        json!({ "exp": null }),
        json!({ "nbf": LATER }),
        json!({ "iss": "them" }),
        json!({ "aud": "web" }),
    ]
    .map(token);
    for bad in bad.into_iter().chain([
        unsigned,
        signed_with(b"another secret", &claims(json!({}))),
        "a.b.c".into(),
    ]) {
        assert_eq!(weir.status(&bearing(&bad)), 401, "{bad}");
    }
    let pro = |user| json!({ "sub": user, "https://example.test/plan": "pro" });
    assert_eq!(
        [json!({}), json!({ "jti": 2 }), pro("sam"), pro("kim")]
            .map(|changes| weir.admitted(&bearing(&token(changes)), 5)),
        [1, 0, 3, 0]
    );
    assert_has!(weir.ctl("why --user sam").ok().out, "3/h", "refusing");
    assert_has!(
        weir.files
            .run_with(&[
                "explain",
                "-H",
                &format!("Authorization: Bearer {}", token(json!({ "exp": 1 }))),
                "/"
            ])
            .out,
        "it has expired"
    );
}

#[test]
fn the_key_fixes_the_algorithm() {
    let (jwks, token) = issuer("one");
    let files = Scratch::new().file("jwks.json", jwks.to_string());
    let weir = files.serve(
        &Backend::start(),
        "jwt: { jwks: jwks.json, audience: api }\nroutes: [{ require_auth: true }]",
    );
    let public = ["x", "y"]
        .map(|part| {
            BASE64
                .decode(jwks["keys"][1][part].as_str().unwrap())
                .unwrap()
        })
        .concat();
    let confused = signed_with(
        &[&[4], &public[..]].concat(),
        &json!({ "sub": "pat", "aud": "api", "exp": LATER }),
    );
    assert_eq!(
        [token, confused, issuer("one").1].map(|token| weir.status(&bearing(&token))),
        [200, 401, 401]
    );
}

#[test]
fn a_jwks_url_is_fetched_again_when_the_keys_rotate() {
    let (provider, (old_keys, old), (new_keys, new)) =
        (Backend::start(), issuer("old"), issuer("new"));
    provider.always(200, &old_keys.to_string());
    let (weir, _) = serve(&format!(
        "jwt: {{ jwks: '{}/keys', audience: api }}\nroutes: [{{ require_auth: true }}]",
        provider.url()
    ));
    provider.always(500, "");
    assert_eq!(
        [&old, &new].map(|token| weir.status(&bearing(token))),
        [200, 401]
    );
    weir.await_log("cannot fetch the JWKS", 1);
    assert_eq!(weir.status(&bearing(&old)), 200);

    provider.always(200, &new_keys.to_string());
    until("the new key works", || weir.status(&bearing(&new)) == 200);
    assert_eq!((weir.status(&bearing(&old)), provider.count()), (401, 3));
}

#[test]
fn wrong_signatures_meet_the_per_ip_limit_before_they_are_checked() {
    let (weir, _) = serve(&format!(
        "jwt: {{ secret: {SECRET} }}\nlimits: {{ per-ip: {{ key: ip, rate: 3/h, except: {{ authenticated: true }} }} }}"
    ));
    let token = |secret: &str, user: usize| {
        bearing(&signed_with(
            secret.as_bytes(),
            &json!({ "sub": user, "exp": LATER }),
        ))
    };
    assert_eq!(weir.admitted(&get("/"), 9), 3);
    assert!(
        (0..9).all(|user| weir.status(&token(SECRET, user)) == 200),
        "anonymous use does not keep good tokens out"
    );
    assert!((0..9).all(|user| weir.status(&token("forged", user)) == 429));
    // Only an unchecked signature explains a good token's refusal. One that has been verified
    // before needs no check.
    assert_eq!(
        [
            token(SECRET, 99),
            token(SECRET, 0),
            token(SECRET, 99).client(1)
        ]
        .map(|request| weir.status(&request)),
        [429, 200, 200]
    );
}

#[test]
fn reloads_do_not_put_off_the_fetching_of_a_jwks() {
    let (provider, (old_keys, _), (new_keys, new)) =
        (Backend::start(), issuer("old"), issuer("new"));
    provider.always(200, &old_keys.to_string());
    let (weir, _) = serve(&format!(
        "jwt: {{ jwks: '{}/keys', audience: api }}\nroutes: [{{ require_auth: true }}]",
        provider.url()
    ));
    provider.always(200, &new_keys.to_string());
    until("the new key verifies", || {
        post("/v1/reload", "{}").to(weir.admin());
        weir.status(&bearing(&new)) == 200
    });
}
