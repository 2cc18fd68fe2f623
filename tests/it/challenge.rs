//! The visitor cookie and the challenge, as programs see them. `challenge_browser` has the page itself.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use crate::assert_has;
use crate::login::attempt;
use crate::support::*;

const SECRET: &str = "secret: 0123456789abcdef0123456789abcdef";
const ALWAYS: &str =
    "routes: [{ path: /open, challenge: never }, { name: rest, challenge: always }]";
const DAY: i64 = 86_400;

/// A browser's request for a page, to which the backend responds with HTML.
pub fn page(target: &str) -> Request {
    get(target)
        .header("Accept", "text/html,*/*;q=0.8")
        .header("X-Reply", "Content-Type: text/html; charset=utf-8")
}

/// The value that a response gives to the cookie `name`.
fn set_cookie(response: &Message, name: &str) -> Option<String> {
    let mut lines = response.all("set-cookie").into_iter();
    let rest = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix('='))?;
    rest.split(';').next().map(str::to_owned)
}

pub fn visitor(response: &Message) -> Option<String> {
    set_cookie(response, "weir_visitor")
}

pub fn as_visitor(request: Request, cookie: &str) -> Request {
    request.header("Cookie", format!("weir_visitor={cookie}"))
}

fn bytes(value: &str) -> Vec<u8> {
    BASE64_URL_SAFE_NO_PAD.decode(value).unwrap()
}

/// The id and the issue time, which are at the same place in a cookie and in a challenge.
fn id_and_issue(value: &str) -> Vec<u8> {
    bytes(value)[2..18].to_vec()
}

/// The value with each of its bytes changed in turn.
fn alterations(value: &str) -> impl Iterator<Item = String> {
    let original = bytes(value);
    (0..original.len()).map(move |index| {
        let mut altered = original.clone();
        altered[index] ^= 1;
        BASE64_URL_SAFE_NO_PAD.encode(altered)
    })
}

pub fn challenge(weir: &Weir) -> String {
    set_cookie(&weir.send(&page("/")), "weir_challenge").unwrap()
}

/// The `Weir-Solution` that the solver in `scripts/lib` finds.
pub fn solve(challenge: &str) -> String {
    let script = "import sys; from lib.challenge import solve; print(solve(sys.argv[1]).headers['Weir-Solution'])";
    let mut python = std::process::Command::new("python3");
    python.current_dir(format!("{ROOT}/scripts"));
    python.args(["-B", "-c", script, &format!("weir_challenge={challenge}")]);
    Scratch::output(&mut python).ok().out.trim().to_owned()
}

pub fn redemption(solution: &str) -> Request {
    post("/", "").header("Weir-Solution", solution)
}

pub fn challenges(weir: &Weir, result: &str) -> u64 {
    weir.metric(&format!("weir_challenges_total{{result=\"{result}\"}}"))
}

#[test]
fn the_cookie_comes_only_with_pages_that_no_shared_cache_keeps() {
    let (weir, _) = serve(
        "visitors: {}\nroutes: [{ path: /cached, response_headers: { set: { Cache-Control: max-age=60 } } }, { name: rest }]",
    );
    for (stated, expected) in [
        ("X-Nothing: 1", Some("private")),
        ("Cache-Control: no-cache", Some("no-cache, private")),
        (
            "Cache-Control: max-age=60, Private",
            Some("max-age=60, Private"),
        ),
        ("Cache-Control: no-store", Some("no-store")),
        ("Expires: 0", Some("private")),
        ("Cache-Control: public", None),
        ("Cache-Control: max-age=60", None),
        ("Cache-Control: max-age=0, s-maxage=60", None),
        ("Surrogate-Control: max-age=60", None),
        ("Expires: Fri, 01 Jan 2100 00:00:00 GMT", None),
    ] {
        let response = weir.send(&page("/").header("X-Reply", stated));
        let with_cookie = visitor(&response).map(|_| response.all("cache-control").join("|"));
        assert_eq!(with_cookie.as_deref(), expected, "{stated}");
    }
    let data = get("/").header("Accept", "text/html");
    for request in [
        data,
        page("/").method("POST"),
        page("/").header("X-Status", 404),
        page("/cached"),
    ] {
        assert_eq!(visitor(&weir.send(&request)), None);
    }
    let secure = weir.send(&page("/").header("X-Forwarded-Proto", "https"));
    assert_has!(
        secure.all("set-cookie")[0],
        "Max-Age=31536000; Path=/; HttpOnly; SameSite=Lax; Secure"
    );

    assert!(!weir.ctl("status").out.contains("shared caches"));
    assert_eq!(weir.admitted(&page("/cached"), 40), 40);
    assert_has!(
        weir.ctl("status").out,
        "most pages are marked for shared caches"
    );
}

