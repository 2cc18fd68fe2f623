//! `weir check`.

use clap::Args;
use serde_json::{Value, json};

use super::{Failure, File, Outcome, print, print_json, show};
use crate::config::{self, Config, Diagnostics, describe_test};
use crate::engine::MaxInFlight;
use crate::limit::{Algorithm, Quota};
use crate::policy::{
    Action, AuthKind, ChallengeMode, DotDot, Limit, Login, Missing, OnStoreError, Policy, Priority,
    Reply, Route, Scope, StoreKind, Test, Unit, describe_duration, describe_numbers,
};
use crate::request::{Fold, Source};
use crate::text::{counted, grouped, row, table};
use crate::upstream::{self, Balance};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    file: File,
    /// Treat warnings as errors
    #[arg(long)]
    strict: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Outcome {
    let path = options.file.path()?;
    let mut loaded = config::load(&path).config;
    if let Ok(config) = &mut loaded
        && options.strict
        && !config.warnings.0.is_empty()
    {
        let mut warnings = std::mem::take(&mut config.warnings);
        for warning in &mut warnings.0 {
            warning.is_error = true;
        }
        loaded = Err(warnings);
    }
    if options.json {
        print_json(&as_json(&loaded))?;
        return loaded.map(drop).map_err(|_| Failure::Reported);
    }
    let config = loaded?;
    show(&config.warnings);
    let policy = &config.policy;
    let keys = policy
        .api_keys
        .as_ref()
        .filter(|keys| keys.listed)
        .map(|keys| format!(", {}", counted(keys.keys.len() as u64, "API key")));
    let (routes, limits) = (
        counted(policy.routes.len() as u64, "route"),
        counted(policy.limits.len() as u64, "limit"),
    );
    let mut text = format!(
        "{} is valid: {routes}, {limits}{}\n",
        path.display(),
        keys.unwrap_or_default()
    );
    for listener in config
        .settings
        .server
        .listeners
        .iter()
        .filter(|listener| listener.redirect_to_https)
    {
        text += &format!("\n{} redirects to HTTPS\n", listener.address);
    }
    for listener in &config.settings.server.listeners {
        if let Some(asker) = listener.decide {
            text += &format!(
                "\n{} gives decisions to: {}\n",
                listener.address,
                <&str>::from(asker)
            );
        }
    }
    if let Some(verify) = policy
        .api_keys
        .as_ref()
        .and_then(|keys| keys.verify.as_ref())
    {
        text += &format!(
            "\nother keys are verified by a service, and the result is cached for {}\n",
            describe_duration(verify.cache)
        );
    }
    if !policy.crawlers.is_empty() {
        let names: Vec<&str> = policy
            .crawlers
            .iter()
            .map(|crawler| &*crawler.name)
            .collect();
        text += &format!("\nthese crawlers are verified: {}\n", names.join(", "));
    }
    if let Some(visitors) = &policy.visitors {
        let challenged = match visitors.challenge {
            ChallengeMode::WhenBusy => "when `fair: visitor` refuses them",
            ChallengeMode::Never => "only where a route says so",
            ChallengeMode::Always => "always",
        };
        text += &format!(
            "\nvisitors get a cookie, and count as returning after {}; strangers are challenged {challenged}\n",
            describe_duration(visitors.returning_after)
        );
    }
    if let Some(days) = config.settings.usage_days {
        text += &format!("\nusage is kept for {}\n", counted(days.into(), "day"));
    }
    if let Some(acme) = &config.settings.acme {
        text += &format!(
            "\ncertificates for {} come from {}\n",
            acme.hosts.join(", "),
            acme.account.directory
        );
    }
    for (index, route) in policy.routes.iter().enumerate() {
        if policy.api_route == Some(index) {
            text += "\nthe decision API can take from these limits:\n";
            let limits = policy.limits.iter().filter(|limit| limit.budget.is_none());
            text += &table(
                "  ",
                limits.map(|limit| row![limit.name, describe_limit(limit, limit.quota(), route)]),
            );
            continue;
        }
        text += &format!("\n{}: {}\n", route.name, describe_route(route, &config));
        let rows = limits_in_order(policy, index)
            .enumerate()
            .flat_map(|(position, (_, limit))| {
                let first = row![
                    format!("{}.", position + 1),
                    limit.name,
                    describe_limit(limit, limit.quota(), route)
                ];
                [first].into_iter().chain(
                    details(limit)
                        .into_iter()
                        .map(|detail| row!["", "", detail]),
                )
            });
        text += &table("  ", rows);
    }
    print(&text)
}

