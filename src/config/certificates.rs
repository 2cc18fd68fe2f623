//! Reads certificate files: a listener's chain and key, and lists of authorities.

use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;

use super::file_reader::{Input, Reader};
use super::schema;
use super::yaml_entry::Entry;
use crate::clock;
use crate::wire::{Certificate, CertificateFiles, cryptography, explain_tls, pem};

/// A certificate that has less than this left gets a warning.
const EXPIRES_SOON: Duration = Duration::from_secs(14 * 86_400);

const PEM_HELP: &str = "it should hold whole `-----BEGIN CERTIFICATE-----` blocks";

/// Why a chain and a key cannot be served.
struct Fault {
    /// The field whose file is wrong, if only one can be.
    field: Option<&'static str>,
    message: String,
    help: &'static str,
}

impl Fault {
    fn new(field: Option<&'static str>, message: impl Into<String>, help: &'static str) -> Fault {
        Fault {
            field,
            message: message.into(),
            help,
        }
    }
}

/// The certificates in the PEM file that `entry` names.
pub fn pem_certificates(entry: Entry<'_>) -> Option<Vec<CertificateDer<'static>>> {
    chain(&entry.file_text()?).map_or_else(|fault| entry.error(fault.message, fault.help), Some)
}

/// One `{ cert, key }` of a listener's `tls`.
pub fn read(entry: Entry<'_>) -> Option<Arc<CertificateFiles>> {
    if !entry.is_map() {
        return entry.error(
            "this is not a certificate",
            "write `acme`, or `{ cert: site.pem, key: site.key }`",
        );
    }
    let fields = entry.fields(&schema::CERTIFICATE)?;
    let [cert, key] = ["cert", "key"].map(|name| fields.get(name));
    let texts = [cert, key].map(|place| place?.file_text());
    let [Some(cert_text), Some(key_text)] = texts else {
        return None;
    };
    match parse(&cert_text, &key_text) {
        Ok(certificate) => {
            check_dates(cert?, &certificate);
            let key = key?.private_path("the private key")?;
            let files = CertificateFiles::new(cert?.path()?, key, certificate);
            Some(Arc::new(files))
        }
        Err(fault) => {
            let place = fault.field.and_then(|name| fields.get(name));
            place.unwrap_or(entry).error(fault.message, fault.help)
        }
    }
}

/// Reads a running listener's certificate again, without the rest of the config. Gives `None` if
/// the files are not valid, and in either case the files as they were read.
pub fn reload(files: &CertificateFiles) -> (Option<Certificate>, Vec<Input>) {
    let reader = Reader::new("".as_ref());
    let [cert, key] = [&files.cert, &files.key]
        .map(|path| Some(reader.with_text(reader.open(path, None)?, str::to_owned)));
    let certificate = cert
        .zip(key)
        .and_then(|(cert, key)| parse(&cert, &key).ok());
    (certificate, reader.finish().1)
}

fn chain(text: &str) -> Result<Vec<CertificateDer<'static>>, Fault> {
    pem::certificates(text).map_err(|cause| {
        let message = format!("this file's certificates cannot be read: {cause}");
        Fault::new(Some("cert"), message, PEM_HELP)
    })
}

fn parse(cert: &str, key: &str) -> Result<Certificate, Fault> {
    let chain = chain(cert)?;
    // rustls looks only at the first certificate, and would send a damaged second one to clients.
    let is_damaged = |der: &CertificateDer<'_>| x509_parser::parse_x509_certificate(der).is_err();
    if let Some(index) = chain.iter().position(is_damaged) {
        let message = format!("certificate {} in this file is damaged", index + 1);
        return Err(Fault::new(Some("cert"), message, PEM_HELP));
    }
    let key = pem::private_key(key)
        .map_err(|help| Fault::new(Some("key"), "this file holds no private key", help))?;
    let certified = CertifiedKey::from_der(chain, key, &cryptography());
    let certified = certified.map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => Fault::new(
            Some("key"),
            "this key does not belong to the certificate",
            "check the key, and put the site's own certificate first in `cert`",
        ),
        error => {
            let cause = explain_tls(&error);
            let message = format!("this certificate or its key cannot be used: {cause}");
            Fault::new(None, message, "")
        }
    })?;
    Certificate::new(certified)
        .ok_or_else(|| Fault::new(None, "this certificate cannot be read", ""))
}

fn check_dates(entry: Entry<'_>, certificate: &Certificate) {
    let now = clock::wall_now();
    let expires = clock::format(certificate.expires, 0);
    let help = "renew the certificate, or write `tls: acme` so that Weir renews it";
    if certificate.expires <= now {
        entry.warn(format!("this certificate expired at {expires}"), help);
    } else if certificate.expires.since(now) < EXPIRES_SOON {
        entry.warn(format!("this certificate expires soon, at {expires}"), help);
    } else if certificate.starts > now {
        entry.warn(
            format!(
                "this certificate is not valid before {}",
                clock::format(certificate.starts, 0)
            ),
            "check the clock",
        );
    }
}
