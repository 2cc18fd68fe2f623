//! How much each algorithm admits around the edge of a window: `cargo run --example
//! boundary_burst`.

use std::time::Duration;

use weir::limit::{Limiter, Quota, QuotaError, Time, Verdict};

const MINUTE: Duration = Duration::from_secs(60);
const SECONDS: [u64; 4] = [59, 60, 90, 119];

fn main() -> Result<(), QuotaError> {
    println!("100 a minute; 100 requests arrive at each moment, and this many are admitted:\n");
    println!(
        "{:16}{}",
        "",
        SECONDS.map(|second| format!("{second:>6} s")).concat()
    );
    for (name, quota) in [
        ("token_bucket", Quota::token_bucket(100, MINUTE, 100)?),
        ("sliding_window", Quota::sliding_window(100, MINUTE)?),
        ("sliding_log", Quota::sliding_log(100, MINUTE)?),
        ("fixed_window", Quota::fixed_window(100, MINUTE)?),
    ] {
        let mut limiter = Limiter::new(quota);
        let admitted = SECONDS.map(|second| {
            let now = Time::EPOCH + Duration::from_secs(second);
            (0..100)
                .filter(|_| matches!(limiter.take(1, now), Verdict::Admit { .. }))
                .count()
        });
        println!(
            "{name:16}{}",
            admitted.map(|count| format!("{count:>8}")).concat()
        );
    }
    Ok(())
}
