//! Opens the file for a request, without leaving the root. Every function here blocks.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::Mode;

use crate::clock;
use crate::policy::Files;

const INDEX: &str = "index.html";
/// A file of up to this many bytes is read whole when it is opened.
const SMALL: u64 = 64 << 10;
/// How many bytes at each end of a file tell a file that was appended to from a longer version of it.
const END: usize = 4 << 10;
/// How long an append may take to raise the file's length, and how often Weir looks in that time.
const APPEND_TIME: Duration = Duration::from_millis(250);
const APPEND_CHECKS: u32 = 50;
/// Opens a folder that Weir may pass through, even if it may not list it.
#[cfg(target_os = "linux")]
const PASS_THROUGH: OFlag = OFlag::O_PATH;
#[cfg(not(target_os = "linux"))]
const PASS_THROUGH: OFlag = OFlag::O_RDONLY;

/// A compressed copy that stands beside a file, such as `app.js.br`.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub struct Precompressed {
    /// Its `Content-Encoding`.
    pub coding: &'static str,
    extension: &'static str,
}

impl Precompressed {
    /// The smallest kind first.
    pub const ALL: [Precompressed; 3] = [
        Precompressed {
            coding: "br",
            extension: ".br",
        },
        Precompressed {
            coding: "zstd",
            extension: ".zst",
        },
        Precompressed {
            coding: "gzip",
            extension: ".gz",
        },
    ];

    fn beside(self, path: &Path) -> PathBuf {
        let mut name = path.as_os_str().to_owned();
        name.push(self.extension);
        name.into()
    }
}

/// What a path leads to.
pub enum Lookup {
    File(Arc<OpenFile>),
    /// A folder, which was requested without its final slash.
    NeedsSlash,
    /// A folder with no index page, or a file that Weir may not read.
    Forbidden,
    /// Nothing, or something that is never served.
    Missing,
    Failed(io::Error),
}

/// A file that is ready to be sent.
pub struct OpenFile {
    pub content: Content,
    pub length: u64,
    pub modified: SystemTime,
    pub media_type: &'static str,
    /// Set if the content is that of a precompressed copy.
    pub precompressed: Option<Precompressed>,
    /// Whether another client could get other bytes, by its `Accept-Encoding`.
    pub has_precompressed: bool,
}

pub enum Content {
    Memory(Bytes),
    Disk {
        file: File,
        /// A digest of the file's first and last bytes when it was opened. `None` for a file that is read at once.
        ends: Option<u64>,
    },
}

/// Looks up `path`, which is relative to the root. `has_slash` says whether its URL ends in a slash.
pub fn look_up(
    files: &Files,
    path: &Path,
    has_slash: bool,
    accepted: &[Precompressed],
) -> io::Result<Lookup> {
    let found = files.root.canonicalize().and_then(|real| {
        let root = Root { files, real };
        match (
            root.find(path, has_slash, accepted).or_else(classify)?,
            &files.fallback,
        ) {
            (Lookup::Missing | Lookup::Forbidden, Some(fallback)) => {
                root.find(fallback, false, accepted)
            }
            (found, _) => Ok(found),
        }
    });
    found.or_else(classify)
}

/// Turns the errors that a request's own path can cause into results.
fn classify(error: io::Error) -> io::Result<Lookup> {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename => {
            Ok(Lookup::Missing)
        }
        ErrorKind::PermissionDenied => Ok(Lookup::Forbidden),
        _ if error.raw_os_error() == Some(Errno::ELOOP as i32) => Ok(Lookup::Missing),
        _ => Err(error),
    }
}

/// A route's root, with the folder that it leads to at this moment.
struct Root<'a> {
    files: &'a Files,
    real: PathBuf,
}

