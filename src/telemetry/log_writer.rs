//! Lines on their way to a file or a pipe, written by a thread of their own so that no request
//! waits for that.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

pub struct LogWriter {
    backlog: Mutex<Backlog>,
    changed: Condvar,
    /// Bytes that may wait. Further lines are dropped.
    room: usize,
    dropped: IntCounter,
}

#[derive(Default)]
struct Backlog {
    lines: Vec<u8>,
    is_writing: bool,
}

impl Backlog {
    fn is_busy(&mut self) -> bool {
        self.is_writing || !self.lines.is_empty()
    }
}

impl LogWriter {
    /// `write` is given whole lines. Those that it fails to write are counted as dropped.
    pub fn start(
        name: &str,
        room: usize,
        dropped: IntCounter,
        write: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Arc<LogWriter>> {
        let writer = Arc::new(LogWriter {
            backlog: Mutex::default(),
            changed: Condvar::new(),
            room,
            dropped,
        });
        let in_thread = writer.clone();
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || in_thread.write_forever(write))?;
        Ok(writer)
    }

    pub fn push(&self, line: &[u8]) {
        let mut backlog = self.backlog.lock();
        if backlog.lines.len() + line.len() > self.room {
            return self.dropped.inc();
        }
        backlog.lines.extend_from_slice(line);
        self.changed.notify_all();
    }

    /// Waits up to `max_wait` for the backlog to be written, and says whether it is.
    pub fn flush(&self, max_wait: Duration) -> bool {
        let mut backlog = self.backlog.lock();
        self.changed
            .wait_while_for(&mut backlog, Backlog::is_busy, max_wait);
        !backlog.is_busy()
    }

    fn write_forever(&self, mut write: impl FnMut(&[u8]) -> io::Result<()>) {
        let mut lines = Vec::new();
        loop {
            let mut backlog = self.backlog.lock();
            backlog.is_writing = false;
            self.changed.notify_all();
            self.changed
                .wait_while(&mut backlog, |backlog| backlog.lines.is_empty());
            backlog.is_writing = true;
            std::mem::swap(&mut lines, &mut backlog.lines);
            drop(backlog);

            if write(&lines).is_err() {
                self.dropped
                    .inc_by(memchr::memchr_iter(b'\n', &lines).count() as u64);
            }
            lines.clear();
        }
    }
}
