//! What a client sees.

use serde_json::json;

use crate::assert_has;
use crate::support::*;

#[test]
fn a_refusal_is_a_problem_document_on_a_connection_that_stays_open() {
    let (weir, _) = serve(
        "limits: { per-key: { key: api_key, rate: 5/h }, daily: { key: api_key, rate: 50000/day } }",
    );
    let mut connection = Connection::open(weir.address);
    assert_eq!(
        connection.send(&get("/")).header("ratelimit"),
        Some("\"per-key\";r=4;t=720;a=4;w=720")
    );
    assert_eq!(weir.admitted(&get("/"), 9), 4);

    let refusal = connection.send(&post("/", "x".repeat(20_000)));
    let wait = refusal.retry_after();
    assert!((660..=720).contains(&wait));
    let state = format!("\"per-key\";r=0;t={wait};a=0;w={wait}");
    let headers = [
        "cache-control",
        "ratelimit-policy",
        "ratelimit",
        "content-type",
    ]
    .map(|name| refusal.header(name).unwrap());
    assert_eq!(
        headers,
        [
            "no-store",
            "\"per-key\";q=5;w=3600",
            &state,
            "application/problem+json"
        ]
    );
    let document = refusal.json();
    let expected = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded", "title": "Quota Exceeded", "status": 429,
        "detail": "5 requests per hour per API key", "violated-policies": ["per-key"], "retry_after": wait,
        "request_id": document["request_id"].as_str().filter(|id| id.len() == 32),
    });
    assert_eq!(document, expected);
    assert_eq!(
        [get("/").method("HEAD"), get("/")].map(|request| connection.send(&request).status),
        [429, 429]
    );
}

#[test]
fn the_wait_is_the_longest_rounded_up_and_jitter_only_adds() {
    let (weir, _) = serve("limits: { quick: { key: ip, rate: 5/s, burst: 1 } }");
    let mut connection = Connection::open(weir.address);
    assert_eq!(
        eventually("one is refused", || Some(connection.send(&get("/")))
            .filter(|answer| answer.status == 429))
        .retry_after(),
        1
    );

    let (weir, _) = serve(
        "response: { retry_jitter: 1h }\nlimits: { a: { key: ip, rate: 1/h }, b: { key: ip, rate: 1/2h }, c: { key: ip, rate: 9/h } }",
    );
    weir.send(&get("/"));
    let refusals: Vec<_> = (0..20).map(|_| weir.send(&get("/"))).collect();
    assert_eq!(refusals[0].json()["violated-policies"], json!(["a", "b"]));
    assert!(
        refusals
            .iter()
            .all(|refusal| (7_100..=10_800).contains(&refusal.retry_after()))
    );
    assert!(refusals.iter().any(|refusal| refusal.retry_after() > 7_300));
}

#[test]
fn each_dialect_is_spoken_and_the_stricter_side_wins() {
    let limits = "limits: { all: { key: global, rate: 6/day }, trial: { key: ip, rate: 1/h, mode: shadow }, per-ip: { key: ip, rate: 10/10h, warn_at: 30% } }";
    let (weir, _) = serve(&format!(
        "{limits}\nresponse: {{ headers: [IETF, legacy, x-ratelimit] }}"
    ));
    let first = weir.send(
        &get("/")
            .header("X-Reply", "RateLimit: \"app\";r=50;t=1")
            .header("X-Reply", "X-RateLimit-Remaining: 50"),
    );
    let legacy = [
        "ratelimit-limit",
        "ratelimit-remaining",
        "ratelimit-reset",
        "x-ratelimit-limit",
        "x-ratelimit-remaining",
    ];
    assert_eq!(
        legacy.map(|name| first.all(name).join(",")),
        ["10", "9", "3600", "10", "9"]
    );
    assert_eq!(first.all("ratelimit"), ["\"per-ip\";r=9;t=3600;a=9;w=3600"]);
    assert!(
        first
            .header("x-ratelimit-reset")
            .unwrap()
            .parse::<u64>()
            .unwrap()
            > 1_700_000_000
    );

    let second = weir.send(
        &get("/")
            .header("X-Reply", "RateLimit: \"app\";r=2;t=1")
            .header("X-Reply", "X-RateLimit-Remaining: 2"),
    );
    assert_eq!(
        [second.all("ratelimit"), second.all("x-ratelimit-remaining")],
        [["\"app\";r=2;t=1"], ["2"]]
    );
    assert_eq!(
        [second, weir.send(&get("/"))].map(|answer| answer.all("x-ratelimit-warning").join(",")),
        ["", "\"per-ip\""]
    );

    weir.reload(&format!("{limits}\nresponse: {{ headers: none }}"));
    assert_eq!(weir.send(&get("/")).header("ratelimit"), None);
    weir.reload(limits);
    let [_, _, global] = [(); 3].map(|()| weir.send(&get("/")));
    assert_eq!((global.status, global.header("ratelimit")), (429, None));
}

