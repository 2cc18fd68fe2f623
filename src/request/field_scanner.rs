//! Tells whether a body that is too large to keep has a field with one of some values.
//!
//! It reads the body a piece at a time as a form, as multipart and as JSON. It errs one way only: a
//! field that a backend could find is reported, and so is syntax that could hide one.

use http::HeaderMap;
use http::header::CONTENT_TYPE;
use memchr::{memchr, memchr2, memmem};

use super::field_search::{FieldQuery, Purpose, form_path, number_text};
use super::json::{Scanner, Token};
use super::method_override::Syntax;
use super::urlencoded::decode;
use super::{Source, multipart};
use crate::text::BYTE_ORDER_MARK;

/// The bytes that are kept of a field's name, and of its value. A longer value is taken to match.
const MAX_TEXT: usize = 1_024;
/// The bytes that are kept of a part's headers. A part with more is taken to be the field.
const MAX_PART_HEAD: usize = 8_192;

/// Says whether a value is one of those that are looked for.
pub type ValueTest = Box<dyn Fn(&[u8]) -> bool + Send + Sync>;

pub(super) struct FieldScanner {
    field: Field,
    form: Option<FormReader>,
    multipart: Option<MultipartReader>,
    is_found: bool,
    /// Many backends read JSON whatever the `Content-Type` says.
    json: JsonReader,
}

struct Field {
    /// Folded member names, outermost first.
    path: Vec<String>,
    test: ValueTest,
}

/// Reads `name=value&…`.
#[derive(Default)]
struct FormReader {
    name: Vec<u8>,
    /// Set after the `=`, with whether the name is the field's.
    value: Option<(bool, Vec<u8>)>,
}

/// Reads the parts of a multipart body. Parsers differ in what may stand before a boundary, so it takes
/// every boundary for the start of a part.
struct MultipartReader {
    /// Two dashes and the boundary. `None` if that is not in the strict form.
    delimiter: Option<Vec<u8>>,
    /// What has come and is not yet understood.
    pending: Vec<u8>,
}

struct JsonReader {
    scanner: Scanner,
    /// `None` until the first byte that is not white space has shown whether the body is JSON.
    is_json: Option<bool>,
    claims_json: bool,
    value: Vec<u8>,
}

impl FieldScanner {
    pub fn new(field: &Source, test: ValueTest, headers: &HeaderMap) -> FieldScanner {
        let syntaxes = Syntax::of(headers);
        let is_multipart = syntaxes.contains(&Syntax::Multipart);
        FieldScanner {
            field: Field {
                path: field.path(),
                test,
            },
            form: (!is_multipart).then(FormReader::default),
            multipart: is_multipart.then(|| MultipartReader {
                delimiter: (headers.get(CONTENT_TYPE))
                    .and_then(|claim| multipart::boundary(claim.as_bytes()))
                    .map(|boundary| [b"--", boundary].concat()),
                pending: Vec::new(),
            }),
            is_found: false,
            json: JsonReader {
                scanner: Scanner::default(),
                is_json: None,
                claims_json: syntaxes.contains(&Syntax::Json),
                value: Vec::new(),
            },
        }
    }

    /// Takes the next piece, and says whether the field has been found by now.
    pub fn finds_in(&mut self, bytes: &[u8]) -> bool {
        let field = &self.field;
        self.is_found = self.is_found
            || self.json.finds(field, bytes)
            || (self.form.as_mut()).is_some_and(|form| form.finds(field, bytes))
            || (self.multipart.as_mut()).is_some_and(|parts| parts.finds(field, bytes));
        self.is_found
    }
}

impl Field {
    /// A name that makes the field a list or a map counts too.
    fn is_named(&self, name: &[u8]) -> bool {
        let sought = FieldQuery::new(&"", &self.path, Purpose::Condition);
        sought.is_named(name).unwrap_or(true)
    }

    fn has_value(&self, value: &[u8]) -> bool {
        value.len() >= MAX_TEXT || (!value.is_empty() && (self.test)(value))
    }
}

/// Appends as much of `bytes` as is kept.
fn keep(text: &mut Vec<u8>, bytes: &[u8]) {
    let room = MAX_TEXT.saturating_sub(text.len());
    text.extend_from_slice(&bytes[..bytes.len().min(room)]);
}

