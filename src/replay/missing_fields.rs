//! What a policy needs that a log does not hold.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use http::header::{AUTHORIZATION, COOKIE, REFERER, USER_AGENT};
use serde::Serialize;

use super::record::{Format, Record};
use crate::policy::{Key, Limit, Part, Policy, Test};
use crate::request::Source;

/// What a route with `challenge: always` lacks, in a log that does not show who had a cookie.
const COOKIES_FOR_CHALLENGE: &str = "visitor cookies (for `challenge: always`)";

/// Which fields a line has. Most logs have only one or two such shapes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    format: Format,
    method: bool,
    host: bool,
    path: bool,
    query: bool,
    /// `User-Agent` and `Referer`.
    agent: bool,
    status: bool,
    duration: bool,
}

/// A limit, route or upstream that the log could not judge, or could judge only in part.
#[derive(Clone, Serialize)]
pub struct Gap {
    /// `limit`, `route` or `upstream`.
    pub kind: &'static str,
    pub name: String,
    pub missing: BTreeSet<String>,
    /// Whether it was left out of every request, rather than run without the fields.
    pub left_out: bool,
}

impl Gap {
    /// For an upstream with `max_in_flight: auto`, which is replayed at its maximum.
    pub fn of_auto(upstream: String) -> Gap {
        Gap {
            kind: "upstream",
            name: upstream,
            missing: ["response times under a limit (for `max_in_flight: auto`)".to_owned()].into(),
            left_out: false,
        }
    }

    /// Whether it is a route whose `challenge: always` the log cannot judge.
    pub fn is_challenge(&self) -> bool {
        self.missing.contains(COOKIES_FOR_CHALLENGE)
    }
}

pub struct Gaps<'e> {
    policy: &'e Policy,
    /// For each limit, whether a line of that shape cannot be judged by it.
    skips: HashMap<Shape, Arc<[bool]>>,
    /// Whether any line has had these. A line without one is an ordinary request that lacked it.
    saw_key: bool,
    saw_token: bool,
    saw_account: bool,
    saw_result: bool,
    saw_tokens: bool,
    saw_visitor: bool,
    saw_cookie: bool,
    /// Whether any line has lacked `class`.
    saw_no_class: bool,
}

impl<'e> Gaps<'e> {
    pub fn new(policy: &'e Policy) -> Gaps<'e> {
        Gaps {
            policy,
            skips: HashMap::default(),
            saw_key: false,
            saw_token: false,
            saw_account: false,
            saw_result: false,
            saw_tokens: false,
            saw_visitor: false,
            saw_cookie: false,
            saw_no_class: false,
        }
    }

    /// The limits to leave out for `record`.
    pub fn skips(&mut self, record: &Record, has_key: bool) -> Arc<[bool]> {
        self.saw_key |= has_key;
        self.saw_token |= record.claims.is_some();
        self.saw_account |= record.account.is_some();
        self.saw_result |= record.login.is_some();
        self.saw_tokens |= record.tokens.is_some();
        self.saw_visitor |= record.visitor.is_some();
        self.saw_cookie |= record
            .visitor
            .as_ref()
            .is_some_and(|visitor| visitor.cookie.is_some());
        self.saw_no_class |= !record.has_class;
        let is_weirs = record.format == Format::Weir;
        let shape = Shape {
            format: record.format,
            agent: record.has_agent_field || record.format == Format::Combined,
            method: record.method.is_some(),
            host: record.host.is_some(),
            path: record.target.is_some(),
            query: !is_weirs || !record.head().query().is_empty(),
            // Weir's own line for a client that hung up has a duration and no status.
            status: record.status.is_some() || (is_weirs && record.duration.is_some()),
            duration: record.duration.is_some(),
        };
        let limits = &self.policy.limits;
        self.skips
            .entry(shape)
            .or_insert_with(|| {
                limits
                    .iter()
                    .map(|limit| !shape.lacks_to_count(limit).is_empty())
                    .collect()
            })
            .clone()
    }

    pub fn report(&self) -> Vec<Gap> {
        let shapes = || self.skips.keys().copied();
        let limits = self.policy.limits.iter().enumerate().map(|(index, limit)| {
            let mut missing: BTreeSet<String> = shapes()
                .flat_map(|shape| shape.lacks_to_count(limit))
                .collect();
            missing.extend(self.lacks_to_test(limit.scope.tests()));
            missing.extend(
                limit
                    .keys()
                    .flat_map(Key::leaves)
                    .filter_map(|part| self.never_seen(part))
                    .map(str::to_owned),
            );
            let sharers = limit.fair.iter().flat_map(|fair| &fair.by.parts);
            missing.extend(
                sharers
                    .filter(|part| shapes().any(|shape| !shape.has(part)))
                    .map(Part::to_string),
            );
            let no_account = limit.budget.is_some() && missing.contains("account");
            let no_tokens = limit.unit.is_tokens() && !self.saw_tokens;
            missing.extend(no_tokens.then(|| "tokens".to_owned()));
            let left_out = no_account || no_tokens || self.skips.values().all(|skips| skips[index]);
            Gap {
                kind: "limit",
                name: limit.name.clone(),
                missing,
                left_out,
            }
        });
        let routes = self.policy.routes.iter().map(|route| {
            let login_tests = route.login.iter().flat_map(|login| login.scope.tests());
            let mut missing = self.lacks_to_test(
                route
                    .tests
                    .iter()
                    .chain(route.scope.tests())
                    .chain(login_tests),
            );
            let needs_path =
                !route.regexes.is_empty() || route.paths.iter().any(|path| path.text != "/*");
            if needs_path && shapes().any(|shape| !shape.path) {
                missing.insert("path".into());
            }
            // A Weir that set no cookies has logged nearly everyone as a stranger.
            if self.policy.always_challenges(route) && (self.saw_no_class || !self.saw_cookie) {
                missing.insert(COOKIES_FOR_CHALLENGE.into());
            }
            if route.require_auth && !self.saw_key && !self.saw_token {
                missing.insert("credentials".into());
            }
            if route
                .login
                .as_ref()
                .is_some_and(|login| !login.success.needs_only_status())
                && !self.saw_result
            {
                missing.insert("the response's headers or body".into());
            }
            Gap {
                kind: "route",
                name: route.name.clone(),
                missing,
                left_out: false,
            }
        });
        limits
            .chain(routes)
            .filter(|gap| !gap.missing.is_empty())
            .collect()
    }

    fn never_seen(&self, part: &Part) -> Option<&'static str> {
        match part {
            Part::ApiKey if !self.saw_key => Some("api_key"),
            Part::Tenant if !self.saw_key && !self.saw_token => Some("tenant"),
            Part::User if !self.saw_token => Some("user"),
            Part::Visitor if !self.saw_visitor => Some("visitor"),
            Part::Class if !self.saw_visitor => Some("class"),
            Part::Account | Part::Spelling if !self.saw_account => Some("account"),
            _ => None,
        }
    }

