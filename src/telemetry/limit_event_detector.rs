//! Notices, on a request's own task, that a client is locked out or has used much of a quota.
//!
//! Most such requests are repeats. A table of atomic words filters those out with no lock and no allocation.
//! The table may forget, so the background task that takes the notices has the last word on what is new.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use siphasher::sip::SipHasher13;

use super::Record;
use crate::clock;
use crate::engine::Verdict;
use crate::history::{EventType, LimitNotice};
use crate::limit::{Cause, Time};
use crate::policy::{Bill, Limit, Part, Unit};

const FILTER_SLOTS: usize = 32_768;
/// After this many seconds, a repeat passes the filter again.
const FILTER_LASTS: u64 = 60;
/// The most notices that may wait to be taken: of any client, and of customers' long limits. One that finds no
/// room is made again by the client's next request.
const MAX_WAITING: [usize; 2] = [1_000, 10_000];

#[derive(Default)]
pub struct LimitNotices {
    /// Each word has the upper half of a notice's id, and then the second until which it is filtered out.
    filter: OnceLock<Box<[AtomicU64]>>,
    waiting: Mutex<Vec<LimitNotice>>,
    /// How many notices wait, as in [`MAX_WAITING`].
    counts: [AtomicUsize; 2],
}

/// A notice about a token limit, which is sent if the bill of a response that is still going on makes it true.
pub(super) struct Deferred {
    notice: LimitNotice,
    unit: Unit,
}

/// What one verdict may have to report. Making it costs only arithmetic.
struct Candidate<'a> {
    kind: EventType,
    id: u64,
    request: &'a Record<'a>,
    verdict: &'a Verdict<'a>,
    /// The use at which it is true.
    amount: u64,
}

/// The number that tells a limit's notices from those of others, in every process. `None` if it can have none.
pub(super) fn limit_id(limit: &Limit) -> Option<u64> {
    let mut quotas = limit.tiers.iter().filter_map(|tier| tier.quota.as_ref());
    let has_events = limit.lockout.is_some()
        || limit.warn_at.is_some()
        || quotas.any(|quota| limit.is_long(quota));
    (has_events && !limit.shadow).then(|| SipHasher13::new().hash(limit.identity().as_bytes()))
}

impl LimitNotices {
    /// Looks at one verdict of a request that has been decided.
    pub(super) fn examine(&self, request: &Record<'_>, verdict: &Verdict<'_>, limit_id: u64) {
        let billed = match (verdict.limit.unit, &request.info.bill) {
            (Unit::Requests, _) | (_, None) => 0,
            // The verdict may be from before the bill. Too high a guess only costs a check.
            (unit, Some(bill)) => unit.of(bill.amounts),
        };
        let used = verdict.used().saturating_add(billed);
        for candidate in candidates(request, verdict, limit_id) {
            if used >= candidate.amount {
                let now = request.started;
                self.send(candidate.id, candidate.is_sold(), now, || {
                    candidate.notice()
                });
            }
        }
    }

    /// The notices that the bill of a model's response could make true.
    pub(super) fn defer(
        request: &Record<'_>,
        verdict: &Verdict<'_>,
        limit_id: u64,
    ) -> Vec<Deferred> {
        let unit = verdict.limit.unit;
        let open = candidates(request, verdict, limit_id).filter(|_| unit != Unit::Requests);
        open.map(|candidate| Deferred {
            notice: candidate.notice(),
            unit,
        })
        .collect()
    }

    pub(super) fn examine_bill(&self, Deferred { notice, unit }: Deferred, bill: &Bill, now: Time) {
        if Some(notice.used.saturating_add(unit.of(bill.amounts))) >= notice.must_reach {
            self.send(notice.id, notice.is_sold, now, || notice);
        }
    }

    fn send(&self, id: u64, is_sold: bool, now: Time, make: impl FnOnce() -> LimitNotice) {
        let second = clock::wall(now).as_secs();
        let (slot, count) = (self.slot(id), &self.counts[usize::from(is_sold)]);
        let word = slot.load(Relaxed);
        let is_repeat = word >> 32 == id >> 32 && second < word & 0xffff_ffff;
        if is_repeat || count.load(Relaxed) >= MAX_WAITING[usize::from(is_sold)] {
            return;
        }
        count.fetch_add(1, Relaxed);
        let notice = make();
        let until = notice.until.clamp(second + 1, second + FILTER_LASTS);
        slot.store(id >> 32 << 32 | until & 0xffff_ffff, Relaxed);
        self.waiting.lock().push(notice);
    }

    fn slot(&self, id: u64) -> &AtomicU64 {
        let slots = || (0..FILTER_SLOTS).map(|_| AtomicU64::new(0)).collect();
        &self.filter.get_or_init(slots)[id as usize % FILTER_SLOTS]
    }

