//! Temporary files for request bodies that are buffered whole, under one cap on all their bytes.
//!
//! Each file has no name, so nothing is left behind whatever becomes of the process. At the cap, the client
//! that has the most on disk loses its oldest upload.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use crate::fair_cap::{ClientId, FairCap, Ticket};

/// The size of one read.
const CHUNK_SIZE: u64 = 64 << 10;

const MAX_DISK_THREADS: usize = 8;

/// The threads that write and read the files, started as they are needed. On a worker's own pool, a burst of
/// uploads would start hundreds, and hold up the name lookups and reloads that share it.
static DISK_THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread()
        .max_blocking_threads(MAX_DISK_THREADS)
        .thread_name("uploads")
        .build()
        .expect("a runtime without drivers asks nothing of the system")
});

/// All the uploads on disk.
#[derive(Default)]
pub struct Spills(Mutex<Ledger>);

/// The uploads on disk by client, and the sum of their sizes.
#[derive(Default)]
struct Ledger {
    uploads: FairCap<Arc<Upload>>,
    bytes: u64,
}

/// One upload's temporary file. It is shared, so that another request can evict it at the cap.
struct Upload {
    file: File,
    /// The bytes that are counted for the upload, or `None` once it has been evicted.
    size: watch::Sender<Option<u64>>,
}

/// A request's handle on its body on disk. Dropping it frees the space.
pub struct Spill {
    spills: Arc<Spills>,
    client: ClientId,
    upload: Arc<Upload>,
    ticket: Option<Ticket>,
    length: u64,
    /// The offset of the next read.
    position: u64,
}

/// Why an upload cannot be kept.
pub enum SpillError {
    /// The cap is reached, and its client has the most on disk.
    Full,
    Disk(io::Error),
}

impl Ledger {
    fn remove(&mut self, ticket: Ticket) -> Option<Arc<Upload>> {
        let upload = self.uploads.leave(ticket)?;
        self.bytes -= upload.size.borrow().unwrap_or(0);
        Some(upload)
    }
}

impl Spill {
    /// Creates an empty file in the system's folder for temporary files.
    pub async fn create(spills: &Arc<Spills>, client: ClientId) -> Result<Spill, SpillError> {
        let file = on_disk(tempfile::tempfile)
            .await
            .map_err(SpillError::Disk)?;
        let upload = Arc::new(Upload {
            file,
            size: watch::Sender::new(Some(0)),
        });
        Ok(Spill {
            spills: spills.clone(),
            client,
            upload,
            ticket: None,
            length: 0,
            position: 0,
        })
    }

    /// Appends to the file, and evicts heavier clients' uploads if need be. `cap` is on the bytes of all
    /// uploads together.
    pub async fn append(&mut self, bytes: Bytes, cap: u64) -> Result<(), SpillError> {
        let offset = self.length;
        let evicted = self.grow(bytes.len() as u64, cap)?;
        let upload = self.upload.clone();
        let write = move || {
            // The evicted files are emptied here, since their own tasks may be busy and the space is needed
            // now.
            evicted.iter().try_for_each(|other| other.file.set_len(0))?;
            upload.file.write_all_at(&bytes, offset)
        };
        on_disk(write).await.map_err(SpillError::Disk)
    }

    /// Counts `more` bytes, and returns the uploads that have been evicted for them.
    fn grow(&mut self, more: u64, cap: u64) -> Result<Vec<Arc<Upload>>, SpillError> {
        let mut ledger = self.spills.0.lock();
        if self.upload.size.borrow().is_none() {
            return Err(SpillError::Full);
        }
        let mut evicted = Vec::new();
        while ledger.bytes + more > cap {
            let held = ledger.uploads.held_by(self.client);
            let heavier = ledger
                .uploads
                .heavier_than(held)
                .next()
                .map(|(ticket, _)| ticket);
            let other = heavier
                .and_then(|ticket| ledger.remove(ticket))
                .ok_or(SpillError::Full)?;
            other.size.send_replace(None);
            evicted.push(other);
        }
        if let Some(ticket) = self.ticket {
            ledger.remove(ticket);
        }
        self.length += more;
        ledger.bytes += self.length;
        self.upload.size.send_replace(Some(self.length));
        self.ticket = Some(ledger.uploads.enter_sized(
            self.client,
            self.length,
            self.upload.clone(),
        ));
        Ok(evicted)
    }

    /// Returns when the upload has been evicted.
    pub async fn displaced(&self) {
        let _ = self.upload.size.subscribe().wait_for(Option::is_none).await;
    }

    pub fn rewind(&mut self) {
        self.position = 0;
    }

    pub fn is_read(&self) -> bool {
        self.position == self.length
    }

    /// Reads the next chunk. This fails if the upload has been evicted. It is safe to cancel.
    pub async fn read(&mut self) -> io::Result<Bytes> {
        let (upload, position) = (self.upload.clone(), self.position);
        let length = CHUNK_SIZE.min(self.length - position) as usize;
        let chunk = on_disk(move || {
            let mut chunk = vec![0; length];
            upload.file.read_exact_at(&mut chunk, position)?;
            Ok(chunk)
        })
        .await?;
        // A file that was emptied during a write has a hole, which reads as zeros.
        if self.upload.size.borrow().is_none() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.position += chunk.len() as u64;
        Ok(chunk.into())
    }
}

impl Drop for Spill {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.spills.0.lock().remove(ticket);
        }
        // Closing a large file frees its blocks, which takes a while.
        let upload = self.upload.clone();
        DISK_THREADS.spawn_blocking(move || upload.file.set_len(0));
    }
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    DISK_THREADS.spawn_blocking(work).await?
}
