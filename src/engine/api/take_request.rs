//! What one call of the decision API takes: limits by name, each with a key and a number of units.

use std::net::IpAddr;
use std::time::Duration;

use crate::policy::{Identity, Subject};

/// Everything that one call takes, all or nothing.
#[derive(Clone)]
pub struct TakeOrder<'e> {
    pub takes: Vec<Take<'e>>,
    pub wait: Duration,
    /// Whether the units are held until they are settled, and not spent.
    pub holds: bool,
}

/// Some units from one allowance.
#[derive(Clone)]
pub struct Take<'e> {
    /// The index of the limit in the policy.
    pub index: usize,
    pub subject: Subject<'static>,
    /// With 0, it only looks whether one unit would fit.
    pub units: u64,
    /// The client, as far as the key and the plan tell. It decides which numbers, grants and blocks apply.
    pub identity: Identity<'e>,
    pub ip: Option<IpAddr>,
}
