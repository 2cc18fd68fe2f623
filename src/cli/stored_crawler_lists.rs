//! Gives `explain` and `replay` the crawler lists that a gateway has stored.

use std::path::Path;

use super::output::complain;
use crate::engine::CrawlerAddresses;
use crate::gateway::{restore_crawler_lists, shown_url};
use crate::policy::Policy;

/// Reads the policy's lists from `state_dir` into `known`, and warns of each that is missing.
pub fn restore_lists(known: &CrawlerAddresses, policy: &Policy, state_dir: Option<&Path>) {
    let crawlers = &policy.crawlers;
    restore_crawler_lists(known, crawlers, state_dir);
    let lists = known.lists.load_full();
    for url in crawlers.iter().flat_map(|crawler| &crawler.list_urls) {
        if lists.get(url).is_none_or(|list| list.fetched.is_none()) {
            complain(&format!(
                "warning: `weir run` has not stored the crawler list {} for this config, so it verifies no address here",
                shown_url(url)
            ));
        }
    }
}