#[test]
fn a_config_without_visitors_sets_no_cookie_and_forwards_everything() {
    let (weir, backend) = serve("");
    let response = weir.send(&as_visitor(page("/"), "x").header("Weir-Solution", "x"));
    assert_eq!(
        (response.status, response.header("set-cookie")),
        (200, None)
    );
    assert_eq!(backend.last().header("cookie"), Some("weir_visitor=x"));
}

#[test]
fn a_good_cookie_counts_among_stale_ones_and_none_reaches_the_upstream() {
    let (weir, backend) = serve(ALWAYS);
    let good = visitor(&weir.send(&page("/open"))).unwrap();
    for altered in alterations(&good) {
        assert_eq!(weir.status(&as_visitor(get("/"), &altered)), 403);
    }
    let stale = alterations(&good).last().unwrap();
    let line =
        format!("weir_visitor={stale}; a=\"b c\"; weir_visitor={good}; weir_challenge=x; d=e");
    let response = weir.send(&page("/").header("Cookie", line));
    assert_eq!(
        (response.status, response.header("set-cookie")),
        (200, None)
    );
    assert_eq!(backend.last().all("cookie"), ["a=\"b c\"; d=e"]);
    assert_eq!(weir.status(&as_visitor(get("/"), &good)), 200);
    assert_eq!(backend.last().header("cookie"), None);
}

#[test]
fn the_cookie_survives_a_restart_and_lasts_a_year_from_the_latest_visit() {
    let backend = Backend::start();
    let weir = Scratch::new().with_clock_ahead(0).serve(&backend, ALWAYS);
    let first = visitor(&weir.send(&page("/open"))).unwrap();
    let restart_after = |weir: Weir, days: i64| {
        let files = weir.stop(Signal::SIGTERM);
        files.step_clock(days * DAY);
        files.start()
    };
    let weir = restart_after(weir, 300);
    let renewed = visitor(&weir.send(&as_visitor(page("/"), &first))).unwrap();
    assert_eq!(id_and_issue(&renewed), id_and_issue(&first));
    let weir = restart_after(weir, 400);
    let statuses = [&first, &renewed].map(|cookie| weir.status(&as_visitor(get("/"), cookie)));
    assert_eq!(statuses, [403, 200]);
}

#[test]
fn a_login_marks_the_cookie_and_one_account_is_one_client() {
    let policy =
        crate::login::policy("") + "\nlimits: { l: { key: visitor, rate: 3/h, routes: rest } }";
    let (weir, _) = serve(&policy);
    let before = visitor(&weir.send(&page("/"))).unwrap();
    assert_eq!(visitor(&weir.send(&attempt("pat", "wrong"))), None);
    let laptop = visitor(&weir.send(&as_visitor(attempt("pat", "right"), &before))).unwrap();
    assert_eq!(id_and_issue(&laptop), id_and_issue(&before));
    let phone = visitor(&weir.send(&attempt("Pat", "right"))).unwrap();
    let other = visitor(&weir.send(&attempt("sam", "right"))).unwrap();
    let admitted =
        |cookie, address| weir.admitted(&as_visitor(get("/").client(address), cookie), 2);
    assert_eq!(
        [
            admitted(&laptop, 1),
            admitted(&phone, 2),
            admitted(&other, 3)
        ],
        [2, 1, 2]
    );
}

#[test]
fn only_pages_are_challenged_and_no_cache_or_header_rule_changes_the_response() {
    let (weir, backend) = serve(&format!(
        "{ALWAYS}\nvisitors: {{ text: {{ language: de, title: 'Gleich <geht> es los' }} }}\n\
         response_headers: [{{ status: 4xx, set: {{ Cache-Control: 'public, max-age=60', CDN-Cache-Control: max-age=60, \
         Content-Security-Policy: \"script-src 'none'\", X-Own: kept }} }}]"
    ));
    let response = weir.send(&page("/a?b"));
    assert_eq!((response.status, response.retry_after()), (429, 5));
    assert_eq!(response.all("cache-control"), ["no-store"]);
    let others = ["cdn-cache-control", "x-own"].map(|name| response.header(name));
    assert_eq!(others, [None, Some("kept")]);
    let [policy] = response.all("content-security-policy")[..] else {
        panic!("the page needs exactly one policy");
    };
    assert_has!(policy, "script-src 'sha256-");
    assert_has!(
        response.text(),
        "lang=\"de\"",
        "<h1>Gleich &lt;geht&gt; es los</h1>"
    );
    assert!(!response.text().contains("noindex") && visitor(&response).is_none());
    until("the log has the outcome", || {
        weir.files
            .read("stdout")
            .contains("\"outcome\":\"challenged\"")
    });

    let feed = get("/feed")
        .header("User-Agent", "Mozilla/5.0")
        .header("Accept", "application/rss+xml");
    let form = post("/", "a=b").header("Accept", "text/html");
    for request in [get("/"), feed, form, page("/").method("HEAD")] {
        let response = weir.send(&request);
        assert_eq!(
            (response.status, response.header("set-cookie")),
            (403, None)
        );
    }
    for target in [
        "/robots.txt/more",
        "/a/robots.txt",
        "/.well-known/../a",
        "/.well-known/%2e%2e/a",
    ] {
        assert!(weir.status(&page(target)) >= 400, "{target}");
    }
    assert_eq!(backend.count(), 0);
    for target in ["/robots.txt", "/.well-known/security.txt"] {
        let response = weir.send(&page(target));
        assert_eq!((response.status, visitor(&response)), (200, None));
    }
}

