//! Verified crawlers, with lists and host names that the tests serve. No gateway here runs a preset.

use std::io::Write;

use nix::sys::signal::Signal;

use crate::assert_has;
use crate::support::*;

const LIST: &str = r#"{"creationTime":"2026-01-01T00:00:00.000000","prefixes":[{"ipv4Prefix":"192.0.2.0/28"},{"ipv6Prefix":"2001:db8::/64"}]}"#;
/// The status of a request that is verified to be the crawler's.
const VERIFIED: u16 = 418;

fn policy(source: &str) -> String {
    format!(
        "crawlers: [{{ name: acme, user_agent: '*AcmeBot*', {source} }}]
log: {{ access: all, file: access.log }}
routes: [{{ name: bots, when: {{ crawler: acme }}, deny: {VERIFIED} }}, {{ name: rest }}]"
    )
}

fn bot(ip: &str) -> Request {
    as_bot(get("/"), ip)
}

pub fn as_bot(request: Request, ip: &str) -> Request {
    request
        .header("X-Forwarded-For", ip)
        .header("User-Agent", "Mozilla/5.0 (compatible; acmebot/2.1)")
}

fn list_server(body: &str) -> Backend {
    let server = Backend::start();
    server.always(200, body);
    server
}

fn await_verified(weir: &Weir, ip: &str) {
    until("the crawler is verified", || {
        weir.status(&bot(ip)) == VERIFIED
    });
}

