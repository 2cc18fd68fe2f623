//! The state of each certificate in use, for `status`, the metrics and events.

use std::time::Duration;

use super::Snapshot;
use crate::limit::Time;

/// Weir cannot renew a certificate that is in a file, so it warns this long before the expiry.
const WARN_BEFORE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Condition {
    Valid,
    /// It is being obtained for the first time, and nothing has failed yet.
    Pending,
    /// It is in a file, and has less than a week left.
    Expiring,
    /// It could not be obtained, renewed or stored.
    Failing,
    Expired,
}

pub struct CertificateState {
    pub hosts: Vec<String>,
    /// `file` or `acme`.
    pub source: &'static str,
    /// When the certificate expires, by the wall clock. `None` while there is none yet.
    pub expires: Option<Time>,
    pub condition: Condition,
    /// That it has expired, and why it could not be obtained or stored.
    pub error: Option<String>,
}

pub fn certificate_states(snapshot: &Snapshot, wall: Time) -> Vec<CertificateState> {
    let listeners = &snapshot.settings.server.listeners;
    let mut files: Vec<_> = listeners
        .iter()
        .flat_map(|listener| &listener.certificates)
        .map(|files| files.current())
        .map(|certificate| (certificate.names.clone(), certificate.expires))
        .collect();
    files.sort();
    files.dedup();
    let files =
        (files.into_iter()).map(|(names, expires)| state(names, "file", Some(expires), None, wall));
    let slots = snapshot.proxy.state.certificates.slots();
    let obtained = slots.into_iter().map(|(host, slot)| {
        let unstored = slot
            .unstored
            .map(|cause| format!("it is not stored: {cause}"));
        let expires = slot.certificate.map(|certificate| certificate.expires);
        state(vec![host], "acme", expires, slot.failure.or(unstored), wall)
    });
    files.chain(obtained).collect()
}

fn state(
    hosts: Vec<String>,
    source: &'static str,
    expires: Option<Time>,
    failure: Option<String>,
    wall: Time,
) -> CertificateState {
    let condition = match expires {
        Some(expires) if expires <= wall => Condition::Expired,
        _ if failure.is_some() => Condition::Failing,
        Some(expires) if source == "file" && expires.since(wall) < WARN_BEFORE => {
            Condition::Expiring
        }
        Some(_) => Condition::Valid,
        None => Condition::Pending,
    };
    let error = match (condition, failure) {
        (Condition::Expired, Some(cause)) => Some(format!("it has expired; {cause}")),
        (Condition::Expired, None) => Some("it has expired".to_owned()),
        (_, failure) => failure,
    };
    CertificateState {
        hosts,
        source,
        expires,
        condition,
        error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expiry_is_told_beside_a_failure_and_ahead_of_time_for_a_file() {
        let now = Time::from_micros(1 << 50);
        let told = |source, days: i64, failure: Option<&str>| {
            let expires = Some(now.shifted(days * 86_400_000_000));
            let state = state(Vec::new(), source, expires, failure.map(str::to_owned), now);
            (
                <&str>::from(state.condition),
                state.error.unwrap_or_default(),
            )
        };
        assert_eq!(
            told("acme", -1, Some("no route")),
            ("expired", "it has expired; no route".into())
        );
        assert_eq!(
            told("acme", 20, Some("no route")),
            ("failing", "no route".into())
        );
        assert_eq!(told("acme", 3, None).0, "valid");
        assert_eq!(
            [1, 8].map(|days| told("file", days, None).0),
            ["expiring", "valid"]
        );
    }
}
