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
    open_view(&browser, "rates");
    browser.await_text("#limits", "0 allowed");
    assert_eq!(weir.admitted(&request, 5), 2);
    browser.await_text("#limits", "3 refused");
    until("the chart has a bar", || {
        browser.evaluate("document.querySelector('#limits path.refused').getBBox().height > 0")
            == true
    });
    open_view(&browser, "clients");
    browser.await_text("#refused", "<img src=x");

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
    open_view(&browser, "overview");
    browser.await_text("#events", "is blocked until");
    open_view(&browser, "clients");
    assert_eq!(
        browser.evaluate("[document.title, document.querySelectorAll('img, b').length]"),
        json!(["Weir", 0])
    );

    let terminal = Scratch::output(&mut weir.files.shell(&format!(
        "for c in top blocks events; do WEIR_ADMIN_TOKEN=sesame \"$0\" $c --admin {}; done",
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

const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";

pub fn page_of(weir: &Weir) -> Browser {
    let browser = Browser::start();
    browser.narrow_to(360);
    browser.visit(&format!("http://{}/", weir.admin()));
    browser
}

pub fn open_view(browser: &Browser, name: &str) {
    until("the page has loaded", || {
        browser.evaluate("!main.hidden") == true
    });
    browser.click(&format!("nav [href='#{name}']"));
    until("the view is shown", || {
        browser.evaluate(&format!("document.getElementById('view-{name}').hidden")) == false
    });
}

pub fn look_up(browser: &Browser, kind: &str, name: &str) {
    until("the page has loaded", || {
        browser.evaluate("!main.hidden") == true
    });
    browser.evaluate(&format!("(kind.value = {kind:?}, client.value = '')"));
    browser.type_into("#client", &format!("{name}\n"));
    browser.await_text("#block", name);
}

#[test]
fn on_a_phone_each_action_applies_to_what_is_shown() {
    let limits: String = (0..40)
        .map(|number| format!("  a-limit-with-a-long-name-{number}: {{ key: ip, rate: 900/h }}\n"))
        .collect();
    let (weir, _) = serve(&format!(
        "{}\nlimits:\n{limits}",
        crate::login::policy("per_account_ip: 1/h")
    ));
    let guess = crate::login::attempt("pat", "wrong");
    assert_eq!([(); 2].map(|()| weir.status(&guess)), [401, 429]);
    let browser = page_of(&weir);
    let blocks = || weir.api("blocks")["blocks"].as_array().unwrap().len();

    open_view(&browser, "clients");
    browser.await_text("#lockouts", "login.per_account_ip");
    look_up(&browser, "ip", "127.0.0.1");
    let is_readable = "[...document.querySelectorAll('.list, html')].every(node => node.scrollWidth <= node.clientWidth) && innerWidth";
    assert_eq!(browser.evaluate(is_readable), 360);
    browser.click("#lockouts button");
    browser.await_text("#lockouts", "Nobody is locked out");
    assert_eq!(weir.status(&guess), 401);

    // By keyboard, and with another name typed over the one that was looked up.
    look_up(&browser, "ip", "198.51.100.0/24");
    browser.type_into("#client", "9");
    browser.evaluate("(span.value = '366d', client.focus())");
    browser.press(&(TAB.repeat(4) + ENTER));
    let next_year = browser.evaluate("new Date(Date.now() + 366 * 864e5).getFullYear()");
    browser.await_text("#blocks", "198.51.100.0/24");
    browser.await_text("#shown", &next_year.to_string());
    assert_eq!(
        browser.evaluate(
            "[...document.querySelectorAll('button')].some(node => /until/.test(node.textContent))"
        ),
        false
    );

    weir.ctl("block --account pat --for 1h").ok();
    browser.await_text("#blocks", "account #");
    browser.double_click("#blocks button");
    browser.await_text("#notice", "Unblocked account");
    assert_eq!(
        (
            blocks(),
            weir.status(&crate::login::attempt("pat", "wrong")) == 403
        ),
        (1, false)
    );
    assert_eq!(
        browser.evaluate("import('./dom.js').then(dom => dom.span(561648000))"),
        "6 days 12 h"
    );
}

#[test]
fn updates_keep_the_focus_and_the_selection_and_show_what_is_unwell() {
    let backend = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let weir = Scratch::new()
        .file("weir.yaml", format!(
            "listen: 127.0.0.1:0\nadmin: {{ listen: '127.0.0.1:0', token: sesame }}\nupstreams: {{ app: 'http://{}' }}
client_ip: {{ trusted_proxies: 127.0.0.1 }}\nlimits: {{ each: {{ key: ip, rate: 9/h }} }}\nroutes: [{{ name: all, respond: 204 }}]",
            backend.local_addr().unwrap()
        ))
        .start();
    let browser = page_of(&weir);
    browser.await_text("#sign-in", "Admin token");
    browser.type_into("#token", "s€same\n");
    browser.await_text("#alert", "Wrong token");
    browser.evaluate("token.value = ''");
    browser.type_into("#token", "sesame\n");

    open_view(&browser, "clients");
    weir.send(&get("/").client(1));
    browser.await_text("#busiest", "ip");
    browser.await_text("#health", "1 of 1 servers up");
    let held = browser.evaluate(
        "(node => (node.focus(), getSelection().selectAllChildren(node), node.textContent))(document.querySelector('#busiest button'))",
    );
    for _ in 0..12 {
        weir.send(&get("/").client(2));
    }
    browser.await_text("#busiest tbody tr", "12");
    assert_eq!(
        browser.evaluate("[document.activeElement.textContent, String(getSelection())]"),
        json!([held, held])
    );

    drop(backend);
    browser.await_text("#health", "0 of 1 servers up");
    weir.process.signal(Signal::SIGSTOP);
    browser.await_text("#health", "does not answer");
    weir.process.signal(Signal::SIGCONT);
    browser.await_text("#health", "Config");
}
