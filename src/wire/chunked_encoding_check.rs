//! Checks the size lines of a chunked request body, as its bytes pass on their way to Pingora.
//!
//! Pingora reads an empty size line as the last chunk, and reads past a bare LF in an extension. A
//! proxy in front of Weir may end the body somewhere else, and a client could then hide a second
//! request in it. Pingora still decodes the body, and checks the CRLF after each chunk and the
//! trailers.

/// A streaming validator for the size lines of one chunked body.
#[derive(Clone, Copy, Default)]
pub struct ChunkCheck {
    state: ChunkState,
    /// The size in the current size line. In a chunk's data, the bytes that are left of it.
    size: u64,
}

/// The validator's position in the chunked encoding.
#[derive(Clone, Copy, Default, PartialEq)]
enum ChunkState {
    /// Before the first digit of a size.
    #[default]
    LineStart,
    Size,
    /// In white space after the size.
    AfterSize,
    Extension,
    /// After the CR of a size line.
    LineEnd,
    /// In a chunk's data, or in the CRLF after it.
    Data,
    /// After the size line of the last chunk.
    Done,
    Malformed,
}

impl ChunkCheck {
    /// Takes the next bytes of the connection. Those after the last chunk are ignored.
    pub fn feed(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.split_first() {
            match self.state {
                ChunkState::Done | ChunkState::Malformed => return,
                ChunkState::Data => {
                    let skipped = self.size.min(bytes.len() as u64);
                    self.size -= skipped;
                    bytes = &bytes[skipped as usize..];
                    if self.size == 0 {
                        self.state = ChunkState::LineStart;
                    }
                }
                _ => {
                    self.state = self.after(byte).unwrap_or(ChunkState::Malformed);
                    bytes = rest;
                }
            }
        }
    }

    pub fn is_malformed(&self) -> bool {
        self.state == ChunkState::Malformed
    }

    /// The state after one more byte of a size line. `None` if the byte may not stand there.
    fn after(&mut self, byte: u8) -> Option<ChunkState> {
        use ChunkState::{AfterSize, Data, Done, Extension, LineEnd, LineStart, Size};
        Some(match (self.state, byte) {
            (LineStart | Size, _) if byte.is_ascii_hexdigit() => {
                let digit = char::from(byte).to_digit(16)?;
                self.size = self.size.checked_mul(16)? + u64::from(digit);
                Size
            }
            (Size | AfterSize, b' ' | b'\t') => AfterSize,
            (Size | AfterSize, b';') => Extension,
            (Size | AfterSize | Extension, b'\r') => LineEnd,
            (Extension, _) if byte == b'\t' || !byte.is_ascii_control() => Extension,
            (LineEnd, b'\n') if self.size == 0 => Done,
            (LineEnd, b'\n') => {
                self.size = self.size.checked_add(b"\r\n".len() as u64)?;
                Data
            }
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_is_the_same_wherever_the_bytes_are_split() {
        let bodies: [(&[u8], bool); 10] = [
            (
                b"2\r\n\r\n\r\n00A ;a=\"b\"\r\n\n\n\n\n\n\n\n\n\n\n\r\n0\r\n\r\n",
                false,
            ),
            (b"0\r\nX-Sum: 1\r\n\r\nGET / HTTP/1.1\n\n", false),
            (b"\r\n\r\n", true),
            (b"1\r\na\r\n\r\n\r\n", true),
            (b";a\r\n\r\n", true),
            (b" \r\n\r\n", true),
            (b"1;a\nb\r\n", true),
            (b"0;a\rb\r\n\r\n", true),
            (b"1 1\r\n", true),
            (b"10000000000000000\r\n", true),
        ];
        for (body, is_malformed) in bodies {
            for length in 1..=body.len() {
                let mut check = ChunkCheck::default();
                body.chunks(length).for_each(|bytes| check.feed(bytes));
                assert_eq!(
                    check.is_malformed(),
                    is_malformed,
                    "{}",
                    body.escape_ascii()
                );
            }
        }
    }
}
