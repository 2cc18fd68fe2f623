//! The real binary.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use nix::unistd::Pid;

use super::{Backend, Identity, Message, Process, Request, Signal, eventually, get, post, until};

pub const BINARY: &str = env!("CARGO_BIN_EXE_weir");

/// A folder in which commands run. `weir.yaml` there is their config.
pub struct Scratch {
    folder: tempfile::TempDir,
    variables: Vec<(String, String)>,
}

pub struct Output {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Output {
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out)
            .unwrap_or_else(|_| panic!("not JSON: {}{}", self.out, self.err))
    }

    #[track_caller]
    pub fn ok(self) -> Output {
        assert_eq!(self.code, 0, "{}{}", self.out, self.err);
        self
    }
}

impl Scratch {
    pub fn new() -> Scratch {
        Scratch {
            folder: tempfile::tempdir().unwrap(),
            variables: Vec::new(),
        }
    }

    /// With `policy` as its config, in front of an upstream that is never called.
    pub fn with(policy: &str) -> Scratch {
        Scratch::new().file("weir.yaml", Scratch::config("http://127.0.0.1:1", policy))
    }

    /// `policy`, and then whichever of the usual sections it lacks. `BACKEND` in it stands for
    /// `upstream`.
    pub fn config(upstream: &str, policy: &str) -> String {
        let usual = [
            "listen: 127.0.0.1:0",
            "admin: { listen: '127.0.0.1:0' }",
            "upstreams: { app: 'BACKEND' }",
            "client_ip: { trusted_proxies: 127.0.0.1 }",
            "threads: 2",
        ];
        let lacks = |section: &&str| {
            !policy
                .lines()
                .any(|line| line.starts_with(section.split(' ').next().unwrap()))
        };
        [policy]
            .into_iter()
            .chain(usual.into_iter().filter(lacks))
            .collect::<Vec<_>>()
            .join("\n")
            .replace("BACKEND", upstream)
            + "\n"
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Scratch {
        self.write(name, content);
        self
    }

    /// Adds a shell script that can be run.
    pub fn program(self, name: &str, script: &str) -> Scratch {
        self.write(name, format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(
            self.path(name),
            std::os::unix::fs::PermissionsExt::from_mode(0o700),
        )
        .unwrap();
        self
    }

    /// Adds `NAME.pem` and `NAME.key`.
    pub fn certificate(self, name: &str, identity: &Identity) -> Scratch {
        self.file(&format!("{name}.pem"), &identity.cert)
            .file(&format!("{name}.key"), &identity.key)
    }

    pub fn variable(mut self, name: &str, value: impl ToString) -> Scratch {
        self.variables.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// By rename.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path("draft"), content)
            .and_then(|()| fs::rename(self.path("draft"), self.path(name)))
            .unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.folder.path())
            .env_remove("WEIR_CONFIG")
            .env_remove("WEIR_ADMIN_TOKEN")
            .env_remove("NOTIFY_SOCKET")
            // So that a default `state_dir` is in this folder, and never in the user's home.
            .env_remove("STATE_DIRECTORY")
            .env("XDG_STATE_HOME", self.path("user-state"));
        command
            .envs(self.variables.iter().cloned())
            .stdin(Stdio::null());
        command
    }

    /// `weir` with these words, split at spaces.
    pub fn run(&self, words: &str) -> Output {
        self.run_with(&words.split(' ').collect::<Vec<_>>())
    }

    pub fn run_with(&self, words: &[&str]) -> Output {
        Scratch::output(self.command(BINARY).args(words))
    }

    /// A shell's command line, in which `$0` is the binary.
    pub fn shell(&self, line: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", line, BINARY]);
        command
    }

    pub fn output(command: &mut Command) -> Output {
        let output = command
            .output()
            .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Output {
            code: output.status.code().unwrap_or(-1),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    /// Sets the wall clock of what runs here `seconds` ahead, by a library that stands in for
    /// libc's.
    pub fn with_clock_ahead(self, seconds: i64) -> Scratch {
        self.step_clock(seconds);
        let source = format!(
            "#include <fcntl.h>\n#include <sys/syscall.h>\n#include <sys/time.h>\n#include <time.h>\n#include <unistd.h>
            static long long ahead(void) {{
                long long seconds = 0;
                int file = syscall(SYS_openat, AT_FDCWD, {:?}, O_RDONLY);
                syscall(SYS_read, file, &seconds, sizeof seconds);
                syscall(SYS_close, file);
                return seconds;
            }}
            int clock_gettime(clockid_t clock, struct timespec *time) {{
                int result = syscall(SYS_clock_gettime, clock, time);
                time->tv_sec += clock == CLOCK_REALTIME ? ahead() : 0;
                return result;
            }}
            int gettimeofday(struct timeval *time, void *zone) {{
                int result = syscall(SYS_gettimeofday, time, zone);
                time->tv_sec += ahead();
                return result;
            }}", self.path("clock"));
        self.preloading(&source)
    }

    /// Has what runs here use the functions in this C source in place of libc's.
    pub fn preloading(self, source: &str) -> Scratch {
        self.write("preload.c", source);
        Scratch::output(&mut self.shell("cc -shared -fPIC -o preload.so preload.c")).ok();
        let library = self.path("preload.so");
        self.variable("LD_PRELOAD", library.display())
    }

    /// Changes how far [ahead](Scratch::with_clock_ahead) the wall clock is, for what is running
    /// too.
    pub fn step_clock(&self, seconds: i64) {
        self.write("clock", seconds.to_ne_bytes());
    }

    pub fn serve(self, backend: &Backend, policy: &str) -> Weir {
        Weir {
            upstream: backend.url(),
            ..self
                .file("weir.yaml", Scratch::config(&backend.url(), policy))
                .start()
        }
    }

    pub fn start(self) -> Weir {
        let command = self.shell("exec \"$0\" run");
        self.launch(command)
    }

    /// Returns when the gateway that `command` runs says that it is ready.
    pub fn launch(self, mut command: Command) -> Weir {
        let output = |name| fs::File::create(self.path(name)).unwrap();
        let mut process = Process::spawn(command.stdout(output("stdout")).stderr(output("stderr")));
        until("weir is ready", || {
            assert!(
                process.0.try_wait().unwrap().is_none(),
                "weir exited:\n{}",
                self.read("stderr")
            );
            self.read("stderr").contains("is ready")
        });
        let log = self.read("stderr");
        let addresses = |marker: &str| -> Vec<SocketAddr> {
            let rests = log
                .lines()
                .filter_map(|line| line.split_once(marker)?.1.split_once("://"));
            rests
                .map(|(_, rest)| rest.split('"').next().unwrap().parse().unwrap())
                .collect()
        };
        let (listeners, admin) = (
            addresses("listening on "),
            addresses("status page on ").pop(),
        );
        Weir {
            address: listeners[0],
            listeners,
            admin,
            process,
            files: self,
            upstream: String::new(),
        }
    }
}

/// A process that the test caused to start, but is not the parent of.
pub struct Successor(pub Pid);

impl Drop for Successor {
    fn drop(&mut self) {
        let _ = nix::sys::signal::kill(self.0, Signal::SIGKILL);
    }
}

pub struct Weir {
    pub process: Process,
    pub files: Scratch,
    pub address: SocketAddr,
    pub listeners: Vec<SocketAddr>,
    admin: Option<SocketAddr>,
    upstream: String,
}

impl Weir {
    pub fn start(backend: &Backend, policy: &str) -> Weir {
        Scratch::new().serve(backend, policy)
    }

    #[track_caller]
    pub fn send(&self, request: &Request) -> Message {
        request.to(self.address)
    }

    /// Waits until `weir blocks` shows `text`. Polling with a request would not do, since a block
    /// that comes while one is in flight ends it without an answer.
    #[track_caller]
    pub fn await_block(&self, text: &str) {
        until("the block has come", || {
            self.ctl("blocks").ok().out.contains(text)
        });
    }

    #[track_caller]
    pub fn status(&self, request: &Request) -> u16 {
        self.send(request).status
    }

    /// How many of `times` requests, one after another, get 200.
    pub fn admitted(&self, request: &Request, times: usize) -> usize {
        let mut connection = super::Connection::open(self.address);
        (0..times)
            .filter(|_| connection.send(request).status == 200)
            .count()
    }

    pub fn admin(&self) -> SocketAddr {
        self.admin.unwrap()
    }

    /// A command that talks to this gateway.
    pub fn ctl(&self, words: &str) -> Output {
        self.files.run(&format!("{words} --admin {}", self.admin()))
    }

    pub fn api(&self, command: &str) -> serde_json::Value {
        get(&format!("/v1/{command}")).to(self.admin()).json()
    }

    /// The value of one series, which need not exist yet.
    pub fn metric(&self, series: &str) -> u64 {
        let text = get("/metrics").to(self.admin()).text();
        text.lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(0)
    }

    #[track_caller]
    pub fn await_metric(&self, series: &str, value: u64) {
        until(&format!("{series} is {value}"), || {
            self.metric(series) == value
        });
    }

    pub fn config(&self, policy: &str) -> String {
        Scratch::config(&self.upstream, policy)
    }

    #[track_caller]
    pub fn reload(&self, policy: &str) {
        self.files.write("weir.yaml", self.config(policy));
        let answer = post("/v1/reload", "{}").to(self.admin()).json();
        assert_eq!(answer["ok"], true, "{answer}");
    }

    pub fn log(&self) -> String {
        self.files.read("stderr")
    }

    #[track_caller]
    pub fn await_log(&self, text: &str, times: usize) {
        until(&format!("the log has {text:?} {times} times"), || {
            self.log().matches(text).count() >= times
        });
    }

    /// Has it upgrade itself, and returns when the new process serves.
    pub fn upgrade(&self) -> Successor {
        self.upgrade_process(self.process.0.id() as i32)
    }

    pub fn upgrade_process(&self, id: i32) -> Successor {
        let before = self.log().matches("has taken over").count();
        nix::sys::signal::kill(Pid::from_raw(id), Signal::SIGUSR2).unwrap();
        self.await_log("has taken over", before + 1);
        let log = self.log();
        let (start, _) = log.rsplit_once(" has taken over").unwrap();
        Successor(Pid::from_raw(
            start.rsplit(' ').next().unwrap().parse().unwrap(),
        ))
    }

    pub fn exit(&mut self) -> ExitStatus {
        eventually("weir exits", || self.process.0.try_wait().unwrap())
    }

    /// Leaves its folder, with the logs complete, for another start.
    pub fn stop(mut self, signal: Signal) -> Scratch {
        self.process.signal(signal);
        assert!(
            self.exit().success() || signal == Signal::SIGKILL,
            "{}",
            self.log()
        );
        assert!(!self.log().contains("panicked"), "{}", self.log());
        self.files
    }
}
