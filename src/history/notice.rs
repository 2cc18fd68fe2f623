//! What a request passes to the background when it finds that a limit may have something to report.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::event::{Event, EventType, quoted};
use crate::clock;
use crate::limit::Time;
use crate::text::grouped;

/// A lockout, or a quota that seems to be past `warn_at` or spent. It may have been reported already.
#[derive(Clone, Serialize, Deserialize)]
pub struct LimitNotice {
    /// The same for each notice of this type about this allowance, in every process.
    pub id: u64,
    pub kind: EventType,
    pub limit: String,
    /// The digest of the allowance's subject, and its label, in which an account is a digest too.
    pub subject: u64,
    pub key: String,
    /// The allowance's numbers, as a quota is stored.
    pub numbers: [u64; 4],
    pub capacity: u64,
    pub unit: String,
    /// The units that were used when the request saw the allowance, with those that are only held.
    pub used: u64,
    /// The limit's `warn_at`, in percent.
    pub warn_at: Option<u64>,
    /// If set, the notice is true only once this many units are used and settled.
    pub must_reach: Option<u64>,
    /// The end of the lockout or of the period, in seconds since the epoch.
    pub until: u64,
    /// Whether `until` is a real end. A token bucket or a sliding window has none.
    pub has_end: bool,
    /// Whether it is about an authenticated customer's long limit. Such events are never left out.
    pub is_sold: bool,
    pub api_key: Option<String>,
    pub tenant: Option<String>,
    pub user: Option<String>,
    pub plan: Option<String>,
}

impl LimitNotice {
    /// The name under which its events are throttled, unless it [is sold](LimitNotice::is_sold).
    pub fn source(&self) -> String {
        format!("{} {}", <&str>::from(self.kind), self.limit)
    }

    pub fn event(&self, wall: Time) -> Event {
        let (key, limit) = (quoted(&self.key), quoted(&self.limit));
        let until = clock::format(Time::from_secs(self.until), 0);
        let mut details = json!({
            "limit": self.limit,
            "key": self.key,
            "api_key": self.api_key,
            "tenant": self.tenant,
            "user": self.user,
            "plan": self.plan,
        });
        if self.kind == EventType::Lockout {
            let text = format!("{limit} has locked out {key} until {until}.");
            details["until"] = until.into();
            return Event::new(self.kind, text, details, wall);
        }
        let amounts = format!("{} of {}", grouped(self.used), grouped(self.capacity));
        let mut text = match self.kind {
            EventType::QuotaSpent => {
                format!("{key} has spent its quota in {limit}: {amounts} are used.")
            }
            // `used` may have been read some time after it passed `warn_at`, so the text gives both.
            _ => {
                let level = match self.warn_at {
                    Some(percent) => format!("the {percent}% warning level"),
                    None => "the warning level".to_owned(),
                };
                format!(
                    "{key} has reached {level} of its quota in {limit}. By now, {amounts} are used."
                )
            }
        };
        details["used"] = self.used.into();
        details["quota"] = self.capacity.into();
        details["unit"] = self.unit.as_str().into();
        if self.has_end {
            text += &format!(" It resets at {until}.");
            details["resets"] = until.into();
        }
        Event::new(self.kind, text, details, wall)
    }
}
