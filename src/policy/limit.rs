//! A limit as the file declares it.

use std::ops::RangeInclusive;
use std::time::Duration;

use foldhash::HashMap;

use super::{
    Budget, Calendar, Fair, Glob, Key, Kind, Missing, Numbers, Part, Scope, Subject, Test, Unit,
    Value,
};
use crate::limit::{Algorithm, Lockout, Quota};
use crate::units::{Rate, parse_count, parse_rate};

#[derive(Clone, Debug)]
pub struct Limit {
    pub name: String,
    pub key: Key,
    /// The limit's own numbers first, then those of plans and of single API keys.
    pub tiers: Vec<Tier>,
    /// Indexes into `tiers`.
    pub plans: HashMap<String, usize>,
    pub unit: Unit,
    pub calendar: Option<Calendar>,
    pub scope: Scope,
    pub missing: Missing,
    pub wait: Option<Wait>,
    pub fair: Option<Fair>,
    /// A percentage of the capacity.
    pub warn_at: Option<u64>,
    pub shadow: bool,
    pub count_if: Option<Statuses>,
    pub lockout: Option<Lockout>,
    pub max_keys: usize,
    pub placement: StoreKind,
    pub on_store_error: OnStoreError,
    /// Which budget of a login this is, if it is one.
    pub budget: Option<Budget>,
}

/// One set of numbers for a limit.
#[derive(Clone, Debug)]
pub struct Tier {
    /// Lets use follow a tier through a reload that changes its numbers. Empty for the limit's own.
    pub name: String,
    /// `None` is `unlimited`.
    pub quota: Option<Quota>,
}

#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub up_to: Duration,
    /// Waiters per key.
    pub queue: usize,
}

/// The `store` field.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum StoreKind {
    Local,
    Shared,
    Leased,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnStoreError {
    /// Count in memory, under these numbers if given.
    Local(Option<Quota>),
    Open,
    Closed,
}

/// A limit's place in the pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Global,
    Address,
    ApiKey,
    Other,
    Cost,
}

/// A set of HTTP statuses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statuses(pub Vec<RangeInclusive<u16>>);

impl Statuses {
    pub fn contains(&self, status: u16) -> bool {
        self.0.iter().any(|range| range.contains(&status))
    }
}

impl std::fmt::Display for Statuses {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let show = |range: &RangeInclusive<u16>| {
            if range.len() == 1 {
                range.start().to_string()
            } else {
                format!("{}-{}", range.start(), range.end())
            }
        };
        f.write_str(&self.0.iter().map(show).collect::<Vec<_>>().join(" or "))
    }
}

impl Limit {
    /// Whether the requests that wait for it are served in order. Under `fair: visitor` they only try
    /// again, since a queue would put one class's requests behind another's.
    pub fn has_queue(&self) -> bool {
        self.wait.is_some() && !self.shadow && !self.fair.as_ref().is_some_and(Fair::is_by_visitor)
    }

    /// The plans that it mentions, in `plans` or in a condition.
    pub fn named_plans(&self) -> impl Iterator<Item = Glob> {
        let tested = self.scope.tests().flat_map(|test| match test {
            Test::Plan(plans) => plans.clone(),
            _ => Vec::new(),
        });
        self.plans
            .keys()
            .map(|plan| Glob::exact_case(plan))
            .chain(tested)
    }

    /// A limit with every optional field at its default.
    pub fn new(name: String, key: Key, quota: Quota, placement: StoreKind) -> Limit {
        Limit {
            name,
            key,
            tiers: vec![Tier {
                name: String::new(),
                quota: Some(quota),
            }],
            plans: HashMap::default(),
            unit: Unit::Requests,
            calendar: None,
            scope: Scope::default(),
            missing: Missing::Ip,
            wait: None,
            fair: None,
            warn_at: None,
            shadow: false,
            count_if: None,
            lockout: None,
            max_keys: 1_000_000,
            placement,
            on_store_error: OnStoreError::Local(None),
            budget: None,
        }
    }

    /// The limit's own numbers.
    pub fn quota(&self) -> &Quota {
        self.tiers[0]
            .quota
            .as_ref()
            .expect("only plans and keys can be unlimited")
    }

    pub fn rank(&self) -> Rank {
        match &self.key.parts[..] {
            _ if self.unit != Unit::Requests => Rank::Cost,
            [] => Rank::Global,
            [Part::Ip | Part::Network] => Rank::Address,
            [Part::ApiKey] => Rank::ApiKey,
            _ => Rank::Other,
        }
    }

    /// Sorts limits for the pipeline. It depends only on what is in [`Limit::identity`], so any two
    /// limits keep their order through reloads, and the memory store can lock in it without
    /// deadlock.
    pub fn order(&self) -> (Rank, &str) {
        (self.rank(), &self.name)
    }

