//! What a limit counts by, and how that is read from a request.

use std::fmt;
use std::net::IpAddr;

use super::{Class, Identity, Kind, MatchContext, Subject, Value, parse_asn};
use crate::request::{ClientIp, Fold, Invalid, Source, mask};

/// The values that one request may have for a cookie in a key.
const MAX_COOKIE_VALUES: usize = 4;

/// The `key` field. With no parts it is `global`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Key {
    pub parts: Vec<Part>,
    pub fold: Option<Fold>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Ip,
    Network,
    ApiKey,
    Tenant,
    User,
    /// The visitor, if it is known, returning or a crawler. New cookies are free, so else the address.
    Visitor,
    Class,
    Crawler,
    Asn,
    Country,
    Route,
    Host,
    Method,
    Param(String),
    Field(Source),
    Any(Vec<Part>),
    /// A login's account, folded.
    Account,
    /// A login's account, exactly as it was spelled.
    Spelling,
    /// The cookie or address by which a login's client is known.
    KnownClient,
}

impl Key {
    pub fn of(parts: &[Part]) -> Key {
        Key {
            parts: parts.to_vec(),
            fold: None,
        }
    }

    /// Every part, with the choices of each `any` in its place.
    pub fn leaves(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().flat_map(|part| {
            if let Part::Any(any) = part {
                any
            } else {
                std::slice::from_ref(part)
            }
        })
    }

    pub fn reads_body(&self) -> bool {
        self.leaves()
            .any(|part| matches!(part, Part::Field(source) if source.is_in_body()))
    }

    /// Whether its values may name a person, so that their digests are keyed with the secret.
    pub fn is_private(&self) -> bool {
        self.leaves().any(
            |part| matches!(part, Part::Field(source) if self.fold.is_some() || is_private(source)),
        )
    }

    /// Whether a request can lack it.
    pub fn can_be_missing(&self) -> bool {
        self.parts.iter().any(|part| {
            !matches!(
                part,
                Part::Ip | Part::Network | Part::Visitor | Part::Class | Part::Route | Part::Method
            )
        })
    }

    /// `None` if the request lacks any part.
    pub fn subject<'a>(
        &self,
        context: &MatchContext<'a>,
        client_ip: &ClientIp,
    ) -> Result<Option<Subject<'a>>, Invalid> {
        self.subject_from(|part| part.value(context, client_ip))
    }

    /// As [`Key::subject`], and any further subjects. A browser sends a cookie once for each path
    /// and domain that has set it, and backends differ in which they believe. So the request counts
    /// for each.
    pub fn subjects<'a>(
        &self,
        context: &MatchContext<'a>,
        client_ip: &ClientIp,
    ) -> Result<(Option<Subject<'a>>, Vec<Subject<'a>>), Invalid> {
        let ambiguous = match self.subject(context, client_ip) {
            Ok(subject) => return Ok((subject, Vec::new())),
            Err(invalid) => invalid,
        };
        let doubled = self.leaves().find_map(|part| match part {
            Part::Field(source @ Source::Cookie(_)) if source.value(&context.request).is_err() => {
                Some((part, source))
            }
            _ => None,
        });
        let Some((doubled, source)) = doubled else {
            return Err(ambiguous);
        };

        let mut subjects: Vec<Subject<'a>> = Vec::new();
        for value in source
            .values(&context.request)?
            .into_iter()
            .filter(|value| !value.is_empty())
        {
            let subject = self.subject_from(|part| {
                if part == doubled {
                    Ok(Some(Value::Text(Kind::Field, value.clone())))
                } else {
                    part.value(context, client_ip)
                }
            })?;
            subjects.extend(subject.filter(|new| subjects.iter().all(|known| known.0 != new.0)));
            if subjects.len() > MAX_COOKIE_VALUES {
                return Err(Invalid::new(
                    400,
                    format!("{source} has more than {MAX_COOKIE_VALUES} values"),
                ));
            }
        }
        let mut subjects = subjects.into_iter();
        Ok((subjects.next(), subjects.collect()))
    }

    /// The subject made of whatever `find` has for each part.
    pub fn subject_from<'a>(
        &self,
        find: impl Fn(&Part) -> Result<Option<Value<'a>>, Invalid>,
    ) -> Result<Option<Subject<'a>>, Invalid> {
        let find = |part: &Part| Ok(find(part)?.and_then(|value| self.folded(value)));
        let mut subject = Subject::default();
        for part in &self.parts {
            let value = if let Part::Any(choices) = part {
                first_of(choices, find)?
            } else {
                find(part)?
            };
            let Some(value) = value else { return Ok(None) };
            subject.0.push(value);
        }
        Ok(Some(subject))
    }

    fn folded<'a>(&self, value: Value<'a>) -> Option<Value<'a>> {
        match (value, self.fold) {
            (Value::Text(kind, text), Some(fold)) => {
                let kind = if kind == Kind::Field {
                    Kind::Account
                } else {
                    kind
                };
                Some(fold.apply(&text))
                    .filter(|text| !text.is_empty())
                    .map(|text| Value::Text(kind, text.into_bytes().into()))
            }
            (value, _) => Some(value),
        }
    }
}

