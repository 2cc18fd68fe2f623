//! `weir explain`: the plan for one request, with nothing charged.

use std::net::IpAddr;

use bytes::Bytes;
use clap::Args;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Serialize;

use super::check::{describe_limit, describe_route, manners, pipeline};
use super::{Failure, File, Outcome, block_on, load, print, print_json};
use crate::clock;
use crate::config::Config;
use crate::engine::Refusal;
use crate::gateway::{fetch_keys, verify_key};
use crate::policy::{
    Attempt, BodyNeed, Claims, Context, Credential, Facts, Guess, Identity, Jwt, Limit, Login,
    Plan, Policy, Reply, Skip, Stage, Treatment, Value, describe_numbers,
};
use crate::request::{
    Body, Head, Invalid, MAX_BODY, Request, Scheme, Source, Target, Via, parse_address,
    split_absolute, stated_scheme,
};
use crate::text::{printable, row, table};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    file: File,
    /// The method [default: GET, or POST with -d]
    #[arg(short = 'X', long = "request", value_name = "METHOD")]
    method: Option<String>,
    /// A header, as 'Name: value'
    #[arg(short = 'H', long = "header", value_name = "HEADER")]
    headers: Vec<String>,
    /// The body, or @FILE
    #[arg(short = 'd', long = "data", value_name = "BODY")]
    body: Option<String>,
    /// The address that connects to Weir
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1")]
    ip: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// A URL, or a path
    url: String,
}

#[derive(Default, Serialize)]
struct Explanation {
    client: String,
    client_reason: String,
    api_key: Option<String>,
    user: Option<String>,
    tenant: Option<String>,
    plan: Option<String>,
    /// Where the request has something that is no listed key.
    #[serde(skip)]
    unlisted_in: Option<String>,
    /// Why a bearer token gave no identity.
    token_error: Option<String>,
    route: Option<String>,
    #[serde(skip)]
    route_words: String,
    /// The path and query that a `rewrite` gives, and the route whose guards then apply too.
    #[serde(skip_serializing_if = "Option::is_none")]
    rewritten: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    onward_route: Option<String>,
    /// Where a `redirect` leads.
    #[serde(skip_serializing_if = "Option::is_none")]
    location: Option<String>,
    /// The method that the request asks to be taken for, and the route that it has then.
    #[serde(skip_serializing_if = "Option::is_none")]
    other_method: Option<(String, String)>,
    /// The accounts that a login counts against.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    accounts: Vec<Account>,
    /// Set if the route has a login, and the request is no attempt at it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    no_attempt: bool,
    limits: Vec<Step>,
    /// Set if Weir would answer, whatever has been used.
    status: Option<u16>,
    detail: Option<String>,
}

#[derive(Serialize)]
struct Step {
    name: String,
    applies: bool,
    key: Option<String>,
    numbers: Option<String>,
    units: Option<u64>,
    /// Set if the limit is fair.
    #[serde(skip_serializing_if = "Option::is_none")]
    fair: Option<Share>,
    #[serde(skip)]
    words: String,
}

#[derive(Serialize)]
struct Account {
    name: String,
    reason: String,
}

/// As whom a request shares a limit.
#[derive(Serialize)]
struct Share {
    client: String,
    weight: u64,
}