#[test]
fn a_cache_in_front_gives_no_cookie_and_no_challenge_to_a_second_client() {
    let (weir, backend) = serve(ALWAYS);
    let cache = Nginx::start_with(
        &weir.files,
        "proxy_cache_path cache keys_zone=pages:1m;",
        &format!(
            "location / {{ proxy_pass http://{}; proxy_cache pages; proxy_cache_valid any 1h; \
             proxy_ignore_headers Set-Cookie; }}",
            weir.address
        ),
    );
    let twice = |request: Request, name: &str| {
        [(); 2].map(|()| set_cookie(&request.to(cache.address), name))
    };
    for (target, name) in [("/open", "weir_visitor"), ("/", "weir_challenge")] {
        let [first, second] = twice(page(target), name);
        assert_ne!(first.unwrap(), second.unwrap());
    }
    let shared = page("/open?shared").header("X-Reply", "Cache-Control: max-age=60");
    assert_eq!(
        (twice(shared, "weir_visitor"), backend.count()),
        ([None, None], 3)
    );
}

#[test]
fn a_solution_gives_one_id_at_any_address_and_instance() {
    let policy = format!("{SECRET}\n{ALWAYS}");
    let ((one, _), (other, backend)) = (serve(&policy), serve(&policy));
    let issued = challenge(&one);
    let solution = solve(&issued);
    let mut cookie = String::new();
    for address in 0..100 {
        let response = other.send(&redemption(&solution).client(address));
        assert_eq!(
            (response.status, response.header("cache-control")),
            (204, Some("no-store"))
        );
        cookie = visitor(&response).unwrap();
        assert_eq!(id_and_issue(&cookie), id_and_issue(&issued));
    }
    assert_eq!(
        (
            backend.count(),
            challenges(&one, "issued"),
            challenges(&other, "solved")
        ),
        (0, 1, 100)
    );
    let from_ipv6 = page("/").header("X-Forwarded-For", "2001:db8::1");
    assert_eq!(one.status(&as_visitor(from_ipv6, &cookie)), 200);

    let second_tab = as_visitor(redemption(&solve(&challenge(&one))), &cookie);
    assert_eq!(
        id_and_issue(&visitor(&one.send(&second_tab)).unwrap()),
        id_and_issue(&issued)
    );
}

#[test]
fn altered_solutions_are_refused_and_wrong_ones_are_rationed() {
    let (weir, _) = serve(ALWAYS);
    let issued = challenge(&weir);
    let solution = solve(&issued);
    let answers = &solution[issued.len()..];
    let mut malformed: Vec<String> = alterations(&issued)
        .map(|altered| altered + answers)
        .collect();
    malformed.extend([
        solution.replacen('.', "", 1),
        format!("{}.{}", &issued[..45], solution[45..].replacen('.', "", 1)),
        format!("{solution}.1"),
        format!("{solution}99999999999"),
        issued.clone(),
        "é".to_owned(),
    ]);
    for text in &malformed {
        let response = weir.send(&redemption(text));
        assert_eq!((response.status, visitor(&response)), (403, None), "{text}");
    }
    assert_eq!(weir.status(&as_visitor(get("/"), &issued)), 403);
    assert_eq!(challenges(&weir, "failed"), malformed.len() as u64);
    assert_eq!(weir.status(&redemption(&solution)), 204);

    let statuses: Vec<u16> = (0..8)
        .map(|_| weir.status(&redemption(&(challenge(&weir) + answers)).client(1)))
        .collect();
    assert_eq!((&statuses[..5], statuses[7]), (&[403; 5][..], 429));
}

