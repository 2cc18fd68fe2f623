//! Requests that Weir makes for itself, such as health checks and commands to a running gateway.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use tokio::time::timeout;

use super::resolve::addresses;
use super::tls::Tls;
use super::{Connection, Event, Needs, Scheme, Server, UpstreamTls, describe, parse_url};
use crate::wire::{Fields, Piece};

pub struct Fetch {
    pub method: Method,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub body: Bytes,
    /// For each of resolving, connecting and the exchange.
    pub within: Duration,
    pub tls: UpstreamTls,
    /// Of the answer's body, in bytes.
    pub max_answer: usize,
}

#[derive(Default)]
pub struct Fetched {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Fetch {
    pub fn get(within: Duration) -> Fetch {
        Fetch {
            method: Method::GET,
            headers: Vec::new(),
            body: Bytes::new(),
            within,
            tls: UpstreamTls::default(),
            max_answer: 16 << 20,
        }
    }

    /// One whole exchange, trying each of the host's addresses. The error is the cause, in words.
    pub async fn to(&self, url: &str) -> Result<Fetched, String> {
        let (endpoint, target) = parse_url(url)?;
        let tls = match endpoint.scheme {
            Scheme::Https => Some(Arc::new(Tls::new(&self.tls)?)),
            _ => None,
        };
        let addresses = timeout(self.within, addresses(&endpoint))
            .await
            .map_err(|_| format!("cannot resolve {} within {:?}", endpoint.host, self.within))??;

        let needs = if self.body.is_empty() {
            Needs::Any
        } else {
            Needs::Http1
        };
        let mut cause = "its name has no address".to_owned();
        for address in addresses {
            let server = Server::new(endpoint.clone(), address, tls.clone());
            match server.connect(needs, self.within, self.within).await {
                Ok(connection) => return self.over(&server, connection, &target).await,
                Err(error) => cause = error.to_string(),
            }
        }
        Err(cause)
    }

    pub(super) async fn over(
        &self,
        server: &Server,
        connection: Connection,
        target: &str,
    ) -> Result<Fetched, String> {
        match timeout(self.within, self.exchange(server, connection, target)).await {
            Ok(outcome) => outcome.map_err(|error| describe(&error)),
            Err(_) => Err(format!("no answer within {:?}", self.within)),
        }
    }

    async fn exchange(
        &self,
        server: &Server,
        mut connection: Connection,
        target: &str,
    ) -> pingora::Result<Fetched> {
        let mut fields = Fields::default();
        fields.add("Host", &server.authority);
        fields.add("user-agent", "weir");
        for (name, value) in &self.headers {
            fields.set(name, value);
        }
        if !self.method.is_safe() {
            fields.framing.length = Some(self.body.len() as u64);
        }
        connection
            .send_head(
                &self.method,
                target.as_bytes(),
                fields,
                self.body.is_empty(),
            )
            .await?;
        // A body is sent only over HTTP/1, where it goes out as the answer is awaited.
        if !self.body.is_empty() {
            connection.send_body(Piece::last(self.body.clone())).await?;
        }

        let mut fetched = Fetched::default();
        while fetched.body.len() <= self.max_answer {
            let event = connection.receive().await?;
            match &event {
                Event::Head { status, .. } => {
                    fetched.status = status.as_u16();
                    fetched.headers = connection.head()?.headers.clone();
                }
                Event::Body(piece) => fetched.body.extend_from_slice(&piece.bytes),
                Event::Trailers(_) => {}
            }
            if event.is_last() {
                return Ok(fetched);
            }
        }
        Err(pingora::Error::new_str("the answer is too large"))
    }
}

impl Fetched {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
