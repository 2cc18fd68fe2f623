//! Keeps the history in `state_dir/history`, and passes it to the next process in an upgrade.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::journal::is_absent;
use super::pending::Pending;
use super::recording::{DAY_OF_EVENTS_BYTES, DAY_OF_MINUTES_BYTES, History, Live};
use crate::atomic_file::{self, Draft};
use crate::limit::Time;
use crate::store::usage::{Day, day_of};

const FOLDER: &str = "history";
const PENDING_FILE: &str = "pending.v1.json";
/// About how many lines go in one part of a handover. Requests of the old process wait while a part is sent.
const LINES_IN_PART: usize = 100;

/// One part of a handover. The names have the format's version.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    PendingV1(Box<Pending>),
    MinutesV1(Day, String),
    EventsV1(Day, String),
}

impl History {
    /// Reads what the last process has left unfinished. In an upgrade that process is still at work, and hands
    /// over the rest itself. Only what it has reported is needed at once, so that nothing is repeated.
    pub fn restore(&self, state_dir: Option<&Path>, is_upgrade: bool, wall: Time) {
        self.maintain(state_dir, wall);
        let Some(path) = state_dir.map(|folder| folder.join(FOLDER).join(PENDING_FILE)) else {
            return;
        };
        let read = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<Pending>(&bytes)?));
        match read {
            Ok(stored) if is_upgrade => self.resume(Pending {
                reported: stored.reported,
                ..Pending::default()
            }),
            Ok(stored) => self.resume(stored),
            Err(error) if is_absent(&error) => {}
            Err(error) => warn!(
                "cannot read {}, so its unsent events are lost and some events may be repeated: {error}",
                path.display()
            ),
        }
    }

    fn resume(&self, mut earlier: Pending) {
        let mut live = self.live.lock();
        if let Some(flood) = earlier.flood.take() {
            live.detector.flood = Some(flood);
        }
        earlier.outbox.retain(|event| live.is_sent(event));
        live.pending.merge(earlier);
        self.outbox_filled.notify_one();
    }

    /// Whether [`History::store`] has anything to do.
    pub fn needs_storing(&self, state_dir: Option<&Path>, wall: Time) -> bool {
        let live = self.live.lock();
        let has_news =
            live.is_unsaved || self.minutes.has_unwritten() || self.events.has_unwritten();
        !is_maintained(&live, state_dir, wall) || (state_dir.is_some() && has_news)
    }

    /// Writes what is new, and drops what is too old. It blocks. A failure becomes one of the
    /// [problems](History::problems), and the data stays in memory for the next attempt.
    pub fn store(&self, state_dir: Option<&Path>, wall: Time) {
        let _storing = self.storing.lock();
        self.maintain(state_dir, wall);
        let Some(folder) = state_dir.map(|folder| folder.join(FOLDER)) else {
            return;
        };
        let results = [
            self.write_pending(&folder),
            self.events.write(),
            self.minutes.write(),
        ];
        let failure = (results.into_iter().find_map(Result::err))
            .map(|error| format!("cannot save the history in {}: {error}", folder.display()));
        let mut live = self.live.lock();
        match (&failure, &live.storage_failure) {
            (Some(failure), None) => warn!("{failure}"),
            (None, Some(_)) => info!("the history is saved in {} again", folder.display()),
            _ => {}
        }
        live.storage_failure = failure;
    }

    /// As [`History::store`], with the minute that is not over yet. It is for a process that ends.
    pub fn store_all(&self, state_dir: Option<&Path>, wall: Time) {
        {
            let live = &mut *self.live.lock();
            self.close_minute(live);
            self.release_held(live, wall);
            live.is_unsaved |= live.detector.flood.is_some() || !live.pending.notices.is_empty();
        }
        self.store(state_dir, wall);
    }

    fn maintain(&self, state_dir: Option<&Path>, wall: Time) {
        if is_maintained(&self.live.lock(), state_dir, wall) {
            return;
        }
        let folder = state_dir.map(|folder| folder.join(FOLDER));
        for journal in [&self.minutes, &self.events] {
            journal.maintain(folder.as_deref(), day_of(wall));
        }
        self.live.lock().maintained = Some((state_dir.map(Path::to_owned), day_of(wall)));
    }

    fn write_pending(&self, folder: &Path) -> io::Result<()> {
        let pending = {
            let mut live = self.live.lock();
            if !std::mem::take(&mut live.is_unsaved) || live.is_retired {
                return Ok(());
            }
            Pending {
                flood: live.detector.flood.clone(),
                ..live.pending.clone()
            }
        };
        let write = || {
            atomic_file::create_private_folder(folder)?;
            let mut draft = Draft::named(folder, "pending.new")?;
            draft.file().write_all(&serde_json::to_vec(&pending)?)?;
            draft.commit(&folder.join(PENDING_FILE))
        };
        write().inspect_err(|_| self.live.lock().is_unsaved = true)
    }

    /// Leaves events to the process that has taken over, and gives `send` all that is not in a file. It blocks.
    /// Call it again at the end of the drain, for the last requests.
    pub fn hand_over(&self, state_dir: Option<&Path>, wall: Time, mut send: impl FnMut(String)) {
        let mut send = |part: Part| send(serde_json::to_string(&part).unwrap_or_default());
        let pending = {
            let _no_write = self.storing.lock();
            let live = &mut *self.live.lock();
            self.release_held(live, wall);
            live.is_retired = true;
            Pending {
                flood: live.detector.flood.take(),
                ..std::mem::take(&mut live.pending)
            }
        };
        if !pending.is_empty() {
            send(Part::PendingV1(Box::new(pending)));
        }
        self.store_all(state_dir, wall);
        let journals = [
            (&self.events, Part::EventsV1 as fn(Day, String) -> Part),
            (&self.minutes, Part::MinutesV1),
        ];
        for (journal, part) in journals {
            for (day, text) in journal.take_unwritten() {
                let lines: Vec<&str> = text.split_inclusive('\n').collect();
                for some in lines.chunks(LINES_IN_PART) {
                    send(part(day, some.concat()));
                }
            }
        }
    }

    /// Takes in one part of [`History::hand_over`]. A part in a later format is passed over.
    pub fn adopt(&self, text: &str) {
        match serde_json::from_str(text) {
            Ok(Part::PendingV1(pending)) => {
                self.resume(*pending);
                self.live.lock().is_unsaved = true;
            }
            Ok(Part::MinutesV1(day, lines)) => {
                self.minutes.append(day, &lines, DAY_OF_MINUTES_BYTES);
            }
            Ok(Part::EventsV1(day, lines)) => {
                self.events.append(day, &lines, DAY_OF_EVENTS_BYTES);
            }
            Err(_) => {}
        }
    }
}

fn is_maintained(live: &Live, state_dir: Option<&Path>, wall: Time) -> bool {
    (live.maintained.as_ref())
        .is_some_and(|(folder, day)| folder.as_deref() == state_dir && *day == day_of(wall))
}
