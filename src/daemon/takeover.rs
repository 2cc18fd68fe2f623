//! Replaces the running binary without closing a socket or losing a count. Releases must keep to
//! this exchange, since each side of it may be a different one.
//!
//! 1. The old process runs its own command line again. The new one gets the listening sockets as
//!    systemd would pass them, and as standard input a socket on which the first line is the
//!    generated secret.
//! 2. The new process loads its config, and writes `R`. Until now the old one has served as usual.
//! 3. The old one stops accepting, lets its connections make their last request, and sends its
//!    counts in the state file's format. New connections wait in the kernel's queue.
//! 4. The new process starts accepting, and writes `S`. The old one finishes the requests that it
//!    has, and exits.
//!
//! If the new process fails at any point, the old one goes on.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::info;

use super::Daemon;
use crate::clock;
use crate::policy::Secret;
use crate::store::Memory;

const VARIABLE: &str = "WEIR_TAKEOVER";
/// For each step of the new process.
const PATIENCE: Duration = Duration::from_secs(60);
/// A little longer than a draining connection waits for its last request.
const LAST_REQUESTS: Duration = Duration::from_millis(1_100);

pub fn is_successor() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// The old process, as the new one sees it.
pub struct Predecessor {
    channel: BufReader<UnixStream>,
    pub secret: Secret,
}

impl Predecessor {
    pub fn find() -> io::Result<Option<Predecessor>> {
        if !is_successor() {
            return Ok(None);
        }
        let mut channel =
            BufReader::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
        let mut line = String::new();
        channel.read_line(&mut line)?;
        Ok(Some(Predecessor {
            channel,
            secret: Secret::new(line.trim_end()),
        }))
    }

    pub fn take_counts(&mut self, memory: &Memory) -> io::Result<()> {
        self.channel.get_mut().write_all(b"R")?;
        let mut state = Vec::new();
        self.channel.read_to_end(&mut state)?;
        memory.restore(&state, clock::now()).map_err(|error| {
            io::Error::other(format!(
                "the old process's counts cannot be read: {error:?}"
            ))
        })
    }

    pub fn dismiss(mut self) -> io::Result<()> {
        self.channel.get_mut().write_all(b"S")
    }
}

impl Daemon {
    /// Returns the id of the process that now serves.
    pub(super) async fn hand_over(&self) -> Result<u32, String> {
        info!("upgrading: starting a new process");
        let (mut child, channel) = self
            .spawn_successor()
            .map_err(|error| format!("cannot start the new process: {error}"))?;
        let Err(error) = self.exchange(Arc::new(channel)).await else {
            return Ok(child.id());
        };
        let _ = child.kill();
        let _ = child.wait();
        Err(match error.kind() {
            io::ErrorKind::UnexpectedEof
            | io::ErrorKind::BrokenPipe
            | io::ErrorKind::ConnectionReset => "the new process exited".to_owned(),
            _ => format!("the new process did not take over: {error}"),
        })
    }

    fn spawn_successor(&self) -> io::Result<(Child, UnixStream)> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        ours.set_write_timeout(Some(PATIENCE))?;
        writeln!(ours, "{}", self.gateway.process.generated_secret.expose())?;
        let sockets = self
            .sockets
            .listeners
            .iter()
            .chain(&self.sockets.admin)
            .zip(3..);
        let mappings = sockets.map(|(socket, child_fd)| {
            Ok(FdMapping {
                parent_fd: socket.try_clone()?.into(),
                child_fd,
            })
        });
        let mappings = mappings.collect::<io::Result<Vec<_>>>()?;
        // By the name that it was started under, not the file that it runs: that is the one that
        // has been replaced.
        let mut words = std::env::args_os();
        let mut command = Command::new(words.next().ok_or(io::ErrorKind::NotFound)?);
        command
            .args(words)
            .stdin(OwnedFd::from(theirs))
            .env(VARIABLE, "1")
            .env("LISTEN_FDS", mappings.len().to_string());
        Ok((
            command
                .env_remove("LISTEN_PID")
                .fd_mappings(mappings)
                .map_err(io::Error::other)?
                .spawn()?,
            ours,
        ))
    }

    async fn exchange(&self, channel: Arc<UnixStream>) -> io::Result<()> {
        let waiting = channel.clone();
        spawn_blocking(move || (&*waiting).read_exact(&mut [0])).await??;

        self.proxy.drain();
        self.admin.drain();
        let _ = timeout(LAST_REQUESTS, self.proxy.idle()).await;
        let (gateway, folder) = (self.gateway.clone(), self.state_dir.clone());
        let handed = spawn_blocking(move || {
            let was_saving = folder.filter(|folder| folder.stop_saving());
            let sent = gateway
                .process
                .state
                .memory
                .save(BufWriter::new(&*channel), clock::now());
            let served = sent
                .and_then(|()| channel.shutdown(std::net::Shutdown::Write))
                .and_then(|()| (&*channel).read_exact(&mut [0]));
            served.inspect_err(|_| was_saving.iter().for_each(|folder| folder.resume_saving()))
        });
        let outcome = handed.await.map_err(io::Error::other).flatten();
        if outcome.is_err() {
            self.proxy.resume();
            self.admin.resume();
            self.accept()?;
        }
        outcome
    }
}
