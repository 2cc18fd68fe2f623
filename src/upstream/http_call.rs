//! Requests that Weir makes for itself, such as health checks and commands to a running gateway.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use url::Url;

use super::resolve::addresses;
use super::tls::Tls;
use super::{Connection, Endpoint, Event, Needs, Scheme, Server, UpstreamTls, describe, parse_url};
use crate::wire::{Chunk, HeaderBuf};

const MAX_REDIRECTS: usize = 5;

/// One request, with the limits under which it is sent.
pub struct HttpCall {
    pub method: Method,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub body: Bytes,
    /// It applies separately to resolving, to connecting and to the exchange.
    pub timeout: Duration,
    pub tls: UpstreamTls,
    /// The largest response body that is accepted, in bytes.
    pub max_response: usize,
}

#[derive(Default)]
pub struct HttpResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl HttpCall {
    pub fn get(timeout: Duration) -> HttpCall {
        HttpCall {
            method: Method::GET,
            headers: Vec::new(),
            body: Bytes::new(),
            timeout,
            tls: UpstreamTls::default(),
            max_response: 16 << 20,
        }
    }

    pub fn post_json(body: impl Into<Bytes>, timeout: Duration) -> HttpCall {
        HttpCall {
            method: Method::POST,
            headers: vec![(CONTENT_TYPE, HeaderValue::from_static("application/json"))],
            body: body.into(),
            ..HttpCall::get(timeout)
        }
    }

    /// One whole exchange, trying each of the host's addresses. The error is the cause, in words.
    pub async fn to(&self, url: &str) -> Result<HttpResponse, String> {
        let (server, mut connection, target) = self.open(url).await?;
        self.over(&server, &mut connection, &target).await
    }

    /// Follows redirects from `url` to a 200, and returns its body. `find_link` may find another URL in
    /// that body, which is then followed as a redirect is. An `https` URL may lead only to another.
    pub async fn follow(
        &self,
        url: &str,
        mut find_link: impl FnMut(&[u8]) -> Option<String>,
    ) -> Result<Vec<u8>, String> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.to(&url).await?;
            let link = match (response.status, response.header("location")) {
                (301..=303 | 307 | 308, Some(location)) => location.to_owned(),
                (200, _) => match find_link(&response.body) {
                    Some(link) => link,
                    None => return Ok(response.body),
                },
                (status, _) => return Err(format!("it answered {status}")),
            };
            let current = Url::parse(&url).map_err(|error| error.to_string())?;
            let next = current.join(&link);
            let next = next.map_err(|error| format!("it redirects to no URL: {error}"))?;
            if current.scheme() == "https" && next.scheme() != "https" {
                return Err(format!("it redirects from `https` to `{}`", next.scheme()));
            }
            url = next.into();
        }
        Err(format!("it redirects more than {MAX_REDIRECTS} times"))
    }

    /// Sends the request and reads the response's head. The body may be of any size and take any
    /// time, so long as it is never silent for `timeout`.
    pub async fn download(&self, url: &str) -> Result<Download, String> {
        let (server, mut connection, target) = self.open(url).await?;
        with_timeout(self.timeout, self.send(&server, &mut connection, &target)).await?;
        let mut download = Download {
            head: HttpResponse::default(),
            connection,
            timeout: self.timeout,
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
        let addresses = tokio::time::timeout(self.timeout, addresses(endpoint))
            .await
            .map_err(|_| format!("cannot resolve {} within {:?}", endpoint.host, self.timeout))??;

        let mut cause = "its name has no address".to_owned();
        for address in addresses {
            let server = Server::new(endpoint.clone(), address, tls.clone());
            match server
                .connect(self.needs(), self.timeout, self.timeout)
                .await
            {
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
        with_timeout(self.timeout, self.exchange(server, connection, target)).await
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
        let mut response = HttpResponse::default();
        while response.body.len() <= self.max_response {
            let chunk = response.receive(connection).await?;
            response.body.extend_from_slice(&chunk.bytes);
            if chunk.is_last && response.body.len() <= self.max_response {
                return Ok(response);
            }
        }
        Err(pingora::Error::new_str("the response is too large"))
    }
}

/// A response whose body is read a piece at a time.
pub struct Download {
    /// The status and the headers, with no body.
    pub head: HttpResponse,
    connection: Connection,
    timeout: Duration,
    is_over: bool,
}

impl Download {
    /// The next bytes of the body, which may be none, or `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Bytes>, String> {
        if self.is_over {
            return Ok(None);
        }
        let chunk = with_timeout(self.timeout, self.head.receive(&mut self.connection)).await?;
        self.is_over = chunk.is_last;
        Ok(Some(chunk.bytes))
    }
}

/// Runs `work` with a timeout, and puts either kind of failure in words.
async fn with_timeout<T>(
    timeout: Duration,
    work: impl Future<Output = pingora::Result<T>>,
) -> Result<T, String> {
    match tokio::time::timeout(timeout, work).await {
        Ok(outcome) => outcome.map_err(|error| describe(&error)),
        Err(_) => Err(format!("no answer within {timeout:?}")),
    }
}

impl HttpResponse {
    /// Receives the next part of the response. A head is stored in `self`, and gives an empty chunk.
    async fn receive(&mut self, connection: &mut Connection) -> pingora::Result<Chunk> {
        let event = connection.receive().await?;
        let is_last = event.is_last();
        match event {
            Event::Head { status, .. } => {
                self.status = status.as_u16();
                self.headers = connection.head()?.headers.clone();
            }
            Event::Body(chunk) => return Ok(chunk),
            Event::Trailers(_) => {}
        }
        Ok(Chunk {
            bytes: Bytes::new(),
            is_last,
        })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
