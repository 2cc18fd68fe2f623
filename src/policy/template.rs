//! Text in which `{{name}}` stands for something about a request.
//!
//! The invariant: what a client wrote stays data. Each variable's way of escaping is chosen when
//! the template is read, from where it stands.

use std::borrow::Cow;

use http::HeaderName;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};

use crate::text::escape_html;

/// What a URL may not hold at all. Browsers read `\` as `/`.
const NOT_IN_URL: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'`');
const NOT_IN_PATH: &AsciiSet = &NOT_IN_URL.add(b'?');
const NOT_IN_ORIGIN: &AsciiSet = &NOT_IN_PATH.add(b'/').add(b'@');
const NOT_IN_PARAMETER: &AsciiSet = &NOT_IN_URL.add(b'&').add(b'=').add(b'+').add(b';');
const NOT_IN_LABEL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
const NOT_IN_COMPONENT: &AsciiSet = &NOT_IN_LABEL.remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Debug)]
pub struct Template {
    pieces: Vec<TemplatePart>,
    /// The template as the config has it.
    pub text: String,
}

/// Where a template's text goes.
#[derive(Clone, Copy, PartialEq)]
pub enum OutputContext {
    Url,
    Header,
    Html,
    Json,
    Text,
}

#[derive(Clone, Debug, PartialEq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Variable {
    Ip,
    Scheme,
    Host,
    Method,
    Path,
    Query,
    Uri,
    Rest,
    RequestId,
    Route,
    ApiKey,
    Tenant,
    User,
    Plan,
    Status,
    RetryAfter,
    #[strum(serialize = "param.NAME")]
    Param(String),
    #[strum(serialize = "header.NAME")]
    Header(String),
}

/// Why a text is no template.
#[derive(Debug, PartialEq)]
pub enum TemplateError {
    UnknownName(String),
    /// The rule that it breaks.
    Malformed(&'static str),
}

#[derive(Clone, Debug)]
enum TemplatePart {
    Text(String),
    Variable(Variable, Escape),
}

#[derive(Clone, Copy, Debug)]
enum Escape {
    None,
    Percent(&'static AsciiSet),
    Header,
    Html,
    Json,
}

/// The parts of a URL, in order.
#[derive(Clone, Copy, PartialEq)]
enum Section {
    Origin,
    Path,
    Query,
}

impl Variable {
    fn parse(name: &str) -> Option<Variable> {
        match name.split_once('.') {
            None => name.parse().ok(),
            Some(("param", name)) if !name.is_empty() => Some(Variable::Param(name.to_owned())),
            Some(("header", name)) => Some(Variable::Header(
                name.parse::<HeaderName>().ok()?.to_string(),
            )),
            Some(_) => None,
        }
    }
}

impl Template {
    pub fn parse(text: &str, context: OutputContext) -> Result<Template, TemplateError> {
        let escape = match context {
            OutputContext::Url | OutputContext::Text => Escape::None,
            OutputContext::Header => Escape::Header,
            OutputContext::Html => Escape::Html,
            OutputContext::Json => Escape::Json,
        };
        let mut pieces = Vec::new();
        let mut rest = text;
        while let Some((before, name, after)) = next_variable(rest) {
            let variable =
                Variable::parse(name).ok_or_else(|| TemplateError::UnknownName(name.to_owned()))?;
            pieces.push(TemplatePart::Text(before.to_owned()));
            pieces.push(TemplatePart::Variable(variable, escape));
            rest = after;
        }
        pieces.push(TemplatePart::Text(rest.to_owned()));

        // A page may have braces of its own, in a script or a style.
        if matches!(context, OutputContext::Url | OutputContext::Header) {
            if text.contains(|letter: char| letter.is_control() && letter != '\t') {
                return Err(TemplateError::Malformed("it may hold no line break"));
            }
            if pieces
                .iter()
                .any(|piece| matches!(piece, TemplatePart::Text(text) if text.contains("{{")))
            {
                return Err(TemplateError::Malformed(
                    "close each `{{`, as in `{{path}}`",
                ));
            }
        }
        if context == OutputContext::Url {
            escape_as_url(&mut pieces)?;
        }
        Ok(Template {
            pieces,
            text: text.to_owned(),
        })
    }

    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.pieces.iter().filter_map(|piece| match piece {
            TemplatePart::Variable(variable, _) => Some(variable),
            TemplatePart::Text(_) => None,
        })
    }

    /// Whether it is a URL that is only a path and a query.
    pub fn is_path(&self) -> bool {
        match &self.pieces[..] {
            [
                TemplatePart::Text(first),
                TemplatePart::Variable(Variable::Path | Variable::Uri, _),
                ..,
            ] if first.is_empty() => true,
            _ => self.text.starts_with('/'),
        }
    }

    pub fn fill<'a>(&self, value_of: impl Fn(&Variable) -> Cow<'a, [u8]>) -> Vec<u8> {
        let mut filled = Vec::with_capacity(self.text.len());
        for piece in &self.pieces {
            match piece {
                TemplatePart::Text(text) => filled.extend_from_slice(text.as_bytes()),
                TemplatePart::Variable(variable, escape) => {
                    escape.write(&value_of(variable), &mut filled)
                }
            }
        }
        filled
    }
}