    fn lacks_to_test<'t>(&self, tests: impl Iterator<Item = &'t Test>) -> BTreeSet<String> {
        let lacking = tests.filter_map(|test| {
            let part = match test {
                Test::Method(_) => Part::Method,
                Test::Host(_) => Part::Host,
                Test::Field(source, _) => Part::Field(source.clone()),
                Test::User(_) => Part::User,
                Test::Visitor(_) => Part::Visitor,
                Test::Class(_) => Part::Class,
                Test::Crawler(_) => Part::Crawler,
                Test::Port(_) => return Some("port".to_owned()),
                Test::Scheme(_) => return Some("scheme".to_owned()),
                Test::Path(_) | Test::PathRegex(_) => {
                    return self
                        .skips
                        .keys()
                        .any(|shape| !shape.path)
                        .then(|| "path".to_owned());
                }
                Test::ApiKey(_) | Test::Tenant(_) | Test::Plan(_) | Test::Authenticated(_) => {
                    return (!self.saw_key && !self.saw_token).then(|| "credentials".to_owned());
                }
                Test::Ip(_) | Test::Route(_) | Test::Asn(_) | Test::Country(_) => return None,
            };
            (self.never_seen(&part).is_some() || self.skips.keys().any(|shape| !shape.has(&part)))
                .then(|| part.to_string())
        });
        lacking.collect()
    }
}

impl Shape {
    fn has(self, part: &Part) -> bool {
        match (part, self.format) {
            (Part::Method, _) => self.method,
            (Part::Host, _) => self.host,
            (Part::Crawler, format) => self.agent || matches!(format, Format::Weir | Format::Caddy),
            (Part::Param(_), _) => self.path,
            (Part::ApiKey | Part::Tenant, format) => matches!(format, Format::Weir | Format::Caddy),
            (Part::User, format) => format == Format::Weir,
            (Part::Field(Source::Query(_)), _) => self.query,
            (Part::Field(Source::Header(name)), Format::Caddy) => {
                ![AUTHORIZATION, COOKIE].contains(name)
            }
            (Part::Field(Source::Header(name)), _) => {
                self.agent && [REFERER, USER_AGENT].contains(name)
            }
            (Part::Field(_), _) => false,
            (Part::Any(choices), _) => choices.iter().any(|choice| self.has(choice)),
            _ => true,
        }
    }

    /// The fields without which the limit's count would be wrong, not merely incomplete.
    fn lacks_to_count(self, limit: &Limit) -> Vec<String> {
        let mut missing: Vec<String> = limit
            .key
            .parts
            .iter()
            .filter(|part| !self.has(part))
            .map(Part::to_string)
            .collect();
        let needs_status = limit.count_if.is_some() || limit.budget.is_some();
        missing.extend((needs_status && !self.status).then(|| "status".to_owned()));
        missing.extend(
            (limit.quota().is_concurrency() && !self.duration).then(|| "duration".to_owned()),
        );
        missing.extend((limit.reads_body() && missing.is_empty()).then(|| "the body".to_owned()));
        missing
    }
}
