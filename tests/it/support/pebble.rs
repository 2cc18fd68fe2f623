//! A real ACME server, to which every name is `127.0.0.1`.

use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::tls::provider;
use super::{Authority, Connection, Process, Scratch, free_port, get, until};

pub struct Pebble {
    /// The ports on which it checks challenges.
    pub http_port: u16,
    pub tls_port: u16,
    /// The authority of its own listeners, and not of what it issues.
    pub own: Authority,
    port: u16,
    management_port: u16,
    resolver_port: u16,
    control_port: u16,
    files: Scratch,
    processes: Vec<Process>,
}

fn loopback(port: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], port))
}

impl Pebble {
    /// It is not running yet. Its certificates last `seconds`, and it refuses `blocked.test`.
    pub fn prepare(seconds: u64) -> Pebble {
        let own = Authority::new();
        let identity = own.issue("localhost");
        let [http_port, tls_port, port, management_port, resolver_port] =
            [(); 5].map(|()| free_port());
        let config = serde_json::json!({ "pebble": {
            "listenAddress": loopback(port),
            "managementListenAddress": loopback(management_port),
            "certificate": "pebble.pem",
            "privateKey": "pebble.key",
            "httpPort": http_port,
            "tlsPort": tls_port,
            "certificateValidityPeriod": seconds,
            "domainBlocklist": ["blocked.test"],
        }});
        let files = Scratch::new()
            .file("pebble.json", config.to_string())
            .certificate("pebble", &identity)
            .variable("PEBBLE_VA_NOSLEEP", 1)
            .variable("PEBBLE_AUTHZREUSE", 0);
        Pebble {
            http_port,
            tls_port,
            own,
            port,
            management_port,
            resolver_port,
            control_port: free_port(),
            files,
            processes: Vec::new(),
        }
    }

    /// Has it take only accounts that are bound to this external one.
    pub fn require_account(&self, key_id: &str, hmac_key: &str) {
        let mut config: serde_json::Value = self.files.read("pebble.json").parse().unwrap();
        config["pebble"]["externalAccountBindingRequired"] = true.into();
        config["pebble"]["externalAccountMACKeys"] = serde_json::json!({ key_id: hmac_key });
        self.files.write("pebble.json", config.to_string());
    }

    /// Pebble otherwise refuses one nonce in twenty, so that requests cannot be counted.
    pub fn accepting_every_nonce(mut self) -> Pebble {
        self.files = self.files.variable("PEBBLE_WFE_NONCEREJECT", 0);
        self
    }

    pub fn address(&self) -> SocketAddr {
        loopback(self.port)
    }

    pub fn resolver(&self) -> SocketAddr {
        loopback(self.resolver_port)
    }

    /// The HTTP API of its DNS server.
    pub fn dns_control(&self) -> SocketAddr {
        loopback(self.control_port)
    }

    pub fn started(seconds: u64) -> Pebble {
        let mut pebble = Pebble::prepare(seconds);
        pebble.start();
        pebble
    }

    pub fn start(&mut self) {
        let (resolver, control) = (self.resolver(), self.dns_control());
        let lines = [
            format!(
                "exec pebble-challtestsrv -dns01 {resolver} -management {control} -defaultIPv6 '' -http01 '' -https01 '' -tlsalpn01 ''"
            ),
            format!("exec pebble -config pebble.json -dnsserver {resolver} >pebble.log 2>&1"),
        ];
        for line in lines {
            self.processes.push(Process::spawn(
                self.files.shell(&line).stdout(Stdio::null()),
            ));
        }
        for address in [control, loopback(self.port), loopback(self.management_port)] {
            until("pebble listens", || TcpStream::connect(address).is_ok());
        }
    }

    pub fn directory(&self) -> String {
        format!("https://localhost:{}/dir", self.port)
    }

    /// How often its log has `text`.
    pub fn logged(&self, text: &str) -> usize {
        self.files.read("pebble.log").matches(text).count()
    }

    pub fn orders(&self) -> usize {
        self.logged("Added order")
    }

    /// A client that trusts what it issues.
    pub fn client(&self) -> Visitor {
        let (mut connection, _) = self
            .own
            .connect(loopback(self.management_port), "localhost");
        let root = connection.send(&get("/roots/0")).body;
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(&root).unwrap())
            .unwrap();
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        Visitor(Arc::new(
            builder.with_root_certificates(roots).with_no_client_auth(),
        ))
    }
}

pub struct Visitor(Arc<ClientConfig>);

impl Visitor {
    /// With the certificate that was shown. `None` if the handshake fails.
    pub fn connect(
        &self,
        address: SocketAddr,
        name: &str,
    ) -> Option<(Connection, CertificateDer<'static>)> {
        let mut config = ClientConfig::clone(&self.0);
        config.resumption = rustls::client::Resumption::disabled();
        let mut tls =
            ClientConnection::new(config.into(), name.to_owned().try_into().unwrap()).unwrap();
        let mut socket = Connection::socket(address);
        tls.complete_io(&mut socket).ok()?;
        let shown = tls.peer_certificates()?[0].clone();
        Some((Connection::over(StreamOwned::new(tls, socket)), shown))
    }

    /// The status of `GET /`, and the certificate.
    pub fn visit(&self, address: SocketAddr, name: &str) -> Option<(u16, CertificateDer<'static>)> {
        let (mut connection, shown) = self.connect(address, name)?;
        let answer = connection
            .write(get("/").header("Host", name).bytes())
            .message()?;
        Some((answer.status, shown))
    }

    /// Returns when `name` has a good certificate.
    #[track_caller]
    pub fn await_certificate(&self, address: SocketAddr, name: &str) -> CertificateDer<'static> {
        super::eventually(&format!("{name} has a certificate"), || {
            self.visit(address, name)
        })
        .1
    }
}
