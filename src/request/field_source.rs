//! The places in a request where a client can put a value.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use http::header::{AUTHORIZATION, COOKIE};
use http::{HeaderMap, HeaderName};

use super::field_search;
use super::field_search::{FieldQuery, Purpose};
use super::graphql::Argument;
use super::urlencoded::{decode, pairs, split_pair};
use super::{Invalid, Request, Values, connection_options, fold, model_spellings};

/// As forgiving as the decoders that backends use.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Header(HeaderName),
    Query(String),
    Cookie(String),
    /// The token in `Authorization: Bearer`.
    Bearer,
    /// The user name in `Authorization: Basic`.
    BasicAuth,
    Form(String),
    /// A path of member names into a JSON body.
    Json(Vec<String>),
    /// Only for a login.
    Graphql(Argument),
}

impl Source {
    pub fn is_in_body(&self) -> bool {
        matches!(self, Source::Form(_) | Source::Json(_) | Source::Graphql(_))
    }

    /// Whether it is `json.model`, which is read from a prompt of any size.
    pub fn is_model(&self) -> bool {
        matches!(self, Source::Json(path) if path[..] == ["model"])
    }

    /// All the values here. A body field is also sought in the query, where many backends accept it
    /// too.
    pub fn values<'a>(&self, request: &Request<'a>) -> Result<Values<'a>, Invalid> {
        let headers = request.head.headers;
        Ok(match self {
            Source::Header(name) => request.head.header(name).map(Cow::Borrowed).collect(),
            Source::Query(name) => pairs(request.head.query(), b"&")
                .filter(|(found, _)| found.eq_ignore_ascii_case(name.as_bytes()))
                .map(|(_, value)| decode(value))
                .collect(),
            Source::Cookie(name) => cookies(headers)
                .filter(|(found, _)| found.eq_ignore_ascii_case(name.as_bytes()))
                .map(|(_, value)| percent_encoding::percent_decode(value).into())
                .collect(),
            Source::Bearer => credentials(headers, b"bearer").map(Cow::Borrowed).collect(),
            Source::BasicAuth => credentials(headers, b"basic")
                .map(basic_user)
                .collect::<Result<_, _>>()?,
            Source::Form(_) | Source::Json(_) => self.search(request, Purpose::Key)?,
            Source::Graphql(argument) => argument
                .find(request)?
                .into_iter()
                .flat_map(|call| call.values)
                .map(Cow::Owned)
                .collect(),
        })
    }

    /// As [`Source::values`], for `when`. JSON's `true` and `false` read as text, since they can be
    /// tested, yet are no one's name.
    pub fn values_for_condition<'a>(&self, request: &Request<'a>) -> Result<Values<'a>, Invalid> {
        self.values_for(request, Purpose::Condition)
    }

    /// The same for `except`, which a doubtful reading must not earn.
    pub fn values_for_exception<'a>(&self, request: &Request<'a>) -> Result<Values<'a>, Invalid> {
        self.values_for(request, Purpose::Exception)
    }

    fn values_for<'a>(
        &self,
        request: &Request<'a>,
        purpose: Purpose,
    ) -> Result<Values<'a>, Invalid> {
        match self {
            Source::Form(_) | Source::Json(_) => self.search(request, purpose),
            _ => self.values(request),
        }
    }

    /// Every value that a backend could take for a password here. For `basic_auth`, the whole of the
    /// credentials.
    pub fn secrets<'a>(&self, request: &Request<'a>) -> Result<Values<'a>, Invalid> {
        match self {
            Source::BasicAuth => Ok(credentials(request.head.headers, b"basic")
                .map(Cow::Borrowed)
                .collect()),
            _ => self.values_for(request, Purpose::Credential),
        }
    }

    /// As [`Source::value`], for the name of an account.
    pub fn name<'a>(&self, request: &Request<'a>) -> Result<Option<Cow<'a, [u8]>>, Invalid> {
        self.only(self.values_for(request, Purpose::Credential)?, request)
    }

    /// For a nested field, its last name alone. Rails and ASP.NET take that if the nesting is absent.
    pub fn unnested(&self) -> Option<Source> {
        match &self.path()[..] {
            [_, .., last] => Some(Source::Json(vec![last.clone()])),
            _ => None,
        }
    }

    /// Whether the field may be in each of several requests that the body holds.
    pub fn is_batched(&self, request: &Request<'_>) -> bool {
        self.is_in_body() && field_search::is_batch(request)
    }

    /// Folded member names, for a field of the body.
    pub(super) fn path(&self) -> Vec<String> {
        match self {
            Source::Json(path) => path.iter().map(|name| fold(name.as_bytes())).collect(),
            Source::Form(name) => field_search::form_path(name.as_bytes()),
            _ => Vec::new(),
        }
    }

    fn search<'a>(&self, request: &Request<'a>, purpose: Purpose) -> Result<Values<'a>, Invalid> {
        let prompt = request.body.and_then(|body| body.prompt.as_deref());
        let Some(prompt) = prompt.filter(|_| self.is_model()) else {
            return field_search::values(&FieldQuery::new(self, &self.path(), purpose), request);
        };
        let mut models: Values<'a> = prompt.models.iter().map(|model| model.into()).collect();
        // Another spelling of the same model must not escape a limit.
        if purpose == Purpose::Condition {
            let spellings = prompt
                .models
                .iter()
                .flat_map(|model| model_spellings(model));
            models.extend(spellings.map(|name| name.into_bytes().into()));
        }
        Ok(models)
    }

    /// The one value here. An empty value is the same as none; two that differ are refused, since
    /// Weir cannot know which of them the backend will believe.
    pub fn value<'a>(&self, request: &Request<'a>) -> Result<Option<Cow<'a, [u8]>>, Invalid> {
        match self.values(request)? {
            values if values.is_empty() => Ok(None),
            values => self.only(values, request),
        }
    }

    fn only<'a>(
        &self,
        mut values: Values<'a>,
        request: &Request<'a>,
    ) -> Result<Option<Cow<'a, [u8]>>, Invalid> {
        if values.len() > 1 && self.is_batched(request) {
            return Err(Invalid::batched(self));
        }
        if values.iter().skip(1).any(|value| *value != values[0]) {
            return Err(Invalid::ambiguous(self));
        }
        if let (Source::Header(name), [_, ..]) = (self, &values[..])
            && connection_options(request.head.headers)
                .any(|option| option.eq_ignore_ascii_case(name.as_ref()))
        {
            return Err(Invalid::new(
                400,
                format!("{self} is named in Connection, so the backend would not get it"),
            ));
        }
        Ok(values.pop().filter(|value| !value.is_empty()))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::Header(name) => write!(f, "header.{name}"),
            Source::Query(name) => write!(f, "query.{name}"),
            Source::Cookie(name) => write!(f, "cookie.{name}"),
            Source::Bearer => f.write_str("bearer"),
            Source::BasicAuth => f.write_str("basic_auth"),
            Source::Form(name) => write!(f, "form.{name}"),
            Source::Json(path) => write!(f, "json.{}", path.join(".")),
            Source::Graphql(argument) => argument.fmt(f),
        }
    }
}

