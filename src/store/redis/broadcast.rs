//! How operators' blocks and resets reach every instance: a hash in Redis, with a version that each instance
//! polls.
//!
//! Redis may lose the hash, and an instance may miss any number of changes. So blocks are merged in both
//! directions, and the later record for each client wins. A reset is a notice, which each instance acts on
//! once.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use redis::cmd;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::connection::RedisLink;
use super::ids::Ids;
use super::{Unavailable, script};
use crate::limit::Time;
use crate::store::{Blocked, Blocks, ClientRule};

/// How long a reset stays in the hash, for instances that have not seen it.
const NOTICE_LASTS: Duration = Duration::from_secs(600);
/// The hash's time to live, which exceeds the longest block. Its records are removed as they expire.
const BROADCAST_TTL: Duration = Duration::from_secs(367 * 86_400);

/// Publishes this instance's blocks and resets through Redis, and polls for those of other instances.
pub struct Broadcast {
    link: Arc<RedisLink>,
    ids: Ids,
    seen: tokio::sync::Mutex<Seen>,
    /// Whether this instance has blocks that may not be in Redis yet.
    has_unpublished: AtomicBool,
}

/// The value of one field of the hash. It is stored as JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Record {
    Block(ClientRule),
    /// `until` is in microseconds since the epoch.
    Notice {
        body: Value,
        until: u64,
    },
}

/// What this instance saw when it last read the hash.
#[derive(Default)]
struct Seen {
    has_looked: bool,
    version: Option<String>,
    /// The fields of the notices.
    notices: HashSet<String>,
}

/// The contents of the hash at one moment.
#[derive(Default)]
struct Contents {
    blocks: HashMap<Blocked, ClientRule>,
    /// The body of each notice, by its field.
    notices: HashMap<String, Value>,
    /// The fields whose records have run out.
    expired: Vec<String>,
}

impl Record {
    fn until(&self) -> Time {
        match self {
            Record::Block(ClientRule { until, .. }) | Record::Notice { until, .. } => {
                Time::from_micros(*until)
            }
        }
    }
}

impl Broadcast {
    pub(super) fn new(link: Arc<RedisLink>) -> Broadcast {
        Broadcast {
            link,
            ids: Ids::new(),
            seen: tokio::sync::Mutex::default(),
            has_unpublished: AtomicBool::new(false),
        }
    }

    /// Leaves `body` for every other instance to find.
    pub async fn post(&self, body: Value, now: Time) -> Result<(), Unavailable> {
        let field = format!("{:x}", self.ids.next());
        let mut seen = self.seen.lock().await;
        seen.notices.insert(field.clone());
        let until = (now + NOTICE_LASTS).as_micros();
        self.write(vec![(field, Record::Notice { body, until })])
            .await
    }

    /// Makes the next [`Broadcast::sync`] compare the blocks even if the hash has not changed.
    pub fn blocks_changed(&self) {
        self.has_unpublished.store(true, Relaxed);
    }

    /// Merges `blocks` with the hash, in both directions, and returns the notices that are new.
    pub async fn sync(&self, blocks: &Blocks, now: Time) -> Result<Vec<Value>, Unavailable> {
        let mut seen = self.seen.lock().await;
        let version: Option<String> = self
            .link
            .command(cmd("GET").arg(self.key("version")))
            .await?;
        if seen.has_looked && seen.version == version && !self.has_unpublished.swap(false, Relaxed)
        {
            return Ok(Vec::new());
        }
        let merged = self.merge(blocks, now).await;
        let mut notices = merged.inspect_err(|Unavailable| self.blocks_changed())?;

        let fields = notices.keys().cloned().collect();
        // Notices that were posted before this instance started do not apply to it.
        notices.retain(|field, _| seen.has_looked && !seen.notices.contains(field));
        *seen = Seen {
            has_looked: true,
            version,
            notices: fields,
        };
        Ok(notices.into_values().collect())
    }

    /// Merges the blocks in both directions, and returns all the notices in the hash.
    async fn merge(
        &self,
        blocks: &Blocks,
        now: Time,
    ) -> Result<HashMap<String, Value>, Unavailable> {
        let theirs = self.read(now).await?;
        blocks.merge(theirs.blocks.values().cloned(), now);
        if !theirs.expired.is_empty() {
            self.link
                .command::<()>(cmd("HDEL").arg(self.key("records")).arg(theirs.expired))
                .await?;
        }
        let mut newer = Vec::new();
        for ours in blocks.records() {
            if theirs
                .blocks
                .get(&ours.target)
                .is_none_or(|block| block.stamp < ours.stamp)
            {
                let field = serde_json::to_string(&ours.target).unwrap_or_default();
                newer.push((field, Record::Block(ours)));
            }
        }
        self.write(newer).await?;
        Ok(theirs.notices)
    }

    async fn read(&self, now: Time) -> Result<Contents, Unavailable> {
        let stored: Vec<(String, String)> = self
            .link
            .command(cmd("HGETALL").arg(self.key("records")))
            .await?;
        let mut contents = Contents::default();
        for (field, text) in stored {
            // A record that cannot be parsed is from a later release, and is left alone.
            let Ok(record) = serde_json::from_str::<Record>(&text) else {
                continue;
            };
            match record {
                _ if record.until() <= now => contents.expired.push(field),
                Record::Block(block) => drop(contents.blocks.insert(block.target, block)),
                Record::Notice { body, .. } => drop(contents.notices.insert(field, body)),
            }
        }
        Ok(contents)
    }

    async fn write(&self, records: Vec<(String, Record)>) -> Result<(), Unavailable> {
        if records.is_empty() {
            return Ok(());
        }
        let key = self.key("records");
        let millis = script::ttl_millis(BROADCAST_TTL);
        let mut store = cmd("HSET");
        store.arg(&key);
        for (field, record) in records {
            store
                .arg(field)
                .arg(serde_json::to_string(&record).unwrap_or_default());
        }
        self.link.command::<()>(&store).await?;
        self.link
            .command::<()>(cmd("PEXPIRE").arg(&key).arg(millis))
            .await?;
        let version = script::set_expiring(&self.key("version"), self.ids.next(), BROADCAST_TTL);
        self.link.command(&version).await
    }

    fn key(&self, name: &str) -> String {
        script::key(&self.link.settings.prefix, "board", name)
    }
}
