//! `when` and `except`.

use super::{Class, Glob, MatchContext, PathPattern, PathRegex};
use crate::request::{AddressSet, CleanPath, Invalid, Scheme, Source};

/// One field of a condition, which holds if any of its values matches.
#[derive(Clone, Debug)]
pub enum Test {
    Ip(AddressSet),
    Authenticated(bool),
    ApiKey(Vec<Glob>),
    Tenant(Vec<Glob>),
    User(Vec<Glob>),
    Plan(Vec<Glob>),
    Visitor(Vec<Glob>),
    Class(Vec<Class>),
    Crawler(Vec<Glob>),
    Asn(Vec<u32>),
    Country(Vec<Glob>),
    Method(Vec<Glob>),
    Host(Vec<Glob>),
    /// The listener's port, which a client cannot choose as it can the one in `Host`.
    Port(Vec<u16>),
    Path(Vec<PathPattern>),
    PathRegex(Vec<PathRegex>),
    Scheme(Vec<Scheme>),
    Route(Vec<Glob>),
    Field(Source, Vec<Glob>),
}

/// Holds if every test of any one group does.
#[derive(Clone, Debug)]
pub struct Condition {
    pub groups: Vec<Vec<Test>>,
    /// The condition in the file's own notation, for `check`.
    pub text: String,
}

/// The requests that a route, limit or login covers.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub when: Option<Condition>,
    pub except: Option<Condition>,
}

/// How to judge a field that has several values, or a path that has several readings. A request is
/// covered if any of them is, so that adding a decoy frees no client from a limit.
#[derive(Clone, Copy)]
enum Quantifier {
    Any,
    All,
}

impl Quantifier {
    fn hold<'i, T>(self, items: &'i [T], test: impl FnMut(&'i T) -> bool) -> bool {
        match self {
            Quantifier::Any => items.iter().any(test),
            Quantifier::All => !items.is_empty() && items.iter().all(test),
        }
    }
}

impl Scope {
    pub fn covers(&self, context: &MatchContext<'_>) -> Result<bool, Invalid> {
        let wanted = self
            .when
            .as_ref()
            .map_or(Ok(true), |when| when.holds(context, Quantifier::Any))?;
        Ok(wanted
            && !self
                .except
                .as_ref()
                .map_or(Ok(false), |except| except.holds(context, Quantifier::All))?)
    }

    /// Whether the request may be covered, judging by the fields outside its body.
    pub fn may_cover(&self, context: &MatchContext<'_>) -> bool {
        let outside = |test: &Test, several, unknown| {
            if test.reads_body() {
                unknown
            } else {
                test.holds(context, several).unwrap_or(unknown)
            }
        };
        let holds = |condition: &Condition, several, unknown| {
            condition
                .groups
                .iter()
                .any(|group| group.iter().all(|test| outside(test, several, unknown)))
        };
        self.when
            .as_ref()
            .is_none_or(|when| holds(when, Quantifier::Any, true))
            && !self
                .except
                .as_ref()
                .is_some_and(|except| holds(except, Quantifier::All, false))
    }

    pub fn tests(&self) -> impl Iterator<Item = &Test> {
        self.when
            .iter()
            .chain(&self.except)
            .flat_map(|condition| condition.groups.iter().flatten())
    }

    pub fn reads_body(&self) -> bool {
        self.tests().any(Test::reads_body)
    }

    fn when_tests(&self) -> impl Iterator<Item = &Test> {
        self.when
            .iter()
            .flat_map(|when| when.groups.iter().flatten())
    }

    /// Whether `when` tests the path.
    pub fn names_path(&self) -> bool {
        self.when_tests()
            .any(|test| matches!(test, Test::Path(_) | Test::PathRegex(_)))
    }

    pub fn when_reads_body(&self) -> bool {
        self.when_tests().any(Test::reads_body)
    }

