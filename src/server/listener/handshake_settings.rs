//! What a listener does with a new connection. Sockets stay as they are through a reload;
//! certificates do not.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::acme::{self, CertStore};
use crate::clock;
use crate::server::{Asker, Listener};
use crate::wire::{Certificate, CertificateFiles, cryptography};

/// One listener's settings for the handshake of a new connection.
#[derive(Clone, Default)]
pub struct Acceptor {
    pub tls: Option<TlsAcceptor>,
    pub proxy_protocol: bool,
    pub redirect_to_https: bool,
    pub port: u16,
    pub decide: Option<(Asker, u8)>,
}

impl Acceptor {
    pub fn new(index: usize, listener: &Listener, cert_store: &Arc<CertStore>) -> Acceptor {
        let certificates = ByName {
            files: listener.certificates.clone(),
            cert_store: listener.acme.then(|| cert_store.clone()),
        };
        Acceptor {
            tls: listener.is_tls().then(|| tls(certificates)),
            decide: listener.decide.map(|asker| (asker, index as u8)),
            port: listener.address.port(),
            proxy_protocol: listener.proxy_protocol,
            redirect_to_https: listener.redirect_to_https,
        }
    }
}

fn tls(certificates: ByName) -> TlsAcceptor {
    let mut protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    if certificates.cert_store.is_some() {
        protocols.push(acme::PROTOCOL.to_vec());
    }
    let mut config = ServerConfig::builder_with_provider(Arc::new(cryptography()))
        .with_safe_default_protocol_versions()
        .expect("AWS-LC supports TLS 1.2 and 1.3")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(certificates));
    config.alpn_protocols = protocols;
    TlsAcceptor::from(Arc::new(config))
}

/// Chooses a certificate for the name that a client asks for. It only looks, so no client can cause
/// an order.
#[derive(Debug)]
struct ByName {
    files: Vec<Arc<CertificateFiles>>,
    cert_store: Option<Arc<CertStore>>,
}

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().unwrap_or_default();
        let cert_store = self.cert_store.as_deref();
        if let Some(cert_store) = cert_store
            && hello
                .alpn()
                .is_some_and(|protocols| protocols.eq([acme::PROTOCOL]))
        {
            return cert_store.proof_by_handshake(name);
        }
        let files = || self.files.iter().map(|files| files.current());
        let obtained = cert_store
            .into_iter()
            .flat_map(|cert_store| cert_store.certificates_for(name));
        let fitting = files().filter(|certificate| certificate.covers(name));
        best(fitting.chain(obtained.map(Arc::new)), &hello).or_else(|| {
            let obtained = cert_store.and_then(CertStore::first_certificate);
            best(files().chain(obtained.map(Arc::new)), &hello)
        })
    }
}

/// Prefers a certificate that is valid now, then one whose key the client can verify, then one with
/// the exact name, and then the earliest candidate.
fn best(
    candidates: impl Iterator<Item = Arc<Certificate>>,
    hello: &ClientHello<'_>,
) -> Option<Arc<CertifiedKey>> {
    let now = clock::wall_now();
    let name = hello.server_name().unwrap_or_default();
    let chosen = candidates.min_by_key(|certificate| {
        // rustls has already removed the schemes that none of the client's cipher suites allows.
        let signer = certificate.key.key.choose_scheme(hello.signature_schemes());
        let is_exact = certificate.names.iter().any(|own| own == name);
        (!certificate.is_valid_at(now), signer.is_none(), !is_exact)
    })?;
    Some(chosen.key.clone())
}