pub fn run(options: &Options) -> Outcome {
    let config = load(&options.file.path()?)?;
    let peer = parse_address(&options.ip)
        .ok_or_else(|| format!("--ip: `{}` is not an address", printable(&options.ip)))?;
    let body = match options
        .body
        .as_deref()
        .map(|body| (body, body.strip_prefix('@')))
    {
        Some((_, Some(path))) => {
            std::fs::read(path).map_err(|error| format!("cannot read {path}: {error}"))?
        }
        body => body.map_or("", |(body, _)| body).into(),
    };
    let mut headers = headers(options)?;
    if !body.is_empty() {
        headers.entry(CONTENT_LENGTH).or_insert(body.len().into());
    }
    let url = options.url.split('#').next().unwrap_or_default();
    let url = if url.starts_with('/') {
        format!("http://localhost{url}")
    } else if url.contains("://") {
        url.to_owned()
    } else {
        format!("http://{url}")
    };
    let (authority, target) = split_absolute(url.as_bytes())
        .ok_or_else(|| "the URL must start with http://, https:// or /".to_owned())?;
    let target = if target.starts_with(b"?") {
        [b"/", target].concat()
    } else {
        target.to_vec()
    };
    let method = options
        .method
        .as_deref()
        .unwrap_or(if options.body.is_some() {
            "POST"
        } else {
            "GET"
        })
        .to_ascii_uppercase();
    let head = Head {
        method: &method,
        target: &target,
        authority: headers.get(HOST).map_or(authority, HeaderValue::as_bytes),
        headers: &headers,
        scheme: if url.to_ascii_lowercase().starts_with("https") {
            Scheme::Https
        } else {
            Scheme::Http
        },
        is_upload: !body.is_empty(),
    };

    let mut explanation = Explanation::default();
    // A bare path says nothing of the scheme.
    if options.url.starts_with("http://") && is_sent_to_https(&config, &head, peer) {
        explanation.find_client(&config.policy, &head, peer);
        explanation.status = Some(308);
        explanation.detail = Some("the listener redirects to HTTPS".to_owned());
    } else if let Err(refusal) = explanation.make(&config, head, peer, body.into()) {
        explanation.status = Some(refusal.status());
        explanation.detail = refusal.detail().map(Into::into);
    }
    if options.json {
        print_json(&explanation)
    } else {
        print(&explanation.render())
    }
}

/// Whether each listener that could take a plain request would redirect it.
fn is_sent_to_https(config: &Config, head: &Head<'_>, peer: IpAddr) -> bool {
    let client_ip = &config.policy.client_ip;
    let stated = stated_scheme(head.headers, client_ip.resolve(peer, head.headers).0)
        .filter(|_| client_ip.trusted.contains(peer));
    let mut plain = config
        .settings
        .server
        .listeners
        .iter()
        .filter(|listener| !listener.is_tls())
        .peekable();
    stated != Some(Scheme::Https)
        && plain.peek().is_some()
        && plain.all(|listener| listener.redirect_to_https)
}

fn headers(options: &Options) -> Result<HeaderMap, Failure> {
    let parse = |line: &String| {
        let (name, value) = line.split_once(':')?;
        Some((
            name.trim().parse::<HeaderName>().ok()?,
            value.trim().parse::<HeaderValue>().ok()?,
        ))
    };
    let headers: Option<HeaderMap> = options.headers.iter().map(parse).collect();
    let mut headers = headers.ok_or_else(|| "-H: write a header as 'Name: value'".to_owned())?;
    if options.body.is_some() {
        headers
            .entry(CONTENT_TYPE)
            .or_insert(HeaderValue::from_static(
                "application/x-www-form-urlencoded",
            ));
    }
    Ok(headers)
}

