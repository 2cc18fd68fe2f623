//! A backend that does what each request's headers ask.
//!
//! - `X-Status` and `X-Reply: Name: value` shape the answer, whose body is the request's own or
//!   else `ok`.
//! - `X-Hold` waits for [`Backend::release`], and `X-Sleep` for some milliseconds.
//! - `X-Do` is `drop` (close unanswered), `close` (close after answering), `stream` (one event, and
//!   the last when released), `echo` (each chunk as it comes) or `unframed` (a body that ends with
//!   the connection).
//! - A path with `login` gets 401, unless the body has `right`. A WebSocket echoes its bytes.

use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{Connection, Message, until};

#[derive(Clone)]
pub struct Backend {
    pub address: SocketAddr,
    state: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
struct State {
    requests: Vec<Message>,
    connections: usize,
    is_released: bool,
    /// The status and body of every answer, whatever the request asks.
    fixed: Option<(u16, String)>,
}

impl Backend {
    pub fn start() -> Backend {
        Backend::at("127.0.0.1:0", Connection::over)
    }

    pub fn at(address: &str, wrap: impl Fn(TcpStream) -> Connection + Send + 'static) -> Backend {
        let listener = TcpListener::bind(address).unwrap();
        let backend = Backend {
            address: listener.local_addr().unwrap(),
            state: Arc::default(),
        };
        backend.accept(move || {
            listener
                .accept()
                .ok()
                .map(|(socket, _)| wrap(socket.set_nodelay(true).map(|()| socket).unwrap()))
        });
        backend
    }

    pub fn accept(&self, next: impl Fn() -> Option<Connection> + Send + 'static) {
        let backend = self.clone();
        std::thread::spawn(move || {
            while let Some(mut connection) = next() {
                backend.state.0.lock().connections += 1;
                let backend = backend.clone();
                std::thread::spawn(move || while backend.serve(&mut connection).is_some() {});
            }
        });
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn requests(&self) -> Vec<Message> {
        self.state.0.lock().requests.clone()
    }

    pub fn last(&self) -> Message {
        self.state.0.lock().requests.last().unwrap().clone()
    }

    pub fn count(&self) -> usize {
        self.state.0.lock().requests.len()
    }

    pub fn connections(&self) -> usize {
        self.state.0.lock().connections
    }

    #[track_caller]
    pub fn await_count(&self, count: usize) {
        until("the backend has the requests", || self.count() >= count);
    }

    pub fn release(&self) {
        self.state.0.lock().is_released = true;
        self.state.1.notify_all();
    }

    pub fn always(&self, status: u16, body: &str) {
        self.state.0.lock().fixed = Some((status, body.to_owned()));
    }

    fn hold(&self) {
        self.state.1.wait_while_for(
            &mut self.state.0.lock(),
            |state| !state.is_released,
            Duration::from_secs(120),
        );
    }

    fn serve(&self, connection: &mut Connection) -> Option<()> {
        const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
        let head = connection.head()?;
        if head.header("x-do") == Some("echo") {
            connection.write(CHUNKED);
            while let chunk @ [_, ..] = &connection.chunk()?[..] {
                connection.write_chunk(chunk);
            }
            connection.write_chunk(b"");
            return Some(());
        }
        let request = connection.body(head)?;
        self.state.0.lock().requests.push(request.clone());
        request.header("x-hold").inspect(|_| self.hold());
        request
            .header("x-sleep")
            .inspect(|millis| std::thread::sleep(Duration::from_millis(millis.parse().unwrap())));
        match request.header("x-do").or(request.header("upgrade")) {
            Some("drop") => None,
            Some("unframed") => {
                connection.write("HTTP/1.0 200 OK\r\n\r\nto the end");
                None
            }
            Some("stream") => {
                connection.write(CHUNKED).write_chunk(b"data: first\n\n");
                self.hold();
                connection.write_chunk(b"data: last\n\n").write_chunk(b"");
                Some(())
            }
            Some("websocket") => {
                connection
                    .write("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n");
                let mut bytes = [0; 4_096];
                loop {
                    let read = connection
                        .0
                        .read(&mut bytes)
                        .ok()
                        .filter(|read| *read > 0)?;
                    connection.write(&bytes[..read]);
                }
            }
            order => {
                connection.write(self.answer(&request));
                (order != Some("close")).then_some(())
            }
        }
    }

    fn answer(&self, request: &Message) -> Vec<u8> {
        let is_wrong = request.target().contains("login") && !request.text().contains("right");
        let status = request
            .header("x-status")
            .map_or(if is_wrong { 401 } else { 200 }, |status| {
                status.parse().unwrap()
            });
        let own = (
            status,
            if request.body.is_empty() {
                b"ok".to_vec()
            } else {
                request.body.clone()
            },
        );
        let (status, body) = self
            .state
            .0
            .lock()
            .fixed
            .clone()
            .map_or(own, |(status, body)| (status, body.into_bytes()));
        let headers: String = request
            .all("x-reply")
            .iter()
            .map(|line| format!("{line}\r\n"))
            .collect();
        let head = format!(
            "HTTP/1.1 {status} Fine\r\nContent-Length: {}\r\n{headers}\r\n",
            body.len()
        );
        [
            head.as_bytes(),
            if request.line.starts_with("HEAD") {
                &[]
            } else {
                &body
            },
        ]
        .concat()
    }
}

/// A server that runs `script` on each connection, in a thread of its own.
pub fn scripted(script: impl Fn(TcpStream) -> Option<()> + Send + Sync + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let script = Arc::new(script);
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let script = script.clone();
            std::thread::spawn(move || script(socket));
        }
    });
    address
}
