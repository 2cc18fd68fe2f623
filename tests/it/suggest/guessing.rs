//! What `weir suggest` calls guessing, what it is unsure about, and what it leaves alone.

use super::{CLIENT, Line, Suggested, as_user, crowd, edited, repeated};
use crate::assert_has;

#[test]
fn ordinary_repetition_is_not_called_guessing_and_is_not_refused() {
    let git = "GET /pat/app.git/info/refs?service=git-upload-pack";
    let cases = [
        (
            "telemetry",
            vec![
                crowd(300, 2, "POST /metrics/sticker/438", 200, "-"),
                crowd(5, 1, "GET /metrics/sticker/438", 200, "-"),
            ],
        ),
        (
            "polling",
            vec![
                repeated(CLIENT, 1, 0.0, "GET /status", 200, "/"),
                repeated(CLIENT, 900, 2.0, "POST /status", 200, "/status"),
                crowd(8, 2, "POST /status", 200, "/status"),
            ],
        ),
        (
            "polling beside a login",
            vec![repeated(
                CLIENT,
                900,
                2.0,
                "POST /login/status",
                200,
                "/login",
            )],
        ),
        (
            "a session's heartbeat",
            vec![repeated(CLIENT, 900, 2.0, "POST /api/session", 200, "/")],
        ),
        (
            "posts that get 404",
            vec![
                repeated(CLIENT, 60, 1.0, "POST /", 404, "-"),
                crowd(20, 1, "GET /", 200, "-"),
            ],
        ),
        (
            "a login that is not there",
            vec![repeated(CLIENT, 60, 1.0, "POST /wp-login.php", 404, "-")],
        ),
        (
            "a webhook that fails",
            vec![repeated(CLIENT, 300, 2.0, "POST /hooks/auth", 500, "-")],
        ),
        (
            "posts that a firewall refuses",
            vec![repeated(CLIENT, 300, 2.0, "POST /comments", 403, "-")],
        ),
        (
            "an expired token",
            vec![
                repeated(CLIENT, 50, 1.0, "GET /api/inbox", 200, "-"),
                repeated(CLIENT, 900, 2.0, "GET /api/inbox", 401, "-"),
            ],
        ),
        (
            "a token that expired before the log began",
            vec![
                crowd(10, 30, "POST /api/sync", 200, "-"),
                repeated(CLIENT, 900, 2.0, "POST /api/sync", 401, "-"),
            ],
        ),
        (
            "visitors who are not logged in",
            vec![crowd(200, 2, "GET /api/session", 401, "/")],
        ),
        (
            "tokens that are renewed",
            vec![
                crowd(50, 8, "POST /oauth/token", 200, "-"),
                crowd(50, 2, "POST /oauth/token", 401, "-"),
            ],
        ),
        (
            "a background job",
            vec![repeated(
                CLIENT,
                900,
                2.0,
                "POST /wp-admin/admin-ajax.php?action=jobs",
                401,
                "-",
            )],
        ),
        (
            "git",
            vec![
                repeated(CLIENT, 200, 5.0, git, 401, "-"),
                as_user("ci", repeated(CLIENT, 200, 5.0, git, 200, "-")),
                as_user(
                    "ci",
                    repeated(
                        CLIENT,
                        200,
                        5.0,
                        "POST /pat/app.git/git-upload-pack",
                        200,
                        "-",
                    ),
                ),
            ],
        ),
        (
            "WebDAV",
            vec![
                repeated(CLIENT, 300, 1.0, "PROPFIND /dav", 401, "-"),
                as_user("pat", repeated(CLIENT, 300, 1.0, "PROPFIND /dav", 207, "-")),
                as_user(
                    "pat",
                    repeated(CLIENT, 2_000, 0.05, "PUT /dav/{}", 201, "-"),
                ),
            ],
        ),
        (
            "Jetpack",
            vec![edited(
                repeated(CLIENT, 200, 3.0, "POST /xmlrpc.php?for=jetpack", 200, "-"),
                "Mozilla/5.0",
                "Jetpack by WordPress.com",
            )],
        ),
        (
            "people who log in",
            vec![
                crowd(80, 1, "GET /login", 200, "/"),
                crowd(80, 1, "POST /login", 302, "/login"),
                crowd(30, 1, "POST /login", 200, "/login"),
            ],
        ),
        (
            "apps that log in",
            vec![
                crowd(80, 2, "POST /api/login", 200, "-"),
                crowd(15, 2, "POST /api/login", 401, "-"),
            ],
        ),
        (
            "a script that logs in for each call",
            vec![
                repeated(CLIENT, 200, 3.0, "POST /api/login", 200, "-"),
                repeated(CLIENT, 200, 3.0, "GET /api/report", 200, "-"),
            ],
        ),
        (
            "a package manager",
            vec![
                repeated(CLIENT, 400, 0.1, "GET /maven/{}.pom", 404, "-"),
                repeated(CLIENT, 40, 1.0, "GET /maven/own/{}.pom", 200, "-"),
            ],
        ),
    ];
    for (name, parts) in cases {
        let suggested = Suggested::of(&parts);
        assert!(
            suggested.text.contains("No path shows signs of guessing"),
            "{name}: {}",
            suggested.text
        );
        assert_eq!(suggested.config["limits"].get("scanners"), None, "{name}");
        assert_eq!(suggested.refused().first(), None, "{name}");
    }
}

