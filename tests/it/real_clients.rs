//! curl, git, apt and gRPC's own library, each through Weir.

use std::io::Write;
use std::process::Stdio;

use crate::assert_has;
use crate::support::*;

/// Runs a shell's command line, with no proxy of the machine's in the way.
fn run(files: &Scratch, line: &str) -> String {
    let mut command = files.shell(&format!(
        "set -e; unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY all_proxy; {line}"
    ));
    let output = Scratch::output(
        command
            .env("HOME", files.path(""))
            .env("GIT_CONFIG_NOSYSTEM", "1"),
    )
    .ok();
    output.out + &output.err
}

#[test]
fn curl_is_told_to_continue_over_either_version_and_its_target_arrives_as_typed() {
    let (weir, backend) = serve("");
    weir.files.write("upload", vec![b'x'; 2 << 20]);
    for version in ["--http1.1", "--http2-prior-knowledge"] {
        let flags = "-sv -o answer -H 'Expect: 100-continue' --expect100-timeout 600 -m 60 --data-binary @upload";
        assert_has!(
            run(
                &weir.files,
                &format!("curl {version} {flags} http://{}/", weir.address)
            ),
            " 100"
        );
        assert_eq!(weir.files.read("answer").len(), 2 << 20);
    }
    run(
        &weir.files,
        &format!(
            "curl -sfg --path-as-is 'http://{}/a/./b?q=\"a\"<b>[c]'",
            weir.address
        ),
    );
    assert_eq!(backend.last().target(), "/a/./b?q=\"a\"<b>[c]");
}

/// Git's own server, which is a CGI program, for the repositories in `root`.
pub fn git_server(
    root: std::path::PathBuf,
    is_allowed: fn(&Message) -> bool,
) -> std::net::SocketAddr {
    scripted(move |socket| {
        let mut peer = Connection::over(socket);
        loop {
            let request = peer.message()?;
            if !is_allowed(&request) {
                peer.write("HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Basic realm=git\r\nContent-Length: 0\r\n\r\n");
                continue;
            }
            let (path, query) = request
                .target()
                .split_once('?')
                .unwrap_or((request.target(), ""));
            let mut git = std::process::Command::new("git");
            git.arg("http-backend")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped());
            git.env("GIT_PROJECT_ROOT", &root)
                .env("GIT_HTTP_EXPORT_ALL", "1")
                .env("REMOTE_USER", "pat");
            git.env("PATH_INFO", path)
                .env("QUERY_STRING", query)
                .env("REQUEST_METHOD", request.line.split(' ').next()?);
            let mut git = git
                .env("CONTENT_TYPE", request.header("content-type").unwrap_or(""))
                .spawn()
                .ok()?;
            git.stdin.take()?.write_all(&request.body).ok()?;
            let output = git.wait_with_output().ok()?.stdout;
            let (head, body) = output.split_at(memchr::memmem::find(&output, b"\r\n\r\n")? + 4);
            peer.write(format!(
                "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n",
                body.len()
            ))
            .write(head)
            .write(body);
        }
    })
}

#[test]
fn git_pushes_a_pack_in_chunks_and_clones_it_back() {
    let files = Scratch::new();
    let server = git_server(files.path(""), |_| true);
    let (weir, _) = serve(&format!("upstreams: {{ app: 'http://{server}' }}"));
    let url = format!("http://{}/served.git", weir.address);
    let said = run(
        &files,
        &format!(
            "git init -q --bare -b main served.git; git init -q -b main work; cd work; head -c 3000000 /dev/urandom >big
             git add big; git -c user.name=test -c user.email=test@example.test commit -qm big
             git push -q {url} main; git clone -q {url} ../copy; cmp big ../copy/big && echo same"
        ),
    );
    assert_has!(said, "same");
}

#[test]
fn apt_reads_a_flat_repository() {
    let files = Scratch::new().file(
        "www/debian/Packages",
        "Package: sample\nVersion: 1\nArchitecture: all\nFilename: ./sample.deb\nSize: 1\n",
    );
    let nginx = Nginx::start(&files, "root www;");
    let (weir, _) = serve(&format!("upstreams: {{ app: 'http://{}' }}", nginx.address));
    files.write(
        "sources.list",
        format!("deb [trusted=yes] http://{}/debian ./\n", weir.address),
    );
    files.write(
        "apt.conf",
        format!(
            "Dir \"{}\"; Dir::Etc \".\"; Dir::State \".\"; Dir::State::status \"/dev/null\"; Dir::Cache \".\"; APT::Sandbox::User \"root\";",
            files.path("").display()
        ),
    );
    let said = run(
        &files,
        "mkdir -p lists/partial; export APT_CONFIG=apt.conf; apt-get update; apt-cache policy sample",
    );
    assert_has!(said, "Candidate: 1");
}

