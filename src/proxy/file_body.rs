//! The body of a response from a file, which is read and sent a piece at a time.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tracing::warn;

use super::compression::Encoder;
use crate::server::Downstream;
use crate::static_files::{self, Content, OpenFile};
use crate::wire::Chunk;

/// The most bytes that one download has in memory.
const PIECE: u64 = 128 << 10;

pub struct FileBody {
    file: Arc<OpenFile>,
    /// Each range to send, after the text that precedes it in a multipart body.
    parts: Vec<(Bytes, Range<u64>)>,
    pub encoder: Option<Box<Encoder>>,
}

impl FileBody {
    pub fn of_range(file: Arc<OpenFile>, range: Range<u64>) -> FileBody {
        FileBody {
            file,
            parts: vec![(Bytes::new(), range)],
            encoder: None,
        }
    }

    /// A `multipart/byteranges` body.
    pub fn of_ranges(file: Arc<OpenFile>, ranges: Vec<Range<u64>>, boundary: &str) -> FileBody {
        let part = |range: Range<u64>| {
            let (kind, place) = (file.media_type, content_range(&range, file.length));
            let head = format!(
                "\r\n--{boundary}\r\nContent-Type: {kind}\r\nContent-Range: {place}\r\n\r\n"
            );
            (head.into(), range)
        };
        let end = (format!("\r\n--{boundary}--\r\n").into(), 0..0);
        let parts = ranges.into_iter().map(part).chain([end]).collect();
        FileBody {
            file,
            parts,
            encoder: None,
        }
    }

    /// The body's length in bytes, before any compression.
    pub fn length(&self) -> u64 {
        self.parts
            .iter()
            .map(|(text, range)| text.len() as u64 + range.end - range.start)
            .sum()
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(self.file.content, Content::Memory(_))
    }

    /// Sends it all. After a failure the client can see that the response was cut short.
    pub async fn send(mut self, client: &mut Downstream) {
        if self.try_send(client).await.is_err() {
            client.abort();
        }
    }

    async fn try_send(&mut self, client: &mut Downstream) -> io::Result<()> {
        let mut left = self.length();
        for (text, range) in std::mem::take(&mut self.parts) {
            if !text.is_empty() {
                self.write(client, text, &mut left).await?;
            }
            for start in range.clone().step_by(PIECE as usize) {
                let length = PIECE.min(range.end - start) as usize;
                let read = static_files::read(&self.file, start, length).await;
                let bytes = read.inspect_err(|error| warn!("a download is cut short: {error}"))?;
                self.write(client, bytes, &mut left).await?;
            }
        }
        Ok(())
    }

    /// Writes the next piece of the `left` bytes that remain.
    async fn write(
        &mut self,
        client: &mut Downstream,
        bytes: Bytes,
        left: &mut u64,
    ) -> io::Result<()> {
        *left -= bytes.len() as u64;
        let mut chunk = Chunk {
            bytes,
            is_last: *left == 0,
        };
        if let Some(encoder) = &mut self.encoder {
            chunk = encoder.encode(chunk).await?;
        }
        client
            .write_body(chunk)
            .await
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// The value of `Content-Range` for a part of a file of `length` bytes.
pub fn content_range(range: &Range<u64>, length: u64) -> String {
    format!("bytes {}-{}/{length}", range.start, range.end - 1)
}
