//! The words that a field may have, where no other module has a type for them. The schema lists
//! each type's variants.

use strum::{EnumString, VariantNames};

macro_rules! words {
    ($($(#[$about:meta])* $name:ident { $($(#[$spelling:meta])* $variant:ident),* $(,)? })*) => {$(
        $(#[$about])*
        #[derive(Clone, Copy, PartialEq, EnumString, VariantNames)]
        #[strum(serialize_all = "snake_case")]
        pub enum $name { $($(#[$spelling])* $variant),* }
    )*};
}

words! {
    /// A limit's `algorithm`.
    AlgorithmWord { TokenBucket, SlidingWindow, SlidingLog, FixedWindow }
    /// An upstream's `balance`, unless it is a hash.
    BalanceWord { RoundRobin, LeastBusy }
    /// `calendar.week_starts`.
    Weekday { Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday }
    /// A limit's or a login's `mode`.
    Mode { Enforce, Shadow }
    /// `on_store_error`, unless it is other numbers.
    StoreError { Local, Open, Closed }

    /// An item of `response.headers`.
    QuotaHeaders { Ietf, Legacy, #[strum(serialize = "x-ratelimit")] XRateLimit, Openai, None }
    /// `log.level`.
    LogLevel { Error, Warn, Info, Debug }
    /// `log.format`.
    LogFormat { Text, Json }
}

/// A sign-on service whose paths and headers Weir knows.
#[derive(Clone, Copy, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum AuthPreset {
    #[strum(serialize = "oauth2-proxy")]
    Oauth2Proxy,
    Authelia,
    Authentik,
}