fn as_json(loaded: &Result<Config, Diagnostics>) -> Value {
    let diagnostics = loaded
        .as_ref()
        .map_or_else(|diagnostics| diagnostics, |config| &config.warnings);
    let (errors, warnings): (Vec<_>, Vec<_>) = diagnostics
        .0
        .iter()
        .partition(|diagnostic| diagnostic.is_error);
    let routes = loaded.iter().flat_map(|config| {
        config.policy.routes.iter().enumerate().map(move |(index, route)| {
            let limit = |(_, limit): (usize, &Limit)| {
                json!({ "name": limit.name, "key": limit.key.to_string(), "numbers": describe_numbers(limit.quota()), "store": limit.placement.word() })
            };
            json!({ "name": route.name, "limits": limits_in_order(&config.policy, index).map(limit).collect::<Vec<_>>() })
        })
    });
    json!({ "ok": loaded.is_ok(), "errors": errors, "warnings": warnings, "routes": routes.collect::<Vec<_>>() })
}

/// The limits of the route at `route` and their indexes, in the order in which they run.
pub(super) fn limits_in_order(
    policy: &Policy,
    route: usize,
) -> impl Iterator<Item = (usize, &Limit)> {
    let limits = policy.longest_pipeline(route).limits();
    limits
        .into_iter()
        .map(|index| (index, &policy.limits[index]))
}

pub(super) fn describe_route(route: &Route, config: &Config) -> String {
    let paths: Vec<&str> = route.paths.iter().map(|path| path.text.as_str()).collect();
    let mut words = vec![paths.join(" or ")];
    if !route.regexes.is_empty() {
        words.retain(|paths| paths != "/*");
        words.push(describe_test(&Test::PathRegex(route.regexes.clone())));
    }
    words.extend(route.tests.iter().map(describe_test));
    words.extend(scope(&route.scope));
    if let Some(status) = route.deny() {
        words.push(format!("denied with {status}"));
    }
    if let Some(auth) = route.auth.map(|index| &config.policy.auth[index]) {
        words.push(match &auth.kind {
            AuthKind::Basic(basic) => format!(
                "after a password of {} ({})",
                auth.name,
                counted(basic.users.len() as u64, "user")
            ),
            AuthKind::Forward(_) => format!("after sign-on by {}", auth.name),
        });
    }
    if route.require_auth {
        words.push("needs a key or a token".to_owned());
    }
    match config.policy.challenge_mode(route) {
        ChallengeMode::Always => words.push("challenging every stranger".to_owned()),
        ChallengeMode::Never if route.challenge.is_none() => {}
        ChallengeMode::Never => words.push("never challenging".to_owned()),
        ChallengeMode::WhenBusy if route.challenge.is_none() => {}
        ChallengeMode::WhenBusy => words.push("challenging strangers when busy".to_owned()),
    }
    if route.exempt {
        words.push("exempt from all limits".to_owned());
    }
    if let Some(login) = &route.login {
        words.push(describe_login(login));
    }
    if route.priority != Priority::Normal {
        words.push(format!("{:?} priority", route.priority).to_lowercase());
    }
    if let Some(prefix) = &route.strip_prefix {
        words.push(format!("without {}", prefix.text));
    }
    if route.dot_dot == DotDot::Allow {
        words.push("with `..` allowed".to_owned());
    }
    if !route.upgrades.is_empty() {
        words.push(format!("with upgrades to {}", route.upgrades.join(" or ")));
    }
    words.extend(describe_options(route));
    if let Some(index) = route.upstream() {
        let upstream = &config.settings.upstreams[index];
        words.push(format!("to {}", upstream.name));
        words.extend(describe_upstream(upstream));
    }
    words.join(", ")
}

