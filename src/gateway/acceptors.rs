//! What each listener does with a new connection. Sockets stay as they are through a reload;
//! certificates do not.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::ServerName;
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::config::{Listener, cryptography};

#[derive(Clone, Default)]
pub struct Acceptor {
    pub tls: Option<TlsAcceptor>,
    pub proxy_protocol: bool,
}

/// The first certificate that is valid for the name asked for, or else the first of all.
#[derive(Debug)]
struct ByName(Vec<Arc<CertifiedKey>>);

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello
            .server_name()
            .and_then(|name| ServerName::try_from(name).ok())
            .filter(|_| self.0.len() > 1);
        let covers = |key: &&Arc<CertifiedKey>| {
            let parsed = key
                .end_entity_cert()
                .and_then(ParsedCertificate::try_from)
                .ok();
            parsed
                .zip(name.as_ref())
                .is_some_and(|(certificate, name)| {
                    rustls::client::verify_server_name(&certificate, name).is_ok()
                })
        };
        name.as_ref()
            .and_then(|_| self.0.iter().find(covers))
            .or(self.0.first())
            .cloned()
    }
}

pub fn build(listener: &Listener) -> Acceptor {
    let tls = (!listener.certificates.is_empty()).then(|| {
        let resolver = Arc::new(ByName(listener.certificates.clone()));
        let builder = ServerConfig::builder_with_provider(Arc::new(cryptography()));
        let builder = builder
            .with_safe_default_protocol_versions()
            .expect("ring supports TLS 1.2 and 1.3");
        let mut config = builder.with_no_client_auth().with_cert_resolver(resolver);
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        TlsAcceptor::from(Arc::new(config))
    });
    Acceptor {
        tls,
        proxy_protocol: listener.proxy_protocol,
    }
}

/// The running listeners, with the certificates that `new` has for them, and whether `new` differs
/// in any other way.
pub fn keep_running(mut new: Vec<Listener>, running: &[Listener]) -> (Vec<Listener>, bool) {
    let kind = |listener: &Listener| {
        (
            listener.address,
            listener.certificates.is_empty(),
            listener.proxy_protocol,
        )
    };
    let mut changed = new.len() != running.len();
    let kept = running.iter().map(|listener| {
        match new.iter().position(|other| kind(other) == kind(listener)) {
            Some(same) => new.remove(same),
            None => {
                changed = true;
                listener.clone()
            }
        }
    });
    (kept.collect(), changed)
}
