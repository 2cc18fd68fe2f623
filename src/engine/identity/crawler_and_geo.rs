//! Finds where a request comes from: its verified crawler, its autonomous system and its country.

use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashMap;

use super::reverse_dns::ReverseDns;
use crate::limit::Time;
use crate::policy::{Crawler, Identity, Policy};
use crate::request::{AddressSet, Request};

/// What has been learnt about crawlers' addresses. It outlives a reload, and is filled in by
/// background tasks, so that no request waits for a download or for DNS.
#[derive(Default)]
pub struct CrawlerAddresses {
    /// Each published list of addresses, by its URL.
    pub lists: ArcSwap<HashMap<String, CrawlerList>>,
    pub reverse_dns: ReverseDns,
}

/// The state of one published list.
#[derive(Clone, Default)]
pub struct CrawlerList {
    /// From the last download that succeeded.
    pub addresses: AddressSet,
    /// When that was, by the wall clock.
    pub fetched: Option<Time>,
    /// Why the latest download failed.
    pub error: Option<String>,
}

impl CrawlerAddresses {
    /// Adds the request's origin to `identity`. It does nothing in a config without visitors,
    /// `crawlers` and `geo`.
    #[inline]
    pub fn identify(
        &self,
        policy: &Policy,
        request: &Request<'_>,
        identity: &mut Identity<'_>,
        now: Time,
    ) {
        if policy.visitors.is_some() || !policy.crawlers.is_empty() || !policy.geo.0.is_empty() {
            let visitor = identity.visitor.get_or_insert_default();
            (visitor.asn, visitor.country) = policy.geo.locate(request.ip);
            visitor.crawler = self
                .verified(&policy.crawlers, request, now)
                .map(|crawler| crawler.name.clone());
        }
    }

    /// The first crawler that has both the request's User-Agent and its address.
    fn verified<'p>(
        &self,
        crawlers: &'p [Crawler],
        request: &Request<'_>,
        now: Time,
    ) -> Option<&'p Crawler> {
        let ip = request.ip;
        let is_listed = |url: &String| {
            self.lists
                .load()
                .get(url)
                .is_some_and(|list| list.addresses.contains(ip))
        };
        let has_host = |crawler: &Crawler| {
            !crawler.domains.is_empty()
                && self
                    .reverse_dns
                    .host(ip, now)
                    .is_some_and(|host| crawler.owns_host(&host))
        };
        crawlers
            .iter()
            .filter(|crawler| crawler.is_claimed_by(&request.head))
            .find(|crawler| {
                crawler.addresses.contains(ip)
                    || crawler.list_urls.iter().any(is_listed)
                    || has_host(crawler)
            })
    }

    /// Changes the state of the list at `url`.
    pub fn update_list(&self, url: &str, change: impl Fn(&mut CrawlerList)) {
        self.lists.rcu(|lists| {
            let mut lists = HashMap::clone(lists);
            change(lists.entry(url.to_owned()).or_default());
            Arc::new(lists)
        });
    }
}
