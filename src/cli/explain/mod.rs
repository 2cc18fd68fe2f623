//! `weir explain`: the pipeline for one request, with nothing charged.

mod body;
mod crawler_and_geo;
mod identity;
mod limits;
mod live;
mod report;
mod step;

use std::net::IpAddr;

use bytes::Bytes;
use clap::Args;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::check::describe_route;
use super::{Failure, Outcome, load};
use crate::clock;
use crate::config::{Config, TestRequest};
use crate::engine::{CrawlerAddresses, Refusal};
use crate::limit::Time;
use crate::policy::Disposition;
use crate::policy::{
    Action, Attempt, Identity, Login, LoginGuess, Pipeline, Policy, Reply, RouteAlias, Stage,
    TemplateVars,
};
use crate::request::{
    Head, Invalid, Request, Scheme, Target, parse_address, split_absolute, stated_scheme,
};
use crate::text::printable;
pub use body::read_whole_body;
use report::{Account, Explanation};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    gateway: super::admin_client::Options,
    /// Also ask the running gateway how much of each limit is used
    #[arg(long)]
    live: bool,
    /// The method [default: GET, or POST with -d]
    #[arg(short = 'X', long = "request", value_name = "METHOD")]
    method: Option<String>,
    /// A request header, written as 'Name: value'
    #[arg(short = 'H', long = "header", value_name = "HEADER")]
    headers: Vec<String>,
    /// The request body, or @FILE to read it from a file
    #[arg(short = 'd', long = "data", value_name = "BODY")]
    body: Option<String>,
    /// The address that connects to Weir
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1")]
    ip: String,

    /// A URL, or a path
    url: String,
}

pub fn run(options: &Options) -> Outcome {
    let path = options.gateway.file.path()?;
    let config = load(&path)?;
    let crawlers = CrawlerAddresses::default();
    let state_dir = crate::daemon::existing_state_dir(&config.settings, &path);
    super::stored_crawler_lists::restore_lists(&crawlers, &config.policy, state_dir.as_deref());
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
        port: port_of(&url),
        is_upload: !body.is_empty(),
    };

    let mut explanation = Explanation {
        wall: clock::wall_now(),
        ..Explanation::default()
    };
    // A bare path says nothing of the scheme.
    if options.url.starts_with("http://") && is_sent_to_https(&config, &head, peer) {
        explanation.find_client(&config.policy, &head, peer);
        explanation.status = Some(308);
        explanation.detail = Some("the listener redirects to HTTPS".to_owned());
    } else if let Err(refusal) = explanation.make(&config, &crawlers, head, peer, body.into()) {
        explanation.note_refusal(&refusal, &head);
    }
    if options.live {
        live::add_counts(&mut explanation, &options.gateway)?;
    }
    options.gateway.show(&explanation, Explanation::render)
}

/// What `explain` says of a request in a test, whose `identity` is already known. It uses no network.
pub fn for_test(
    config: &Config,
    message: &TestRequest,
    identity: &Identity<'_>,
    wall: Time,
) -> String {
    let mut explanation = Explanation {
        wall,
        ..Explanation::default()
    };
    explanation.note_names(identity);
    let mut head = message.head();
    let ip = explanation.find_origin(&config.policy, &mut head, message.peer);
    let target = Target::parse(head.path()).map_err(Refusal::from);
    let outcome = target.and_then(|target| {
        let request = Request {
            head,
            ip,
            target: &target,
            body: None,
        };
        explanation.follow(config, request, identity.clone(), message.body.clone())
    });
    if let Err(refusal) = outcome {
        explanation.note_refusal(&refusal, &head);
    }
    explanation.render()
}

fn find_pipeline<'p>(
    policy: &'p Policy,
    request: &Request<'_>,
    identity: &Identity<'_>,
) -> Result<Pipeline<'p>, Refusal> {
    policy.pipeline(request, identity)?.ok_or(Refusal::NoRoute)
}