#[test]
fn a_browser_gets_a_page() {
    let (limits, browser) = (
        "limits: { per-ip: { key: ip, rate: 1/h } }",
        get("/").header("Accept", "text/html,*/*;q=0.8"),
    );
    let (weir, _) = serve(limits);
    weir.send(&browser);
    let page = weir.send(&browser);
    assert_eq!(
        page.header("content-type"),
        Some("text/html; charset=utf-8")
    );
    assert_has!(
        page.text(),
        "<h1>Too Many Requests</h1>",
        "try again in 60 minutes"
    );

    weir.files
        .write("slow.html", "<p>Back in {{retry_after}} s");
    weir.reload(&format!(
        "{limits}\nresponse: {{ pages: {{ 429: slow.html }} }}"
    ));
    let own = weir.send(&browser);
    assert_eq!(own.text(), format!("<p>Back in {} s", own.retry_after()));
}

#[test]
fn a_visitors_page_has_a_date_and_no_words_from_the_config() {
    // In the last two hours of a month, the page would give the wait in minutes.
    let mid_month: jiff::Timestamp = "2040-01-15T12:00:00Z".parse().unwrap();
    let ahead = mid_month.as_second() - jiff::Timestamp::now().as_second();
    let weir = Scratch::new().with_clock_ahead(ahead).serve(
        &Backend::start(),
        "limits: { searches: { key: query.q, rate: 1/month } }",
    );
    let browser = get("/?q=shoes").header("Accept", "text/html");
    weir.send(&browser);
    let page = weir.send(&browser);
    assert_has!(
        page.text(),
        "The limit of 1 request per month has been reached.",
        ">1 February 2040 at 00:00 UTC</time>"
    );
    assert!(!page.text().contains("query.q") && !page.text().contains("hours"));
    assert_has!(weir.send(&get("/?q=shoes")).text(), "per query.q");

    weir.reload("routes: [{ deny: 403 }]");
    assert_has!(
        weir.send(&browser).text(),
        "You do not have access to this page."
    );
}

#[test]
fn a_preflight_meets_only_the_global_and_per_ip_limits() {
    let (weir, _) = serve(&format!(
        "response: {{ cors_origins: 'https://*.example.test' }}
api_keys: {{ keys: {{ a: {{ sha256: '{}' }} }} }}
limits: {{ per-ip: {{ key: ip, rate: 4/h }}, per-key: {{ key: api_key, rate: 1/h }} }}
routes: [{{ require_auth: true }}]",
        sha256("a")
    ));
    let preflight = |origin| {
        get("/")
            .method("OPTIONS")
            .header("Origin", origin)
            .header("Access-Control-Request-Method", "PUT")
    };
    let stranger = weir.send(&preflight("https://evil.test"));
    assert_eq!(
        (
            stranger.status,
            stranger.header("access-control-allow-origin"),
            stranger.header("www-authenticate")
        ),
        (401, None, Some("Bearer"))
    );
    assert_eq!(weir.admitted(&preflight("https://app.example.test"), 9), 3);
}

#[test]
fn weirs_other_answers_are_problem_documents_too() {
    let (weir, backend) = serve(&format!(
        "upstreams:
  app: {{ servers: 'BACKEND', timeouts: {{ response: 200ms }} }}
  down: http://127.0.0.1:{}
routes: [{{ path: /old, deny: 410 }}, {{ path: /down, upstream: down }}, {{ path: /slow, upstream: app }}]",
        free_port()
    ));
    for (target, status) in [
        ("/old", 410),
        ("/down", 502),
        ("/slow", 504),
        ("/none", 404),
        ("/a/%2e%2e/b", 400),
    ] {
        let answer = weir.send(&get(target).header("X-Hold", 1));
        assert_eq!(
            (answer.status, answer.header("content-type")),
            (status, Some("application/problem+json")),
            "{target}"
        );
        assert_eq!(answer.json()["status"], status);
    }
    assert_eq!(backend.count(), 1);
}

#[test]
fn curl_finishes_a_batch_by_honouring_retry_after() {
    let (weir, backend) = serve("limits: { per-ip: { key: ip, rate: 2/s } }");
    let url = format!("http://{}/[1-5]", weir.address);
    Scratch::output(weir.files.command("curl").args([
        "--noproxy",
        "*",
        "-fsS",
        "--retry",
        "1",
        &url,
    ]))
    .ok();
    assert_eq!(backend.count(), 5);
}

#[test]
fn curl_gets_the_refusal_of_an_upload_over_http2() {
    let (weir, _) = serve("routes: [{ deny: 403 }]");
    weir.files.write("upload", vec![0; 3_000_000]);
    let curl = format!(
        "curl --noproxy '*' -so /dev/null -w '%{{http_code}}' --http2-prior-knowledge --data-binary @upload {}",
        weir.address
    );
    assert_eq!(Scratch::output(&mut weir.files.shell(&curl)).out, "403");
}
