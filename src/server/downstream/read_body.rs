//! Reads the body of a client's request.

use super::{Downstream, STREAM_WINDOW};
use crate::boxed_futures::cold_boxed;
use crate::request::{Body, Invalid, MAX_BODY};
use crate::server::Buffered;
use crate::server::request_body::{BodyFault, Keep};
use crate::wire::{Chunk, HeaderBuf};
use bytes::Bytes;
use http::header::EXPECT;
use http::{StatusCode, Version};
use pingora::Result;
use std::time::Duration;
use tokio::time::timeout;

/// In total, for a body that Weir must have before it can decide.
const BODY_DEADLINE: Duration = Duration::from_secs(10);

impl Downstream {
    /// Goes back to the body's start, and gives as much of it as is in memory. [`Downstream::read`] has
    /// the rest.
    pub fn reread(&mut self) -> Chunk {
        if let Some(spill) = self.upload.spill() {
            spill.rewind();
            return Chunk::default();
        }
        Chunk {
            bytes: self.upload.kept().unwrap_or_default(),
            is_last: self.is_body_read(),
        }
    }

    /// Whether the client is holding its body back until it is told to go on.
    pub(super) fn awaits_continue(&self) -> bool {
        let expects = self
            .request()
            .headers
            .get(EXPECT)
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        expects && !self.has_continued && self.request().version != Version::HTTP_10
    }

    pub async fn invite_body(&mut self) -> Result<()> {
        if self.awaits_continue() {
            self.has_continued = true;
            cold_boxed(|| {
                self.write_head(
                    StatusCode::CONTINUE,
                    None,
                    HeaderBuf::default(),
                    Chunk::MORE,
                )
            })
            .await?;
        }
        Ok(())
    }

    /// The next piece of the body. Safe to cancel.
    pub async fn read(&mut self, keep: Keep) -> Result<Chunk, BodyFault> {
        if let Some(spill) = self.upload.spill() {
            let read = cold_boxed(|| spill.read()).await;
            let is_last = spill.is_read();
            return read
                .map(|bytes| Chunk { bytes, is_last })
                .map_err(|_| self.fail(BodyFault::Lost));
        }
        let Ok(bytes) = self.session.read_body().await else {
            return Err(self.fail(BodyFault::Broken));
        };
        let is_last = bytes.is_none() || self.session.is_body_done();
        let bytes = bytes.unwrap_or_default();
        self.upload.add(&bytes, keep, &self.guard);
        match self.upload.fault() {
            Some(fault) => Err(self.fail(fault)),
            None => Ok(Chunk { bytes, is_last }),
        }
    }

    fn fail(&mut self, fault: BodyFault) -> BodyFault {
        self.upload.fault = Some(fault);
        self.close_after();
        fault
    }

    /// Reads and keeps the body, until it ends or is too large to keep. Safe to cancel.
    pub(super) async fn fill(&mut self) -> Result<(), BodyFault> {
        while !self.is_body_read() && self.upload.can_keep_more() {
            if self.read(Keep::WhileSmall).await?.is_last {
                break;
            }
        }
        Ok(())
    }

    fn declared_length(&self) -> Option<u64> {
        self.head().declared_length()
    }

    pub fn is_declared_too_large(&self) -> bool {
        self.declared_length()
            .is_some_and(|length| length > MAX_BODY as u64)
    }

    /// The most of the body that can pile up in memory while it is not read. Over HTTP/1 the kernel
    /// has that.
    pub(super) fn unread_buffers(&mut self) -> usize {
        if !self.is_http2() || self.is_body_read() {
            return 0;
        }
        self.declared_length()
            .unwrap_or(u64::MAX)
            .min(STREAM_WINDOW as u64) as usize
    }

    /// Counts the request against `max_buffered` while it waits, with `more` bytes that are kept
    /// for it.
    pub fn hold_up(&mut self, more: usize) -> Buffered {
        let head = super::head_size(self.request());
        let unread = self.unread_buffers();
        self.guard.hold_up(head + unread + more)
    }

    /// The whole of a small body, or else its start. That is also kept to be forwarded.
    pub async fn read_start(&mut self) -> Result<Body, Invalid> {
        let cut = self.fill_in_time().await?;
        Ok(self.body_so_far(cut))
    }

    /// Gives the reason, if only the body's start could be kept.
    async fn fill_in_time(&mut self) -> Result<Option<Invalid>, Invalid> {
        let read = timeout(BODY_DEADLINE, async {
            self.invite_body().await.map_err(|_| BodyFault::Broken)?;
            self.fill().await
        });
        match read.await {
            Ok(Ok(())) => Ok((self.upload.received() > MAX_BODY as u64).then(Body::too_large)),
            Ok(Err(fault)) => Err(fault.into()),
            Err(_) => {
                self.close_after();
                Ok(Some(Invalid::new(408, "the body took too long")))
            }
        }
    }

    /// The whole of a small body.
    pub async fn read_whole(&mut self) -> Result<Bytes, Invalid> {
        if self.is_declared_too_large() {
            return Err(Body::too_large());
        }
        match self.fill_in_time().await? {
            Some(cut) => Err(cut),
            None => Ok(self.upload.kept().unwrap_or_default()),
        }
    }

    /// `cut` says why that is not all of it.
    pub fn body_so_far(&self, cut: Option<Invalid>) -> Body {
        Body::new(
            &self.request().headers,
            self.upload.kept().unwrap_or_default(),
            cut,
        )
    }

    /// Returns when the client has gone, once its body has been read. Safe to cancel.
    pub async fn gone(&mut self) {
        self.session.gone().await;
    }

    /// As [`Downstream::gone`], for a request that waits with its body unread. Over HTTP/1 the end of
    /// the connection is behind the body, so it cannot be seen past one that is too large to keep.
    pub async fn gone_while_waiting(&mut self) {
        if !self.is_http2() && self.fill().await.is_err() {
            return;
        }
        if self.is_http2() || self.is_body_read() {
            self.gone().await
        } else {
            std::future::pending().await
        }
    }
}
