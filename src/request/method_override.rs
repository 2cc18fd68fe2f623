//! The method that a request asks to be taken for, in place of its own.
//!
//! Rails, Laravel, Express, Spring and ASP.NET can each be told one in a header, or in a field named
//! `_method`. The field is sought by patterns rather than by parsers, since it must also be found in
//! a body that is too large to keep.

use std::borrow::Cow;
use std::sync::LazyLock;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName};
use regex::bytes::Regex;
use smallvec::SmallVec;

use super::urlencoded::decode;
use super::{Head, Invalid, Request, Values};

static HEADERS: [HeaderName; 3] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
];

/// No pattern matches more bytes than this.
pub(super) const LONGEST_NAME: usize = 160;

/// A way of writing fields.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Form,
    Multipart,
    Json,
}

/// For each syntax, the field's name. PHP reads `.` and `[` in a name as `_`.
static NAMES: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    let spelled = |escape: &str| -> String {
        let letter = |lower: u8| {
            format!(
                "(?:{}|{escape}(?:{lower:x}|{:x}))",
                char::from(lower),
                lower - 32
            )
        };
        "method".bytes().map(letter).collect()
    };
    let patterns = [
        format!(
            r"(?:[&;+ \[\]]|%20|%5b|%5d)(?:[_.\[]|%5f|%2e|%5b){}(?:=|\]|%5d|%00)",
            spelled("%")
        ),
        r#"(?:[;\n][ \t]{0,64}|[ \t]{64})name=+["']?[_.\[]method["'\s;]"#.to_owned(),
        format!(r#"[^\\]"(?:_|\\u005f){}"[\s:]"#, spelled(r"\\u00")),
    ];
    patterns.map(|pattern| Regex::new(&format!("(?i-u){pattern}")).expect("the pattern is valid"))
});

impl Syntax {
    /// The syntaxes in which a backend may read a body with this head.
    pub(super) fn of(headers: &HeaderMap) -> SmallVec<[Syntax; 3]> {
        let lines = headers.get_all(CONTENT_TYPE).iter();
        let claim: String = lines
            .map(|line| String::from_utf8_lossy(line.as_bytes()).to_ascii_lowercase())
            .collect();
        let is_multipart = claim.contains("multipart/");
        let is_form = claim.is_empty()
            || claim.contains("urlencoded")
            || (is_multipart && !claim.contains("boundary="));
        let is_json = claim.contains("/json") || claim.contains("+json");
        let all = [
            (Syntax::Form, is_form),
            (Syntax::Multipart, is_multipart),
            (Syntax::Json, is_json),
        ];
        all.into_iter()
            .filter(|(_, is_claimed)| *is_claimed)
            .map(|(syntax, _)| syntax)
            .collect()
    }

    pub(super) fn name(self) -> &'static Regex {
        &NAMES[self as usize]
    }

    /// Adds the values of the field in `text`.
    fn find(self, text: &[u8], found: &mut Values<'_>) -> Result<(), Invalid> {
        let text = [b"&", text].concat();
        for name in self.name().find_iter(&text).take(8) {
            let value = self
                .value(name.as_bytes(), &text[name.end()..])
                .filter(|_| found.len() < 7);
            let value =
                value.ok_or_else(|| Invalid::new(400, "the request's `_method` cannot be read"))?;
            found.push(Cow::Owned(value));
        }
        Ok(())
    }

    /// The value that `rest` has for the `name` before it. `None` if backends could disagree.
    fn value(self, name: &[u8], rest: &[u8]) -> Option<Vec<u8>> {
        let up_to = |text: &[u8], ends: &[u8]| {
            text.split(|byte| ends.contains(byte))
                .next()
                .map(<[u8]>::to_vec)
        };
        match self {
            Syntax::Form => {
                Some(decode(&up_to(rest, b"&;").filter(|_| name.ends_with(b"="))?).into_owned())
            }
            Syntax::Multipart => {
                up_to(&rest[memchr::memmem::find(rest, b"\n\r\n")? + 3..], b"\r\n")
            }
            Syntax::Json => {
                let start = rest
                    .iter()
                    .position(|byte| !byte.is_ascii_whitespace() && *byte != b':')?;
                match rest[start..].strip_prefix(b"\"") {
                    Some(text) => up_to(text, b"\"").filter(|value| !value.contains(&b'\\')),
                    None => Some(Vec::new()),
                }
            }
        }
    }
}

/// Whether the head says that the body is a form or JSON.
pub fn is_form_or_json(headers: &HeaderMap) -> bool {
    !Syntax::of(headers).is_empty()
}

/// Whether the request's body could name a method. Frameworks look there only in a POST.
pub fn may_be_in_body(request: &Request<'_>) -> bool {
    request.head.is_upload && request.head.method == "POST" && is_form_or_json(request.head.headers)
}

/// Whether the request has a header that may name another method.
pub fn has_override(head: &Head<'_>) -> bool {
    HEADERS
        .iter()
        .any(|name| head.header(name).next().is_some())
}

/// The one of `known` that the request asks for, unless that is its own.
pub fn asked_for<'k>(
    request: &Request<'_>,
    known: &'k [String],
) -> Result<Option<&'k str>, Invalid> {
    let head = &request.head;
    let mut values: Values<'_> = HEADERS
        .iter()
        .flat_map(|name| head.header(name))
        .map(Cow::Borrowed)
        .collect();
    if !head.query().is_empty() {
        Syntax::Form.find(head.query(), &mut values)?;
    }
    if let Some(body) = request.body.filter(|_| may_be_in_body(request)) {
        for syntax in Syntax::of(head.headers) {
            syntax.find(&body.start, &mut values)?;
        }
    }
    let mut asked = None;
    for word in values
        .iter()
        .flat_map(|value| value.split(|&byte| byte == b','))
    {
        let method = known
            .iter()
            .find(|method| word.trim_ascii().eq_ignore_ascii_case(method.as_bytes()));
        if let Some(method) = method.filter(|method| *method != head.method)
            && asked
                .replace(method.as_str())
                .is_some_and(|earlier| earlier != method)
        {
            return Err(Invalid::ambiguous("the method's override"));
        }
    }
    Ok(asked)
}