impl Explanation {
    /// Fills it in as far as the request gets. The error is what Weir would answer, whatever has
    /// been used.
    fn make(
        &mut self,
        config: &Config,
        mut head: Head<'_>,
        peer: IpAddr,
        bytes: Bytes,
    ) -> Result<(), Refusal> {
        let policy = &config.policy;
        let ip = self.find_client(policy, &head, peer);
        if policy.client_ip.trusted.contains(peer) {
            head.scheme = stated_scheme(head.headers, ip).unwrap_or(head.scheme);
        }
        let target = Target::parse(head.path())?;
        let request = Request {
            head,
            ip,
            target: &target,
            body: None,
        };
        let mut identity = self.identify(policy, &request)?;
        let mut plan = policy.plan(&request, &identity)?.ok_or(Refusal::NoRoute)?;
        self.route = Some(plan.route.name.clone());
        self.route_words = describe_route(plan.route, config);
        let mut body = read_body(&plan, &head, bytes.clone())?;
        if plan.llm().is_some() {
            let mut reader = crate::request::PromptReader::default();
            reader.feed(&bytes);
            body.get_or_insert_default().prompt = Some(Box::new(reader.prompt));
        }
        let request = Request {
            body: body.as_ref(),
            ..request
        };
        if plan.awaits_method {
            plan = policy.plan(&request, &identity)?.ok_or(Refusal::NoRoute)?;
        }
        plan.discard_unused(&mut identity);
        self.note_destination(
            policy,
            &plan,
            &policy.facts(&request, &identity, Some(plan.found)),
        );

        let mut attempts = None;
        let mut end = Ok(());
        for stage in plan.stages() {
            match stage {
                Stage::Limits(..) => {}
                Stage::RefuseBody(most) => end = Err(Invalid::too_large(most).into()),
                Stage::ReadBody(need) => body.iter().try_for_each(|body| need.check(body))?,
                Stage::Login(login) => {
                    attempts = plan
                        .guess(&request, &identity)?
                        .map(|guess| self.note_accounts(login, guess))
                }
                Stage::AskForCredentials => end = Err(Refusal::Unauthenticated),
                Stage::Deny(status) => end = Err(Refusal::Denied(status)),
            }
        }
        self.no_attempt = plan.route.login.is_some() && attempts.is_none() && end.is_ok();
        self.note_limits(
            policy,
            &plan,
            &policy.context(&request, &identity, plan.found),
            attempts.as_deref(),
        )?;
        end
    }

    /// `attempts` is `None` if the request is no attempt at a login.
    fn note_limits(
        &mut self,
        policy: &Policy,
        plan: &Plan<'_>,
        context: &Context<'_>,
        attempts: Option<&[Attempt]>,
    ) -> Result<(), Invalid> {
        let met = plan.limits();
        let mut indexes: Vec<usize> = pipeline(policy, plan.found.route)
            .map(|(index, _)| index)
            .collect();
        let of_aliases: Vec<usize> = met
            .iter()
            .copied()
            .filter(|index| !indexes.contains(index))
            .collect();
        indexes.extend(of_aliases);
        for index in indexes {
            let limit = &policy.limits[index];
            if let Some(excuse) = excuse(plan, limit, met.contains(&index), attempts) {
                self.limits.push(Step::skipped(limit, excuse));
                continue;
            }
            // It has a line for each allowance that some guise or account draws on.
            let mut contexts = Vec::new();
            for guise in plan.guises() {
                if policy.routes[guise.found.route]
                    .limits()
                    .any(|own| own == index)
                {
                    contexts.push(policy.context(
                        &guise.of(&context.request),
                        context.identity,
                        guise.found,
                    ));
                }
            }
            contexts.extend(
                attempts
                    .iter()
                    .copied()
                    .flatten()
                    .filter(|_| limit.budget.is_some())
                    .map(|attempt| Context {
                        attempt: Some(attempt),
                        ..*context
                    }),
            );
            if contexts.is_empty() {
                contexts.push(*context);
            }
            let mut steps = contexts
                .iter()
                .map(|context| Step::new(policy, plan, index, context))
                .collect::<Result<Vec<_>, _>>()?;
            if steps.iter().any(|step| step.applies) {
                steps.retain(|step| step.applies);
            }
            steps.dedup_by(|one, other| one.key == other.key);
            self.limits.extend(steps);
        }
        Ok(())
    }

