//! `weir suggest`, on logs that imitate ordinary sites and attacks on them.

mod guessing;

use serde_json::Value;

use crate::assert_has;
use crate::support::*;

/// A line of a Combined log, after the second of the day at which it was written.
type Line = (u32, String);

fn line(second: u32, ip: &str, request: &str, status: u16, referer: &str) -> Line {
    let time = format!(
        "05/Jan/2026:{:02}:{:02}:{:02} +0000",
        second / 3_600,
        second / 60 % 60,
        second % 60
    );
    (
        second,
        format!(
            "{ip} - - [{time}] \"{request} HTTP/1.1\" {status} 9 \"{referer}\" \"Mozilla/5.0\"\n"
        ),
    )
}

/// Sixty visitors, of whom some sign in at a path whose name says nothing; a webhook; and if
/// `guessers`, three programs that guess there.
fn site(guessers: u32) -> String {
    let mut lines = Vec::new();
    for visitor in 0..60 {
        let (ip, start) = (format!("198.51.100.{visitor}"), visitor * 50);
        lines.extend((0..10 + visitor % 20).map(|page| {
            line(
                start + page / 4,
                &ip,
                &format!("GET /page/{page}"),
                200,
                "-",
            )
        }));
        if visitor % 4 == 0 {
            lines.push(line(start + 20, &ip, "GET /members/enter", 200, "/"));
            lines.push(line(
                start + 30,
                &ip,
                "POST /members/enter",
                302,
                "/members/enter",
            ));
        }
    }
    lines.extend((0..300).map(|call| line(call * 10, "192.0.2.99", "POST /hooks/build", 204, "-")));
    for guesser in 0..guessers {
        lines.extend((0..200).map(|guess| {
            line(
                900 + guess,
                &format!("203.0.113.{guesser}"),
                "POST //members/enter",
                200,
                "-",
            )
        }));
    }
    lines.sort();
    lines.into_iter().map(|(_, line)| line).collect()
}

#[test]
fn a_suggestion_stops_the_guessing_and_refuses_no_visitor() {
    let files = Scratch::new().file("log", site(3));
    assert_has!(
        files.run("replay log").ok().out,
        "64 clients",
        "/members/enter",
        "No config"
    );
    let piped = Scratch::output(
        &mut files.shell("cat log | \"$0\" suggest --upstream http://127.0.0.1:9 -"),
    )
    .ok()
    .out;
    assert_has!(
        piped.replace("\n  # ", " "),
        "Guessing at /members/enter",
        "203.0.113.1 (",
        "fair: ip",
        "http://127.0.0.1:9"
    );
    assert!(!piped.contains("/hooks"), "{piped}");
    files.write("weir.yaml", &piped);
    files.run("check --strict").ok();

    let decisions = files.run("replay --decisions log").ok().out;
    let log = files.read("log");
    let refused = decisions
        .lines()
        .zip(log.lines())
        .filter(|(decision, _)| decision.contains("refused"));
    let (guesses, others): (Vec<_>, Vec<_>) =
        refused.partition(|(_, line)| line.starts_with("203."));
    assert!(
        guesses.len() > 550 && others.is_empty(),
        "{} and {others:?}",
        guesses.len()
    );
}

#[test]
fn a_suggestion_says_what_the_log_cannot_show() {
    let suggest = |log: String| Scratch::new().file("log", log).run("suggest log");
    assert_has!(suggest(site(0)).ok().out, "No path shows signs of guessing");
    assert_has!(
        suggest(site(0).replace("198.51.100.", "162.158.0."))
            .ok()
            .out,
        "Cloudflare",
        "trusted_proxies"
    );
    assert_has!(
        suggest(site(0).replace("198.51.100.", "10.0.0.")).ok().out,
        "load balancer"
    );
    let little = suggest(line(0, "192.0.2.7", "GET /", 200, "-").1);
    assert_eq!((little.code, little.out.as_str()), (1, ""));
    assert_has!(little.err, "too little traffic", "1 request");
}

/// `count` requests from one address, `gap` seconds apart. `{}` in the request is replaced by its number.
fn repeated(
    ip: &str,
    count: u32,
    gap: f64,
    request: &str,
    status: u16,
    referer: &str,
) -> Vec<Line> {
    let one = |number: u32| {
        let second = 1_000 + (f64::from(number) * gap) as u32;
        line(
            second,
            ip,
            &request.replace("{}", &number.to_string()),
            status,
            referer,
        )
    };
    (0..count).map(one).collect()
}

/// `each` requests from each of `addresses` addresses.
fn crowd(addresses: u32, each: u32, request: &str, status: u16, referer: &str) -> Vec<Line> {
    let one = |number: u32| {
        let ip = format!(
            "198.18.{}.{}",
            number % addresses / 250,
            number % addresses % 250
        );
        line(number * 3, &ip, request, status, referer)
    };
    (0..addresses * each).map(one).collect()
}

fn edited(lines: Vec<Line>, from: &str, to: &str) -> Vec<Line> {
    lines
        .into_iter()
        .map(|(second, text)| (second, text.replace(from, to)))
        .collect()
}

