//! Joins a small chunk of a body to those that have already arrived behind it.
//!
//! A body's start comes in the read that has its head, and Pingora returns that as a chunk by itself. Each
//! chunk costs a write, which is far dearer than copying it. Nothing is ever waited for.

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use pingora::protocols::http::v1::{client, server};
use pingora::{Error, Result};

/// The largest chunk that is joined to the next.
const SMALL: usize = 16 << 10;

/// An HTTP/1 session whose body is being read.
pub trait Source {
    fn read(&mut self) -> impl Future<Output = Result<Option<Bytes>>> + Send;
    /// As [`Source::read`], for a chunk that is to be copied.
    fn read_borrowed(&mut self) -> impl Future<Output = Result<Option<impl AsRef<[u8]>>>> + Send {
        self.read()
    }
    fn is_done(&mut self) -> bool;
}

/// Reads one body, and joins its small chunks.
#[derive(Default)]
pub struct Coalescer {
    /// An error that came after the bytes that were last returned. The next read returns it.
    failure: Option<Box<Error>>,
}

impl Coalescer {
    /// Reads the next chunk of the body, or `None` after its end. It is safe to cancel.
    pub async fn read(&mut self, source: &mut impl Source) -> Result<Option<Bytes>> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        let Some(mut bytes) = source.read().await? else {
            return Ok(None);
        };
        while bytes.len() <= SMALL && !source.is_done() {
            match source.read_borrowed().now_or_never() {
                Some(Ok(Some(more))) => {
                    let mut joined = BytesMut::from(bytes);
                    joined.extend_from_slice(more.as_ref());
                    bytes = joined.freeze();
                }
                Some(Err(failure)) => {
                    self.failure = Some(failure);
                    break;
                }
                Some(Ok(None)) | None => break,
            }
        }
        Ok(Some(bytes))
    }

    /// Whether all of the body has been given. A session also counts as done when it has failed.
    pub fn is_done(&self, source: &mut impl Source) -> bool {
        self.failure.is_none() && source.is_done()
    }
}

impl Source for client::HttpSession {
    fn read_borrowed(&mut self) -> impl Future<Output = Result<Option<impl AsRef<[u8]>>>> + Send {
        self.read_body_ref()
    }
    fn read(&mut self) -> impl Future<Output = Result<Option<Bytes>>> + Send {
        self.read_body_bytes()
    }

    fn is_done(&mut self) -> bool {
        self.is_body_done()
    }
}

impl Source for server::HttpSession {
    fn read(&mut self) -> impl Future<Output = Result<Option<Bytes>>> + Send {
        self.read_body_bytes()
    }

    fn is_done(&mut self) -> bool {
        self.is_body_done()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// The lengths of its pieces. `None` is a failure, and after the last it waits.
    struct Script(VecDeque<Option<usize>>);

    impl Source for Script {
        async fn read(&mut self) -> Result<Option<Bytes>> {
            match self.0.pop_front() {
                Some(Some(length)) => Ok(Some(vec![0; length].into())),
                Some(None) => Err(Error::new_str("cut")),
                None => std::future::pending().await,
            }
        }

        fn is_done(&mut self) -> bool {
            false
        }
    }

    #[test]
    fn small_chunks_are_joined_and_a_failure_comes_after_the_bytes_before_it() {
        let mut source = Script([Some(1), Some(SMALL), Some(2), Some(3), None, Some(4)].into());
        let mut coalescer = Coalescer::default();
        let lengths = [(); 4].map(|()| {
            let read = coalescer.read(&mut source).now_or_never().unwrap();
            read.ok().map(|bytes| bytes.unwrap().len())
        });
        assert_eq!(lengths, [Some(SMALL + 1), Some(5), None, Some(4)]);
    }
}
