//! The status page's history, grants and usage, and what it says of an action. It runs in a real browser.

use serde_json::json;

use crate::browser::{look_up, open_view, page_of};
use crate::events::expiring_certificate;
use crate::history::flood;
use crate::support::*;

/// The text of each element that has too little contrast with its background, or that is wider than its place.
const UNREADABLE: &str = "(() => {
    const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const luminance = (colour) => channels(colour).slice(0, 3).map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
      .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
    const background = (node) => {
      const colour = getComputedStyle(node).backgroundColor;
      return channels(colour)[3] === 0 ? background(node.parentElement) : colour;
    };
    const isFaint = (node) => {
      const ratio = luminance(getComputedStyle(node).color) / luminance(background(node));
      return Math.max(ratio, 1 / ratio) < 4.5;
    };
    const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
    const faint = [...document.querySelectorAll('body *')].filter((node) => node.offsetParent && hasText(node) && isFaint(node));
    const wide = [...document.querySelectorAll('.list, .card, #alert, html')].filter((node) => node.scrollWidth > node.clientWidth);
    return [...faint, ...wide].map((node) => node.innerText.slice(0, 60));
})()";

#[test]
fn in_the_morning_it_shows_the_flood_and_is_readable_in_both_themes() {
    let policy = format!(
        "listen: ['127.0.0.1:0', {{ address: '127.0.0.2:0', tls: {{ cert: a.pem, key: a.key }} }}]
upstreams: {{ app: {{ servers: BACKEND, max_in_flight: auto, fair: visitor }} }}
api_keys: {{ keys: {{ acme-ci: {{ sha256: '{}' }} }} }}
limits: {{ each: {{ key: ip, rate: 5/h }} }}\nroutes: [{{ name: shop }}]",
        sha256("raw")
    );
    let files = Scratch::new().certificate("a", &expiring_certificate());
    // The browser's clock is right, so the gateway's night is in the past.
    let weir = files
        .with_clock_ahead(-8 * 3_600)
        .serve(&Backend::start(), &policy);
    flood(&weir, &get("/").client(66));
    assert_eq!(weir.admitted(&get("/").key("raw"), 10), 5);
    until("they are sampled", || {
        weir.api("status")["flood"]["classes"]
            .to_string()
            .contains("\"known\",\"requests\":10")
    });
    weir.files.step_clock(0);
    weir.files.write(
        "weir.yaml",
        weir.config(&format!("{}: 1", "long".repeat(40))),
    );

    let browser = page_of(&weir);
    browser.await_text("#events", "flood ended");
    for text in ["Flood", "shop", "10.0.66.", "Known visitors served\n50%"] {
        browser.await_text("#floods", text);
    }
    browser.await_text("#classes", "stranger");
    browser.await_text("#challenges", "0 issued");
    browser.await_text("#health", "0 of 1 certificates in order");
    browser.await_text("#alert", "a.test expires in");
    browser.await_text("#alert", "longlong");
    browser.await_text("#capacity", "(auto)");
    browser.click("#floods .heading button");
    browser.await_text("#window", "from");
    browser.await_text("#refused", "10.0.66.");

    look_up(&browser, "ip", "127.0.0.1");
    for theme in ["light", "dark"] {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": theme }] });
        browser.devtools("Emulation.setEmulatedMedia", features);
        for view in ["overview", "clients", "customers", "rates", "backends"] {
            open_view(&browser, view);
            assert_eq!(browser.evaluate(UNREADABLE), json!([]), "{view}, {theme}");
        }
    }
}

#[test]
fn it_finds_the_thirtieth_tenant_and_gives_and_ends_a_grant() {
    let keys: Vec<String> = (1..=30)
        .map(|number| format!("t{number}: {{ sha256: '{}' }}", sha256(&number.to_string())))
        .collect();
    let (weir, _backend) = serve(&format!(
        "usage: true\napi_keys: {{ keys: {{ {} }} }}\nlimits: {{ hourly: {{ key: tenant, rate: 2/h }} }}",
        keys.join(", ")
    ));
    for number in 1..=30 {
        weir.admitted(
            &get("/").key(&number.to_string()),
            if number == 30 { 1 } else { 2 },
        );
    }
    let browser = page_of(&weir);
    open_view(&browser, "customers");
    browser.await_text("#use-count", "These are 20 of 30");
    browser.type_into("#use-filter", "T30");
    browser.await_text("#use tbody tr", "t30");
    browser.click("#use button");
    browser.await_text("#used", "requests 1 ");

    browser.type_into("#grant-amount", "50/h");
    browser.click("#grant");
    browser.await_text("#notice", "Granted tenant t30 50/h in hourly");
    browser.await_text("#grants", "tenant t30");
    assert_eq!(weir.admitted(&get("/").key("30"), 10), 10);
    browser.await_text("#shown", "Has a grant in hourly");
    browser.click("#shown button");
    browser.await_text("#grants", "Nobody has a grant");
    assert_eq!(weir.api("grants")["grants"], json!([]));
}

#[test]
fn beside_a_quota_that_was_sold_it_offers_a_grant_and_no_clear() {
    let (weir, _backend) = serve(&format!(
        "api_keys: {{ keys: {{ acme: {{ sha256: '{}' }} }} }}\nlimits: {{ monthly: {{ key: tenant, rate: 10/month }} }}",
        sha256("raw")
    ));
    assert_eq!(weir.admitted(&get("/").key("raw"), 11), 10);
    let browser = page_of(&weir);
    look_up(&browser, "api_key", "acme");
    browser.await_text("#usage button", "Grant 11/month");
    assert_eq!(browser.evaluate(UNREADABLE), json!([]));
    browser.click("#usage button");
    browser.await_text("#notice", "Granted tenant acme 11/month");
    assert_eq!(weir.admitted(&get("/").key("raw"), 5), 1);
}

#[test]
fn it_says_what_is_true_of_a_block() {
    let (weir, _) = serve("");
    let browser = page_of(&weir);
    look_up(&browser, "ip", "198.51.100.7/24");
    weir.process.signal(Signal::SIGSTOP);
    browser.click("#block");
    browser.await_text("#health", "does not answer");
    browser.await_text("#notice", "Waiting for Weir to confirm the block");
    weir.process.signal(Signal::SIGCONT);
    browser.await_text("#notice", "Blocked ip 198.51.100.0/24");
    browser.await_text("#shown", "is blocked until");

    weir.ctl("block --ip 198.51.100.7 --for 1h").ok();
    look_up(&browser, "ip", "198.51.100.7");
    open_view(&browser, "clients");
    browser.await_text("#blocks tbody tr", "ip 198.51.100.7");
    browser.click("#blocks button");
    browser.await_text(
        "#notice",
        "but it is still blocked, under the block of ip 198.51.100.0/24",
    );
    look_up(&browser, "ip", "198.51.100.128/25");
    browser.await_text("#shown", "as ip 198.51.100.0/24");
}
