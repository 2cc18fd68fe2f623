//! The header fields of a message on its way out.
//!
//! Pingora keeps a head in two hash maps, and copying and adding to them takes about a third of the
//! instructions of a forwarded request. Yet it reads only the fields that frame the body. So it is
//! given those, and the others are kept as the lines that HTTP/1 sends, which the stream writes
//! into the head. Where Pingora has no body to frame, the whole head is made here.

use http::header::{self, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use pingora::protocols::Stream;
use pingora::protocols::http::date::get_cached_date;
use pingora::{Error, ErrorType, OrErr, Result};

use super::Framing;
use super::stream_adapter::{ExtraBytes, Socket};

/// The headers of an outgoing request or response, already serialized as HTTP/1 lines.
#[derive(Clone)]
pub struct HeaderBuf {
    pub framing: Framing,
    /// A request's `Upgrade`, which Pingora must see too.
    pub upgrade: Option<HeaderValue>,
    /// Every other header, each as `Name: value` and CRLF.
    lines: Vec<u8>,
}

impl Default for HeaderBuf {
    fn default() -> HeaderBuf {
        HeaderBuf {
            framing: Framing::default(),
            upgrade: None,
            lines: Vec::with_capacity(1_024),
        }
    }
}

impl HeaderBuf {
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
                _ if name == CONTENT_LENGTH => self.framing.read_length(value),
                _ if name == TRANSFER_ENCODING => self.framing.codings.push(value.clone()),
                Some(spelling) => self.line(spelling, &[value.as_bytes()]),
                None => self.add_named(name, value.as_bytes()),
            }
        }
    }

    pub fn add(&mut self, name: &'static str, value: impl AsRef<[u8]>) {
        self.add_chunks(name, &[value.as_ref()]);
    }

    /// Adds a header, in place of any others of that name.
    pub fn set(&mut self, name: &HeaderName, value: &HeaderValue) {
        self.remove(&[name.as_str()]);
        self.add_named(name, value.as_bytes());
    }

    /// Adds a header. `value` must hold no line break.
    pub fn add_named(&mut self, name: &HeaderName, value: &[u8]) {
        self.line(usual_spelling(name).as_bytes(), &[value]);
    }

    /// Adds a header whose name is spelled exactly as given. `name` must be a valid header name, and `value`
    /// must hold no line break.
    #[inline]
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

    /// Adds one header whose value is `chunks` joined together. A line break or NUL in it becomes a space.
    #[inline]
    pub fn add_chunks(&mut self, name: &'static str, chunks: &[&[u8]]) {
        let start = self.lines.len();
        self.line(name.as_bytes(), chunks);
        let end = self.lines.len() - 2;
        while let Some(at) = memchr::memchr3(b'\r', b'\n', 0, &self.lines[start..end]) {
            self.lines[start + at] = b' ';
        }
    }

    /// Adds one header whose value is `chunks` joined together. They must hold no line break.
    #[inline(always)]
    pub fn line(&mut self, name: &[u8], chunks: &[&[u8]]) {
        self.lines.extend_from_slice(name);
        self.lines.extend_from_slice(b": ");
        for chunk in chunks {
            self.lines.extend_from_slice(chunk);
        }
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

    /// Removes the named headers, in any spelling that a backend may take for the name: CGI reads `x_name` as
    /// `X-Name`.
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
        let mut kept = HeaderBuf::default();
        self.iter()
            .filter(|(name, _)| is_kept(name))
            .for_each(|(name, value)| kept.line(name, &[value]));
        self.lines = kept.lines;
    }

    /// Splits the headers for HTTP/1. Returns the framing headers, for Pingora's head, and gives the others
    /// to `stream`, which splices them in. That head must be the next thing written to `stream`.
    pub fn for_http1(self, stream: &Stream) -> HeaderMap {
        Socket::of(stream).set_extra(ExtraBytes::Fields(self.lines));
        self.framing.into_headers()
    }

    /// As [`HeaderBuf::for_http1`], for a request. Its line is written here too, since Pingora's types
    /// cannot hold every target that clients send.
    pub fn for_http1_request(
        mut self,
        method: &Method,
        target: &[u8],
        stream: &Stream,
    ) -> Result<HeaderMap> {
        self.begin_request(method, target)?;
        Socket::of(stream).set_extra(ExtraBytes::Start(self.lines));
        Ok(self.framing.into_headers())
    }

    /// The whole head of a request that has no body and no upgrade.
    pub fn into_request(mut self, method: &Method, target: &[u8]) -> Result<Vec<u8>> {
        self.begin_request(method, target)?;
        self.lines.extend_from_slice(b"\r\n");
        Ok(self.lines)
    }

    /// The whole of a final head that has no transfer coding, as Pingora would write it.
    pub fn into_response(
        mut self,
        status: StatusCode,
        reason: Option<&str>,
        stays_open: bool,
    ) -> Vec<u8> {
        if let Some(length) = self.framing.length {
            self.add_number("Content-Length", length);
        }
        self.line(b"Date", &[get_cached_date().as_bytes()]);
        self.lines.extend_from_slice(if stays_open {
            b"Connection: keep-alive\r\n\r\n"
        } else {
            b"Connection: close\r\n\r\n"
        });
        let reason = reason.or(status.canonical_reason()).unwrap_or_default();
        self.begin_with([
            b"HTTP/1.1 ",
            status.as_str().as_bytes(),
            b" ",
            reason.as_bytes(),
            b"\r\n",
        ]);
        self.lines
    }

    fn begin_request(&mut self, method: &Method, target: &[u8]) -> Result<()> {
        if target.iter().any(|&byte| byte <= b' ') {
            return Error::e_explain(ErrorType::InvalidHTTPHeader, "the target");
        }
        self.begin_with([method.as_str().as_bytes(), b" ", target, b" HTTP/1.1\r\n"]);
        Ok(())
    }

    fn begin_with<const PIECES: usize>(&mut self, first_line: [&[u8]; PIECES]) {
        let end = self.lines.len();
        for chunk in first_line {
            self.lines.extend_from_slice(chunk);
        }
        self.lines.rotate_left(end);
    }

    pub fn for_http2(self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::with_capacity(12);
        for (name, value) in self.iter() {
            let name =
                HeaderName::from_bytes(name).or_err(ErrorType::InvalidHTTPHeader, "a name")?;
            headers.append(
                name,
                HeaderValue::from_bytes(value).or_err(ErrorType::InvalidHTTPHeader, "a value")?,
            );
        }
        if let Some(length) = self.framing.length {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        Ok(headers)
    }
}

/// The name in lower case, except for the few that simple HTTP/1 peers look for with capitals.
fn usual_spelling(name: &HeaderName) -> &str {
    match *name {
        header::ACCEPT_RANGES => "Accept-Ranges",
        header::AGE => "Age",
        header::CACHE_CONTROL => "Cache-Control",
        header::CONNECTION => "Connection",
        header::CONTENT_ENCODING => "Content-Encoding",
        header::CONTENT_LENGTH => "Content-Length",
        header::CONTENT_TYPE => "Content-Type",
        header::DATE => "Date",
        header::HOST => "Host",
        header::SERVER => "Server",
        header::SET_COOKIE => "Set-Cookie",
        header::TRANSFER_ENCODING => "Transfer-Encoding",
        _ => name.as_str(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_one_line_and_a_removal_takes_every_spelling() {
        let mut fields = HeaderBuf::default();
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
