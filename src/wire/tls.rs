//! The one choice of cryptography, toward clients, servers and Redis alike.

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but it is what Pingora's rustls build links"
)]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
