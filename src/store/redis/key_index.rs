//! For each name of a client, a hash of the allowances that it has drawn on. Only `why` and `reset`
//! read it.

use std::sync::Arc;
use std::time::Duration;

use redis::cmd;

use super::connection::RedisLink;
use super::{Unavailable, script};

/// Sets a field, drops another if there are over 200, and never shortens the hash's life.
const ADD: &str = "redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
if redis.call('HLEN', KEYS[1]) > 200 then
  local fields = redis.call('HKEYS', KEYS[1])
  redis.call('HDEL', KEYS[1], fields[1] == ARGV[1] and fields[2] or fields[1])
end
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[3]) then redis.call('PEXPIRE', KEYS[1], ARGV[3]) end
return 0";

/// The part of the key index that is kept in Redis, where every instance can read it.
pub struct RedisKeyIndex(pub(super) Arc<RedisLink>);

impl RedisKeyIndex {
    /// Stores one entry under a client's name. `part` is the digest of that name.
    pub async fn add(
        &self,
        part: u64,
        field: u64,
        text: &str,
        lasts: Duration,
    ) -> Result<(), Unavailable> {
        let mut command = cmd("EVAL");
        command
            .arg(ADD)
            .arg(1)
            .arg(self.key(part))
            .arg(field)
            .arg(text)
            .arg(script::ttl_millis(lasts));
        self.0.command(&command).await
    }

    pub async fn of(&self, part: u64) -> Result<Vec<String>, Unavailable> {
        let fields: Vec<(String, String)> =
            self.0.command(cmd("HGETALL").arg(self.key(part))).await?;
        Ok(fields.into_iter().map(|(_, text)| text).collect())
    }

    fn key(&self, part: u64) -> String {
        script::key(
            &self.0.settings.prefix,
            format_args!("{part:016x}"),
            "leads",
        )
    }
}
