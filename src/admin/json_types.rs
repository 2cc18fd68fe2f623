//! The API's JSON, shared with the commands that call it. `openapi.json` describes it, and times
//! are RFC 3339.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use crate::history::Event;
pub use crate::store::usage::Counts;
pub use crate::telemetry::{TopReport, TopRow};

/// The body of `reset`, `block` and `unblock`, and the query of `why`. One of the first five names
/// the client.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub ip: Option<String>,
    pub api_key: Option<String>,
    pub tenant: Option<String>,
    pub user: Option<String>,
    pub account: Option<String>,
    pub limit: Option<String>,
    /// For `why` and `reset`: one value for each part of the limit's key, or an allowance's `id`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub key: Vec<String>,
    /// For `why`: the plan in the client's token, and the units that its request needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub units: Option<String>,
    #[serde(rename = "for")]
    pub span: Option<String>,
    pub reason: Option<String>,
    /// For `grant`, one of these three.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unlimited: bool,
}

impl Order {
    /// The fields that can name a client.
    pub fn names(&self) -> [(&'static str, &Option<String>); 5] {
        [
            ("ip", &self.ip),
            ("api_key", &self.api_key),
            ("tenant", &self.tenant),
            ("user", &self.user),
            ("account", &self.account),
        ]
    }

    /// The client, as the command line names it.
    pub fn flag(&self) -> Option<String> {
        let mut names = self.names().into_iter();
        names.find_map(|(kind, name)| Some(client_flag(kind, name.as_ref()?)))
    }
}

/// The flag that names a client on the command line, such as `--api-key acme-ci`.
pub fn client_flag(kind: &str, name: &str) -> String {
    format!(
        "--{} {}",
        kind.replace('_', "-"),
        crate::text::shell_word(name)
    )
}

/// The query of `top`.
#[derive(Deserialize)]
pub struct TopQuery {
    pub by: Option<String>,
}

/// The query of `blocks`.
#[derive(Deserialize)]
pub struct BlocksQuery {
    /// An address or a network. Only the blocks that cover it are listed, the narrowest first.
    pub covering: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Addresses {
    pub addresses: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Events {
    /// The end of the span that was read.
    pub until: String,
    /// Oldest first.
    pub events: Vec<Event>,
    /// Whether the span has older events, for which the response had no room.
    pub has_older: bool,
}

/// The query of `usage`. Dates are in UTC, and `to` is included.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    pub by: Option<String>,
    pub from: Option<String>,
    pub to: Option<String>,
    pub daily: Option<String>,
    pub api_key: Option<String>,
    pub tenant: Option<String>,
    pub user: Option<String>,
}

/// The header of a `usage` response whose totals are known to be too low. It says for which days.
pub const USAGE_INCOMPLETE: &str = "Weir-Usage-Incomplete";

/// A row has the columns that the query's `by` names. One that has no value is null.
#[derive(Deserialize)]
pub struct UsageRow {
    pub day: Option<String>,
    pub tenant: Option<String>,
    pub api_key: Option<String>,
    pub user: Option<String>,
    pub route: Option<String>,
    pub model: Option<String>,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Serialize, Deserialize)]
pub struct Grant {
    pub who: String,
    pub limit: String,
    pub numbers: String,
    pub reason: Option<String>,
    pub until: String,
}

#[derive(Serialize, Deserialize)]
pub struct Grants {
    pub grants: Vec<Grant>,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub started: String,
    pub connections: i64,
    pub config: ConfigStatus,
    pub store: StoreStatus,
    pub upstreams: Vec<UpstreamStatus>,
    #[serde(default)]
    pub crawlers: Vec<CrawlerStatus>,
    pub limits: Vec<LimitStatus>,
    pub logins: Vec<LoginStatus>,
    #[serde(default)]
    pub certificates: Vec<CertificateStatus>,
    /// What is wrong with the disk and the logs, in words.
    #[serde(default)]
    pub problems: Vec<String>,
    /// How often each cap has been reached since the start, for those that have.
    #[serde(default)]
    pub caps_reached: BTreeMap<String, u64>,
    /// The flood that is going on, with the fields of a `flood_began` event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flood: Option<serde_json::Value>,
    /// What became of challenges since the start, if the config has visitors.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub challenges: Option<BTreeMap<String, u64>>,
}

#[derive(Serialize, Deserialize)]
pub struct ConfigStatus {
    pub version: String,
    pub file: Option<String>,
    pub loaded: String,
    pub needs_restart: Vec<String>,
    pub last_reload: Option<Reloaded>,
}

#[derive(Serialize, Deserialize)]
pub struct Reloaded {
    pub ok: bool,
    pub at: String,
    /// The config that is serving afterwards.
    pub version: String,
    pub needs_restart: Vec<String>,
    /// Errors and warnings, as `weir check` shows them.
    pub diagnostics: String,
}

#[derive(Serialize, Deserialize)]
pub struct StoreStatus {
    /// `memory` or `redis`.
    pub kind: String,
    pub address: Option<String>,
    /// Set during an outage.
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub name: String,
    pub servers: Vec<ServerStatus>,
    /// Set if it has `max_in_flight`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity: Option<CapacityStatus>,
}

/// An upstream's slots on this instance.
#[derive(Serialize, Deserialize)]
pub struct CapacityStatus {
    pub auto: bool,
    pub limit: u32,
    pub in_flight: u32,
    pub waiting: usize,
    /// Whether a request has been refused a slot in the last 30 seconds.
    pub short: bool,
    /// What the limit is and why, in words.
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub struct ServerStatus {
    pub server: String,
    pub healthy: bool,
    #[serde(default)]
    pub in_flight: u32,
    /// `None` for a name that has no address yet.
    #[serde(default)]
    pub weight: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct CertificateStatus {
    pub hosts: Vec<String>,
    /// `file` or `acme`.
    pub source: String,
    /// `None` while there is no certificate yet.
    pub expires: Option<String>,
    /// `valid`, `pending`, `expiring`, `failing` or `expired`.
    #[serde(default)]
    pub state: String,
    /// What is wrong with it, or with obtaining or storing it.
    pub error: Option<String>,
}

/// The counts are this instance's, since it started.
#[derive(Serialize, Deserialize)]
pub struct LimitStatus {
    pub name: String,
    pub key: String,
    pub numbers: String,
    pub store: String,
    pub shadow: bool,
    pub keys: usize,
    /// If it is fair, the key that it is divided by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fair: Option<String>,
    pub allowed: u64,
    /// For a shadow limit, those that it would have refused.
    pub refused: u64,
}

#[derive(Serialize, Deserialize)]
pub struct LoginStatus {
    pub route: String,
    pub successes: u64,
    pub failures: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Why {
    pub who: String,
    pub block: Option<Block>,
    pub limits: Vec<Usage>,
    /// Set while Redis is down, when shared limits show this instance's own counts.
    pub store_error: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_refusal: Option<LastRefusal>,
    /// The upstreams that have refused requests for lack of slots in the last 30 seconds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub short_upstreams: Vec<String>,
    /// The routes with `challenge: always`, which refuse a stranger even if every limit is open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub challenged_routes: Vec<String>,
}

/// The last time that this instance gave the client a 429.
#[derive(Serialize, Deserialize)]
pub struct LastRefusal {
    pub at: String,
    pub limit: String,
    pub key: String,
}

#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub limit: String,
    /// Whose allowance it is.
    pub key: String,
    pub numbers: String,
    pub shadow: bool,
    pub used: u64,
    pub left: u64,
    /// Set if one more unit would be refused now.
    pub retry_after_ms: Option<u64>,
    pub locked_until: Option<String>,
    /// Whether that is because the client is over its fair share.
    #[serde(default)]
    pub fair_share: bool,
    /// Set if `numbers` are those of a grant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granted_until: Option<String>,
    /// Names the allowance as a `key` of its limit. With `fair_share`, it names only this client's share.
    #[serde(default)]
    pub id: String,
    /// If it refuses: the command that ends that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lift: Option<String>,
    /// Set if `lift` is a grant. A reset would then not help, or would give away a quota that was sold.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grant: Option<AdvisedGrant>,
}

/// The grant that would end a refusal.
#[derive(Serialize, Deserialize)]
pub struct AdvisedGrant {
    /// A kind of client, a space and a name, as in the list of grants.
    pub who: String,
    /// A rate, or `unlimited`.
    pub rate: String,
    #[serde(rename = "for")]
    pub span: String,
}

#[derive(Serialize, Deserialize)]
pub struct Reset {
    pub who: String,
    pub limits: Vec<String>,
    /// For each limit in which the client's count is not its alone: whose count was reset.
    #[serde(default)]
    pub shared: std::collections::BTreeMap<String, String>,
    #[serde(default)]
    pub still_refusing: Vec<Usage>,
}

#[derive(Serialize, Deserialize)]
pub struct Block {
    pub who: String,
    pub reason: Option<String>,
    pub until: String,
    /// Set in the response to a new block whose name may be mistyped, and to `unblock` if a wider block remains.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Blocks {
    pub blocks: Vec<Block>,
    pub lockouts: Vec<Usage>,
}

/// One source of a crawler's addresses.
#[derive(Serialize, Deserialize)]
pub struct CrawlerStatus {
    pub name: String,
    /// A list's URL, `config` or `reverse_dns`.
    pub source: String,
    pub networks: usize,
    /// When the list that is in use was downloaded.
    pub fetched: Option<String>,
    /// Why the latest download failed.
    pub error: Option<String>,
}