/// How an upstream chooses a server and shares its slots, where the config says.
fn describe_upstream(upstream: &upstream::Settings) -> Vec<String> {
    let mut words = Vec::new();
    match &upstream.balance {
        Balance::RoundRobin => {}
        Balance::LeastBusy => words.push("on its least busy server".to_owned()),
        Balance::Hash(key) => words.push(format!("on the server for its {key}")),
    }
    match (upstream.max_in_flight, &upstream.fair) {
        (Some(MaxInFlight::Fixed(most)), Some(fair)) => {
            words.push(format!("whose {most} requests at once are {fair}"))
        }
        (Some(MaxInFlight::Fixed(most)), None) => words.push(format!(
            "which takes {} at once",
            counted(most.into(), "request")
        )),
        (Some(MaxInFlight::Auto { min, max }), fair) => {
            let (min, max) = (grouped(min.into()), grouped(max.into()));
            words.push(format!(
                "whose limit Weir finds between {min} and {max} requests at once"
            ));
            words.extend(fair.as_ref().map(ToString::to_string));
        }
        (None, _) => {}
    }
    words.extend(
        (upstream.wait).map(|wait| format!("waiting up to {} for a slot", describe_duration(wait))),
    );
    words
}

fn describe_login(login: &Login) -> String {
    let places = |places: &[Source]| {
        places
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(" or ")
    };
    let mut parts = vec![match &login.after {
        Some(step) => format!(
            "a login step by the ticket of {} in {}",
            step.name,
            places(&login.account)
        ),
        None if login.account.is_empty() => "a login with one account for everyone".to_owned(),
        None => format!("a login by {}", places(&login.account)),
    }];
    if login.fold != Fold::Name {
        parts.push(login.fold.to_string());
    }
    parts.extend(scope(&login.scope));
    if !login.password.is_empty() {
        parts.push(format!(
            "that counts a repeated {} once",
            places(&login.password)
        ));
    }
    parts.extend(
        login
            .ticket
            .iter()
            .map(|ticket| format!("with a ticket in {ticket}")),
    );
    parts.join(" ")
}

/// The values of headers are left out, since one may be a secret.
fn describe_options(route: &Route) -> Vec<String> {
    let mut words = Vec::new();
    match &route.action {
        Action::Reply(Reply::Redirect { status, to }) => {
            words.push(format!("redirected with {status} to {}", to.text))
        }
        Action::Reply(Reply::Usage) => {
            words.push("responds with the caller's own limits and usage".to_owned())
        }
        Action::Reply(reply) => words.push(format!("responds with {}", reply.status())),
        Action::Allow => words.push("admitted, and not forwarded".to_owned()),
        Action::Forward(_) | Action::ServeFiles | Action::Deny(_) => {}
    }
    if let Some(files) = &route.files {
        let kind = if files.has_upstream {
            "static files"
        } else {
            "files"
        };
        words.push(format!("serves {kind} from {}", files.root.display()));
        words.extend(
            files
                .fallback
                .iter()
                .map(|file| format!("with /{} for missing ones", file.display())),
        );
    }
    if let Some(template) = &route.rewrite {
        words.push(format!("rewritten as {}", template.text));
    }
    if let Some(llm) = &route.llm {
        words.push(format!(
            "metered in tokens, with {}",
            counted(llm.prices.len() as u64, "price")
        ));
        let allowed: Vec<&str> = llm.allow.iter().map(|name| name.as_str()).collect();
        words.extend((!allowed.is_empty()).then(|| format!("allowing {}", allowed.join(" and "))));
        words.extend((!llm.ask_usage).then(|| "not asking for usage".to_owned()));
    }
    let options = &route.options;
    if let Some(most) = options.max_body {
        let buffered = if options.buffer_body { "buffered " } else { "" };
        words.push(format!(
            "with {buffered}bodies of up to {} bytes",
            grouped(most)
        ));
    }
    if options.cancel {
        words.push("cancelled when its client leaves".to_owned());
    }
    if options.compress && (route.upstream().is_some() || route.files.is_some()) {
        words.push("compressed".to_owned());
    }
    for (side, edits) in [
        ("request", &options.request_headers),
        ("response", &options.response_headers),
    ] {
        let mut names: Vec<&str> = edits.iter().map(|edit| edit.name.as_str()).collect();
        names.dedup();
        if !names.is_empty() && (side == "response" || route.upstream().is_some()) {
            words.push(format!("changing the {side}'s {}", names.join(" and ")));
        }
    }
    for (name, timeout) in [
        ("response", options.response_timeout),
        ("idle", options.idle_timeout),
    ] {
        words
            .extend(timeout.map(|timeout| {
                format!("with `timeouts.{name}` of {}", describe_duration(timeout))
            }));
    }
    words
}

