//! Reads a route's `login`.

use std::time::Duration;

use super::conditions::{self, Owner};
use super::entry::{Entry, Fields};
use super::limits::{self, DeclaredLimit};
use super::schema;
use super::words::{Mode, Nameless};
use crate::limit::{Algorithm, Lockout, Quota};
use crate::policy::{AnswerTest, Budget, Glob, Limit, Login, Placement, Statuses};
use crate::request::Source;
use crate::units::parse_rate;

const PLACES: [&str; 6] = [
    "json.NAME",
    "form.NAME",
    "basic_auth",
    "query.NAME",
    "header.NAME",
    "cookie.NAME",
];
const LOCKOUT: Lockout = Lockout {
    term: Duration::from_secs(15 * 60),
    max: Duration::from_secs(86_400),
};

/// Adds the login's budgets to `limits`. The route is given their indexes once all limits are in
/// order.
pub fn read<'a>(
    route: &Fields<'a>,
    name: &str,
    realm: &str,
    file: &Fields<'a>,
    limits: &mut Vec<DeclaredLimit<'a>>,
) -> Option<Login> {
    let fields = route.section("login", &schema::LOGIN)?;
    let account = fields
        .get("account")
        .map(|entry| entry.each(|item| conditions::source(item, &item.text()?, &PLACES)));
    let allow_nameless = fields.word("missing") == Some(Nameless::Ip);
    if account
        .as_ref()
        .is_some_and(|places| *places != [Source::BasicAuth])
        && !route.mentions("methods")
    {
        route.entry.reject(
            "a login route needs `methods`",
            "add `methods: POST`, so that the form can still be fetched",
        );
    }
    if account
        .as_ref()
        .is_some_and(|places| *places == [Source::BasicAuth])
        && fields.get("missing").is_none()
    {
        fields.entry.warn(
            "a request without credentials gets 400, so a browser is never asked for them",
            "write `missing: ip` to let the application send its 401, or `missing: reject` to keep this",
        );
    }
    if file.mentions("redis") && !file.mentions("secret") {
        fields.entry.reject(
            "a login with Redis needs `secret`",
            "add `secret: \"${WEIR_SECRET}\"`, the same on every instance",
        );
    }
    // Many backends let a field in the body win over one in the query.
    let in_either = |place| {
        if let Source::Query(name) = place {
            Source::Form(name)
        } else {
            place
        }
    };
    let account = account.map(|places| places.into_iter().map(in_either).collect());
    let lockout = fields.get("lockout").map_or(Some(LOCKOUT), limits::lockout);
    for (budget, field, default) in Budget::ALL {
        let Some(quota) = budget_quota(fields.get(field), default) else {
            if let Some(off) = fields
                .get(field)
                .filter(|_| budget == Budget::Ip && allow_nameless)
            {
                off.reject(
                    "`missing: ip` counts against `per_ip`",
                    "give `per_ip` a rate",
                );
            }
            continue;
        };
        let (key, missing) = budget.key();
        let mut limit = Limit::new(format!("{name}.{field}"), key, quota, Placement::Local);
        limit.budget = Some(budget);
        limit.missing = missing;
        limit.lockout = lockout.filter(|_| matches!(budget, Budget::Ip | Budget::AccountIp));
        let algorithm = Some(Algorithm::SlidingLog);
        limits::read_enforcement(&mut limit, &fields, algorithm, file);
        if limits
            .iter()
            .take_while(|other| other.limit.budget.is_none())
            .any(|other| other.limit.name == limit.name)
        {
            fields.entry.reject(
                format!(
                    "this login's budget `{}` has the name of a limit",
                    limit.name
                ),
                "rename one",
            );
        }
        limits.push(DeclaredLimit {
            limit,
            fields,
            algorithm,
            routes: Some(vec![name.to_owned()]),
        });
    }
    let gateway_errors = AnswerTest {
        status: Some(Statuses(vec![502..=504])),
        ..AnswerTest::default()
    };
    let ignore = fields
        .get("ignore")
        .and_then(answer_test)
        .unwrap_or(gateway_errors);
    let scope = conditions::scope(&fields, Owner::Limit);
    let remember = fields.flag("remember", true);
    let success = fields.get("success").and_then(success)?;
    Some(Login {
        account: account?,
        success,
        ignore,
        scope,
        remember,
        shadow: fields.word("mode") == Some(Mode::Shadow),
        allow_nameless,
        budgets: Vec::new(),
        realm: realm.to_owned(),
    })
}

fn budget_quota(entry: Option<Entry<'_>>, default: &str) -> Option<Quota> {
    match entry {
        Some(entry) if entry.is_one_of(&["off", "false"]) => None,
        Some(entry) => limits::quota(entry, None, Some(Algorithm::SlidingLog)),
        None => parse_rate(default)
            .ok()
            .and_then(|rate| Quota::sliding_log(rate.count, rate.period?).ok()),
    }
}

fn success(entry: Entry<'_>) -> Option<AnswerTest> {
    let test = answer_test(entry)?;
    let redirects = test
        .status
        .as_ref()
        .is_some_and(|statuses| (300..400).any(|status| statuses.contains(status)));
    if redirects && test.cookies.is_empty() && test.headers.is_empty() {
        entry.warn(
            "many applications redirect after a wrong password too",
            "add the `cookie` or `header` that only a right password gets",
        );
    }
    Some(test)
}

fn answer_test(entry: Entry<'_>) -> Option<AnswerTest> {
    let fields = entry.fields(&schema::ANSWER)?;
    if entry.pairs().is_empty() {
        return entry.error(
            "this tests nothing",
            "give it a `status`, a `header` or a `cookie`",
        );
    }
    let values = |entry: Entry<'_>| entry.each(|item| Some(Glob::any_case(&item.text()?)));
    let headers = match fields.get("header") {
        Some(map) if map.is_map() && map.pairs().is_empty() => {
            return map.error("this names no header", "");
        }
        Some(map) if map.is_map() => map
            .pairs()
            .into_iter()
            .filter_map(|(name, value)| Some((name.header_name(&name.text()?)?, values(value))))
            .collect(),
        Some(names) => {
            names.each(|name| Some((name.header_name(&name.text()?)?, vec![Glob::any_case("*")])))
        }
        None => Vec::new(),
    };
    let cookies = fields
        .get("cookie")
        .map(|names| names.each(|name| Some(Glob::exact_case(&name.text()?))));
    Some(AnswerTest {
        status: fields.get("status").map(limits::statuses),
        headers,
        cookies: cookies.unwrap_or_default(),
    })
}
