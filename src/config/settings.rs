//! Everything in the file that is not policy.

use std::path::PathBuf;
use std::time::Duration;

use tracing::Level;

use super::keywords::{LogFormat, LogLevel, QuotaHeaders};
use super::network::{self, Admin};
use super::yaml_entry::{Entry, Fields};
use super::{acme, schema, templates, upstreams, visitors};
use crate::engine::Capacity;
use crate::policy::{Glob, Policy, Secret};
use crate::proxy::{self, Dialect};
use crate::request::ClientIp;
use crate::server::{self, Timeouts};
use crate::store::RedisSettings;
use crate::telemetry::{self, Access};
use crate::units::parse_size;
use crate::upstream;

/// Each module's own settings, and those of the process.
#[derive(Debug)]
pub struct Settings {
    pub server: server::Settings,
    pub acme: Option<crate::acme::Settings>,
    pub upstreams: Vec<upstream::Settings>,
    pub response: proxy::Settings,
    pub redis: Option<RedisSettings>,
    pub log: telemetry::Settings,
    pub admin: Option<Admin>,
    pub webhook: Option<crate::history::Webhook>,
    pub secret: Option<Secret>,
    /// The folder that the file names. A running gateway has its default folder here too.
    pub state_dir: Option<PathBuf>,
    pub state_choice: StateChoice,
    /// How long usage is kept, if it is.
    pub usage_days: Option<u32>,
    pub threads: Option<usize>,
}

/// What a config says about `state_dir`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StateChoice {
    Named,
    Off,
    /// It names none, but has something that must survive a restart. The folder is chosen and made
    /// only when a gateway starts.
    Default,
    /// It names none, and needs none.
    Unneeded,
}

impl Settings {
    /// Takes over the folder of the `running` settings, since a reload cannot change it. Says
    /// whether these settings asked for another.
    pub fn keep_state_dir(&mut self, running: &Settings) -> bool {
        let differs = match (self.state_choice, running.state_choice) {
            // This reload has opened the first folder.
            (StateChoice::Default, StateChoice::Unneeded) => return false,
            (StateChoice::Default | StateChoice::Unneeded, StateChoice::Default) => false,
            (StateChoice::Default, _) => true,
            _ => self.state_dir != running.state_dir,
        };
        self.state_dir.clone_from(&running.state_dir);
        self.state_choice = running.state_choice;
        differs
    }

    /// Whether the heaviest clients, the history and events are kept. Only these two settings can use them.
    pub fn keeps_history(&self) -> bool {
        self.admin.is_some() || self.webhook.is_some()
    }

    /// What the engine must know of the upstreams.
    pub fn capacities(&self) -> Vec<Capacity> {
        self.upstreams
            .iter()
            .map(upstream::Settings::capacity)
            .collect()
    }
}

pub fn read(file: &Fields<'_>, client_ip: &ClientIp) -> Settings {
    let timeouts = file.section("timeouts", &schema::TIMEOUTS);
    let timeout = |name, seconds| {
        let default = Duration::from_secs(seconds);
        timeouts.map_or(default, |timeouts| timeouts.duration(name, default))
    };
    let count = |name, most| file.count(name, 1, most).map(|count| count as usize);
    let listeners = file
        .get("listen")
        .map(|entry| network::listeners(entry, client_ip))
        .unwrap_or_default();
    let (state_choice, state_dir) = state_dir(file);
    Settings {
        acme: acme::read(file, &listeners),
        server: server::Settings {
            listeners,
            timeouts: Timeouts {
                header: timeout("header", 10),
                body: timeout("body", 60),
                idle: timeout("idle", 75),
                drain: timeout("drain", 30),
            },
            max_connections: count("max_connections", 100_000_000).unwrap_or(50_000),
            max_connections_per_ip: file.count("max_connections_per_ip", 1, 100_000_000),
            max_buffered: file
                .get("max_buffered")
                .and_then(max_buffered)
                .unwrap_or(256 << 20),
            pace_refusals: file.flag("pace_refusals", true),
            client_ip: client_ip.clone(),
        },
        upstreams: file
            .get("upstreams")
            .map(upstreams::read)
            .unwrap_or_default(),
        admin: file.get("admin").and_then(network::admin),
        webhook: super::events::read(file),
        redis: file.get("redis").and_then(network::redis),
        secret: file.get("secret").and_then(secret),
        state_dir,
        state_choice,
        response: response(file),
        usage_days: super::metering::usage_days(file),
        threads: count("threads", 1_024),
        log: log(file.section("log", &schema::LOG)),
    }
}

fn state_dir(file: &Fields<'_>) -> (StateChoice, Option<PathBuf>) {
    let Some(entry) = file.get("state_dir") else {
        return (StateChoice::Unneeded, None);
    };
    if !entry.is_off() {
        return (
            StateChoice::Named,
            entry.private_path("the state directory"),
        );
    }
    let is_on = |name: &&str| {
        file.get(name)
            .is_some_and(|entry| !entry.is_one_of(&["false", "no", "off"]))
    };
    if let Some(name) = ["usage", "acme"].into_iter().find(is_on)
        && !file.mentions("redis")
    {
        entry.reject(
            format!("`{name}` has nowhere to keep its data"),
            "name a directory here, or add `redis`",
        );
    }
    (StateChoice::Off, None)
}