#[test]
fn guessing_is_claimed_where_tries_fail_or_the_path_is_a_login() {
    let guesses = |request, status| repeated(CLIENT, 300, 1.0, request, status, "-");
    let names = ["root", "admin", "test", "pat", "guest", "oracle"];
    let cases = [
        ("/xmlrpc.php", vec![guesses("POST //xmlrpc.php", 200)]),
        (
            "/wp-login.php",
            vec![
                guesses("POST /wp-login.php", 200),
                guesses("GET /wp-login.php", 200),
            ],
        ),
        (
            "/api/v1/login",
            vec![
                guesses("POST /api/v1/login", 401),
                crowd(30, 1, "POST /api/v1/login", 200, "/"),
            ],
        ),
        (
            "/session",
            vec![
                guesses("POST /session", 401),
                crowd(30, 1, "POST /session", 201, "/"),
            ],
        ),
        (
            "/entrar",
            vec![
                guesses("POST /entrar", 401),
                crowd(30, 1, "GET /entrar", 200, "/"),
                crowd(30, 1, "POST /entrar", 302, "/"),
            ],
        ),
        ("/users/sign_in", vec![guesses("POST /users/sign_in", 422)]),
        (
            "/login",
            vec![guesses("POST /login", 302), guesses("GET /login", 200)],
        ),
        (
            "/signin",
            vec![repeated(CLIENT, 600, 50.0, "POST /signin", 401, "-")],
        ),
        (
            "/index.php?title=special:userlogin",
            vec![
                guesses("POST /index.php?title=Special%3AUserLogin", 200),
                repeated("192.0.2.1", 50, 2.0, "POST /index.php?title=Home", 200, "/"),
            ],
        ),
        (
            "/manager",
            names
                .map(|name| as_user(name, repeated(CLIENT, 50, 6.0, "GET /manager", 401, "-")))
                .to_vec(),
        ),
    ];
    for (path, parts) in cases {
        let suggested = Suggested::of(&parts);
        assert_has!(suggested.text, &format!("Guessing at {path}:"));
        let refused = suggested.refused();
        assert!(refused.len() > 280, "{path}: {}", refused.len());
        assert_eq!(refused.iter().find(|line| !line.starts_with(CLIENT)), None);
    }
    let spread = Suggested::of(&[crowd(200, 2, "POST /login", 401, "-")]);
    assert_has!(
        spread.text,
        "Guessing at /login:",
        "Each address makes few tries"
    );
}

#[test]
fn a_doubtful_case_is_named_and_its_limit_is_in_shadow_mode() {
    let cases = [
        (
            "unsure-1-check-tries",
            repeated(CLIENT, 300, 2.0, "POST /api/check", 401, "-"),
        ),
        (
            "unsure-1-token-tries",
            repeated(CLIENT, 300, 2.0, "POST /oauth/token", 400, "-"),
        ),
        (
            "unsure-1-dav-tries",
            as_user(
                "pat",
                repeated(CLIENT, 300, 10.0, "PROPFIND /dav", 401, "-"),
            ),
        ),
        (
            "unsure-1-login-tries",
            repeated(CLIENT, 300, 30.0, "POST /login", 302, "-"),
        ),
        (
            "per-ip-strict",
            repeated(CLIENT, 2_000, 0.05, "POST /hooks/build", 204, "-"),
        ),
    ];
    for (limit, lines) in cases {
        let suggested = Suggested::of(&[lines, crowd(30, 1, "POST /oauth/token", 200, "-")]);
        assert_has!(
            suggested.text,
            "Weir is unsure about",
            "If enforced, it would have refused"
        );
        assert!(
            !suggested.text.contains("Guessing at"),
            "{}",
            suggested.text
        );
        assert_eq!(
            suggested.config["limits"][limit]["mode"], "shadow",
            "{limit}"
        );
        assert_eq!(suggested.refused().first(), None, "{limit}");
    }
}

