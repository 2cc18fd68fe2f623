//! Replaces the running binary without closing a socket or losing a count. Releases must keep to
//! this exchange, since each side of it may be a different one.
//! 1. The old process runs its own command line again. The new one gets the listening sockets as
//!    systemd would pass them, and as standard input a socket on which the first line is the
//!    generated secret. `WEIR_TAKEOVER` is the version of the exchange, 2, and then the origin of the
//!    old process's clock. `WEIR_TAKEOVER_STATE_DIR` is the folder that it has locked, if any.
//! 2. The new process loads its config, and writes `L`.
//! 3. The counts are moved in [rounds](crate::store::Memory::begin_handover), while the old process
//!    serves.
//! 4. The new process starts accepting, and writes `S`. The old one finishes the requests that it
//!    has, and exits. It has them counted by the new one, over the same socket.
//!
//! If the new process fails at any point, the old one goes on.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::clock;
use crate::engine::EngineState;
use crate::gateway::Process;
use crate::limit::Time;
use crate::policy::Secret;
use crate::store::{Memory, PredecessorEvent, PredecessorServer, Unsaved};

const VARIABLE: &str = "WEIR_TAKEOVER";
const FOLDER_VARIABLE: &str = "WEIR_TAKEOVER_STATE_DIR";
/// The timeout for each step of the new process.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The first descriptor on which systemd passes a socket.
const FIRST_SOCKET: i32 = 3;
/// What the new process writes in step 2.
const READY: u8 = b'L';
const TOO_OLD: &str = "Weir 0.1 cannot take part in an upgrade in place; restart instead";

pub fn is_successor() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// The origin of the predecessor's clock.
pub fn predecessors_clock() -> Option<i64> {
    std::env::var(VARIABLE)
        .ok()?
        .split(' ')
        .nth(1)?
        .parse()
        .ok()
}

/// The `state_dir` that the predecessor has locked.
pub fn predecessors_folder() -> Option<PathBuf> {
    let folder = std::env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty());
    folder.map(PathBuf::from)
}

/// The old process, as the new one sees it.
pub struct Predecessor {
    channel: BufReader<UnixStream>,
    pub secret: Secret,
    /// Set once the counts have come.
    predecessor_server: Option<PredecessorServer>,
}

impl Predecessor {
    pub fn find() -> io::Result<Option<Predecessor>> {
        if !is_successor() {
            return Ok(None);
        }
        if predecessors_clock().is_none() {
            return Err(io::Error::other(TOO_OLD));
        }
        let mut channel =
            BufReader::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
        let mut line = String::new();
        channel.read_line(&mut line)?;
        Ok(Some(Predecessor {
            channel,
            secret: Secret::new(line.trim_end()),
            predecessor_server: None,
        }))
    }

    /// Steps 2 and 3: tells the old process that this one is ready, and receives its counts.
    pub fn take_counts(&mut self, memory: &Memory) -> io::Result<()> {
        let mut responses = self.channel.get_ref().try_clone()?;
        responses.write_all(&[READY])?;
        self.predecessor_server = Some(memory.inherit(&mut self.channel, responses)?);
        Ok(())
    }

    /// Step 4: tells the old process to drain, and counts its last requests. `needed` is dropped when it has exited.
    pub fn take_over(self, process: Process, needed: watch::Receiver<()>) -> io::Result<()> {
        let Process {
            engine: state,
            telemetry,
            ..
        } = process;
        let mut responses = self.channel.get_ref().try_clone()?;
        responses.write_all(b"S")?;
        let Some(predecessor_server) = self.predecessor_server else {
            return Ok(());
        };
        let serve = move || {
            predecessor_server.serve(
                &state.memory,
                self.channel,
                responses,
                |event| match event {
                    PredecessorEvent::Freed(cell) => state.queues.wake(cell, None),
                    PredecessorEvent::Awaited(cell, units) => state
                        .queues
                        .inherited_waiters
                        .await_units(cell, units, clock::now()),
                    PredecessorEvent::Unsaved(Unsaved::Capacity(text)) => {
                        state.in_flight.import(&text, clock::now())
                    }
                    PredecessorEvent::Unsaved(Unsaved::ApiHold(text)) => {
                        state.api_holds.import(&text)
                    }
                    PredecessorEvent::Unsaved(Unsaved::ApiReplies(text)) => {
                        state.api_replies.import(&text)
                    }
                    PredecessorEvent::Unsaved(Unsaved::History(text)) => {
                        telemetry.history.adopt(&text)
                    }
                    PredecessorEvent::Unsaved(Unsaved::Usage(text)) => state.usage.adopt(&text),
                    PredecessorEvent::Unsaved(Unsaved::RedisBacklog(text)) => {
                        state.redis_backlog.import(&text, clock::now())
                    }
                },
            );
            state.queues.inherited_waiters.forget();
            state.queues.wake_all();
            drop(needed);
        };
        std::thread::Builder::new()
            .name("predecessor".into())
            .spawn(serve)
            .map(drop)
    }
}

