//! Prometheus metrics. Every label's value comes from the config, never from a request.

use prometheus::core::Collector;
use prometheus::{
    CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts,
    Registry, TextEncoder,
};
use strum::IntoEnumIterator;

use super::log;
use crate::engine::{ChallengeEvent, Engine};

pub struct Metrics {
    registry: Registry,
    pub(super) requests: IntCounterVec,
    pub(super) responses: IntCounterVec,
    pub(super) duration: HistogramVec,
    pub(super) decisions: IntCounterVec,
    pub(super) classes: IntCounterVec,
    pub(super) logins: IntCounterVec,
    pub(super) tokens: IntCounterVec,
    pub(super) estimated: IntCounterVec,
    pub(super) access_dropped: IntCounter,
    pub upstream_errors: IntCounterVec,
    pub(super) caps: IntCounterVec,
    pub(super) over_share: IntCounterVec,
    pub reloads: IntCounterVec,
    pub state_errors: IntCounter,
    pub connections: IntGauge,
    pub connections_refused: IntCounter,
    pub connections_parked: IntCounter,
    pub paced_refusals: IntCounter,
    pub fast_refusals: IntCounter,
    pub accepts_deferred: IntGauge,
}

/// A value that is read when metrics are scraped. A name that ends in `_total` is a counter.
pub struct Sample {
    name: &'static str,
    help: &'static str,
    labels: Vec<(&'static str, String)>,
    value: u64,
}

impl Sample {
    pub fn new(name: &'static str, help: &'static str, value: u64) -> Sample {
        Sample {
            name,
            help,
            labels: Vec::new(),
            value,
        }
    }

    pub fn label(mut self, name: &'static str, value: &str) -> Sample {
        self.labels.push((name, value.to_owned()));
        self
    }
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> C {
    let metric = metric.expect("names and labels are valid constants");
    registry
        .register(Box::new(metric.clone()))
        .expect("each metric is registered once");
    metric
}

impl Metrics {
    pub(super) fn new() -> Metrics {
        let registry = Registry::new();
        let counters = |name, help, labels| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let gauge = |name, help| register(&registry, IntGauge::new(name, help));
        let buckets = vec![
            0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0,
        ];
        let duration = HistogramOpts::new(
            "weir_request_duration_seconds",
            "Time that forwarded requests took.",
        )
        .buckets(buckets);
        let reloads = counters(
            "weir_reloads_total",
            "Attempts to reload the config.",
            &["result"],
        );
        register(&registry, Ok(log::DROPPED.clone()));
        for result in ["ok", "error"] {
            reloads.with_label_values(&[result]);
        }
        Metrics {
            requests: counters(
                "weir_requests_total",
                "Requests, by what became of them.",
                &["route", "outcome"],
            ),
            responses: counters(
                "weir_responses_total",
                "Answers, by the class of their status.",
                &["route", "status"],
            ),
            duration: register(&registry, HistogramVec::new(duration, &["route"])),
            decisions: counters(
                "weir_decisions_total",
                "What each limit decided.",
                &["limit", "outcome"],
            ),
            classes: counters(
                "weir_class_requests_total",
                "Requests of each class of visitors, by whether they were served.",
                &["class", "result"],
            ),
            logins: counters(
                "weir_logins_total",
                "Login attempts that were forwarded.",
                &["route", "result"],
            ),
            tokens: counters(
                "weir_tokens_total",
                "Tokens that were charged on routes with llm.",
                &["route", "kind"],
            ),
            estimated: counters(
                "weir_estimated_total",
                "Requests on routes with llm whose charge rests on an estimate.",
                &["route"],
            ),
            access_dropped: counter(
                "weir_access_log_dropped_total",
                "Access lines that could not be written.",
            ),
            upstream_errors: counters(
                "weir_upstream_errors_total",
                "Requests that an upstream failed.",
                &["upstream"],
            ),
            caps: counters(
                "weir_cap_reached_total",
                "Connections and requests that a cap turned away or ended.",
                &["cap"],
            ),
            over_share: counters(
                "weir_over_share_total",
                "Requests refused for being over their client's fair share.",
                &["limit", "upstream"],
            ),
            state_errors: counter(
                "weir_state_save_errors_total",
                "Saves of the state file that failed.",
            ),
            connections: gauge("weir_connections", "Client connections that are open."),
            connections_refused: counter(
                "weir_connections_refused_total",
                "Connections closed at a cap on their number.",
            ),
            connections_parked: counter(
                "weir_connections_parked_total",
                "Times that an idle HTTP/1 connection was parked to save memory.",
            ),
            paced_refusals: counter(
                "weir_paced_refusals_total",
                "Refusals that paused their connection, because it ignores Retry-After.",
            ),
            fast_refusals: counter(
                "weir_fast_refusals_total",
                "Requests that were refused on the fast path.",
            ),
            accepts_deferred: gauge(
                "weir_accepts_deferred",
                "1 while a flood has new connections held back until they speak.",
            ),
            reloads,
            registry,
        }
    }

