//! Obtains and renews certificates from an ACME authority (RFC 8555).
//!
//! Each host has a certificate of its own, so one that cannot be had holds up no other.
//!
//! | File | Job |
//! |---|---|
//! | `cert_resolver` | What listeners read: the certificates in use, and the challenges that are pending |
//! | `cert_manager` | Decides when to order, and which instance does |
//! | `renewal_schedule` | When one host is due, and how long a failure puts that off |
//! | `issuance` | One attempt to obtain a certificate |
//! | `accounts`, `challenges` | The account and the pending challenges, which instances share |
//! | `ca_client`, `order`, `transport` | The requests to the authority |
//! | `dns_hook`, `dns_lookup` | Publishing the record of a DNS challenge, and waiting for it to appear |
//! | `errors` | Which errors are temporary, and how long to wait after one |
//! | `cert_storage`, `records` | What is kept in `state_dir` and in Redis |
//!
//! The invariant: only the config causes an order, and a certificate is replaced only by a newer
//! one that is whole.

mod accounts;
mod active_config;
mod ca_client;
mod cert_manager;
mod cert_resolver;
mod cert_storage;
mod challenges;
mod dns_hook;
mod dns_lookup;
mod errors;
mod issuance;
mod order;
mod renewal_schedule;
mod settings;
mod stored_records;
mod transport;

pub use cert_manager::CertManager;
pub use cert_resolver::{CertStore, PROTOCOL};
pub use cert_storage::CertStorage;
pub use settings::{
    Account, DnsHook, ExternalAccount, LETS_ENCRYPT, LETS_ENCRYPT_STAGING, Settings,
};