    fn note_accounts(&mut self, login: &Login, guess: Guess) -> Vec<Attempt> {
        let mut attempts = Vec::new();
        for name in guess.names {
            let mut attempt = Attempt::new(&name.text, login.fold);
            let mut reason = format!("from {}", name.place);
            if let Some(step) = &login.after {
                attempt = Attempt::new(b"(the-ticket's-account)", login.fold);
                reason = format!(
                    "whichever {} gave the ticket in {} to",
                    step.name, name.place
                );
            } else if attempt.folded.as_bytes() != name.text {
                reason += &format!(
                    ", which has `{}`, {}",
                    String::from_utf8_lossy(&name.text),
                    login.fold
                );
            }
            self.accounts.push(Account {
                name: attempt.folded.clone(),
                reason,
            });
            attempts.push(attempt);
        }
        attempts
    }

    fn note_destination(&mut self, policy: &Policy, plan: &Plan<'_>, facts: &Facts<'_>) {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        if let Some(template) = &plan.route.rewrite {
            self.rewritten = facts.rewritten(template).ok().map(text);
        }
        for guise in plan.guises().skip(1) {
            let route = policy.routes[guise.found.route].name.clone();
            match guise.method {
                Some(method) => self.other_method = Some((method.to_owned(), route)),
                None => self.onward_route = Some(route),
            }
        }
        if let Some(Reply::Redirect { to, .. }) = &plan.route.reply {
            self.location = Some(text(facts.location(to)));
        }
    }

    fn find_client(&mut self, policy: &Policy, head: &Head<'_>, peer: IpAddr) -> IpAddr {
        let (ip, via) = policy.client_ip.resolve(peer, head.headers);
        let header = &policy.client_ip.header;
        self.client = Value::Network(policy.client_ip.client(ip)).to_string();
        self.client_reason = match via {
            Via::Peer if head.headers.contains_key(header) => {
                format!("the peer; {header} is ignored, since the peer is no trusted proxy")
            }
            Via::Peer => "the peer".to_owned(),
            Via::TrustedPeer => {
                format!("the peer, a trusted proxy that named no client in {header}")
            }
            Via::Header => format!("from {header}, since the peer {peer} is a trusted proxy"),
        };
        ip
    }

