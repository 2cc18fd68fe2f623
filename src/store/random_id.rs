//! Random numbers for ids and salts.

/// A number from the system's generator, so that no client can predict it and no other process has it. If
/// that generator fails, the number comes from an ordinary one.
pub fn random_id() -> u64 {
    getrandom::u64().unwrap_or_else(|_| fastrand::u64(..))
}
