//! A server's certificate with its key, and what it says of itself.

use std::sync::Arc;

use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

use crate::limit::Time;

#[derive(Clone, Debug)]
pub struct Certificate {
    pub key: Arc<CertifiedKey>,
    /// The host names for which it is valid, in lower case. One may start with `*.`.
    pub names: Vec<String>,
    /// By the wall clock.
    pub starts: Time,
    pub expires: Time,
}

impl Certificate {
    /// `None` if the first certificate of the chain is not X.509.
    pub fn new(key: CertifiedKey) -> Option<Certificate> {
        let key = Arc::new(key);
        let (_, parsed) = x509_parser::parse_x509_certificate(key.cert.first()?).ok()?;
        let mut names = Vec::new();
        for extension in parsed.subject_alternative_name().into_iter().flatten() {
            for name in &extension.value.general_names {
                if let GeneralName::DNSName(name) = name {
                    names.push(name.to_ascii_lowercase());
                }
            }
        }
        let time =
            |seconds: i64| Time::from_micros((seconds.max(0) as u64).saturating_mul(1_000_000));
        Some(Certificate {
            names,
            starts: time(parsed.validity().not_before.timestamp()),
            expires: time(parsed.validity().not_after.timestamp()),
            key: key.clone(),
        })
    }

    /// `host` is in lower case. A wildcard stands for one label (RFC 9525, section 6.3).
    pub fn covers(&self, host: &str) -> bool {
        let parent = host.split_once('.').map(|(_, parent)| parent);
        self.names
            .iter()
            .any(|name| name == host || (parent.is_some() && name.strip_prefix("*.") == parent))
    }
}
