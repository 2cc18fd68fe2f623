//! Identity from a JWT.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair,
};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, BASE64_URL_SAFE_NO_PAD as BASE64};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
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
        "jwt: {{ jwks: '{}/keys', issuer: any, audience: api }}\nroutes: [{{ require_auth: true }}]",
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
        "jwt: {{ jwks: '{}/keys', issuer: any, audience: api }}\nroutes: [{{ require_auth: true }}]",
        provider.url()
    ));
    provider.always(200, &new_keys.to_string());
    until("the new key verifies", || {
        post("/v1/reload", "{}").to(weir.admin());
        weir.status(&bearing(&new)) == 200
    });
}

/// An Ed25519 key whose public half has both `+` and `/` in standard Base64.
fn edwards_key() -> Ed25519KeyPair {
    let mut keys = (0..=255).map(|seed| Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap());
    keys.find(|key| {
        ['+', '/']
            .iter()
            .all(|mark| BASE64_STANDARD.encode(key.public_key()).contains(*mark))
    })
    .unwrap()
}

fn edwards_token(key: &Ed25519KeyPair, algorithm: &str, issuer: &str, audience: &str) -> Request {
    let parts = [
        json!({ "alg": algorithm }),
        json!({ "sub": "pat", "iss": issuer, "aud": audience, "exp": LATER }),
    ];
    let message = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    bearing(&format!(
        "{message}.{}",
        BASE64.encode(key.sign(message.as_bytes()))
    ))
}

#[test]
fn keys_from_a_url_need_an_issuer_and_an_audience() {
    let check = |fields: &str| {
        Scratch::with(&format!(
            "jwt: {{ {fields} }}\nroutes: [{{ require_auth: true }}]"
        ))
        .run("check")
    };
    let url = "jwks: 'http://127.0.0.1:1/keys'";
    let discovery = "jwks: 'http://127.0.0.1:1/.well-known/openid-configuration'";
    for (fields, cause) in [
        (format!("{url}, audience: api"), "need `issuer`"),
        (format!("{url}, issuer: us"), "need `audience`"),
        (discovery.to_owned(), "need `audience`"),
        (
            format!("{url}, issuer: [us, any], audience: api"),
            "`any` turns the check off",
        ),
    ] {
        let output = check(&fields);
        assert_eq!(output.code, 1, "{fields}");
        assert_has!(output.err, cause);
    }
    check(&format!("{url}, issuer: any, audience: any")).ok();
}

#[test]
fn a_discovery_document_gives_the_issuer_unless_the_config_does() {
    let (key, keys, discovery) = (edwards_key(), Backend::start(), Backend::start());
    let jwk = json!({ "kty": "OKP", "crv": "Ed25519", "x": BASE64.encode(key.public_key()) });
    keys.always(200, &format!("\u{feff}{}", json!({ "keys": [jwk] })));
    let (weir, _) = serve("");
    for (tenant, issuer, fields, expected) in [
        ("a", json!("us"), "audience: api", [200, 401, 401]),
        ("a", json!("us"), "audience: any", [200, 401, 200]),
        (
            "a",
            json!("us"),
            "issuer: them, audience: api",
            [401, 200, 401],
        ),
        (
            "a",
            json!("us"),
            "issuer: any, audience: api",
            [200, 200, 401],
        ),
        ("b", json!(null), "audience: api", [401, 401, 401]),
    ] {
        discovery.always(
            200,
            &json!({ "issuer": issuer, "jwks_uri": keys.url() }).to_string(),
        );
        weir.reload(&format!(
            "jwt: {{ jwks: '{}/{tenant}/.well-known/openid-configuration', {fields} }}\nroutes: [{{ require_auth: true }}]",
            discovery.url()
        ));
        let statuses = [("us", "api"), ("them", "api"), ("us", "web")]
            .map(|(issuer, audience)| weir.status(&edwards_token(&key, "EdDSA", issuer, audience)));
        assert_eq!(statuses, expected, "{fields}");
    }
    assert_has!(weir.log(), "names no single issuer");
}

#[test]
fn a_jwks_that_has_become_empty_withdraws_its_keys() {
    let (provider, (keys, token), (_, unknown)) = (Backend::start(), issuer("old"), issuer("new"));
    provider.always(200, &keys.to_string());
    let [by_url, by_file] = [provider.url(), "jwks.json".to_owned()].map(|place| {
        let policy = format!("jwt: {{ jwks: '{place}', issuer: any, audience: api }}\nroutes: [{{ require_auth: true }}]");
        Scratch::new().file("jwks.json", keys.to_string()).serve(&Backend::start(), &policy)
    });
    assert_eq!(
        [&by_url, &by_file].map(|weir| weir.status(&bearing(&token))),
        [200, 200]
    );
    provider.always(200, r#"{ "keys": [] }"#);
    by_file.files.write("jwks.json", r#"{ "keys": [] }"#);
    for weir in [by_url, by_file] {
        // A token under an unknown key brings the next fetch forward.
        assert_eq!(weir.status(&bearing(&unknown)), 401);
        until("the key is withdrawn", || {
            weir.status(&bearing(&token)) == 401
        });
        weir.await_log("no token is accepted", 1);
    }
}

#[test]
fn a_key_is_read_in_any_base64_and_under_either_name_of_its_algorithm() {
    let key = edwards_key();
    let (weir, _) = serve("");
    for (base64, algorithm) in [
        (BASE64, "Ed25519"),
        (BASE64_URL_SAFE, "EdDSA"),
        (BASE64_STANDARD, "Ed25519"),
    ] {
        let jwk = json!({ "kty": "OKP", "crv": "Ed25519", "alg": algorithm, "x": base64.encode(key.public_key()) });
        weir.files
            .write("jwks.json", json!({ "keys": [jwk] }).to_string());
        weir.reload("jwt: { jwks: jwks.json, audience: api }\nroutes: [{ require_auth: true }]");
        let statuses = ["EdDSA", "Ed25519", "ES256"]
            .map(|name| weir.status(&edwards_token(&key, name, "us", "api")));
        assert_eq!(statuses, [200, 200, 401], "{jwk}");
    }
    let damaged = json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "x": "c2hvcnQ" }] });
    weir.files.write("jwks.json", damaged.to_string());
    assert_has!(weir.files.run("check").err, "key 1 has no valid `x`");
}

#[test]
fn a_token_whose_parts_are_padded_is_verified() {
    let key = edwards_key();
    let jwk = json!({ "kty": "OKP", "crv": "Ed25519", "x": BASE64.encode(key.public_key()) });
    let files = Scratch::new().file("jwks.json", json!({ "keys": [jwk] }).to_string());
    let policy = "jwt: { jwks: jwks.json, audience: any }\nroutes: [{ require_auth: true }]";
    let weir = files.serve(&Backend::start(), policy);
    let parts = [
        json!({ "alg": "Ed25519" }),
        json!({ "sub": "pat", "exp": LATER }),
    ];
    let message = parts
        .map(|part| BASE64_URL_SAFE.encode(part.to_string()))
        .join(".");
    let signature = BASE64_URL_SAFE.encode(key.sign(message.as_bytes()));
    assert!(message.contains('=') && signature.contains('='));
    assert_eq!(
        weir.status(&bearing(&format!("{message}.{signature}"))),
        200
    );
}
