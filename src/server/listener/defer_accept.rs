//! Has the kernel hold new connections back until they speak, during a flood of refusals.
//!
//! A connection that is accepted before its request has come costs a second wake and a place in the
//! reactor, which is more than the refusal itself. With `TCP_DEFER_ACCEPT` its request is there at
//! the first read. A silent connection is then seen a second late, and its deadline for a head
//! starts that much later, so the option is on only while it pays.
//!
//! ```text
//! AtOnce --a flood--> Deferring --a quiet round--> Releasing --another--> AtOnce
//! ```

use std::io;
use std::net::TcpListener;
use std::time::Duration;

use nix::sys::socket::setsockopt;
use nix::{libc, setsockopt_impl, sockopt_impl};
use parking_lot::Mutex;
use prometheus::IntGauge;
use tracing::debug;

/// How many connections from refused addresses in one round make a flood.
const FLOOD: u32 = 200;
/// The value for `TCP_DEFER_ACCEPT`, which is the shortest that the kernel allows.
const HOLD_SECONDS: usize = 1;
/// The time after which the kernel has released a deferred connection, and its client has completed the
/// handshake again.
const RELEASED_AFTER: Duration = Duration::from_millis(1_500);

sockopt_impl!(
    /// For how many seconds a connection that has sent nothing is kept from `accept`.
    DeferAccept,
    SetOnly,
    libc::IPPROTO_TCP,
    libc::TCP_DEFER_ACCEPT,
    usize
);

/// Turns `TCP_DEFER_ACCEPT` on and off for all the listeners of one service.
pub struct Deferral {
    state: Mutex<DeferralState>,
    /// A gauge that is 1 while accepts are deferred. Only the public service has one.
    gauge: Option<IntGauge>,
}

/// The listeners, their current mode, and the count that decides the next mode.
#[derive(Default)]
struct DeferralState {
    listeners: Vec<TcpListener>,
    mode: Mode,
    /// The connections from refused addresses since the last round.
    refused_addresses: u32,
}

/// Whether the kernel passes new connections on at once, or holds them until they send data.
#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    AtOnce,
    Deferring,
    /// The option is off, but the kernel may still hold connections.
    Releasing,
}

impl Deferral {
    pub fn new(gauge: Option<IntGauge>) -> Deferral {
        Deferral {
            state: Mutex::default(),
            gauge,
        }
    }

    pub fn add(&self, listener: &TcpListener) -> io::Result<()> {
        self.state.lock().listeners.push(listener.try_clone()?);
        Ok(())
    }

    /// Counts a connection from an address whose last request was refused, and starts deferring if there is a
    /// flood.
    pub fn count_suspect(&self) {
        let mut state = self.state.lock();
        state.refused_addresses = state.refused_addresses.saturating_add(1);
        if state.refused_addresses == FLOOD && !state.listeners.is_empty() {
            self.enter(&mut state, Mode::Deferring);
        }
    }

    /// Stops deferring if the round has seen no flood.
    pub fn end_round(&self) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.refused_addresses) >= FLOOD {
            return;
        }
        match state.mode {
            Mode::Deferring => self.enter(&mut state, Mode::Releasing),
            Mode::Releasing | Mode::AtOnce => self.enter(&mut state, Mode::AtOnce),
        }
    }

    /// Stops deferring for good, and closes the copies of the listeners, which would keep their
    /// ports open. Says how long connections that are held may yet take to come.
    pub fn stop(&self) -> Option<Duration> {
        let mut state = self.state.lock();
        let may_hold_any = state.mode != Mode::AtOnce;
        self.enter(&mut state, Mode::AtOnce);
        *state = DeferralState::default();
        may_hold_any.then_some(RELEASED_AFTER)
    }

    /// Sets the option even if the mode is the same. A socket passes from process to process, and
    /// another may have left it either way.
    fn enter(&self, state: &mut DeferralState, mode: Mode) {
        state.mode = mode;
        if let Some(gauge) = &self.gauge {
            gauge.set((mode == Mode::Deferring).into());
        }
        let seconds = match mode {
            Mode::Deferring => HOLD_SECONDS,
            Mode::AtOnce | Mode::Releasing => 0,
        };
        for listener in &state.listeners {
            if let Err(error) = setsockopt(listener, DeferAccept, &seconds) {
                debug!("cannot set TCP_DEFER_ACCEPT: {error}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpStream;

    use super::*;

    fn flooded() -> (TcpListener, Deferral) {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port is free");
        let deferral = Deferral::new(None);
        deferral.add(&listener).expect("a descriptor is free");
        for _ in 0..FLOOD {
            deferral.count_suspect();
        }
        (listener, deferral)
    }

    /// Whether a connection that speaks overtakes an earlier one that is silent.
    fn defers(listener: &TcpListener) -> bool {
        let address = listener.local_addr().expect("it is bound");
        let _silent = TcpStream::connect(address).expect("it listens");
        let mut speaking = TcpStream::connect(address).expect("it listens");
        speaking.write_all(b"G").expect("it is open");
        let (_, first) = listener.accept().expect("one comes");
        listener.accept().expect("the other comes too");
        first == speaking.local_addr().expect("it is bound")
    }

    #[test]
    fn a_flood_defers_until_a_round_has_had_none() {
        let (listener, deferral) = flooded();
        deferral.end_round();
        assert!(defers(&listener));

        for _ in 1..FLOOD {
            deferral.count_suspect();
        }
        deferral.end_round();
        assert!(!defers(&listener));

        deferral.count_suspect();
        assert!(!defers(&listener), "rounds do not add up");
    }

    #[test]
    fn a_socket_that_is_let_go_accepts_at_once() {
        let (listener, deferral) = flooded();
        assert_eq!(deferral.stop(), Some(RELEASED_AFTER));
        assert!(!defers(&listener));
        for _ in 0..FLOOD {
            deferral.count_suspect();
        }
        assert_eq!(deferral.stop(), None);
    }

    #[test]
    fn a_quiet_round_clears_what_a_crashed_process_has_left() {
        let (listener, crashed) = flooded();
        drop(crashed);
        let successor = Deferral::new(None);
        successor.add(&listener).expect("a descriptor is free");
        successor.end_round();
        assert!(!defers(&listener));
        assert_eq!(successor.stop(), None);
    }
}
