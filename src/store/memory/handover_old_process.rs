//! The old process's side of an upgrade: a client of the new process, which has taken over the counts.
//!
//! After the handover there must be one allowance, not two. So whatever this process still takes or settles
//! is sent to its successor as a line of JSON, and the reply is one line too. The calls block for some
//! microseconds, but only requests that were already under way make them. These messages must stay
//! compatible, since the two processes may be different releases.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tracing::warn;

/// The connection to the new process, once there is one.
#[derive(Default)]
pub struct SuccessorClient {
    is_present: AtomicBool,
    /// The socket to the successor. It is locked while the last counts are being sent, so that calls wait for
    /// the outcome.
    channel: Mutex<Option<BufReader<UnixStream>>>,
}

/// A message to the successor. Tables are named by their ids, and times are on the successor's clock.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// Takes a stage's charges. The reply is a [`TakeReply`], and the reply to any other call is `null`.
    Take(Vec<ChargeRequest>),
    Settle {
        table: u64,
        home: u64,
        key: u64,
        held: u64,
        spent: u64,
    },
    /// Makes a hold the successor's own.
    Disown {
        table: u64,
        home: u64,
        key: u64,
        held: u64,
    },
    Reset {
        table: u64,
        key: u64,
    },
    Remember {
        account: u64,
        address: u64,
    },
    Ticket {
        key: [u8; 16],
        client: u64,
        expires: u64,
        sealed: Vec<u8>,
    },
    Adopt(Unsaved),
}

/// Data that the old process has not been able to store, and that the new one stores in its place.
/// Each is text in a format of the module that owns the data.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unsaved {
    Usage(String),
    RedisBacklog(String),
    /// What has been learned about the upstreams.
    Capacity(String),
    /// One hold of the decision API, or its settlement.
    ApiHold(String),
    /// Replies that the decision API remembers.
    ApiReplies(String),
    /// One part of the minutes and events that are in no file.
    History(String),
}

/// One charge, as it is sent to the successor. Durations are in microseconds.
#[derive(Serialize, Deserialize)]
pub struct ChargeRequest {
    pub table: u64,
    pub tier: String,
    pub quota: [u64; 4],
    pub subject: u64,
    pub units: u64,
    pub ahead: u64,
    pub reserve: u64,
    #[serde(rename = "patience")]
    pub max_wait: u64,
    /// The length of the first lockout, and of the longest.
    pub lockout: Option<[u64; 2]>,
    pub ends: [u32; 2],
    pub mode: u8,
    pub shadow: bool,
}

/// The successor's reply to [`Call::Take`].
#[derive(Serialize, Deserialize)]
pub struct TakeReply {
    /// Whether nothing was taken, since the sliding logs are full.
    pub is_full: bool,
    /// The result of each charge. It is `None` where the successor's config has no such limit.
    pub answers: Vec<Option<ChargeReply>>,
}

/// The result of one charge that the successor has judged.
#[derive(Serialize, Deserialize)]
pub struct ChargeReply {
    /// The code of a refusal's cause, or 0.
    pub cause: i64,
    pub remaining: u64,
    /// The time to wait, in microseconds. It is `None` if waiting alone will not make room.
    pub after: Option<u64>,
    /// The key of the cell in which the units are held.
    pub hold: Option<u64>,
}

impl SuccessorClient {
    pub fn is_present(&self) -> bool {
        self.is_present.load(Ordering::SeqCst)
    }

    /// Runs `hand_over`, and from then on sends calls to the socket that it returns. Calls wait while it
    /// runs, and are not sent if it fails.
    pub fn connect_after(
        &self,
        hand_over: impl FnOnce() -> std::io::Result<UnixStream>,
    ) -> std::io::Result<()> {
        let mut channel = self.channel.lock();
        self.is_present.store(true, Ordering::SeqCst);
        let stream = hand_over().inspect_err(|_| self.is_present.store(false, Ordering::SeqCst))?;
        *channel = Some(BufReader::new(stream));
        Ok(())
    }

    /// Makes a call and returns the reply. Returns `None` if there is no successor or it has gone, and this
    /// process then counts by itself.
    pub fn ask<T: DeserializeOwned>(&self, call: &Call) -> Option<T> {
        let mut channel = self.channel.lock();
        match exchange(channel.as_mut()?, call) {
            Ok(answer) => Some(answer),
            Err(error) => {
                *channel = None;
                self.is_present.store(false, Ordering::SeqCst);
                warn!(
                    "the new process does not answer, so this one counts its last requests alone: {error}"
                );
                None
            }
        }
    }
}

fn exchange<T: DeserializeOwned>(
    channel: &mut BufReader<UnixStream>,
    call: &Call,
) -> std::io::Result<T> {
    let mut line = serde_json::to_string(call)? + "\n";
    channel.get_mut().write_all(line.as_bytes())?;
    line.clear();
    channel.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