/// Asks for the default `state_dir` if a restart would otherwise lose something that matters: the
/// counts of a limit by the day or longer, a login's lockouts and known clients, usage, events that
/// wait for a webhook, or the secret that signs visitors' cookies.
pub fn choose_default_state_dir(settings: &mut Settings, policy: &Policy) {
    const DAY_IN_MICROS: u64 = 86_400_000_000;
    let tiers = policy.limits.iter().flat_map(|limit| &limit.tiers);
    let has_long_limit = tiers
        .filter_map(|tier| tier.quota)
        .any(|quota| quota.period >= DAY_IN_MICROS);
    let has_login = policy.limits.iter().any(|limit| limit.budget.is_some())
        || policy.routes.iter().any(|route| route.login.is_some());
    let has_crawler_list = policy
        .crawlers
        .iter()
        .any(|crawler| !crawler.list_urls.is_empty());
    if settings.state_choice == StateChoice::Unneeded
        && (has_long_limit
            || has_crawler_list
            || has_login
            || policy.visitors.is_some()
            || settings.webhook.is_some()
            || settings.usage_days.is_some())
    {
        settings.state_choice = StateChoice::Default;
    }
}

fn max_buffered(entry: Entry<'_>) -> Option<usize> {
    match entry.parse("a size", parse_size)? {
        ..0x10_0000 => entry.error(
            "this is too little memory for even one slow download",
            "write at least `1MiB`",
        ),
        bytes => Some(bytes.min(isize::MAX as u64) as usize),
    }
}

fn secret(entry: Entry<'_>) -> Option<Secret> {
    let text = entry.secret()?;
    if text.len() < 16 {
        entry.warn(
            "a short secret can be guessed, and device cookies forged",
            "make one with `openssl rand -hex 32`",
        );
    }
    Some(Secret::new(&text))
}

fn response(file: &Fields<'_>) -> proxy::Settings {
    let fields = file.section("response", &schema::RESPONSE);
    let get = |name| fields.and_then(|fields| fields.get(name));
    let dialect = |item: Entry<'_>| match item.word()? {
        QuotaHeaders::Ietf => Some(Dialect::Ietf),
        QuotaHeaders::Openai => Some(Dialect::OpenAi),
        QuotaHeaders::Legacy => Some(Dialect::Legacy),
        QuotaHeaders::XRateLimit => Some(Dialect::XRateLimit),
        QuotaHeaders::None if get("headers")?.list().len() > 1 => {
            item.error("`none` stands alone", "remove `none` or the others")
        }
        QuotaHeaders::None => None,
    };
    proxy::Settings {
        dialects: get("headers").map_or(vec![Dialect::Ietf], |headers| headers.each(dialect)),
        retry_jitter: get("retry_jitter")
            .filter(|jitter| !jitter.is_one_of(&["0", "0s"]))
            .and_then(Entry::duration)
            .unwrap_or_default(),
        pages: get("pages").map(templates::pages).unwrap_or_default(),
        challenge_page: visitors::challenge_page(file),
        // These two depend on the routes.
        headers: Vec::new(),
        max_spilled: 0,
    }
}

pub fn cors_origins(file: &Fields<'_>) -> Vec<Glob> {
    let origin = |text: &str| match text.trim_end_matches('/').split_once("://") {
        Some((_, host)) if !host.contains('/') => Ok(Glob::any_case(text.trim_end_matches('/'))),
        None if text == "*" => Ok(Glob::any_case(text)),
        _ => Err("write a scheme and a host, as `https://app.example.com`"),
    };
    let origins = file
        .get("response")
        .and_then(|response| response.member("cors_origins"));
    origins
        .map(Entry::list)
        .unwrap_or_default()
        .into_iter()
        .filter_map(|item| item.parse("an origin", origin))
        .collect()
}

fn log(fields: Option<Fields<'_>>) -> telemetry::Settings {
    let get = |name| fields.and_then(|fields| fields.get(name));
    let level = match get("level").and_then(Entry::word) {
        Some(LogLevel::Error) => Level::ERROR,
        Some(LogLevel::Warn) => Level::WARN,
        Some(LogLevel::Info) | None => Level::INFO,
        Some(LogLevel::Debug) => Level::DEBUG,
    };
    let access = match get("access") {
        // YAML 1.1 tools write `off` as `false`.
        Some(entry) if entry.is_one_of(&["false"]) => Access::Off,
        entry => entry.and_then(Entry::word).unwrap_or(Access::Refused),
    };
    telemetry::Settings {
        level,
        json: get("format").and_then(Entry::word) == Some(LogFormat::Json),
        access,
        file: get("file").and_then(|entry| entry.private_path("the log")),
    }
}
