//! The part of `explain` that says where a request comes from.

use serde::Serialize;

use crate::clock;
use crate::engine::CrawlerAddresses;
use crate::gateway::check_host;
use crate::policy::{Identity, Policy};
use crate::request::Request;

#[derive(Serialize)]
pub struct Origin {
    class: &'static str,
    crawler: Option<String>,
    /// The crawler whose User-Agent the request has, if its address is not that crawler's.
    unverified_crawler: Option<String>,
    asn: Option<u32>,
    country: Option<String>,
}

/// Adds the request's origin to `identity`. Unlike a gateway, it waits for reverse DNS.
pub fn identify(
    policy: &Policy,
    known: &CrawlerAddresses,
    request: &Request<'_>,
    identity: &mut Identity<'_>,
) -> Option<Origin> {
    let now = clock::now();
    known.identify(policy, request, identity, now);
    if let Some(ip) = known.reverse_dns.next(now) {
        known
            .reverse_dns
            .record(ip, check_host(ip, &policy.crawlers), now);
        known.identify(policy, request, identity, now);
    }
    let claimed = policy
        .crawlers
        .iter()
        .find(|crawler| crawler.is_claimed_by(&request.head));
    identity.visitor.is_some().then(|| Origin {
        class: identity.class().into(),
        crawler: identity.crawler().map(str::to_owned),
        unverified_crawler: claimed
            .filter(|_| identity.crawler().is_none())
            .map(|crawler| crawler.name.to_string()),
        asn: identity.asn(),
        country: identity.country().map(str::to_owned),
    })
}

impl Origin {
    pub fn describe(&self) -> String {
        let facts = [
            Some(format!("class {}", self.class)),
            self.crawler.as_ref().map(|name| format!("crawler {name}")),
            self.unverified_crawler
                .as_ref()
                .map(|name| format!("not at an address of the crawler {name}")),
            self.asn.map(|number| format!("AS{number}")),
            self.country.as_ref().map(|code| format!("country {code}")),
        ];
        facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}
