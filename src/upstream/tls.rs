//! TLS toward servers.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::UpstreamTls;
use crate::wire::cryptography;

pub struct Tls {
    http1: TlsConnector,
    http2: TlsConnector,
    name: Option<ServerName<'static>>,
}

impl Tls {
    pub fn new(settings: &UpstreamTls) -> Result<Tls, String> {
        let builder = ClientConfig::builder_with_provider(Arc::new(cryptography()));
        let builder = builder
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let builder = if settings.skip_verify {
            let algorithms = builder.crypto_provider().signature_verification_algorithms;
            builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(AnyCertificate(algorithms)))
        } else {
            let system = || rustls_native_certs::load_native_certs().certs;
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(if settings.authorities.is_empty() {
                system()
            } else {
                settings.authorities.clone()
            });
            if roots.is_empty() {
                return Err(
                    "this system has no certificate authorities; install ca-certificates, or set `tls.ca`".into()
                );
            }
            builder.with_root_certificates(roots)
        };
        let config = builder.with_no_client_auth();
        let offering = |protocol: &[u8]| {
            let mut config = config.clone();
            config.alpn_protocols = vec![protocol.to_vec()];
            TlsConnector::from(Arc::new(config))
        };
        Ok(Tls {
            http1: offering(b"http/1.1"),
            http2: offering(b"h2"),
            name: settings.name.clone(),
        })
    }

    pub async fn connect(
        &self,
        host: &str,
        h2: bool,
        socket: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = self.name.clone().map_or_else(
            || ServerName::try_from(host.to_owned()).map_err(io::Error::other),
            Ok,
        )?;
        if h2 { &self.http2 } else { &self.http1 }
            .connect(name, socket)
            .await
    }
}

/// For `verify: false`. The server must still hold the key of the certificate that it shows.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