impl Root<'_> {
    fn find(&self, path: &Path, has_slash: bool, accepted: &[Precompressed]) -> io::Result<Lookup> {
        let resolved = self.resolve(path)?;
        if !self.real.join(&resolved).is_dir() {
            return if has_slash {
                Ok(Lookup::Missing)
            } else {
                self.open_best(path, &resolved, accepted)
            };
        }
        let index = path.join(INDEX);
        match self.resolve(&index) {
            Ok(resolved) if has_slash => self.open_best(&index, &resolved, accepted),
            Ok(_) => Ok(Lookup::NeedsSlash),
            // Only a folder's index page goes before an upstream or a fallback.
            Err(_) if has_slash || self.files.has_upstream || self.files.fallback.is_some() => {
                Ok(Lookup::Forbidden)
            }
            Err(_) => Ok(Lookup::NeedsSlash),
        }
    }

    /// The same path without symlinks. It is not found if that is outside the root, or hidden.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let real = self.real.join(path).canonicalize()?;
        let inside = real
            .strip_prefix(&self.real)
            .ok()
            .filter(|path| Files::is_visible(path));
        Ok(inside.ok_or(ErrorKind::NotFound)?.to_owned())
    }

    /// Opens the file at `path`, or the best of its precompressed copies that the client accepts.
    fn open_best(
        &self,
        path: &Path,
        resolved: &Path,
        accepted: &[Precompressed],
    ) -> io::Result<Lookup> {
        if !self.files.serves_type_of(path) || !self.files.serves_type_of(resolved) {
            return Ok(Lookup::Missing);
        }
        let mut file = self.open(resolved)?;
        let is_there = |variant: &Precompressed| self.real.join(variant.beside(resolved)).exists();
        let present: Vec<Precompressed> = Precompressed::ALL.into_iter().filter(is_there).collect();
        let open_variant = |variant: &Precompressed| {
            let copy = self
                .open(&self.resolve(&variant.beside(resolved)).ok()?)
                .ok()?;
            // An older precompressed copy was made from an earlier version. Some tools round its time down to a second.
            let is_current = copy.modified + Duration::from_secs(1) > file.modified;
            is_current.then_some(OpenFile {
                precompressed: Some(*variant),
                ..copy
            })
        };
        if let Some(variant) = accepted
            .iter()
            .filter(|variant| present.contains(variant))
            .find_map(open_variant)
        {
            file = variant;
        }
        file.has_precompressed = !present.is_empty();
        file.media_type = mime_guess::from_path(path)
            .first_raw()
            .unwrap_or(file.media_type);
        if file.length <= SMALL {
            file.content = Content::Memory(file.read_from_disk(0, file.length as usize)?);
        }
        Ok(Lookup::File(Arc::new(file)))
    }

    /// Opens a resolved path one name at a time, and follows no symlink. So a symlink that was put in
    /// since the path was resolved cannot lead out of the root.
    fn open(&self, resolved: &Path) -> io::Result<OpenFile> {
        let flags = OFlag::O_CLOEXEC | OFlag::O_NOFOLLOW;
        let of_folder = flags | PASS_THROUGH | OFlag::O_DIRECTORY;
        let mut folder: OwnedFd = open(&self.real, of_folder, Mode::empty())?;
        for name in resolved.parent().into_iter().flatten() {
            folder = openat(folder, name, of_folder, Mode::empty())?;
        }
        let name = resolved.file_name().ok_or(ErrorKind::NotFound)?;
        // Without `O_NONBLOCK`, opening a named pipe would wait for a writer.
        let file = File::from(openat(
            folder,
            name,
            flags | OFlag::O_NONBLOCK,
            Mode::empty(),
        )?);
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(ErrorKind::NotFound.into());
        }
        let ends = (metadata.len() > SMALL).then(|| digest_of_ends(&file, metadata.len()));
        Ok(OpenFile {
            content: Content::Disk {
                ends: ends.transpose()?,
                file,
            },
            length: metadata.len(),
            modified: metadata.modified()?,
            media_type: "application/octet-stream",
            precompressed: None,
            has_precompressed: false,
        })
    }
}

impl OpenFile {
    /// Fails if the file has changed in any way but by growing, since the response would mix two versions.
    pub(super) fn read_from_disk(&self, start: u64, length: usize) -> io::Result<Bytes> {
        let Content::Disk { file, ends } = &self.content else {
            return Err(ErrorKind::Unsupported.into());
        };
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, start)?;
        if !self.is_intact(file, *ends, || {
            std::thread::sleep(APPEND_TIME / APPEND_CHECKS)
        })? {
            return Err(io::Error::other("the file has changed while it was read"));
        }
        Ok(bytes.into())
    }

    /// Whether `file` is unchanged since it was opened, or has only grown.
    ///
    /// Linux sets a file's modification time before it raises the length, so an append in progress looks like an
    /// overwrite. A file in that state is therefore checked again after each `pause`.
    fn is_intact(
        &self,
        file: &File,
        ends: Option<u64>,
        mut pause: impl FnMut(),
    ) -> io::Result<bool> {
        for _ in 0..APPEND_CHECKS {
            let now = file.metadata()?;
            let modified = now.modified()?;
            if modified == self.modified {
                return Ok(true);
            }
            if now.len() != self.length || !is_recent(modified) {
                let is_same = |ends| digest_of_ends(file, self.length).is_ok_and(|now| now == ends);
                return Ok(now.len() > self.length && ends.is_none_or(is_same));
            }
            pause();
        }
        Ok(false)
    }
}