#[test]
fn a_challenge_that_has_been_waited_for_gives_the_cookie_until_it_expires() {
    let policy = format!("{SECRET}\n{ALWAYS}");
    let backend = Backend::start();
    let [now, later, too_late] = [0, 60, 4_000].map(|ahead| {
        Scratch::new()
            .with_clock_ahead(ahead)
            .serve(&backend, &policy)
    });
    let bringing =
        |challenge: &str| page("/").header("Cookie", format!("weir_challenge={challenge}"));
    let unripe = challenge(&later);
    let early = now.send(&bringing(&unripe));
    assert_eq!(
        (early.status, set_cookie(&early, "weir_challenge")),
        (429, Some(unripe))
    );

    let issued = challenge(&now);
    let cookie = visitor(&later.send(&bringing(&issued))).unwrap();
    let has_waited = bytes(&cookie)[1] == 1;
    assert_eq!(
        (id_and_issue(&cookie), has_waited),
        (id_and_issue(&issued), true)
    );
    assert_eq!(challenges(&later, "waited"), 1);
    // Only the cookie's own solution makes it a solver's cookie.
    for (solved, has_waited) in [(challenge(&later), 1), (issued.clone(), 0)] {
        let response = later.send(&as_visitor(redemption(&solve(&solved)), &cookie));
        assert_eq!(bytes(&visitor(&response).unwrap())[1], has_waited);
    }
    assert_eq!(too_late.status(&bringing(&issued)), 429);
    assert_eq!(too_late.status(&redemption(&solve(&issued))), 403);
}

#[test]
fn a_shortage_challenges_only_strangers_pages_and_a_solution_is_redeemed_during_it() {
    let (weir, backend) = serve(
        "limits: { site: { key: global, rate: 20/h, fair: visitor } }\n\
         routes: [{ path: /open, challenge: never }, { name: rest }]",
    );
    assert_eq!(weir.status(&page("/")), 200);
    for address in 0..200 {
        weir.send(&page("/").client(address));
    }
    let issued = challenge(&weir);
    assert!(bytes(&issued)[1] > 16, "the work rises with the shortage");
    let forwarded = backend.count();
    let form = post("/", "a=b").header("Accept", "text/html");
    for request in [get("/"), form, page("/open"), page("/robots.txt")] {
        let response = weir.send(&request);
        assert_eq!(
            (response.status, response.header("set-cookie")),
            (429, None)
        );
    }
    assert_eq!(backend.count(), forwarded);
    let cookie = visitor(&weir.send(&redemption(&solve(&issued)))).unwrap();
    assert_eq!(
        weir.send(&as_visitor(page("/"), &cookie))
            .header("content-security-policy"),
        None
    );
}

#[test]
fn check_and_explain_know_of_the_challenge() {
    let files = Scratch::with(ALWAYS);
    assert_has!(
        files.run("check").ok().out,
        "visitors get a cookie",
        "challenging every stranger",
        "never challenging"
    );
    assert_has!(
        files.run("explain / -H Accept:text/html").out,
        "429",
        "a stranger gets the challenge page"
    );
    assert_has!(files.run("explain /").out, "403", "needs the cookie");
    let shared = Scratch::with("visitors: {}\nredis: redis://127.0.0.1:1").run("check");
    assert_has!(shared.err, "the visitor cookie with Redis needs `secret`");
}

#[test]
fn protect_gives_the_cookie_and_has_no_limit_by_address() {
    let (backend, files) = (Backend::start(), Scratch::new());
    let line = format!(
        "exec \"$0\" run --upstream {} --listen 127.0.0.1:0 --protect",
        backend.url()
    );
    let command = files.shell(&line);
    let weir = files.launch(command);
    let response = weir.send(&page("/"));
    assert_eq!(
        (visitor(&response).is_some(), response.header("ratelimit")),
        (true, None)
    );
}

#[test]
fn why_names_the_routes_that_always_challenge() {
    let (weir, _) = serve(
        "listen: ['127.0.0.1:0', { address: '127.0.0.1:0', decide: api }]
visitors: { challenge: always }
routes: [{ path: /open, challenge: never }, { path: /shut, deny: 403 }, { name: rest }]",
    );
    assert_eq!(weir.status(&get("/")), 403);
    let why = weir.ctl("why --ip 127.0.0.1").ok().out;
    assert_has!(why, "`challenge: always`: rest\n");

    let (weir, _) = serve("visitors: { challenge: when_busy }");
    let why = weir.ctl("why --ip 127.0.0.1").ok().out;
    assert!(!why.contains("challenge"));
}
