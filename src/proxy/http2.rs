//! The streams of an HTTP/2 connection, each in a task of its own so that one connection can use
//! every core.

use std::sync::Arc;

use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{H2Accept, HttpSession, default_h2_options, handshake};
use pingora::protocols::{Digest, Stream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::http1::MAX_HEAD;
use super::{Client, Handler, Peer, Service};

const MAX_STREAMS: usize = 256;
/// Malformed requests after which the connection is closed.
const MAX_REJECTED: usize = 32;

pub async fn serve<H: Handler>(service: &Arc<Service<H>>, stream: Stream, peer: Peer) {
    let mut options = default_h2_options();
    options
        .max_concurrent_streams(MAX_STREAMS as u32)
        .max_header_list_size(MAX_HEAD as u32);
    options
        .initial_window_size(256 << 10)
        .initial_connection_window_size(4 << 20);
    // Each small frame that waits is charged up to 256 bytes of this. It covers a stream's window
    // of 8-byte messages.
    options.data_frame_budget(8 << 20);
    let Ok(Ok(mut connection)) =
        timeout(service.timeouts().header, handshake(stream, Some(options))).await
    else {
        return;
    };

    let digest = Arc::new(Digest::default());
    let mut drained = std::pin::pin!(service.drained());
    let mut requests = JoinSet::new();
    let (mut is_new, mut is_closing, mut rejected) = (true, false, 0);
    // A stream that is reset frees its place at once, before its task has noticed.
    while rejected < MAX_REJECTED && requests.len() < 4 * MAX_STREAMS {
        let timeouts = service.timeouts();
        tokio::select! {
            biased;
            Some(_) = requests.join_next() => {}
            () = &mut drained, if !is_closing => {
                is_closing = true;
                connection.graceful_shutdown();
            }
            accepted = HttpSession::from_h2_conn(&mut connection, digest.clone()) => match accepted {
                Ok(Some(H2Accept::Session(mut session))) => {
                    is_new = false;
                    session.set_write_timeout(Some(timeouts.body));
                    let service = service.clone();
                    requests.spawn(async move {
                        let mut client = Client::new(ServerSession::new_http2(session), Default::default());
                        service.handler.handle(&mut client, peer).await;
                        client.linger().await;
                    });
                }
                Ok(Some(H2Accept::Rejected)) => rejected += 1,
                Ok(None) | Err(_) => break,
            },
            () = async { sleep(if is_new || is_closing { timeouts.header } else { timeouts.idle }).await }, if requests.is_empty() => {
                if std::mem::replace(&mut is_closing, true) || is_new {
                    break;
                }
                connection.graceful_shutdown();
            }
        }
    }
    // With the connection gone, each request ends as a hang-up, and is logged as one.
    drop(connection);
    while requests.join_next().await.is_some() {}
}
