//! What a request uses, and the units in which limits count it.

/// A limit's `unit`. The words are part of a limit's identity.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Unit {
    Requests,
    Cost,
    Tokens,
    InputTokens,
    OutputTokens,
}

/// One request's use, or an estimate of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    pub cost: u64,
    /// Tokens. Those of the input include any that were cached.
    pub input: u64,
    pub output: u64,
}

impl Unit {
    pub fn word(self) -> &'static str {
        self.into()
    }

    /// The unit's name in the singular, for a sentence.
    pub fn noun(self) -> &'static str {
        match self {
            Unit::Requests => "request",
            Unit::Cost => "cost unit",
            Unit::Tokens => "token",
            Unit::InputTokens => "input token",
            Unit::OutputTokens => "output token",
        }
    }

    pub fn is_tokens(self) -> bool {
        !matches!(self, Unit::Requests | Unit::Cost)
    }

    pub fn of(self, amounts: Amounts) -> u64 {
        match self {
            Unit::Requests => 1,
            Unit::Cost => amounts.cost,
            Unit::Tokens => amounts.input + amounts.output,
            Unit::InputTokens => amounts.input,
            Unit::OutputTokens => amounts.output,
        }
    }
}

impl Amounts {
    pub fn costing(cost: u64) -> Amounts {
        Amounts {
            cost,
            ..Amounts::default()
        }
    }
}
