//! Finds a Cluster's nodes, and connects to them.
//!
//! The client library follows slots that move and connections that close. It does not notice a
//! primary that goes silent, and it expects each node's certificate to be for the address that the
//! node announces. Both are seen to here.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use redis::cluster::{ClusterClientBuilder, NodeAddress};
use redis::cluster_async::ClusterConnection;
use redis::io::AsyncDNSResolver;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo,
    RedisFuture, RedisResult, Value, cmd,
};

use super::settings::BACKGROUND_TIMEOUT;

/// A host and port, as a node announces them.
type Node = (String, u16);

/// What was last learnt of the Cluster.
#[derive(Clone, Default)]
pub struct Cluster {
    /// The primary of each range of slots.
    primaries: Vec<Node>,
    /// Every node, including the replicas. They are asked when the nodes in the config do not respond.
    nodes: Vec<Node>,
    aliases: Aliases,
}

/// Lets nodes that announce addresses be verified under the Cluster's name. The library takes the
/// name to verify from the host that it connects to. So each node is given that name and a made-up
/// port, which is its place in this list.
#[derive(Clone, Default)]
struct Aliases {
    name: String,
    addresses: Arc<[SocketAddr]>,
}

impl Cluster {
    pub async fn connect(&mut self, urls: &[String]) -> RedisResult<ClusterConnection> {
        let seed = self.discover(urls).await?;
        let first = urls[0].as_str().into_connection_info()?;
        self.aliases = self.find_aliases(&first).await;
        // The retries are enough to follow a slot that is moving, within a request's deadline.
        ClusterClientBuilder::new([seed])
            .tcp_settings(TcpSettings::default().set_nodelay(true))
            .connection_timeout(BACKGROUND_TIMEOUT / 2)
            .retries(4)
            .min_retry_wait(1)
            .max_retry_wait(10)
            .node_address_map(self.aliases.map())
            .async_dns_resolver(self.aliases.clone())
            .build()?
            .get_async_connection()
            .await
    }

    /// Whether some slots now have another primary than when [`Cluster::connect`] was called.
    pub async fn has_failed_over(&self, urls: &[String]) -> bool {
        let mut current = self.clone();
        current.discover(urls).await.is_ok() && current.primaries != self.primaries
    }

    /// Learns the nodes from whichever answers first, and gives that one.
    async fn discover(&mut self, urls: &[String]) -> RedisResult<ConnectionInfo> {
        let mut candidates = urls
            .iter()
            .map(|url| url.as_str().into_connection_info())
            .collect::<RedisResult<Vec<_>>>()?;
        let first = candidates
            .first()
            .ok_or((ErrorKind::InvalidClientConfig, "no nodes"))?
            .clone();
        candidates.extend(self.nodes.iter().map(|node| at(&first, node)));
        let asking = candidates
            .into_iter()
            .map(|info| ask_for_slots(info, self.aliases.clone()).boxed());
        let ((seed, mut ranges), _) = select_ok(asking).await?;
        ranges.sort();
        self.primaries = ranges
            .iter()
            .filter_map(|(_, nodes)| nodes.first().cloned())
            .collect();
        self.nodes = ranges.into_iter().flat_map(|(_, nodes)| nodes).collect();
        self.nodes.sort();
        self.nodes.dedup();
        Ok(seed)
    }

    /// Works out the aliases. There are none unless the config names a TLS server whose nodes cannot be
    /// verified by their addresses.
    async fn find_aliases(&self, first: &ConnectionInfo) -> Aliases {
        let ConnectionAddr::TcpTls { host: name, .. } = first.addr() else {
            return Aliases::default();
        };
        let address = |(host, port): &Node| Some(SocketAddr::new(host.parse().ok()?, *port));
        let addresses: Arc<[SocketAddr]> = self.nodes.iter().filter_map(address).collect();
        if addresses.is_empty() || name.parse::<IpAddr>().is_ok() {
            return Aliases::default();
        }
        let directly = addresses.iter().map(|address| {
            ask_for_slots(
                at(first, &(address.ip().to_string(), address.port())),
                Aliases::default(),
            )
            .boxed()
        });
        match select_ok(directly).await {
            Ok(_) => Aliases::default(),
            Err(_) => Aliases {
                name: name.clone(),
                addresses,
            },
        }
    }
}

/// Connection details for another node, with the scheme and credentials of `info`.
fn at(info: &ConnectionInfo, (host, port): &Node) -> ConnectionInfo {
    let mut address = info.addr().clone();
    if let ConnectionAddr::Tcp(old_host, old_port)
    | ConnectionAddr::TcpTls {
        host: old_host,
        port: old_port,
        ..
    } = &mut address
    {
        old_host.clone_from(host);
        *old_port = *port;
    }
    info.clone().set_addr(address)
}

/// Each range's first slot and its nodes, primary first.
async fn ask_for_slots(
    info: ConnectionInfo,
    aliases: Aliases,
) -> RedisResult<(ConnectionInfo, Vec<(i64, Vec<Node>)>)> {
    let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
        info.addr().clone()
    else {
        return Err((
            ErrorKind::InvalidClientConfig,
            "a Cluster is reached by TCP",
        )
            .into());
    };
    let alias = aliases.of(&host, port).map(|alias| at(&info, &alias));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(BACKGROUND_TIMEOUT / 2))
        .set_response_timeout(Some(BACKGROUND_TIMEOUT / 2))
        .set_dns_resolver(aliases);
    let client = Client::open(alias.unwrap_or_else(|| info.clone()))?;
    let mut connection = client
        .get_multiplexed_async_connection_with_config(&config)
        .await?;
    let ranges: Vec<Vec<Value>> = cmd("CLUSTER")
        .arg("SLOTS")
        .query_async(&mut connection)
        .await?;

    let node = |value: &Value| match value.as_sequence()? {
        [Value::BulkString(named), Value::Int(port), ..] if !named.is_empty() => {
            Some((String::from_utf8_lossy(named).into_owned(), *port as u16))
        }
        [_, Value::Int(port), ..] => Some((host.clone(), *port as u16)),
        _ => None,
    };
    let range = |values: &Vec<Value>| match &values[..] {
        [Value::Int(first), _, nodes @ ..] => {
            Some((*first, nodes.iter().filter_map(node).collect()))
        }
        _ => None,
    };
    Ok((info, ranges.iter().filter_map(range).collect()))
}

impl Aliases {
    fn of(&self, host: &str, port: u16) -> Option<Node> {
        let address = SocketAddr::new(host.parse().ok()?, port);
        let place = self.addresses.iter().position(|other| *other == address)?;
        Some((self.name.clone(), place as u16))
    }

    fn map(&self) -> std::collections::HashMap<NodeAddress, NodeAddress> {
        let pair = |(place, address): (usize, &SocketAddr)| {
            (
                NodeAddress::new(address.ip().to_string(), address.port()),
                NodeAddress::new(self.name.clone(), place as u16),
            )
        };
        self.addresses.iter().enumerate().map(pair).collect()
    }
}

impl AsyncDNSResolver for Aliases {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move {
            let found: Vec<SocketAddr> = match self
                .addresses
                .get(usize::from(port))
                .filter(|_| host == self.name)
            {
                Some(address) => vec![*address],
                None => tokio::net::lookup_host((host, port)).await?.collect(),
            };
            Ok(Box::new(found.into_iter()) as _)
        })
    }
}