#[test]
fn grpcs_own_client_and_server_stream_wait_cancel_and_meet_deadlines() {
    let port = free_port();
    let (weir, _) = serve(&format!(
        "log: {{ access: all }}
upstreams: {{ app: {{ servers: 'h2c://127.0.0.1:{port}', timeouts: {{ response: 500ms }} }} }}
limits: {{ l: {{ key: ip, concurrency: 1, wait: 10s }}, few: {{ key: ip, rate: 1/h, when: {{ path: /test/Few }} }} }}"
    ));
    let said = run(
        &weir.files,
        &format!(
            "/usr/bin/python3 {ROOT}/tests/peers/grpc_calls.py {port} {}",
            weir.address
        ),
    );
    assert_has!(
        said,
        "quiet stream: [b'late']\n",
        "both ways: [b'a', b'b']\n",
        "deadline: DEADLINE_EXCEEDED\n",
        "the server saw the cancellation\n",
        "limited: RESOURCE_EXHAUSTED\n"
    );
    // The quiet stream lasts over a second, so its line is completed only at its end.
    let log = weir.stop(Signal::SIGTERM).read("stdout");
    let mut lines = log
        .lines()
        .map(|line| line.parse::<serde_json::Value>().unwrap());
    let is_long_and_good = |line: serde_json::Value| {
        line["duration_ms"].as_f64() > Some(1_000.0) && line["grpc_status"] == 0
    };
    assert!(lines.any(is_long_and_good), "{log}");
}

#[test]
fn git_over_basic_authentication_never_locks_its_owner_out() {
    let files = Scratch::new();
    // `pat:right`
    let server = git_server(files.path(""), |request| {
        request.header("authorization") == Some("Basic cGF0OnJpZ2h0")
    });
    let (weir, _) = serve(&format!(
        "upstreams: {{ app: 'http://{server}' }}\n\
         routes: [{{ name: git, login: {{ account: basic_auth, success: {{ status: 200 }}, per_ip: 3/h, per_account_ip: 3/h }} }}]"
    ));
    let list = |password: &str| {
        format!(
            "git ls-remote http://pat:{password}@{}/served.git",
            weir.address
        )
    };
    let said = run(
        &files,
        &format!(
            "export GIT_TERMINAL_PROMPT=0; git init -q --bare served.git
             for turn in 1 2 3 4 5 6; do {stale} || true; done; for turn in 1 2 3 4 5 6; do {right}; done; echo served",
            stale = list("stale"),
            right = list("right"),
        ),
    );
    assert_has!(said, "served\n");
    assert!(!said.contains("429"), "{said}");
    assert_eq!(weir.api("status")["logins"][0]["failures"], 1);
    let guesses: String = (0..20)
        .map(|number| format!("{} || true;", list(&format!("guess{number}"))))
        .collect();
    assert_has!(
        run(&files, &format!("export GIT_TERMINAL_PROMPT=0; {guesses}")),
        "429"
    );
}

#[test]
fn djangos_own_login_is_protected_by_the_shipped_example() {
    let (site, port) = (Scratch::new(), free_port());
    let _django = Process::spawn(
        site.shell(&format!(
            "exec /usr/bin/python3 {ROOT}/tests/peers/django_site.py {port}"
        ))
        .stderr(Stdio::null()),
    );
    until("Django listens", || {
        std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    let example =
        std::fs::read_to_string(format!("{ROOT}/examples/login-django/weir.yaml")).unwrap();
    let example = example
        .replace(":8080", ":0")
        .replace(":9090", ":0")
        .replace(":3000", &format!(":{port}"))
        .replace(":8000", &format!(":{port}"));
    let weir = Scratch::with(&example).start();
    let token = "a".repeat(32);
    let log_in = |name: &str, password: &str, cookie: &str, client| {
        let form = post(
            "/accounts/login/",
            format!("csrfmiddlewaretoken={token}&username={name}&password={password}"),
        );
        let charset = if name.contains("%A0") {
            "iso-8859-1"
        } else {
            "utf-8"
        };
        let form = form.header(
            "Content-Type",
            format!("application/x-www-form-urlencoded; charset={charset}"),
        );
        weir.send(
            &form
                .header("Cookie", format!("csrftoken={token}; {cookie}"))
                .client(client),
        )
    };

    // Django takes each of these for `pat`.
    let spellings = ["pat", "+pat+", "%EF%BD%90at", "pat%A0"];
    assert_eq!(
        spellings.map(|name| log_in(name, "right", "", 1).status),
        [302; 4]
    );
    let cookie = crate::login::device_cookie(&log_in("pat", "right", "", 1));
    let guesses = (0..60).map(|number| {
        log_in(
            spellings[number % 4],
            &format!("guess{number}"),
            "",
            2 + number,
        )
        .status
    });
    assert_eq!(count(&guesses.collect::<Vec<_>>(), 200), 20);
    assert_eq!(
        [
            log_in("pat", "right", "", 99).status,
            log_in("pat", "right", &cookie, 99).status
        ],
        [429, 302]
    );
}