/// The first choice that is there. Fields that the client fills in must agree, or one could be a
/// decoy.
fn first_of<'a>(
    choices: &[Part],
    find: impl Fn(&Part) -> Result<Option<Value<'a>>, Invalid>,
) -> Result<Option<Value<'a>>, Invalid> {
    let private = choices
        .iter()
        .any(|choice| matches!(choice, Part::Field(source) if is_private(source)));
    let mut first = None;
    for choice in choices {
        let value = match (choice, find(choice)?) {
            (Part::Field(_), Some(Value::Text(_, text))) if private => {
                Value::Text(Kind::Account, text)
            }
            (_, Some(value)) => value,
            (_, None) => continue,
        };
        match (choice, &first) {
            (Part::Field(source), Some(earlier)) if *earlier != value => {
                return Err(Invalid::ambiguous(source));
            }
            (Part::Field(_), _) => first = Some(value),
            (_, None) => return Ok(Some(value)),
            (_, Some(_)) => {}
        }
    }
    Ok(first)
}

fn is_private(source: &Source) -> bool {
    source.is_in_body() || *source == Source::BasicAuth
}

impl Identity<'_> {
    /// The value of `visitor`: the identity, the cookie's account or id, or the crawler's name. `None`
    /// for a stranger, who counts by address.
    pub fn visitor_name(&self) -> Option<Value<'_>> {
        fn text(kind: Kind, name: &str) -> Value<'_> {
            Value::Text(kind, name.as_bytes().into())
        }
        if let Some(key) = self.listed() {
            return Some(text(Kind::ApiKey, &key.id));
        }
        if let Some(user) = self.user() {
            return Some(text(Kind::User, user));
        }
        let visitor = self.visitor.as_ref()?;
        if visitor.class() == Class::Crawler {
            return Some(text(Kind::Visitor, visitor.crawler.as_ref()?));
        }
        let cookie = visitor.cookie?;
        let id = cookie.account.unwrap_or(cookie.id);
        Some(Value::Text(
            Kind::Visitor,
            hex::encode(id.to_be_bytes()).into_bytes().into(),
        ))
    }
}

