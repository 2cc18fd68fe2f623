//! Who the client is, behind any trusted proxies.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};
use ipnet::IpNet;
use siphasher::sip::SipHasher13;

use crate::crowd::ClientId;

/// A set of networks, searched in logarithmic time.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressSet(Vec<IpNet>);

impl AddressSet {
    pub fn new(networks: Vec<IpNet>) -> AddressSet {
        let mut merged = IpNet::aggregate(&networks);
        merged.sort_by_key(IpNet::network);
        AddressSet(merged)
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        let after = self.0.partition_point(|network| network.network() <= ip);
        after > 0 && self.0[after - 1].contains(&ip)
    }

    pub fn networks(&self) -> &[IpNet] {
        &self.0
    }
}

/// The `client_ip` settings.
#[derive(Clone, Debug)]
pub struct ClientIp {
    pub trusted: AddressSet,
    pub header: HeaderName,
    pub ipv6_prefix: u8,
}

/// How the client's address was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// The peer is no trusted proxy.
    Peer,
    /// The peer is trusted, but named no client that could be read.
    TrustedPeer,
    Header,
}

impl Default for ClientIp {
    fn default() -> ClientIp {
        ClientIp {
            trusted: AddressSet::default(),
            header: HeaderName::from_static("x-forwarded-for"),
            ipv6_prefix: 64,
        }
    }
}

impl ClientIp {
    /// Walks the forwarding header from the right, since only trusted proxies wrote that end of it.
    pub fn resolve(&self, peer: IpAddr, headers: &HeaderMap) -> (IpAddr, Via) {
        let peer = peer.to_canonical();
        if !self.trusted.contains(peer) {
            return (peer, Via::Peer);
        }
        let mut client = (peer, Via::TrustedPeer);
        let lines = headers.get_all(&self.header).iter().rev();
        // Commas split even inside quotes: a quote that a client left open must not swallow the
        // proxy's entry.
        let entries = lines
            .flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii);
        for entry in entries.filter(|entry| !entry.is_empty()) {
            let text = std::str::from_utf8(entry).ok();
            let text = if self.header == FORWARDED {
                text.and_then(forwarded_for)
            } else {
                text
            };
            let Some(address) = text.and_then(parse_address) else {
                break;
            };
            client = (address, Via::Header);
            if !self.trusted.contains(address) {
                break;
            }
        }
        client
    }

    /// The address, or for IPv6 the prefix, that counts as one client.
    pub fn client(&self, ip: IpAddr) -> IpNet {
        mask(ip, 32, self.ipv6_prefix)
    }

    /// Names the client at `ip` wherever the heaviest gives way.
    pub fn id(&self, ip: IpAddr) -> ClientId {
        let mut hasher = SipHasher13::new();
        self.client(ip).hash(&mut hasher);
        hasher.finish()
    }
}

fn forwarded_for(element: &str) -> Option<&str> {
    let mut pairs = element.split(';').filter_map(|pair| pair.split_once('='));
    let (_, value) = pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case("for"))?;
    Some(value.trim().trim_matches('"'))
}

/// Reads an address with or without brackets and a port. An IPv4-mapped address becomes IPv4.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    let bracketed = || {
        text.strip_prefix('[')?
            .strip_suffix(']')?
            .parse::<Ipv6Addr>()
            .ok()
            .map(IpAddr::V6)
    };
    let with_port = || text.parse::<SocketAddr>().ok().map(|socket| socket.ip());
    text.parse()
        .ok()
        .or_else(with_port)
        .or_else(bracketed)
        .map(|ip: IpAddr| ip.to_canonical())
}

/// Reads a CIDR block or a single address.
pub fn parse_network(text: &str) -> Option<IpNet> {
    let network = text
        .parse::<IpNet>()
        .ok()
        .or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))?;
    match network.addr().to_canonical() {
        IpAddr::V4(mapped) if network.prefix_len() >= 96 => {
            Some(mask(mapped.into(), network.prefix_len() - 96, 0))
        }
        _ => Some(network.trunc()),
    }
}

/// The network around `ip`, with the prefix length of its family.
pub fn mask(ip: IpAddr, v4_prefix: u8, v6_prefix: u8) -> IpNet {
    match ip {
        IpAddr::V4(ip) => {
            let bits = ip.to_bits() & u32::MAX.checked_shl(32 - u32::from(v4_prefix)).unwrap_or(0);
            IpNet::new_assert(Ipv4Addr::from_bits(bits).into(), v4_prefix)
        }
        IpAddr::V6(ip) => {
            let bits = ip.to_bits()
                & u128::MAX
                    .checked_shl(128 - u32::from(v6_prefix))
                    .unwrap_or(0);
            IpNet::new_assert(Ipv6Addr::from_bits(bits).into(), v6_prefix)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn client(header: &'static str, peer: &str, lines: &[&str]) -> String {
        let trusted = AddressSet::new(
            ["10.0.0.0/8", "fd00::/8"]
                .map(|text| parse_network(text).unwrap())
                .to_vec(),
        );
        let settings = ClientIp {
            trusted,
            header: HeaderName::from_static(header),
            ipv6_prefix: 64,
        };
        let headers = lines
            .iter()
            .map(|line| (settings.header.clone(), line.parse().unwrap()))
            .collect();
        settings
            .client(settings.resolve(peer.parse().unwrap(), &headers).0)
            .to_string()
    }

    #[test]
    fn the_client_is_the_rightmost_untrusted_address() {
        for (peer, lines, expected) in [
            ("10.0.0.1", &["203.0.113.7, 192.0.2.1"][..], "192.0.2.1/32"),
            (
                "10.0.0.1",
                &["203.0.113.7", "192.0.2.1, 10.9.9.9", "10.0.0.2"],
                "192.0.2.1/32",
            ),
            ("10.0.0.1", &["192.0.2.1:50001"], "192.0.2.1/32"),
            ("10.0.0.1", &[], "10.0.0.1/32"),
            ("10.0.0.1", &[""], "10.0.0.1/32"),
            ("10.0.0.1", &["192.0.2.1, unknown"], "10.0.0.1/32"),
            ("10.0.0.1", &["192.0.2.1, unknown, 10.0.0.2"], "10.0.0.2/32"),
            ("10.0.0.1", &["10.0.0.3, 10.0.0.2"], "10.0.0.3/32"),
            ("::ffff:10.0.0.1", &["::ffff:192.0.2.1"], "192.0.2.1/32"),
            ("fd00::1", &["[2001:db8:0:1::2]:443"], "2001:db8:0:1::/64"),
            ("198.51.100.1", &["192.0.2.1"], "198.51.100.1/32"),
        ] {
            assert_eq!(
                client("x-forwarded-for", peer, lines),
                expected,
                "{peer} {lines:?}"
            );
        }
    }

    #[test]
    fn reads_the_forwarded_header() {
        for (line, expected) in [
            (
                "for=203.0.113.7, proto=https;For=192.0.2.1;by=10.0.0.1",
                "192.0.2.1/32",
            ),
            ("for=\"[2001:db8::1]:4711\"", "2001:db8::/64"),
            ("for=203.0.113.7;x=\", for=192.0.2.1", "192.0.2.1/32"),
            ("for=203.0.113.7, for=_hidden", "10.0.0.1/32"),
        ] {
            assert_eq!(client("forwarded", "10.0.0.1", &[line]), expected, "{line}");
        }
    }

    #[test]
    fn a_mapped_network_is_its_ipv4_network() {
        assert_eq!(
            parse_network("::ffff:10.1.0.0/112"),
            parse_network("10.1.2.3/16")
        );
    }
}
