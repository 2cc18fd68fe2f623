//! What a listener does with a new connection. Sockets stay as they are through a reload;
//! certificates do not.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::ServerName;
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use super::Listener;
use crate::wire::cryptography;

#[derive(Clone, Default)]
pub struct Acceptor {
    pub tls: Option<TlsAcceptor>,
    pub proxy_protocol: bool,
}

impl Acceptor {
    pub fn new(listener: &Listener) -> Acceptor {
        let tls = listener
            .is_tls()
            .then(|| tls(listener.certificates.clone()));
        Acceptor {
            tls,
            proxy_protocol: listener.proxy_protocol,
        }
    }
}

fn tls(certificates: Vec<Arc<CertifiedKey>>) -> TlsAcceptor {
    let mut config = ServerConfig::builder_with_provider(Arc::new(cryptography()))
        .with_safe_default_protocol_versions()
        .expect("ring supports TLS 1.2 and 1.3")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(ByName(certificates)));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    TlsAcceptor::from(Arc::new(config))
}

/// Chooses the first certificate that is valid for the name asked for, or else the first of all.
#[derive(Debug)]
struct ByName(Vec<Arc<CertifiedKey>>);

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if self.0.len() > 1
            && let Some(Ok(name)) = hello.server_name().map(ServerName::try_from)
            && let Some(found) = self.0.iter().find(|key| covers(key, &name))
        {
            return Some(found.clone());
        }
        self.0.first().cloned()
    }
}

fn covers(key: &CertifiedKey, name: &ServerName<'_>) -> bool {
    let parsed = key.end_entity_cert().and_then(ParsedCertificate::try_from);
    parsed.is_ok_and(|certificate| rustls::client::verify_server_name(&certificate, name).is_ok())
}
