//! Reads a request's bearer token, keeping the cost of signature checks bounded.

use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::Notify;

use super::Admission;
use super::stage::{Note, Stop};
use crate::limit::{Ask, Time};
use crate::policy::{Claims, Context, Jwt, KeySet, Rejection};
use crate::request::{Request, Source};
use crate::store::{Charge, Memory, Mode, Taken};

const SHARDS: usize = 16;
/// A shard that reaches this is emptied, and its tokens are verified again.
const MAX_PER_SHARD: usize = 8_192;
/// Turns an address's digest into that of its allowance of wrong signatures.
const FORGERIES: u64 = 0x6261_6420_746f_6b65;

pub struct Tokens {
    keys: ArcSwap<Keys>,
    /// Notified when a token names a key that is not in the set.
    pub unknown_key: Notify,
}

/// The keys, and the tokens that they have verified, by SHA-256. New keys forget them all.
#[derive(Default)]
struct Keys {
    set: KeySet,
    verified: [Mutex<HashMap<[u8; 32], Arc<Claims>>>; SHARDS],
}

impl Tokens {
    pub(super) fn new(jwt: Option<&Jwt>) -> Tokens {
        let set = jwt.map(|jwt| jwt.keys.clone()).unwrap_or_default();
        Tokens {
            keys: ArcSwap::from_pointee(Keys {
                set,
                ..Keys::default()
            }),
            unknown_key: Notify::new(),
        }
    }

    pub fn keys(&self) -> KeySet {
        self.keys.load().set.clone()
    }

    pub fn set_keys(&self, set: KeySet) {
        self.keys.store(Arc::new(Keys {
            set,
            ..Keys::default()
        }));
    }
}

impl<'e> Admission<'e> {
    /// The claims of the request's token, if it is good.
    ///
    /// Which limits apply can depend on the token, so they cannot simply run first. Instead each
    /// address has a second allowance in each per-IP limit, spent by wrong signatures alone; when
    /// it is empty, no signature is checked.
    pub(super) fn read_token(
        &mut self,
        request: &Request<'_>,
        jwt: &Jwt,
        now: Time,
    ) -> Result<Option<Arc<Claims>>, Stop> {
        let Some(token) = Source::Bearer.value(request)? else {
            return Ok(None);
        };
        let keys = self.engine.tokens.keys.load();
        let digest: [u8; 32] = Sha256::digest(&token).into();
        let cache = &keys.verified[usize::from(digest[0]) % SHARDS];
        if let Some(claims) = cache.lock().get(&digest) {
            return Ok((now < claims.expires).then(|| claims.clone()));
        }
        let unverified = match jwt.inspect(&token, &keys.set, now) {
            Ok(unverified) => unverified,
            Err(rejection) => {
                if rejection == Rejection::UnknownKey {
                    self.engine.tokens.unknown_key.notify_one();
                }
                return Ok(None);
            }
        };
        let (mut charges, notes, on_route) = self.forgery_charges(request)?;
        if Memory::take(&mut charges, now) == Taken::Refused {
            if !on_route {
                return Ok(None);
            }
            (self.charges, self.notes) = (charges.into(), notes.into());
            return Err(Stop::Limited);
        }
        let Ok(claims) = unverified.verify().map(Arc::new) else {
            charges
                .iter_mut()
                .for_each(|charge| charge.mode = Mode::Spend);
            Memory::take(&mut charges, now);
            return Ok(None);
        };
        let mut cache = cache.lock();
        if cache.len() >= MAX_PER_SHARD {
            cache.clear();
        }
        cache.insert(digest, claims.clone());
        Ok(Some(claims))
    }

    /// Looks at the per-IP limits that the request would meet without a token, and says whether it
    /// would meet any. If not, those of other routes stand in, which may keep the token from being
    /// read but do not refuse the request.
    fn forgery_charges(
        &self,
        request: &Request<'_>,
    ) -> Result<(Vec<Charge<'e>>, Vec<Note>, bool), Stop> {
        let engine = self.engine;
        let policy = &engine.policy;
        let plain = |index: &usize| {
            let limit = &policy.limits[*index];
            let counts_all = limit.count_if.is_none()
                && limit.budget.is_none()
                && !limit.shadow
                && !limit.by_cost;
            limit.is_per_address()
                && counts_all
                && !limit.quota().is_concurrency()
                && !limit.reads_body()
        };
        let found = policy.route(request, &self.identity)?;
        let anywhere = Context {
            request: *request,
            identity: &self.identity,
            route: None,
            attempt: None,
        };
        let context = found.map_or(anywhere, |found| {
            policy.context(request, &self.identity, found)
        });
        let own: Vec<usize> = context
            .route
            .iter()
            .flat_map(|(route, _)| &route.head_limits)
            .copied()
            .filter(plain)
            .collect();
        let on_route = !own.is_empty();
        let (mut charges, mut notes) = (Vec::new(), Vec::new());
        for index in if on_route {
            own
        } else {
            (0..policy.limits.len()).filter(plain).collect()
        } {
            let bound = &engine.bound[index];
            if let Some(draw) = policy.draw(index, &context)?
                && let Some(numbers) = &bound.tiers[draw.tier]
            {
                let subject = draw.subject.digest(&engine.secret) ^ FORGERIES;
                charges.push(Charge::new(
                    &bound.table,
                    numbers,
                    subject,
                    Ask {
                        units: 1,
                        ..Ask::default()
                    },
                    Mode::Peek,
                ));
                notes.push(Note {
                    limit: index,
                    tier: draw.tier,
                    awaits_answer: false,
                    judged: true,
                    paid: false,
                });
            }
        }
        Ok((charges, notes, on_route))
    }
}
