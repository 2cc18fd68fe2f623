//! Reads JSON as it goes by, in pieces that may be split anywhere, and in memory that does not grow.
//!
//! A parser would have to keep each string whole. This one only names each value by its path, as
//! `usage.input_tokens`. Lists add nothing to a path. It does not check the grammar, and passes over
//! whatever stands outside a top-level object or list, so it also reads events and NDJSON.

use crate::text::BYTE_ORDER_MARK;

/// The most bytes that are kept of a member's name, or of a number. The rest is dropped.
const MAX_NAME: usize = 64;

/// Values that are nested deeper have no path, and are not reported.
const MAX_DEPTH: usize = 32;

/// A part of the value at some path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    /// An object begins.
    Object,
    ObjectEnd {
        is_empty: bool,
    },
    /// Some of a string, with its escapes undone.
    Text(&'a [u8]),
    TextEnd,
    /// A number, `true`, `false` or `null`.
    Word(&'a [u8]),
}

#[derive(Default)]
pub struct Scanner {
    state: ScanState,
    /// The objects and lists that are open, up to [`MAX_DEPTH`], and how many more there are.
    levels: Vec<Level>,
    deeper: usize,
    path: Vec<u8>,
    /// Whether the next string is a member's name, or the current one is.
    is_name: bool,
    word: Vec<u8>,
    /// The first half of a surrogate pair.
    high: Option<u16>,
    is_odd: bool,
    escape_overhead: u64,
    /// The position of the current byte in the whole input.
    offset: u64,
}

#[derive(Clone, Copy, Default)]
enum ScanState {
    #[default]
    Between,
    InString,
    /// After a backslash.
    Escape,
    /// In a `\u`, with the digits so far.
    Unicode {
        digits: u8,
        code: u16,
    },
}

struct Level {
    is_object: bool,
    /// The length of its own path.
    path: usize,
    has_members: bool,
}

impl Scanner {
    /// Whether it has met anything that JSON does not have, such as a comment. Another reader may
    /// then have found other values.
    pub fn is_odd(&self) -> bool {
        self.is_odd
    }

    /// How many bytes shorter the input would be if its escapes were undone.
    pub fn escape_overhead(&self) -> u64 {
        self.escape_overhead
    }

    /// Calls `report` with the path and each token of the values in `bytes`.
    pub fn feed(&mut self, bytes: &[u8], report: &mut impl FnMut(&[u8], Token<'_>)) {
        self.feed_with_offsets(bytes, &mut |path, token, _| report(path, token));
    }

    /// As [`Scanner::feed`], and also gives the offset of the byte at which each token is
    /// recognised: a bracket, a closing quote, or the byte after a word.
    pub fn feed_with_offsets(
        &mut self,
        mut bytes: &[u8],
        report: &mut impl FnMut(&[u8], Token<'_>, u64),
    ) {
        while let [byte, rest @ ..] = bytes {
            match self.state {
                ScanState::Between => self.between(*byte, report),
                ScanState::Escape => self.escape(*byte, report),
                ScanState::Unicode { digits, code } => self.unicode(*byte, digits, code, report),
                ScanState::InString => {
                    let plain = memchr::memchr3(b'"', b'\\', b'\n', bytes).unwrap_or(bytes.len());
                    if plain > 0 {
                        self.text(&bytes[..plain], report);
                        bytes = &bytes[plain..];
                        self.offset += plain as u64;
                        continue;
                    }
                    self.end_plain_text(*byte, report);
                }
            }
            bytes = rest;
            self.offset += 1;
        }
    }

    fn between(&mut self, byte: u8, report: &mut impl FnMut(&[u8], Token<'_>, u64)) {
        let is_outside = self.levels.is_empty();
        if !is_outside && (byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.')) {
            if self.word.len() < MAX_NAME {
                self.word.push(byte);
            }
            return;
        }
        if !self.word.is_empty() {
            self.end_word(report);
        }
        match byte {
            b' ' | b'\t' | b'\r' | b'\n' => {}
            b'{' | b'[' => self.open(byte == b'{', report),
            _ if BYTE_ORDER_MARK.get(self.offset as usize) == Some(&byte) => {}
            _ if is_outside => self.is_odd = true,
            b'}' | b']' => self.close(report),
            b',' => {
                self.is_name =
                    self.deeper == 0 && self.levels.last().is_some_and(|level| level.is_object)
            }
            b':' => {}
            b'"' => self.begin_string(),
            _ => self.is_odd = true,
        }
    }

    fn open(&mut self, is_object: bool, report: &mut impl FnMut(&[u8], Token<'_>, u64)) {
        if is_object {
            self.report(Token::Object, report);
        }
        if self.levels.len() == MAX_DEPTH {
            self.deeper += 1;
        } else {
            self.levels.push(Level {
                is_object,
                path: self.path.len(),
                has_members: false,
            });
        }
        self.is_name = is_object && self.deeper == 0;
    }

    fn close(&mut self, report: &mut impl FnMut(&[u8], Token<'_>, u64)) {
        if self.deeper > 0 {
            self.deeper -= 1;
        } else if let Some(level) = self.levels.pop() {
            self.path.truncate(level.path);
            if level.is_object {
                let is_empty = !level.has_members;
                self.report(Token::ObjectEnd { is_empty }, report);
            }
        }
        self.is_name = false;
    }

    fn end_word(&mut self, report: &mut impl FnMut(&[u8], Token<'_>, u64)) {
        let is_value = matches!(
            &self.word[..],
            [b'0'..=b'9' | b'-', ..] | b"true" | b"false" | b"null"
        );
        if is_value && !self.is_name {
            self.report(Token::Word(&self.word), report);
        } else {
            self.is_odd = true;
        }
        self.word.clear();
    }

    fn begin_string(&mut self) {
        self.state = ScanState::InString;
        if self.is_name {
            if let Some(level) = self.levels.last_mut() {
                level.has_members = true;
            }
            self.path.truncate(self.parent());
            if !self.path.is_empty() {
                self.path.push(b'.');
            }
        }
    }

    fn end_plain_text(&mut self, byte: u8, report: &mut impl FnMut(&[u8], Token<'_>, u64)) {
        if byte == b'\\' {
            self.state = ScanState::Escape;
            return;
        }
        self.state = ScanState::Between;
        self.high = None;
        if !self.is_name {
            self.report(Token::TextEnd, report);
        }
        self.is_name = false;
        // No string has a bare line break. So this value was cut short, and the next starts afresh.
        if byte == b'\n' {
            *self = Scanner {
                is_odd: true,
                offset: self.offset,
                ..Scanner::default()
            };
        }
    }

    fn escape(&mut self, byte: u8, report: &mut impl FnMut(&[u8], Token<'_>, u64)) {
        if byte == b'u' {
            self.state = ScanState::Unicode { digits: 0, code: 0 };
            return;
        }
        self.state = ScanState::InString;
        self.escape_overhead += 1;
        self.text(&[unescaped(byte)], report);
    }

    fn unicode(
        &mut self,
        byte: u8,
        digits: u8,
        code: u16,
        report: &mut impl FnMut(&[u8], Token<'_>, u64),
    ) {
        let digit = char::from(byte).to_digit(16);
        self.is_odd |= digit.is_none();
        let code = code << 4 | digit.unwrap_or(0) as u16;
        if digits < 3 {
            self.state = ScanState::Unicode {
                digits: digits + 1,
                code,
            };
            return;
        }
        self.state = ScanState::InString;
        // Each half of a surrogate pair stands for two of its letter's four bytes.
        let length = char::from_u32(code.into()).map_or(2, char::len_utf8);
        self.escape_overhead += (r"\u0000".len() - length) as u64;
        if (0xD800..0xDC00).contains(&code) {
            self.high = Some(code);
            return;
        }
        for letter in char::decode_utf16(self.high.take().into_iter().chain([code])) {
            let letter = letter.unwrap_or(char::REPLACEMENT_CHARACTER);
            self.text(letter.encode_utf8(&mut [0; 4]).as_bytes(), report);
        }
    }

    fn text(&mut self, bytes: &[u8], report: &mut impl FnMut(&[u8], Token<'_>, u64)) {
        if !self.is_name {
            return self.report(Token::Text(bytes), report);
        }
        // A name with a dot in it must not pose as two.
        let room = (self.parent() + MAX_NAME).saturating_sub(self.path.len());
        self.path.extend(
            bytes
                .iter()
                .take(room)
                .map(|&byte| if byte == b'.' { 0 } else { byte }),
        );
    }

    /// The length of the path of the innermost object or list.
    fn parent(&self) -> usize {
        self.levels.last().map_or(0, |level| level.path)
    }

    fn report(&self, token: Token<'_>, report: &mut impl FnMut(&[u8], Token<'_>, u64)) {
        if self.deeper == 0 {
            report(&self.path, token, self.offset);
        }
    }
}

/// What a backslash and `byte` stand for.
pub(super) fn unescaped(byte: u8) -> u8 {
    match byte {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 8,
        b'f' => 12,
        other => other,
    }
}

/// A number that is not negative, rounded up, and no more than any limit could have.
pub fn count(text: &[u8]) -> Option<u64> {
    let number: f64 = std::str::from_utf8(text).ok()?.trim().parse().ok()?;
    (number.is_finite() && number >= 0.0)
        .then(|| (number.ceil() as u64).min(crate::limit::MAX_COUNT))
}

/// The values at `path` as text, with `{}` for an object. One that `json` cuts short is left out.
pub fn values_at(json: &[u8], path: &str) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
    let mut text = Vec::new();
    Scanner::default().feed(json, &mut |found, token| match token {
        _ if found != path.as_bytes() => {}
        Token::Object => values.push(b"{}".to_vec()),
        Token::ObjectEnd { .. } => {}
        Token::Text(part) => text.extend_from_slice(part),
        Token::TextEnd => values.push(std::mem::take(&mut text)),
        Token::Word(word) => values.push(word.to_vec()),
    });
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_wherever_the_input_is_split() {
        let input = r#"event: a"b
data: {"a":{"b":[1,{"c":"x\n\u00e9\ud83d\ude00\"}"},-2.5e3],"a.b":7},"\u0064":null}

data: {"a":{"b":true}}"#;
        for split in 0..input.len() {
            let mut seen = Vec::new();
            let mut scanner = Scanner::default();
            for piece in [&input.as_bytes()[..split], &input.as_bytes()[split..]] {
                scanner.feed(piece, &mut |path, token| match token {
                    Token::Object | Token::ObjectEnd { .. } => {}
                    Token::Text(text) => seen.extend(text),
                    Token::TextEnd => seen.extend([b"@", path, b" "].concat()),
                    Token::Word(word) => seen.extend([word, b"@", path, b" "].concat()),
                });
            }
            assert_eq!(
                String::from_utf8(seen).unwrap(),
                "1@a.b x\né😀\"}@a.b.c -2.5e3@a.b 7@a.a\0b null@d true@a.b "
            );
        }
    }

    #[test]
    fn neither_depth_nor_a_long_name_takes_memory() {
        let input = format!(
            r#"{{"{}":{}1{},"n":2}}"#,
            "x".repeat(9_999),
            "[".repeat(9_999),
            "]".repeat(9_999)
        );
        let mut scanner = Scanner::default();
        scanner.feed(input.as_bytes(), &mut |path, _| {
            assert!(path.len() <= MAX_NAME)
        });
        assert!(scanner.levels.capacity() <= MAX_DEPTH && !scanner.is_odd());
        assert_eq!(values_at(input.as_bytes(), "n"), [b"2"]);
    }
}
