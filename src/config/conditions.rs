//! Reads `when` and `except`, and the names of places in a request.

use super::addresses;
use super::did_you_mean::suggest;
use super::yaml_entry::{Entry, Fields};
use crate::policy::{
    Condition, Glob, PathPattern, PathRegex, Scope, Test, parse_asn, parse_country,
};
use crate::request::Source;
use crate::request::graphql::Argument;

const FIELDS: [&str; 22] = [
    "ip",
    "authenticated",
    "api_key",
    "tenant",
    "user",
    "plan",
    "visitor",
    "class",
    "crawler",
    "asn",
    "country",
    "method",
    "host",
    "path",
    "path_regex",
    "scheme",
    "route",
    "header.NAME",
    "query.NAME",
    "cookie.NAME",
    "form.NAME",
    "json.NAME",
];

/// A test with more values than this is described by their number.
const MAX_DESCRIBED: usize = 4;

/// Whose conditions they are. A route is chosen before the body is read, and before there is a
/// route to test.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Route,
    Limit,
}

pub fn scope(fields: &Fields<'_>, owner: Owner) -> Scope {
    let read = |name| fields.get(name).map(|entry| condition(entry, owner));
    Scope {
        when: read("when"),
        except: read("except"),
    }
}

fn condition(entry: Entry<'_>, owner: Owner) -> Condition {
    let mut texts = Vec::new();
    let groups = entry.each(|group| {
        let pairs = group.pairs();
        if pairs.is_empty() && group.is_map() {
            group.reject(
                "this condition is empty",
                "give it a field, as `{ plan: pro }`, or remove it",
            );
        }
        let tests: Vec<_> = pairs
            .into_iter()
            .filter_map(|(key, value)| test(key, value, owner))
            .collect();
        texts.push(tests.iter().map(describe).collect::<Vec<_>>().join(" and "));
        Some(tests)
    });
    Condition {
        groups,
        text: texts.join(", or "),
    }
}

fn test(key: Entry<'_>, value: Entry<'_>, owner: Owner) -> Option<Test> {
    let name = key.text()?;
    let ids = || value.each(|item| Some(Glob::exact_case(&item.text()?)));
    Some(match name.as_str() {
        "ip" => Test::Ip(addresses::read(value)),
        "authenticated" => Test::Authenticated(value.flag()?),
        "api_key" => Test::ApiKey(ids()),
        "tenant" => Test::Tenant(ids()),
        "user" => Test::User(ids()),
        "plan" => Test::Plan(ids()),
        "visitor" => Test::Visitor(ids()),
        "class" => Test::Class(value.each(Entry::word)),
        "crawler" => Test::Crawler(ids()),
        "asn" => Test::Asn(value.each(asn)),
        "country" => Test::Country(value.each(country)),
        "method" => methods(value),
        "host" => hosts(value),
        "path" => Test::Path(paths(value)),
        "path_regex" => Test::PathRegex(regexes(value)),
        "scheme" => Test::Scheme(value.each(Entry::word)),
        "route" if owner == Owner::Route => {
            return key.error(
                "a route's own condition cannot test `route`",
                "remove `route`",
            );
        }
        "route" => Test::Route(ids()),
        _ => match source(key, &name, &FIELDS)? {
            source if source.is_in_body() && owner == Owner::Route => {
                return key.error(
                    "a route cannot test the body, because Weir chooses the route before it reads the body",
                    "move this condition to a limit or a login",
                );
            }
            source => {
                value.conceal();
                Test::Field(
                    source,
                    value.each(|item| Some(Glob::any_case(&item.text()?))),
                )
            }
        },
    })
}

fn asn(entry: Entry<'_>) -> Option<u32> {
    entry.parse("the number of an autonomous system", |text| {
        parse_asn(text).ok_or("write `64496` or `AS64496`")
    })
}

fn country(entry: Entry<'_>) -> Option<Glob> {
    entry.parse("a country's code", |text| match parse_country(text) {
        Some([b'U', b'K']) => Err("the code of the United Kingdom is `GB`"),
        Some(code) => Ok(Glob::exact_case(&String::from_utf8_lossy(&code))),
        None => Err("write the ISO code of two letters, such as `DE`"),
    })
}

/// Values of fields are left out, since one may be a shared secret.
pub fn describe(test: &Test) -> String {
    let any = |name: &str, values: Vec<String>| match values.len() {
        0..=MAX_DESCRIBED => format!("{name} is {}", values.join(" or ")),
        count => format!("{name} is one of {count}"),
    };
    let globs = |name, globs: &[Glob]| {
        any(
            name,
            globs.iter().map(|glob| glob.as_str().to_owned()).collect(),
        )
    };
    match test {
        Test::Ip(addresses) if addresses.is_empty() => "ip is in an empty list".to_owned(),
        Test::Ip(addresses) if addresses.len() > MAX_DESCRIBED => {
            format!("ip is one of {}", addresses.len())
        }
        Test::Ip(addresses) => any(
            "ip",
            addresses
                .networks()
                .map(|network| format!("in {network}"))
                .collect(),
        ),
        Test::Authenticated(true) => "authenticated".to_owned(),
        Test::Authenticated(false) => "not authenticated".to_owned(),
        Test::ApiKey(ids) => globs("api_key", ids),
        Test::Tenant(ids) => globs("tenant", ids),
        Test::User(ids) => globs("user", ids),
        Test::Plan(names) => globs("plan", names),
        Test::Visitor(ids) => globs("visitor", ids),
        Test::Class(classes) => any(
            "class",
            classes
                .iter()
                .map(|class| <&str>::from(class).to_owned())
                .collect(),
        ),
        Test::Crawler(names) => globs("crawler", names),
        Test::Asn(numbers) => any("asn", numbers.iter().map(u32::to_string).collect()),
        Test::Country(codes) => globs("country", codes),
        Test::Method(names) => globs("method", names),
        Test::Host(names) => globs("host", names),
        Test::Port(ports) => any("port", ports.iter().map(u16::to_string).collect()),
        Test::Route(names) => globs("route", names),
        Test::Path(patterns) => any(
            "path",
            patterns
                .iter()
                .map(|pattern| pattern.text.clone())
                .collect(),
        ),
        Test::PathRegex(regexes) => any(
            "path",
            regexes
                .iter()
                .map(|regex| format!("like {}", regex.as_str()))
                .collect(),
        ),
        Test::Scheme(schemes) => any(
            "scheme",
            schemes
                .iter()
                .map(|scheme| scheme.word().to_owned())
                .collect(),
        ),
        Test::Field(source, globs) if globs.iter().any(|glob| glob.as_str() == "*") => {
            format!("{source} is present")
        }
        Test::Field(source, _) => format!("{source} matches (the value is not shown)"),
    }
}

