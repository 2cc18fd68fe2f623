//! One keyed decision, beside governor's.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::num::NonZeroU32;
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use weir::internals::Limit;
use weir::limit::Quota;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Roomy enough to admit every request, and slow enough that no key goes idle.
const BURST: NonZeroU32 = NonZeroU32::new(1_000_000).unwrap();
const HOUR: Duration = Duration::from_secs(3_600);

fn decision(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("decision");
    for keys in [1_000, 1_000_000] {
        let weir = Limit::new(
            Quota::token_bucket(1, HOUR, BURST.get().into()).expect("it is in range"),
            Some(1_000_000),
        );
        let quota = governor::Quota::with_period(HOUR)
            .expect("it is not zero")
            .allow_burst(BURST);
        // As it comes, governor reads the processor's counter. Weir asks the system for the time.
        let governor = governor::RateLimiter::keyed(quota);
        let on_system_clock =
            governor::RateLimiter::dashmap_with_clock(quota, governor::clock::MonotonicClock);
        let address = |key: u32| std::net::IpAddr::from(key.to_be_bytes());
        assert!((0..keys).all(|key| weir.admits(key) && governor.check_key(&address(key)).is_ok()));
        assert!((0..keys).all(|key| on_system_clock.check_key(&address(key)).is_ok()));

        let mut random = fastrand::Rng::with_seed(1);
        group.bench_function(BenchmarkId::new("weir", keys), |run| {
            run.iter(|| black_box(weir.admits(random.u32(..keys))))
        });
        group.bench_function(BenchmarkId::new("governor", keys), |run| {
            run.iter(|| black_box(governor.check_key(&address(random.u32(..keys))).is_ok()));
        });
        group.bench_function(
            BenchmarkId::new("governor on the system clock", keys),
            |run| {
                run.iter(|| {
                    black_box(
                        on_system_clock
                            .check_key(&address(random.u32(..keys)))
                            .is_ok(),
                    )
                });
            },
        );
    }
}

criterion_group!(benches, decision);
criterion_main!(benches);
