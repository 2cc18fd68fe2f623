//! Who the client is, behind any trusted proxies.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use http::{HeaderMap, HeaderName};
use ipnet::IpNet;
use siphasher::sip::SipHasher13;

use super::{Scheme, forwarded_header};
use crate::fair_cap::ClientId;

pub static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// A set of networks, searched in logarithmic time.
///
/// It is made of sorted lists, none of them empty. Sets share these lists, so a large file is in
/// memory once however many routes name it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressSet(Vec<Arc<[IpNet]>>);

impl AddressSet {
    pub fn new(networks: Vec<IpNet>) -> AddressSet {
        if networks.is_empty() {
            return AddressSet::default();
        }
        let mut merged = IpNet::aggregate(&networks);
        merged.sort_by_key(IpNet::network);
        AddressSet(vec![merged.into()])
    }

    /// The addresses of both sets. No list is copied.
    pub fn union(mut self, other: &AddressSet) -> AddressSet {
        self.0.extend_from_slice(&other.0);
        self
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|list| {
            let after = list.partition_point(|network| network.network() <= ip);
            after > 0 && list[after - 1].contains(&ip)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The number of networks.
    pub fn len(&self) -> usize {
        self.0.iter().map(|list| list.len()).sum()
    }

    pub fn networks(&self) -> impl Iterator<Item = &IpNet> {
        self.0.iter().flat_map(|list| list.iter())
    }
}

/// The `client_ip` settings.
#[derive(Clone, Debug)]
pub struct ClientIp {
    pub trusted: AddressSet,
    pub header: HeaderName,
    pub ipv6_prefix: u8,
    /// Whether trusted proxies are also believed about the host and the prefix.
    pub trust_forwarded_host: bool,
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
            trust_forwarded_host: false,
        }
    }
}

impl ClientIp {
    /// The client. Whether an address is trusted does not depend on one that it [carries](carried).
    pub fn resolve(&self, peer: IpAddr, headers: &HeaderMap) -> (IpAddr, Via) {
        let (ip, via) = self.first_untrusted(peer, headers);
        (carried(ip), via)
    }

    /// The client in the list of addresses that a proxy has put in `header`: the last one that is no trusted
    /// proxy. `None` if the list is missing, or its last entry is no address.
    pub fn listed_client(&self, header: &HeaderName, headers: &HeaderMap) -> Option<IpAddr> {
        let lines = headers.get_all(header).iter().rev();
        let entries = lines.flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
        let mut client = None;
        for address in entries.map_while(|entry| parse_address(str::from_utf8(entry).ok()?.trim()))
        {
            client = Some(carried(address));
            if !self.trusted.contains(address) {
                break;
            }
        }
        client
    }

    /// Walks the forwarding header from the right, since only trusted proxies wrote that end of it.
    fn first_untrusted(&self, peer: IpAddr, headers: &HeaderMap) -> (IpAddr, Via) {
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
            let Some(address) = std::str::from_utf8(entry)
                .ok()
                .and_then(|entry| self.address_in(entry))
            else {
                break;
            };
            client = (address, Via::Header);
            if !self.trusted.contains(address) {
                break;
            }
        }
        client
    }

    fn address_in(&self, entry: &str) -> Option<IpAddr> {
        match self.header.as_str() {
            "forwarded" => parse_address(forwarded_header::parameter(entry, "for")?),
            // It always has a port, and no brackets round an IPv6 address.
            "cloudfront-viewer-address" => parse_address(entry.rsplit_once(':')?.0),
            _ => parse_address(entry),
        }
    }

    /// The address, or for IPv6 the prefix, that counts as one client.
    pub fn client(&self, ip: IpAddr) -> IpNet {
        mask(carried(ip), 32, self.ipv6_prefix)
    }

    /// Names the client at `ip` wherever the heaviest gives way.
    pub fn id(&self, ip: IpAddr) -> ClientId {
        let mut hasher = SipHasher13::new();
        self.client(ip).hash(&mut hasher);
        hasher.finish()
    }
}

/// The client that one element of `Forwarded` names.
pub fn forwarded_for(element: &str) -> Option<IpAddr> {
    parse_address(forwarded_header::parameter(element, "for")?).map(carried)
}

/// The scheme by which a trusted proxy says that the client at `ip` has connected to it.
pub fn stated_scheme(headers: &HeaderMap, ip: IpAddr) -> Option<Scheme> {
    let stated = match headers.get(&X_FORWARDED_PROTO) {
        Some(stated) => stated.to_str().ok()?.split(',').next()?,
        None => {
            let own = forwarded_header::elements(headers)
                .find(|element| forwarded_for(element) == Some(ip));
            forwarded_header::parameter(
                own.or_else(|| forwarded_header::elements(headers).next())?,
                "proto",
            )?
        }
    };
    let is_encrypted = ["https", "wss"]
        .iter()
        .any(|word| stated.trim().eq_ignore_ascii_case(word));
    Some(if is_encrypted {
        Scheme::Https
    } else {
        Scheme::Http
    })
}

/// The IPv4 client that an IPv6 address stands for, or else the address itself. A translator or a
/// tunnel would otherwise make all its clients one, or one client many.
///
/// A private address is never taken out, since nothing from outside may pass for one.
pub fn carried(ip: IpAddr) -> IpAddr {
    let IpAddr::V6(outer) = ip else { return ip };
    let bits = outer.to_bits();
    let inner = match outer.segments() {
        // NAT64, for everyone and for local use; SIIT; and the old compatible form.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0x64, 0xff9b, 1, ..] => bits as u32,
        [0, 0, 0, 0, 0xffff | 0, 0, ..] => bits as u32,
        // 6to4 and Teredo.
        [0x2002, ..] => (bits >> 80) as u32,
        [0x2001, 0, ..] => !bits as u32,
        _ => return ip,
    };
    let inner = Ipv4Addr::from_bits(inner);
    let is_local = inner.is_private()
        || inner.is_loopback()
        || inner.is_link_local()
        || inner.octets()[0] == 0;
    if is_local { ip } else { inner.into() }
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
    IpNet::new_assert(ip, if ip.is_ipv4() { v4_prefix } else { v6_prefix }).trunc()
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
            ..ClientIp::default()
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
    fn cloudfronts_header_always_ends_in_a_port() {
        for (line, expected) in [
            ("2001:db8::7:46532", "2001:db8::/64"),
            ("2001:db8:0:1:0:0:0:7:443", "2001:db8:0:1::/64"),
            ("192.0.2.1:46532", "192.0.2.1/32"),
        ] {
            assert_eq!(
                client("cloudfront-viewer-address", "10.0.0.1", &[line]),
                expected,
                "{line}"
            );
        }
    }

    #[test]
    fn an_address_that_carries_a_public_one_is_that_client_but_has_not_its_trust() {
        for (peer, expected) in [
            ("64:ff9b::192.0.2.1", "192.0.2.1/32"),
            ("64:ff9b:1::198.51.100.2", "198.51.100.2/32"),
            ("2002:c000:201:5::1", "192.0.2.1/32"),
            ("2001:0:4136:e378:8000:63bf:3fff:fdd2", "192.0.2.45/32"),
            ("::192.0.2.1", "192.0.2.1/32"),
            ("::ffff:0:192.0.2.1", "192.0.2.1/32"),
            ("64:ff9b::10.0.0.1", "64:ff9b::/64"),
            ("::1", "::/64"),
        ] {
            assert_eq!(
                client("x-forwarded-for", peer, &["203.0.113.7"]),
                expected,
                "{peer}"
            );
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
