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
use std::net::{Shutdown, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use tokio::task::spawn_blocking;

use crate::clock;
use crate::engine::State;
use crate::policy::Secret;
use crate::store::Memory;

const VARIABLE: &str = "WEIR_TAKEOVER";
/// For each step of the new process.
const PATIENCE: Duration = Duration::from_secs(60);
/// The first descriptor on which systemd passes a socket.
const FIRST_SOCKET: i32 = 3;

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

/// The new process, as the old one sees it.
pub struct Successor {
    child: Child,
    channel: Arc<UnixStream>,
}

impl Successor {
    /// Step 1.
    pub fn start<'a>(
        sockets: impl Iterator<Item = &'a TcpListener>,
        secret: &Secret,
    ) -> io::Result<Successor> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        ours.set_write_timeout(Some(PATIENCE))?;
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
            .env(VARIABLE, "1")
            .env("LISTEN_FDS", mappings.len().to_string())
            .env_remove("LISTEN_PID")
            .fd_mappings(mappings)
            .map_err(io::Error::other)?
            .spawn()?;
        Ok(Successor {
            child,
            channel: Arc::new(ours),
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns at the end of step 2.
    pub async fn ready(&self) -> io::Result<()> {
        let channel = self.channel.clone();
        spawn_blocking(move || (&*channel).read_exact(&mut [0])).await?
    }

    /// Sends the counts, and returns when the new process serves.
    pub async fn give_counts(&self, state: Arc<State>) -> io::Result<()> {
        let channel = self.channel.clone();
        let give = move || {
            state.memory.save(BufWriter::new(&*channel), clock::now())?;
            channel.shutdown(Shutdown::Write)?;
            (&*channel).read_exact(&mut [0])
        };
        spawn_blocking(give).await?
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
}
