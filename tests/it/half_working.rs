//! Upstreams that half work, and connections that may not be shared.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::assert_has;
use crate::support::*;

/// Takes requests and answers none. The result counts them.
fn silent() -> (std::net::SocketAddr, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    let address = scripted(move |socket| {
        let mut peer = Connection::over(socket);
        loop {
            peer.message()?;
            counted.fetch_add(1, SeqCst);
        }
    });
    (address, count)
}

#[test]
fn a_connection_that_ntlm_or_negotiate_has_authenticated_stays_with_its_client() {
    // As IIS does, it takes every request on a connection for that of whoever last logged in on it.
    let iis = || {
        scripted(|socket| {
            let (mut peer, mut user) = (Connection::over(socket), "nobody".to_owned());
            loop {
                if let Some(credentials) = peer.message()?.header("authorization") {
                    user = credentials.rsplit(' ').next()?.to_owned();
                }
                peer.write(format!(
                    "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{user}",
                    user.len()
                ));
            }
        })
    };
    let policy = format!(
        "upstreams: {{ app: {{ servers: ['http://{}', 'http://{}'] }} }}",
        iis(),
        iis()
    );
    let (weir, _) = serve(&policy);
    for scheme in ["NTLM", "negotiate"] {
        let mut owner = Connection::open(weir.address);
        let login = get("/").header("Authorization", format!("{scheme} pat"));
        assert_eq!(owner.send(&login).text(), "pat");
        weir.reload(&policy);
        for _ in 0..4 {
            assert_eq!(weir.send(&get("/")).text(), "nobody");
            assert_eq!(
                owner.send(&get("/").client(7)).text(),
                "nobody",
                "another client of the same proxy"
            );
            assert_eq!(owner.send(&get("/")).text(), "pat");
        }
        drop(owner);
        assert_eq!(Http2::open(weir.address, None).send(&login).text(), "pat");
        assert!((0..4).all(|_| weir.send(&get("/")).text() == "nobody"));
    }
}

#[test]
fn servers_that_never_answer_are_passed_over_and_their_trials_fail_no_request() {
    let (good, (first, tried), (second, _)) = (Backend::start(), silent(), silent());
    let servers = format!("['http://{first}', 'http://{second}', BACKEND]");
    let weir = Weir::start(
        &good,
        &format!("upstreams: {{ app: {{ servers: {servers}, timeouts: {{ response: 700ms }} }} }}"),
    );
    let at_first = at_once(18, |_| weir.status(&get("/")));
    assert_eq!(count(&at_first, 504), 12);

    until("a silent server has had a trial", || {
        assert_eq!(
            [weir.status(&get("/")), weir.status(&post("/", "x"))],
            [200, 200]
        );
        tried.load(SeqCst) > 6
    });
    assert_has!(weir.log(), "is failing, and is passed over");
}

#[test]
fn a_silent_server_is_found_out_even_if_clients_give_up_first() {
    let (address, tried) = silent();
    let (weir, _) = serve(&format!("upstreams: {{ app: 'http://{address}' }}"));
    let mut clients = [(); 3].map(|()| Connection::open(weir.address));
    clients
        .iter_mut()
        .for_each(|client| _ = client.write(get("/").bytes()));
    until("the server has the requests", || tried.load(SeqCst) == 3);
    throughout(Duration::from_millis(2_100), "the clients wait", || {
        !weir.log().contains("clients give up")
    });
    drop(clients);
    weir.await_log("clients give up before it answers", 1);
}