    fn identify<'p>(
        &mut self,
        policy: &'p Policy,
        request: &Request<'_>,
    ) -> Result<Identity<'p>, Invalid> {
        let mut identity = Identity::default();
        if let Some(keys) = &policy.api_keys {
            let wall = clock::wall(clock::now());
            identity.key = keys.find(request, wall)?;
            for (verify, sha256) in keys.verify.iter().cycle().zip(keys.unlisted(request)?) {
                if identity.listed().is_none() {
                    let verdict = block_on(verify_key(verify.clone(), sha256)).unwrap_or(Ok(None));
                    let key = verdict.map_err(|cause| {
                        Invalid::new(503, format!("the API key cannot be checked: {cause}"))
                    })?;
                    identity.key = key
                        .filter(|key| !key.has_expired(wall))
                        .map(Credential::Verified)
                        .unwrap_or_default();
                }
            }
        }
        if let Some(jwt) = &policy.jwt {
            identity.claims = self.verify(jwt, request)?;
        }
        if identity.api_key().is_none() && identity.claims.is_none() {
            let mut places = policy.api_keys.iter().flat_map(|keys| &keys.from);
            let filled = places.find(|place| matches!(place.value(request), Ok(Some(_))));
            self.unlisted_in = filled.map(ToString::to_string);
        }
        self.api_key = identity.api_key().map(str::to_owned);
        self.user = identity.user().map(str::to_owned);
        self.tenant = identity.tenant().map(str::to_owned);
        self.plan = identity.plan().map(str::to_owned);
        Ok(identity)
    }

    fn verify(
        &mut self,
        jwt: &Jwt,
        request: &Request<'_>,
    ) -> Result<Option<std::sync::Arc<Claims>>, Invalid> {
        let Some(token) = Source::Bearer.value(request)? else {
            return Ok(None);
        };
        let keys = jwt.url.as_ref().map_or(Some(jwt.keys.clone()), |url| {
            block_on(fetch_keys(url)).ok().flatten()
        });
        let claims = keys
            .ok_or_else(|| "the JWKS could not be fetched".to_owned())
            .and_then(|keys| {
                jwt.inspect(&token, &keys, clock::now())
                    .and_then(|token| token.verify())
                    .map_err(|rejection| rejection.to_string())
            });
        Ok(claims
            .map_err(|cause| self.token_error = Some(cause))
            .ok()
            .map(Into::into))
    }

    fn render(&self) -> String {
        let names = [
            ("key", &self.api_key),
            ("user", &self.user),
            ("tenant", &self.tenant),
            ("plan", &self.plan),
        ];
        let names: Vec<String> = names
            .iter()
            .filter_map(|(what, name)| Some(format!("{what} {}", name.as_ref()?)))
            .collect();
        let mut rows = vec![
            row![
                "client",
                format!("{} ({})", self.client, self.client_reason)
            ],
            row![
                "identity",
                if names.is_empty() {
                    "none".to_owned()
                } else {
                    names.join(", ")
                }
            ],
        ];
        rows.extend(self.unlisted_in.as_ref().map(|place| {
            row![
                "api key",
                format!("the one in {place} is not listed, or has expired")
            ]
        }));
        rows.extend(
            self.token_error
                .as_ref()
                .map(|cause| row!["token", format!("not accepted: {cause}")]),
        );
        rows.extend(
            self.route
                .as_ref()
                .map(|name| row!["route", format!("{name}: {}", self.route_words)]),
        );
        rows.extend(
            self.rewritten
                .as_ref()
                .map(|target| row!["rewritten", target]),
        );
        rows.extend(self.onward_route.as_ref().map(|name| {
            row![
                "also route",
                format!("{name}: its guards apply, since it has that path")
            ]
        }));
        if let Some((method, route)) = &self.other_method {
            rows.push(row![
                "also method",
                format!("{method}, by its override: the guards of {route} apply to that too")
            ]);
        }
        rows.extend(
            self.accounts
                .iter()
                .map(|account| row!["account", format!("{} ({})", account.name, account.reason)]),
        );
        if self.no_attempt {
            rows.push(row![
                "account",
                "none, since the request is no attempt to log in"
            ]);
        }
        rows.extend(self.location.as_ref().map(|url| row!["location", url]));
        rows.extend(
            self.status
                .zip(self.detail.as_ref())
                .map(|(status, detail)| row!["answer", format!("{status}: {detail}")]),
        );
        let steps = self.limits.iter().enumerate().map(|(position, step)| {
            row![
                format!("{}.", position + 1),
                step.name,
                step.key.as_deref().unwrap_or("-"),
                step.words
            ]
        });
        let limits = if self.limits.is_empty() {
            "\nNo limit applies.\n".to_owned()
        } else {
            format!("\nlimits, in order:\n{}", table("  ", steps))
        };
        table("", rows) + &limits
    }
}

/// `None` unless the plan reads it.
fn read_body(plan: &Plan<'_>, head: &Head<'_>, bytes: Bytes) -> Result<Option<Body>, Invalid> {
    if !plan
        .stages()
        .iter()
        .any(|stage| matches!(stage, Stage::ReadBody(need) if *need > BodyNeed::Unread))
    {
        return Ok(None);
    }
    if bytes.len() <= MAX_BODY {
        return Ok(Some(Body::new(head.headers, bytes, None)));
    }
    let (start, rest) = bytes.split_at(MAX_BODY);
    for mut lookout in plan.lookouts(head.headers) {
        lookout
            .begin(start)
            .and_then(|()| lookout.feed(rest))
            .map_err(|detail| Invalid::new(400, detail))?;
    }
    Ok(Some(Body::new(
        head.headers,
        bytes.slice(..MAX_BODY),
        Some(Body::too_large()),
    )))
}

