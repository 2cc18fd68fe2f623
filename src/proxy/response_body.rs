//! The body of an upstream's response, on its way to the client.

use std::collections::VecDeque;

use bytes::Bytes;
use http::HeaderMap;

use super::compression::Encoder;
use super::llm_usage_edits::UsageEventFilter;
use super::upstream_failure::Failure;
use crate::boxed_futures::cold_boxed;
use crate::server::Downstream;
use crate::upstream::Event;
use crate::wire::Chunk;

#[derive(Default)]
pub struct ResponseBody {
    /// What was received before the head could be passed on, since the head depends on it.
    pub ahead: VecDeque<Event>,
    /// What has gone wrong after those.
    pub failure: Option<Failure>,
    pub usage_filter: Option<Box<UsageEventFilter>>,
    pub encoder: Option<Box<Encoder>>,
}

impl ResponseBody {
    /// The pieces of the body that have been received ahead.
    pub fn chunks_ahead(&self) -> impl Iterator<Item = &Bytes> {
        self.ahead.iter().filter_map(|event| match event {
            Event::Body(chunk) => Some(&chunk.bytes),
            Event::Head { .. } | Event::Trailers(_) => None,
        })
    }

    pub fn bytes_ahead(&self) -> u64 {
        self.chunks_ahead().map(|bytes| bytes.len() as u64).sum()
    }

    /// Whether the response has been received to its end.
    pub fn is_all_ahead(&self) -> bool {
        self.ahead.back().is_some_and(Event::is_last)
    }

    pub async fn write_body(
        &mut self,
        client: &mut Downstream,
        mut chunk: Chunk,
    ) -> Result<(), Failure> {
        if let Some(filter) = &mut self.usage_filter {
            chunk.bytes = filter.filter(&chunk.bytes, chunk.is_last);
            if chunk.bytes.is_empty() && !chunk.is_last {
                return Ok(());
            }
        }
        if let Some(encoder) = &mut self.encoder {
            chunk = cold_boxed(|| encoder.encode(chunk))
                .await
                .map_err(cannot_compress)?;
        }
        client
            .write_body(chunk)
            .await
            .map_err(|_| Failure::ClientGone)
    }

    pub async fn write_trailers(
        &mut self,
        client: &mut Downstream,
        trailers: HeaderMap,
    ) -> Result<(), Failure> {
        let rest = self
            .usage_filter
            .take()
            .map(|mut filter| filter.filter(b"", true));
        if let Some(bytes) = rest.filter(|bytes| !bytes.is_empty()) {
            self.write_body(
                client,
                Chunk {
                    bytes,
                    is_last: Chunk::MORE,
                },
            )
            .await?;
        }
        if let Some(mut encoder) = self.encoder.take() {
            let end = encoder
                .encode(Chunk::last(Bytes::new()))
                .await
                .map_err(cannot_compress)?;
            self.write_body(
                client,
                Chunk {
                    bytes: end.bytes,
                    is_last: Chunk::MORE,
                },
            )
            .await?;
        }
        client
            .write_trailers(trailers)
            .await
            .map_err(|_| Failure::ClientGone)
    }
}

fn cannot_compress(error: std::io::Error) -> Failure {
    Failure::Unusable(format!("its response cannot be compressed: {error}"))
}
