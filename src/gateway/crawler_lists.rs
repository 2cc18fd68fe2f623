//! Downloads the lists of addresses that crawlers publish, and keeps them in `state_dir`.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tracing::{info, warn};
use url::Url;

use crate::engine::{CrawlerAddresses, CrawlerList, EngineState};
use crate::limit::Time;
use crate::policy::Crawler;
use crate::request::AddressSet;
use crate::upstream::HttpCall;
use crate::{atomic_file, clock, config};

const REFRESH_EVERY: Duration = Duration::from_secs(12 * 3_600);
/// The pause after a failure doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LAST_RETRY: Duration = Duration::from_secs(3_600);
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_BYTES: usize = 4 << 20;
const FORMAT_VERSION: u64 = 1;

/// The file in which one list is stored.
#[derive(Serialize, Deserialize)]
struct StoredList {
    version: u64,
    /// When the list was downloaded, in seconds since the epoch.
    fetched: u64,
    networks: Vec<IpNet>,
}

pub fn urls(crawlers: &[Crawler]) -> BTreeSet<&String> {
    crawlers
        .iter()
        .flat_map(|crawler| &crawler.list_urls)
        .collect()
}

/// The URL without its query, which may hold a credential.
pub fn shown_url(url: &str) -> &str {
    url.split('?').next().unwrap_or(url)
}

/// Gives `known` exactly the lists of these crawlers. One that it lacks is read from `state_dir`.
pub fn restore(known: &CrawlerAddresses, crawlers: &[Crawler], state_dir: Option<&Path>) {
    known.lists.rcu(|running| {
        let list = |url: &String| {
            let list = running
                .get(url)
                .cloned()
                .or_else(|| read(&path_of(state_dir?, url)));
            (url.clone(), list.unwrap_or_default())
        };
        urls(crawlers)
            .into_iter()
            .map(list)
            .collect::<HashMap<_, _>>()
    });
}

/// Keeps the list at `url` fresh, until it is dropped. A failure leaves the last good list in use.
pub async fn refresh(state: Arc<EngineState>, url: String, state_dir: Option<PathBuf>) {
    let known = &state.crawlers;
    let mut retry = FIRST_RETRY;
    loop {
        let list = known.lists.load().get(&url).cloned().unwrap_or_default();
        if let Some(fetched) = list.fetched.filter(|_| list.error.is_none()) {
            let due_in = (fetched + REFRESH_EVERY).since(clock::wall_now());
            tokio::time::sleep(due_in.min(REFRESH_EVERY)).await;
        }
        let shown = shown_url(&url);
        match download(&url).await {
            Ok(addresses) => {
                let fetched = clock::wall_now();
                info!("fetched the crawler list {shown}");
                if let Some(path) = state_dir.as_deref().map(|folder| path_of(folder, &url)) {
                    let addresses = addresses.clone();
                    let saving = tokio::task::spawn_blocking(move || {
                        if let Err(error) = write(&path, &addresses, fetched) {
                            warn!("cannot store a crawler list in {}: {error}", path.display());
                        }
                    });
                    let _ = saving.await;
                }
                let new = CrawlerList {
                    addresses,
                    fetched: Some(fetched),
                    error: None,
                };
                known.update_list(&url, |list| *list = new.clone());
                retry = FIRST_RETRY;
            }
            Err(cause) => {
                if list.error.as_ref() != Some(&cause) {
                    warn!("cannot fetch the crawler list {shown}: {cause}");
                }
                known.update_list(&url, |list| list.error = Some(cause.clone()));
                tokio::time::sleep(retry).await;
                retry = LAST_RETRY.min(retry * 2);
            }
        }
    }
}

/// The error is the cause, in words.
async fn download(url: &str) -> Result<AddressSet, String> {
    let url = Url::parse(url).map_err(|error| error.to_string())?;
    let call = HttpCall {
        max_response: MAX_BYTES,
        ..HttpCall::get(TIMEOUT)
    };
    config::parse_address_list(&call.follow(url.as_str(), |_| None).await?)
}

fn path_of(state_dir: &Path, url: &str) -> PathBuf {
    let name = hex::encode(&Sha256::digest(url)[..8]);
    state_dir.join("crawlers").join(name + ".json")
}

/// `None` if the file is missing, damaged or in another format. The list is then downloaded again.
fn read(path: &Path) -> Option<CrawlerList> {
    let stored: StoredList = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
    let fetched = Time::from_micros(stored.fetched.checked_mul(1_000_000)?);
    (stored.version == FORMAT_VERSION).then(|| CrawlerList {
        addresses: AddressSet::new(stored.networks),
        fetched: Some(fetched),
        error: None,
    })
}

/// Replaces the file in one step, unless a later release has written it.
fn write(path: &Path, addresses: &AddressSet, fetched: Time) -> io::Result<()> {
    let old: serde_json::Value =
        serde_json::from_slice(&std::fs::read(path).unwrap_or_default()).unwrap_or_default();
    if old["version"].as_u64() > Some(FORMAT_VERSION) {
        return Err(io::Error::other(
            "the file is from a later Weir, and is left untouched",
        ));
    }
    let stored = StoredList {
        version: FORMAT_VERSION,
        fetched: fetched.as_secs(),
        networks: addresses.networks().copied().collect(),
    };
    std::fs::create_dir_all(path.parent().unwrap_or(path))?;
    atomic_file::write(path, &serde_json::to_vec(&stored)?)
}
