//! The streams of an HTTP/2 connection, each in a task of its own so that one connection can use
//! every core.

use std::sync::Arc;

use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{
    H2Accept, H2Options, HttpSession, default_h2_options, handshake,
};
use pingora::protocols::{Digest, Stream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::alarm::Alarm;
use super::client::{MAX_HEAD, STREAM_WINDOW};
use super::connections::Seat;
use super::occupancy::Occupancy;
use super::{Client, Handler, Peer, Service};

const MAX_STREAMS: usize = 256;
/// A stream that is reset frees its place at once, before its task has noticed. So tasks have a cap
/// of their own.
const MAX_TASKS: usize = 4 * MAX_STREAMS;
/// Malformed requests after which the connection is closed.
const MAX_REJECTED: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// No request has come yet.
    New,
    Serving,
    /// The client has been told to start no more streams.
    Closing,
}

fn options() -> H2Options {
    let mut options = default_h2_options();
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
    seat: &Arc<Seat>,
    peer: Peer,
) {
    let handshake = handshake(stream, Some(options()));
    let Ok(Ok(mut connection)) = timeout(service.timeouts().header, handshake).await else {
        return;
    };

    let digest = Arc::new(Digest::default());
    let mut drained = std::pin::pin!(service.drained());
    let mut requests = JoinSet::new();
    let mut state = State::New;
    let mut rejected = 0;
    while rejected < MAX_REJECTED && requests.len() < MAX_TASKS {
        if seat.connection.is_ending() && state != State::Closing {
            state = State::Closing;
            connection.graceful_shutdown();
        }
        let timeouts = service.timeouts();
        let silence = if state == State::Serving {
            timeouts.idle
        } else {
            timeouts.header
        };
        tokio::select! {
            biased;
            Some(_) = requests.join_next() => {}
            () = &mut drained, if state != State::Closing => {
                state = State::Closing;
                connection.graceful_shutdown();
            }
            accepted = HttpSession::from_h2_conn(&mut connection, digest.clone()) => match accepted {
                Ok(Some(H2Accept::Session(session))) => {
                    if state == State::New {
                        state = State::Serving;
                    }
                    requests.spawn(serve_request(service.clone(), seat.clone(), session, peer));
                }
                Ok(Some(H2Accept::Rejected)) => rejected += 1,
                Ok(None) | Err(_) => break,
            },
            // In a block, so that the timer is made only if it is needed.
            () = async { sleep(silence).await }, if requests.is_empty() => {
                if state != State::Serving {
                    break;
                }
                state = State::Closing;
                connection.graceful_shutdown();
            }
        }
    }
    // With the connection gone, each request ends as a hang-up, and is logged as one.
    drop(connection);
    while requests.join_next().await.is_some() {}
}

async fn serve_request<H: Handler>(
    service: Arc<Service<H>>,
    seat: Arc<Seat>,
    mut session: HttpSession,
    peer: Peer,
) {
    let patience = service.timeouts().body;
    session.set_write_timeout(Some(patience));
    let own = seat.for_stream().map(Arc::new);
    let _active = own.is_some().then(|| Occupancy::new(&seat));
    let mut client = Client::new(
        ServerSession::new_http2(session),
        own.as_ref().unwrap_or(&seat),
        Alarm::default(),
        patience,
    );
    let severed = async {
        match &own {
            Some(own) => own.connection.ending().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        biased;
        () = service.handler.handle(&mut client, peer) => {}
        () = severed => return client.abort(),
    }
    client.linger().await;
}
