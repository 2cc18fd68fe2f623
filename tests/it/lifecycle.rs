//! Stopping, restarting and upgrading.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};

use nix::unistd::Pid;

use crate::assert_has;
use crate::login::{attempt, device_cookie};
use crate::support::*;

fn stateful() -> String {
    format!(
        "state_dir: state\nlimits: {{ per-ip: {{ key: ip, rate: 3/h, when: {{ path: /few }} }} }}\n{}",
        crate::login::policy("per_account: 5/h")
    )
}

#[test]
fn sigterm_finishes_requests_in_flight_and_exits_once_idle() {
    let (mut weir, backend) = serve("timeouts: { drain: 1h, idle: 1h }");
    let [mut idle, mut busy] = [(); 2].map(|()| Connection::open(weir.address));
    idle.send(&get("/"));
    let _idle_http2 = Http2::open(weir.address, None);
    busy.write(get("/").header("X-Hold", 1).bytes());
    backend.await_count(2);
    weir.process.signal(Signal::SIGTERM);
    until("it is no longer ready", || {
        get("/readyz").to(weir.admin()).status == 503
    });
    assert!(idle.head().is_none() && std::net::TcpStream::connect(weir.address).is_err());
    backend.release();
    assert_eq!(busy.message().unwrap().status, 200);
    assert!(weir.exit().success());
}

#[test]
fn a_drain_serves_the_request_that_follows_a_slow_handshake() {
    let authority = Authority::new();
    let files = Scratch::new().certificate("site", &authority.issue("a.test"));
    let policy = "listen: { address: '127.0.0.1:0', tls: { cert: site.pem, key: site.key } }\ntimeouts: { drain: 1h, header: 1h }";
    let weir = files.serve(&Backend::start(), policy);
    let name = "a.test".try_into().unwrap();
    let mut tls = rustls::ClientConnection::new(authority.client("http/1.1"), name).unwrap();
    let mut socket = Connection::socket(weir.address);
    tls.write_tls(&mut socket).unwrap();
    socket.peek(&mut [0]).unwrap();

    weir.process.signal(Signal::SIGTERM);
    let is_draining = || get("/readyz").to(weir.admin()).status == 503;
    until("it drains", is_draining);
    throughout(
        Duration::from_millis(1_100),
        "it waits for the client",
        is_draining,
    );
    tls.complete_io(&mut socket).unwrap();
    throughout(
        Duration::from_millis(50),
        "it waits for the request",
        is_draining,
    );
    let mut client = Connection::over(rustls::StreamOwned::new(tls, socket));
    assert_eq!(client.send(&get("/")).status, 200);
}

#[test]
fn the_units_stop_command_returns_only_when_the_process_has_gone() {
    let unit = fs::read_to_string(format!("{ROOT}/systemd/weir.service")).unwrap();
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStop="));
    let (mut weir, backend) = serve("timeouts: { drain: 1h }");
    let mut stop = weir.files.shell(line.unwrap());
    // systemd also runs it for a process that has ended by itself, and then names none.
    assert!(stop.status().unwrap().success());

    let mut busy = Connection::open(weir.address);
    busy.write(get("/").header("X-Hold", 1).bytes());
    backend.await_count(1);
    let mut stopping = Process::spawn(stop.env("MAINPID", weir.process.0.id().to_string()));
    until("it is no longer ready", || {
        get("/readyz").to(weir.admin()).status == 503
    });
    assert!(stopping.0.try_wait().unwrap().is_none());
    backend.release();
    assert_eq!(busy.message().unwrap().status, 200);
    assert!(weir.exit().success());
    assert!(stopping.0.wait().unwrap().success());
}

#[test]
fn the_drain_has_a_deadline() {
    let (weir, backend) = serve("timeouts: { drain: 200ms }");
    let mut stream = Connection::open(weir.address);
    stream.write(get("/").header("X-Do", "stream").bytes());
    backend.await_count(1);
    assert_has!(
        weir.stop(Signal::SIGTERM).read("stderr"),
        "open connections are cut"
    );
}