impl FormReader {
    fn finds(&mut self, field: &Field, mut bytes: &[u8]) -> bool {
        loop {
            let end = memchr2(b'&', b';', bytes);
            // The body may end with this piece, so a value is tested before its end has come.
            if self.finds_in_pair(field, &bytes[..end.unwrap_or(bytes.len())]) {
                return true;
            }
            let Some(end) = end else { return false };
            self.name.clear();
            self.value = None;
            bytes = &bytes[end + 1..];
        }
    }

    /// Takes more of one pair.
    fn finds_in_pair(&mut self, field: &Field, mut bytes: &[u8]) -> bool {
        if self.value.is_none() {
            let equals = memchr(b'=', bytes);
            self.read_name(&bytes[..equals.unwrap_or(bytes.len())]);
            let Some(equals) = equals else { return false };
            self.value = Some((field.is_named(&decode(&self.name)), Vec::new()));
            bytes = &bytes[equals + 1..];
        }
        let Some((true, value)) = &mut self.value else {
            return false;
        };
        keep(value, bytes);
        value.len() >= MAX_TEXT || field.has_value(&decode(value))
    }

    /// Backends ignore spaces and brackets before a name, however many there are.
    fn read_name(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.name.len() == MAX_TEXT {
                return;
            }
            self.name.push(byte);
            if self.name.len() <= 3 && matches!(decode(&self.name)[..], [b' ' | b'[' | b']']) {
                self.name.clear();
            }
        }
    }
}

impl MultipartReader {
    fn finds(&mut self, field: &Field, bytes: &[u8]) -> bool {
        let Some(delimiter) = &self.delimiter else {
            return true;
        };
        self.pending.extend_from_slice(bytes);
        let mut done = self.pending.len().saturating_sub(delimiter.len() - 1);
        for start in memmem::find_iter(&self.pending, delimiter) {
            match part_has(field, &self.pending[start + delimiter.len()..], delimiter) {
                Some(true) => return true,
                Some(false) => {}
                None => {
                    done = start;
                    break;
                }
            }
        }
        self.pending.drain(..done);
        false
    }
}

/// Whether the part that follows a delimiter may be the field, with a value that is looked for. `None` if
/// more of it is needed.
fn part_has(field: &Field, part: &[u8], delimiter: &[u8]) -> Option<bool> {
    if let Some(epilogue) = part.strip_prefix(b"--") {
        return (epilogue.len() > 2 || !epilogue.trim_ascii().is_empty()).then_some(true);
    }
    let start = &part[..part.len().min(MAX_PART_HEAD)];
    let mut headers = [httparse::EMPTY_HEADER; 8];
    let head = match start.strip_prefix(b"\r\n") {
        Some(head) => httparse::parse_headers(head, &mut headers),
        None => return (start.len() >= 2).then_some(true),
    };
    let (length, headers) = match head {
        Ok(httparse::Status::Complete(parsed)) => parsed,
        Ok(httparse::Status::Partial) => return (start.len() == MAX_PART_HEAD).then_some(true),
        Err(_) => return Some(true),
    };
    let named = |name: &'static str| {
        let lines = headers.iter();
        lines.filter(move |header| header.name.eq_ignore_ascii_case(name))
    };
    let mut names = named("content-disposition").map(|header| multipart::part_name(header.value));
    let (Some(Some(name)), None) = (names.next(), names.next()) else {
        return Some(true);
    };
    if !field.is_named(name) {
        return Some(false);
    }
    if named("content-transfer-encoding").next().is_some() {
        return Some(true);
    }
    let value = &part[2 + length..];
    let value = &value[..value.len().min(MAX_TEXT)];
    match memmem::find(value, delimiter) {
        Some(end) => Some(field.has_value(value[..end].trim_ascii_end())),
        // The body may end here.
        None => {
            (value.len() == MAX_TEXT || field.has_value(value.trim_ascii_end())).then_some(true)
        }
    }
}

