//! Compresses an answer's body a piece at a time.
//!
//! The invariant: nothing is held back. Each piece that goes in can be decoded from what has come
//! out by then.

use std::io::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;

use super::coding::Coding;
use crate::crowd::{ClientId, Crowd, Ticket};
use crate::wire::Piece;

/// Each takes up to a few megabytes. Past this, answers go as they are.
const MAX_ENCODERS: usize = 256;
/// Once a quarter are in use, a client that has this many gets no more.
const PER_CLIENT: u64 = 8;
/// The thread's other requests get a turn after so many bytes.
const SLICE: usize = 16 << 10;
/// Levels at which each saves nearly all that it can, at a small part of the cost.
const ZSTD_LEVEL: i32 = 3;
const BROTLI_LEVEL: u32 = 4;
const GZIP_LEVEL: u32 = 4;
/// How far back zstd and brotli look, as a power of two.
const WINDOW_BITS: u32 = 17;

/// The encoders that are in use.
#[derive(Default)]
pub struct Encoders(Mutex<Crowd<()>>);

pub struct Encoder {
    /// `None` after the last piece.
    codec: Option<Codec>,
    encoders: Arc<Encoders>,
    ticket: Ticket,
}

enum Codec {
    Zstd(zstd::stream::write::Encoder<'static, Vec<u8>>),
    Br(Box<brotli::CompressorWriter<Vec<u8>>>),
    Gzip(flate2::write::GzEncoder<Vec<u8>>),
}

impl Encoder {
    /// `None` if too many are in use.
    pub fn start(
        encoders: &Arc<Encoders>,
        client: ClientId,
        coding: Coding,
    ) -> Option<Box<Encoder>> {
        let mut in_use = encoders.0.lock();
        let is_greedy = in_use.len() >= MAX_ENCODERS / 4 && in_use.held_by(client) >= PER_CLIENT;
        if is_greedy || in_use.len() >= MAX_ENCODERS {
            return None;
        }
        let ticket = in_use.enter(client, ());
        drop(in_use);
        let encoder = Encoder {
            codec: Codec::new(coding).ok(),
            encoders: encoders.clone(),
            ticket,
        };
        encoder.codec.is_some().then(|| Box::new(encoder))
    }

    pub async fn encode(&mut self, piece: Piece) -> io::Result<Piece> {
        let mut codec = self.codec.take().ok_or(io::ErrorKind::BrokenPipe)?;
        for (index, slice) in piece.bytes.chunks(SLICE).enumerate() {
            if index > 0 {
                tokio::task::yield_now().await;
            }
            codec.writer().write_all(slice)?;
            // Brotli would gather its work, and do it all at once.
            if matches!(codec, Codec::Br(_)) && slice.len() == SLICE {
                codec.writer().flush()?;
            }
        }
        if piece.is_last {
            return Ok(Piece::last(codec.finish()?.into()));
        }
        codec.writer().flush()?;
        let bytes = std::mem::take(codec.output()).into();
        self.codec = Some(codec);
        tokio::task::yield_now().await;
        Ok(Piece {
            bytes,
            is_last: Piece::MORE,
        })
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        self.encoders.0.lock().leave(self.ticket);
    }
}

impl Codec {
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
