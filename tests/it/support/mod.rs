mod acme_relay;
mod backend;
mod browser;
mod gateway;
mod http;
mod http2;
pub mod imports;
mod mmdb;
mod nginx;
mod pebble;
mod process;
mod tls;

use std::sync::atomic::{AtomicBool, Ordering};

pub use acme_relay::{AcmeRelay, Call, Fault};
pub use backend::{Backend, scripted};
pub use browser::Browser;
pub use gateway::{Output, Scratch, Successor, Weir};
pub use http::{Connection, Message, Request, get, post};
pub use http2::{Http2, frame};
pub use mmdb::mmdb;
pub use nginx::Nginx;
pub use nix::sys::signal::Signal;
pub use pebble::Pebble;
pub use process::{Process, Redis, eventually, free_port, throughout, until};
pub use tls::{Authority, Identity};

use sha2::{Digest, Sha256};

pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub fn sha256(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

/// A backend, and a gateway with `policy` in front of it.
pub fn serve(policy: &str) -> (Weir, Backend) {
    let backend = Backend::start();
    (Weir::start(&backend, policy), backend)
}

/// The results of `count` threads that run at once.
pub fn at_once<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count)
            .map(|number| scope.spawn(move || work(number)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

pub fn count(statuses: &[u16], status: u16) -> usize {
    statuses.iter().filter(|found| **found == status).count()
}

/// Runs `during` while two threads each call `request` again and again, and returns every status
/// that they saw. Each thread has a state of its own, which starts as the default.
pub fn under_traffic<S: Default>(
    request: impl Fn(&mut S) -> u16 + Sync,
    during: impl FnOnce(),
) -> Vec<u16> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    let client = || {
        let (mut state, mut statuses) = (S::default(), Vec::new());
        while statuses.is_empty() || (!stopped.load(Ordering::Relaxed) && statuses.len() < 100_000)
        {
            statuses.push(request(&mut state));
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        statuses
    };
    std::thread::scope(|scope| {
        let (stop, clients) = (Stop(&stopped), [scope.spawn(client), scope.spawn(client)]);
        during();
        drop(stop);
        clients
            .into_iter()
            .flat_map(|client| client.join().unwrap())
            .collect()
    })
}

/// Asserts that a text holds each of some others.
#[macro_export]
macro_rules! assert_has {
    ($text:expr, $($wanted:expr),+ $(,)?) => {{
        let text = &$text;
        $(assert!(text.contains(&$wanted[..]), "{:?} is not in:\n{text}", $wanted);)+
    }};
}
