//! Routes with `files`, beside nginx where it serves the same.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};

use crate::assert_has;
use crate::support::*;

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|at| b'a' + (at % 23) as u8).collect()
}

fn site() -> Scratch {
    let files = [
        "index.html",
        "docs/index.html",
        "a b.txt",
        "été.css",
        "100%.png",
        "plain",
        "bare/a.json",
        "app.php",
        ".env",
        ".well-known/security.txt",
    ];
    let site = files.into_iter().fold(Scratch::new(), |site, name| {
        site.file(&format!("www/{name}"), name)
    });
    site.file("www/empty.txt", "")
        .file("www/small.txt", pattern(2_000))
        .file("www/large.bin", pattern(500_000))
}

fn serve_site(policy: &str) -> (Weir, Backend) {
    let backend = Backend::start();
    (site().serve(&backend, policy), backend)
}

/// The parts of a successful response that must be the same as nginx's.
fn essence(response: &Message) -> String {
    let kind = response.header("content-type").unwrap_or_default();
    let body = match kind.split_once("boundary=") {
        Some((_, boundary)) => response.text().replace(boundary, ""),
        None => response.text(),
    };
    let headers = ["etag", "last-modified", "content-range"].map(|name| response.header(name));
    match response.status {
        200 | 206 => format!(
            "{} {headers:?} {} {}",
            response.status,
            kind.split(';').next().unwrap(),
            sha256(&body)
        ),
        304 => format!("304 {headers:?}"),
        status => format!("{status} {:?}", response.header("content-range")),
    }
}

#[test]
fn files_are_served_as_nginx_serves_them() {
    let (weir, _) = serve_site("routes: [{ files: www }]");
    let types = "types { text/html html; text/plain txt; text/css css; image/png png; application/json json; }";
    let nginx = Nginx::start_with(
        &weir.files,
        types,
        "root www; default_type application/octet-stream;",
    );
    let paths = [
        "/",
        "/docs/",
        "/docs",
        "/bare",
        "/bare/",
        "/a%20b.txt",
        "/%C3%A9t%C3%A9.css",
        "/100%25.png",
        "/plain",
        "/plain/",
        "/bare/a.json?x=1",
        "/missing",
        "/empty.txt",
        "/PLAIN",
        "//docs//index.html",
        "/.well-known/security.txt",
    ];
    let mut requests: Vec<Request> = paths
        .iter()
        .flat_map(|path| [get(path), get(path).method("HEAD")])
        .collect();
    requests.push(post("/plain", "a"));
    for path in ["/small.txt", "/large.bin"] {
        let whole = weir.send(&get(path));
        let (tag, date) = (
            whole.header("etag").unwrap(),
            whole.header("last-modified").unwrap(),
        );
        let long_ago = "Sat, 01 Jan 2000 00:00:00 GMT";
        let conditions = [
            ("If-None-Match", tag),
            ("If-None-Match", &format!("\"a\", W/{tag}")),
            ("If-None-Match", "\"a\""),
            ("If-None-Match", "*"),
            ("If-Modified-Since", date),
            ("If-Modified-Since", long_ago),
            ("If-Match", tag),
            ("If-Match", "\"a\""),
            ("If-Unmodified-Since", date),
            ("If-Unmodified-Since", long_ago),
        ];
        requests.extend(conditions.map(|(name, value)| get(path).header(name, value)));
        let ranges = [
            "0-0",
            "10-",
            "-10",
            "-9999999",
            "5-9999999",
            "100-300000",
            "0-9,20-29",
            "0-9, -5",
            "0-9,9999999-",
            "9999999-",
            "9-1",
            "x",
            "0-,0-",
        ];
        requests.extend(ranges.map(|range| get(path).header("Range", format!("bytes={range}"))));
        requests.push(get(path).header("Range", "lines=1-2"));
        requests.extend([tag, date, "\"a\"", long_ago].map(|version| {
            get(path)
                .header("Range", "bytes=1-2")
                .header("If-Range", version)
        }));
    }
    requests.push(get("/empty.txt").header("Range", "bytes=0-"));
    let http2 = Http2::open(weir.address, None);
    for request in requests {
        let (theirs, what) = (
            essence(&request.to(nginx.address)),
            (&request.target, &request.headers),
        );
        assert_eq!(essence(&weir.send(&request)), theirs, "{what:?}");
        assert_eq!(
            essence(&http2.send(&request)),
            theirs,
            "over HTTP/2: {what:?}"
        );
    }
    assert_eq!(
        weir.send(&get("//docs?a=1")).header("location"),
        Some("/docs/?a=1")
    );
}

