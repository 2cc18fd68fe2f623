//! What a listener does with a new connection. Sockets stay as they are through a reload;
//! certificates do not.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use super::Listener;
use crate::acme::{self, Shelf};
use crate::wire::{Certificate, cryptography};

#[derive(Clone, Default)]
pub struct Acceptor {
    pub tls: Option<TlsAcceptor>,
    pub proxy_protocol: bool,
    pub redirect_to_https: bool,
}

impl Acceptor {
    pub fn new(listener: &Listener, shelf: &Arc<Shelf>) -> Acceptor {
        let certificates = ByName {
            files: listener.certificates.clone(),
            shelf: listener.acme.then(|| shelf.clone()),
        };
        Acceptor {
            tls: listener.is_tls().then(|| tls(certificates)),
            proxy_protocol: listener.proxy_protocol,
            redirect_to_https: listener.redirect_to_https,
        }
    }
}

fn tls(certificates: ByName) -> TlsAcceptor {
    let mut protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    if certificates.shelf.is_some() {
        protocols.push(acme::PROTOCOL.to_vec());
    }
    let mut config = ServerConfig::builder_with_provider(Arc::new(cryptography()))
        .with_safe_default_protocol_versions()
        .expect("ring supports TLS 1.2 and 1.3")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(certificates));
    config.alpn_protocols = protocols;
    TlsAcceptor::from(Arc::new(config))
}

/// Chooses the first certificate that is valid for the name asked for, or else the first of all.
/// Those from files come first. It only looks, so no client can cause an order.
#[derive(Debug)]
struct ByName {
    files: Vec<Certificate>,
    shelf: Option<Arc<Shelf>>,
}

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().unwrap_or_default();
        let Some(shelf) = &self.shelf else {
            return self.file_for(name).or_else(|| self.first_file());
        };
        if hello
            .alpn()
            .is_some_and(|protocols| protocols.eq([acme::PROTOCOL]))
        {
            return shelf.proof_by_handshake(name);
        }
        self.file_for(name)
            .or_else(|| shelf.key_for(name))
            .or_else(|| self.first_file())
            .or_else(|| shelf.first_key())
    }
}

impl ByName {
    fn file_for(&self, name: &str) -> Option<Arc<CertifiedKey>> {
        let found = self.files.iter().find(|file| file.covers(name))?;
        Some(found.key.clone())
    }

    fn first_file(&self) -> Option<Arc<CertifiedKey>> {
        Some(self.files.first()?.key.clone())
    }
}
