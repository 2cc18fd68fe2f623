//! A certificate authority of the test's own.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use super::Connection;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// In PEM.
pub struct Identity {
    pub cert: String,
    pub key: String,
}

pub(super) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

impl Authority {
    pub fn new() -> Authority {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "test authority");
        Authority(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, name: &str) -> Identity {
        self.issue_with(name, |_| {})
    }

    pub fn issue_with(&self, name: &str, edit: impl FnOnce(&mut CertificateParams)) -> Identity {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        edit(&mut params);
        let cert = params.signed_by(&key, &self.0).unwrap();
        Identity {
            cert: cert.pem(),
            key: key.serialize_pem(),
        }
    }

    pub fn client(&self, protocol: &str) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        Arc::new(config)
    }

    /// An HTTP/1.1 connection that is verified for `name`, and the certificate that it showed.
    pub fn connect(
        &self,
        address: SocketAddr,
        name: &str,
    ) -> (Connection, CertificateDer<'static>) {
        let mut tls =
            ClientConnection::new(self.client("http/1.1"), name.to_owned().try_into().unwrap())
                .unwrap();
        let mut socket = Connection::socket(address);
        tls.complete_io(&mut socket).unwrap();
        let shown = tls.peer_certificates().unwrap()[0].clone();
        (Connection::over(StreamOwned::new(tls, socket)), shown)
    }
}

impl Identity {
    pub fn der(&self) -> CertificateDer<'static> {
        CertificateDer::from_pem_slice(self.cert.as_bytes()).unwrap()
    }

    /// Wraps the sockets of a [`super::Backend`].
    pub fn acceptor(&self) -> impl Fn(TcpStream) -> Connection + Send + use<> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap();
        let config = Arc::new(
            builder
                .with_no_client_auth()
                .with_single_cert(vec![self.der()], key)
                .unwrap(),
        );
        move |socket| {
            Connection::over(StreamOwned::new(
                ServerConnection::new(config.clone()).unwrap(),
                socket,
            ))
        }
    }
}
