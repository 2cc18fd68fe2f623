//! What one config asks of ACME.

use super::{CertStorage, Settings};

/// The `acme` settings, with the storage that the same config names.
pub struct ActiveConfig {
    pub settings: Settings,
    pub storage: CertStorage,
}
