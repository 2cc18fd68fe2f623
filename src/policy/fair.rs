//! The `fair` field: among whom something is divided, and by what weights.

use std::collections::BTreeMap;
use std::fmt;

use super::{Identity, Key, MatchContext, Part, Subject, Value};
use crate::request::ClientIp;

#[derive(Clone, Debug)]
pub struct Fair {
    pub by: Key,
    /// The weight of each plan. Any other client weighs 1.
    pub weights: BTreeMap<String, u64>,
}

impl Fair {
    /// Whether it divides capacity among classes of visitors first.
    pub fn is_by_visitor(&self) -> bool {
        self.by.parts == [Part::Visitor]
    }

    /// The request's client. One that lacks the key, or gives it twice, is its address.
    pub fn client<'a>(&self, context: &MatchContext<'a>, client_ip: &ClientIp) -> Subject<'a> {
        let by_address = || Subject::of(Value::Network(client_ip.client(context.request.ip)));
        if self.is_by_visitor() {
            return context
                .identity
                .visitor_name()
                .map_or_else(by_address, Subject::of);
        }
        self.by
            .subject(context, client_ip)
            .ok()
            .flatten()
            .unwrap_or_else(by_address)
    }

    pub fn weight(&self, identity: &Identity<'_>) -> u64 {
        identity
            .plan()
            .and_then(|plan| self.weights.get(plan))
            .copied()
            .unwrap_or(1)
    }
}

/// For an operator: `shared fairly by tenant (pro weighs 3)`.
impl fmt::Display for Fair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shared fairly by {}", self.by)?;
        if self.weights.is_empty() {
            return Ok(());
        }
        let weights: Vec<String> = self
            .weights
            .iter()
            .map(|(plan, weight)| format!("{plan} weighs {weight}"))
            .collect();
        write!(f, " ({})", weights.join(", "))
    }
}