/// The port that a URL names, or else that of its scheme.
fn port_of(url: &str) -> u16 {
    let port = url::Url::parse(url)
        .ok()
        .and_then(|url| url.port_or_known_default());
    port.unwrap_or(0)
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
    fn note_refusal(&mut self, refusal: &Refusal, head: &Head<'_>) {
        self.status = Some(refusal.status());
        self.detail = refusal.detail().map(Into::into);
        if *refusal == Refusal::Stranger && head.is_page() {
            self.status = Some(429);
            self.detail = Some("a stranger gets the challenge page".to_owned());
        }
    }

    /// Returns the client's address, and gives `head` the scheme that a trusted proxy has stated.
    fn find_origin(&mut self, policy: &Policy, head: &mut Head<'_>, peer: IpAddr) -> IpAddr {
        let ip = self.find_client(policy, head, peer);
        if policy.client_ip.trusted.contains(peer) {
            head.scheme = stated_scheme(head.headers, ip).unwrap_or(head.scheme);
        }
        ip
    }

    /// Fills it in as far as the request gets. The error is what Weir would respond with, whatever has
    /// been used.
    fn make(
        &mut self,
        config: &Config,
        crawlers: &CrawlerAddresses,
        mut head: Head<'_>,
        peer: IpAddr,
        bytes: Bytes,
    ) -> Result<(), Refusal> {
        let policy = &config.policy;
        let ip = self.find_origin(policy, &mut head, peer);
        let target = Target::parse(head.path())?;
        let request = Request {
            head,
            ip,
            target: &target,
            body: None,
        };
        let mut identity = self.identify(policy, &request)?;
        self.origin = crawler_and_geo::identify(policy, crawlers, &request, &mut identity);
        // Only the gateway has a secret that it generated, so without `secret` every cookie counts as none.
        if let Some(secret) = &config.settings.secret {
            policy.read_visitor_cookie(head.headers, secret, &mut identity, clock::wall_now);
        }
        self.follow(config, request, identity, bytes)
    }

    /// Fills in the route and the limits of a request whose sender is known. `bytes` is its body.
    fn follow(
        &mut self,
        config: &Config,
        request: Request<'_>,
        mut identity: Identity<'_>,
        bytes: Bytes,
    ) -> Result<(), Refusal> {
        let policy = &config.policy;
        let mut pipeline = find_pipeline(policy, &request, &identity)?;
        if let Disposition::NeedsSignIn(auth) = pipeline.disposition
            && !pipeline.refuses_stranger(&request, &identity)
        {
            self.assume_sign_in(policy, auth, &request, &mut identity);
            pipeline = find_pipeline(policy, &request, &identity)?;
        }
        self.route = Some(pipeline.route.name.clone());
        self.route_words = describe_route(pipeline.route, config);
        if pipeline.refuses_stranger(&request, &identity) {
            return Err(Refusal::Stranger);
        }
        let body = read_whole_body(&pipeline, &request, &identity, bytes)?;
        let request = Request {
            body: body.as_ref(),
            ..request
        };
        if pipeline.awaits_method {
            pipeline = find_pipeline(policy, &request, &identity)?;
        }
        // The method in the body may lead to a route with `auth`.
        if let Disposition::NeedsSignIn(auth) = pipeline.disposition {
            self.assume_sign_in(policy, auth, &request, &mut identity);
            pipeline = find_pipeline(policy, &request, &identity)?;
        }
        pipeline.discard_unused(&mut identity);
        self.note_destination(
            policy,
            &pipeline,
            &policy.vars(&request, &identity, Some(pipeline.found)),
        );

        let mut attempts = Vec::new();
        let mut end = Ok(());
        for stage in pipeline.stages() {
            match stage {
                Stage::Limits(..) | Stage::SignIn(_) | Stage::FindFile => {}
                Stage::CheckPrompt => pipeline.check_prompt(&request)?,
                Stage::RefuseCall(kind) => end = Err(Stage::call_refusal(kind).into()),
                Stage::RefuseBody(most) => end = Err(Invalid::too_large(most).into()),
                Stage::ReadBody(need) => body.iter().try_for_each(|body| need.check(body))?,
                Stage::Login(route, _) => {
                    let mut guesses = pipeline.guesses(&request, &identity)?.into_iter();
                    if let Some((_, login, guess)) = guesses.find(|guess| guess.0 == route) {
                        attempts.push((login, self.note_accounts(login, guess)));
                    }
                }
                Stage::AskForCredentials => end = Err(Refusal::Unauthenticated),
                Stage::Deny(status) => end = Err(Refusal::Denied(status)),
            }
        }
        self.no_attempt = pipeline.route.login.is_some() && attempts.is_empty() && end.is_ok();
        self.note_limits(
            policy,
            &pipeline,
            &policy.context(&request, &identity, pipeline.found),
            &attempts,
        )?;
        end
    }

    fn note_accounts(&mut self, login: &Login, guess: LoginGuess) -> Vec<Attempt> {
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

    fn note_destination(
        &mut self,
        policy: &Policy,
        pipeline: &Pipeline<'_>,
        vars: &TemplateVars<'_>,
    ) {
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        if let Some(template) = &pipeline.route.rewrite {
            self.rewritten = vars.rewritten(template).ok().map(text);
        }
        for alias in pipeline
            .route_aliases()
            .skip(1)
            .filter(RouteAlias::has_whole_route)
        {
            let route = policy.routes[alias.found.route].name.clone();
            match alias.method {
                Some(method) => self.other_method = Some((method.to_owned(), route)),
                None => self.onward_route = Some(route),
            }
        }
        if let Action::Reply(Reply::Redirect { to, .. }) = &pipeline.route.action {
            self.location = Some(text(vars.location(to)));
        }
    }
}
