//! Compresses a response's body a piece at a time.
//!
//! The invariant: nothing is held back. Each piece that goes in can be decoded from what has come
//! out by then.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;

use super::content_encoding::Coding;
use super::if_match_rewrite::EtagKinds;
use crate::fair_cap::{ClientId, FairCap, Ticket};
use crate::server::{Buffered, RequestGuard};
use crate::wire::Chunk;

/// Encoders may take this part of `max_buffered`: a half. Past that, responses go as they are, which
/// is better than closing connections to make room.
const PART_OF_BUFFERS: usize = 2;
/// Once a quarter of that memory is in use, a client that has this many encoders gets no more.
const PER_CLIENT: u64 = 8;
/// The thread's other requests get a turn after so many bytes.
const SLICE: usize = 16 << 10;
/// Levels at which each saves nearly all that it can, at a small part of the cost.
const ZSTD_LEVEL: i32 = 3;
const BROTLI_LEVEL: u32 = 4;
const GZIP_LEVEL: u32 = 4;
/// How far back zstd and brotli look, as a power of two.
const WINDOW_BITS: u32 = 17;

/// What the compressed responses of a process share.
#[derive(Default)]
pub struct Encoders {
    in_use: Mutex<InUse>,
    pub etags: EtagKinds,
}

/// The encoders that exist.
#[derive(Default)]
struct InUse {
    by_client: FairCap<()>,
    /// Their memory, in bytes.
    memory: usize,
}

pub struct Encoder {
    /// `None` after the last piece.
    codec: Option<Codec>,
    encoders: Arc<Encoders>,
    ticket: Ticket,
    /// The memory that this encoder counts as, in bytes.
    memory: usize,
    /// Keeps `memory` counted against `max_buffered`.
    _buffered: Buffered,
}

enum Codec {
    Zstd(zstd::stream::write::Encoder<'static, Vec<u8>>),
    Br(Box<brotli::CompressorWriter<Vec<u8>>>),
    Gzip(flate2::write::GzEncoder<Vec<u8>>),
}

impl Encoder {
    /// `None` if there is no memory to spare for it. `guard` is that of the client's request.
    pub fn start(
        encoders: &Arc<Encoders>,
        client: ClientId,
        guard: &RequestGuard,
        coding: Coding,
    ) -> Option<Box<Encoder>> {
        let (memory, budget) = (
            Codec::memory(coding),
            guard.max_buffered() / PART_OF_BUFFERS,
        );
        let mut in_use = encoders.in_use.lock();
        let is_greedy =
            in_use.memory >= budget / 4 && in_use.by_client.held_by(client) >= PER_CLIENT;
        // Near the cap, an encoder would make an ordinary client the heaviest, and get it disconnected.
        let is_near_cap = guard.total_buffered() + memory > guard.max_buffered() / 4 * 3;
        if is_greedy || is_near_cap || in_use.memory + memory > budget {
            return None;
        }
        let ticket = in_use.by_client.enter(client, ());
        in_use.memory += memory;
        drop(in_use);
        let encoder = Encoder {
            codec: Codec::new(coding).ok(),
            encoders: encoders.clone(),
            ticket,
            memory,
            _buffered: guard.buffer(memory),
        };
        encoder.codec.is_some().then(|| Box::new(encoder))
    }

    pub async fn encode(&mut self, chunk: Chunk) -> io::Result<Chunk> {
        let mut codec = self.codec.take().ok_or(io::ErrorKind::BrokenPipe)?;
        for (index, slice) in chunk.bytes.chunks(SLICE).enumerate() {
            if index > 0 {
                tokio::task::yield_now().await;
            }
            codec.writer().write_all(slice)?;
            // Brotli would gather its work, and do it all at once.
            if matches!(codec, Codec::Br(_)) && slice.len() == SLICE {
                codec.writer().flush()?;
            }
        }
        if chunk.is_last {
            return Ok(Chunk::last(codec.finish()?.into()));
        }
        codec.writer().flush()?;
        let bytes = std::mem::take(codec.output()).into();
        self.codec = Some(codec);
        tokio::task::yield_now().await;
        Ok(Chunk {
            bytes,
            is_last: Chunk::MORE,
        })
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        let mut in_use = self.encoders.in_use.lock();
        in_use.by_client.leave(self.ticket);
        in_use.memory -= self.memory;
    }
}

impl Codec {
    /// The bytes that one is counted as: its tables, its window and its output, at the levels above.
    fn memory(coding: Coding) -> usize {
        match coding {
            Coding::Zstd | Coding::Br => 2 << 20,
            Coding::Gzip => 512 << 10,
        }
    }

    fn new(coding: Coding) -> io::Result<Codec> {
        Ok(match coding {
            Coding::Zstd => {
                let mut encoder = zstd::stream::write::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
                encoder.window_log(WINDOW_BITS)?;
                Codec::Zstd(encoder)
            }
            Coding::Br => {
                let encoder =
                    brotli::CompressorWriter::new(Vec::new(), SLICE, BROTLI_LEVEL, WINDOW_BITS);
                Codec::Br(Box::new(encoder))
            }
            Coding::Gzip => {
                let level = flate2::Compression::new(GZIP_LEVEL);
                Codec::Gzip(flate2::write::GzEncoder::new(Vec::new(), level))
            }
        })
    }

    fn writer(&mut self) -> &mut dyn Write {
        match self {
            Codec::Zstd(encoder) => encoder,
            Codec::Br(encoder) => encoder,
            Codec::Gzip(encoder) => encoder,
        }
    }

    fn output(&mut self) -> &mut Vec<u8> {
        match self {
            Codec::Zstd(encoder) => encoder.get_mut(),
            Codec::Br(encoder) => encoder.get_mut(),
            Codec::Gzip(encoder) => encoder.get_mut(),
        }
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Codec::Zstd(encoder) => encoder.finish(),
            Codec::Br(encoder) => Ok(encoder.into_inner()),
            Codec::Gzip(encoder) => encoder.finish(),
        }
    }
}
