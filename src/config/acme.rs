//! Reads `acme`.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use foldhash::HashSet;

use super::yaml_entry::{Entry, Fields};
use super::{certificates, schema};
use crate::acme::{
    Account, DnsHook, ExternalAccount, LETS_ENCRYPT, LETS_ENCRYPT_STAGING, Settings,
};
use crate::server::Listener;
use crate::upstream::{Scheme, parse_url};

pub fn read(file: &Fields<'_>, listeners: &[Listener]) -> Option<Settings> {
    let is_used = listeners.iter().any(|listener| listener.acme);
    let Some(entry) = file.get("acme") else {
        if is_used && !file.mentions("acme") {
            file.get("listen")?.reject(
                "`tls: acme` needs an `acme` section",
                "add `acme: { hosts: example.com, agree_to_terms: true }`",
            );
        }
        return None;
    };
    let fields = entry.fields(&schema::ACME)?;
    if !is_used {
        entry.reject(
            "no listener uses these certificates",
            "add `tls: acme` to a listener",
        );
    }
    if let Some(refusal) = fields
        .get("agree_to_terms")
        .filter(|terms| terms.flag() == Some(false))
    {
        refusal.reject(
            "the certificate authority issues no certificate unless you agree to its terms",
            "read its terms of service, and then write `true`",
        );
    }
    if !file.mentions("state_dir") && !file.mentions("redis") {
        entry.reject(
            "`acme` needs `state_dir` or `redis`, or Weir would order new certificates at every start",
            "add `state_dir: /var/lib/weir`",
        );
    }
    if file.mentions("redis") && !file.mentions("secret") {
        entry.reject(
            "`acme` with Redis needs `secret`, to encrypt the private keys",
            "add `secret: \"${WEIR_SECRET}\"`, the same on every instance",
        );
    }

    let has_dns = fields.mentions("dns");
    let mut hosts = match fields.get("hosts") {
        Some(hosts) => hosts.each(|item| {
            item.parse("a host that can be certified", |text| {
                host_or_wildcard(text, has_dns)
            })
        }),
        None => hosts_of_routes(file, listeners, has_dns),
    };
    hosts.sort();
    hosts.dedup();
    if hosts.is_empty() && !fields.mentions("hosts") {
        entry.reject(
            "there is no host to obtain a certificate for",
            "add `hosts`, or give a route a `host`",
        );
    }
    let directory = fields.parse("directory", "a directory's URL", directory);
    let account = Account {
        directory: directory.unwrap_or_else(|| LETS_ENCRYPT.to_owned()),
        ca: fields
            .get("ca")
            .and_then(certificates::pem_certificates)
            .unwrap_or_default(),
        email: fields.parse("email", "an email address", email),
        external: fields
            .section("eab", &schema::EAB)
            .and_then(|fields| external(&fields)),
    };
    Some(Settings {
        hosts,
        account,
        dns: fields
            .section("dns", &schema::DNS)
            .and_then(|fields| dns(&fields)),
        has_plain_listener: listeners.iter().any(|listener| !listener.is_tls()),
    })
}

/// Those that can be certified, and for which no file and no wildcard has a certificate.
fn hosts_of_routes(file: &Fields<'_>, listeners: &[Listener], has_dns: bool) -> Vec<String> {
    let routes = file.list("routes");
    let named = routes
        .into_iter()
        .filter_map(|route| route.member("host"))
        .flat_map(Entry::list);
    let all: HashSet<String> = named
        .filter_map(|entry| host_or_wildcard(&entry.text()?, has_dns).ok())
        .collect();
    let has_wildcard = |host: &str| {
        host.split_once('.')
            .is_some_and(|(label, parent)| label != "*" && all.contains(&format!("*.{parent}")))
    };
    let hosts = all.iter().filter(|host| !has_wildcard(host)).cloned();
    let lacks = |listener: &Listener, host: &str| {
        listener.acme
            && !listener
                .certificates
                .iter()
                .any(|file| file.current().covers(host))
    };
    hosts
        .filter(|host| listeners.iter().any(|listener| lacks(listener, host)))
        .collect()
}

fn host_or_wildcard(text: &str, has_dns: bool) -> Result<String, &'static str> {
    match text.strip_prefix("*.") {
        Some(parent) if has_dns => Ok(format!("*.{}", host(parent)?)),
        Some(_) => Err("a wildcard needs a DNS challenge; add `dns: { command: PROGRAM }`"),
        None => host(text),
    }
}

fn dns(fields: &Fields<'_>) -> Option<DnsHook> {
    let entry = fields.get("command")?;
    let command = std::path::absolute(entry.path()?).ok()?;
    if !command
        .metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    {
        entry.reject(
            format!("{} is not a program that can be run", command.display()),
            "write the path of one executable file, with no arguments",
        );
    }
    let resolver = |text: &str| {
        let with_usual_port = || text.parse().map(|ip| SocketAddr::new(ip, 53));
        text.parse()
            .or_else(|_| with_usual_port())
            .map_err(|_| "write it as `192.0.2.53` or `192.0.2.53:53`")
    };
    Some(DnsHook {
        command,
        timeout: fields.duration("timeout", Duration::from_secs(120)),
        wait: fields.get("wait").and_then(Entry::duration),
        resolver: fields.parse("resolver", "an address", resolver),
    })
}

/// The name is also that of a file, so nothing but a plain host passes.
fn host(text: &str) -> Result<String, &'static str> {
    let name = text.trim_end_matches('.').to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    if name.parse::<IpAddr>().is_ok() || name.len() > 250 || !name.split('.').all(is_label) {
        return Err("write only the host name, in ASCII, with no scheme or port: `example.com`");
    }
    Ok(name)
}

fn directory(text: &str) -> Result<String, &'static str> {
    if text.eq_ignore_ascii_case("staging") {
        return Ok(LETS_ENCRYPT_STAGING.to_owned());
    }
    match parse_url(text) {
        Ok((server, _))
            if server.scheme == Scheme::Https
                || (server.scheme == Scheme::Http && server.is_loopback()) =>
        {
            Ok(text.to_owned())
        }
        _ => Err("write `staging`, or a URL that starts with `https://`"),
    }
}

fn email(text: &str) -> Result<String, &'static str> {
    match text.split_once('@') {
        Some((user, domain))
            if !user.is_empty() && !user.contains([' ', ',', '<']) && host(domain).is_ok() =>
        {
            Ok(text.to_owned())
        }
        _ => Err("write it as `ops@example.com`"),
    }
}

fn external(fields: &Fields<'_>) -> Option<ExternalAccount> {
    let key = fields.get("hmac_key")?;
    // Authorities print it in either alphabet, with or without padding.
    let text = key
        .secret()?
        .trim()
        .trim_end_matches('=')
        .replace('+', "-")
        .replace('/', "_");
    let Ok(hmac_key) = BASE64_URL_SAFE_NO_PAD.decode(text) else {
        return key.error(
            "this key is not Base64",
            "copy the key exactly as the certificate authority shows it",
        );
    };
    Some(ExternalAccount {
        key_id: fields.get("key_id")?.text()?,
        hmac_key,
    })
}