#[test]
fn the_one_good_address_of_a_name_is_found_among_many_that_refuse() {
    let port = free_port();
    let backend = Backend::at(&format!("127.0.0.19:{port}"), Connection::over);

    let source = "#include <netdb.h>\n#include <arpa/inet.h>\n#include <stdlib.h>
        int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
            *found = 0;
            for (int last = 11; last < 20; last++) {
                struct sockaddr_in *address = calloc(1, sizeof *address);
                *address = (struct sockaddr_in) { AF_INET, 0, { htonl(0x7f000000 + last) } };
                struct addrinfo *next = calloc(1, sizeof *next);
                *next = (struct addrinfo) { .ai_family = AF_INET, .ai_addrlen = sizeof *address, .ai_addr = (void *) address, .ai_next = *found };
                *found = next;
            }
            return 0;
        }
        void freeaddrinfo(struct addrinfo *found) {}";

    let weir = Scratch::new().preloading(source).serve(
        &backend,
        &format!("upstreams: {{ app: 'http://many.test:{port}' }}"),
    );
    assert_eq!(weir.admitted(&post("/", "x"), 20), 20);
}

#[test]
fn a_slow_resolvers_answer_is_used() {
    let backend = Backend::start();
    let source = "#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <unistd.h>
        int getaddrinfo(const char *name, const char *service, const void *hints, void *found) {
            int (*real)(const char *, const char *, const void *, void *) = dlsym(RTLD_NEXT, \"getaddrinfo\");
            sleep(3);
            return real(\"127.0.0.1\", service, hints, found);
        }";
    let policy = format!(
        "upstreams: {{ app: 'http://slow.test:{}' }}",
        backend.address.port()
    );
    let weir = Scratch::new().preloading(source).serve(&backend, &policy);
    until("the name has its address", || weir.status(&get("/")) == 200);
}

#[test]
fn servers_that_all_fail_their_checks_are_tried_anyway_unless_the_file_says_not_to() {
    let backend = Backend::start();
    let policy = |more| {
        let check = format!("path: /healthz, every: 50ms, timeout: 20ms, host: check.test{more}");
        format!(
            "upstreams: {{ app: {{ servers: BACKEND, request_headers: {{ set: {{ X-Sleep: 200 }} }}, health_check: {{ {check} }} }} }}"
        )
    };
    let weir = Weir::start(&backend, &policy(""));
    weir.await_log("is unhealthy", 1);
    assert_eq!(weir.status(&get("/")), 200);
    weir.reload(&policy(", fail_open: false"));
    assert_eq!(weir.status(&get("/")), 503);
    assert_eq!(backend.requests()[0].all("host"), ["check.test"]);
}

#[test]
fn health_checks_get_the_upstreams_request_headers_that_have_no_variable() {
    let (_weir, backend) = serve(
        "request_headers: { set: { X-File: a } }
upstreams:
  app:
    servers: BACKEND
    health_check: { path: /healthz }
    request_headers: { set: { User-Agent: probe, X-Two: [a, b], X-Client: 'at {{ip}}' } }",
    );
    backend.await_count(1);
    assert_eq!(
        ["user-agent", "x-two", "x-client", "x-file"]
            .map(|name| backend.last().all(name).join(" ")),
        ["probe", "a b", "", ""]
    );
}

#[test]
fn a_connection_is_given_up_before_the_time_that_its_server_states() {
    let closed = Arc::new(AtomicUsize::new(0));
    let counted = closed.clone();
    let address = scripted(move |socket| {
        socket
            .set_read_timeout(Some(Duration::from_secs(15)))
            .ok()?;
        let mut peer = Connection::over(socket);
        peer.message()?;
        peer.write("HTTP/1.1 204 No Content\r\nKeep-Alive: max=100, timeout=1\r\n\r\n");
        counted.fetch_add(peer.is_closed().into(), SeqCst);
        None
    });
    let (weir, _) = serve(&format!("upstreams: {{ app: 'http://{address}' }}"));
    assert_eq!(weir.status(&post("/", "x")), 204);
    until("Weir has closed it", || closed.load(SeqCst) == 1);
}

#[test]
fn a_silent_server_is_found_out_even_if_clients_give_up_at_once() {
    let (address, tried) = silent();
    let (weir, _) = serve(&format!("upstreams: {{ app: 'http://{address}' }}"));
    for sent in 1..=15 {
        let mut client = Connection::open(weir.address);
        client.write(get("/").bytes());
        until("the server has the request", || tried.load(SeqCst) == sent);
    }
    weir.await_log("clients give up before it answers", 1);
}
