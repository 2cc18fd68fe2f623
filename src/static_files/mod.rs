//! Finds and reads the files that a route with `files` serves.
//!
//! All disk access runs on the runtime's blocking threads, so a slow disk never stalls a worker.

mod hot_cache;
mod open;

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Semaphore;

pub use open::{Content, Lookup, OpenFile, Precompressed};

use crate::limit::Time;
use crate::policy::Files;
use hot_cache::HotCache;

/// The most threads that wait for the disk at once. It leaves the runtime's other threads for name lookups.
static DISK_THREADS: Semaphore = Semaphore::const_new(64);

/// What the routes with `files` share. It outlives a reload.
#[derive(Default)]
pub struct StaticFiles(HotCache);

impl StaticFiles {
    /// Looks for the file that an undecoded URL path names. `accepted` are the compressed forms that the client
    /// accepts, the best first.
    pub async fn find(
        &self,
        files: &Arc<Files>,
        url_path: &[u8],
        accepted: &[Precompressed],
        now: Time,
    ) -> Lookup {
        let key = self.0.key((files, url_path, accepted));
        if let Some(file) = self.0.get(key, now) {
            return Lookup::File(file);
        }
        let Some(path) = Files::relative_path(url_path) else {
            return Lookup::Missing;
        };
        let (files, accepted, has_slash) =
            (files.clone(), accepted.to_vec(), url_path.ends_with(b"/"));
        let found =
            on_disk_thread(move || open::look_up(&files, &path, has_slash, &accepted)).await;
        if let Ok(Lookup::File(file)) = &found {
            self.0.offer(key, file, now);
        }
        found.unwrap_or_else(Lookup::Failed)
    }
}

/// Reads `length` bytes of a file from `start`. It fails if the file was overwritten since it was opened.
pub async fn read(file: &Arc<OpenFile>, start: u64, length: usize) -> io::Result<Bytes> {
    if let Content::Memory(bytes) = &file.content {
        return Ok(bytes.slice(start as usize..start as usize + length));
    }
    let file = file.clone();
    on_disk_thread(move || file.read_from_disk(start, length)).await
}

async fn on_disk_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let permit = DISK_THREADS.acquire().await;
    tokio::task::spawn_blocking(move || {
        let _permit = permit;
        work()
    })
    .await?
}
