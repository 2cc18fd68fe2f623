//! The folder in which counts and the generated secret survive a restart.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::{info, warn};

use super::Process;
use crate::atomic_file::{self, Draft};
use crate::policy::Secret;
use crate::store::{Memory, StateError};
use crate::{clock, engine};

const SAVE_EVERY: Duration = Duration::from_secs(5);

pub struct StateDir {
    folder: PathBuf,
    /// Whether saving works. The lock is held during a save.
    saving: Mutex<Saving>,
}

#[derive(Clone, Copy, PartialEq)]
enum Saving {
    Works,
    Fails,
    /// The file is a later release's, or a successor's.
    Off,
}

impl StateDir {
    pub fn open(folder: &Path) -> Result<StateDir, String> {
        let made = atomic_file::create_private_folder(folder);
        made.map_err(|error| format!("cannot make the state_dir {}: {error}", folder.display()))?;
        Ok(StateDir {
            folder: folder.to_owned(),
            saving: Mutex::new(Saving::Works),
        })
    }

    /// The secret that is kept here, or else `new`, which is kept from now on.
    pub fn secret(&self, new: Secret) -> Result<Secret, String> {
        let path = self.folder.join("secret");
        match fs::read_to_string(&path) {
            Ok(text) if !text.trim().is_empty() => return Ok(Secret::new(text.trim())),
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(format!("cannot read {}: {error}", path.display()));
            }
            _ => {}
        }
        match self.replace("secret", |file| writeln!(file, "{}", new.expose())) {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => {
                return Err(format!("cannot write {}: {error}", path.display()));
            }
            Err(error) => {
                warn!(
                    "cannot write {}, so known devices will not survive a restart: {error}",
                    path.display()
                )
            }
            Ok(()) => {}
        }
        Ok(new)
    }

    /// Fails only if the file is there and cannot be read, since going on would overwrite it.
    pub fn restore(&self, process: &Process) -> Result<(), String> {
        if let Some(bytes) = self.read("redis-backlog")? {
            process
                .engine
                .redis_backlog
                .import(&String::from_utf8_lossy(&bytes), clock::now());
        }
        let path = self.folder.join("state");
        let shown = path.display();
        let Some(bytes) = self.read("state")? else {
            return Ok(());
        };
        match process.engine.memory.restore(&bytes, clock::now()) {
            Ok(()) => info!("restored counts from {shown}"),
            Err(StateError::Newer(_)) => self.spare_newer_file(),
            Err(StateError::Damaged) => {
                let aside = self
                    .folder
                    .join(format!("state.damaged-{}", clock::now().as_secs()));
                fs::rename(&path, &aside).map_err(|error| {
                    format!("{shown} is damaged, and cannot be set aside: {error}")
                })?;
                warn!(
                    "{shown} is damaged, so counts start afresh. It is set aside as {}",
                    aside.display()
                );
            }
        }
        Ok(())
    }

    /// Takes in what `why` knew before, and the tenants' billing days. A missing file is no error.
    pub fn restore_hints(&self, process: &Process) {
        let read = |name| fs::read_to_string(self.folder.join(name)).unwrap_or_default();
        process.engine.key_index.import(&read("leads"));
        process
            .engine
            .verified
            .billing_days
            .import(&read("billing-days"));
    }

    /// Turns saving off if the file is in the format of a later release.
    pub fn spare_newer_file(&self) {
        let (path, mut start) = (self.folder.join("state"), Vec::new());
        let _ = File::open(&path).and_then(|file| file.take(32).read_to_end(&mut start));
        if let Err(StateError::Newer(version)) = Memory::default().restore(&start, clock::now()) {
            warn!(
                "{} is in format {version}, from a later Weir. It is left untouched, and counts are not saved",
                path.display()
            );
            self.stop_saving();
        }
    }

    /// Waits for a save that is under way. Returns whether saving was on.
    pub fn stop_saving(&self) -> bool {
        std::mem::replace(&mut *self.saving.lock(), Saving::Off) != Saving::Off
    }

    pub fn resume_saving(&self) {
        *self.saving.lock() = Saving::Works;
    }

    /// A failure is logged when it starts and when it ends, and leaves the last good file in place.
    pub fn save(&self, process: &Process) -> Result<(), String> {
        let mut saving = self.saving.lock();
        if *saving == Saving::Off {
            return Ok(());
        }
        let saved = self.replace("state", |file| {
            process.engine.memory.save(file, clock::now())
        });
        let saved = saved.and_then(|()| self.save_others(&process.engine));
        process
            .telemetry
            .metrics
            .state_errors
            .inc_by(saved.is_err().into());
        let saved = saved
            .map_err(|error| format!("cannot save counts in {}: {error}", self.folder.display()));
        *process.telemetry.save_failure.lock() = saved.clone().err();
        match (&saved, *saving) {
            (Err(failure), Saving::Works) => warn!("{failure}"),
            (Ok(()), Saving::Fails) => info!("counts are saved in {} again", self.folder.display()),
            _ => {}
        }
        *saving = if saved.is_ok() {
            Saving::Works
        } else {
            Saving::Fails
        };
        saved
    }

    /// Saves for as long as the process lives, spending at most a twentieth of the time on it.
    pub fn save_regularly(self: Arc<Self>, process: Process) -> io::Result<()> {
        let mut pause = SAVE_EVERY;
        let save = move || loop {
            std::thread::sleep(pause);
            let started = clock::now();
            let _ = self.save(&process);
            pause = SAVE_EVERY.max(20 * clock::now().since(started));
        };
        std::thread::Builder::new()
            .name("save".into())
            .spawn(save)
            .map(drop)
    }

    /// `None` if there is no such file.
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>, String> {
        let path = self.folder.join(name);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read
                .map(Some)
                .map_err(|error| format!("cannot read {}: {error}", path.display())),
        }
    }

    /// Writes the files beside `state`, each only if its content has changed.
    fn save_others(&self, state: &engine::EngineState) -> io::Result<()> {
        let write = |name, text: Option<String>| match text {
            Some(text) => self.replace(name, |file| file.write_all(text.as_bytes())),
            None => Ok(()),
        };
        let (backlog, billing_days) = (&state.redis_backlog, &state.verified.billing_days);
        write("redis-backlog", backlog.export()).inspect_err(|_| backlog.note_change())?;
        write("billing-days", billing_days.export()).inspect_err(|_| billing_days.note_change())?;
        write("leads", state.key_index.export(clock::now()))
    }

    /// Whenever the process dies, `name` is either the old file or the whole new one.
    fn replace(
        &self,
        name: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut draft = Draft::named(&self.folder, &format!("{name}.new"))?;
        write(draft.file())?;
        draft.commit(&self.folder.join(name))
    }
}