/// The text before the first `{{name}}`, the name, and the text after it.
fn next_variable(text: &str) -> Option<(&str, &str, &str)> {
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    text.match_indices('{').find_map(|(at, _)| {
        let inside = text[at..].strip_prefix("{{")?.trim_start_matches(' ');
        let (name, tail) = inside.split_at(inside.find(|letter| !is_in_name(letter))?);
        let after = tail.trim_start_matches(' ').strip_prefix("}}")?;
        (!name.is_empty()).then_some((&text[..at], name, after))
    })
}

/// Gives each variable the escaping of its place in a URL.
fn escape_as_url(pieces: &mut [TemplatePart]) -> Result<(), TemplateError> {
    let mut section = Section::Origin;
    for index in 0..pieces.len() {
        let is_before_dot = matches!(pieces.get(index + 1), Some(TemplatePart::Text(next)) if next.starts_with('.'));
        let (variable, escape) = match &mut pieces[index] {
            TemplatePart::Variable(variable, escape) => (&*variable, escape),
            TemplatePart::Text(text) => {
                let beyond_scheme = text.split_once("://").map_or(&text[..], |(_, rest)| rest);
                if text.contains(['?', '#']) {
                    section = Section::Query;
                } else if section == Section::Origin && beyond_scheme.contains('/') {
                    section = Section::Path;
                }
                *text = percent_encode(text.as_bytes(), const { &CONTROLS.add(b' ') }).to_string();
                continue;
            }
        };
        *escape = match (section, variable) {
            (Section::Origin, Variable::Scheme | Variable::Host) => Escape::Percent(NOT_IN_ORIGIN),
            (Section::Origin | Section::Path, Variable::Path) => {
                section = Section::Path;
                Escape::Percent(NOT_IN_PATH)
            }
            (Section::Origin | Section::Path, Variable::Uri) => {
                section = Section::Query;
                Escape::Percent(NOT_IN_URL)
            }
            (Section::Origin, _) if is_before_dot => Escape::Percent(NOT_IN_LABEL),
            (Section::Origin, _) => {
                return Err(TemplateError::Malformed(
                    "a client could choose the host; put a `/` before the variable",
                ));
            }
            (Section::Path, Variable::Rest | Variable::Param(_)) => Escape::Percent(NOT_IN_PATH),
            (Section::Query, Variable::Query) => Escape::Percent(NOT_IN_URL),
            (Section::Query, Variable::Path | Variable::Rest | Variable::Param(_)) => {
                Escape::Percent(NOT_IN_PARAMETER)
            }
            (Section::Path | Section::Query, _) => Escape::Percent(NOT_IN_COMPONENT),
        };
    }
    Ok(())
}

impl Escape {
    fn write(self, value: &[u8], out: &mut Vec<u8>) {
        let text = || String::from_utf8_lossy(value);
        match self {
            Escape::None => out.extend_from_slice(value),
            Escape::Percent(set) => out.extend(percent_encode(value, set).flat_map(str::bytes)),
            Escape::Header => {
                let printable = |&byte: &u8| if byte.is_ascii_control() { b' ' } else { byte };
                out.extend(value.iter().map(printable));
            }
            Escape::Html => out.extend(escape_html(&text()).bytes()),
            Escape::Json => {
                let quoted = serde_json::Value::from(text()).to_string();
                out.extend(quoted[1..quoted.len() - 1].bytes());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(template: &str, context: OutputContext, value: &str) -> String {
        let template = Template::parse(template, context).unwrap();
        String::from_utf8(template.fill(|_| value.as_bytes().into())).unwrap()
    }

    #[test]
    fn a_value_is_escaped_for_where_it_stands() {
        for (template, context, value, wanted) in [
            (
                "https://a.test{{uri}}",
                OutputContext::Url,
                "/A%20b?x=1&y",
                "https://a.test/A%20b?x=1&y",
            ),
            (
                "/in?next={{ uri }}",
                OutputContext::Url,
                "/a%20?x=1&y",
                "/in?next=%2Fa%2520%3Fx%3D1%26y",
            ),
            ("/a/{{rest}}", OutputContext::Url, "b\\c/d", "/a/b%5Cc/d"),
            (
                "/a?id={{param.id}}",
                OutputContext::Url,
                "1&admin=%31",
                "/a?id=1%26admin%3D%31",
            ),
            (
                "/a/{{header.X}}",
                OutputContext::Url,
                "../b?c",
                "/a/..%2Fb%3Fc",
            ),
            (
                "https://{{param.x}}.a.test/",
                OutputContext::Url,
                "b.test/",
                "https://b%2Etest%2F.a.test/",
            ),
            ("{{user}}", OutputContext::Header, "a\r\nB: c", "a  B: c"),
            (
                "<a title='{{path}}'>{{ }}",
                OutputContext::Html,
                "'><b>",
                "<a title='&#39;&gt;&lt;b&gt;'>{{ }}",
            ),
            (
                r#"{"a":{"b":"{{user}}"}}"#,
                OutputContext::Json,
                "\",\n",
                r#"{"a":{"b":"\",\n"}}"#,
            ),
        ] {
            assert_eq!(filled(template, context, value), wanted);
        }
    }

    #[test]
    fn a_client_cannot_be_given_the_host_of_a_url() {
        for template in [
            "https://a.test{{rest}}",
            "https://{{header.Host}}/",
            "{{query}}",
            "/{{path",
        ] {
            assert!(
                matches!(
                    Template::parse(template, OutputContext::Url),
                    Err(TemplateError::Malformed(_))
                ),
                "{template}"
            );
        }
        let unknown = Template::parse("{{remote}}", OutputContext::Text).unwrap_err();
        assert_eq!(unknown, TemplateError::UnknownName("remote".into()));
    }
}