#[test]
fn counts_lockouts_blocks_and_known_clients_survive_a_restart_and_a_crash() {
    let (weir, _) = serve(&stateful());
    let cookie = device_cookie(&weir.send(&attempt("pat", "right").client(1)));
    assert_eq!(
        [(); 6].map(|()| weir.status(&attempt("pat", "wrong").client(2))),
        [401, 401, 401, 401, 401, 429]
    );
    weir.ctl("block --ip 10.0.3.0/24 --for 1h").ok();
    assert_eq!(weir.admitted(&get("/few"), 1), 1);

    let weir = weir.stop(Signal::SIGTERM).start();
    let owner = attempt("pat", "right");
    let requests = [
        owner.clone().client(4),
        owner.clone().client(1),
        owner.header("Cookie", cookie).client(5),
        get("/").client(3),
    ];
    assert_eq!(
        requests.each_ref().map(|request| weir.status(request)),
        [429, 200, 200, 403]
    );
    assert_has!(weir.ctl("why --account pat").out, "login.per_account ");
    let mode = |name| {
        weir.files
            .path(name)
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    assert_eq!(
        ["state", "state/state", "state/secret"].map(mode),
        [0o700, 0o600, 0o600]
    );

    assert_eq!(weir.admitted(&get("/few"), 1), 1);
    fs::remove_file(weir.files.path("state/state")).unwrap();
    until("a periodic save", || {
        weir.files.path("state/state").exists()
    });
    let weir = weir.stop(Signal::SIGKILL).start();
    assert_eq!(
        (
            weir.admitted(&get("/few"), 9),
            weir.status(&attempt("pat", "right").client(2))
        ),
        (1, 429)
    );
}

#[test]
fn a_kill_during_a_save_leaves_a_file_that_opens() {
    let (weir, _) = serve(&stateful());
    weir.admitted(&get("/few"), 3);
    let weir = weir.stop(Signal::SIGTERM).start();
    // A pipe in the draft's place holds the save in its first write, for as long as nobody reads.
    let draft = weir.files.path("state/state.new");
    nix::unistd::mkfifo(&draft, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let is_saving = |thread: std::path::PathBuf| {
        fs::read_to_string(thread.join("syscall"))
            .is_ok_and(|call| call.starts_with(&format!("{} ", nix::libc::SYS_openat)))
    };
    until("a save is under way", || {
        weir.process
            .threads()
            .filter(|thread| {
                fs::read_to_string(thread.join("comm")).is_ok_and(|name| name == "save\n")
            })
            .any(is_saving)
    });
    assert_eq!(
        weir.status(&get("/")),
        200,
        "a stalled disk does not stall traffic"
    );
    let files = weir
        .stop(Signal::SIGKILL)
        .file("state/state.new", "WEIRSTAT\x01half");
    assert_eq!(files.start().admitted(&get("/few"), 9), 0);
}

#[test]
fn a_damaged_file_is_set_aside_a_newer_one_spared_and_a_full_disk_survived() {
    let backend = Backend::start();
    let weir = Scratch::new()
        .file("state/state", "WEIRSTAT\x01garbage")
        .serve(&backend, &stateful());
    assert_has!(weir.log(), "is damaged");
    let aside = weir
        .log()
        .split("set aside as ")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .to_owned();
    assert_eq!(weir.files.read(&aside), "WEIRSTAT\x01garbage");

    let weir = weir
        .stop(Signal::SIGTERM)
        .file("state/state", "WEIRSTAT\x02future")
        .start();
    assert_has!(weir.log(), "format 2");
    let files = weir.stop(Signal::SIGTERM);
    assert_eq!(files.read("state/state"), "WEIRSTAT\x02future");

    fs::remove_file(files.path("state/state")).unwrap();
    symlink("/dev/full", files.path("state/state.new")).unwrap();
    let weir = files.start();
    weir.await_log("cannot save counts in state: No space left", 1);
    assert_eq!(
        (
            weir.status(&get("/")),
            weir.metric("weir_state_save_errors_total")
        ),
        (200, 1)
    );
    weir.await_log("counts are saved in state again", 1);
}

#[test]
fn an_upgrade_under_traffic_loses_no_request_and_no_count() {
    let backend = Backend::start();
    let policy = stateful().replace("state_dir: state", "");
    let files = Scratch::new().file("weir.yaml", Scratch::config(&backend.url(), &policy));
    let systemd = UnixDatagram::bind(files.path("notify")).unwrap();
    systemd
        .set_read_timeout(Some(std::time::Duration::from_secs(60)))
        .unwrap();
    let notices = || {
        std::iter::repeat_with(|| [0; 256]).map(|mut notice| {
            systemd
                .recv(&mut notice)
                .map(|length| String::from_utf8_lossy(&notice[..length]).into_owned())
                .unwrap()
        })
    };
    let command = files.shell("ln -s \"$0\" weir; NOTIFY_SOCKET=$PWD/notify exec ./weir run");
    let mut weir = files.launch(command);
    assert_eq!(notices().next().unwrap(), "READY=1\n");

    let cookie = device_cookie(&weir.send(&attempt("pat", "right").client(1)));
    (0..5).for_each(|client| drop(weir.send(&attempt("pat", "wrong").client(10 + client))));
    let mut long = Connection::open(weir.address);
    long.write(get("/").header("X-Do", "stream").bytes());
    let keeping_alive = |kept: &mut Option<Connection>| {
        let answer = kept
            .get_or_insert_with(|| Connection::open(weir.address))
            .send(&post("/few", "x"));
        kept.take_if(|_| answer.header("connection") == Some("close"));
        answer.status
    };
    let mut successor = None;
    let statuses = under_traffic(keeping_alive, || {
        weir.files.write("weir.yaml", "broken");
        weir.process.signal(Signal::SIGUSR2);
        weir.await_log("the upgrade failed", 1);
        weir.files
            .write("weir.yaml", Scratch::config(&backend.url(), &policy));
        weir.process.signal(Signal::SIGUSR2);
        let pid = notices()
            .find_map(|notice| notice.strip_prefix("MAINPID=")?.trim().parse().ok())
            .unwrap();
        successor = Some(Successor(Pid::from_raw(pid)));
        until("the new process has the traffic", || {
            weir.metric("weir_decisions_total{limit=\"per-ip\",outcome=\"refused\"}") > 20
        });
    });
    assert_eq!(
        (count(&statuses, 200), count(&statuses, 429)),
        (3, statuses.len() - 3)
    );
    backend.release();
    assert_eq!(
        long.message().unwrap().text(),
        "data: first\n\ndata: last\n\n"
    );
    assert!(weir.exit().success() && successor.is_some());
    assert_eq!(
        [
            attempt("pat", "right"),
            attempt("pat", "right").header("Cookie", cookie)
        ]
        .map(|request| weir.status(&request)),
        [429, 200]
    );
}

#[test]
fn an_activated_socket_keeps_connections_waiting_across_a_restart() {
    let (socket, backend) = (
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
        Backend::start(),
    );
    let address = socket.local_addr().unwrap();
    let mut files = Scratch::new().file(
        "weir.yaml",
        Scratch::config(&backend.url(), &format!("listen: '{address}'")),
    );
    for _ in 0..2 {
        let mut early = Connection::open(address);
        early.write(get("/").header("Connection", "close").bytes());
        let mut command = files.shell("LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\" run");
        command
            .fd_mappings(vec![FdMapping {
                parent_fd: socket.try_clone().unwrap().into(),
                child_fd: 3,
            }])
            .unwrap();
        let weir = files.launch(command);
        assert_eq!(early.message().unwrap().status, 200);
        files = weir.stop(Signal::SIGTERM);
    }
}

#[test]
fn sigusr1_does_no_harm_and_sigquit_finishes_requests_in_flight() {
    let (mut weir, backend) = serve("");
    weir.process.signal(Signal::SIGUSR1);
    let mut busy = Connection::open(weir.address);
    busy.write(get("/").header("X-Hold", 1).bytes());
    backend.await_count(1);
    weir.process.signal(Signal::SIGQUIT);
    weir.await_log("draining", 1);
    backend.release();
    assert_eq!(busy.message().unwrap().status, 200);
    assert!(weir.exit().success());
}

/// Puts a named pipe in place of the file `name`, so that a process which loads it must wait.
fn replace_with_pipe(files: &Scratch, name: &str) {
    nix::unistd::mkfifo(&files.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    fs::rename(files.path("pipe"), files.path(name)).unwrap();
}

#[test]
fn a_signal_that_comes_while_the_config_loads_waits_for_the_start() {
    use std::io::Write;

    for signal in [
        Signal::SIGHUP,
        Signal::SIGUSR1,
        Signal::SIGQUIT,
        Signal::SIGTERM,
    ] {
        let files = Scratch::with("");
        let config = files.read("weir.yaml");
        replace_with_pipe(&files, "weir.yaml");
        let mut process = Process::spawn(&mut files.shell("exec \"$0\" run 2>log"));
        // This returns once Weir has opened the other end.
        let mut pipe = fs::File::create(files.path("weir.yaml")).unwrap();
        process.signal(signal);
        files.write("weir.yaml", &config);
        pipe.write_all(config.as_bytes()).unwrap();
        drop(pipe);
        until("it is ready", || files.read("log").contains("is ready"));
        if matches!(signal, Signal::SIGHUP | Signal::SIGUSR1) {
            process.signal(Signal::SIGTERM);
        }
        let status = eventually("it exits", || process.0.try_wait().unwrap());
        assert!(status.success(), "{signal}: {status}");
    }
}

/// Starts an upgrade to the shell script `script`, and returns when that has run `announce`.
fn upgrading_to(script: &str, backend: &Backend) -> (Weir, Pid) {
    let files = Scratch::new().file("weir.yaml", Scratch::config(&backend.url(), &stateful()));
    symlink(env!("CARGO_BIN_EXE_weir"), files.path("weir")).unwrap();
    let command = files.shell("exec ./weir run");
    let weir = files.launch(command);
    assert_eq!(weir.admitted(&get("/few"), 2), 2);
    weir.files.write(
        "script",
        format!("#!/bin/sh\nannounce() {{ echo $$ >successor; }}\n{script}\n"),
    );
    // Through a copy, since a file that this process has had open for writing may still be busy.
    Scratch::output(
        &mut weir
            .files
            .shell("rm weir && cp script weir && chmod +x weir"),
    )
    .ok();
    weir.process.signal(Signal::SIGUSR2);
    let id = eventually("it has started", || {
        weir.files.read("successor").trim().parse().ok()
    });
    (weir, Pid::from_raw(id))
}

#[test]
fn sigterm_before_the_new_process_is_ready_ends_it_and_keeps_the_counts() {
    let backend = Backend::start();
    let (mut weir, successor) = upgrading_to("announce; exec sleep 100", &backend);
    weir.process.signal(Signal::SIGTERM);
    assert!(weir.exit().success());
    assert!(nix::sys::signal::kill(successor, None).is_err());
    assert!(std::net::TcpStream::connect(weir.address).is_err());
    assert_eq!(weir.files.start().admitted(&get("/few"), 3), 1);
}

#[test]
fn sigterm_during_the_handover_is_passed_on_to_the_new_process() {
    // It accepts the first round of counts, and says that it serves only when the test lets it.
    let script = "read secret; printf L >&0; head -c1 >/dev/null; printf M >&0; announce
        for _ in $(seq 3000); do [ -e go ] && break; sleep 0.02; done
        printf S >&0; exec sleep 100";
    let (mut weir, successor) = upgrading_to(script, &Backend::start());
    weir.process.signal(Signal::SIGTERM);
    weir.files.write("go", "");
    assert!(weir.exit().success());
    assert!(nix::sys::signal::kill(successor, None).is_err());
    assert_has!(weir.log(), "stops too");
}

#[test]
fn a_first_stop_signal_to_a_replaced_process_cuts_no_request() {
    let (mut weir, backend) = serve("");
    let mut busy = Connection::open(weir.address);
    busy.write(get("/").header("X-Hold", 1).bytes());
    backend.await_count(1);
    let _successor = weir.upgrade();
    // As a script that upgrades nginx does.
    weir.process.signal(Signal::SIGQUIT);
    assert_eq!(weir.status(&get("/")), 200);
    backend.release();
    assert_eq!(busy.message().unwrap().status, 200);
    assert!(weir.exit().success());
    assert_eq!(weir.status(&get("/")), 200);
}
