//! The one choice of cryptography, toward clients, servers and Redis alike.

/// AWS-LC, which has the post-quantum key exchange that browsers offer.
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::aws_lc_rs::default_provider()
}

/// A failure in words that say what to do about it, where rustls's own do not.
pub fn explain_tls(error: &rustls::Error) -> String {
    use rustls::{AlertDescription, Error};

    // The verifier's errors have no type that can be matched without depending on it.
    let text = error.to_string();
    let hint = match error {
        _ if text.contains("UnsupportedCertVersion") => {
            "the certificate is of X.509 version 1; issue it again with a `subjectAltName`"
        }
        _ if text.contains("CaUsedAsEndEntity") => {
            "the certificate is an authority's own; to trust it, give it as `tls.ca`"
        }
        _ if text.contains("UnsupportedSignatureAlgorithm")
            || text.contains("parse private key") =>
        {
            KEYS
        }
        Error::AlertReceived(
            AlertDescription::HandshakeFailure | AlertDescription::ProtocolVersion,
        ) => {
            return format!("{text}: the server needs TLS 1.2 or 1.3 with ECDHE, and {KEYS}");
        }
        _ => return text,
    };
    format!("{text}: {hint}")
}

const KEYS: &str =
    "a key must be RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519, and not RSA-PSS";
