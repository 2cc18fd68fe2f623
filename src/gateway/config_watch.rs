//! Notices when the config's files change.
//!
//! Events are only hints, since a file that is mounted alone raises none and one save raises
//! several. What decides is the files' content, once it has stopped changing and no writer has them
//! open.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use tracing::warn;

use super::Gateway;
use crate::clock;
use crate::config::Input;
use crate::limit::Time;

const POLL: Duration = Duration::from_millis(500);
/// How long the files must stay as they are. A certificate and its key are usually saved within
/// this.
const SETTLE: Duration = Duration::from_millis(150);
/// How long a writer that keeps a file open, and writes nothing more, can put a reload off.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long another file that keeps changing can hold back a renewed certificate.
const CERTIFICATE_DELAY: Duration = Duration::from_secs(5);

/// For each watched file, by its real path: when it was last written by a process that has not
/// closed it yet.
type Writers = Arc<Mutex<HashMap<PathBuf, Option<Time>>>>;

/// Changes whenever the file, or what its name leads to, does.
type Fingerprint = Option<(u64, u64, i64, i64)>;

struct Watch {
    gateway: Arc<Gateway>,
    /// `None` if the system has no watches to spare. Polling still works.
    watcher: Option<RecommendedWatcher>,
    folders: HashSet<PathBuf>,
    writers: Writers,
}

pub fn start(gateway: Arc<Gateway>) -> std::io::Result<()> {
    let (hint, hints) = sync_channel(1);
    let writers = Writers::default();
    let (tracked, hint_on_event) = (writers.clone(), hint.clone());
    let watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
        if event.is_ok_and(|event| track(&tracked, &event)) {
            let _ = hint_on_event.try_send(());
        }
    });
    let watcher = watcher
        .inspect_err(|error| warn!("cannot watch files, so the config is only polled: {error}"))
        .ok();
    let mut watch = Watch {
        gateway,
        watcher,
        folders: HashSet::default(),
        writers,
    };
    watch.follow(&watch.paths());
    let runtime = tokio::runtime::Handle::current();
    let run = move || {
        // Without a sender, waiting for a hint would return at once.
        let _sender = hint;
        watch.run(&hints, &runtime);
    };
    std::thread::Builder::new()
        .name("watch".into())
        .spawn(run)
        .map(drop)
}

/// Keeps `writers` up to date, and says whether the event is worth a look.
fn track(writers: &Writers, event: &Event) -> bool {
    let writing = match event.kind {
        // Only Linux reports a close.
        EventKind::Modify(ModifyKind::Data(_)) => cfg!(target_os = "linux").then(clock::now),
        EventKind::Access(AccessKind::Close(AccessMode::Write))
        | EventKind::Modify(ModifyKind::Name(_))
        | EventKind::Remove(_) => None,
        _ => return matches!(event.kind, EventKind::Create(_)),
    };
    let mut writers = writers.lock();
    let ours = event
        .paths
        .iter()
        .filter_map(|path| {
            // A new file in an included folder is not an input yet, so the folder stands for it.
            let folder = path.parent().filter(|_| !writers.contains_key(path));
            writers
                .get_mut(folder.unwrap_or(path))
                .map(|since| *since = writing)
        })
        .count()
        > 0;
    ours || matches!(event.kind, EventKind::Modify(ModifyKind::Name(_)))
}

fn fingerprints(paths: &[PathBuf]) -> Vec<Fingerprint> {
    paths
        .iter()
        .map(|path| {
            path.metadata()
                .ok()
                .map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
        })
        .collect()
}

impl Watch {
    fn paths(&self) -> Vec<PathBuf> {
        self.gateway
            .inputs
            .lock()
            .iter()
            .map(|input| input.path.clone())
            .collect()
    }

    fn run(&mut self, hints: &Receiver<()>, runtime: &tokio::runtime::Handle) {
        let mut compared = Vec::new();
        loop {
            let _ = hints.recv_timeout(POLL);
            let paths = self.paths();
            let mut latest = fingerprints(&paths);
            if latest == compared {
                // The folder of a missing file may have come back.
                if latest.contains(&None) {
                    self.follow(&paths);
                }
                continue;
            }
            let mut certificates_due = clock::now() + CERTIFICATE_DELAY;
            loop {
                if clock::now() >= certificates_due && !self.is_certificate_being_written() {
                    runtime.block_on(self.gateway.reload_certificates());
                    certificates_due = clock::now() + CERTIFICATE_DELAY;
                }
                self.follow(&paths);
                std::thread::sleep(SETTLE);
                if std::mem::replace(&mut latest, fingerprints(&paths)) == latest
                    && !self.is_being_written()
                {
                    break;
                }
            }
            self.follow(&paths);
            let inputs = self.gateway.inputs.lock().clone();
            if inputs.iter().any(Input::has_changed) {
                runtime.block_on(self.gateway.reload());
            }
            compared = latest;
        }
    }

    fn is_being_written(&self) -> bool {
        self.writers
            .lock()
            .values()
            .flatten()
            .any(|&since| clock::now() < since + WRITER_TIMEOUT)
    }

    fn is_certificate_being_written(&self) -> bool {
        let all = self.gateway.certificate_files();
        let paths = all.iter().flat_map(|files| [&files.cert, &files.key]);
        paths
            .filter_map(|path| path.canonicalize().ok())
            .filter_map(|path| *self.writers.lock().get(&path)?)
            .any(|since| clock::now() < since + WRITER_TIMEOUT)
    }

    /// Watches the folder of each path, and of the file that it leads to: a save by rename replaces
    /// the file itself.
    fn follow(&mut self, paths: &[PathBuf]) {
        let in_real_folder = |path: &PathBuf| {
            Some(
                std::path::absolute(path)
                    .ok()?
                    .parent()?
                    .canonicalize()
                    .ok()?
                    .join(path.file_name()?),
            )
        };
        // By its name as well, under which it will be written if it is missing now.
        let real: Vec<PathBuf> = paths
            .iter()
            .flat_map(|path| [path.canonicalize().ok(), in_real_folder(path)])
            .flatten()
            .collect();
        let mut writers = self.writers.lock();
        *writers = real
            .iter()
            .map(|path| (path.clone(), writers.get(path).copied().flatten()))
            .collect();
        drop(writers);
        let folders: HashSet<PathBuf> = real
            .iter()
            .filter_map(|path| {
                if path.is_dir() {
                    Some(path.as_path())
                } else {
                    path.parent()
                }
            })
            .map(Path::to_owned)
            .collect();
        if let Some(watcher) = &mut self.watcher {
            self.folders
                .difference(&folders)
                .for_each(|gone| drop(watcher.unwatch(gone)));
            // All anew, since a watch ends with its folder. One that cannot be watched is still
            // polled.
            folders
                .iter()
                .for_each(|folder| drop(watcher.watch(folder, RecursiveMode::NonRecursive)));
        }
        self.folders = folders;
    }
}
