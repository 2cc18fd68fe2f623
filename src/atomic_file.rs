//! Replaces a file in one step: whenever the process dies, the path has either the old content or
//! all of the new. Only the owner can read the new file.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use tempfile::{Builder, NamedTempFile};

/// How the name of a draft from [`Draft::new`] starts. A crash can leave one behind.
pub const DRAFT_PREFIX: &str = "draft.";

/// The new content, in a temporary file that is removed unless it is committed.
pub struct Draft(NamedTempFile);

impl Draft {
    /// Starts a draft under a random name, so that several can be written at once.
    pub fn new(folder: &Path) -> io::Result<Draft> {
        NamedTempFile::with_prefix_in(DRAFT_PREFIX, folder).map(Draft)
    }

    /// Starts a draft under a fixed name, for a file with one writer. It overwrites the draft that
    /// a crash has left.
    pub fn named(folder: &Path, name: &str) -> io::Result<Draft> {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let draft = Builder::new()
            .prefix(name)
            .rand_bytes(0)
            .make_in(folder, |path| options.open(path));
        draft.map(Draft)
    }

    pub fn file(&mut self) -> &mut File {
        self.0.as_file_mut()
    }

    /// Renames the draft to `path`, and waits until the content and the name are on disk.
    pub fn commit(self, path: &Path) -> io::Result<()> {
        self.0.as_file().sync_all()?;
        self.0.persist(path)?;
        File::open(folder_of(path)?)?.sync_all()
    }
}

/// Replaces the file at `path`, or creates it.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut draft = Draft::new(folder_of(path)?)?;
    draft.file().write_all(content)?;
    draft.commit(path)
}

/// Creates a folder that only the owner can open, with any missing parents.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn folder_of(path: &Path) -> io::Result<&Path> {
    path.parent().ok_or(io::ErrorKind::NotFound.into())
}
