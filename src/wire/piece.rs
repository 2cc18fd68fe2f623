//! A body as it streams.

use bytes::Bytes;

/// Some of a body. It may be empty.
#[derive(Default)]
pub struct Piece {
    pub bytes: Bytes,
    /// Whether nothing follows it.
    pub is_last: bool,
}

impl Piece {
    /// For `is_last`, where it is known that more follows.
    pub const MORE: bool = false;

    pub fn last(bytes: Bytes) -> Piece {
        Piece {
            bytes,
            is_last: true,
        }
    }
}
