//! A route to a language model: what a request is estimated to use, and what tokens cost.

use super::{Amounts, Glob};
use crate::limit::MAX_COUNT;
use crate::request::{Prompt, Request};

/// A token of English or of code takes about this many bytes.
pub(super) const BYTES_PER_TOKEN: u64 = 4;

#[derive(Debug)]
pub struct Llm {
    /// Held for a request that states no maximum.
    pub max_output: u64,
    /// By model, the narrowest pattern first.
    pub prices: Vec<(Glob, Price)>,
}

/// The cost of a million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Price {
    pub output: u64,
    pub input: u64,
    pub cached: u64,
}

/// A request before it is answered.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub amounts: Amounts,
    /// `None` if the route has no prices.
    pub price: Option<Price>,
    /// Whether that is the price of a model that the request names, and no default.
    pub is_model_known: bool,
}

impl Price {
    /// `cached` are among the `input`. It is rounded up.
    pub fn of(&self, input: u64, cached: u64, output: u64) -> u64 {
        let cached = cached.min(input);
        let parts = [
            (input - cached, self.input),
            (cached, self.cached),
            (output, self.output),
        ];
        let millionths: u128 = parts
            .iter()
            .map(|&(tokens, price)| u128::from(tokens) * u128::from(price))
            .sum();
        millionths.div_ceil(1_000_000).min(MAX_COUNT.into()) as u64
    }
}

impl Llm {
    /// `cost` is the route's own, for when it has no prices.
    pub fn estimate(&self, request: &Request<'_>, cost: u64) -> Estimate {
        let unread = Prompt::default();
        let prompt = request
            .body
            .and_then(|body| body.prompt.as_deref())
            .unwrap_or(&unread);
        let last_segment = request
            .target
            .readings()
            .first()
            .and_then(|path| path.segments().last())
            .unwrap_or_default();
        // Gemini's path ends in `MODEL:ACTION`.
        let in_path = memchr::memrchr(b':', last_segment).map(|colon| &last_segment[..colon]);
        let named = prompt.models.iter().map(Vec::as_slice).chain(in_path);
        let known = named.clone().filter_map(|model| self.price_of(model)).max();
        let has_unknown = named.clone().any(|model| self.price_of(model).is_none());
        let price = if prompt.has_more_models {
            self.dearest()
        } else if has_unknown || known.is_none() {
            known.max(self.default_price())
        } else {
            known
        };

        let has_no_output = memchr::memmem::find(last_segment, b"embed").is_some();
        let most = prompt
            .max_output
            .unwrap_or(if has_no_output { 1 } else { self.max_output });
        let output = most.saturating_mul(prompt.choices.max(1)).min(MAX_COUNT);
        let input = prompt.bytes.div_ceil(BYTES_PER_TOKEN).max(1);
        let cost = price.map_or(cost, |price| price.of(input, 0, output));
        Estimate {
            amounts: Amounts {
                cost,
                input,
                output,
            },
            price,
            is_model_known: known.is_some(),
        }
    }

    /// `None` unless a pattern other than `*` matches.
    pub(super) fn price_of(&self, model: &[u8]) -> Option<Price> {
        let mut patterns = self
            .prices
            .iter()
            .filter(|(pattern, _)| pattern.as_str() != "*");
        patterns
            .find(|(pattern, _)| pattern.matches(model))
            .map(|(_, price)| *price)
    }

    /// That of `*`, or else the highest.
    fn default_price(&self) -> Option<Price> {
        let any = self
            .prices
            .iter()
            .find(|(pattern, _)| pattern.as_str() == "*");
        any.map(|(_, price)| *price).or_else(|| self.dearest())
    }

    fn dearest(&self) -> Option<Price> {
        self.prices.iter().map(|(_, price)| *price).max()
    }
}
