//! Certificates from files: how they are read, chosen and renewed.

use rcgen::date_time_ymd;

use crate::assert_has;
use crate::support::*;

/// A TLS listener with `NAME.pem` and `NAME.key` for each of `names`.
fn listening(names: &[&str]) -> String {
    let files = names
        .iter()
        .map(|name| format!("{{ cert: {name}.pem, key: {name}.key }}"));
    let files = Vec::from_iter(files).join(", ");
    format!("listen: {{ address: '127.0.0.1:0', tls: [{files}] }}\n")
}

/// What OpenSSL prints of a handshake, with the whole chain in PEM.
fn handshake(weir: &Weir, options: &str) -> String {
    let line = format!(
        "openssl s_client -connect {} -showcerts {options}",
        weir.address
    );
    Scratch::output(&mut weir.files.shell(&line)).out
}

fn as_openssl_prints(pem: &str) -> String {
    pem.trim().replace('\r', "")
}

#[test]
fn a_chain_is_served_whole_however_it_was_joined_or_is_refused_with_the_cause() {
    let authority = Authority::new();
    let (site, issuer) = (authority.issue("a.test"), authority.pem());
    let leaf = site.cert.trim();
    let both = format!("{leaf}\n{issuer}");
    let files = Scratch::new().certificate("site", &site);
    let weir = files.serve(&Backend::start(), &listening(&["site"]));
    for chain in [
        format!("{leaf}{issuer}"),
        format!("{leaf} {issuer}"),
        format!("{leaf}\r\n\u{feff}{issuer}"),
        format!("{leaf}\n  {}", issuer.replace('\n', "\n  ")),
        format!("{}{both}", site.key.trim()),
        format!("subject=CN = a.test\n{leaf}\nBag Attributes\n{issuer}"),
        both.replace('\n', " "),
    ] {
        weir.files.write("site.pem", &chain);
        weir.reload(&listening(&["site"]));
        assert_has!(
            handshake(&weir, ""),
            as_openssl_prints(leaf),
            as_openssl_prints(&issuer)
        );
    }

    let without_line = |skipped| {
        let lines = issuer
            .lines()
            .enumerate()
            .filter(|(index, _)| *index != skipped);
        Vec::from_iter(lines.map(|(_, line)| line)).join("\n")
    };
    for (rest, cause) in [
        (issuer[..200].to_owned(), "certificate 2 is cut short"),
        (without_line(0), "line is missing or altered"),
        (without_line(3), "certificate 2 in this file is damaged"),
        (
            issuer.replace("-----", "----"),
            "line is missing or altered",
        ),
        (
            issuer.replace(" CERT", " TRUSTED CERT"),
            "line is missing or altered",
        ),
    ] {
        weir.files.write("site.pem", format!("{leaf}\n{rest}"));
        assert_has!(weir.files.run("check").err, cause);
    }
    weir.files.write("site.pem", site.der());
    assert_has!(weir.files.run("check").err, "convert it to PEM");
}

#[test]
fn a_valid_certificate_wins_and_then_an_exact_name_and_then_the_first() {
    let authority = Authority::new();
    let all = [
        (
            "expired",
            authority.issue_with("a.site.test", |params| {
                params.not_after = date_time_ymd(2020, 1, 1)
            }),
        ),
        (
            "early",
            authority.issue_with("b.site.test", |params| {
                params.not_before = date_time_ymd(2200, 1, 1)
            }),
        ),
        ("wildcard", authority.issue("*.site.test")),
        ("exact", authority.issue("a.site.test")),
        ("second", authority.issue("a.site.test")),
    ];
    let files = all.iter().fold(Scratch::new(), |files, (name, identity)| {
        files.certificate(name, identity)
    });
    let weir = files.serve(
        &Backend::start(),
        &listening(&all.each_ref().map(|(name, _)| *name)),
    );
    let shown = ["a.site.test", "b.site.test", "other.test"].map(|name| {
        let printed = handshake(&weir, &format!("-servername {name}"));
        let found = all
            .iter()
            .find(|(_, identity)| printed.contains(&as_openssl_prints(&identity.cert)));
        found.unwrap().0
    });
    assert_eq!(shown, ["exact", "wildcard", "wildcard"]);
}

