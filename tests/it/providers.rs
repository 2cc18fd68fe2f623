//! Certificates and tokens, in the forms in which they are really issued.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde_json::{Value, json};

use crate::assert_has;
use crate::support::*;

const LATER: u64 = 4_000_000_000;

fn openssl(files: &Scratch, words: &str) -> String {
    Scratch::output(&mut files.shell(&format!("openssl {words}")))
        .ok()
        .out
}

/// An RSA key in `key.pem`, and its JWKS as Entra publishes one: with no `alg`.
fn rsa_issuer() -> (Scratch, String) {
    let files = Scratch::new();
    openssl(&files, "genrsa -out key.pem 2048");
    let modulus = hex::decode(
        openssl(&files, "rsa -in key.pem -noout -modulus")
            .trim()
            .trim_start_matches("Modulus="),
    )
    .unwrap();
    let key = |purpose| json!({ "kty": "RSA", "use": purpose, "kid": "one", "x5t": "one", "n": BASE64.encode(&modulus), "e": "AQAB" });
    let jwks = json!({ "keys": [key("enc"), key("sig")] }).to_string();
    (files, jwks)
}

fn bearing(issuer: &Scratch, algorithm: &str, mut claims: Value) -> Request {
    claims["exp"] = LATER.into();
    let parts = [
        json!({ "alg": algorithm, "kid": "one", "typ": "at+jwt" }),
        claims,
    ];
    let message = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    issuer.write("message", &message);
    let padding = if algorithm.starts_with("PS") {
        "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest"
    } else {
        ""
    };
    openssl(
        issuer,
        &format!(
            "dgst -sha{} {padding} -sign key.pem -out signature message",
            &algorithm[2..]
        ),
    );
    let signature = BASE64.encode(std::fs::read(issuer.path("signature")).unwrap());
    get("/").header("Authorization", format!("Bearer {message}.{signature}"))
}

#[test]
fn an_rsa_key_may_have_a_sign_byte_and_a_short_one_is_named() {
    let (issuer, jwks) = rsa_issuer();
    let mut key = serde_json::from_str::<Value>(&jwks).unwrap()["keys"][1].take();
    let modulus = BASE64.decode(key["n"].as_str().unwrap()).unwrap();
    let mut with_modulus = |modulus: &[u8]| {
        key["n"] = BASE64.encode(modulus).into();
        json!({ "keys": [key] }).to_string()
    };
    let policy = "jwt: { jwks: keys.json }\nroutes: [{ require_auth: true }]";
    // Java writes a number with its sign.
    let files = Scratch::new().file("keys.json", with_modulus(&[&[0], &modulus[..]].concat()));
    let weir = files.serve(&Backend::start(), policy);
    assert_eq!(
        weir.status(&bearing(&issuer, "RS256", json!({ "sub": "pat" }))),
        200
    );

    weir.files.write(
        "keys.json",
        with_modulus(&[&[0x7f], &modulus[1..]].concat()),
    );
    assert_has!(weir.files.run("check").err, "is an RSA key of 2047 bits");
}

#[test]
fn keys_are_found_behind_redirects_and_a_new_one_under_an_old_id_is_fetched() {
    let (provider, (old, old_keys), (new, new_keys)) =
        (Backend::start(), rsa_issuer(), rsa_issuer());
    provider.always(200, &old_keys);
    let discovery = json!({ "jwks_uri": provider.url() }).to_string();
    let front = scripted(move |socket| {
        let mut peer = Connection::over(socket);
        let answer = match peer.message()?.target() {
            "/a/start" => "302 Found\r\nLocation: next\r\nContent-Length: 0\r\n\r\n".to_owned(),
            "/a/next" => {
                "308 Moved\r\nLocation: /discovery\r\nContent-Length: 0\r\n\r\n".to_owned()
            }
            "/discovery" => format!(
                "200 OK\r\nContent-Length: {}\r\n\r\n{discovery}",
                discovery.len()
            ),
            _ => "302 Found\r\nLocation: /loop\r\nContent-Length: 0\r\n\r\n".to_owned(),
        };
        peer.write(format!("HTTP/1.1 {answer}"));
        None
    });
    let policy = |path| {
        format!(
            "jwt: {{ jwks: 'http://{front}{path}', issuer: any, audience: api }}\nroutes: [{{ require_auth: true }}]"
        )
    };
    let (weir, _) = serve(&policy("/a/start"));
    let claims = || json!({ "sub": "pat", "aud": "api" });
    for algorithm in ["RS256", "RS512", "PS256", "PS384"] {
        assert_eq!(
            weir.status(&bearing(&old, algorithm, claims())),
            200,
            "{algorithm}"
        );
    }

    provider.always(200, &new_keys);
    let rotated = bearing(&new, "RS256", claims());
    until("the new key verifies", || weir.status(&rotated) == 200);
    weir.reload(&policy("/loop"));
    weir.await_log("redirects more than 5 times", 1);
}

