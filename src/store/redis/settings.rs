//! Where Redis is, and how long to wait for it.

use std::fmt;
use std::time::Duration;

use redis::IntoConnectionInfo;

/// The deadline for connecting, and for work that no request waits on.
pub(super) const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(1);

/// The `redis` section of the config.
#[derive(Clone, PartialEq, Eq)]
pub struct RedisSettings {
    pub topology: Topology,
    pub prefix: String,
    pub timeout: Duration,
}

/// How Redis is deployed: one server, Sentinel or Cluster. The URLs may hold passwords.
#[derive(Clone, PartialEq, Eq)]
pub enum Topology {
    Single(String),
    Sentinel {
        master: String,
        urls: Vec<String>,
        username: Option<String>,
        password: Option<String>,
    },
    Cluster(Vec<String>),
}

/// Shows where Redis is, without the credentials.
impl fmt::Display for RedisSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = |url: &String| {
            url.as_str()
                .into_connection_info()
                .map(|info| info.addr().to_string())
                .unwrap_or_default()
        };
        let all = |urls: &[String]| urls.iter().map(address).collect::<Vec<_>>().join(", ");
        match &self.topology {
            Topology::Single(url) => f.write_str(&address(url)),
            Topology::Sentinel { master, urls, .. } => {
                write!(f, "`{master}` through the sentinels {}", all(urls))
            }
            Topology::Cluster(urls) => write!(f, "the cluster of {}", all(urls)),
        }
    }
}

impl fmt::Debug for RedisSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
