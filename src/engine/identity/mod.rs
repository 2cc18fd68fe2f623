//! Finds out who has sent a request: by its API key, a key service or a JWT.

pub mod challenge_verifier;
pub mod crawler_and_geo;
pub mod current_keys;
pub mod identify;
pub mod jwt_cache;
pub mod password_checks;
pub mod reverse_dns;
pub mod revocation;
pub mod verified_keys;
pub mod visitor_stats;
