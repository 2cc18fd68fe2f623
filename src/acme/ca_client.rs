//! The requests that Weir makes under an ACME account.

use std::time::Duration;

use instant_acme::{
    CertificateIdentifier, Error, ExternalAccountKey, Identifier, NewAccount, NewOrder, OrderStatus,
};
use x509_parser::extensions::ParsedExtension;

use super::Account;
use super::errors::{is_problem, is_temporary};
use super::order::Order;
use super::stored_records::AccountRecord;
use super::transport::Transport;
use crate::limit::Time;
use crate::wire::Certificate;

/// An account that has been opened.
pub struct Authority(instant_acme::Account);

/// When the authority wants a certificate to be renewed (RFC 9773). Times are by the wall clock.
pub struct Advice {
    pub window: (Time, Time),
    pub ask_again_after: Duration,
}

impl Authority {
    pub async fn register(account: &Account, email: Option<&str>) -> Result<AccountRecord, Error> {
        let contact = email.map(mailto);
        let contacts = Vec::from_iter(contact.as_deref());
        let new = NewAccount {
            contact: &contacts,
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let external = account
            .external
            .as_ref()
            .map(|external| ExternalAccountKey::new(external.key_id.clone(), &external.hmac_key));
        let builder = instant_acme::Account::builder_with_http(Transport::to(account));
        let (_, credentials) = builder
            .create(&new, account.directory.clone(), external.as_ref())
            .await?;
        Ok(AccountRecord {
            credentials: serde_json::to_value(credentials)?,
            email: email.map(str::to_owned),
        })
    }

    pub async fn resume(account: &Account, record: &AccountRecord) -> Result<Authority, Error> {
        // The crate reads some fields only from text.
        let credentials = serde_json::from_str(&record.credentials.to_string())?;
        let builder = instant_acme::Account::builder_with_http(Transport::to(account));
        Ok(Authority(builder.from_credentials(credentials).await?))
    }

    pub async fn set_contact(&self, email: Option<&str>) -> Result<(), Error> {
        let contact = email.map(mailto);
        self.0
            .update_contacts(&Vec::from_iter(contact.as_deref()))
            .await
    }

    /// Whether `error`, from a new order, means that the account is deleted or deactivated.
    pub async fn is_account_gone(&self, error: &Error, record: &AccountRecord) -> bool {
        if !is_problem(error, "unauthorized") {
            return is_problem(error, "accountDoesNotExist");
        }
        // Some authorities also say `unauthorized` of a name that they will not certify. Unless the
        // text tells which it is, an update that changes nothing does.
        let text = error.to_string().to_ascii_lowercase();
        if text.contains("account") && text.contains("deactivated") {
            return true;
        }
        let update = self.set_contact(record.email.as_deref()).await;
        update.is_err_and(|error| is_problem(&error, "unauthorized"))
    }

    pub async fn place(&self, host: &str, replaces: Option<&Certificate>) -> Result<Order, Error> {
        let identifiers = [Identifier::Dns(host.to_owned())];
        let mut new = NewOrder::new(&identifiers);
        if let Some(id) = replaces.and_then(identifier) {
            new = new.replaces(id);
        }
        Ok(Order::new(self.0.new_order(&new).await?, host))
    }

    /// An earlier order that was validated. `None` if it can no longer give a certificate.
    pub async fn reopen(&self, host: &str, url: &str) -> Result<Option<Order>, Error> {
        match self.0.order(url.to_owned()).await {
            Ok(mut order) => Ok(match order.state().status {
                OrderStatus::Pending | OrderStatus::Invalid => None,
                _ => Some(Order::new(order, host)),
            }),
            Err(error @ Error::Api(_)) if !is_temporary(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn advice(&self, certificate: &Certificate) -> Result<Advice, Error> {
        let id = identifier(certificate)
            .ok_or(Error::Unsupported("a certificate without a key identifier"))?;
        let (info, ask_again_after) = self.0.renewal_info(&id).await?;
        let window = info.suggested_window;
        let [start, end] = [window.start, window.end]
            .map(|time| Time::from_secs(time.unix_timestamp().max(0) as u64));
        Ok(Advice {
            window: (start, end),
            ask_again_after,
        })
    }
}

fn mailto(email: &str) -> String {
    format!("mailto:{email}")
}

fn identifier(certificate: &Certificate) -> Option<CertificateIdentifier<'static>> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate.key.cert.first()?).ok()?;
    let issuer =
        parsed
            .extensions()
            .iter()
            .find_map(|extension| match extension.parsed_extension() {
                ParsedExtension::AuthorityKeyIdentifier(id) => id.key_identifier.as_ref(),
                _ => None,
            })?;
    Some(CertificateIdentifier::new(issuer.0.into(), parsed.raw_serial().into()).into_owned())
}
