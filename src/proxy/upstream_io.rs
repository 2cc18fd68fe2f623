//! Moves a request's body to a server while it listens for the response.
//!
//! Either side may stop reading while it writes, and a server may respond before it has the whole
//! request. So the response is listened for at all times, while the request's body moves a piece at a
//! time:
//!
//! ```text
//! Reading --a piece--> Sending --sent--> Reading, or Done after the last
//!                         |
//!                         +--the server takes no more--> Cut
//! ```
//!
//! The invariant: at most one piece is held in each direction, so a slow side slows the other and
//! fills no memory.

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pingora::http::ResponseHeader;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::llm_usage_edits::BodyEditor;
use super::pinned_connections;
use super::response_body::ResponseBody;
use super::upstream_failure::{Failure, Timing};
use crate::boxed_futures::cold_boxed;
use crate::clock;
use crate::limit::Time;
use crate::policy::RouteOptions;
use crate::server::{Downstream, Keep};
use crate::upstream::{self, Connection, Event, Sending, Server};
use crate::wire::{self, Backlog, Chunk};

/// One request's two directions, on its connection to a server.
pub struct Pipe {
    pub connection: Connection,
    pub outflow: ResponseBody,
    pub editor: Option<Box<BodyEditor>>,
    /// Ends when the client's credentials are no longer good. It is set once the request has taken a
    /// while.
    pub revocation: Option<BoxFuture<'static, ()>>,
    upload: Upload,
    /// Of the last piece that was sent.
    chunk_length: usize,
    /// Whether the response's final head has come.
    pub is_responding: bool,
    pub is_tunnel: bool,
    /// Set if the connection is [this client's alone](pinned).
    pub owner: Option<IpAddr>,
    /// When the client has no more use for a response.
    deadline: Time,
    /// When the present silence of the server will be a timeout, if the pipe has had to wait.
    silence_ends: Time,
    /// Whether [`Pipe::receive`] pauses when the whole request has been sent.
    pub pauses_when_sent: bool,
    /// Whether the response's head is still awaited although the client has left, because the request holds
    /// a slot.
    pub outlasts_client: bool,
    is_grpc: bool,
    response_timeout: Duration,
    idle_timeout: Duration,
}

/// How far the request's body has got.
#[derive(Clone, Copy, PartialEq)]
enum Upload {
    /// The next piece is awaited from the client.
    Reading,
    /// A piece is on its way to the server.
    Sending {
        is_last: bool,
    },
    Done,
    /// The server stopped reading. It may still have responded.
    Cut,
}

/// The next thing to happen, on either side.
enum Next {
    Response(Event),
    Request(Chunk),
    Upload(Upload),
    /// Nothing, by the time that the caller gave.
    Pause,
}

/// The side whose fault it is if nothing happens.
#[derive(Clone, Copy)]
enum Awaited {
    Client,
    Server,
}

impl Pipe {
    pub fn new(
        connection: Connection,
        settings: &upstream::Settings,
        route: &RouteOptions,
        is_llm: bool,
    ) -> Pipe {
        let response_timeout = if is_llm {
            settings.llm_response_timeout
        } else {
            settings.response_timeout
        };
        Pipe {
            connection,
            outflow: ResponseBody::default(),
            editor: None,
            revocation: None,
            upload: Upload::Done,
            chunk_length: 0,
            is_responding: false,
            is_tunnel: false,
            owner: None,
            deadline: Time::NEVER,
            silence_ends: Time::NEVER,
            pauses_when_sent: false,
            outlasts_client: false,
            is_grpc: false,
            response_timeout: route.response_timeout.unwrap_or(response_timeout),
            idle_timeout: route.idle_timeout.unwrap_or(settings.idle_timeout),
        }
    }

    /// A gRPC stream may be quiet for long before its first response, so the call's own deadline
    /// governs.
    pub fn await_grpc(&mut self, deadline: Time) {
        self.deadline = deadline;
        self.is_grpc = true;
    }

    /// Sends what is at hand of the body, so that it can go in one write with the head.
    pub async fn send_start(&mut self, client: &mut Downstream) -> Result<(), Failure> {
        let mut start = client.reread();
        let keep = self.keep(client);
        if start.bytes.is_empty()
            && !start.is_last
            && !client.upload().is_buffered()
            && let Some(read) = client.read(keep).now_or_never()
        {
            start = read.map_err(Failure::ClientBroken)?;
        }
        self.send(start).await;
        Ok(())
    }

    /// Whether the request may have to be sent again.
    fn keep(&self, client: &Downstream) -> Keep {
        let may_be_repeated = client.request().method.is_idempotent() || self.connection.is_http2();
        if may_be_repeated && !self.is_responding {
            Keep::WhileSmall
        } else {
            Keep::No
        }
    }

