//! The streams of an HTTP/2 connection, each in a task of its own.

use std::sync::Arc;
use std::time::Duration;

use h2::server::Builder;
use pingora::protocols::Stream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::paced_streams::PacedStreams;
use super::session;
use crate::boxed_futures::boxed;
use crate::clock;
use crate::limit::Time;
use crate::server::connection::registry::ConnectionPermit;
use crate::server::connection::request_guard::RequestGuard;
use crate::server::connection::timer::ConnectionTimer;
use crate::server::downstream::{MAX_HEAD, STREAM_WINDOW};
use crate::server::session::Session;
use crate::server::{Downstream, Handler, Peer, Service};

const MAX_STREAMS: usize = 256;
/// The most request tasks for one connection. A stream that is reset stops counting against [`MAX_STREAMS`]
/// before its task has noticed, so tasks need a cap of their own.
const MAX_TASKS: usize = 4 * MAX_STREAMS;
/// A client that cancels more requests than this within the span is flooding, since a cancelled one
/// does not count against [`MAX_STREAMS`].
const MAX_CANCELLED: (usize, Duration) = (1_000, Duration::from_secs(10));

/// A count of the requests that have ended without a whole response since `since`.
struct Cancelled {
    count: usize,
    since: Time,
}

impl Cancelled {
    fn add(&mut self, now: Time) {
        if now >= self.since + MAX_CANCELLED.1 {
            *self = Cancelled {
                count: 0,
                since: now,
            };
        }
        self.count += 1;
    }
}

/// How a request has ended.
enum Ending {
    Answered,
    /// With a refusal that counts toward a pause.
    ToldToWait,
    Cancelled,
}

/// How far an HTTP/2 connection is in its life, which decides the timeout that applies while it is idle.
#[derive(Clone, Copy, PartialEq)]
enum Http2State {
    /// No request has come yet.
    New,
    Serving,
    /// The client has been told to start no more streams.
    Closing,
}

fn options() -> Builder {
    let mut options = Builder::new();
    // A browser that leaves a page may cancel all its streams before any has been looked at.
    options.max_pending_accept_reset_streams(2 * MAX_STREAMS);
    options.max_concurrent_streams(MAX_STREAMS as u32);
    options.max_header_list_size(MAX_HEAD as u32);
    options.initial_window_size(STREAM_WINDOW as u32);
    // Every stream's window must fit, or requests that wait would keep an admitted one from sending
    // its body.
    options.initial_connection_window_size((MAX_STREAMS * STREAM_WINDOW) as u32);
    // Each small frame that waits is charged up to 256 bytes of this. It covers a stream's window
    // of 8-byte messages.
    options.data_frame_budget(8 << 20);
    options
}

pub async fn serve<H: Handler>(
    service: &Arc<Service<H>>,
    stream: Stream,
    permit: &Arc<ConnectionPermit>,
    peer: Peer,
) {
    let handshake = options().handshake(stream);
    let Ok(Ok(mut connection)) = timeout(service.timeouts().header, handshake).await else {
        return;
    };

    let mut drained = std::pin::pin!(service.drained());
    let mut requests = JoinSet::new();
    let mut state = Http2State::New;
    let mut cancelled = Cancelled {
        count: 0,
        since: Time::EPOCH,
    };
    let mut paced = PacedStreams::default();
    // Boxed, since spawning a task copies its future several times.
    let task = |session| {
        let (service, permit) = (service.clone(), permit.clone());
        boxed(move || serve_request(service, permit, session, peer))
    };
    loop {
        if cancelled.count > MAX_CANCELLED.0 || requests.len() + paced.len() >= MAX_TASKS {
            service.note_unserved(
                peer.ip,
                "its connection cancels requests too quickly, and is closed",
            );
            break;
        }
        if permit.connection.is_ending() && state != Http2State::Closing {
            state = Http2State::Closing;
            connection.graceful_shutdown();
        }
        if state == Http2State::Closing {
            paced
                .take_all()
                .for_each(|session| drop(requests.spawn(task(session))));
        }
        let next_batch = paced.next_batch();
        let timeouts = service.timeouts();
        let silence = if state == Http2State::Serving {
            timeouts.idle
        } else {
            timeouts.header
        };
        tokio::select! {
            biased;
            Some(ending) = requests.join_next() => match ending {
                Ok(Ending::Cancelled) => cancelled.add(clock::now()),
                Ok(Ending::ToldToWait) => paced.count_refusal(service, clock::now()),
                _ => {}
            },
            () = async { sleep(next_batch.unwrap_or(Time::EPOCH).since(clock::now())).await }, if next_batch.is_some() => {
                paced.take_batch(clock::now()).for_each(|session| drop(requests.spawn(task(session))));
            }
            () = &mut drained, if state != Http2State::Closing => {
                state = Http2State::Closing;
                connection.graceful_shutdown();
            }
            accepted = connection.accept() => match accepted {
                Some(Ok((request, respond))) => {
                    if state == Http2State::New {
                        state = Http2State::Serving;
                    }
                    let session = session::Session::new(request, respond, timeouts.body);
                    if let Some(session) = paced.offer(session, permit) {
                        requests.spawn(task(session));
                    }
                }
                Some(Err(error)) if error.is_library() => {
                    service.note_unserved(peer.ip, &format!("its HTTP/2 is at fault: {error}"));
                    break;
                }
                None | Some(Err(_)) => break,
            },
            // In a block, so that the timer is made only if it is needed.
            () = async { sleep(silence).await }, if requests.is_empty() && next_batch.is_none() => {
                if state != Http2State::Serving {
                    break;
                }
                state = Http2State::Closing;
                connection.graceful_shutdown();
            }
        }
    }
    // With the connection gone, each request ends as a hang-up, and is logged as one.
    drop((connection, paced));
    while requests.join_next().await.is_some() {}
}

async fn serve_request<H: Handler>(
    service: Arc<Service<H>>,
    permit: Arc<ConnectionPermit>,
    session: session::Session,
    peer: Peer,
) -> Ending {
    let timeout = service.timeouts().body;
    let own = permit.for_stream().map(Arc::new);
    let _active = own.is_some().then(|| RequestGuard::new(&permit));
    let mut client = Downstream::new(
        Session::Http2(session),
        own.as_ref().unwrap_or(&permit),
        ConnectionTimer::default(),
        timeout,
    );
    let aborted = async {
        match &own {
            Some(own) => own.connection.ending().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        biased;
        () = service.handler.handle(&mut client, peer) => {}
        () = aborted => client.abort(),
    }
    client.linger().await;
    // A proxy's connection carries the requests of many, and must not be closed for one of them.
    if client.has_responded() && client.was_told_to_wait {
        Ending::ToldToWait
    } else if client.has_responded() || own.is_some() {
        Ending::Answered
    } else {
        Ending::Cancelled
    }
}
