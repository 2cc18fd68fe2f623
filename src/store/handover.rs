//! Moves the counts in memory to a new process, while the old one goes on serving.
//!
//! Copying millions of keys takes seconds. So it is done in rounds, each of which has the keys that
//! changed during the one before. Only the last, which is small, makes requests wait. After it the
//! new process has the only counts, and the old one's requests are charged there.
//!
//! A round is in the state file's format. It is sent in pieces, each after its length in four
//! little-endian bytes, and ends with an empty piece and a byte that says whether it is the last.
//! The new process answers all but the last.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::Memory;
use super::memory::{Extent, PredecessorServer};
use crate::clock;
use crate::limit::Time;

/// After a round with no more keys than this, the next is the last.
const FEW_KEYS: usize = 10_000;
/// Under traffic that changes keys as fast as they are copied, the rounds would never get smaller.
const MAX_ROUNDS: usize = 10;
/// For the last round and each later call, since requests wait for them.
const TIMEOUT: Duration = Duration::from_secs(10);

const MORE: u8 = b'M';
const LAST: u8 = b'L';

/// Writes each buffer as a piece.
struct HandoverParts<'a>(&'a UnixStream);

impl Memory {
    /// Sends rounds until little is left, and gives the time of the first. Then the caller must
    /// [finish](Memory::finish_handover) or [abandon](Memory::abandon_handover).
    pub fn begin_handover(&self, mut channel: &UnixStream) -> io::Result<Time> {
        let began = clock::now();
        for round in 0..MAX_ROUNDS {
            let since = if round == 0 { Time::EPOCH } else { began };
            let keys = self.send(channel, Extent::Changes, since)?;
            channel.read_exact(&mut [0])?;
            if keys <= FEW_KEYS {
                break;
            }
        }
        Ok(began)
    }

    /// Sends the last round, and returns when the new process has written one byte to say that it
    /// serves.
    pub fn finish_handover(&self, mut channel: UnixStream, began: Time) -> io::Result<()> {
        channel.set_read_timeout(Some(TIMEOUT))?;
        channel.set_write_timeout(Some(TIMEOUT))?;
        self.successor.connect_after(|| {
            self.send(&channel, Extent::Rest, began)?;
            channel.read_exact(&mut [0])?;
            Ok(channel)
        })
    }

    pub fn abandon_handover(&self) {
        for table in self.tables() {
            table.stop_tracking();
        }
    }

    /// The new process's side: takes in every round.
    pub fn inherit(
        &self,
        mut input: impl Read,
        mut responses: impl Write,
    ) -> io::Result<PredecessorServer> {
        loop {
            let (round, mark) = receive(&mut input)?;
            let predecessor_server = self.read(&round, clock::now());
            let predecessor_server = predecessor_server.map_err(|error| {
                io::Error::other(format!(
                    "the old process's counts cannot be read: {error:?}"
                ))
            })?;
            if mark == LAST {
                return Ok(predecessor_server);
            }
            responses.write_all(&[MORE])?;
        }
    }

    fn send(&self, mut channel: &UnixStream, extent: Extent, since: Time) -> io::Result<usize> {
        let keys = self.write(HandoverParts(channel), extent, since, clock::now())?;
        let mark = if extent == Extent::Rest { LAST } else { MORE };
        channel.write_all(&[0, 0, 0, 0, mark])?;
        Ok(keys)
    }
}

/// One round, and the byte after it.
fn receive(input: &mut impl Read) -> io::Result<(Vec<u8>, u8)> {
    let mut round = Vec::new();
    loop {
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        if input
            .take(u32::from_le_bytes(length).into())
            .read_to_end(&mut round)?
            == 0
        {
            let mut mark = [0];
            input.read_exact(&mut mark)?;
            return Ok((round, mark[0]));
        }
    }
}

impl Write for HandoverParts<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(1 << 20)];
        self.0.write_all(&(piece.len() as u32).to_le_bytes())?;
        self.0.write_all(piece)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