impl JsonReader {
    fn finds(&mut self, field: &Field, bytes: &[u8]) -> bool {
        let is_blank = |byte: &&u8| byte.is_ascii_whitespace() || BYTE_ORDER_MARK.contains(byte);
        if self.is_json.is_none() {
            let first = bytes.iter().find(|byte| !is_blank(byte));
            self.is_json = first.map(|first| self.claims_json || matches!(first, b'{' | b'['));
        }
        if self.is_json == Some(false) {
            return false;
        }
        let (mut is_found, value) = (false, &mut self.value);
        self.scanner.feed(bytes, &mut |path, token| {
            if !may_be_at(path, &field.path) {
                return;
            }
            match token {
                Token::Text(text) => keep(value, text),
                Token::TextEnd => is_found |= field.has_value(&std::mem::take(value)),
                Token::Word(word) => {
                    let number = serde_json::from_slice(word).ok();
                    let number = number.as_ref().map(number_text);
                    is_found |= (field.test)(number.as_ref().map_or(word, String::as_bytes));
                }
                Token::Object => is_found = true,
                Token::ObjectEnd { .. } => {}
            }
        });
        is_found || (self.claims_json && self.scanner.is_odd())
    }
}

/// Whether the scanner's `path` is the folded path `wanted`.
fn may_be_at(path: &[u8], wanted: &[String]) -> bool {
    let depth = memchr::memchr_iter(b'.', path).count() + 1;
    depth == wanted.len() && form_path(path) == wanted
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether `action=login` is found, with the body split at every size from 1 to 9 bytes.
    fn finds(content_type: &str, body: &str) -> bool {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type.parse().unwrap())]);
        let verdicts: Vec<bool> = [1, 2, 3, 5, 9, body.len()]
            .into_iter()
            .map(|size| {
                let test = Box::new(|value: &[u8]| value == b"login");
                let mut watch = FieldScanner::new(&Source::Form("action".into()), test, &headers);
                body.as_bytes()
                    .chunks(size)
                    .any(|piece| watch.finds_in(piece))
            })
            .collect();
        assert!(verdicts.iter().all(|one| *one == verdicts[0]), "{body}");
        verdicts[0]
    }

    #[test]
    fn a_form_is_watched_for_the_name_with_the_value() {
        let padded = format!("{}action=login", "+%20".repeat(600));
        for (body, is_found) in [
            ("text=a&action=login", true),
            ("text=a;%41ction=l%6Fgin&b", true),
            ("model.action=login", true),
            ("action[]=login", true),
            (&padded, true),
            ("action=edit&text=action%3Dlogin", false),
            ("reaction=login&action=", false),
        ] {
            assert_eq!(
                finds("application/x-www-form-urlencoded", body),
                is_found,
                "{body}"
            );
        }
    }

    #[test]
    fn multipart_is_watched_however_a_part_is_named() {
        let part = |disposition: &str, value: &str| {
            format!("--b\r\nContent-Disposition: form-data; {disposition}\r\n\r\n{value}\r\n--b--")
        };
        let long_head = format!("x={}; name=action", "x".repeat(MAX_PART_HEAD));
        for (body, is_found) in [
            (part("name=\"action\"", "login"), true),
            (part("name=action", "login").replace('\r', ""), true),
            (part("name=a;\r\n NAME=\"ac\\tion\"", "login"), true),
            (part("name*=utf-8''%61ction", "login"), true),
            (
                part(
                    "name=action\r\nContent-Transfer-Encoding: base64",
                    "bG9naW4=",
                ),
                true,
            ),
            (part(&long_head, "login"), true),
            (part("name=\"action\"x", "login"), true),
            (part("na\r\nme=action", "login"), true),
            (part("name=action", "upload"), false),
            (part("name=file; filename=action", "login"), false),
            (
                part(
                    "name=text",
                    "Content-Disposition is a header\n&action=login",
                ),
                false,
            ),
        ] {
            assert_eq!(
                finds("multipart/form-data; boundary=b", &body),
                is_found,
                "{body}"
            );
        }
    }

    #[test]
    fn json_is_watched_under_any_content_type() {
        for (content_type, body, is_found) in [
            ("application/json", r#"{"a":"b","action":"login"}"#, true),
            ("text/plain", r#" [[{"\u0041ction":"l\u006fgin"}]]"#, true),
            ("application/json", r#"/**/{"action":"edit"}"#, true),
            (
                "application/json",
                r#"{"action":"edit","a":{"action":"login"}}"#,
                false,
            ),
            ("text/plain", "t=a&action=login", true),
            ("application/json", r#"{"action":7}"#, false),
            ("image/png", r#"PNG{"action":"login"}"#, false),
        ] {
            assert_eq!(finds(content_type, body), is_found, "{body}");
        }
    }
}
