//! The fields that say where a message's body ends. They are the only ones that Pingora must see.

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue};

/// A message's `Content-Length` and `Transfer-Encoding`.
#[derive(Clone, Default)]
pub struct Framing {
    /// `Content-Length`.
    pub length: Option<u64>,
    /// The lines of `Transfer-Encoding`.
    pub codings: Vec<HeaderValue>,
}

impl Framing {
    pub fn of_length(length: u64) -> Framing {
        Framing {
            length: Some(length),
            codings: Vec::new(),
        }
    }

    pub fn chunked() -> Framing {
        Framing {
            length: None,
            codings: vec![HeaderValue::from_static("chunked")],
        }
    }

    /// Takes in a `Content-Length`. It may be a list, whose items Pingora has seen to agree.
    pub(super) fn read_length(&mut self, value: &HeaderValue) {
        let first = value.as_bytes().split(|&byte| byte == b',').next();
        let digits = std::str::from_utf8(first.unwrap_or_default().trim_ascii());
        self.length = digits.ok().and_then(|digits| digits.parse().ok());
    }

    /// The names of the transfer codings, in the order in which they were applied.
    pub fn coding_names(&self) -> impl Iterator<Item = &[u8]> {
        let lines = self.codings.iter().map(HeaderValue::as_bytes);
        lines
            .flat_map(|line| line.split(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii)
    }

    pub fn is_chunked(&self) -> bool {
        let last = self.coding_names().last();
        last.is_some_and(|coding| coding.eq_ignore_ascii_case(b"chunked"))
    }

    /// Whether the message has neither `Content-Length` nor `Transfer-Encoding`.
    pub fn is_unstated(&self) -> bool {
        self.length.is_none() && self.codings.is_empty()
    }

    pub(super) fn into_headers(self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(length) = self.length {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        for coding in self.codings {
            headers.append(TRANSFER_ENCODING, coding);
        }
        headers
    }
}
