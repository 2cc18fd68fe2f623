//! Reads a route's `login`.

use std::time::Duration;

use super::conditions::{self, Owner};
use super::did_you_mean::suggest;
use super::keywords::Mode;
use super::limits::{self, DeclaredLimit};
use super::yaml_entry::{Entry, Fields};
use super::{limit_keys, response_matchers, schema};
use crate::limit::{Algorithm, Lockout, Quota};
use crate::policy::{
    Budget, EarlierStep, Limit, Login, MissingAccount, Part, ResponseTest, Route, Statuses,
    StoreKind,
};
use crate::request::{Fold, Source};
use crate::units::parse_rate;

const PLACES: [&str; 8] = [
    "json.NAME",
    "form.NAME",
    "basic_auth",
    "query.NAME",
    "header.NAME",
    "cookie.NAME",
    "graphql.NAME",
    "bearer",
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
    let account = fields.get("account").map(|entry| account(entry, route));
    let missing = fields.word("missing");
    add_budgets(&fields, name, missing, file, limits);

    let mut password = fields.get("password").map(places).unwrap_or_default();
    let is_account = |place: &Source| {
        *place != Source::BasicAuth && account.iter().flatten().any(|other| other == place)
    };
    if let Some(entry) = fields
        .get("password")
        .filter(|_| password.iter().all(is_account) && !password.is_empty())
    {
        entry.reject(
            "this is where the account is, so every guess would look like a repeat",
            "write where the password is",
        );
    }
    if fields.get("after").is_some() {
        fields.forbid(
            &["password"],
            "with `after`, since a code that was wrong a moment ago can be right now",
        );
    } else if account
        .as_ref()
        .is_some_and(|places| *places == [Source::BasicAuth])
    {
        password.push(Source::BasicAuth);
    }
    let gateway_errors = ResponseTest {
        status: Some(Statuses(vec![502..=504])),
        ..ResponseTest::default()
    };
    let ignore = fields
        .get("ignore")
        .and_then(response_matchers::read)
        .unwrap_or(gateway_errors);
    let scope = conditions::scope(&fields, Owner::Limit);
    let remember = fields.get("remember").and_then(Entry::flag);
    let ticket = fields.get("ticket").and_then(response_matchers::field);
    let fold = fields
        .get("fold")
        .and_then(limit_keys::fold)
        .unwrap_or(Fold::Name);
    let success = fields.get("success").and_then(response_matchers::success)?;
    let account = account?;
    Some(Login {
        name: name.to_owned(),
        // One shared password says nothing of who knows another.
        realm: if account.is_empty() {
            format!("{realm}\n{name}")
        } else {
            realm.to_owned()
        },
        account,
        password,
        fold,
        success,
        ignore,
        ticket,
        after: None,
        scope,
        remember,
        confirm: fields.get("confirm").and_then(response_matchers::field),
        shadow: fields.word("mode") == Some(Mode::Shadow),
        missing,
        budgets: Vec::new(),
    })
}

/// The login that counts the wrong passwords of a `basic` entry in `auth`. It adds the default budgets to
/// `limits`, and they belong to no route.
pub fn of_basic_auth<'a>(
    entry: Entry<'a>,
    name: &str,
    file: &Fields<'a>,
    limits: &mut Vec<DeclaredLimit<'a>>,
) -> Login {
    let (name, first) = (format!("auth.{name}"), limits.len());
    add_budgets(&entry.as_section(&schema::LOGIN), &name, None, file, limits);
    for budget in &mut limits[first..] {
        budget.routes = Some(Vec::new());
    }
    let status = |status| ResponseTest {
        status: Some(Statuses(vec![status..=status])),
        ..ResponseTest::default()
    };
    Login {
        realm: name.clone(),
        name,
        account: vec![Source::BasicAuth],
        password: vec![Source::BasicAuth],
        fold: Fold::Name,
        success: status(200),
        ignore: status(503),
        ticket: None,
        after: None,
        scope: Default::default(),
        remember: None,
        confirm: None,
        shadow: false,
        missing: None,
        budgets: Vec::new(),
    }
}

fn account(entry: Entry<'_>, route: &Fields<'_>) -> Vec<Source> {
    let places = if entry.is_one_of(&["none"]) {
        Vec::new()
    } else {
        places(entry)
    };
    let calls = places
        .iter()
        .filter(|place| matches!(place, Source::Graphql(_)))
        .count();
    if calls > 0 && calls < places.len() {
        entry.reject(
            "`graphql` cannot be combined with other places",
            "give each kind of login a route of its own",
        );
    }
    let is_valid = entry.is_one_of(&["none"]) || !places.is_empty();
    if is_valid && calls == 0 && places != [Source::BasicAuth] && !route.mentions("methods") {
        route.entry.reject(
            "a login route needs `methods`",
            "add `methods: POST`, so that the form can still be fetched",
        );
    }
    places
}

