//! HTTP/1.1 with nothing hidden, for both ends of a connection.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

pub trait Socket: Read + Write + Send {}

impl<T: Read + Write + Send> Socket for T {}

/// A request or an answer, as it arrived.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub line: String,
    /// Zero for a request.
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn all(&self, name: &str) -> Vec<&str> {
        self.headers
            .iter()
            .filter(|(found, _)| found.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
            .collect()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    pub fn target(&self) -> &str {
        self.line.split(' ').nth(1).unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("not JSON: {} {}", self.line, self.text()))
    }

    pub fn retry_after(&self) -> u64 {
        self.header("retry-after").unwrap().parse().unwrap()
    }
}

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

pub fn get(target: &str) -> Request {
    Request {
        method: "GET".into(),
        target: target.into(),
        headers: Vec::new(),
        body: Vec::new(),
    }
}

pub fn post(target: &str, body: impl AsRef<[u8]>) -> Request {
    Request {
        body: body.as_ref().into(),
        ..get(target).method("POST")
    }
}

impl Request {
    pub fn method(self, method: &str) -> Request {
        Request {
            method: method.into(),
            ..self
        }
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Request {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    /// From the client with this number, through a trusted proxy.
    pub fn client(self, number: usize) -> Request {
        self.header(
            "X-Forwarded-For",
            format!("10.{}.{}.1", number / 256, number % 256),
        )
    }

    pub fn key(self, key: &str) -> Request {
        self.header("X-API-Key", key)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let has = |name: &str| {
            self.headers
                .iter()
                .any(|(found, _)| found.eq_ignore_ascii_case(name))
        };
        let mut head = format!("{} {} HTTP/1.1\r\n", self.method, self.target);
        head.extend((!has("host")).then_some("Host: localhost\r\n"));
        let needs_length =
            !self.body.is_empty() && !has("content-length") && !has("transfer-encoding");
        head.extend(needs_length.then(|| format!("Content-Length: {}\r\n", self.body.len())));
        head.extend(
            self.headers
                .iter()
                .map(|(name, value)| format!("{name}: {value}\r\n")),
        );
        [head.as_bytes(), b"\r\n", &self.body].concat()
    }

    /// On a connection of its own.
    pub fn to(&self, address: SocketAddr) -> Message {
        Connection::open(address).send(self)
    }
}

pub struct Connection(pub BufReader<Box<dyn Socket>>);

impl Connection {
    pub fn socket(address: SocketAddr) -> TcpStream {
        let socket = TcpStream::connect(address).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_secs(60)))
            .unwrap();
        socket.set_nodelay(true).unwrap();
        socket
    }

    pub fn open(address: SocketAddr) -> Connection {
        Connection::over(Connection::socket(address))
    }

    /// From `127.0.0.{last}`.
    pub fn open_from(last: u8, address: SocketAddr) -> Connection {
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket
            .bind(&SocketAddr::from(([127, 0, 0, last], 0)).into())
            .unwrap();
        socket.connect(&address.into()).unwrap();
        socket
            .set_read_timeout(Some(std::time::Duration::from_secs(60)))
            .unwrap();
        Connection::over(TcpStream::from(socket))
    }

    /// Reads on to the end, and says whether that came within the timeout.
    pub fn is_closed(&mut self) -> bool {
        let end = std::io::copy(&mut self.0, &mut std::io::sink());
        !end.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    }

    pub fn over(socket: impl Socket + 'static) -> Connection {
        Connection(BufReader::new(Box::new(socket)))
    }

    /// A failure shows in the next read.
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Connection {
        let _ = self
            .0
            .get_mut()
            .write_all(bytes.as_ref())
            .and_then(|()| self.0.get_mut().flush());
        self
    }

    pub fn write_chunk(&mut self, bytes: &[u8]) -> &mut Connection {
        self.write([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    #[track_caller]
    pub fn send(&mut self, request: &Request) -> Message {
        self.write(request.bytes());
        if request.method == "HEAD" {
            self.head()
        } else {
            self.message()
        }
        .expect("the connection was closed")
    }

    fn line(&mut self) -> Option<String> {
        let mut line = Vec::new();
        if let Err(error) = self.0.read_until(b'\n', &mut line) {
            assert!(
                error.kind() != std::io::ErrorKind::WouldBlock,
                "the peer hangs"
            );
        }
        line.ends_with(b"\n")
            .then(|| String::from_utf8_lossy(&line).trim_end().to_owned())
    }

    /// `None` if the connection ends first.
    pub fn head(&mut self) -> Option<Message> {
        let line = self.line()?;
        let status = line
            .strip_prefix("HTTP/1.1 ")
            .map_or(0, |rest| rest[..3].parse().unwrap());
        let mut message = Message {
            line,
            status,
            ..Message::default()
        };
        while let Some((name, value)) = self.line()?.split_once(':') {
            message
                .headers
                .push((name.to_owned(), value.trim().to_owned()));
        }
        Some(message)
    }

    pub fn exactly(&mut self, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).ok().map(|()| bytes)
    }

    /// The last chunk is empty.
    pub fn chunk(&mut self) -> Option<Vec<u8>> {
        let length = usize::from_str_radix(&self.line()?, 16).ok()?;
        self.exactly(length).filter(|_| self.line().is_some())
    }

    pub fn body(&mut self, mut message: Message) -> Option<Message> {
        if let Some(length) = message.header("content-length") {
            message.body = self.exactly(length.parse().unwrap())?;
        } else if message.header("transfer-encoding").is_some() {
            while let chunk @ [_, ..] = &self.chunk()?[..] {
                message.body.extend(chunk);
            }
        } else if message.status >= 200 && message.header("connection") == Some("close") {
            self.0.read_to_end(&mut message.body).ok()?;
        }
        Some(message)
    }

    pub fn message(&mut self) -> Option<Message> {
        self.head().and_then(|head| self.body(head))
    }
}
