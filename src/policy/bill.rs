//! What one request is charged. Limits, usage and the access log all take their figures from this.

use std::ops::AddAssign;

use super::Amounts;

/// The outcome of metering one admitted request.
#[derive(Clone, Debug, PartialEq)]
pub struct Bill {
    /// What the request has used, or is taken to have used.
    pub amounts: Amounts,
    pub basis: Basis,
    /// Whether the request has failed through no fault of its client: with a 5xx, with a model's
    /// error under status 200, or without reaching the upstream.
    pub is_error: bool,
    /// Whether the customer pays nothing for it, in usage and in the limits that are sold. Other
    /// limits still count its `amounts`.
    pub is_waived: bool,
    /// Set for a metered call to a model.
    pub model: Option<Box<ModelUsage>>,
}

/// Where a bill's amounts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// The route's `cost`.
    Fixed,
    Reported,
    /// The response should have reported them, and did not, or not all of them.
    Estimated,
}

/// The model that a call is billed as, and the tokens from which its cost was worked out.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelUsage {
    /// Empty if neither the request nor the response names one.
    pub name: String,
    pub tokens: Tokens,
    pub has_reasoning: bool,
}

/// Tokens, by the kinds that have prices of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// All the input, with what was read from the cache or written to it.
    pub input: u64,
    /// All the output, with the reasoning.
    pub output: u64,
    pub cached: u64,
    pub cache_write: u64,
    /// The part of `cache_write` that is kept for an hour or more.
    pub cache_write_1h: u64,
}

impl Bill {
    pub fn new(amounts: Amounts, basis: Basis) -> Bill {
        Bill {
            amounts,
            basis,
            is_error: false,
            is_waived: false,
            model: None,
        }
    }

    /// What the customer pays for.
    pub fn charged(&self) -> Amounts {
        if self.is_waived {
            Amounts::default()
        } else {
            self.amounts
        }
    }

    /// Whether the customer pays for an estimate.
    pub fn is_estimated(&self) -> bool {
        self.basis == Basis::Estimated && !self.is_waived
    }

    pub fn model_name(&self) -> Option<&str> {
        Some(self.model.as_ref()?.name.as_str()).filter(|name| !name.is_empty())
    }
}

impl Tokens {
    /// Input and output tokens, of which none are cached.
    pub fn of(input: u64, output: u64) -> Tokens {
        Tokens {
            input,
            output,
            ..Tokens::default()
        }
    }
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, more: Tokens) {
        let add = |sum: &mut u64, more: u64| *sum = (*sum + more).min(crate::limit::MAX_COUNT);
        add(&mut self.input, more.input);
        add(&mut self.output, more.output);
        add(&mut self.cached, more.cached);
        add(&mut self.cache_write, more.cache_write);
        add(&mut self.cache_write_1h, more.cache_write_1h);
    }
}
