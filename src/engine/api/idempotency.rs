//! Remembers the replies to calls that had an `id`, so that a retry takes nothing more.

use std::time::Duration;

use super::idempotency_table::Remembered;
use crate::engine::{Engine, EngineState};
use crate::limit::Time;
use crate::store::{RedisLock, Unsaved};

const VERSION: u32 = 1;
const LASTS: Duration = Duration::from_secs(600);
/// How long the lock on an `id` outlives an instance that is killed.
const LOCK_LASTS: Duration = Duration::from_secs(5);

fn name_in_redis(id: u128) -> String {
    format!("api:reply:{id:032x}")
}

/// The result of trying to lock an `id` against other instances.
pub enum IdLock<'a> {
    Held(RedisLock<'a>),
    /// Another instance is running a call with this `id`.
    Busy,
    /// There is no Redis, or it is down.
    Unshared,
}

impl EngineState {
    /// Gives the replies to the process that has taken over.
    pub fn hand_over_replies(&self) {
        for replies in self.api_replies.by_id.find(|_| true).chunks(1_000) {
            self.hand_over_some_replies(replies);
        }
    }

    fn hand_over_some_replies(&self, replies: &[Remembered]) {
        self.memory.hand_over(Unsaved::ApiReplies(
            serde_json::to_string(replies).unwrap_or_default(),
        ));
    }
}

impl Engine {
    /// Tries to become the only instance that runs a call with this `id`.
    pub async fn lock_call_id(&self, id: u128) -> IdLock<'_> {
        let Some(redis) = &self.redis else {
            return IdLock::Unshared;
        };
        match redis
            .kv
            .lock(&format!("api:call:{id:032x}"), LOCK_LASTS)
            .await
        {
            Ok(Some(lock)) => IdLock::Held(lock),
            Ok(None) => IdLock::Busy,
            Err(_) => IdLock::Unshared,
        }
    }

    /// The reply that this instance, or any that shares its Redis, has given to a call with this `id`.
    pub async fn remembered_reply(&self, id: u128, now: Time) -> Option<Remembered> {
        let reply = match self.state.api_replies.by_id.get(id) {
            Some(reply) => reply,
            None => serde_json::from_slice(
                &self
                    .redis
                    .as_ref()?
                    .kv
                    .get(&name_in_redis(id))
                    .await
                    .ok()??,
            )
            .ok()?,
        };
        (reply.version == VERSION && self.state.memory.wall(now).as_micros() < reply.expires)
            .then_some(reply)
    }

    pub async fn remember_reply(&self, id: u128, call: u64, body: String, now: Time) {
        let expires = (self.state.memory.wall(now) + LASTS).as_micros();
        let reply = Remembered {
            version: VERSION,
            id,
            expires,
            call,
            body,
        };
        self.state.api_replies.by_id.put(id, reply.clone());
        self.state
            .hand_over_some_replies(std::slice::from_ref(&reply));
        if let Some(redis) = &self.redis {
            // While Redis is down, a retry is harmless only on this instance.
            let _ = redis
                .kv
                .put(
                    &name_in_redis(id),
                    &serde_json::to_vec(&reply).unwrap_or_default(),
                    LASTS,
                )
                .await;
        }
    }
}
