//! Whole values and a lock in Redis. Instances share certificates and the decision API's records through them, and
//! agree on who sends an event.

use std::sync::Arc;
use std::time::Duration;

use redis::cmd;

use super::connection::RedisLink;
use super::ids::Ids;
use super::{Unavailable, script};

/// Gives the lock a new time to live, if it is still the caller's. A time of 0 frees it.
const EXTEND: &str = "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('PEXPIRE', KEYS[1], ARGV[2]) end return 0";

/// Takes a claim that is free or already the caller's, and gives -1. Otherwise it gives the claim's time to live.
const CLAIM: &str = "if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) or redis.call('GET', KEYS[1]) == ARGV[1] \
    then return -1 end return math.max(0, redis.call('PTTL', KEYS[1]))";

/// `GETDEL`, which Redis has only since 6.2.
const TAKE: &str =
    "local value = redis.call('GET', KEYS[1]) redis.call('DEL', KEYS[1]) return value";

const REPLACE: &str = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) return 1 end return 0";

/// A small key-value store with locks, on the shared connection to Redis.
pub struct RedisKv {
    link: Arc<RedisLink>,
    ids: Ids,
}

/// A lock in Redis that this instance holds. It expires unless it is renewed.
pub struct Lock<'a> {
    kv: &'a RedisKv,
    key: String,
    id: u64,
    lasts: Duration,
}

impl RedisKv {
    pub(super) fn new(link: Arc<RedisLink>) -> RedisKv {
        RedisKv {
            link,
            ids: Ids::new(),
        }
    }

    pub async fn get(&self, name: &str) -> Result<Option<Vec<u8>>, Unavailable> {
        self.link.command(cmd("GET").arg(self.key(name))).await
    }

    pub async fn put(&self, name: &str, value: &[u8], lasts: Duration) -> Result<(), Unavailable> {
        let set = script::set_expiring(&self.key(name), value, lasts);
        self.link.command(&set).await
    }

    pub async fn remove(&self, name: &str) -> Result<(), Unavailable> {
        self.link.command(cmd("DEL").arg(self.key(name))).await
    }

    /// Removes a value and returns it, in one step.
    pub async fn take(&self, name: &str) -> Result<Option<Vec<u8>>, Unavailable> {
        self.link
            .command(cmd("EVAL").arg(TAKE).arg(1).arg(self.key(name)))
            .await
    }

    /// Stores `new` only if the value is still `old`, in one step. Returns whether it was.
    pub async fn replace(
        &self,
        name: &str,
        old: &[u8],
        new: &[u8],
        lasts: Duration,
    ) -> Result<bool, Unavailable> {
        let mut command = cmd("EVAL");
        command
            .arg(REPLACE)
            .arg(1)
            .arg(self.key(name))
            .arg(old)
            .arg(new)
            .arg(script::ttl_millis(lasts));
        self.link.command(&command).await
    }

    /// Tries to take a lock for `lasts`. Returns `None` if it is already held.
    pub async fn lock(&self, name: &str, lasts: Duration) -> Result<Option<Lock<'_>>, Unavailable> {
        let (key, id) = (self.key(name), self.ids.next());
        let mut command = script::set_expiring(&key, id, lasts);
        let set: Option<String> = self.link.command(command.arg("NX")).await?;
        Ok(set.map(|_| Lock {
            kv: self,
            key,
            id,
            lasts,
        }))
    }

    /// Claims the sending of the event `id`, which no instance then sends again for `lasts`. If another has the
    /// claim, returns how long that still lasts. A call whose reply was lost can be repeated.
    pub async fn claim_event(
        &self,
        id: u64,
        claimant: u64,
        lasts: Duration,
    ) -> Result<Option<Duration>, Unavailable> {
        let key = script::key(
            &self.link.settings.prefix,
            format_args!("{id:016x}"),
            "event",
        );
        let mut command = cmd("EVAL");
        command
            .arg(CLAIM)
            .arg(1)
            .arg(key)
            .arg(claimant)
            .arg(script::ttl_millis(lasts));
        let left: i64 = self.link.command(&command).await?;
        Ok(u64::try_from(left).ok().map(Duration::from_millis))
    }

    fn key(&self, name: &str) -> String {
        script::key(&self.link.settings.prefix, "acme", name)
    }
}

impl Lock<'_> {
    /// Keeps the lock until `work` is done, and then frees it.
    pub async fn hold_during<T>(self, work: impl Future<Output = T>) -> T {
        let renew = async {
            loop {
                tokio::time::sleep(self.lasts / 4).await;
                self.extend(self.lasts).await;
            }
        };
        let output = tokio::select! {
            output = work => output,
            never = renew => never,
        };
        self.extend(Duration::ZERO).await;
        output
    }

    /// Sets the lock's time to live, which frees it if that is zero. If the call fails, the lock expires by itself.
    async fn extend(&self, lasts: Duration) {
        let mut command = cmd("EVAL");
        command
            .arg(EXTEND)
            .arg(1)
            .arg(&self.key)
            .arg(self.id)
            .arg(lasts.as_millis() as u64);
        let _ = self.kv.link.command::<()>(&command).await;
    }
}
