//! `weir explain`: the plan for one request, with nothing charged.

use std::net::IpAddr;

use bytes::Bytes;
use clap::Args;
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Serialize;

use super::check::{describe_limit, describe_route, manners, pipeline};
use super::{Failure, File, Outcome, block_on, load, print, print_json};
use crate::clock;
use crate::config::Config;
use crate::engine::Refusal;
use crate::gateway::fetch_keys;
use crate::policy::{Context, Identity, Jwt, Limit, Value, describe_numbers};
use crate::request::{
    Body, Head, Invalid, MAX_BODY, Request, Source, Target, Via, parse_address, split_absolute,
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
struct Plan {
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
    #[serde(skip)]
    words: String,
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
    let headers = headers(options)?;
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
    };

    let mut plan = Plan::default();
    if let Err(refusal) = plan.make(&config, head, peer, body.into()) {
        (plan.status, plan.detail) = (Some(refusal.status()), refusal.detail().map(Into::into));
    }
    if options.json {
        print_json(&plan)
    } else {
        print(&plan.render())
    }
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

impl Plan {
    fn make(
        &mut self,
        config: &Config,
        head: Head<'_>,
        peer: IpAddr,
        body: Bytes,
    ) -> Result<(), Refusal> {
        let policy = &config.policy;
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
        let target = Target::parse(head.path())?;
        let request = Request {
            head,
            ip,
            target: &target,
            body: None,
        };
        let key = policy
            .api_keys
            .as_ref()
            .map(|keys| keys.find(&request))
            .transpose()?
            .unwrap_or_default();
        let claims = policy
            .jwt
            .as_ref()
            .map(|jwt| self.verify(jwt, &request))
            .transpose()?
            .flatten();
        let identity = Identity { key, claims };
        let mut places = policy
            .api_keys
            .iter()
            .flat_map(|keys| &keys.from)
            .filter(|_| identity.api_key().is_none() && identity.claims.is_none());
        self.unlisted_in = places
            .find(|place| matches!(place.value(&request), Ok(Some(_))))
            .map(ToString::to_string);
        [self.api_key, self.user, self.tenant, self.plan] = [
            identity.api_key(),
            identity.user(),
            identity.tenant(),
            identity.plan(),
        ]
        .map(|name| name.map(str::to_owned));

        let found = policy.route(&request, &identity)?.ok_or(Refusal::NoRoute)?;
        let route = &policy.routes[found.route];
        (self.route, self.route_words) = (Some(route.name.clone()), describe_route(route, config));
        route
            .deny
            .map_or(Ok(()), |status| Err(Refusal::Denied(status)))?;
        let context = policy.context(&request, &identity, found);
        let is_preflight = policy.is_preflight(&head);
        let is_unauthenticated =
            route.require_auth && !identity.is_authenticated() && !is_preflight;
        let reads_body =
            policy.body_need(route, &context).is_some() && !is_preflight && !is_unauthenticated;
        if reads_body && body.len() > MAX_BODY {
            return Err(Body::too_large().into());
        }
        let body = reads_body
            .then(|| Body::parse(head.headers, body))
            .transpose()?;
        let context = Context {
            request: Request {
                body: body.as_ref(),
                ..request
            },
            ..context
        };
        let login = route
            .login
            .as_ref()
            .filter(|_| !is_preflight && !is_unauthenticated);
        let login = login
            .map(|login| Ok::<_, Invalid>(login.scope.covers(&context)?.then_some(login)))
            .transpose()?
            .flatten();
        let attempt = login
            .map(|login| login.attempt(&context.request))
            .transpose()?
            .flatten();
        let context = Context {
            attempt: attempt.as_ref(),
            ..context
        };

        for (index, limit) in pipeline(route, config) {
            let excuse = match limit.budget {
                Some(budget) if login.is_some() && budget.is_for_known_clients() => {
                    Some("only for a client that has logged in before")
                }
                Some(budget) if login.is_none() || !budget.applies(attempt.is_some(), false) => {
                    Some("not for this request")
                }
                None if is_preflight && !limit.charges_preflights() => Some("not for a preflight"),
                None if is_unauthenticated && !limit.is_per_address() => {
                    Some("not for a request that gets 401")
                }
                _ => None,
            };
            let step = Step::new(config, index, limit, &context, excuse)?;
            self.limits.push(step);
        }
        if is_unauthenticated {
            Err(Refusal::Unauthenticated)
        } else {
            Ok(())
        }
    }

    fn verify(
        &mut self,
        jwt: &Jwt,
        request: &Request<'_>,
    ) -> Result<Option<std::sync::Arc<crate::policy::Claims>>, Invalid> {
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
        rows.extend(
            self.unlisted_in
                .as_ref()
                .map(|place| row!["api key", format!("the one in {place} is not listed")]),
        );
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

impl Step {
    fn new(
        config: &Config,
        index: usize,
        limit: &Limit,
        context: &Context<'_>,
        excuse: Option<&str>,
    ) -> Result<Step, Invalid> {
        let policy = &config.policy;
        let tier = &limit.tiers[policy.tier(index, context.identity)];
        let drawn = if excuse.is_some() {
            None
        } else {
            policy.draw(index, context)?
        };
        let (Some(draw), Some(quota), Some((route, _))) = (drawn, &tier.quota, context.route)
        else {
            let words = match excuse {
                Some(excuse) => excuse,
                None if tier.quota.is_none() => "unlimited for this client",
                None if !limit.scope.covers(context)? => "its conditions leave this request out",
                None => "skipped, since the request lacks its key",
            };
            return Ok(Step {
                name: limit.name.clone(),
                applies: false,
                key: None,
                numbers: None,
                units: None,
                words: words.to_owned(),
            });
        };
        let mut words = describe_limit(limit, quota, route);
        let lacks_key = limit.key.subject(context, &policy.client_ip)?.is_none();
        let notes = [
            (!tier.name.is_empty(), tier.name.as_str()),
            (lacks_key, "by address, since the request lacks the key"),
        ];
        notes
            .iter()
            .filter(|(holds, _)| *holds)
            .for_each(|(_, note)| words += &format!("; {note}"));
        manners(limit)
            .iter()
            .for_each(|note| words += &format!("; {note}"));
        Ok(Step {
            name: limit.name.clone(),
            applies: true,
            key: Some(draw.subject.to_string()),
            numbers: Some(describe_numbers(quota)),
            units: Some(if limit.by_cost { route.cost.units } else { 1 }),
            words,
        })
    }
}
