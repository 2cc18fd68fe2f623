//! Real peers that Debian does not package. `scripts/peer-check` installs them and runs these tests.

use std::net::{SocketAddr, TcpStream};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::json;

use crate::support::*;

fn program(name: &str) -> String {
    format!("{ROOT}/target/apps/peers/bin/{name}")
}

/// An OpenID provider at which everyone is `ann@example.test`, once they follow the link on its page.
fn provider(files: &Scratch) -> SocketAddr {
    let line = "openssl genrsa -out idp.key 2048 && openssl rsa -in idp.key -pubout -out idp.pem";
    Scratch::output(&mut files.shell(line)).ok();
    let claims = json!({ "iss": "http://idp.test", "aud": "weir", "sub": "7", "email": "ann@example.test", "email_verified": true, "exp": u32::MAX });
    let signed = [json!({ "alg": "RS256" }), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    files.write("token", &signed);
    Scratch::output(&mut files.shell("openssl dgst -sha256 -sign idp.key -out signature token"))
        .ok();
    let token = format!(
        "{signed}.{}",
        BASE64_URL_SAFE_NO_PAD.encode(std::fs::read(files.path("signature")).unwrap())
    );
    scripted(move |socket| {
        let mut connection = Connection::over(socket);
        let request = connection.message()?;
        let url = url::Url::parse(&format!("http://idp.test{}", request.target())).ok()?;
        let parameter = |name| {
            url.query_pairs()
                .find(|(found, _)| found == name)
                .map(|(_, value)| value.into_owned())
        };
        let (kind, body) = match parameter("redirect_uri") {
            Some(back) => {
                let link = url::Url::parse_with_params(&back, [("code", "1"), ("state", &parameter("state")?)]).ok()?;
                ("text/html", format!("<a href='{link}'>Continue as Ann</a>"))
            }
            None => ("application/json", json!({ "access_token": "a", "token_type": "Bearer", "expires_in": 3600, "id_token": token }).to_string()),
        };
        connection.write(format!("HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len()));
        Some(())
    })
}

#[test]
#[ignore = "needs oauth2-proxy"]
fn a_browser_signs_in_through_oauth2_proxy_and_returns_to_its_page() {
    let (files, backend, port) = (Scratch::new(), Backend::start(), free_port());
    let idp = provider(&files);
    let flags = format!(
        "--http-address 127.0.0.1:{port} --provider oidc --client-id weir --client-secret a --email-domain '*' \
        --skip-oidc-discovery --oidc-issuer-url http://idp.test --login-url http://{idp}/login --redeem-url http://{idp}/token \
        --oidc-public-key-file idp.pem --cookie-secret 0123456789abcdef --cookie-secure=false --reverse-proxy"
    );
    let service = Process::spawn(&mut files.shell(&format!(
        "exec {} {flags} >service.log 2>&1",
        program("oauth2-proxy")
    )));
    until("oauth2-proxy listens", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    let weir = files.serve(&backend, &format!("auth: {{ sso: {{ forward: 'http://127.0.0.1:{port}', preset: oauth2-proxy }} }}
routes: [{{ auth: sso, request_headers: {{ set: {{ X-User: '{{{{user}}}}' }} }}, response_headers: {{ set: {{ Content-Type: text/html }} }} }}]"));
    assert_eq!(
        weir.status(&get("/api").header("X-Auth-Request-Email", "root")),
        401
    );

    let browser = Browser::start();
    browser.visit(&format!("http://{}/board/a%20b?x=1&y=2", weir.address));
    browser.await_text("a", "Continue as Ann");
    assert_eq!(backend.count(), 0);
    browser.click("a");
    browser.await_text("body", "ok");
    let page = &backend.requests()[0];
    assert_eq!(
        (page.target(), page.header("x-user")),
        ("/board/a%20b?x=1&y=2", Some("ann@example.test"))
    );

    drop(service);
    assert_eq!(
        weir.status(&get("/").header("Cookie", page.header("cookie").unwrap())),
        503
    );
}

#[test]
#[ignore = "needs Traefik"]
fn traefik_gets_the_same_decisions_whatever_a_visitor_sends() {
    let decider = crate::decisions::Decider::start("traefik");
    decider.weir.files.write("site.yml", decider.recipe("yml"));
    let flags = format!(
        "--entrypoints.web.address={} --providers.file.filename=site.yml --global.checknewversion=false",
        decider.front
    );
    let _traefik = decider.run(&format!("{} {flags}", program("traefik")));
    decider.compare_with_weir_itself(false);
    assert_eq!(decider.status_when_down(), 500);
}
