//! Errors and warnings, shown with their line.

use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use serde::Serialize;

/// Of a longer line, such as a whole JSON file, only this many bytes either side of the fault are
/// kept.
const CONTEXT: usize = 120;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Diagnostic {
    #[serde(skip)]
    pub is_error: bool,
    pub message: String,
    pub help: Option<String>,
    #[serde(flatten)]
    pub place: Option<Location>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Location {
    pub file: String,
    /// The line's number, counted from 1.
    pub line: usize,
    /// The column in characters, counted from 1.
    pub column: usize,
    /// The line, with anything that may be a secret masked.
    #[serde(skip)]
    excerpt: String,
    #[serde(skip)]
    marked: Range<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Location {
    /// `start` and `len` are in bytes of `text`.
    pub fn new(file: &str, text: &str, start: usize, len: usize) -> Location {
        let boundary = |text: &str, at: usize| {
            (0..=at.min(text.len()))
                .rfind(|&at| text.is_char_boundary(at))
                .unwrap_or(0)
        };
        // A fault at the very end is shown on the last line that has anything on it.
        let start = boundary(text, start.min(text.trim_end().len()));
        let line_start = text[..start].rfind('\n').map_or(0, |at| at + 1);
        let line = text[line_start..].lines().next().unwrap_or_default();
        let under_secret = text[..line_start]
            .lines()
            .next_back()
            .is_some_and(opens_secret);
        let masked = if under_secret {
            mask(line, line.len() - line.trim_start().len()..line.len())
        } else {
            redact(line)
        };
        let offset = (start - line_start).min(line.len());
        let from = boundary(&masked, offset.saturating_sub(CONTEXT));
        let excerpt = masked[from..boundary(&masked, offset + CONTEXT)].to_owned();
        Location {
            file: file.to_owned(),
            line: memchr::memchr_iter(b'\n', &text.as_bytes()[..start]).count() + 1,
            column: text[line_start..start].chars().count() + 1,
            marked: boundary(&excerpt, offset - from)..boundary(&excerpt, offset - from + len),
            excerpt,
        }
    }
}

/// Whether the value under `key` may be a secret. Near misses count, since a misspelt key is a
/// common error.
fn is_sensitive(key: &str) -> bool {
    let key = key.trim_matches(['"', '\'', ' ']).to_ascii_lowercase();
    [
        "secret",
        "token",
        "password",
        "sha256",
        "authorization",
        "api-key",
    ]
    .iter()
    .any(|word| key.contains(word) || strsim::damerau_levenshtein(&key, word) <= 1)
        && key != "api_key"
}

fn opens_secret(line: &str) -> bool {
    line.trim_end_matches([' ', '|', '>', '-', '+'])
        .strip_suffix(':')
        .is_some_and(is_sensitive)
}

/// Masks the values of sensitive keys, and credentials in URLs, keeping every byte offset.
fn redact(line: &str) -> String {
    let mut masked = line.to_owned();
    let is_word = |letter: char| letter.is_alphanumeric() || "_-".contains(letter);
    let mut at = 0;
    while let Some(start) = line[at..].find(is_word).map(|skip| at + skip) {
        at = line[start..]
            .find(|letter| !is_word(letter))
            .map_or(line.len(), |len| start + len);
        let rest = line[at..].trim_start_matches(['"', '\'', ':', '=', ' ', '\t']);
        let value = line.len() - rest.len();
        let is_key = line[at..value].contains([':', '=']) || line[..start].trim().is_empty();
        let len = if line[at..].starts_with("://") {
            // Up to the last `@`, since a password that was not encoded may hold anything.
            rest.rfind('@').unwrap_or(0)
        } else if line[..start].ends_with(['?', '&']) && line[at..].starts_with('=') {
            rest.find(['&', '"', '\'', ' ']).unwrap_or(rest.len())
        } else if is_key && value > at && is_sensitive(&line[start..at]) && !rest.starts_with("${")
        {
            // Only in a bracketed map can the value end before the line does.
            let in_brackets = line[..start].contains('{') && !rest.starts_with('[');
            let next_key = rest.match_indices(", ").find(|(comma, _)| {
                rest[*comma..]
                    .split(' ')
                    .nth(1)
                    .is_some_and(|word| word.ends_with(':'))
            });
            if let Some(len) = quoted_len(&line[at..value], rest) {
                len
            } else if in_brackets {
                let end = next_key.map_or(rest.len(), |(comma, _)| comma);
                rest[..end].trim_end_matches([' ', '}']).len()
            } else {
                rest.len()
            }
        } else {
            0
        };
        if len > 0 {
            let skip = if line[at..].starts_with("://") {
                2.min(len)
            } else {
                0
            };
            masked.replace_range(value + skip..value + len, &"*".repeat(len - skip));
            at = value + len;
        }
    }
    masked
}

/// The length of a quoted value at the start of `rest`, up to its closing quote. `separator` is the text
/// between the key and `rest`. Returns `None` unless the value plainly ends there, since the quotes of a
/// line with an error may be wrong.
fn quoted_len(separator: &str, rest: &str) -> Option<usize> {
    let quote = match separator.split_once(':')?.1.trim_start() {
        quote @ ("\"" | "'") => quote,
        _ => return None,
    };
    let (value, after) = rest.split_once(quote)?;
    let after = after.trim_start_matches([' ', '}']);
    let next_word = after
        .strip_prefix(", ")
        .and_then(|next| next.split(' ').next());
    let has_ended = after.is_empty() || next_word.is_some_and(|word| word.ends_with(':'));
    (has_ended && !value.ends_with('\\')).then_some(value.len())
}

fn mask(line: &str, range: Range<usize>) -> String {
    format!(
        "{}{}{}",
        &line[..range.start],
        "*".repeat(range.len()),
        &line[range.end..]
    )
}

impl Diagnostic {
    pub fn error(message: impl Into<String>) -> Diagnostic {
        Diagnostic {
            is_error: true,
            message: message.into(),
            help: None,
            place: None,
        }
    }

    fn render(&self, renderer: &Renderer) -> String {
        let level = if self.is_error {
            Level::ERROR
        } else {
            Level::WARNING
        };
        let mut group = Group::with_title(level.primary_title(&self.message));
        if let Some(place) = &self.place {
            let Location {
                file,
                line,
                column,
                excerpt,
                marked,
            } = place;
            // The renderer works the column out from the excerpt, which is right only if its start
            // is all there.
            group = if excerpt[..marked.start].chars().count() + 1 == *column {
                let mark = AnnotationKind::Primary.span(marked.clone());
                group.element(
                    Snippet::source(excerpt)
                        .path(file)
                        .line_start(*line)
                        .annotation(mark),
                )
            } else {
                let near = Level::NOTE.message(format!("near `{}`", &excerpt[marked.start..]));
                group
                    .element(Origin::path(file).line(*line).char_column(*column))
                    .element(near)
            };
        }
        renderer.render(&[group.elements(self.help.as_ref().map(|help| Level::HELP.message(help)))])
    }

    /// Without the line itself, for a log.
    pub fn brief(&self) -> String {
        let place = self
            .place
            .as_ref()
            .map(|place| format!("{}:{}:{}: ", place.file, place.line, place.column));
        let help = self.help.as_ref().map(|help| format!(" ({help})"));
        format!(
            "{}{}{}",
            place.unwrap_or_default(),
            self.message,
            help.unwrap_or_default()
        )
    }
}

impl Diagnostics {
    pub fn has_errors(&self) -> bool {
        self.0.iter().any(|diagnostic| diagnostic.is_error)
    }

    pub fn render(&self, colour: bool) -> String {
        let renderer = if colour {
            Renderer::styled()
        } else {
            Renderer::plain()
        };
        self.0
            .iter()
            .map(|diagnostic| diagnostic.render(&renderer))
            .collect::<Vec<_>>()
            .join("\n\n")
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(false))
    }
}

#[cfg(test)]
mod tests {
    use super::redact;

    #[test]
    fn secrets_are_masked_in_place() {
        for (line, shown) in [
            ("secret: hunter2 é", "secret: **********"),
            ("secert: hunter2", "secert: *******"),
            ("secret hunter2", "secret *******"),
            (
                "admin: { token: a, b, listen: x }",
                "admin: { token: ****, listen: x }",
            ),
            (
                "redis: { url: redis://u:p@ss@host:1 }",
                "redis: { url: redis://******@host:1 }",
            ),
            (
                "url: 'unix:///a?db=1&pass=hunter2'",
                "url: 'unix:///a?db=*&pass=*******'",
            ),
            (
                r#"- { body: { password: "g{{n}}" }, expect: 200 }"#,
                r#"- { body: { password: "******" }, expect: 200 }"#,
            ),
            ("{ a: { token: abc }, b: 1 }", "{ a: { token: *** }, b: 1 }"),
            ("{ token: 'a, b: c' }", "{ token: '*******' }"),
            ("{ token: 'a''b' }", "{ token: '***** }"),
            (r#"token: "a\", b: c""#, r#"token: "**********"#),
            ("token: ${TOKEN}", "token: ${TOKEN}"),
            (
                "a: { key: api_key, algorithm: token_bucket, brust: 1 }",
                "a: { key: api_key, algorithm: token_bucket, brust: 1 }",
            ),
        ] {
            assert_eq!(redact(line), shown);
        }
    }
}
