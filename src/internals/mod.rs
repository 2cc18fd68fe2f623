//! Ways in for the benchmarks and the fuzzer. Nothing here is a stable interface.

#[cfg(feature = "internals")]
mod bench;
mod fuzz;
mod fuzz_decisions;
mod fuzz_visitors;

#[cfg(feature = "internals")]
pub use bench::Limit;
pub use fuzz::PARSERS;