fn as_user(user: &str, lines: Vec<Line>) -> Vec<Line> {
    edited(lines, " - - [", &format!(" - {user} ["))
}

/// The config that is suggested for some traffic beside forty visitors who read pages.
struct Suggested {
    files: Scratch,
    config: Value,
    /// The whole file, with each comment on one line.
    text: String,
}

impl Suggested {
    fn of(parts: &[Vec<Line>]) -> Suggested {
        let mut lines = parts.concat();
        for visitor in 0..40 {
            let ip = format!("198.51.100.{visitor}");
            lines.extend((0..6).map(|page| {
                line(
                    visitor * 90 + page * 20,
                    &ip,
                    &format!("GET /page/{page}"),
                    200,
                    "/",
                )
            }));
        }
        lines.sort();
        let files = Scratch::new().file(
            "log",
            lines.into_iter().map(|(_, text)| text).collect::<String>(),
        );
        let text = files.run("suggest log").ok().out;
        files.write("weir.yaml", &text);
        files.run("check --strict").ok();
        Suggested {
            files,
            config: serde_yaml::from_str(&text).unwrap(),
            text: text.replace("\n  # ", " "),
        }
    }

    /// The lines of the log that the config refuses.
    fn refused(&self) -> Vec<String> {
        let (decisions, log) = (
            self.files.run("replay --decisions log").ok().out,
            self.files.read("log"),
        );
        let refused = decisions
            .lines()
            .zip(log.lines())
            .filter(|(decision, _)| decision.contains("refused"));
        refused.map(|(_, line)| line.to_owned()).collect()
    }
}

const CLIENT: &str = "203.0.113.9";

#[test]
fn assets_scanners_and_floods_do_not_raise_the_limit_on_pages() {
    let suggested = Suggested::of(&[
        repeated("192.0.2.1", 900, 0.01, "GET /img/{}.PNG?v=1", 200, "/"),
        repeated("192.0.2.1", 50, 0.01, "GET /img/gone-{}.png", 404, "/"),
        repeated("203.0.113.1", 250, 0.1, "GET /old/{}.php", 404, "-"),
        repeated("203.0.113.2", 200, 0.1, "GET /item/{}", 404, "-"),
        repeated("203.0.113.2", 20, 0.1, "GET /", 200, "-"),
        repeated(CLIENT, 3_000, 0.02, "GET /search?q={}", 200, "-"),
    ]);
    let limits = &suggested.config["limits"];
    assert_eq!(
        [
            &limits["per-ip"]["rate"],
            &limits["per-ip"]["wait"],
            &limits["per-ip-assets"]["rate"]
        ],
        ["150/min", "5s", "2000/min"]
    );
    assert_eq!(limits["scanners"]["count_if"]["status"], 404);
    assert_has!(
        suggested.text,
        "the heaviest made 3.",
        "2 scanners,",
        "from 2 clients. Refused most often: 203.0.113.1 ("
    );
    let refused = suggested.refused();
    assert!(
        refused.len() > 2_500 && refused.iter().all(|line| line.starts_with(CLIENT)),
        "{}",
        refused.len()
    );
}

#[test]
fn large_pages_load_whole_although_the_log_had_none() {
    let suggested = Suggested::of(&[]);
    let mut lines = Vec::new();
    for visitor in ["192.0.2.1", "192.0.2.2", "192.0.2.3"] {
        lines.extend(repeated(visitor, 150, 0.0, "GET /static/{}.js", 200, "/"));
        lines.extend(repeated(visitor, 150, 0.0, "GET /avatars/{}", 200, "/"));
    }
    suggested.files.write(
        "pages",
        lines.into_iter().map(|(_, text)| text).collect::<String>(),
    );
    let report = suggested.files.run("replay --json pages").ok().json();
    assert_eq!(
        ["allowed", "delayed"].map(|name| report[name].clone()),
        [900, 0]
    );
}

#[test]
fn many_light_addresses_get_auto_and_fair_visitor() {
    let few = Suggested::of(&[]).config;
    assert_eq!(
        (
            few["upstreams"]["app"].get("fair"),
            &few["limits"]["everyone"]["fair"]
        ),
        (None, &"ip".into())
    );
    let many = Suggested::of(&[crowd(2_000, 2, "GET /commit", 200, "-")]);
    let upstream = &many.config["upstreams"]["app"];
    assert_eq!(
        [&upstream["max_in_flight"], &upstream["fair"]],
        ["auto", "visitor"]
    );
    assert_eq!(
        (
            many.config["limits"].get("everyone"),
            many.refused().first()
        ),
        (None, None)
    );
}

#[test]
fn limits_by_address_are_not_enforced_behind_an_unknown_proxy() {
    let suggested = Suggested::of(&[repeated("10.0.0.1", 500, 1.0, "GET /page/{}", 200, "/")]);
    assert_eq!(suggested.config["limits"]["per-ip"]["mode"], "shadow");
}
