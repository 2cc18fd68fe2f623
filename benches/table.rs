//! The memory store's size, its pauses and its use of two threads. Linux only.
#![allow(clippy::disallowed_methods, reason = "it measures real time")]

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};

use weir::internals::Limit;
use weir::limit::Quota;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn limit(burst: u64, max_keys: Option<u32>) -> Limit {
    Limit::new(
        Quota::token_bucket(1, Duration::from_secs(3_600), burst).expect("it is in range"),
        max_keys.map(|keys| keys as usize),
    )
}

fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("this is Linux");
    let kilobytes = status.lines().find_map(|line| {
        line.strip_prefix("VmRSS:")?
            .trim()
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()
    });
    1_024 * kilobytes.expect("this is Linux")
}

/// The longest decision, and the one that only one in 100,000 exceeds, which a busy machine
/// disturbs less.
fn slowest(limit: &Limit, keys: impl Iterator<Item = u32>) -> String {
    let mut slow = Vec::new();
    let mut decisions = 0;
    for key in keys {
        let started = Instant::now();
        black_box(limit.admits(key));
        slow.extend(Some(started.elapsed()).filter(|took| *took > Duration::from_micros(10)));
        decisions += 1;
    }
    slow.sort_unstable_by(|a, b| b.cmp(a));
    let micros = |rank: usize| slow.get(rank).map_or(10, Duration::as_micros);
    format!(
        "{} µs (p99.999 {} µs)",
        micros(0),
        micros(decisions / 100_000)
    )
}

fn size_and_pauses(keys: u32) {
    let before = resident_bytes();
    let limit = limit(1_000_000, Some(keys.max(1_000_000)));
    let growing = slowest(&limit, 0..keys);
    // The allocator gives freed memory back after a delay, when it is next used.
    for _ in 0..30 {
        std::thread::sleep(Duration::from_millis(100));
        black_box(vec![vec![1_u8; 40_000]; 8]);
    }
    let each = (resident_bytes() - before) as f64 / f64::from(keys);
    let saving = std::thread::scope(|scope| {
        let chores = scope.spawn(|| limit.sweep_and_save());
        slowest(
            &limit,
            std::iter::repeat_with(|| fastrand::u32(..keys)).take_while(|_| !chores.is_finished()),
        )
    });
    println!(
        "{keys:>10} keys: {each:.1} bytes each; worst decision {growing} while growing, {saving} while swept and saved"
    );
}

/// Decisions a second on two threads over those on one, as the median of five rounds.
fn speed_up(limit: &Limit, keys: u32) -> f64 {
    const EACH: u32 = 2_000_000;
    let rate = |threads: u32| {
        let started = Instant::now();
        std::thread::scope(|scope| {
            for thread in 0..threads {
                scope.spawn(move || {
                    (0..EACH)
                        .filter(|_| limit.admits(thread * keys + fastrand::u32(..keys)))
                        .count()
                });
            }
        });
        f64::from(threads * EACH) / started.elapsed().as_secs_f64()
    };
    let mut ratios = [(); 5].map(|()| rate(2) / rate(1));
    ratios.sort_unstable_by(f64::total_cmp);
    ratios[2]
}

fn main() {
    if let Ok(keys) = std::env::var("KEYS") {
        return size_and_pauses(keys.parse().expect("KEYS is a number"));
    }
    // Each size has a process of its own, so that none finds memory that another has freed.
    for keys in ["500000", "1000000", "10000000"] {
        let child = std::env::current_exe()
            .and_then(|program| Command::new(program).env("KEYS", keys).status());
        assert!(child.is_ok_and(|status| status.success()));
    }
    println!(
        "two threads against one, on distinct keys: {:.2}×",
        speed_up(&limit(1_000_000, Some(1_000_000)), 100_000)
    );
    println!(
        "two threads against one, refused by a global limit: {:.2}×",
        speed_up(&limit(1, None), 1)
    );
}
