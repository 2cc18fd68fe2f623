//! Asks Sentinel which server is the primary.

use redis::aio::MultiplexedConnection;
use redis::sentinel::{Sentinel, SentinelNodeConnectionInfo};
use redis::{Client, ConnectionAddr, ErrorKind, RedisResult, TlsMode, cmd};
use tokio::time::timeout;

use super::settings::{BACKGROUND_TIMEOUT, Topology};

/// The connections to the sentinels, which are kept between queries. Each part is taken out while in use, so
/// that a failure or a timeout leaves none with a half-read connection.
#[derive(Default)]
pub struct Sentinels {
    all: Option<Sentinel>,
    one: Option<MultiplexedConnection>,
    /// Counts the failures of `one`, to choose the next.
    turn: usize,
}

impl Sentinels {
    /// Asks the sentinels for the primary. This is costly: it opens a connection to the primary for each
    /// sentinel, to check its role.
    pub async fn primary(&mut self, topology: &Topology) -> RedisResult<Client> {
        let Topology::Sentinel {
            master,
            urls,
            username,
            password,
        } = topology
        else {
            return Err((ErrorKind::InvalidClientConfig, "no sentinels").into());
        };
        let mut login = redis::RedisConnectionInfo::default();
        if let Some(username) = username {
            login = login.set_username(username);
        }
        if let Some(password) = password {
            login = login.set_password(password);
        }
        let mut node = SentinelNodeConnectionInfo::default().set_redis_connection_info(login);
        if urls.iter().any(|url| url.starts_with("rediss:")) {
            node = node.set_tls_mode(TlsMode::Secure);
        }
        let mut all = self
            .all
            .take()
            .map_or_else(|| Sentinel::build(urls.clone()), Ok)?;
        let client = timeout(
            2 * BACKGROUND_TIMEOUT,
            all.async_master_for(master, Some(&node)),
        )
        .await
        .map_err(std::io::Error::from)??;
        self.all = Some(all);
        Ok(client)
    }

    /// Whether one sentinel still names `address`. It is asked on a kept connection, so this is
    /// cheap to repeat.
    pub async fn still_names(&mut self, topology: &Topology, address: &ConnectionAddr) -> bool {
        let Topology::Sentinel { master, urls, .. } = topology else {
            return true;
        };
        let kept = self.one.take();
        let url = &urls[self.turn % urls.len()];
        let asking = async {
            let mut one = match kept {
                Some(one) => one,
                None => {
                    Client::open(url.as_str())?
                        .get_multiplexed_async_connection()
                        .await?
                }
            };
            let named: (String, u16) = cmd("SENTINEL")
                .arg("GET-MASTER-ADDR-BY-NAME")
                .arg(master)
                .query_async(&mut one)
                .await?;
            RedisResult::Ok((one, named))
        };
        let Ok(Ok((one, named))) = timeout(BACKGROUND_TIMEOUT, asking).await else {
            self.turn += 1;
            return false;
        };
        self.one = Some(one);
        match address {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                named == (host.clone(), *port)
            }
            _ => false,
        }
    }
}
