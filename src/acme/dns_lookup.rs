//! Asks DNS where the record of a challenge belongs, and whether the name's own servers show it yet.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures_util::future::join_all;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};

const PORT: u16 = 53;
const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ALIASES: usize = 8;

/// A recursive resolver.
pub struct Resolver(SocketAddr);

impl Resolver {
    /// The one at `address`, or else the system's first.
    pub fn new(address: Option<SocketAddr>) -> Resolver {
        let of_system = || {
            let settings = std::fs::read_to_string("/etc/resolv.conf").ok()?;
            settings.lines().find_map(|line| {
                line.strip_prefix("nameserver")?
                    .trim()
                    .parse::<IpAddr>()
                    .ok()
            })
        };
        Resolver(
            address.unwrap_or_else(|| {
                (of_system().unwrap_or(Ipv4Addr::LOCALHOST.into()), PORT).into()
            }),
        )
    }

    /// The name that `name` leads to by CNAME records, which delegate a challenge to another zone.
    pub async fn follow_aliases(&self, mut name: String) -> String {
        // The name becomes an argument of the operator's program.
        let is_plain = |name: &String| {
            !name.starts_with('-')
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        };
        for _ in 0..MAX_ALIASES {
            match query(self.0, &name, TYPE::CNAME)
                .await
                .and_then(|mut names| names.pop())
                .filter(is_plain)
            {
                Some(target) => name = target,
                None => break,
            }
        }
        name
    }

    /// Whether each of the name's servers that can be reached has the TXT record, and at least one can. If no
    /// server is found, the resolver itself is asked.
    pub async fn is_published(&self, name: &str, value: &str) -> bool {
        let mut servers = self.name_servers(name).await;
        if servers.is_empty() {
            servers.push(self.0);
        }
        let responses =
            join_all(servers.iter().map(|server| query(*server, name, TYPE::TXT))).await;
        let mut responses = responses.into_iter().flatten().peekable();
        responses.peek().is_some()
            && responses.all(|values| values.iter().any(|found| found == value))
    }

    /// The addresses of the servers of the zone that `name` is in.
    async fn name_servers(&self, mut name: &str) -> Vec<SocketAddr> {
        while let Some((_, parent)) = name.split_once('.') {
            let hosts = query(self.0, name, TYPE::NS).await.unwrap_or_default();
            if !hosts.is_empty() {
                let found = join_all(hosts.into_iter().map(|host| lookup_host((host, PORT)))).await;
                return found.into_iter().flatten().flatten().collect();
            }
            name = parent;
        }
        Vec::new()
    }
}

/// The values of the records of one type that `name` has. `None` if the server does not respond. It uses TCP,
/// which has no limit on the size of a response.
async fn query(server: SocketAddr, name: &str, kind: TYPE) -> Option<Vec<String>> {
    let mut packet = Packet::new_query(fastrand::u16(..));
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    packet.questions.push(Question::new(
        Name::new(name).ok()?,
        kind.into(),
        CLASS::IN.into(),
        false,
    ));
    let request = packet.build_bytes_vec().ok()?;
    let exchange = async {
        let mut socket = TcpStream::connect(server).await?;
        socket
            .write_all(&[&(request.len() as u16).to_be_bytes(), &request[..]].concat())
            .await?;
        let mut response = vec![0; socket.read_u16().await?.into()];
        socket.read_exact(&mut response).await.map(|_| response)
    };
    let response = tokio::time::timeout(TIMEOUT, exchange).await.ok()?.ok()?;
    let records = Packet::parse(&response).ok()?.answers.into_iter();
    let own = records.filter(|record| {
        record.rdata.type_code() == kind && record.name.to_string().eq_ignore_ascii_case(name)
    });
    let values = own.filter_map(|record| match record.rdata {
        RData::TXT(text) => String::try_from(text).ok(),
        RData::NS(host) => Some(host.0.to_string()),
        RData::CNAME(target) => Some(target.0.to_string()),
        _ => None,
    });
    Some(values.collect())
}