#[test]
fn each_providers_claims_give_a_user_and_a_plan() {
    let (issuer, jwks) = rsa_issuer();
    let weir = Scratch::new()
        .file("jwks.json", jwks)
        .serve(&Backend::start(), "");
    let groups = json!(["staff", "pro", "free"]);
    for (provider, settings, claims) in [
        (
            "Auth0",
            "plan: 'https://example.com/plan'",
            json!({ "aud": ["api", "https://a.example/userinfo"], "https://example.com/plan": "pro" }),
        ),
        (
            "Okta",
            "plan: groups, plan_order: [pro, free]",
            json!({ "aud": "api", "groups": groups }),
        ),
        (
            "Entra",
            "user: oid, tenant: tid, plan: roles, plan_order: pro",
            json!({ "aud": "api", "oid": "a", "tid": "b", "roles": groups }),
        ),
        (
            "Cognito",
            "audience: [aud, client_id], plan: 'cognito:groups', plan_order: [gold, pro]",
            json!({ "client_id": "api", "cognito:groups": groups }),
        ),
        (
            "Keycloak",
            "audience: azp, plan: realm_access.roles, plan_order: pro",
            json!({ "aud": "account", "azp": "api", "realm_access": { "roles": groups } }),
        ),
        (
            "Google and Firebase",
            "tenant: firebase.tenant, plan: plan",
            json!({ "aud": "api", "firebase": { "tenant": "b" }, "plan": "pro" }),
        ),
    ] {
        weir.reload(&format!(
            "jwt: {{ jwks: jwks.json, audience: api, claims: {{ {settings} }} }}\nroutes: [{{ require_auth: true }}]
limits: {{ l: {{ key: user, rate: 1/h, plans: {{ pro: 3/h }} }} }}"
        ));
        let mut claims = claims;
        claims["sub"] = provider.into();
        assert_eq!(
            weir.admitted(&bearing(&issuer, "RS256", claims), 5),
            3,
            "{provider}"
        );
        assert_eq!(
            weir.status(&bearing(
                &issuer,
                "RS256",
                json!({ "sub": "pat", "client_id": "other" })
            )),
            401
        );
    }
}

#[test]
fn a_servers_own_certificate_can_be_trusted_and_one_that_cannot_be_used_names_its_cause() {
    const NEW: &str =
        "-nodes -subj /CN=app.test -keyout key.pem -newkey ec -pkeyopt ec_paramgen_curve";
    let self_signed = |curve, more| format!("req -x509 {NEW}:{curve} {more} -out cert.pem");
    let version_1 = format!("req {NEW}:P-256 | openssl x509 -req -signkey key.pem -out cert.pem");
    for (making, cause) in [
        (self_signed("P-256", ""), None),
        (
            self_signed("P-256", "-addext subjectAltName=DNS:app.test"),
            None,
        ),
        (
            self_signed("P-256", "-addext subjectAltName=DNS:other.test"),
            Some("not valid for name"),
        ),
        (self_signed("P-521", ""), None),
        (self_signed("secp256k1", ""), Some("a key must be")),
        (version_1, Some("version 1")),
    ] {
        let files = Scratch::new();
        openssl(&files, &making);
        // Newer releases of OpenSSL cannot make one.
        let is_version_1 = openssl(&files, "x509 -in cert.pem -text").contains("Version: 1");
        let cause = cause.filter(|cause| is_version_1 || *cause != "version 1");

        let port = free_port();
        let _server = Process::spawn(&mut files.shell(&format!("exec openssl s_server -accept 127.0.0.1:{port} -www -cert cert.pem -key key.pem >s.log 2>&1")));
        until("the server listens", || {
            files.read("s.log").contains("ACCEPT")
        });
        let policy = format!(
            "upstreams: {{ app: {{ servers: 'https://127.0.0.1:{port}', tls: {{ ca: cert.pem, name: app.test }} }} }}"
        );
        let weir = files.serve(&Backend::start(), &policy);
        let status = Connection::open(weir.address)
            .write(get("/").bytes())
            .head()
            .unwrap()
            .status;
        assert_eq!(
            status,
            if cause.is_some() { 502 } else { 200 },
            "{making}: {}",
            weir.log()
        );
        if let Some(cause) = cause {
            weir.await_log(cause, 1);
        }
        if let Some(cause @ ("a key must be" | "version 1")) = cause {
            weir.files.write(
                "other.yaml",
                weir.config(
                    "listen: { address: '127.0.0.1:0', tls: { cert: cert.pem, key: key.pem } }",
                ),
            );
            assert_has!(weir.files.run("check -c other.yaml").err, cause);
        }
    }
}
