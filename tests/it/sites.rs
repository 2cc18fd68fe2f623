//! The examples of whole sites, as they are shipped but for their addresses.

use crate::support::*;

/// Returns when the example serves `example.com` over HTTPS. `backends` stand for ports 3000 and up.
fn run(example: &str, pebble: &Pebble, backends: &[&Backend]) -> Weir {
    let mut files = Scratch::new().file("ca.pem", pebble.own.pem());
    let folder = std::path::Path::new(ROOT).join("examples").join(example);
    for file in crate::layout::files_under(&folder) {
        let name = file.strip_prefix(&folder).unwrap().to_str().unwrap();
        files = files.file(name, std::fs::read(&file).unwrap());
    }
    let mut config = files
        .read("weir.yaml")
        .replace("0.0.0.0:443", &format!("127.0.0.1:{}", pebble.tls_port))
        .replace("0.0.0.0:80", &format!("127.0.0.1:{}", pebble.http_port))
        .replace("127.0.0.1:9090", "127.0.0.1:0")
        .replace(
            "directory: staging",
            &format!("directory: '{}'\n  ca: ca.pem", pebble.directory()),
        );
    assert!(config.contains("ca.pem"), "it would ask a public authority");
    for (port, backend) in (3000..).zip(backends) {
        config = config.replace(&format!("http://127.0.0.1:{port}"), &backend.url());
    }
    let weir = files.file("weir.yaml", config).start();
    weir.await_log("obtained a certificate for example.com", 1);
    weir
}

#[test]
fn the_rails_site_takes_websockets_and_large_uploads() {
    let (pebble, app) = (Pebble::started(3_600), Backend::start());
    let weir = run("rails", &pebble, &[&app]);
    weir.await_log("obtained a certificate for www.example.com", 1);
    let connect = |host| pebble.client().connect(weir.address, host).unwrap().0;
    let send =
        |request: Request| connect("example.com").send(&request.header("Host", "example.com"));

    assert_eq!(
        get("/")
            .header("Host", "example.com")
            .to(weir.listeners[1])
            .status,
        308
    );
    let www = connect("www.example.com").send(&get("/a?b").header("Host", "www.example.com"));
    assert_eq!(www.header("location"), Some("https://example.com/a?b"));
    assert!(send(get("/")).header("strict-transport-security").is_some());
    assert_eq!(app.last().header("x-forwarded-proto"), Some("https"));
    assert_eq!(send(get("/wp-login.php")).status, 404);
    assert_eq!(
        send(post("/posts", "").header("Content-Length", 20 << 20)).status,
        413
    );
    assert_eq!(
        send(post("/rails/active_storage/disk/a", vec![b'x'; 20 << 20]).method("PUT"))
            .body
            .len(),
        20 << 20
    );

    let mut cable = connect("example.com");
    cable.write(
        get("/cable")
            .header("Host", "example.com")
            .header("Upgrade", "websocket")
            .header("Connection", "Upgrade")
            .bytes(),
    );
    assert_eq!(cable.head().unwrap().status, 101);
    assert_eq!(cable.write("ping").exactly(4).unwrap(), b"ping");
    let guesses = [(); 6].map(|()| {
        send(post("/session", "email_address=pat@example.com").header("X-Status", 302)).status
    });
    assert_eq!(guesses, [302, 302, 302, 302, 302, 429]);
}

#[test]
fn the_single_page_app_gets_its_shell_for_every_page_and_its_api_beside_it() {
    let (pebble, api) = (Pebble::started(3_600), Backend::start());
    let weir = run("single-page-app", &pebble, &[&api]);
    weir.files.write("dist/assets/app-1a2b.js", "script");
    let mut connection = pebble
        .client()
        .connect(weir.address, "example.com")
        .unwrap()
        .0;
    for (target, text, caching) in [
        ("/api/users?page=2", "ok", None),
        (
            "/assets/app-1a2b.js",
            "script",
            Some("public, max-age=31536000, immutable"),
        ),
        ("/assets/gone.js", "no such file", Some("no-store")),
        ("/users/7/settings?tab=1", "Your app", Some("no-cache")),
    ] {
        let response = connection.send(&get(target).header("Host", "example.com"));
        crate::assert_has!(response.text(), text);
        assert_eq!(response.header("cache-control"), caching);
    }
    assert_eq!((api.count(), api.last().target()), (1, "/users?page=2"));
}