#[test]
fn a_crawler_needs_both_its_user_agent_and_an_address_from_its_list() {
    let lists = list_server(LIST);
    let target = lists.url();
    let moved = scripted(move |mut socket| {
        Connection::over(socket.try_clone().ok()?).head()?;
        write!(
            socket,
            "HTTP/1.1 301 Moved\r\nLocation: {target}/new\r\nContent-Length: 0\r\n\r\n"
        )
        .ok()
    });
    let policy = policy(&format!(
        "ranges: ['http://{moved}/old?token=hush', 198.51.100.7]"
    ));
    let (weir, _) = serve(&policy);
    await_verified(&weir, "192.0.2.1");
    let statuses = ["2001:db8::1", "198.51.100.7", "192.0.2.16"].map(|ip| weir.status(&bot(ip)));
    assert_eq!(statuses, [VERIFIED, VERIFIED, 200]);
    assert_eq!(
        weir.status(&get("/").header("X-Forwarded-For", "192.0.2.1")),
        200
    );

    weir.reload(&format!("{policy}\ncompress: true"));
    assert_eq!(
        (weir.status(&bot("192.0.2.1")), lists.count()),
        (VERIFIED, 1)
    );
    assert_has!(
        weir.ctl("status").ok().out,
        &format!("acme: 2 networks from http://{moved}/old, fetched")
    );
    assert_has!(weir.ctl("top --by crawler").ok().out, "acme");
    until("the log has both classes", || {
        let log = weir.files.read("access.log");
        log.contains(r#""visitor":"acme","class":"crawler","crawler":"acme""#)
            && log.contains(r#""class":"stranger""#)
    });

    // The commands find the list in the default `state_dir`.
    let explain = |ip| {
        weir.files
            .run(&format!("explain --ip {ip} -H User-Agent:AcmeBot /"))
            .out
    };
    assert_has!(explain("192.0.2.1"), "class crawler, crawler acme");
    assert_has!(
        explain("192.0.2.16"),
        "class stranger, not at an address of the crawler acme"
    );
    let line = |ip| {
        format!(
            "{ip} - - [01/Jan/2026:00:00:00 +0000] \"GET / HTTP/1.1\" 200 1 \"-\" \"AcmeBot\"\n"
        )
    };
    weir.files
        .write("combined", line("192.0.2.1") + &line("192.0.2.16"));
    let out = weir.files.run("replay --decisions combined").ok().out;
    let denied: Vec<_> = out
        .lines()
        .map(|line| line.contains("\"refused\""))
        .collect();
    assert_eq!(denied, [true, false], "{out}");
}

#[test]
fn the_last_good_list_outlasts_a_restart_and_bad_downloads() {
    let lists = list_server(LIST);
    let policy = policy(&format!("ranges: '{}/list'", lists.url()));
    let (mut weir, _backend) = serve(&format!("{policy}\nstate_dir: state"));
    await_verified(&weir, "192.0.2.1");
    let file = std::fs::read_dir(weir.files.path("state/crawlers"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let old = r#"{"version":1,"fetched":1700000000,"networks":["192.0.2.0/28"]}"#;
    for (status, body, cause) in [
        (500, LIST, "it answered 500"),
        (200, r#"{"prefixes":[]}"#, "no address"),
        (200, "<html>Sign in</html>", "is not an address"),
        (200, &LIST[..90], "not valid JSON"),
    ] {
        let files = weir.stop(Signal::SIGTERM);
        std::fs::write(&file, old).unwrap();
        lists.always(status, body);
        weir = files.start();
        assert_eq!(weir.status(&bot("192.0.2.1")), VERIFIED);
        until(cause, || weir.ctl("status").out.contains(cause));
        assert_eq!(weir.status(&bot("192.0.2.1")), VERIFIED);
    }
    lists.always(200, "# Our addresses\r\n203.0.113.0/24\r\n");
    await_verified(&weir, "203.0.113.1");
    assert_eq!(weir.status(&bot("192.0.2.1")), 200);
}

#[test]
fn no_request_waits_for_a_list() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (weir, _backend) = serve(&policy(&format!(
        "ranges: 'http://{}/'",
        silent.local_addr().unwrap()
    )));
    assert_eq!(weir.status(&bot("192.0.2.1")), 200);
    let list = &weir.api("status")["crawlers"][0];
    assert!(
        list["fetched"].is_null() && list["error"].is_null(),
        "{list}"
    );
}

/// A resolver in which 192.0.2.N has the Nth name, and only 192.0.2.4 is not confirmed forward.
pub const RESOLVER: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
static const char *names[] = {"A.Crawl.Acme.test", "evilcrawl.acme.test", "crawl.acme.test.evil.test", "a.crawl.acme.test"};
int getnameinfo(const struct sockaddr *address, socklen_t size, char *host, socklen_t host_size, char *service, socklen_t service_size, int flags) {
    unsigned last = ntohl(((struct sockaddr_in *)address)->sin_addr.s_addr) & 255;
    if (last < 1 || last > 4) return EAI_NONAME;
    snprintf(host, host_size, "%s", names[last - 1]);
    if (service) snprintf(service, service_size, "0");
    return 0;
}
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    int (*real)(const char *, const char *, const struct addrinfo *, struct addrinfo **) = dlsym(RTLD_NEXT, "getaddrinfo");
    const char *ip = !strcmp(name, "a.crawl.acme.test.") ? "192.0.2.1" : !strncmp(name, "evil", 4) ? "192.0.2.2" : "192.0.2.3";
    return real(ip, service, hints, found);
}
"#;

#[test]
fn reverse_dns_needs_a_name_in_the_domain_that_resolves_to_the_address() {
    let backend = Backend::start();
    let weir = Scratch::new()
        .preloading(RESOLVER)
        .serve(&backend, &policy("reverse_dns: .crawl.acme.test"));
    let forgers = ["192.0.2.2", "192.0.2.3", "192.0.2.4", "192.0.2.5"];
    assert_eq!(forgers.map(|ip| weir.status(&bot(ip))), [200; 4]);
    await_verified(&weir, "192.0.2.1");
    assert_eq!(forgers.map(|ip| weir.status(&bot(ip))), [200; 4]);
    assert_has!(weir.ctl("status").out, "acme: 1 verified by reverse DNS");
    let explain = |ip| {
        weir.files
            .run(&format!("explain --ip {ip} -H User-Agent:AcmeBot /"))
            .out
    };
    assert_has!(explain("192.0.2.1"), "class crawler");
    for ip in forgers {
        assert_has!(explain(ip), "class stranger");
    }
}

#[test]
fn replay_reads_classes_and_visitors_from_weirs_log() {
    let line = |ip: u8, class, id| {
        format!(
            "{{\"time\":{ip},\"ip\":\"192.0.2.{ip}\",\"class\":\"{class}\",\"visitor\":\"{id}\"}}\n"
        )
    };
    let log = [
        line(1, "returning", "0a"),
        line(2, "returning", "0a"),
        line(3, "returning", "0b"),
        line(4, "new", "0c"),
        line(4, "new", "0c"),
    ];
    let files =
        Scratch::with("limits: { a: { key: visitor, rate: 1/h, when: { class: returning } } }")
            .file("log", log.concat());
    let out = files.run("replay --decisions log").ok().out;
    let refused: Vec<_> = out
        .lines()
        .map(|line| line.contains("\"refused\""))
        .collect();
    assert_eq!(refused, [false, true, false, false, false], "{out}");
}

#[test]
fn a_condition_on_the_class_turns_visitors_on() {
    let explain = |policy| Scratch::with(policy).run("explain --json /").json();
    assert!(explain("")["class"].is_null());
    assert_eq!(
        explain("routes: [{ when: { class: stranger }, deny: 403 }]")["class"],
        "stranger"
    );
}

#[test]
fn a_wrong_crawler_is_an_error_that_names_the_cause() {
    for (policy, cause) in [
        ("crawlers: [gogle]".to_owned(), "did you mean `google`"),
        ("crawlers: [bing, bing]".to_owned(), "listed twice"),
        (policy(""), "add `ranges` or `reverse_dns`"),
        (policy("reverse_dns: com"), "not a domain"),
        (
            policy("reverse_dns: bc.googleusercontent.com"),
            "any customer",
        ),
        (
            policy("ranges: 'ftp://127.0.0.1/list'"),
            "starts with `https://`",
        ),
        (
            policy("ranges: 192.0.2.1").replace("crawler: acme", "crawler: acne"),
            "no listed crawler is named",
        ),
        (
            "limits: { a: { key: crawler, rate: 1/s } }".to_owned(),
            "no request could be from a crawler",
        ),
    ] {
        let output = Scratch::with(&policy).run("check");
        assert_eq!(output.code, 1, "{cause}");
        assert_has!(output.err, cause);
    }
}