    pub fn is_global(&self) -> bool {
        self.key.parts.is_empty()
    }

    pub fn is_per_address(&self) -> bool {
        matches!(self.key.parts[..], [Part::Ip | Part::Network])
    }

    /// Other numbers for it, as a grant or a verified key gives them. `None` is `unlimited`.
    pub fn quota_for(&self, numbers: &Numbers) -> Result<Option<Quota>, String> {
        if numbers.amount.eq_ignore_ascii_case("unlimited") {
            return Ok(None);
        }
        let algorithm = self.quota().algorithm;
        let made = if algorithm == Algorithm::Concurrency {
            Quota::concurrency(
                parse_count(&numbers.amount)
                    .ok_or("this limit counts requests at once, and has no rate")?,
            )
        } else if parse_count(&numbers.amount).is_some() {
            return Err("this limit has a rate, as `100/min`".to_owned());
        } else {
            let Rate { count, period } = parse_rate(&numbers.amount)?;
            match (period, algorithm) {
                (None, Algorithm::Month | Algorithm::FixedWindow) => Quota::calendar_month(count),
                (None, _) => {
                    return Err("`/month` is only for a limit that is a fixed window".to_owned());
                }
                (Some(period), Algorithm::Month) => Quota::fixed_window(count, period),
                (Some(period), Algorithm::TokenBucket) => {
                    Quota::token_bucket(count, period, numbers.burst.unwrap_or(count))
                }
                (Some(period), _) => Quota::new(algorithm, count, period, count),
            }
        };
        made.map(Some).map_err(|error| error.to_string())
    }

    /// Whether it holds its units until the response or the request's end, on any route.
    pub fn awaits_response(&self) -> bool {
        self.quota().is_concurrency() || self.count_if.is_some() || self.budget.is_some()
    }

    /// Whether, under these numbers, it is a long limit: one whose period is a day or more. Such limits
    /// are what people sell.
    pub fn is_long(&self, quota: &Quota) -> bool {
        self.budget.is_none() && quota.period() >= Duration::from_secs(86_400)
    }

    /// Whether it is a customer's quota, which must agree with the customer's usage. It does not
    /// count a request that has failed on the server's side.
    pub fn is_sold(&self, quota: &Quota, subject: &Subject<'_>) -> bool {
        let is_customer = |value: &Value<'_>| {
            matches!(
                value,
                Value::Text(Kind::ApiKey | Kind::Tenant | Kind::User, _)
            )
        };
        self.is_long(quota) && self.count_if.is_none() && subject.0.iter().any(is_customer)
    }

    /// Whether a hold that can never be settled, because its process was killed, is given back. Usage
    /// has no record of such a request either. Any other hold then counts as spent.
    pub fn releases_lost_holds(&self) -> bool {
        let is_by_customer = self
            .key
            .leaves()
            .any(|part| matches!(part, Part::ApiKey | Part::Tenant | Part::User));
        let mut quotas = self.tiers.iter().filter_map(|tier| tier.quota.as_ref());
        self.unit != Unit::Requests
            || (is_by_customer
                && self.count_if.is_none()
                && quotas.any(|quota| self.is_long(quota)))
    }

    /// Whether it reads any field of the body but `json.model`.
    pub fn reads_more_than_model(&self) -> bool {
        let in_keys = self
            .keys()
            .flat_map(Key::leaves)
            .filter_map(|part| match part {
                Part::Field(source) => Some(source),
                _ => None,
            });
        let in_tests = self.scope.tests().filter_map(|test| match test {
            Test::Field(source, _) => Some(source),
            _ => None,
        });
        in_keys
            .chain(in_tests)
            .any(|source| source.is_in_body() && !source.is_model())
    }

    /// Whether responses tell clients how much is left.
    pub fn is_advertised(&self) -> bool {
        !self.is_global() && !self.shadow && self.budget.is_none()
    }

    pub fn reads_body(&self) -> bool {
        self.keys().any(Key::reads_body) || self.scope.reads_body()
    }

    /// What it counts by, and what it is divided by if it is fair.
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        [&self.key]
            .into_iter()
            .chain(self.fair.iter().map(|fair| &fair.by))
    }

    /// Names the counts in memory, in the state file and in Redis: two limits with one identity
    /// share them. It leaves out the numbers. Its spelling is part of the stored formats.
    pub fn identity(&self) -> String {
        let unit = self.unit.word();
        let fold = self
            .key
            .fold
            .map(|fold| format!(" {fold}"))
            .unwrap_or_default();
        format!(
            "{} {}{fold} {unit} {} {}",
            self.name,
            self.key,
            self.quota().shape(),
            self.placement.word()
        )
    }
}

impl StoreKind {
    pub fn word(self) -> &'static str {
        self.into()
    }
}