    /// The text exposition, with the engine's gauges and `more`.
    pub fn render(&self, engine: &Engine, mut more: Vec<Sample>) -> String {
        more.extend(samples(engine));
        more.sort_by_key(|sample| sample.name);
        let mut families = self.registry.gather();
        families.extend(
            engine
                .redis
                .iter()
                .flat_map(|redis| redis.latency.collect()),
        );
        families.extend(
            more.chunk_by(|a, b| a.name == b.name)
                .filter_map(|samples| family(samples).ok())
                .flatten(),
        );
        TextEncoder::new()
            .encode_to_string(&families)
            .unwrap_or_default()
    }
}

fn family(samples: &[Sample]) -> prometheus::Result<Vec<prometheus::proto::MetricFamily>> {
    let Sample {
        name, help, labels, ..
    } = &samples[0];
    let (options, names) = (
        Opts::new(*name, *help),
        labels.iter().map(|(name, _)| *name).collect::<Vec<_>>(),
    );
    let (counters, gauges) = (
        CounterVec::new(options.clone(), &names)?,
        GaugeVec::new(options, &names)?,
    );
    for sample in samples {
        let values: Vec<_> = sample.labels.iter().map(|(_, value)| value).collect();
        counters
            .with_label_values(&values)
            .inc_by(sample.value as f64);
        gauges.with_label_values(&values).set(sample.value as f64);
    }
    Ok(if name.ends_with("_total") {
        counters.collect()
    } else {
        gauges.collect()
    })
}

fn samples(engine: &Engine) -> Vec<Sample> {
    use std::sync::atomic::Ordering::Relaxed;
    let mut samples = Vec::new();
    for (limit, table) in engine.tables() {
        let labelled =
            |(name, help, value)| Sample::new(name, help, value).label("limit", &limit.name);
        samples.extend(
            [
                (
                    "weir_limit_keys",
                    "Keys held in memory.",
                    table.keys() as u64,
                ),
                (
                    "weir_limit_evictions_total",
                    "Keys in use that were forgotten at max_keys.",
                    table.evictions.load(Relaxed),
                ),
                (
                    "weir_limit_overflows_total",
                    "Requests counted in an overflow allowance.",
                    table.overflows.load(Relaxed),
                ),
                (
                    "weir_queue_depth",
                    "Requests that are waiting.",
                    engine.state.queues.depth(table.id()) as u64,
                ),
            ]
            .map(labelled),
        );
    }
    let state = &engine.state;
    if engine.policy.visitors.is_some() {
        samples.extend(ChallengeEvent::iter().map(|event| {
            let help = "Challenges that were issued, and what became of them.";
            Sample::new("weir_challenges_total", help, state.visitors.total(event))
                .label("result", event.into())
        }));
    }
    let mut add = |name, help, value| samples.push(Sample::new(name, help, value));
    if let Some(redis) = &engine.redis {
        add(
            "weir_store_errors_total",
            "Calls to Redis that failed or timed out.",
            redis.errors(),
        );
        add(
            "weir_store_fallback",
            "1 while Redis is down and on_store_error is in force.",
            redis.outage().is_some().into(),
        );
        add(
            "weir_store_pending_charges",
            "Charges that wait to be applied in Redis.",
            state.redis_backlog.waiting() as u64,
        );
    }
    if state.usage.is_on() {
        add(
            "weir_usage_unstored",
            "1 while usage cannot be stored.",
            state.usage.failure().is_some().into(),
        );
    }
    if engine
        .policy
        .api_keys
        .as_ref()
        .is_some_and(|keys| keys.verify.is_some())
    {
        add(
            "weir_verified_keys",
            "Keys that the service has vouched for, in memory.",
            state.verified.count() as u64,
        );
        add(
            "weir_verify_failing",
            "1 if the last call to verify a key failed.",
            state.verified.failure().is_some().into(),
        );
    }
    samples
}