#[test]
fn nothing_hidden_or_outside_is_served_and_the_root_can_be_swapped() {
    let files = site()
        .file("secret.txt", "no")
        .file("next/index.html", "next");
    symlink("../secret.txt", files.path("www/out.txt")).unwrap();
    symlink("www", files.path("current")).unwrap();
    nix::unistd::mkfifo(&files.path("www/pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let weir = files.serve(&Backend::start(), "routes: [{ path: /docs/*, deny: 403 }, { path: /old/*, strip_prefix: true, files: current }, { files: current }]");
    for (path, status) in [
        ("/.env", 404),
        ("/%2eenv", 404),
        ("/out.txt", 404),
        ("/pipe", 404),
        ("/../secret.txt", 400),
        ("/docs%2findex.html", 403),
        ("/old/docs/", 403),
        ("/old/plain", 200),
    ] {
        assert_eq!(weir.status(&get(path)), status, "{path}");
    }
    symlink("next", weir.files.path("link")).unwrap();
    fs::rename(weir.files.path("link"), weir.files.path("current")).unwrap();
    assert_eq!(weir.send(&get("/")).text(), "next");
}

#[test]
fn a_root_that_holds_a_private_file_is_an_error() {
    let check = |policy: &str| {
        let files = Scratch::with(policy).file("sites/a.yaml", "routes: [{ files: . }]");
        let files = files
            .file("www/users", "# none")
            .file("www/.users", "# none");
        files.file("www/404.html", "gone").run("check")
    };
    for (policy, what) in [
        ("routes: [{ files: . }]", "the config file"),
        (
            "routes: [{ include: sites/a.yaml }]",
            "the config file sites/a.yaml",
        ),
        (
            "auth: { a: { basic: www/users } }\nroutes: [{ files: www, auth: a }]",
            "the password file",
        ),
        (
            "state_dir: www/state\nroutes: [{ files: www }]",
            "the state directory",
        ),
        (
            "log: { file: www/access.txt }\nroutes: [{ files: www, upstream: app }]",
            "the log",
        ),
    ] {
        assert_has!(check(policy).err, &format!("this folder holds {what}"));
    }
    check("auth: { a: { basic: www/.users } }\nresponse: { pages: { 404: www/404.html } }\nroutes: [{ files: www, auth: a }]").ok();
    check("routes: [{ files: ., upstream: app }]").ok();
}

#[test]
fn a_protected_file_is_protected_under_its_other_urls() {
    let files = site().file("users", "# none");
    let files = [
        "plain.gz",
        "small.txt.br",
        "index.html.gz",
        "open/index.html",
    ]
    .iter()
    .fold(files, |files, name| {
        files.file(&format!("www/{name}"), name)
    });
    let weir = files.serve(
        &Backend::start(),
        "auth: { staff: { basic: users } }
routes:
  - { path: [/docs/index.html, /plain, /], auth: staff, files: www }
  - { path: /small.txt, deny: 403 }
  - { path: /open/, files: www }
  - { path: /open/*, auth: staff, files: www }
  - { path: /old/*, strip_prefix: true, files: www }
  - { files: www }",
    );
    for (path, status) in [
        ("/docs/", 401),
        ("/old/docs/", 401),
        ("/index.html", 401),
        ("/index.html.gz", 401),
        ("/plain.gz", 401),
        ("/plain%2Eg%7a", 401),
        ("/plain.gz/.", 401),
        ("/small.txt.br", 403),
        ("/open/", 200),
        ("/a%20b.txt", 200),
    ] {
        assert_eq!(weir.status(&get(path)), status, "{path}");
    }
}

#[test]
fn beside_an_upstream_only_static_files_come_from_disk_and_they_need_no_slot() {
    let (weir, backend) = serve_site(
        "upstreams: { app: { servers: 'BACKEND', max_in_flight: 1 } }\nroutes: [{ files: www, upstream: app }]",
    );
    for request in [
        get("/app.php"),
        get("/app.php/a.css"),
        get("/plain"),
        get("/missing.css"),
        get("/bare"),
        get("/.env"),
        post("/a%20b.txt", ""),
    ] {
        assert_eq!(weir.send(&request).text(), "ok", "{}", request.target);
    }
    let mut busy = Connection::open(weir.address);
    busy.write(get("/slow").header("X-Hold", 1).bytes());
    backend.await_count(8);
    assert_eq!(weir.send(&get("/a%20b.txt")).text(), "a b.txt");
    assert_eq!(weir.status(&get("/missing.css")), 503);
    backend.release();
}

#[test]
fn twins_compression_and_the_fallback_are_chosen_for_each_request() {
    let (weir, _) =
        serve_site("routes: [{ files: { root: www, fallback: /index.html }, compress: true }]");
    let fetch = |path, codings| weir.send(&get(path).header("Accept-Encoding", codings));
    assert_eq!(fetch("/users/7", "").text(), "index.html");
    let compressed = fetch("/small.txt", "zstd");
    assert_eq!(
        zstd::decode_all(&compressed.body[..]).unwrap(),
        pattern(2_000)
    );
    assert_eq!(
        weir.status(&get("/small.txt").header("If-None-Match", compressed.header("etag").unwrap())),
        304
    );

    weir.files.write("www/small.txt.gz", "gz");
    weir.files.write("www/small.txt.br", "br");
    let best = fetch("/small.txt", "gzip, br");
    assert_eq!(
        ["content-encoding", "content-type", "vary"].map(|name| best.header(name).unwrap()),
        ["br", "text/plain", "Accept-Encoding"]
    );
    assert_eq!(fetch("/small.txt", "gzip, br;q=0").text(), "gz");
    assert_eq!(fetch("/small.txt", "identity").body, pattern(2_000));
    let twin = fs::File::options()
        .write(true)
        .open(weir.files.path("www/small.txt.br"));
    twin.unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(
        fetch("/small.txt", "gzip, br").text(),
        "gz",
        "a stale twin is passed over"
    );

    let mut connection = Connection::open(weir.address);
    connection.write(get("/plain").bytes().repeat(300));
    assert!((0..300).all(|_| connection.message().unwrap().text() == "plain"));
    weir.files.write("www/plain", "new");
    until("a much requested file has changed", || {
        connection.send(&get("/plain")).text() == "new"
    });
}

#[test]
fn a_download_holds_its_slot_and_never_mixes_two_versions_of_a_file() {
    const LENGTH: usize = 64 << 20;
    let policy = "limits: { one: { key: global, concurrency: 1 } }\nroutes: [{ files: www }]";
    let (weir, _) = serve_site(policy);
    let path = weir.files.path("www/huge");
    let begin = || {
        fs::File::create(&path)
            .and_then(|file| {
                file.set_len(LENGTH as u64)
                    .and_then(|()| file.set_modified(std::time::UNIX_EPOCH))
            })
            .unwrap();
        eventually("the slot is free", || {
            let mut connection = Connection::open(weir.address);
            let head = connection.write(get("/huge").bytes()).head().unwrap();
            (head.status == 200).then_some((connection, head))
        })
    };
    let (mut connection, head) = begin();
    assert_eq!(weir.status(&get("/plain")), 429);
    weir.files.write("www/huge", "replaced");
    weir.reload(policy);
    assert!(connection.body(head).unwrap().body == vec![0; LENGTH]);

    let (mut connection, head) = begin();
    fs::File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .write_all_at(b"x", LENGTH as u64 - 1)
        .unwrap();
    assert!(connection.body(head).is_none());

    let (mut connection, head) = begin();
    let writer = fs::File::options().write(true).open(&path).unwrap();
    writer.write_all_at(b"appended", LENGTH as u64).unwrap();
    assert!(connection.body(head).unwrap().body == vec![0; LENGTH]);

    let (mut connection, head) = begin();
    writer
        .write_all_at(b"a longer version", LENGTH as u64 - 1)
        .unwrap();
    assert!(connection.body(head).is_none());
    drop(begin());
    until("a client that leaves frees the slot", || {
        weir.status(&get("/plain")) == 200
    });
}

#[test]
fn a_slow_disk_stalls_no_other_request_and_slow_downloads_count_as_buffered() {
    let files = site().preloading(
        r#"#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <fcntl.h>
        #include <string.h>
        #include <unistd.h>
        char *realpath(const char *path, char *real) {
            if (strstr(path, "plain")) close(creat("disk-is-asked", 0600));
            while (strstr(path, "plain") && access("disk-is-back", F_OK)) usleep(1000);
            return ((char *(*)(const char *, char *))dlsym(RTLD_NEXT, "realpath"))(path, real);
        }"#,
    );
    let weir = files.serve(
        &Backend::start(),
        "threads: 1\nmax_buffered: 1MiB\nroutes: [{ path: /app }, { files: www }]",
    );
    let mut stalled = Connection::open(weir.address);
    stalled.write(get("/plain").bytes());
    until("the disk is asked", || {
        weir.files.path("disk-is-asked").exists()
    });
    assert_eq!(
        [get("/app"), get("/")].map(|request| weir.status(&request)),
        [200, 200]
    );
    weir.files.write("disk-is-back", "");
    assert_eq!(stalled.message().unwrap().text(), "plain");

    fs::File::create(weir.files.path("www/huge"))
        .unwrap()
        .set_len(64 << 20)
        .unwrap();
    let mut readers = [(); 12].map(|()| Connection::open(weir.address));
    readers
        .iter_mut()
        .for_each(|reader| _ = reader.write(get("/huge").bytes()));
    until("the cap is reached", || {
        weir.metric("weir_cap_reached_total{cap=\"buffered\"}") > 0
    });
}

#[test]
fn a_route_has_its_own_error_pages_and_matches_on_its_listeners_port() {
    let (public, private) = (free_port(), free_port());
    let weir = site().file("404.html", "own {{status}}").file("4xx.html", "common").serve(
        &Backend::start(),
        &format!("listen: ['127.0.0.1:{public}', '127.0.0.1:{private}']\nresponse: {{ pages: {{ 4xx: 4xx.html }} }}
routes: [{{ port: {private}, files: www, response: {{ pages: {{ 404: 404.html }} }} }}, {{ deny: 404 }}]"),
    );
    let page = |path| {
        get(path)
            .header("Accept", "text/html")
            .header("Host", format!("localhost:{private}"))
    };
    assert_eq!(
        ["/plain", "/missing", "/bare/"].map(|path| page(path).to(weir.listeners[1]).text()),
        ["plain", "own 404", "common"]
    );
    assert_eq!(weir.send(&page("/plain")).text(), "common");
}
