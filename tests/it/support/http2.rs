//! An HTTP/2 client, and a gRPC-like server.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use http::HeaderMap;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::{Authority, Message, Request};

pub struct Http2 {
    runtime: Runtime,
    sender: SendRequest<Bytes>,
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap()
}

impl Http2 {
    /// By ALPN for `localhost` with an `authority`, and otherwise in the clear.
    pub fn open(address: SocketAddr, authority: Option<&Authority>) -> Http2 {
        trait Io: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send {}
        impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send> Io for T {}
        let runtime = runtime();
        let sender = runtime.block_on(async {
            let mut socket: Box<dyn Io> = Box::new(TcpStream::connect(address).await.unwrap());
            if let Some(authority) = authority {
                let connector = tokio_rustls::TlsConnector::from(authority.client("h2"));
                let tls = connector
                    .connect("localhost".try_into().unwrap(), socket)
                    .await
                    .unwrap();
                assert_eq!(tls.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
                socket = Box::new(tls);
            }
            let (sender, connection) = h2::client::handshake(socket).await.unwrap();
            tokio::spawn(connection);
            sender
        });
        Http2 { runtime, sender }
    }

    /// Dropping the result resets the stream.
    pub fn start(&self, request: &Request) -> ResponseFuture {
        let (hosts, headers): (Vec<_>, Vec<_>) = request
            .headers
            .iter()
            .partition(|(name, _)| name.eq_ignore_ascii_case("host"));
        let uri = format!(
            "http://{}{}",
            hosts.first().map_or("localhost", |(_, host)| host),
            request.target
        );
        let head = headers
            .into_iter()
            .fold(http::Request::builder(), |head, (name, value)| {
                head.header(name, value)
            });
        let head = head
            .method(request.method.as_str())
            .uri(uri)
            .body(())
            .unwrap();
        let mut sender = self.runtime.block_on(self.sender.clone().ready()).unwrap();
        let (answer, mut body) = sender.send_request(head, request.body.is_empty()).unwrap();
        if !request.body.is_empty() {
            let _ = body.send_data(request.body.clone().into(), true);
        }
        answer
    }

    /// The statuses of `count` requests that are all sent before any is read.
    pub fn at_once(&self, request: &Request, count: usize) -> Vec<u16> {
        let answers: Vec<_> = (0..count).map(|_| self.start(request)).collect();
        answers
            .into_iter()
            .map(|answer| self.status(answer).unwrap())
            .collect()
    }

    /// Reads an answer to its end. `None` if its stream is reset.
    pub fn status(&self, answer: ResponseFuture) -> Option<u16> {
        self.runtime.block_on(async {
            let (head, mut body) = answer.await.ok()?.into_parts();
            while let Some(data) = body.data().await {
                body.flow_control()
                    .release_capacity(data.ok()?.len())
                    .ok()?;
            }
            Some(head.status.as_u16())
        })
    }

    /// Trailers come after the headers, under names that start with `trailer:`.
    pub fn send(&self, request: &Request) -> Message {
        let answer = self.start(request);
        let exchange = async {
            let (head, mut body) = answer.await.unwrap().into_parts();
            let lines = |prefix: &str, map: &HeaderMap| -> Vec<_> {
                map.iter()
                    .map(|(name, value)| {
                        (
                            format!("{prefix}{name}"),
                            value.to_str().unwrap().to_owned(),
                        )
                    })
                    .collect()
            };
            let line = if body.is_end_stream() {
                "headers only"
            } else {
                ""
            }
            .to_owned();
            let mut message = Message {
                line,
                status: head.status.as_u16(),
                headers: lines("", &head.headers),
                body: Vec::new(),
            };
            while let Some(Ok(data)) = body.data().await {
                body.flow_control().release_capacity(data.len()).unwrap();
                message.body.extend(data);
            }
            message.headers.extend(lines(
                "trailer:",
                &body.trailers().await.ok().flatten().unwrap_or_default(),
            ));
            message
        };
        self.runtime
            .block_on(async { tokio::time::timeout(Duration::from_secs(60), exchange).await })
            .unwrap()
    }

    /// An h2c server that echoes each body, and ends with `grpc-status: 0` and the request's `te`
    /// as trailers.
    pub fn echo_server() -> (SocketAddr, Runtime) {
        let runtime = runtime();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(async {
                    let mut connection = h2::server::handshake(socket).await.unwrap();
                    while let Some(Ok((request, respond))) = connection.accept().await {
                        tokio::spawn(echo(request, respond));
                    }
                });
            }
        });
        (address, runtime)
    }
}

async fn echo(
    request: http::Request<h2::RecvStream>,
    mut respond: h2::server::SendResponse<Bytes>,
) -> Result<(), h2::Error> {
    let (head, mut body) = request.into_parts();
    let mut out = respond.send_response(http::Response::new(()), false)?;
    while let Some(data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        out.send_data(data, false)?;
    }
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", 0.into());
    trailers.extend(
        head.headers
            .get("te")
            .map(|te| (http::HeaderName::from_static("x-te"), te.clone())),
    );
    out.send_trailers(trailers)
}

/// With a payload of under 256 bytes.
pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [
        &[0, 0, payload.len() as u8, kind, flags],
        &stream.to_be_bytes()[..],
        payload,
    ]
    .concat()
}
