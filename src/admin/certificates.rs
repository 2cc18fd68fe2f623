//! The certificates in use, for `status` and `/metrics`.

use std::collections::BTreeMap;

use super::json_types::CertificateStatus;
use crate::clock;
use crate::gateway::{Snapshot, certificate_states};
use crate::telemetry::Sample;

pub fn statuses(snapshot: &Snapshot) -> Vec<CertificateStatus> {
    let states = certificate_states(snapshot, clock::wall_now()).into_iter();
    states
        .map(|state| CertificateStatus {
            hosts: state.hosts,
            source: state.source.to_owned(),
            expires: state.expires.map(|time| clock::format(time, 0)),
            state: <&str>::from(state.condition).to_owned(),
            error: state.error,
        })
        .collect()
}

/// A certificate goes by its first name. Of several with one name, the first to expire counts.
pub fn samples(snapshot: &Snapshot) -> Vec<Sample> {
    let now = clock::wall_now();
    let mut by_host = BTreeMap::new();
    for status in certificate_states(snapshot, now) {
        let left = status
            .expires
            .map_or(0, |expires| expires.since(now).as_secs());
        let least = by_host
            .entry(status.hosts.first().cloned().unwrap_or_default())
            .or_insert(left);
        *least = left.min(*least);
    }
    let help = "Time until the certificate expires. 0 if it has, or if there is none yet.";
    let sample = |(host, left): (String, u64)| {
        Sample::new("weir_certificate_expiry_seconds", help, left).label("host", &host)
    };
    by_host.into_iter().map(sample).collect()
}