impl Part {
    /// The value of a part that depends on the address alone.
    pub fn of_address(&self, ip: IpAddr, client_ip: &ClientIp) -> Option<Value<'static>> {
        match self {
            Part::Ip => Some(Value::Network(client_ip.client(ip))),
            Part::Network => Some(Value::Network(mask(ip, 24, 48))),
            _ => None,
        }
    }

    /// The value that an operator means by `text`. `None` if an address is needed, and it is none.
    pub fn spelled(&self, text: &str, client_ip: &ClientIp) -> Option<Value<'static>> {
        let (kind, text) = match self {
            Part::Ip | Part::Network => {
                let ip = crate::request::parse_network(text.trim())?.addr();
                return self.of_address(crate::request::carried(ip), client_ip);
            }
            Part::KnownClient => {
                return Some(Value::Text(
                    Kind::KnownClient,
                    hex::decode(text).ok()?.into(),
                ));
            }
            Part::Any(_) => return None,
            Part::Visitor => match Part::Ip.spelled(text, client_ip) {
                Some(address) => return Some(address),
                None => (Kind::Visitor, text.to_owned()),
            },
            Part::ApiKey => (Kind::ApiKey, text.to_owned()),
            Part::Tenant => (Kind::Tenant, text.to_owned()),
            Part::User => (Kind::User, text.to_owned()),
            Part::Route | Part::Class | Part::Crawler => (Kind::Name, text.to_owned()),
            Part::Asn => return parse_asn(text).map(Value::of_asn),
            Part::Param(_) => {
                return Some(Value::Text(
                    Kind::Name,
                    crate::request::clean_segment(text)?.into(),
                ));
            }
            Part::Host => (Kind::Name, text.to_ascii_lowercase()),
            Part::Method | Part::Country => (Kind::Name, text.to_ascii_uppercase()),
            Part::Field(source) if !is_private(source) => (Kind::Field, text.to_owned()),
            Part::Field(_) | Part::Spelling => (Kind::Account, text.to_owned()),
            Part::Account => (Kind::Account, crate::request::fold(text.as_bytes())),
        };
        Some(Value::Text(kind, text.into_bytes().into()))
    }

    fn value<'a>(
        &self,
        context: &MatchContext<'a>,
        client_ip: &ClientIp,
    ) -> Result<Option<Value<'a>>, Invalid> {
        let MatchContext {
            request,
            identity,
            route,
            attempt,
        } = *context;
        let text = |kind, text: Option<&'a [u8]>| text.map(|text| Value::Text(kind, text.into()));
        let owned =
            |text: Vec<u8>| (!text.is_empty()).then(|| Value::Text(Kind::Name, text.into()));
        Ok(match self {
            Part::Ip | Part::Network => self.of_address(request.ip, client_ip),
            Part::Visitor => (identity
                .visitor_name()
                .filter(|_| identity.class() != Class::New))
            .or_else(|| Part::Ip.of_address(request.ip, client_ip)),
            Part::Class => text(Kind::Name, Some(<&str>::from(identity.class()).as_bytes())),
            Part::Crawler => text(Kind::Name, identity.crawler().map(str::as_bytes)),
            Part::Asn => identity.asn().map(Value::of_asn),
            Part::Country => text(Kind::Name, identity.country().map(str::as_bytes)),
            Part::ApiKey => text(Kind::ApiKey, identity.api_key().map(str::as_bytes)),
            Part::Tenant => text(Kind::Tenant, identity.tenant().map(str::as_bytes)),
            Part::User => text(Kind::User, identity.user().map(str::as_bytes)),
            Part::Route => text(Kind::Name, route.map(|route| route.name.as_bytes())),
            Part::Param(name) => text(Kind::Name, route.and_then(|route| route.param(name))),
            Part::Host => owned(request.head.host().to_ascii_lowercase()),
            Part::Method => owned(request.head.method.as_bytes().to_ascii_uppercase()),
            Part::Field(source) => {
                let kind = if is_private(source) {
                    Kind::Account
                } else {
                    Kind::Field
                };
                source
                    .value(&request)?
                    .map(|value| Value::Text(kind, value))
            }
            Part::Account => text(
                Kind::Account,
                attempt.map(|attempt| attempt.folded.as_bytes()),
            ),
            Part::Spelling => text(Kind::Account, attempt.map(|attempt| &attempt.spelling[..])),
            Part::KnownClient => text(
                Kind::KnownClient,
                attempt
                    .and_then(|attempt| attempt.known_as.as_ref())
                    .map(|id| &id[..]),
            ),
            Part::Any(_) => None,
        })
    }
}

/// In the file's notation. This spelling is part of [`super::Limit::identity`].
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> = self.parts.iter().map(Part::to_string).collect();
        f.write_str(&if parts.is_empty() {
            "global".to_owned()
        } else {
            parts.join("+")
        })
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Part::Ip => "ip",
            Part::Network => "network",
            Part::ApiKey => "api_key",
            Part::Tenant => "tenant",
            Part::User => "user",
            Part::Visitor => "visitor",
            Part::Class => "class",
            Part::Crawler => "crawler",
            Part::Asn => "asn",
            Part::Country => "country",
            Part::Route => "route",
            Part::Host => "host",
            Part::Method => "method",
            Part::Account => "account",
            Part::Spelling => "known_account",
            Part::KnownClient => "known_client",
            Part::Param(name) => return write!(f, "param.{name}"),
            Part::Field(source) => return source.fmt(f),
            Part::Any(any) => {
                return f.write_str(
                    &any.iter()
                        .map(Part::to_string)
                        .collect::<Vec<_>>()
                        .join("|"),
                );
            }
        })
    }
}

/// What a limit does with a request that lacks its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Missing {
    Ip,
    Skip,
}
