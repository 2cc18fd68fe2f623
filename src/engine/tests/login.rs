//! Login budgets and known clients.

use std::time::Duration;

use futures_util::FutureExt;

use super::{Call, Engine, Step, call, engine, limited, response};
use crate::limit::Time;
use crate::store::tests::{HOUR, MINUTE, SECOND, START};

fn login_with(settings: &str) -> Engine {
    engine(&format!(
        "routes: [{{ name: login, methods: POST, login: {{ account: form.user, success: {{ status: 200 }}, {settings} }} }}]"
    ))
}

fn attempt(account: &str, client: u32) -> Call {
    call("POST /").from(client).body(format!("user={account}"))
}

fn cookie_after(request: &Call, engine: &Engine, now: Time) -> Option<String> {
    let (mut admission, step) = request.start(engine, now);
    assert_eq!(step, Step::Forward);
    response(&mut admission, 200, now)
}

fn exhaust_strangers(engine: &Engine, account: &str, now: Time) {
    assert!(
        (1_000..1_030).any(|client| attempt(account, client).responded(engine, 401, now) == 429)
    );
}

#[test]
fn a_day_of_guesses_from_ten_thousand_addresses_never_keeps_the_owner_out() {
    let engine = login_with("");
    let mut cookie = cookie_after(&attempt("pat", 0), &engine, START).unwrap();
    let mut reached = Vec::new();
    for guess in 0..20_000 {
        let now = START + guess * Duration::from_millis(4_320);
        if attempt(
            ["pat", "PAT", "+p%C3%A1t"][guess as usize % 3],
            1 + guess % 10_000,
        )
        .responded(&engine, 401, now)
            == 401
        {
            reached.push(now);
        }
        if guess % 100 == 0 {
            // From an address that is guessing too.
            cookie = cookie_after(
                &attempt("pat", 1 + guess % 10_000).header("cookie", &cookie),
                &engine,
                now,
            )
            .unwrap();
        }
    }
    // An address at which the owner has logged in is a known client, but none of them guesses again
    // while it is one.
    let strangers: Vec<_> = reached
        .windows(21)
        .filter(|run| run[20].since(run[0]) < HOUR)
        .collect();
    assert!(strangers.is_empty(), "more than 20 guesses in an hour");
    assert_eq!(reached.len(), 24 * 20);
}

#[test]
fn one_address_trying_many_accounts_stops_at_per_ip() {
    let engine = login_with("");
    let reached = (0..1_000).filter(|account| {
        attempt(&format!("user{account}"), 1).responded(&engine, 401, START + *account * SECOND)
            == 401
    });
    assert_eq!(reached.count(), 100);
}

#[test]
fn successes_on_its_own_account_buy_an_address_nothing() {
    let engine = login_with("");
    let round = |_| {
        (
            attempt("victim", 1).responded(&engine, 401, START),
            attempt("own", 1).responded(&engine, 200, START),
        )
    };
    assert_eq!(
        (0..7).map(round).collect::<Vec<_>>(),
        [[(401, 200); 5].as_slice(), &[(429, 200); 2]].concat()
    );
}

#[test]
fn an_office_behind_one_address_is_never_refused() {
    let engine = login_with("");
    for person in 0..300 * 24 {
        let (request, now) = (
            attempt(&format!("person{person}"), 1),
            START + person * 12 * SECOND,
        );
        assert!(person % 10 != 0 || request.responded(&engine, 401, now) == 401);
        assert_eq!(request.responded(&engine, 200, now), 200);
    }
}

#[test]
fn a_lockout_ends_on_time_whatever_is_tried_meanwhile() {
    let (engine, request) = (login_with(""), attempt("pat", 1));
    assert_eq!(
        [(); 6].map(|()| request.responded(&engine, 401, START)),
        [401, 401, 401, 401, 401, 429]
    );
    assert_eq!(
        request.start(&engine, START + 10 * MINUTE).1,
        limited(300 * SECOND)
    );
    assert_eq!(
        attempt("pat", 2).responded(&engine, 401, START + 10 * MINUTE),
        401,
        "the account itself is not locked"
    );
    assert_eq!(request.responded(&engine, 200, START + 16 * MINUTE), 200);
}

