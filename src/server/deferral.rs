//! Has the kernel hold new connections back until they speak, during a flood of refusals.
//!
//! A connection that is accepted before its request has come costs a second wake and a place in the
//! reactor, which is more than the refusal itself. With `TCP_DEFER_ACCEPT` its request is there at
//! the first read. A silent connection is then seen a second late, and its deadline for a head
//! starts that much later, so the option is on only while it pays.

use std::io;
use std::net::TcpListener;

use nix::sys::socket::setsockopt;
use nix::{libc, setsockopt_impl, sockopt_impl};
use parking_lot::Mutex;
use tracing::debug;

/// Connections in one round, from addresses that are being refused, that make a flood.
const FLOOD: u32 = 200;
/// The shortest hold that the kernel has.
const HOLD_SECONDS: usize = 1;

sockopt_impl!(
    /// For how many seconds a connection that has sent nothing is kept from `accept`.
    DeferAccept,
    SetOnly,
    libc::IPPROTO_TCP,
    libc::TCP_DEFER_ACCEPT,
    usize
);

/// That of one listener, for all its workers.
pub(super) struct Deferral {
    state: Mutex<State>,
}

struct State {
    /// `None` once it is let go, since this copy would keep the port open.
    listener: Option<TcpListener>,
    mode: Mode,
    /// Counted since the last round.
    suspects: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    AtOnce,
    Deferring,
}

impl Deferral {
    pub fn new(listener: &TcpListener) -> io::Result<Deferral> {
        let state = State {
            listener: Some(listener.try_clone()?),
            mode: Mode::AtOnce,
            suspects: 0,
        };
        Ok(Deferral {
            state: Mutex::new(state),
        })
    }

    /// A connection has come from an address whose last request was refused.
    pub fn count_suspect(&self) {
        let mut state = self.state.lock();
        state.suspects = state.suspects.saturating_add(1);
        // Set anew in each round, since an older process may share the socket and have cleared it.
        if state.suspects == FLOOD {
            state.switch(Mode::Deferring);
        }
    }

    /// Stops deferring if the round has seen no flood.
    pub fn end_round(&self) {
        let mut state = self.state.lock();
        if state.suspects < FLOOD {
            state.stop_deferring();
        }
        state.suspects = 0;
    }

    /// Leaves the socket accepting at once, for whichever process has it next.
    pub fn let_go(&self) {
        let mut state = self.state.lock();
        state.stop_deferring();
        state.listener = None;
    }
}

impl State {
    fn stop_deferring(&mut self) {
        if self.mode == Mode::Deferring {
            self.switch(Mode::AtOnce);
        }
    }

    fn switch(&mut self, mode: Mode) {
        let Some(listener) = &self.listener else {
            return;
        };
        let seconds = match mode {
            Mode::AtOnce => 0,
            Mode::Deferring => HOLD_SECONDS,
        };
        match setsockopt(listener, DeferAccept, &seconds) {
            Ok(()) => self.mode = mode,
            Err(error) => debug!("cannot set TCP_DEFER_ACCEPT: {error}"),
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
        let deferral = Deferral::new(&listener).expect("a descriptor is free");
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
    fn a_socket_that_is_let_go_accepts_at_once_and_can_close() {
        let (listener, deferral) = flooded();
        deferral.let_go();
        assert!(!defers(&listener));
        assert!(deferral.state.lock().listener.is_none());
    }
}
