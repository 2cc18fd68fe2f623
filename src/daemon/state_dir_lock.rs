//! Chooses the folder that a gateway keeps its state in, and keeps other gateways out of it.
//!
//! A running gateway holds a shared `flock` on its folder. A gateway that starts must first get the
//! lock exclusively, which shows that the folder is free. The new process of an upgrade skips that
//! step for its predecessor's folder. The file `owner` says whose the folder was last.

use std::fs::{self, File, TryLockError};
use std::io;
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tracing::{info, warn};

use crate::config::{Settings, StateChoice};
use crate::{atomic_file, clock};

/// What a stopping gateway needs after `timeouts.drain`, to save.
const TIME_TO_SAVE: Duration = Duration::from_secs(10);

/// What tells one gateway from another.
#[derive(Serialize, Deserialize)]
pub struct Owner {
    /// The config's absolute path, or the upstream of a gateway that has only flags.
    pub config: String,
    /// The addresses that it has bound.
    pub listen: Vec<SocketAddr>,
}

/// The lock on a folder, which lasts until this is dropped.
pub struct FolderLock {
    pub folder: PathBuf,
    _file: File,
}

/// When a gateway looks for its folder.
pub enum Moment {
    Start,
    /// The start of an upgrade's new process, with the folder that the old one had locked by then.
    Upgrade(Option<PathBuf>),
    Reload,
}

/// The result of [`claim`].
#[derive(Default)]
pub struct Claim {
    pub lock: Option<FolderLock>,
    /// Why the gateway runs without the default folder that it should have.
    pub failure: Option<String>,
}

enum Failure {
    InUse(String),
    Unusable(String),
}

/// One gateway's search for its folder.
struct Search<'a> {
    owner: &'a Owner,
    moment: Moment,
    /// How long a start waits for an earlier run of this gateway to stop.
    timeout: Duration,
}

/// Makes and locks the folder that `settings` ask for, and puts its path in `settings.state_dir`.
pub fn claim(settings: &mut Settings, owner: &Owner, moment: Moment) -> Result<Claim, String> {
    let search = Search {
        owner,
        moment,
        timeout: settings.server.timeouts.drain + TIME_TO_SAVE,
    };
    let lock = match (settings.state_choice, &settings.state_dir) {
        (StateChoice::Default, base) => search.default_folder(base.clone()),
        (_, Some(folder)) => search.lock(folder),
        (_, None) => return Ok(Claim::default()),
    };
    let needs_folder = settings.state_choice == StateChoice::Named
        || (settings.redis.is_none() && (settings.usage_days.is_some() || settings.acme.is_some()));
    match lock {
        Ok(lock) => {
            settings.state_dir = Some(lock.folder.clone());
            Ok(Claim {
                lock: Some(lock),
                failure: None,
            })
        }
        // A container with a read-only root and no volume can still limit requests.
        Err(Failure::Unusable(cause)) if !needs_folder => {
            let failure = format!(
                "{cause}, so counts will not survive a restart; set `state_dir` to a folder that Weir can write to, or to `off`"
            );
            warn!("{failure}");
            settings.state_dir = None;
            Ok(Claim {
                lock: None,
                failure: Some(failure),
            })
        }
        Err(Failure::Unusable(cause)) if settings.state_choice == StateChoice::Default => {
            Err(format!(
                "{cause}; set `state_dir` or $STATE_DIRECTORY to a folder that Weir can write to"
            ))
        }
        Err(Failure::Unusable(cause) | Failure::InUse(cause)) => Err(cause),
    }
}

/// The folder in which a gateway with the config at `path` keeps its state, for a command that only
/// reads it. Nothing is made or locked.
pub fn existing_state_dir(settings: &Settings, path: &Path) -> Option<PathBuf> {
    if settings.state_choice != StateChoice::Default {
        return settings.state_dir.clone();
    }
    let of_config = format!("config-{}", digest(&config_id(path)));
    match settings.state_dir.clone().or_else(service_folder) {
        Some(base) if base.join(&of_config).exists() => Some(base.join(of_config)),
        Some(base) => Some(base),
        None => Some(user_folder()?.join(of_config)),
    }
}

/// The folder that systemd has made for the service. Of several, it is the first.
pub fn service_folder() -> Option<PathBuf> {
    let folders = std::env::var_os("STATE_DIRECTORY")?;
    std::env::split_paths(&folders).find(|folder| !folder.as_os_str().is_empty())
}

/// Weir's folder in the user's state directory.
pub fn user_folder() -> Option<PathBuf> {
    Some(dirs::state_dir()?.join("weir"))
}

/// The same text however a command line spells `path`. Symbolic links are not followed, since
/// deployments swap them.
pub fn config_id(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let mut plain = PathBuf::new();
    for component in absolute.components() {
        match component {
            Component::ParentDir => drop(plain.pop()),
            other => plain.push(other),
        }
    }
    plain.to_string_lossy().into_owned()
}