/// Whether a write that began at `modified` may still be in progress.
fn is_recent(modified: SystemTime) -> bool {
    let now = SystemTime::UNIX_EPOCH + Duration::from_micros(clock::wall_now().as_micros());
    modified > now - APPEND_TIME
}

/// A digest of the bytes at both ends of the first `length` bytes of a file. `length` is over [`SMALL`].
fn digest_of_ends(file: &File, length: u64) -> io::Result<u64> {
    let (mut hasher, mut bytes) = (DefaultHasher::new(), [0; END]);
    for start in [0, length - END as u64] {
        file.read_exact_at(&mut bytes, start)?;
        hasher.write(&bytes);
    }
    Ok(hasher.finish())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn an_append_in_progress_is_told_from_an_overwrite() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files {
            root: folder.path().into(),
            fallback: None,
            has_upstream: false,
        };
        let writer = File::create(folder.path().join("log")).unwrap();
        writer.set_len(2 * SMALL).unwrap();
        let Ok(Lookup::File(open)) = look_up(&files, Path::new("log"), false, &[]) else {
            panic!("the file is not found");
        };
        let Content::Disk { file, ends } = &open.content else {
            panic!("the file is in memory");
        };

        writer.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let no_pause = || panic!("an old change is no append in progress");
        assert!(!open.is_intact(file, *ends, no_pause).unwrap());

        // A time in the future stays recent, however slowly this test runs.
        let begun = open.modified + Duration::from_secs(3_600);
        writer.set_modified(begun).unwrap();
        assert!(!open.is_intact(file, *ends, || {}).unwrap());
        let finish_append = || writer.write_all_at(b"more", 2 * SMALL).unwrap();
        assert!(open.is_intact(file, *ends, finish_append).unwrap());
    }

    #[test]
    fn no_spelling_of_a_path_leaves_the_root_or_reaches_a_hidden_file() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        for (name, text) in [
            ("secret", "no"),
            ("root2/a", "no"),
            ("root/.env", "no"),
            ("root/.git/a", "no"),
            ("root/a", "yes"),
            ("root/d/a", "yes"),
            ("root/.well-known/a", "yes"),
        ] {
            std::fs::create_dir_all(at(name).parent().unwrap()).unwrap();
            std::fs::write(at(name), text).unwrap();
        }
        for (link, target) in [
            ("up", "..".into()),
            ("out", at("secret")),
            ("env", ".env".into()),
            ("in", at("root/d")),
            ("loop", "loop".into()),
        ] {
            symlink(target, at("root").join(link)).unwrap();
        }
        let files = Files {
            root: at("root"),
            fallback: None,
            has_upstream: false,
        };
        let absolute = folder.path().to_str().unwrap();
        let names = [
            "..",
            ".",
            "%2e%2e",
            ".%2E",
            "%252e%252e",
            "..;",
            "%00",
            "",
            "a",
            "d",
            "up",
            "out",
            "env",
            "in",
            "loop",
            "secret",
            "root",
            "root2",
            ".env",
            "%2eenv",
            ".git",
            ".well-known",
            absolute,
        ];
        let mut random = fastrand::Rng::with_seed(1);
        let mut served = 0;
        for _ in 0..20_000 {
            let mut url = String::from("/");
            for count in 0..random.usize(1..5) {
                url.extend(
                    random
                        .choice(["/", "/", "/", "//", "%2f", "\\", "%5c"])
                        .filter(|_| count > 0),
                );
                url.extend(random.choice(names));
            }
            let found = Files::relative_path(url.as_bytes()).map(|path| {
                look_up(&files, &path, url.ends_with('/'), &Precompressed::ALL).unwrap()
            });
            if let Some(Lookup::File(file)) = found {
                assert!(
                    matches!(&file.content, Content::Memory(text) if text == "yes"),
                    "{url}"
                );
                served += 1;
            }
        }
        assert!(served > 200, "{served}");
    }
}