pub(super) fn describe_limit(limit: &Limit, quota: &Quota, route: &Route) -> String {
    let mut text = limit.describe(quota);
    text += &match quota.algorithm {
        Algorithm::TokenBucket => format!(
            " (token bucket: {} at once, at most {} in one period)",
            quota.capacity,
            quota.capacity + quota.count
        ),
        Algorithm::SlidingWindow => " (sliding window)".to_owned(),
        Algorithm::SlidingLog if limit.budget.is_none() => " (sliding log)".to_owned(),
        Algorithm::FixedWindow => " (fixed window)".to_owned(),
        _ => String::new(),
    };
    match &route.cost.from {
        _ if limit.unit == Unit::Requests => text,
        _ if limit.unit.is_tokens()
            || route.llm.as_ref().is_some_and(|llm| !llm.prices.is_empty()) =>
        {
            format!("{text}; reserves an estimate, then charges what the response reports")
        }
        Some(header) => format!(
            "{text}; holds {}, then costs what {header} says",
            route.cost.units
        ),
        None => format!("{text}; costs {}", route.cost.units),
    }
}

fn scope(scope: &Scope) -> impl Iterator<Item = String> {
    let when = scope
        .when
        .as_ref()
        .map(|when| format!("when {}", when.text));
    when.into_iter().chain(
        scope
            .except
            .as_ref()
            .map(|except| format!("except when {}", except.text)),
    )
}

fn details(limit: &Limit) -> Vec<String> {
    let mut lines: Vec<String> = scope(&limit.scope).collect();
    let plans = limit
        .tiers
        .iter()
        .filter(|tier| tier.name.starts_with("plan "));
    lines.extend(plans.map(|tier| {
        format!(
            "{}: {}",
            tier.name,
            tier.quota
                .as_ref()
                .map_or("unlimited".to_owned(), describe_numbers)
        )
    }));
    if limit.missing == Missing::Skip && limit.budget.is_none() {
        lines.push("skipped when the request lacks the key".to_owned());
    }
    lines.extend(describe_behaviour(limit));
    lines
}

/// What a limit does beyond counting.
pub(super) fn describe_behaviour(limit: &Limit) -> Vec<String> {
    let mut lines = Vec::new();
    if limit.shadow {
        lines.push("in shadow mode: it never refuses".to_owned());
    }
    if let Some(wait) = limit.wait {
        lines.push(format!(
            "up to {} requests wait up to {}",
            wait.queue,
            describe_duration(wait.up_to)
        ));
    }
    lines.extend(limit.calendar.as_ref().map(ToString::to_string));
    if let Some(fair) = &limit.fair {
        lines.push(fair.to_string());
    }
    if let Some(percent) = limit.warn_at {
        lines.push(format!("warns at {percent}%"));
    }
    if let Some(statuses) = &limit.count_if {
        lines.push(format!("counts only responses with status {statuses}"));
    }
    if let Some(lockout) = limit.lockout {
        let [term, max] = [lockout.term, lockout.max].map(describe_duration);
        lines.push(format!("locks out for {term}, up to {max}"));
    }
    let fallback = match limit.on_store_error {
        OnStoreError::Local(None) => "each instance counts alone".to_owned(),
        OnStoreError::Local(Some(quota)) => {
            format!("each instance allows {}", describe_numbers(&quota))
        }
        OnStoreError::Open => "it admits all".to_owned(),
        OnStoreError::Closed => "it answers 503".to_owned(),
    };
    if limit.placement != StoreKind::Local {
        lines.push(format!(
            "{} in Redis; if that fails, {fallback}",
            limit.placement.word()
        ));
    }
    lines
}