impl Owner {
    fn of(folder: &Path) -> Option<Owner> {
        serde_json::from_slice(&fs::read(folder.join("owner")).ok()?).ok()
    }

    /// Two gateways cannot listen on one address at once, so such a pair are two runs of one.
    fn shares_address(&self, other: &Owner) -> bool {
        self.listen.iter().any(|own| other.listen.contains(own))
    }
}

impl Search<'_> {
    /// `base` is a folder to use in place of `$STATE_DIRECTORY`.
    fn default_folder(&self, base: Option<PathBuf>) -> Result<FolderLock, Failure> {
        let of_config = format!("config-{}", digest(&self.owner.config));
        let is_own =
            |last: Owner| last.config == self.owner.config || last.shares_address(self.owner);
        let folder = match base.or_else(service_folder) {
            Some(base) if Owner::of(&base).is_none_or(is_own) => base,
            Some(base) => base.join(of_config),
            None => {
                let no_home = || Failure::Unusable("there is no home for a state_dir".to_owned());
                user_folder().ok_or_else(no_home)?.join(of_config)
            }
        };
        // Further instances of one config each get a folder by their addresses, and return to it.
        let addresses: Vec<_> = self
            .owner
            .listen
            .iter()
            .map(SocketAddr::to_string)
            .collect();
        let of_instance = folder.join(format!("instance-{}", digest(&addresses.join(" "))));
        let first_choice = if of_instance.exists() {
            &of_instance
        } else {
            &folder
        };
        let is_earlier_run =
            || Owner::of(&folder).is_some_and(|last| last.shares_address(self.owner));
        let lock = match self.lock(first_choice) {
            Err(Failure::InUse(_)) if *first_choice == folder && !is_earlier_run() => {
                self.lock(&of_instance)?
            }
            outcome => outcome?,
        };
        // A full disk may pass, and is reported at each save.
        match tempfile::tempfile_in(&lock.folder) {
            Err(error) if error.kind() != io::ErrorKind::StorageFull => {
                Err(unusable("write to", &lock.folder, &error))
            }
            _ => Ok(lock),
        }
    }

    fn lock(&self, folder: &Path) -> Result<FolderLock, Failure> {
        let made = atomic_file::create_private_folder(folder);
        made.map_err(|error| unusable("make", folder, &error))?;
        let file = File::open(folder).map_err(|error| unusable("open", folder, &error))?;
        let exclusive = match &self.moment {
            Moment::Upgrade(locked) if self.is_predecessors(folder, locked.as_deref()) => Ok(()),
            Moment::Start => self.lock_after_earlier_run(&file, folder),
            Moment::Upgrade(_) | Moment::Reload => file.try_lock(),
        };
        match exclusive.and_then(|()| file.try_lock_shared()) {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return Err(Failure::InUse(format!(
                    "another gateway is using the state_dir {}; give each its own",
                    folder.display()
                )));
            }
            Err(TryLockError::Error(error)) => warn!(
                "cannot lock the state_dir {}, so make sure that no other gateway uses it: {error}",
                folder.display()
            ),
        }
        // A folder that cannot be written to is reported when the state is saved.
        let record = serde_json::to_string(self.owner).unwrap_or_default() + "\n";
        let _ = atomic_file::write(&folder.join("owner"), record.as_bytes());
        Ok(FolderLock {
            folder: folder.to_owned(),
            _file: file,
        })
    }

    /// The old process may also have locked the folder since it started the new one, in a reload.
    fn is_predecessors(&self, folder: &Path, locked: Option<&Path>) -> bool {
        let locked = locked.and_then(|path| path.canonicalize().ok());
        (locked.is_some() && locked == folder.canonicalize().ok())
            || Owner::of(folder).is_some_and(|last| last.shares_address(self.owner))
    }

    /// An earlier run that has closed its ports may still be draining, and has yet to save.
    fn lock_after_earlier_run(&self, file: &File, folder: &Path) -> Result<(), TryLockError> {
        let is_taken = |outcome: &_| matches!(outcome, Err(TryLockError::WouldBlock));
        let mut outcome = file.try_lock();
        if is_taken(&outcome)
            && Owner::of(folder).is_some_and(|last| last.shares_address(self.owner))
        {
            info!(
                "waiting for the process that is using {} to stop",
                folder.display()
            );
            let deadline = clock::now() + self.timeout;
            while is_taken(&outcome) && clock::now() < deadline {
                std::thread::sleep(Duration::from_millis(20));
                outcome = file.try_lock();
            }
        }
        outcome
    }
}

fn unusable(verb: &str, folder: &Path, error: &io::Error) -> Failure {
    Failure::Unusable(format!(
        "cannot {verb} the state_dir {}: {error}",
        folder.display()
    ))
}

fn digest(text: &str) -> String {
    hex::encode(&Sha256::digest(text)[..6])
}