/// Why one of the route's limits is not asked at all. `is_met` says whether the plan has it.
fn excuse(
    plan: &Plan<'_>,
    limit: &Limit,
    is_met: bool,
    attempts: Option<&[Attempt]>,
) -> Option<&'static str> {
    let is_known = false;
    match (limit.budget, attempts) {
        (Some(budget), Some(_)) if budget.is_for_known_clients() => {
            Some("only for a client that has logged in before")
        }
        (Some(budget), Some(attempts)) if budget.applies(!attempts.is_empty(), is_known) => None,
        (Some(_), _) => Some("not for this request"),
        (None, _) if is_met => None,
        (None, _) => Some(match plan.treatment {
            Treatment::Preflight => "not for a preflight",
            Treatment::Unauthenticated => "not for a request that gets 401",
            Treatment::TooLarge(_) => "not for a request that gets 413",
            Treatment::Ordinary | Treatment::Denied(_) => describe_skip(Skip::OutOfScope),
        }),
    }
}

fn describe_skip(skip: Skip) -> &'static str {
    match skip {
        Skip::Unlimited => "unlimited for this client",
        Skip::OutOfScope => "its conditions leave this request out",
        Skip::LacksKey => "skipped, since the request lacks its key",
        Skip::Unreadable => "skipped, since it is in shadow and cannot read the request",
    }
}

impl Step {
    fn new(
        policy: &Policy,
        plan: &Plan<'_>,
        index: usize,
        context: &Context<'_>,
    ) -> Result<Step, Invalid> {
        let limit = &policy.limits[index];
        let draw = match policy.draw(index, context)? {
            Ok(draw) => draw,
            Err(skip) => return Ok(Step::skipped(limit, describe_skip(skip))),
        };
        let tier = &limit.tiers[draw.tier];
        let stated = context
            .identity
            .listed()
            .and_then(|key| key.stated.iter().find(|(name, _)| *name == limit.name));
        let quota = &match stated.map(|(_, numbers)| limit.quota_for(numbers)) {
            Some(Ok(None)) => return Ok(Step::skipped(limit, describe_skip(Skip::Unlimited))),
            Some(Ok(Some(own))) => own,
            Some(Err(_)) | None => tier.quota.unwrap_or(*limit.quota()),
        };
        let mut units = limit.unit.of(plan.estimate(&context.request).0);
        let mut words = vec![describe_limit(limit, quota, plan.route)];
        if !tier.name.is_empty() {
            words.push(tier.name.clone());
        }
        if plan.llm().is_some() && limit.unit != crate::policy::Unit::Requests {
            units = units.min(quota.capacity);
            words.push(format!("this request holds {units}"));
        }
        let ends = policy.window_ends(
            limit,
            quota,
            &draw.subject,
            context.identity,
            clock::wall(clock::now()),
        );
        if ends[0] > 0 {
            words.push(format!(
                "its window turns at {}",
                clock::format(
                    crate::limit::Time::from_micros(u64::from(ends[0]) * 1_000_000),
                    0
                )
            ));
        }
        if draw.lacks_key {
            words.push("by address, since the request lacks the key".to_owned());
        }
        words.extend(draw.others.iter().map(|other| format!("also for {other}")));
        words.extend(manners(limit));
        let fair = limit.fair.as_ref().map(|fair| Share {
            client: fair.client(context, &policy.client_ip).to_string(),
            weight: fair.weight(context.identity),
        });
        if let Some(Share { client, weight }) = &fair {
            words.push(format!(
                "this request shares as {client}, with weight {weight}"
            ));
        }
        Ok(Step {
            name: limit.name.clone(),
            applies: true,
            key: Some(draw.subject.to_string()),
            numbers: Some(describe_numbers(quota)),
            units: Some(units),
            fair,
            words: words.join("; "),
        })
    }

    fn skipped(limit: &Limit, why: &str) -> Step {
        Step {
            name: limit.name.clone(),
            applies: false,
            key: None,
            numbers: None,
            units: None,
            fair: None,
            words: why.to_owned(),
        }
    }
}
