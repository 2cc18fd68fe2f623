//! The values that a request has for a limit's key, and the digest under which their allowance is counted.

use super::Secret;
use ipnet::IpNet;
use siphasher::sip::SipHasher13;
use smallvec::SmallVec;
use std::borrow::Cow;
use std::fmt;
use std::hash::Hasher;
use std::sync::OnceLock;

/// The most bytes of each part of a subject that a label shows. Labels are kept, and a client chooses their
/// text.
const MAX_LABEL: usize = 128;

/// Keeps equal text of different meaning apart. The numbers are part of the stored formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    ApiKey = 1,
    Tenant = 2,
    User = 3,
    /// A route, host, method, path parameter, class, crawler, autonomous system or country.
    Name = 4,
    /// From a header, query or cookie. It may be a credential, so it is never shown in a log.
    Field = 5,
    /// May name a person, so its digest is keyed with the secret.
    Account = 6,
    KnownClient = 7,
    /// A `weir_visitor` cookie's id or account, or a crawler's name.
    Visitor = 8,
}

/// What one request has for one [`Part`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Network(IpNet),
    Text(Kind, Cow<'a, [u8]>),
}

/// Whose allowance a request draws on.
#[derive(Clone, Debug, Default)]
pub struct Subject<'a>(pub SmallVec<[Value<'a>; 2]>);

impl Value<'_> {
    /// An autonomous system, in the form `AS13335`.
    pub fn of_asn(number: u32) -> Value<'static> {
        Value::Text(Kind::Name, format!("AS{number}").into_bytes().into())
    }
}

impl<'a> Subject<'a> {
    pub fn of(value: Value<'a>) -> Subject<'a> {
        Subject(smallvec::smallvec![value])
    }

    /// The same on every instance and in every release. Only a subject that may name a person
    /// depends on the secret, so that setting or changing the secret resets no other count.
    #[inline]
    pub fn digest(&self, secret: &Secret) -> u64 {
        static OF_EVERYONE: OnceLock<u64> = OnceLock::new();
        match self.0.is_empty() {
            true => *OF_EVERYONE.get_or_init(|| self.hash(secret)),
            false => self.hash(secret),
        }
    }

    fn hash(&self, secret: &Secret) -> u64 {
        let private = self
            .0
            .iter()
            .any(|value| matches!(value, Value::Text(Kind::Account, _)));
        let mut hasher = SipHasher13::new_with_key(if private {
            secret.digest_key()
        } else {
            b"weir subjects v1"
        });
        for value in &self.0 {
            match value {
                Value::Network(IpNet::V4(network)) => {
                    let [a, b, c, d] = network.addr().octets();
                    hasher.write(&[0x40, network.prefix_len(), a, b, c, d]);
                }
                Value::Network(IpNet::V6(network)) => {
                    hasher.write(&[0x60, network.prefix_len()]);
                    hasher.write(&network.addr().octets());
                }
                Value::Text(kind, text) => {
                    hasher.write(&((text.len() as u64) << 8 | *kind as u64).to_le_bytes());
                    hasher.write(text);
                }
            }
        }
        hasher.finish()
    }

    /// For what a running gateway shows: accounts, and fields that may be credentials, appear as a
    /// digest.
    pub fn label(&self, secret: &Secret) -> String {
        let masked = |value: &Value<'a>| match value {
            Value::Text(kind @ (Kind::Field | Kind::Account | Kind::KnownClient), _) => {
                Value::Text(
                    *kind,
                    show_digest(Subject::of(value.clone()).digest(secret))
                        .into_bytes()
                        .into(),
                )
            }
            Value::Text(kind, text) => {
                Value::Text(*kind, text[..text.len().min(MAX_LABEL)].to_vec().into())
            }
            value => value.clone(),
        };
        Subject(self.0.iter().map(masked).collect()).to_string()
    }
}

/// With nothing hidden, for commands that work on the operator's own input.
impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values: Vec<String> = self.0.iter().map(Value::to_string).collect();
        f.write_str(&if values.is_empty() {
            "everyone".to_owned()
        } else {
            values.join(" + ")
        })
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                network.addr().fmt(f)
            }
            Value::Network(network) => network.fmt(f),
            Value::Text(Kind::KnownClient, id) if id.len() == 8 => hex::encode(id).fmt(f),
            Value::Text(_, text) => String::from_utf8_lossy(text).fmt(f),
        }
    }
}

/// A digest as logs, lists and commands show it, such as `#00ff00ff00ff00ff`.
pub fn show_digest(digest: u64) -> String {
    format!("#{digest:016x}")
}

/// Reads what [`show_digest`] writes.
pub fn parse_digest(text: &str) -> Option<u64> {
    let digits = text.strip_prefix('#').filter(|digits| digits.len() == 16)?;
    u64::from_str_radix(digits, 16).ok()
}