    async fn send(&mut self, mut chunk: Chunk) {
        if let Some(editor) = &mut self.editor {
            chunk = editor.edit(chunk);
        }
        let is_last = chunk.is_last;
        self.chunk_length = chunk.bytes.len();
        self.upload = match self.connection.send_body(chunk).await {
            Ok(()) => Upload::Sending { is_last },
            Err(_) => Upload::Cut,
        };
    }

    /// The latest head of the response.
    pub fn head(&self) -> Result<&ResponseHeader, Failure> {
        self.connection
            .head()
            .map_err(|error| Failure::of_receiving(&error))
    }

    /// After an upgrade, whatever else the client sends is passed on too.
    pub fn open_tunnel(&mut self) {
        self.is_tunnel = true;
        self.upload = Upload::Reading;
    }

    /// The next part of the response. `None` if none has come by `pause`.
    pub async fn receive(
        &mut self,
        client: &mut Downstream,
        pause: Time,
    ) -> Result<Option<Event>, Failure> {
        if let Some(event) = self.outflow.ahead.pop_front() {
            return Ok(Some(event));
        }
        match self.outflow.failure.take() {
            Some(failure) => Err(failure),
            None => self.receive_new(client, pause).await,
        }
    }

    /// Whether the server has been given the whole request, or has stopped reading it.
    pub fn is_request_sent(&self) -> bool {
        matches!(
            self.upload,
            Upload::Done | Upload::Cut | Upload::Sending { is_last: true }
        )
    }

    /// How much longer the response's head may take. A client that leaves does not extend the timeout.
    pub fn time_left_for_head(&self, now: Time) -> Duration {
        let due = self.silence_ends.min(self.deadline);
        due.since(now).min(self.response_timeout)
    }

    /// The next part of the response, once the client has gone. Safe to cancel.
    pub async fn receive_without_client(&mut self) -> Result<Event, Failure> {
        if let Some(event) = self.outflow.ahead.pop_front() {
            return Ok(event);
        }
        let limit = if self.is_responding {
            self.idle_timeout
        } else {
            self.response_timeout
        };
        loop {
            let next = timeout(limit, from_server(&mut self.connection, self.upload)).await;
            match next.map_err(|_| silent_for(limit))?? {
                Next::Response(event) => return Ok(event),
                Next::Upload(upload) => self.upload = upload,
                Next::Request(_) | Next::Pause => {}
            }
        }
    }

    /// Receives the response's body until it has so many `bytes`, or ends, or `pause` has come.
    /// [`Pipe::receive`] then gives all that again.
    pub async fn read_ahead(&mut self, client: &mut Downstream, bytes: u64, pause: Time) {
        let mut had = self.outflow.bytes_ahead();
        while had < bytes && !self.outflow.is_all_ahead() && self.outflow.failure.is_none() {
            let event = match self.receive_new(client, pause).await {
                Ok(Some(event)) => event,
                Ok(None) => return,
                Err(failure) => return self.outflow.failure = Some(failure),
            };
            if let Event::Body(chunk) = &event {
                had += chunk.bytes.len() as u64;
            }
            self.outflow.ahead.push_back(event);
        }
    }

    async fn receive_new(
        &mut self,
        client: &mut Downstream,
        pause: Time,
    ) -> Result<Option<Event>, Failure> {
        loop {
            match self.next(client, pause).await? {
                Next::Request(chunk) => cold_boxed(|| self.send(chunk)).await,
                Next::Upload(upload) => {
                    self.upload = upload;
                    if self.pauses_when_sent && self.is_request_sent() {
                        return Ok(None);
                    }
                }
                Next::Response(event) => return Ok(Some(event)),
                Next::Pause => return Ok(None),
            }
        }
    }

    /// After the whole response: keeps the connection for another request, if the whole of this one
    /// was sent too.
    pub async fn release(self: Box<Self>, client: &Downstream, server: &Arc<Server>, now: Time) {
        if !matches!(
            self.upload,
            Upload::Done | Upload::Sending { is_last: true }
        ) {
            return;
        }
        let Some(connection) = self.connection.into_idle(now).await else {
            return;
        };
        match self.owner {
            Some(owner) => pinned_connections::keep(client, owner, server.clone(), connection),
            None => server.keep(connection),
        }
    }

