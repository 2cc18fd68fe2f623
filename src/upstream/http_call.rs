//! Requests that Weir makes for itself, such as health checks and commands to a running gateway.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use tokio::time::timeout;

use super::resolve::addresses;
use super::tls::Tls;
use super::{Connection, Endpoint, Event, Needs, Scheme, Server, UpstreamTls, describe, parse_url};
use crate::wire::{Chunk, HeaderBuf};

pub struct HttpCall {
    pub method: Method,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub body: Bytes,
    /// For each of resolving, connecting and the exchange.
    pub within: Duration,
    pub tls: UpstreamTls,
    /// Of the response's body, in bytes.
    pub max_response: usize,
}

#[derive(Default)]
pub struct HttpResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl HttpCall {
    pub fn get(within: Duration) -> HttpCall {
        HttpCall {
            method: Method::GET,
            headers: Vec::new(),
            body: Bytes::new(),
            within,
            tls: UpstreamTls::default(),
            max_response: 16 << 20,
        }
    }

    /// One whole exchange, trying each of the host's addresses. The error is the cause, in words.
    pub async fn to(&self, url: &str) -> Result<HttpResponse, String> {
        let (server, mut connection, target) = self.open(url).await?;
        self.over(&server, &mut connection, &target).await
    }

    /// Sends the request and reads the response's head. The body may be of any size and take any
    /// time, so long as it is never silent for `within`.
    pub async fn download(&self, url: &str) -> Result<Download, String> {
        let (server, mut connection, target) = self.open(url).await?;
        with_timeout(self.within, self.send(&server, &mut connection, &target)).await?;
        let mut download = Download {
            head: HttpResponse::default(),
            connection,
            within: self.within,
            is_over: false,
        };
        while download.head.status < 200 && download.next().await?.is_some() {}
        Ok(download)
    }

    /// A new connection for the URL, and the URL's target.
    async fn open(&self, url: &str) -> Result<(Server, Connection, String), String> {
        let (endpoint, target) = parse_url(url)?;
        let (server, connection) = self.connect(&endpoint, self.tls_for(&endpoint)?).await?;
        Ok((server, connection, target))
    }

    /// Loads the certificate authorities, if the endpoint needs them.
    pub(super) fn tls_for(&self, endpoint: &Endpoint) -> Result<Option<Arc<Tls>>, String> {
        let is_tls = endpoint.scheme == Scheme::Https;
        is_tls
            .then(|| Tls::new(&self.tls).map(Arc::new))
            .transpose()
    }

    pub(super) fn needs(&self) -> Needs {
        if self.body.is_empty() {
            Needs::Any
        } else {
            Needs::Http1
        }
    }

    /// A connection to the first of the host's addresses that accepts one.
    pub(super) async fn connect(
        &self,
        endpoint: &Endpoint,
        tls: Option<Arc<Tls>>,
    ) -> Result<(Server, Connection), String> {
        let addresses = timeout(self.within, addresses(endpoint))
            .await
            .map_err(|_| format!("cannot resolve {} within {:?}", endpoint.host, self.within))??;

        let mut cause = "its name has no address".to_owned();
        for address in addresses {
            let server = Server::new(endpoint.clone(), address, tls.clone());
            match server.connect(self.needs(), self.within, self.within).await {
                Ok(connection) => return Ok((server, connection)),
                Err(error) => cause = error.to_string(),
            }
        }
        Err(cause)
    }

    pub(super) async fn over(
        &self,
        server: &Server,
        connection: &mut Connection,
        target: &str,
    ) -> Result<HttpResponse, String> {
        with_timeout(self.within, self.exchange(server, connection, target)).await
    }

    async fn send(
        &self,
        server: &Server,
        connection: &mut Connection,
        target: &str,
    ) -> pingora::Result<()> {
        let mut fields = HeaderBuf::default();
        fields.add("Host", &server.authority);
        fields.add("user-agent", "weir");
        for (name, _) in &self.headers {
            fields.remove(&[name.as_str()]);
        }
        for (name, value) in &self.headers {
            fields.add_named(name, value.as_bytes());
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
        // A body is sent only over HTTP/1, where it goes out as the response is awaited.
        if !self.body.is_empty() {
            connection.send_body(Chunk::last(self.body.clone())).await?;
        }
        Ok(())
    }

    async fn exchange(
        &self,
        server: &Server,
        connection: &mut Connection,
        target: &str,
    ) -> pingora::Result<HttpResponse> {
        self.send(server, connection, target).await?;
        let mut fetched = HttpResponse::default();
        while fetched.body.len() <= self.max_response {
            let event = connection.receive().await?;
            match &event {
                Event::Head { status, .. } => {
                    fetched.status = status.as_u16();
                    fetched.headers = connection.head()?.headers.clone();
                }
                Event::Body(chunk) => fetched.body.extend_from_slice(&chunk.bytes),
                Event::Trailers(_) => {}
            }
            if event.is_last() && fetched.body.len() <= self.max_response {
                return Ok(fetched);
            }
        }
        Err(pingora::Error::new_str("the answer is too large"))
    }
}

/// A response whose body is read a piece at a time.
pub struct Download {
    /// The status and the headers, with no body.
    pub head: HttpResponse,
    connection: Connection,
    within: Duration,
    is_over: bool,
}

impl Download {
    /// The next bytes of the body, which may be none, or `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, String> {
        if self.is_over {
            return Ok(None);
        }
        let event = with_timeout(self.within, self.connection.receive()).await?;
        self.is_over = event.is_last();
        match event {
            Event::Head { status, .. } => {
                let head = self.connection.head().map_err(|error| describe(&error))?;
                self.head.headers = head.headers.clone();
                self.head.status = status.as_u16();
            }
            Event::Body(chunk) => return Ok(Some(chunk.bytes)),
            Event::Trailers(_) => {}
        }
        Ok(Some(Bytes::new()))
    }
}

/// Runs `work` with a timeout, and puts either kind of failure in words.
async fn with_timeout<T>(
    within: Duration,
    work: impl Future<Output = pingora::Result<T>>,
) -> Result<T, String> {
    match timeout(within, work).await {
        Ok(outcome) => outcome.map_err(|error| describe(&error)),
        Err(_) => Err(format!("no answer within {within:?}")),
    }
}

impl HttpResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