#[test]
fn only_a_genuine_cookie_for_the_exact_spelling_makes_a_client_known() {
    let engine = login_with("");
    let [own, other, respelled] = ["pat", "sam", "Pat"]
        .map(|account| cookie_after(&attempt(account, 1), &engine, START).unwrap());
    let forged = format!(
        "{}{}{}",
        &own[..20],
        if &own[20..21] == "A" { "B" } else { "A" },
        &own[21..]
    );
    let status = |cookie: &str, now| {
        exhaust_strangers(&engine, "pat", now);
        attempt("pat", 2)
            .header("cookie", &format!("app=1; {cookie}"))
            .responded(&engine, 401, now)
    };
    assert_eq!(
        [
            &own,
            &other,
            &respelled,
            &forged,
            "weir_device=",
            "weir_device=AQ"
        ]
        .map(|cookie| status(cookie, START)),
        [401, 429, 429, 429, 429, 429]
    );
    assert_eq!(
        attempt("pat", 1).responded(&engine, 401, START),
        401,
        "known by its address"
    );
    assert_eq!(
        [364, 366].map(|days| status(&own, START + days * 24 * HOUR)),
        [401, 429]
    );
}

#[test]
fn a_cookie_holds_the_five_latest_accounts() {
    let engine = login_with("");
    let log_in = |cookie: String, account: u32| {
        cookie_after(
            &attempt(&format!("u{account}"), 1).header("cookie", &cookie),
            &engine,
            START,
        )
        .unwrap()
    };
    let cookie = [0, 1, 2, 2, 3, 4, 5]
        .into_iter()
        .fold(String::new(), log_in);
    let status = |account| {
        exhaust_strangers(&engine, account, START);
        attempt(account, 2)
            .header("cookie", &cookie)
            .responded(&engine, 401, START)
    };
    assert_eq!(["u0", "u1", "u5"].map(status), [429, 401, 401]);
}

#[test]
fn a_known_client_draws_on_its_cookie_then_its_address_then_the_strangers() {
    let engine = login_with("per_known_client: 2/h, per_account_ip: 3/h");
    let cookie = cookie_after(&attempt("pat", 1), &engine, START).unwrap();
    let guesses = (0..20).filter(|_| {
        attempt("pat", 1)
            .header("cookie", &cookie)
            .responded(&engine, 401, START)
            == 401
    });
    assert_eq!(guesses.count(), 2 + 2 + 3);
}

#[test]
fn a_hang_up_counts_unless_the_upstream_never_had_the_request() {
    let (engine, request) = (login_with("per_account_ip: 1/h"), attempt("pat", 1));
    for (was_sent, expected) in [(false, 502), (true, 429)] {
        let (mut admission, _) = request.start(&engine, START);
        if was_sent {
            admission.permit().sent();
        }
        admission.permit().finish(START).now_or_never().unwrap();
        assert_eq!(request.responded(&engine, 502, START), expected);
    }
}

#[test]
fn the_blocks_other_settings_hold() {
    let engine = login_with(
        "missing: ip, per_ip: 2/h, remember: false, per_route: 3/h, when: { form.grant: password }",
    );
    let nameless = call("POST /").body("grant=password");
    assert_eq!(
        cookie_after(
            &call("POST /").body("grant=password&user=pat"),
            &engine,
            START
        ),
        None
    );
    assert_eq!(
        [(); 3].map(|()| nameless.responded(&engine, 401, START)),
        [401, 401, 429]
    );
    assert_eq!(
        call("POST /")
            .body("grant=refresh")
            .responded(&engine, 401, START),
        401
    );
    let stuffing = |number| {
        call("POST /")
            .from(number)
            .body(format!("grant=password&user=u{number}"))
            .responded(&engine, 401, START)
    };
    assert_eq!([2, 3, 4, 5].map(stuffing), [401, 401, 401, 429]);
    assert_eq!(nameless.status(&login_with("")), 400);
    let shadow = login_with("mode: shadow");
    assert!((0..30).all(|_| attempt("pat", 1).responded(&shadow, 401, START) == 401));
}

#[test]
fn a_php_login_is_guarded_under_every_path_that_runs_its_script() {
    let engine = engine(
        "routes:
  - { name: script, path: /in.php, methods: POST, login: { account: query.u, success: { status: 302 } } }
  - { name: closed, path: /in.php/internal/*, deny: 403 }
  - { name: rest, path: /* }",
    );
    for (line, is_attempt) in [
        ("POST /in.php/x?u=pat", true),
        ("POST /IN.php/a.php/b.json?u=pat", true),
        ("POST /in.php%2Fx?u=pat", true),
        ("POST /in.php/x", false),
        ("POST /other.php/x?u=pat", false),
        ("POST /in.phpx/a?u=pat", false),
        ("GET /in.php/x?u=pat", false),
    ] {
        let request = call(line);
        let (mut flight, step) = request.start(&engine, START);
        assert_eq!(step, Step::Forward, "{line}");
        assert_eq!(flight.route().unwrap().name, "rest", "{line}");
        assert_eq!(
            flight.permit().info().attempt.is_some(),
            is_attempt,
            "{line}"
        );
    }
    assert_eq!(call("POST /in.php/internal/x?u=pat").status(&engine), 403);
}
