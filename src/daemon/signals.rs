//! What the operator, or the service manager, tells the process and is told by it.

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::warn;

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
    user_defined: Signal,
}

/// What a signal asks for.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Stop,
    Reload,
    Upgrade,
}

impl Signals {
    pub fn listen() -> std::io::Result<Signals> {
        // A limit on file sizes is then a failed write, like a full disk, rather than the end of
        // the process.
        drop(signal(SignalKind::from_raw(nix::libc::SIGXFSZ))?);
        Ok(Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
            user_defined: signal(SignalKind::user_defined2())?,
        })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Order {
        tokio::select! {
            _ = self.terminate.recv() => Order::Stop,
            _ = self.interrupt.recv() => Order::Stop,
            _ = self.hang_up.recv() => Order::Reload,
            _ = self.user_defined.recv() => Order::Upgrade,
        }
    }

    /// Returns at the next order to stop, and ignores the others.
    pub async fn stop(&mut self) {
        while self.next().await != Order::Stop {}
    }
}

/// Does nothing unless systemd is listening.
pub fn notify(state: NotifyState<'_>) {
    if let Err(error) = send(state) {
        warn!("cannot notify systemd: {error}");
    }
}

fn send(state: NotifyState<'_>) -> std::io::Result<()> {
    // The crate takes the name of an abstract socket for a path.
    #[cfg(target_os = "linux")]
    if let Some(name) = std::env::var("NOTIFY_SOCKET")
        .unwrap_or_default()
        .strip_prefix('@')
    {
        use std::os::linux::net::SocketAddrExt;
        use std::os::unix::net::{SocketAddr, UnixDatagram};

        let address = SocketAddr::from_abstract_name(name)?;
        return UnixDatagram::unbound()?
            .send_to_addr(format!("{state}\n").as_bytes(), &address)
            .map(drop);
    }
    sd_notify::notify(&[state])
}