#[test]
fn a_path_that_a_client_chose_cannot_change_the_config() {
    let suggested = Suggested::of(&[repeated(
        CLIENT,
        100,
        1.0,
        "POST /%7Ba%7D%20%23/login",
        401,
        "-",
    )]);
    assert_has!(
        suggested.text,
        "# Guessing at /%7Ba%7D%20%23/login: you must write the route"
    );
    assert_eq!(suggested.config.get("routes"), None);
}

const OFFICE: &str = "192.0.2.50";

/// Eighty people who log in at a form that redirects. If `shows_failures`, thirty also mistype and get 200.
fn people_at_a_form(shows_failures: bool) -> Vec<Line> {
    let typo = if shows_failures { 200 } else { 302 };
    [
        crowd(80, 1, "GET /login", 200, "/"),
        crowd(80, 1, "POST /login", 302, "/login"),
        crowd(30, 1, "POST /login", typo, "/login"),
    ]
    .concat()
}

/// Many people behind one address, who log in 150 times and mistype 30 times.
fn office() -> Vec<Line> {
    [
        repeated(OFFICE, 150, 5.0, "GET /login", 200, "/"),
        repeated(OFFICE, 150, 5.0, "GET /app.js", 200, "/login"),
        repeated(OFFICE, 150, 5.0, "POST /login", 302, "/login"),
        repeated(OFFICE, 30, 25.0, "POST /login", 200, "/login"),
    ]
    .concat()
}

#[test]
fn an_enforced_limit_leaves_room_for_clients_that_are_not_surely_guessing() {
    let guesses = |status| repeated(CLIENT, 800, 1.0, "POST /login", status, "-");
    let monitor = repeated(OFFICE, 300, 60.0, "POST /login", 302, "-");
    for (parts, least_refused) in [
        ([people_at_a_form(true), guesses(200), office()], 600),
        ([people_at_a_form(false), guesses(302), monitor], 700),
    ] {
        let suggested = Suggested::of(&parts);
        assert_has!(suggested.text, "Guessing at /login: 1 client made 800");
        let refused = suggested.refused();
        assert!(refused.len() > least_refused, "{}", refused.len());
        assert_eq!(refused.iter().find(|line| !line.starts_with(CLIENT)), None);
    }
}

#[test]
fn no_room_is_left_for_an_unsure_program_if_the_limit_would_then_stop_nothing() {
    let suggested = Suggested::of(&[
        repeated(CLIENT, 120, 1.0, "POST /login", 302, "-"),
        repeated(OFFICE, 90, 1.0, "POST /login", 302, "-"),
    ]);
    assert_has!(
        suggested.text,
        "Guessing at /login: 1 client",
        "so the limit may refuse it"
    );
    let refused = suggested.refused();
    assert!(
        refused
            .iter()
            .filter(|line| line.starts_with(CLIENT))
            .count()
            > 100
    );
}

#[test]
fn a_few_names_that_fail_again_and_again_are_not_called_guessing() {
    let git = "GET /pat/app.git/info/refs?service=git-upload-pack";
    let fetches = || repeated(CLIENT, 90, 180.0, git, 401, "-");
    let expired = ["ann", "bo", "cy"].map(|name| [fetches(), as_user(name, fetches())].concat());
    let poller = |request| as_user("tv", repeated(CLIENT, 2_000, 1.0, request, 401, "-"));
    for lines in [
        expired.concat(),
        poller("GET /api/notes"),
        poller("POST /api/login"),
    ] {
        let suggested = Suggested::of(&[lines]);
        assert_has!(suggested.text, "Weir is unsure about");
        assert!(
            !suggested.text.contains("Guessing at"),
            "{}",
            suggested.text
        );
        assert_eq!(suggested.refused().first(), None);
    }
}

#[test]
fn a_limit_at_a_git_path_is_never_enforced() {
    let tries = |number| {
        let lines = repeated(CLIENT, 10, 30.0, "GET /pat/app/info/refs", 401, "-");
        as_user(&format!("user{number}"), lines)
    };
    let suggested = Suggested::of(&(0..40).map(tries).collect::<Vec<_>>());
    assert_has!(
        suggested.text,
        "Guessing at /pat/app/info/refs:",
        "Git gets 401 before each success"
    );
    assert_eq!(suggested.refused().first(), None);
}

#[test]
fn a_redirect_is_a_success_only_at_a_form_whose_failures_look_different() {
    let monitor = || repeated(CLIENT, 300, 60.0, "POST /login", 302, "-");
    assert_has!(
        Suggested::of(&[people_at_a_form(true), monitor(), office()]).text,
        "No path shows signs of guessing"
    );
    assert_has!(
        Suggested::of(&[people_at_a_form(false), monitor()]).text,
        "Weir is unsure about /login",
        "300 got a redirect, but"
    );
}