    /// The notices since the last call, in the order in which they were made.
    pub fn take(&self) -> Vec<LimitNotice> {
        let notices = std::mem::take(&mut *self.waiting.lock());
        self.counts.iter().for_each(|count| count.store(0, Relaxed));
        notices
    }

    /// Lets the next notice with this id through, since the last one has proved untrue.
    pub fn expect_again(&self, id: u64) {
        self.slot(id).store(0, Relaxed);
    }
}

fn candidates<'a>(
    request: &'a Record<'a>,
    verdict: &'a Verdict<'a>,
    limit_id: u64,
) -> impl Iterator<Item = Candidate<'a>> {
    let Verdict { limit, quota, .. } = *verdict;
    let capacity = quota.capacity;
    let is_quota = (limit.warn_at.is_some() || limit.is_long(quota)) && !quota.is_concurrency();
    let spent_at = match verdict.reading.refused {
        None if is_quota && request.outcome.is_forwarded() => Some(capacity),
        // What is left is too little for this request. But one huge request does not show that a quota is spent.
        Some(Cause::Used) if is_quota => {
            Some((capacity.saturating_sub(verdict.units) + 1).max(capacity / 2 + 1))
        }
        _ => None,
    };
    let warns_at =
        (spent_at.and(limit.warn_at)).map(|percent| (percent * capacity).div_ceil(100).max(1));
    let locked_at = (verdict.reading.refused == Some(Cause::Locked)).then_some(0);
    // The numbers are a part of stored ids. A quota that has been raised gets new ids, and so new events.
    let amounts = [
        (EventType::Lockout, 1, locked_at),
        (EventType::QuotaWarning, capacity << 2 | 2, warns_at),
        (EventType::QuotaSpent, capacity << 2 | 3, spent_at),
    ];
    amounts
        .into_iter()
        .filter_map(move |(kind, number, amount): (_, u64, _)| {
            Some(Candidate {
                amount: amount?,
                kind,
                id: limit_id ^ verdict.subject ^ number.wrapping_mul(0x9e37_79b9_7f4a_7c15),
                request,
                verdict,
            })
        })
}

impl Candidate<'_> {
    fn counts_by(&self, wanted: &Part) -> bool {
        self.verdict.limit.key.leaves().any(|part| part == wanted)
    }

    fn is_by_customer(&self) -> bool {
        [Part::ApiKey, Part::Tenant, Part::User]
            .iter()
            .any(|part| self.counts_by(part))
    }

    fn is_sold(&self) -> bool {
        let Verdict { limit, quota, .. } = *self.verdict;
        // A key with a further part, such as a header, would let one customer make any number of events.
        self.kind != EventType::Lockout
            && limit.is_long(quota)
            && limit.key.parts.len() == 1
            && self.is_by_customer()
            && (self.request.info.order.is_some() || self.request.info.identity.is_authenticated())
    }

    fn notice(&self) -> LimitNotice {
        let (request, verdict) = (self.request, self.verdict);
        let Verdict {
            limit,
            quota,
            reading,
            ..
        } = *verdict;
        let is_lockout = self.kind == EventType::Lockout;
        let has_end = is_lockout || quota.is_fixed_window();
        let lasts = if has_end {
            reading.after
        } else {
            quota.period()
        };
        let until = clock::wall(request.started + request.delay + lasts);

        // A reading counts holds, and while Redis is down it is of a stand-in. A refusal leaves holds out.
        let may_be_high = limit.is_long(quota) || limit.unit != Unit::Requests;
        let is_redis_down =
            (request.engine.redis.as_ref()).is_some_and(|redis| redis.outage().is_some());
        let is_refusal =
            self.kind == EventType::QuotaSpent && reading.refused.is_some() && !is_redis_down;
        let is_certain = is_lockout || !may_be_high || (is_refusal && limit.unit == Unit::Requests);

        let identity = request.engine.client_behind(request.info, verdict);
        let name =
            |name: Option<&str>, is_shown: bool| name.filter(|_| is_shown).map(str::to_owned);
        LimitNotice {
            id: self.id,
            kind: self.kind,
            limit: limit.name.clone(),
            subject: verdict.subject,
            key: (request.engine).allowance_label(
                request.info,
                verdict,
                (request.head, request.ip),
            ),
            numbers: quota.to_numbers(),
            capacity: quota.capacity,
            unit: limit.unit.word().to_owned(),
            used: verdict.used(),
            warn_at: limit.warn_at,
            must_reach: (!is_certain).then_some(self.amount),
            until: until.nearest_secs(),
            has_end,
            is_sold: self.is_sold(),
            api_key: name(identity.api_key(), self.counts_by(&Part::ApiKey)),
            user: name(identity.user(), self.counts_by(&Part::User)),
            tenant: name(identity.tenant(), self.is_by_customer()),
            plan: name(identity.plan(), self.is_by_customer()),
        }
    }
}
