//! Reads the files that a config names, such as lists of keys and addresses.

use std::path::PathBuf;

use super::yaml::{Node, Span, Value};
use super::yaml_entry::Entry;

/// A file that a config names.
pub struct TextFile {
    number: u32,
    pub text: String,
}

impl TextFile {
    /// Text that is in none of the config's files, so no diagnostic can point into it.
    pub fn detached(text: String) -> TextFile {
        TextFile {
            number: u32::MAX,
            text,
        }
    }

    /// The lines that are not blank, without `#` comments. Leading tabs stay, since they may
    /// separate empty cells. Files that were joined may have a byte order mark on any line.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        let lines = self.text.lines().filter_map(|line| line.split('#').next());
        lines
            .map(|line| line.trim_start_matches([' ', '\u{feff}']).trim_end())
            .filter(|line| !line.is_empty())
    }
}

impl Entry<'_> {
    pub fn path(self) -> Option<PathBuf> {
        Some(self.resolve(&self.text()?))
    }

    /// The path of a file or a folder that no route may serve. `what` names its kind for the error.
    pub fn private_path(self, what: &'static str) -> Option<PathBuf> {
        self.path()
            .inspect(|path| self.reader.keep_private(path, what))
    }

    /// A relative path starts in the folder of the file in which it is written.
    pub fn resolve(self, path: &str) -> PathBuf {
        self.reader.resolve(self.file(), path)
    }

    /// The text of the file that this entry names.
    pub fn file_text(self) -> Option<String> {
        Some(self.text_file()?.text)
    }

    /// The content of the file that this entry names, which need not be text.
    pub fn file_bytes(self) -> Option<Vec<u8>> {
        self.decoded_file(Ok)
    }

    /// The named file, as `decode` reads it. Its error says what is wrong with the content.
    pub fn decoded_file<T>(self, decode: impl FnOnce(Vec<u8>) -> Result<T, String>) -> Option<T> {
        self.reader
            .read(&self.path()?, Some(self.node.span), decode)
    }

    pub fn text_file(self) -> Option<TextFile> {
        let number = self.reader.open(&self.path()?, Some(self.node.span))?;
        Some(TextFile {
            number,
            text: self.reader.with_text(number, str::to_owned),
        })
    }

    /// Calls `read` with the root of the YAML file that this entry names.
    pub fn yaml_file(self, read: impl FnOnce(Entry<'_>)) {
        let file = self
            .path()
            .and_then(|path| self.reader.open(&path, Some(self.node.span)));
        if let Some(root) = file.and_then(|file| self.reader.yaml(file)) {
            read(Entry::new(self.reader, &root));
        }
    }

    /// Reports an error at `line`, which is one of [`TextFile::lines`].
    pub fn reject_line(self, file: &TextFile, line: &str, message: &str, help: &str) {
        let span = Span {
            file: file.number,
            start: (line.as_ptr() as usize - file.text.as_ptr() as usize) as u32,
            len: line.len() as u32,
        };
        let value = Value::Null;
        Entry::new(self.reader, &Node { span, value }).reject(message, help);
    }
}
