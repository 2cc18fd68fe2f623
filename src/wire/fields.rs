//! The header fields of a message on its way out.
//!
//! Pingora keeps a head in two hash maps, and copying and adding to them takes about a third of the
//! instructions of a forwarded request. Yet it reads only the fields that frame the body. So it is
//! given those, and the others are kept as the lines that HTTP/1 sends, which the stream writes
//! into the head.

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use pingora::http::IntoCaseHeaderName;
use pingora::protocols::Stream;
use pingora::{Error, ErrorType, OrErr, Result};

use super::socket::Socket;

pub struct Fields {
    /// Those that Pingora must see: `Content-Length`, `Transfer-Encoding`, and a request's
    /// `Upgrade`.
    pub framing: HeaderMap,
    /// Each is `Name: value` and CRLF.
    lines: Vec<u8>,
}

impl Default for Fields {
    fn default() -> Fields {
        Fields {
            framing: HeaderMap::new(),
            lines: Vec::with_capacity(1_024),
        }
    }
}

impl Fields {
    /// Adds those of `headers` that are `wanted`. `spellings` are their names as they came, if that
    /// was over HTTP/1.
    pub fn copy<'a>(
        &mut self,
        headers: &HeaderMap,
        mut spellings: impl Iterator<Item = &'a [u8]>,
        wanted: impl Fn(&HeaderName) -> bool,
    ) {
        for (name, value) in headers {
            match spellings.next() {
                _ if !wanted(name) => {}
                _ if name == CONTENT_LENGTH || name == TRANSFER_ENCODING => {
                    self.framing.append(name, value.clone());
                }
                Some(spelling) => self.line(spelling, &[value.as_bytes()]),
                None => self.add_named(name, value.as_bytes()),
            }
        }
    }

    pub fn add(&mut self, name: &'static str, value: impl AsRef<[u8]>) {
        self.add_pieces(name, &[value.as_ref()]);
    }

    /// Replaces any of that name.
    pub fn set(&mut self, name: &HeaderName, value: &HeaderValue) {
        self.remove(&[name.as_str()]);
        self.add_named(name, value.as_bytes());
    }

    /// `value` must hold no line break.
    pub fn add_named(&mut self, name: &HeaderName, value: &[u8]) {
        self.line(name.into_case_header_name().as_slice(), &[value]);
    }

    /// `name` must be a header's name, and `value` hold no line break.
    pub fn add_spelled(&mut self, name: &str, value: &[u8]) {
        self.line(name.as_bytes(), &[value]);
    }

    /// The values of a field that is not of the framing. `name` may be in any letter case.
    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
        self.iter()
            .filter(move |(found, _)| found.eq_ignore_ascii_case(name.as_bytes()))
            .map(|(_, value)| value)
    }

    pub fn add_number(&mut self, name: &'static str, value: u64) {
        self.line(
            name.as_bytes(),
            &[itoa::Buffer::new().format(value).as_bytes()],
        );
    }

    /// One value, in which a line break becomes a space.
    #[inline]
    pub fn add_pieces(&mut self, name: &'static str, pieces: &[&[u8]]) {
        let start = self.lines.len();
        self.line(name.as_bytes(), pieces);
        let end = self.lines.len() - 2;
        while let Some(at) = memchr::memchr3(b'\r', b'\n', 0, &self.lines[start..end]) {
            self.lines[start + at] = b' ';
        }
    }

    #[inline]
    fn line(&mut self, name: &[u8], pieces: &[&[u8]]) {
        self.lines.extend_from_slice(name);
        self.lines.extend_from_slice(b": ");
        pieces
            .iter()
            .for_each(|piece| self.lines.extend_from_slice(piece));
        self.lines.extend_from_slice(b"\r\n");
    }

    /// Names and values, without the framing.
    fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut start = 0;
        memchr::memchr_iter(b'\n', &self.lines).filter_map(move |end| {
            let line = &self.lines[std::mem::replace(&mut start, end + 1)..end - 1];
            let colon = line.iter().position(|&byte| byte == b':')?;
            Some((&line[..colon], &line[colon + 2..]))
        })
    }

    /// In any spelling that a backend may take for the name: CGI reads `x_name` as `X-Name`.
    pub fn remove(&mut self, names: &[&str]) {
        let plain = |&byte: &u8| {
            if matches!(byte, b'_' | b'.') {
                b'-'
            } else {
                byte.to_ascii_lowercase()
            }
        };
        let is_kept = |name: &[u8]| {
            !names.iter().any(|other| {
                name.iter()
                    .map(plain)
                    .eq(other.as_bytes().iter().map(plain))
            })
        };
        if self.iter().all(|(name, _)| is_kept(name)) {
            return;
        }
        let mut kept = Fields::default();
        self.iter()
            .filter(|(name, _)| is_kept(name))
            .for_each(|(name, value)| kept.line(name, &[value]));
        self.lines = kept.lines;
    }

    /// The fields for Pingora's head, which must be the next thing written to `stream`. That adds
    /// the others.
    pub fn for_http1(self, stream: &Stream) -> HeaderMap {
        Socket::of(stream).add_to_next_head(self.lines);
        self.framing
    }

    /// As [`Fields::for_http1`], for a request. Its line is written here too, since Pingora's types
    /// cannot hold every target that clients send.
    pub fn for_http1_request(
        mut self,
        method: &Method,
        target: &[u8],
        stream: &Stream,
    ) -> Result<HeaderMap> {
        if target.iter().any(|&byte| byte <= b' ') {
            return Error::e_explain(ErrorType::InvalidHTTPHeader, "the target");
        }
        self.begin_with(
            &[method.as_str().as_bytes(), b" ", target, b" HTTP/1.1\r\n"],
            stream,
        );
        Ok(self.framing)
    }

    /// For an answer that has no framing, and whose first line is these pieces.
    pub fn for_http1_answer(mut self, first_line: &[&[u8]], stream: &Stream) {
        self.begin_with(first_line, stream);
    }

    fn begin_with(&mut self, first_line: &[&[u8]], stream: &Stream) {
        let end = self.lines.len();
        for piece in first_line {
            self.lines.extend_from_slice(piece);
        }
        self.lines.rotate_left(end);
        Socket::of(stream).begin_next_head(std::mem::take(&mut self.lines));
    }

    pub fn for_http2(self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::with_capacity(self.framing.len() + 8);
        for (name, value) in self.iter() {
            let name =
                HeaderName::from_bytes(name).or_err(ErrorType::InvalidHTTPHeader, "a name")?;
            headers.append(
                name,
                HeaderValue::from_bytes(value).or_err(ErrorType::InvalidHTTPHeader, "a value")?,
            );
        }
        headers.extend(
            self.framing
                .get(CONTENT_LENGTH)
                .map(|length| (CONTENT_LENGTH, length.clone())),
        );
        Ok(headers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_one_line_and_a_removal_takes_every_spelling() {
        let mut fields = Fields::default();
        fields.add("X-Gone", "1");
        fields.add("X-Text", "a\r\nX-Forged: b\n");
        fields.add("x-gone", "");
        fields.add_number("X-Gone-Not", 2);
        fields.remove(&["X-GONE"]);
        assert_eq!(
            fields.lines,
            b"X-Text: a  X-Forged: b \r\nX-Gone-Not: 2\r\n"
        );
        let headers = fields.for_http2().unwrap();
        assert_eq!(
            (headers.len(), headers["x-text"].to_str().unwrap()),
            (2, "a  X-Forged: b ")
        );
    }
}
