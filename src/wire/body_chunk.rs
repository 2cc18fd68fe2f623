//! A body as it streams.

use bytes::Bytes;

/// One chunk of a streamed body. It may be empty.
#[derive(Default)]
pub struct Chunk {
    pub bytes: Bytes,
    /// Whether this is the last chunk of the body.
    pub is_last: bool,
}

impl Chunk {
    /// For `is_last`, where it is known that more follows.
    pub const MORE: bool = false;

    pub fn last(bytes: Bytes) -> Chunk {
        Chunk {
            bytes,
            is_last: true,
        }
    }
}