    /// After the server has closed its side of a tunnel: passes on what the client still has to
    /// say.
    pub async fn drain_tunnel(self: Box<Self>, client: &mut Downstream) {
        let Some(mut server) = self.connection.into_tunnel() else {
            return;
        };
        let mut is_open = matches!(
            self.upload,
            Upload::Reading | Upload::Sending { is_last: false }
        );
        while is_open {
            let step = async {
                if wire::clear_backlog(&mut server).await == Backlog::Failed {
                    return None;
                }
                let chunk = client.read(Keep::No).await.ok()?;
                server.write_all(&chunk.bytes).await.ok()?;
                Some(!chunk.is_last)
            };
            is_open = timeout(self.idle_timeout, step).await == Ok(Some(true));
        }
        let _ = timeout(self.response_timeout, wire::clear_backlog(&mut server)).await;
    }

    /// Waits for either side. The response comes first, so that a server which echoes is not left
    /// unable to write.
    async fn next(&mut self, client: &mut Downstream, pause: Time) -> Result<Next, Failure> {
        let (timeout, awaited) = self.timeout(client);
        let keep = self.keep(client);
        // While the server takes no more of the body, the client's next pieces pile up.
        let is_stuck = matches!(self.upload, Upload::Sending { .. } | Upload::Cut);
        let _held_up = is_stuck.then(|| client.hold_up(self.chunk_length));
        let mut connection_timer = std::mem::take(client.timer());
        let overdue = self.deadline;
        // The end of a tunnel's upload is no sign that the client has gone.
        let is_half_closed = self.is_tunnel
            && matches!(
                self.upload,
                Upload::Done | Upload::Sending { is_last: true }
            );
        let silence_ends = &mut self.silence_ends;
        *silence_ends = Time::NEVER;
        // In a block, so that the clock is read only if neither side is ready.
        let silence = async {
            let deadline = clock::now() + timeout;
            *silence_ends = deadline;
            connection_timer.at(deadline.min(pause).min(overdue)).await;
            match awaited {
                _ if pause < deadline.min(overdue) => Ok(Next::Pause),
                _ if overdue < deadline => Err(Failure::Overdue),
                Awaited::Client => Err(Failure::ClientSilent),
                Awaited::Server => Err(silent_for(timeout)),
            }
        };
        let revoked = poll_fn(|task| match &mut self.revocation {
            Some(revocation) => revocation.poll_unpin(task),
            None => Poll::Pending,
        });
        let next = tokio::select! {
            biased;
            () = revoked => Err(Failure::Revoked),
            next = from_server(&mut self.connection, self.upload) => next,
            next = from_client(client, self.upload, keep), if !is_half_closed => next,
            next = silence => next,
        };
        *client.timer() = connection_timer;
        if matches!(next, Err(Failure::Revoked)) {
            self.revocation = None;
        }
        if matches!(next, Err(Failure::Upstream(_, Timing::TimedOut))) {
            self.connection.retire();
        }
        next
    }

    /// How long both sides may be silent.
    fn timeout(&self, client: &Downstream) -> (Duration, Awaited) {
        match self.upload {
            Upload::Sending { .. } => (self.response_timeout, Awaited::Server),
            _ if self.is_responding || self.is_grpc => (self.idle_timeout, Awaited::Server),
            Upload::Reading => (client.body_timeout(), Awaited::Client),
            Upload::Done | Upload::Cut => (self.response_timeout, Awaited::Server),
        }
    }
}

fn silent_for(span: Duration) -> Failure {
    Failure::Upstream(format!("silent for {span:?}"), Timing::TimedOut)
}

async fn from_server(connection: &mut Connection, upload: Upload) -> Result<Next, Failure> {
    let failure = |error: Box<pingora::Error>| Failure::of_receiving(&error);
    let Upload::Sending { is_last } = upload else {
        return connection
            .receive()
            .await
            .map(Next::Response)
            .map_err(failure);
    };
    Ok(
        match cold_boxed(|| connection.until_sent())
            .await
            .map_err(failure)?
        {
            Sending::Response(event) => Next::Response(event),
            Sending::Sent if is_last => Next::Upload(Upload::Done),
            Sending::Sent => Next::Upload(Upload::Reading),
            Sending::Cut => Next::Upload(Upload::Cut),
        },
    )
}

async fn from_client(client: &mut Downstream, upload: Upload, keep: Keep) -> Result<Next, Failure> {
    match upload {
        Upload::Reading => client
            .read(keep)
            .await
            .map(Next::Request)
            .map_err(Failure::ClientBroken),
        // Over HTTP/1 the end of the connection is behind the rest of the body.
        Upload::Sending { is_last: false } | Upload::Cut if !client.is_http2() => {
            std::future::pending().await
        }
        _ => {
            client.gone().await;
            Err(Failure::ClientGone)
        }
    }
}
