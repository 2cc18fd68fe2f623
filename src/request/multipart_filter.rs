//! Leaves the files out of a multipart body that arrives in pieces.
//!
//! Whatever a server could take for anything but a file stays in. So a file ends at any occurrence of
//! the boundary, and begins only after a boundary and a head that are written in the usual way.

use std::sync::LazyLock;

use http::HeaderMap;
use http::header::CONTENT_TYPE;
use memchr::memmem;
use regex::bytes::Regex;

/// The longest head of a part, in bytes. A part with a longer one does not count as a file.
const MAX_HEAD: usize = 2_048;

/// The name is a number, as in the multipart convention of GraphQL, or starts with `file`.
static FILE_HEAD: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?i-u)\A\r\ncontent-disposition: form-data; name="(?:file)?\d*"; filename="[^"\r\n;\\]+"\r\n(?:content-(?:type|length): [^\r\n]*\r\n)*\r\n\z"#;
    Regex::new(pattern).expect("the pattern is valid")
});

pub struct MultipartFilter {
    boundary: Vec<u8>,
    place: FilterState,
    /// The end of what has come, which may be a line break and the start of a boundary.
    tail: Vec<u8>,
}

enum FilterState {
    /// After a boundary, with what has come since.
    Head(Vec<u8>),
    Field,
    File,
}

impl MultipartFilter {
    /// `None` unless the body has one plain boundary.
    pub fn of(headers: &HeaderMap) -> Option<MultipartFilter> {
        let claim = headers.get(CONTENT_TYPE)?.to_str().ok()?;
        let boundary = claim.strip_prefix("multipart/form-data; boundary=")?;
        let is_plain = boundary
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        (is_plain && (1..=70).contains(&boundary.len())).then(|| MultipartFilter {
            boundary: [b"--", boundary.as_bytes()].concat(),
            place: FilterState::Field,
            // The body's start counts as that of a line.
            tail: b"\r\n".to_vec(),
        })
    }

    /// What is left of the next piece.
    pub fn filter(&mut self, piece: &[u8]) -> Vec<u8> {
        let text = [&self.tail, piece].concat();
        let mut done = self.tail.len();
        let mut kept = Vec::new();
        // Matches may overlap, as they can for a server that starts from another place.
        let mut from = done.saturating_sub(self.boundary.len() - 1);
        while let Some(at) = memmem::find(&text[from..], &self.boundary) {
            let end = from + at + self.boundary.len();
            self.pass(&text[done..end], &mut kept);
            // Inside a line it is text to most servers, and what follows it is still a field.
            let starts_line = text[..from + at].ends_with(b"\r\n");
            self.place = if starts_line {
                FilterState::Head(Vec::new())
            } else {
                FilterState::Field
            };
            (done, from) = (end, from + at + 1);
        }
        self.pass(&text[done..], &mut kept);
        self.tail = text[text.len().saturating_sub(self.boundary.len() + 1)..].to_vec();
        kept
    }

    /// `bytes` go no further than the next boundary's end.
    fn pass(&mut self, mut bytes: &[u8], kept: &mut Vec<u8>) {
        while let (FilterState::Head(head), [byte, rest @ ..]) = (&mut self.place, bytes) {
            head.push(*byte);
            kept.push(*byte);
            bytes = rest;
            if head.ends_with(b"\r\n\r\n") || head.len() > MAX_HEAD {
                self.place = if FILE_HEAD.is_match(head) {
                    FilterState::File
                } else {
                    FilterState::Field
                };
            }
        }
        if !matches!(self.place, FilterState::File) {
            kept.extend_from_slice(bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_files_content_is_left_out_however_the_body_is_cut() {
        let head = |name: &str| {
            format!(
                "--b\r\nContent-Disposition: form-data; name=\"{name}\"; filename=\"a\"\r\n\r\n"
            )
        };
        let body = format!(
            "{}ONE\r\n{}secret\r\n{}TWO {}THREE\r\n{}secret--b\nFOUR\r\n--b--",
            head("operations"),
            head("0"),
            head("query"),
            head("1"),
            head("2"),
        );
        let headers = HeaderMap::from_iter([(
            CONTENT_TYPE,
            "multipart/form-data; boundary=b".parse().unwrap(),
        )]);
        for size in 1..=body.len() {
            let mut filter = MultipartFilter::of(&headers).unwrap();
            let kept: Vec<u8> = body
                .as_bytes()
                .chunks(size)
                .flat_map(|piece| filter.filter(piece))
                .collect();
            let kept = String::from_utf8(kept).unwrap();
            assert!(
                ["ONE", "TWO", "THREE", "FOUR"]
                    .iter()
                    .all(|field| kept.contains(field)),
                "{kept}"
            );
            assert!(!kept.contains("secret"), "{kept}");
        }
    }
}