#[test]
fn each_client_gets_the_kind_of_key_that_it_can_use() {
    let ecdsa = Authority::new().issue("a.test");
    let files = Scratch::new().certificate("ecdsa", &ecdsa);
    let making = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=a.test \
                  -addext subjectAltName=DNS:a.test -keyout rsa.key -out rsa.pem";
    Scratch::output(&mut files.shell(making)).ok();
    let rsa = files.read("rsa.pem");
    let weir = files.serve(&Backend::start(), &listening(&["ecdsa", "rsa"]));
    for (options, wanted) in [
        ("", &ecdsa.cert),
        ("-sigalgs rsa_pss_rsae_sha256", &rsa),
        ("-tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256", &rsa),
        ("-tls1_2 -cipher ECDHE-ECDSA-AES128-GCM-SHA256", &ecdsa.cert),
    ] {
        assert_has!(
            handshake(&weir, &format!("-servername a.test {options}")),
            as_openssl_prints(wanted)
        );
    }
}

#[test]
fn no_other_files_fault_holds_back_a_renewed_certificate() {
    let authority = Authority::new();
    let routes =
        "routes: [{ name: listed, when: { ip: { file: list } }, deny: 403 }, { name: rest }]";
    let policy = listening(&["other", "site"]) + routes;
    let weir = Scratch::new()
        .certificate("other", &authority.issue("other.test"))
        .certificate("site", &authority.issue("a.test"))
        .file("list", "192.0.2.1")
        .serve(&Backend::start(), &policy);
    let renew = |year: i32| {
        let renewed = authority.issue_with("a.test", |params| {
            params.not_after = date_time_ymd(year, 1, 1)
        });
        weir.files.write("site.key", &renewed.key);
        weir.files.write("site.pem", &renewed.cert);
        until("the renewed certificate serves", || {
            authority.connect(weir.address, "a.test").1 == renewed.der()
        });
        assert_has!(weir.ctl("status").out, format!("{year}-01-01"));
    };

    // A changed listener needs a restart, so the old one stays, with files that are no longer named.
    weir.reload(routes);
    renew(2200);
    weir.reload(&policy);
    for (year, name) in [(2201, "list"), (2202, "other.pem"), (2203, "weir.yaml")] {
        weir.files.write(name, "{ damaged");
        assert_ne!(weir.ctl("reload").code, 0);
        renew(year);
    }
    assert_eq!(weir.metric("weir_config_valid"), 0);
    authority.connect(weir.address, "other.test");
}

#[test]
fn a_file_that_never_stops_changing_does_not_hold_back_a_renewed_certificate() {
    use std::io::Write;

    let authority = Authority::new();
    let policy = listening(&["site"]) + "client_ip: { trusted_proxies: { file: list } }";
    let files = Scratch::new().certificate("site", &authority.issue("a.test"));
    let weir = files.file("list", "").serve(&Backend::start(), &policy);
    let mut list = std::fs::File::create(weir.files.path("list")).unwrap();
    list.write_all(b"192.0.2.1\n").unwrap();
    let renewed = authority.issue("a.test");
    weir.files.write("site.key", &renewed.key);
    weir.files.write("site.pem", &renewed.cert);
    until("the renewed certificate serves", || {
        list.write_all(b"192.0.2.1\n").unwrap();
        authority.connect(weir.address, "a.test").1 == renewed.der()
    });
}

#[test]
fn a_client_that_offers_the_post_quantum_key_exchange_gets_it() {
    let authority = Authority::new();
    let files = Scratch::new().certificate("site", &authority.issue("a.test"));
    let weir = files.serve(&Backend::start(), &listening(&["site"]));
    let name = "a.test".try_into().unwrap();
    let mut tls = rustls::ClientConnection::new(authority.client("h2"), name).unwrap();
    tls.complete_io(&mut Connection::socket(weir.address))
        .unwrap();
    let group = tls.negotiated_key_exchange_group().unwrap();
    assert_eq!(group.name(), rustls::NamedGroup::X25519MLKEM768);
}