fn places(entry: Entry<'_>) -> Vec<Source> {
    entry.each(
        |item| match conditions::source(item, &item.text()?, &PLACES)? {
            // Many backends let a field in the body win over one in the query.
            Source::Query(name) => Some(Source::Form(name)),
            place => Some(place),
        },
    )
}

fn add_budgets<'a>(
    fields: &Fields<'a>,
    name: &str,
    missing: Option<MissingAccount>,
    file: &Fields<'a>,
    limits: &mut Vec<DeclaredLimit<'a>>,
) {
    if file.mentions("redis") && !file.mentions("secret") {
        fields.entry.reject(
            "a login with Redis needs `secret`",
            "add `secret: \"${WEIR_SECRET}\"`, the same on every instance",
        );
    }
    let lockout = fields.get("lockout").map_or(Some(LOCKOUT), limits::lockout);
    for (budget, field, default) in Budget::ALL {
        let Some(quota) = budget_quota(fields.get(field), default) else {
            if let Some(off) = fields
                .get(field)
                .filter(|_| budget == Budget::Ip && missing == Some(MissingAccount::Ip))
            {
                off.reject(
                    "`missing: ip` counts against `per_ip`, which is off",
                    "give `per_ip` a rate",
                );
            }
            continue;
        };
        let (key, missing) = budget.key();
        let mut limit = Limit::new(format!("{name}.{field}"), key, quota, StoreKind::Local);
        limit.budget = Some(budget);
        limit.missing = missing;
        limit.lockout = lockout.filter(|_| matches!(budget, Budget::Ip | Budget::AccountIp));
        let algorithm = Some(Algorithm::SlidingLog);
        limits::read_enforcement(&mut limit, fields, algorithm, file);
        let mut declared = limits
            .iter()
            .take_while(|other| other.limit.budget.is_none());
        if declared.any(|other| other.limit.name == limit.name) {
            fields.entry.reject(
                format!(
                    "this login's budget `{}` has the same name as a limit",
                    limit.name
                ),
                "rename one",
            );
        }
        limits.push(DeclaredLimit {
            limit,
            fields: *fields,
            algorithm,
            routes: Some(vec![name.to_owned()]),
        });
    }
}

fn budget_quota(entry: Option<Entry<'_>>, default: &str) -> Option<Quota> {
    match entry {
        Some(entry) if entry.is_off() => None,
        Some(entry) => limits::quota(entry, None, Some(Algorithm::SlidingLog)),
        None => parse_rate(default)
            .ok()
            .and_then(|rate| Quota::sliding_log(rate.count, rate.period?).ok()),
    }
}

/// Joins each login that has `after` to the step before it, whose accounts it shares. Then has each
/// login's budgets fold as it does.
pub fn link_steps(routes: &mut [(&mut Route, Entry<'_>)], limits: &mut [DeclaredLimit<'_>]) {
    for index in 0..routes.len() {
        let Some(fields) = routes[index].1.member("login") else {
            continue;
        };
        let earlier = fields
            .member("after")
            .and_then(|after| earlier_step(after, &routes[index].0.name, routes));
        let Some(login) = &mut routes[index].0.login else {
            continue;
        };
        if let Some((step, realm, fold)) = earlier {
            login.after = Some(step);
            login.realm = realm;
            if fields.member("fold").is_none() {
                login.fold = fold;
            }
        }
        if let Some(account) = fields
            .member("account")
            .filter(|_| login.after.is_some() && login.account.is_empty())
        {
            account.reject(
                "a step with `after` needs its ticket here",
                "write where the request has the ticket, such as `json.mfa_token`",
            );
        }
        // Plain folding is left out of the key, as it is of the stored counts' identities.
        let own = limits.iter_mut().filter(|declared| {
            declared.routes.as_deref() == Some(std::slice::from_ref(&login.name))
        });
        for declared in own.filter(|declared| declared.limit.key.parts.contains(&Part::Account)) {
            declared.limit.key.fold = Some(login.fold).filter(|fold| *fold != Fold::Name);
        }
    }
}

/// The login step that `after` names, with that step's realm and its way of folding names.
fn earlier_step(
    after: Entry<'_>,
    own: &str,
    routes: &[(&mut Route, Entry<'_>)],
) -> Option<(EarlierStep, String, Fold)> {
    let name = after.text()?;
    let others = || {
        routes
            .iter()
            .filter(|(route, entry)| route.name != own && entry.member("login").is_some())
    };
    let Some((route, _)) = others().find(|(route, _)| route.name == name) else {
        return after.error(
            format!("no other login route is named `{name}`"),
            suggest(&name, others().map(|(route, _)| route.name.as_str())),
        );
    };
    let login = route.login.as_ref()?;
    let Some(ticket) = login.ticket.clone() else {
        return after.error(
            format!("the login `{name}` hands out no ticket"),
            "add `ticket` to that login, such as `ticket: json.mfa_token`",
        );
    };
    Some((
        EarlierStep { name, ticket },
        login.realm.clone(),
        login.fold,
    ))
}
