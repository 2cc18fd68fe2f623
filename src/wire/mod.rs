//! What Pingora's sessions are given, toward clients and servers alike: a stream, and the fields of
//! a head.

mod body_chunk;
mod certificate;
mod chunked_encoding_check;
mod coalesce;
mod crypto_provider;
pub mod descriptor_shortage;
mod framing;
mod header_buf;
pub mod pem;
#[cfg(test)]
mod pingora_assumptions;
mod pingora_traits;
mod stream_adapter;
mod write_batching;

pub use body_chunk::Chunk;
pub use certificate::{Certificate, CertificateFiles};
pub use chunked_encoding_check::ChunkCheck;
pub use coalesce::Coalescer;
pub use crypto_provider::{cryptography, explain_tls};
pub use framing::Framing;
pub use header_buf::HeaderBuf;
pub use stream_adapter::{
    AHEAD, Backlog, JOIN_UP_TO, Transport, backlog, check_chunks, clear_backlog, expect_body, home,
    queue, send_ahead, this_thread, unwrap, wrap,
};
pub use write_batching::{is_thread_busy, thread_rests};