    /// For each group of `when` that the request's head does not settle: the fields that its body must
    /// have for the group to hold, each with its patterns.
    pub fn missing_fields(&self, context: &MatchContext<'_>) -> Vec<Vec<(&Source, &[Glob])>> {
        let groups = self.when.iter().flat_map(|when| &when.groups);
        let missing = groups.filter_map(|group| {
            let fails = |test: &&Test| test.holds(context, Quantifier::Any) == Ok(false);
            let fields = group.iter().filter(fails).map(|test| match test {
                Test::Field(source, globs) if source.is_in_body() => Some((source, &globs[..])),
                _ => None,
            });
            fields.collect::<Option<Vec<_>>>()
        });
        missing.filter(|fields| !fields.is_empty()).collect()
    }
}

impl Condition {
    fn holds(&self, context: &MatchContext<'_>, several: Quantifier) -> Result<bool, Invalid> {
        'groups: for group in &self.groups {
            for test in group {
                if !test.holds(context, several)? {
                    continue 'groups;
                }
            }
            return Ok(true);
        }
        Ok(false)
    }
}

impl Test {
    fn reads_body(&self) -> bool {
        matches!(self, Test::Field(source, _) if source.is_in_body())
    }

    pub(super) fn holds_for_route(&self, context: &MatchContext<'_>) -> Result<bool, Invalid> {
        self.holds(context, Quantifier::Any)
    }

    fn holds(&self, context: &MatchContext<'_>, several: Quantifier) -> Result<bool, Invalid> {
        let MatchContext {
            request, identity, ..
        } = context;
        let any = |globs: &[Glob], text: &[u8]| globs.iter().any(|glob| glob.matches(text));
        let named = |globs: &[Glob], name: Option<&str>| {
            name.is_some_and(|name| any(globs, name.as_bytes()))
        };
        Ok(match self {
            Test::Ip(addresses) => addresses.contains(request.ip),
            Test::Authenticated(wanted) => identity.is_authenticated() == *wanted,
            Test::ApiKey(ids) => named(ids, identity.api_key()),
            Test::Tenant(ids) => named(ids, identity.tenant()),
            Test::User(ids) => named(ids, identity.user()),
            Test::Plan(names) => named(names, identity.plan()),
            Test::Visitor(ids) => identity
                .visitor_name()
                .is_some_and(|name| any(ids, name.to_string().as_bytes())),
            Test::Class(classes) => classes.contains(&identity.class()),
            Test::Crawler(names) => named(names, identity.crawler()),
            Test::Asn(numbers) => identity.asn().is_some_and(|asn| numbers.contains(&asn)),
            Test::Country(codes) => named(codes, identity.country()),
            Test::Route(names) => named(names, context.route.map(|route| route.name)),
            Test::Host(hosts) => any(hosts, request.head.host()),
            Test::Method(methods) => {
                let method = request.head.method;
                any(methods, method.as_bytes())
                    || (method.eq_ignore_ascii_case("HEAD") && any(methods, b"GET"))
            }
            Test::Path(patterns) => {
                let matches =
                    |path: &CleanPath| patterns.iter().any(|pattern| pattern.matches(path));
                let bare = |path| context.route.and_then(|route| route.without_suffix(path));
                several.hold(request.target.readings(), |path| {
                    matches(path) || bare(path).is_some_and(|path| matches(&path))
                })
            }
            Test::PathRegex(regexes) => several.hold(request.target.readings(), |path| {
                regexes
                    .iter()
                    .any(|regex| regex.matches(path, request.head.path()))
            }),
            Test::Port(ports) => ports.contains(&request.head.port),
            Test::Scheme(schemes) => schemes.contains(&request.head.scheme),
            Test::Field(source, globs) => {
                // The backend may not look in the query, so there a body field can defeat an
                // exception, but not earn one.
                let is_only_in_query = matches!(several, Quantifier::All)
                    && source.is_in_body()
                    && source
                        .values_for_exception(&request.without_query())?
                        .is_empty();
                let values = match several {
                    Quantifier::Any => source.values_for_condition(request)?,
                    Quantifier::All => source.values_for_exception(request)?,
                };
                let matching = values
                    .iter()
                    .filter(|value| !value.is_empty() && any(globs, value));
                if matches!(several, Quantifier::Any)
                    && matching.count() > 1
                    && source.is_batched(request)
                {
                    return Err(Invalid::batched(source));
                }
                !is_only_in_query && several.hold(&values, |value| any(globs, value))
            }
        })
    }
}