/// The name and undecoded value of each cookie, over all `Cookie` lines.
pub fn cookies(headers: &HeaderMap) -> impl Iterator<Item = (&[u8], &[u8])> {
    let all = headers
        .get_all(COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    all.map(|cookie| {
        let (name, value) = split_pair(cookie);
        let value = value.trim_ascii();
        (
            name.trim_ascii(),
            value
                .strip_prefix(b"\"")
                .and_then(|inner| inner.strip_suffix(b"\""))
                .unwrap_or(value),
        )
    })
}

fn credentials<'a>(
    headers: &'a HeaderMap,
    scheme: &'static [u8],
) -> impl Iterator<Item = &'a [u8]> {
    headers
        .get_all(AUTHORIZATION)
        .iter()
        .filter_map(move |line| {
            let (found, rest) = line.as_bytes().split_at_checked(scheme.len())?;
            (found.eq_ignore_ascii_case(scheme) && rest.first()?.is_ascii_whitespace())
                .then(|| rest.trim_ascii())
        })
}

/// The user name and the password of a request with exactly one `Authorization: Basic` that is well formed.
pub fn basic_credentials(headers: &HeaderMap) -> Option<(Vec<u8>, Vec<u8>)> {
    let mut all = credentials(headers, b"basic");
    let pair = BASE64
        .decode(all.next()?)
        .ok()
        .filter(|_| all.next().is_none())?;
    let colon = memchr::memchr(b':', &pair)?;
    Some((pair[..colon].to_vec(), pair[colon + 1..].to_vec()))
}

fn basic_user(encoded: &[u8]) -> Result<Cow<'_, [u8]>, Invalid> {
    let mut pair = BASE64
        .decode(encoded)
        .map_err(|_| Invalid::new(400, "the Basic credentials are not Base64"))?;
    pair.truncate(memchr::memchr(b':', &pair).unwrap_or(pair.len()));
    Ok(pair.into())
}
