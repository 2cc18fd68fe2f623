//! In a real browser.

use serde_json::json;

use crate::assert_has;
use crate::support::*;

#[test]
fn a_page_on_an_allowed_origin_can_read_a_refusal() {
    let (allowed, stranger) = (Backend::start(), Backend::start());
    let (weir, _) = serve(&format!(
        "response: {{ cors_origins: '{}' }}\nlimits: {{ l: {{ key: ip, rate: 1/h }} }}",
        allowed.url()
    ));
    weir.send(&get("/"));
    let browser = Browser::start();
    let fetch = format!(
        "fetch('http://{}/', {{ credentials: 'include' }}).then(r => [r.status, r.headers.get('Retry-After') > 3000], () => 'hidden')",
        weir.address
    );
    for (page, expected) in [(allowed, json!([429, true])), (stranger, json!("hidden"))] {
        browser.visit(&page.url());
        assert_eq!(browser.evaluate(&fetch), expected);
    }
}

#[test]
fn the_status_page_shows_traffic_resets_and_blocks_and_keeps_names_as_text() {
    const NAME: &str = "<img src=x onerror=\"document.title='run'\">\u{1b}[2J";
    let secret = "0123456789abcdef0123456789abcdef";
    let (weir, _) = serve(&format!(
        "admin: {{ listen: '127.0.0.1:0', token: sesame }}\njwt: {{ secret: {secret} }}\nlimits: {{ per-user: {{ key: user, rate: 2/h }} }}"
    ));
    let key = jsonwebtoken::EncodingKey::from_secret(secret.as_bytes()).unwrap();
    let token = jsonwebtoken::encode(
        &jsonwebtoken::Header::default(),
        &json!({ "sub": NAME, "exp": 4_000_000_000_u64 }),
        &key,
    )
    .unwrap();
    let request = get("/").header("Authorization", format!("Bearer {token}"));

    let browser = Browser::start();
    browser.visit(&format!("http://{}/", weir.admin()));
    browser.await_text("#sign-in", "Admin token");
    browser.type_into("#token", "sesame\n");
    browser.await_text("#limits", "0 allowed");
    assert_eq!(weir.admitted(&request, 5), 2);
    browser.await_text("#limits", "3 refused");
    browser.await_text("#refused", "<img src=x");
    until("the chart has a bar", || {
        browser.evaluate("document.querySelector('path.refused').getBBox().height > 0") == true
    });

    browser.evaluate(
        "[...document.querySelectorAll('#refused button')].find(button => button.textContent.startsWith('<')).click()",
    );
    browser.await_text("#usage", "refusing for");
    browser.click("#reset");
    browser.await_text("#usage", "open");
    assert_eq!(weir.status(&request), 200);
    browser.type_into("#reason", "<b>why</b>");
    browser.click("#block");
    browser.await_text("#blocks", "<b>why</b>");
    assert_eq!(weir.status(&request), 403);
    assert_eq!(
        browser.evaluate("[document.title, document.querySelectorAll('img, b').length]"),
        json!(["Weir", 0])
    );

    let terminal = Scratch::output(&mut weir.files.shell(&format!(
        "for c in top blocks; do WEIR_ADMIN_TOKEN=sesame \"$0\" $c --admin {}; done",
        weir.admin()
    )))
    .ok()
    .out;
    assert_has!(terminal, "\\u{1b}[2J");
    browser.click("#blocks button");
    browser.await_text("#blocks", "Nobody is blocked");
    let files = weir.stop(Signal::SIGTERM);
    assert!(!(terminal + &files.read("stdout") + &files.read("stderr")).contains('\u{1b}'));
}
