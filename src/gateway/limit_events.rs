//! Turns the notices that requests leave into `lockout`, `quota_warning` and `quota_spent` events.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::future::join_all;

use super::Gateway;
use crate::clock;
use crate::engine::{Engine, READS_AT_ONCE, UseCheck};
use crate::history::{EventType, LimitNotice};
use crate::limit::{Cause, Time};
use crate::telemetry::Telemetry;

const EVERY: Duration = Duration::from_millis(500);

/// What a check has found out about a notice.
enum Finding {
    True(Box<LimitNotice>),
    Untrue,
    /// This instance or another has reported it, or the throttle leaves it out.
    Known,
    AskAgain,
}

pub(super) async fn run(gateway: Arc<Gateway>) {
    // Tells this process's claims in Redis from those of others.
    let claimant = fastrand::u64(..);
    let telemetry = &gateway.process.telemetry;
    loop {
        tokio::time::sleep(EVERY).await;
        let notices = telemetry.history.queue_notices(telemetry.notices.take());
        if !notices.is_empty() && !telemetry.history.is_retired() {
            settle(
                &gateway.snapshot().proxy.engine,
                telemetry,
                notices,
                claimant,
            )
            .await;
        }
    }
}

async fn settle(engine: &Engine, telemetry: &Telemetry, notices: Vec<LimitNotice>, claimant: u64) {
    let mut settled = HashSet::default();
    for some in notices.chunks(READS_AT_ONCE) {
        let checks = some
            .iter()
            .map(|notice| check(engine, telemetry, notice, claimant));
        for (notice, finding) in some.iter().zip(join_all(checks).await) {
            match finding {
                Finding::True(notice) => {
                    telemetry.history.report_notice(&notice, clock::wall_now())
                }
                Finding::Untrue => telemetry.notices.expect_again(notice.id),
                Finding::Known => {}
                Finding::AskAgain => continue,
            }
            settled.insert(notice.id);
        }
        tokio::task::yield_now().await;
    }
    telemetry.history.remove_notices(&settled);
}

async fn check(
    engine: &Engine,
    telemetry: &Telemetry,
    notice: &LimitNotice,
    claimant: u64,
) -> Finding {
    let now = clock::now();
    let wall = clock::wall(now);
    if !telemetry.history.is_news(notice, wall) {
        return Finding::Known;
    }
    let end_of = |notice: &LimitNotice| Time::from_secs(notice.until);
    let undecided = if wall < end_of(notice) {
        Finding::AskAgain
    } else {
        Finding::Untrue
    };

    let mut notice = Box::new(notice.clone());
    if let Some(amount) = notice.must_reach {
        let limit = (notice.limit.as_str(), notice.numbers);
        let reading = match engine.check_use(limit, notice.subject, amount, now).await {
            UseCheck::Reached(reading) => reading,
            UseCheck::Unknown => return undecided,
            UseCheck::Below => return Finding::Untrue,
        };
        notice.used = notice.capacity.saturating_sub(reading.remaining);
        if notice.has_end && reading.refused == Some(Cause::Used) {
            notice.until = (wall + reading.after).nearest_secs();
        }
    }

    let is_shared = notice.kind != EventType::Lockout && engine.is_shared(&notice.limit);
    let Some(redis) = engine.redis.as_ref().filter(|_| is_shared) else {
        return Finding::True(notice);
    };
    match redis
        .kv
        .claim_event(notice.id, claimant, end_of(&notice).since(wall))
        .await
    {
        Ok(None) => Finding::True(notice),
        Ok(Some(lasts)) => {
            telemetry.history.is_first(notice.id, wall + lasts, wall);
            Finding::Known
        }
        Err(_) => undecided,
    }
}
