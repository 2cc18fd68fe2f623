//! How operators' blocks and resets reach every instance: a hash in Redis, with a version that each
//! instance polls.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use redis::cmd;
use serde::{Deserialize, Serialize};

use super::{RedisStore, Unavailable, script};
use crate::limit::{Time, micros};
use crate::store::{Block, Blocks};

/// How long a reset stays on the board for instances that have not seen it.
const NOTICE_LASTS: Duration = Duration::from_secs(600);
/// The board outlives the longest block. Its records are removed as they run out.
const BOARD_LASTS: Duration = Duration::from_secs(367 * 86_400);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Record {
    Block(Block),
    /// `until` is in microseconds since the epoch.
    Notice {
        body: serde_json::Value,
        until: u64,
    },
}

/// What this instance has seen of the board.
#[derive(Default)]
pub struct Seen {
    /// `None` before the first look.
    version: Option<Option<String>>,
    /// The fields of the notices.
    notices: HashSet<String>,
}

fn field(block: &Block) -> String {
    serde_json::to_string(&block.target).unwrap_or_default()
}

impl RedisStore {
    fn board_key(&self, name: &str) -> String {
        script::key(&self.link.settings.prefix, "board", name)
    }

    /// Leaves `body` for every other instance to find.
    pub async fn post(&self, body: serde_json::Value, now: Time) -> Result<(), Unavailable> {
        let field = format!("{:x}", self.new_id());
        let mut seen = self.seen.lock().await;
        seen.notices.insert(field.clone());
        self.write(vec![(
            field,
            Record::Notice {
                body,
                until: (now + NOTICE_LASTS).as_micros(),
            },
        )])
        .await
    }

    /// Makes the next [`RedisStore::sync`] compare the blocks even if the board has not changed.
    pub fn blocks_changed(&self) {
        self.unpublished.store(true, Relaxed);
    }

    /// Merges `blocks` with the board, in both directions, and returns the notices that are new.
    pub async fn sync(
        &self,
        blocks: &Blocks,
        now: Time,
    ) -> Result<Vec<serde_json::Value>, Unavailable> {
        let mut seen = self.seen.lock().await;
        let version: Option<String> = self
            .link
            .command(cmd("GET").arg(self.board_key("version")))
            .await?;
        if seen.version.as_ref() == Some(&version) && !self.unpublished.swap(false, Relaxed) {
            return Ok(Vec::new());
        }
        let exchange = async {
            let stored: Vec<(String, String)> = self
                .link
                .command(cmd("HGETALL").arg(self.board_key("records")))
                .await?;
            let (mut theirs, mut notices, mut over) =
                (HashMap::default(), HashMap::default(), Vec::new());
            for (field, text) in stored {
                match serde_json::from_str(&text) {
                    Ok(Record::Block(Block { until, .. }) | Record::Notice { until, .. })
                        if until <= now.as_micros() =>
                    {
                        over.push(field)
                    }
                    Ok(Record::Block(block)) => drop(theirs.insert(block.target, block)),
                    Ok(Record::Notice { body, .. }) => drop(notices.insert(field, body)),
                    // From a later release.
                    Err(_) => {}
                }
            }
            blocks.merge(theirs.values().cloned(), now);
            if !over.is_empty() {
                self.link
                    .command::<()>(cmd("HDEL").arg(self.board_key("records")).arg(over))
                    .await?;
            }
            let newer = blocks.records().into_iter().filter(|ours| {
                theirs
                    .get(&ours.target)
                    .is_none_or(|block| block.stamp < ours.stamp)
            });
            self.write(
                newer
                    .map(|block| (field(&block), Record::Block(block)))
                    .collect(),
            )
            .await?;
            Ok(notices)
        };
        let notices = exchange
            .await
            .inspect_err(|Unavailable| self.blocks_changed())?;
        // What was posted before this instance started is not for it.
        let is_first = seen.version.replace(version).is_none();
        let earlier = std::mem::replace(&mut seen.notices, notices.keys().cloned().collect());
        Ok(notices
            .into_iter()
            .filter(|(field, _)| !is_first && !earlier.contains(field))
            .map(|(_, body)| body)
            .collect())
    }

    async fn write(&self, records: Vec<(String, Record)>) -> Result<(), Unavailable> {
        if records.is_empty() {
            return Ok(());
        }
        let (key, lasts) = (self.board_key("records"), micros(BOARD_LASTS) / 1_000);
        let pairs: Vec<_> = records
            .iter()
            .map(|(field, record)| (field, serde_json::to_string(record).unwrap_or_default()))
            .collect();
        self.link
            .command::<()>(cmd("HSET").arg(&key).arg(pairs))
            .await?;
        self.link
            .command::<()>(cmd("PEXPIRE").arg(&key).arg(lasts))
            .await?;
        self.link
            .command(
                cmd("SET")
                    .arg(self.board_key("version"))
                    .arg(self.new_id())
                    .arg("PX")
                    .arg(lasts),
            )
            .await
    }
}