/// The new process, as the old one sees it.
pub struct Successor {
    child: Child,
    channel: UnixStream,
}

impl Successor {
    /// Step 1: starts the new process, and passes it the sockets.
    pub fn start<'a>(
        sockets: impl Iterator<Item = &'a TcpListener>,
        secret: &Secret,
        state_dir: Option<&Path>,
    ) -> io::Result<Successor> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(TIMEOUT))?;
        ours.set_write_timeout(Some(TIMEOUT))?;
        writeln!(ours, "{}", secret.expose())?;
        let mut mappings = Vec::new();
        for (socket, child_fd) in sockets.zip(FIRST_SOCKET..) {
            mappings.push(FdMapping {
                parent_fd: socket.try_clone()?.into(),
                child_fd,
            });
        }
        // By the name that it was started under, not the file that it runs: that is the one that
        // has been replaced.
        let mut words = std::env::args_os();
        let child = Command::new(words.next().ok_or(io::ErrorKind::NotFound)?)
            .args(words)
            .stdin(OwnedFd::from(theirs))
            .env(VARIABLE, format!("2 {}", clock::origin()))
            .env(FOLDER_VARIABLE, state_dir.unwrap_or(Path::new("")))
            .env("LISTEN_FDS", mappings.len().to_string())
            .env_remove("LISTEN_PID")
            .fd_mappings(mappings)
            .map_err(io::Error::other)?
            .spawn()?;
        Ok(Successor {
            child,
            channel: ours,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns at the end of step 2.
    pub async fn ready(&self) -> io::Result<()> {
        self.exchange(|mut channel| {
            let mut letter = [0];
            channel.read_exact(&mut letter)?;
            match letter {
                [READY] => Ok(()),
                _ => Err(io::Error::other(TOO_OLD)),
            }
        })
        .await
    }

    /// Sends all but the last round, and gives the time at which it began.
    pub async fn copy_counts(&self, state: Arc<EngineState>) -> io::Result<Time> {
        self.exchange(move |channel| state.memory.begin_handover(&channel))
            .await
    }

    /// Sends the last round, and returns when the new process serves.
    pub async fn give_rest(&self, state: Arc<EngineState>, began: Time) -> io::Result<()> {
        self.exchange(move |channel| state.memory.finish_handover(channel, began))
            .await
    }

    /// Tells a new process that serves to drain and stop.
    pub fn stop(&self) {
        let _ = kill(Pid::from_raw(self.id() as i32), Signal::SIGTERM);
    }

    /// Returns when the new process has exited.
    pub async fn exited(mut self) {
        let _ = spawn_blocking(move || self.child.wait()).await;
    }

    /// Ends the new process after `error`, and says what went wrong.
    pub fn abandon(mut self, error: &io::Error) -> String {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let _ = self.child.kill();
        let _ = self.child.wait();
        match error.kind() {
            UnexpectedEof | BrokenPipe | ConnectionReset => "the new process exited".to_owned(),
            _ => format!("the new process did not take over: {error}"),
        }
    }

    /// Runs an exchange with the new process, on a thread that may block.
    async fn exchange<T: Send + 'static>(
        &self,
        exchange: impl FnOnce(UnixStream) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let channel = self.channel.try_clone()?;
        spawn_blocking(move || exchange(channel)).await?
    }
}
