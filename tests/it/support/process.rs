//! Processes that a test owns. The library's own tests include this file too.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Process {
        let program = command.get_program().to_owned();
        Process(command.spawn().unwrap_or_else(|error| {
            panic!("cannot run {program:?}, which scripts/test installs: {error}")
        }))
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    /// The folder in `/proc` of each of its threads.
    pub fn threads(&self) -> impl Iterator<Item = std::path::PathBuf> {
        std::fs::read_dir(format!("/proc/{}/task", self.0.id()))
            .unwrap()
            .map(|thread| thread.unwrap().path())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Polls for about half a minute.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    for _ in 0..3_000 {
        if let Some(found) = probe() {
            return found;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    panic!("gave up waiting until {what}");
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// Polls for the whole of `span`, and fails as soon as `holds` does not. It shows that something does not
/// happen, where the passing of time is the test's input.
#[track_caller]
#[expect(
    clippy::disallowed_methods,
    reason = "the real binary runs on the real clock"
)]
pub fn throughout(span: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    until("the time has passed", || {
        let has_passed = began.elapsed() >= span;
        assert!(
            holds(),
            "after {:?}, it is not so that {what}",
            began.elapsed()
        );
        has_passed
    });
}

/// For a program that cannot be given port 0. It is below the range from which the kernel picks,
/// and not given out twice, so it stays free.
pub fn free_port() -> u16 {
    static TAKEN: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let next = || {
        10_000
            + (std::process::id() * 499 + TAKEN.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
                % 20_000
    };
    std::iter::repeat_with(|| next() as u16)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

/// A real Redis, or the server that `WEIR_TEST_REDIS` names.
pub struct Redis {
    pub port: u16,
    pub process: Process,
    _folder: tempfile::TempDir,
    command: Command,
}

impl Redis {
    /// `settings` are lines of its config.
    pub fn start(settings: &str, flags: &[&str]) -> Redis {
        Redis::start_with(settings, |command| command.args(flags))
    }

    /// With a library that replaces some of libc.
    pub fn preloading(library: &std::path::Path) -> Redis {
        Redis::start_with("save ''", |command| command.env("LD_PRELOAD", library))
    }

    fn start_with(settings: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Redis {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let config = folder.path().join("redis.conf");
        std::fs::write(
            &config,
            format!(
                "bind 127.0.0.1\nport {port}\ndir {}\n{settings}\n",
                folder.path().display()
            ),
        )
        .unwrap();
        let mut command =
            Command::new(std::env::var("WEIR_TEST_REDIS").unwrap_or("redis-server".into()));
        adjust(command.arg(config).stdout(Stdio::null()));
        Redis {
            port,
            process: Redis::launch(port, &mut command),
            _folder: folder,
            command,
        }
    }

    /// Kills it if need be, and starts it empty on the same port.
    pub fn restart(&mut self) {
        let _ = self.process.0.kill().and_then(|()| self.process.0.wait());
        self.process = Redis::launch(self.port, &mut self.command);
    }

    fn launch(port: u16, command: &mut Command) -> Process {
        let process = Process::spawn(command);
        let ping = |mut socket: TcpStream| {
            socket
                .write_all(b"PING\r\n")
                .and_then(|()| socket.read(&mut [0]))
        };
        until("Redis answers", || {
            TcpStream::connect(("127.0.0.1", port))
                .and_then(ping)
                .is_ok_and(|read| read == 1)
        });
        process
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// `words` are split at spaces. They are sent again if the connection is closed, as Sentinel
    /// does in a failover.
    pub fn query<T: redis::FromRedisValue>(&self, words: &str) -> T {
        let (client, mut command) = (redis::Client::open(self.url()).unwrap(), redis::Cmd::new());
        command.arg(words.split(' ').collect::<Vec<_>>());
        eventually(words, || {
            match client
                .get_connection()
                .and_then(|mut connection| command.query(&mut connection))
            {
                Err(error) if error.is_io_error() => None,
                reply => Some(reply.unwrap_or_else(|error| panic!("{words}: {error}"))),
            }
        })
    }
}