pub fn methods(entry: Entry<'_>) -> Test {
    const USUAL: [&str; 9] = [
        "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY",
    ];
    Test::Method(entry.each(|item| {
        let method = item.text()?.to_ascii_uppercase();
        if method.contains('|') || method.parse::<http::Method>().is_err() {
            return item.error(
                "this is not a method",
                "write several as a list: `[GET, POST]`",
            );
        }
        let help = suggest(&method, USUAL.into_iter());
        if !USUAL.contains(&method.as_str()) && help.starts_with("did you mean") {
            item.warn(format!("`{method}` is an unusual method"), help);
        }
        Some(Glob::any_case(&method))
    }))
}

pub fn hosts(entry: Entry<'_>) -> Test {
    Test::Host(entry.each(|item| {
        item.parse("a host", |host| {
            let has_port = host
                .rsplit(']')
                .next()
                .is_some_and(|tail| tail.contains(':'));
            if has_port || !host.is_ascii() || host.contains(['/', ' ', ',']) {
                return Err(
                    "write only the host name, in ASCII, with no scheme or port: `api.example.com`",
                );
            }
            Ok(Glob::any_case(host.trim_end_matches('.')))
        })
    }))
}

pub fn paths(entry: Entry<'_>) -> Vec<PathPattern> {
    entry.each(|item| item.parse("a path", PathPattern::parse))
}

pub fn regexes(entry: Entry<'_>) -> Vec<PathRegex> {
    entry.each(|item| {
        let regex = item.parse("a regular expression", PathRegex::parse)?;
        let text = regex.as_str();
        let has_escape = text.split('%').skip(1).any(|rest| {
            rest.get(..2)
                .is_some_and(|code| u8::from_str_radix(code, 16).is_ok())
        });
        if text
            .strip_prefix('^')
            .is_some_and(|rest| rest.starts_with(char::is_alphanumeric))
        {
            item.warn(
                "no request matches this, because every path starts with a slash",
                "write `^/`",
            );
        } else if has_escape {
            item.warn(
                "a path is decoded before it is matched",
                "write the character itself, not its %-encoding",
            );
        } else if text.contains("(?-i") {
            item.warn(
                "a path is put in lower case before it is matched",
                "remove `(?-i)`",
            );
        }
        Some(regex)
    })
}

fn is_graphql_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Reads `text` as a place in the request, if `choices` has that kind of place: `header.NAME`,
/// `bearer` and so on.
pub fn source(entry: Entry<'_>, text: &str, choices: &[&'static str]) -> Option<Source> {
    let (kind, name) = text.split_once('.').unwrap_or((text, ""));
    let kind = kind.to_ascii_lowercase();
    let form = if name.is_empty() {
        kind.clone()
    } else {
        format!("{kind}.NAME")
    };
    if !choices.contains(&form.as_str()) {
        let form = if choices.contains(&format!("{kind}.NAME").as_str()) {
            format!("{kind}.NAME")
        } else {
            form
        };
        return entry.error(
            format!("`{text}` cannot be used here"),
            suggest(&form, choices.iter().copied()),
        );
    }
    Some(match kind.as_str() {
        "header" => Source::Header(entry.header_name(name)?),
        "query" => Source::Query(name.to_owned()),
        "cookie" => Source::Cookie(name.to_owned()),
        "form" => Source::Form(name.to_owned()),
        "json" if name.split('.').any(str::is_empty) => {
            return entry.error(
                "the name of a JSON field is empty",
                "write `json.user.email`",
            );
        }
        "json" => Source::Json(name.split('.').map(str::to_owned).collect()),
        "graphql" => match name
            .split('.')
            .map(str::to_owned)
            .collect::<Vec<_>>()
            .split_first()
        {
            Some((field, path @ [_, ..])) if name.split('.').all(is_graphql_name) => {
                Source::Graphql(Argument {
                    field: field.clone(),
                    path: path.to_vec(),
                })
            }
            _ => {
                return entry.error(
                    "this needs a field and its argument",
                    "write `graphql.login.email`",
                );
            }
        },
        "bearer" => Source::Bearer,
        "basic_auth" => Source::BasicAuth,
        _ => {
            return entry.error(
                format!("`{text}` cannot be used here"),
                format!("write `{form}`"),
            );
        }
    })
}
