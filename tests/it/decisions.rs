//! `decide` listeners behind real proxies, each with its recipe from docs/decisions.md.

use std::net::{SocketAddr, TcpStream};

use crate::assert_has;
use crate::support::*;

/// The first block of code in `language` on a page of the docs.
pub fn documented(page: &str, language: &str) -> String {
    let text = std::fs::read_to_string(format!("{ROOT}/docs/{page}")).unwrap();
    let (_, rest) = text.split_once(&format!("```{language}\n")).unwrap();
    rest.split("\n```").next().unwrap().to_owned()
}

fn policy() -> String {
    format!(
        "client_ip: {{}}\napi_keys: {{ keys: {{ acme: {{ sha256: '{}', plan: pro }} }} }}
limits:
  search: {{ key: ip, rate: 3/h, routes: search }}
  deletes: {{ key: ip, rate: 1/h, when: {{ method: DELETE }} }}
  keys: {{ key: api_key, rate: 1/h, plans: {{ pro: 2/h }}, routes: api }}
routes:
  - {{ path: /admin/*, deny: 403 }}
  - {{ host: closed.test, deny: 404 }}
  - {{ path: /gone, deny: 410 }}
  - {{ path: /old/*, redirect: '/new/{{{{rest}}}}' }}
  - {{ name: api, path: /api/*, require_auth: true }}
  - {{ name: search, path: /search }}
  - {{ name: rest }}",
        sha256("secret")
    )
}

/// A gateway that gives decisions, and the backend behind the proxy that asks it.
pub struct Decider {
    pub weir: Weir,
    backend: Backend,
    /// Where that proxy is to listen.
    pub front: SocketAddr,
}

impl Decider {
    pub fn start(kind: &str) -> Decider {
        let config = format!(
            "listen: {{ address: '127.0.0.1:0', decide: {kind} }}\n{}",
            policy()
        );
        Decider {
            weir: Scratch::new().file("weir.yaml", config).start(),
            backend: Backend::start(),
            front: ([127, 0, 0, 1], free_port()).into(),
        }
    }

    /// The recipe in `language`, with this test's addresses.
    pub fn recipe(&self, language: &str) -> String {
        documented("decisions.md", language)
            .replace("127.0.0.1:8081", &self.weir.address.to_string())
            .replace("http://127.0.0.1:3000", &self.backend.url())
            .replace("127.0.0.1:3000", &self.backend.address.to_string())
    }

    /// Runs a proxy, and returns when it forwards.
    pub fn run(&self, line: &str) -> Process {
        let process = Process::spawn(&mut self.weir.files.shell(&format!(
            "PATH=$PATH:/usr/sbin HOME=$PWD exec {line} >proxy.log 2>&1"
        )));
        until("the proxy forwards", || {
            TcpStream::connect(self.front).is_ok() && get("/").to(self.front).status == 200
        });
        process
    }

    /// Sends one sequence of requests through the proxy and through Weir itself, and compares the responses.
    /// `passes_quota` says whether the proxy can add quota headers to an admitted response.
    pub fn compare_with_weir_itself(&self, passes_quota: bool) {
        let (inline, _backend) = serve(&policy());
        let forged = [
            ("X-Forwarded-For", "10.9.9.9"),
            ("X-Real-IP", "10.9.9.9"),
            ("Forwarded", "for=10.9.9.9"),
            ("X-Forwarded-Uri", "/"),
            ("X-Original-URI", "/"),
            ("X-Original-Method", "GET"),
            ("X-Forwarded-Method", "GET"),
            ("X-Forwarded-Host", "a.test"),
            ("X-Request-Id", "1"),
            ("X-Weir-Request-Id", "1"),
            ("X-Api-Key-Id", "root"),
            ("X-Weir-User", "root"),
            ("X-Weir-Tenant", "root"),
            (
                "Connection",
                "X-Forwarded-For, X-Forwarded-Uri, X-Forwarded-Host",
            ),
        ];
        let forging = |request: Request| {
            forged.iter().fold(request, |request, (name, value)| {
                request.header(name, value)
            })
        };
        let mut requests = vec![
            get("/search?q=1"),
            get("/SEARCH/"),
            get("//%73earch"),
            get("/search"),
            post("/search", "body"),
            get("/admin/a"),
            get("/gone"),
            get("/old/a"),
            // Its response's head is larger than nginx's default buffer.
            get(&format!("/old/{}", "a".repeat(6_000))),
            get("/%41dmin;x"),
            get("/").header("Host", "closed.test"),
            get("/api/a"),
            get("/api/a").key("wrong"),
            get("/a").method("DELETE"),
            post("/a", "x").header("X-HTTP-Method-Override", "DELETE"),
        ];
        requests.extend([(); 3].map(|()| get("/api/a").key("secret")));
        for (client, request) in (requests.iter().map(|request| (2, request.clone())))
            .chain(requests.iter().map(|request| (3, forging(request.clone()))))
        {
            let [own, theirs] = [inline.address, self.front]
                .map(|address| Connection::open_from(client, address).send(&request));
            let what = format!(
                "{} {} from {client}: {theirs:?}",
                request.method, request.target
            );
            assert_eq!(theirs.status, own.status, "{what}");
            for name in ["location", "www-authenticate"] {
                assert_eq!(theirs.header(name), own.header(name), "{what}");
            }
            if own.status == 429 {
                assert!(
                    theirs.retry_after().abs_diff(own.retry_after()) <= 2,
                    "{what}"
                );
            }
            let quota = |response: &Message| {
                ["ratelimit", "ratelimit-policy"]
                    .map(|name| Some(response.header(name)?.split(";t=").next()?.to_owned()))
            };
            assert!(
                quota(&theirs) == quota(&own) || (own.status == 200 && !passes_quota),
                "{what}"
            );
        }
        let ids: Vec<_> = self
            .backend
            .requests()
            .iter()
            .filter_map(|request| Some(request.header("x-api-key-id")?.to_owned()))
            .filter(|id| !id.is_empty())
            .collect();
        assert_eq!(ids, ["acme", "acme"]);
        for request in self.backend.requests() {
            for name in ["x-weir-user", "x-weir-tenant"] {
                assert_ne!(request.header(name), Some("root"), "{name}");
            }
        }
    }

    /// The status that a visitor gets while Weir is down.
    pub fn status_when_down(self) -> u16 {
        let _files = self.weir.stop(Signal::SIGKILL);
        get("/").to(self.front).status
    }

    fn nginx(&self, edit: impl Fn(String) -> String) -> Process {
        let recipe =
            edit(self.recipe("nginx")).replace("listen 8080", &format!("listen {}", self.front));
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        self.weir.files.write("nginx.conf", format!("daemon off; master_process off; pid nginx.pid; error_log nginx.log; events {{}} http {{ access_log off; {temporary} {recipe} }}"));
        self.run("nginx -e nginx.log -p \"$PWD\" -c nginx.conf")
    }
}

#[test]
fn nginx_gets_the_same_decisions_whatever_a_visitor_sends() {
    let decider = Decider::start("nginx");
    let _nginx = decider.nginx(|recipe| recipe);
    decider.compare_with_weir_itself(true);
    assert_eq!(decider.status_when_down(), 500);
}

#[test]
fn nginx_is_charged_once_for_a_request_that_it_asks_about_twice_and_can_fail_open() {
    let decider = Decider::start("nginx");
    let redirecting = "location /search { auth_request /_weir; error_page 403 = @refused; try_files /none /again; }\nlocation @admit";
    let _nginx = decider.nginx(|recipe| {
        recipe
            .replace("location @admit", redirecting)
            .replace("# error_page", "error_page")
    });
    assert_eq!(
        [(); 4].map(|()| get("/search").to(decider.front).status == 200),
        [true, true, true, false]
    );
    assert_eq!(decider.backend.last().target(), "/again");
    assert_eq!(decider.status_when_down(), 200);
}

#[test]
fn caddy_gets_the_same_decisions_whatever_a_visitor_sends() {
    let decider = Decider::start("caddy");
    let site = decider.recipe("caddyfile").replace(
        ":8080 {",
        &format!(":{} {{\nbind 127.0.0.1", decider.front.port()),
    );
    decider
        .weir
        .files
        .write("Caddyfile", format!("{{\nadmin off\n}}\n{site}\n"));
    let _caddy = decider.run("caddy run");
    decider.compare_with_weir_itself(true);
    assert_eq!(decider.status_when_down(), 502);
}

#[test]
fn a_rule_that_needs_a_body_or_a_response_is_never_skipped() {
    let rules = "limits: { slots: { key: ip, concurrency: 1, routes: slow } }
routes: [{ name: slow, path: /slow }, { path: /login, methods: POST, login: { account: form.user, success: { status: 200 } } }, { name: rest }]";
    let listener = "{ address: '127.0.0.1:0', decide: envoy }";
    let alone = Scratch::with(&format!("listen: {listener}\n{rules}")).run("check");
    assert_has!(
        alone.err,
        "the limit `slots` needs a body or a response",
        "`login` needs a body"
    );

    let (weir, backend) = serve(&format!("listen: [{listener}, '127.0.0.1:0']\n{rules}"));
    let ask = |request: Request| weir.send(&request.client(1).header("X-Forwarded-Proto", "https"));
    assert_eq!(
        [
            get("/slow"),
            get("/login").method("POST"),
            get("/login"),
            get("/a/../b")
        ]
        .map(|request| ask(request).status),
        [500, 500, 200, 400]
    );
    assert_has!(
        weir.send(&get("/")).text(),
        "must send one valid x-forwarded-for header"
    );
    weir.await_log("a decision has failed: the limit `slots`", 1);
    assert_eq!(
        (get("/slow").to(weir.listeners[1]).status, backend.count()),
        (200, 1)
    );
}

/// A request as Envoy asks about it.
pub fn as_envoy(request: Request) -> Request {
    request.client(1).header("X-Forwarded-Proto", "https")
}

#[test]
fn a_refusal_never_has_status_200_even_for_grpc() {
    let decider = Decider::start("envoy");
    let proxy = Http2::open(decider.weir.address, None);
    let grpc = |path| post(path, "").header("Content-Type", "application/grpc");
    let status = |request| proxy.send(&request).status;
    assert_eq!(
        [(); 4].map(|()| status(as_envoy(grpc("/search")))),
        [200, 200, 200, 429]
    );
    assert_eq!(
        ["/admin/a", "/api/a"].map(|path| status(as_envoy(grpc(path)))),
        [403, 401]
    );
    assert_eq!(status(grpc("/")), 500);
}

#[test]
fn a_proxy_on_loopback_is_not_capped_as_one_visitor() {
    let config = "listen: { address: '127.0.0.1:0', decide: envoy }\nmax_connections_per_ip: 2";
    let weir = Scratch::new().file("weir.yaml", config).start();
    let mut connections = [(); 5].map(|()| Connection::open(weir.address));
    for connection in &mut connections {
        assert_eq!(connection.send(&as_envoy(get("/"))).status, 200);
    }
}
