//! Opens the files of one config, and collects what is wrong with them.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use sha2::{Digest, Sha256};

use super::diagnostic::{Diagnostic, Diagnostics, Location};
use super::env_variables::IfUnset;
use super::yaml::{self, Node, Span, Value};
use crate::policy::Glob;
use crate::request::AddressSet;

/// The number of the config's own file, which is the first to be opened.
pub const MAIN_FILE: u32 = 0;

const MAX_FILE: u64 = 64 << 20;
/// A database of cities is far larger than any other file that a config names.
const MAX_MMDB_FILE: u64 = 1 << 30;
/// How much of a digest makes a config's version.
const VERSION_BYTES: usize = 6;
/// The most errors, and the most warnings. A wrong key file could otherwise have one for each of its
/// lines.
const MAX_DIAGNOSTICS: usize = 100;

/// The first bytes of a certificate or an RSA key in binary form.
const DER_START: &[u8] = &[0x30, 0x82];

/// A file that a config depends on, or a folder that it includes files from, as it was when it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    pub path: PathBuf,
    /// For a folder, the pattern of the names that are included.
    pattern: Option<String>,
    /// `None` if it could not be read.
    digest: Option<[u8; 32]>,
}

impl Input {
    pub fn has_changed(&self) -> bool {
        *self
            != match &self.pattern {
                Some(pattern) => {
                    Input::of_folder(&self.path, pattern, &list_folder(&self.path, pattern))
                }
                None => Input::of(&self.path, &read_capped(&self.path)),
            }
    }

    fn of_folder(path: &Path, pattern: &str, files: &io::Result<Vec<PathBuf>>) -> Input {
        Input {
            path: path.to_owned(),
            pattern: Some(pattern.to_owned()),
            digest: files
                .as_ref()
                .ok()
                .map(|files| Sha256::digest(format!("{files:?}")).into()),
        }
    }

    fn of(path: &Path, content: &io::Result<Vec<u8>>) -> Input {
        Input {
            path: path.to_owned(),
            pattern: None,
            digest: content
                .as_ref()
                .ok()
                .map(|bytes| Sha256::digest(bytes).into()),
        }
    }

    pub(super) fn version(inputs: &[Input]) -> String {
        let all = inputs.iter().fold(Sha256::new(), |all, input| {
            all.chain_update(input.digest.unwrap_or_default())
        });
        hex::encode(&all.finalize()[..VERSION_BYTES])
    }
}

fn read_capped(path: &Path) -> io::Result<Vec<u8>> {
    let is_mmdb = path.extension().is_some_and(|ending| ending == "mmdb");
    let most = if is_mmdb { MAX_MMDB_FILE } else { MAX_FILE };
    let mut bytes = Vec::new();
    File::open(path)?.take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most {
        Err(io::Error::other(format!(
            "it is larger than {} MiB",
            most >> 20
        )))
    } else {
        Ok(bytes)
    }
}

/// The files in `folder` whose names match, in the order of their names. Those that start with a dot are left
/// out, since editors keep their drafts under such names.
fn list_folder(folder: &Path, pattern: &str) -> io::Result<Vec<PathBuf>> {
    let pattern = Glob::exact_case(pattern);
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let name = entry?.file_name();
        let bytes = name.as_encoded_bytes();
        if !bytes.starts_with(b".") && pattern.matches(bytes) {
            files.push(folder.join(name));
        }
    }
    files.sort();
    Ok(files)
}

/// UTF-8, or UTF-16 with a byte order mark, as Windows tools write it.
fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if is_damaged && bytes.starts_with(DER_START) {
        return Err("it is binary DER or PKCS #12; convert it to PEM with `openssl`".to_owned());
    }
    if text.contains('\0') {
        return Err("it holds zero bytes; save it as UTF-8 text".to_owned());
    }
    if is_damaged {
        let valid = text.split(char::REPLACEMENT_CHARACTER).next();
        let line = valid.unwrap_or_default().matches('\n').count() + 1;
        return Err(format!(
            "line {line} is not {}; save it as UTF-8",
            encoding.name()
        ));
    }
    Ok(text.into_owned())
}

/// A file of addresses, by its absolute path and the words of its `only`.
type AddressListId = (PathBuf, Vec<String>);

pub struct Reader {
    /// Where the main file's relative paths start.
    folder: PathBuf,
    pub has_includes: Cell<bool>,
    pub if_unset: IfUnset,
    /// Each file's name and text. A span's `file` is an index.
    files: RefCell<Vec<(String, String)>>,
    inputs: RefCell<Vec<Input>>,
    private: RefCell<Vec<(PathBuf, &'static str)>>,
    concealed: RefCell<Vec<Span>>,
    found: RefCell<Vec<(Option<Span>, Diagnostic)>>,
    /// The lists that have been parsed. `None` for one whose error has been reported.
    address_lists: RefCell<HashMap<AddressListId, Option<AddressSet>>>,
}

impl Reader {
    pub fn new(folder: &Path) -> Reader {
        Reader {
            folder: folder.into(),
            has_includes: Cell::new(false),
            if_unset: IfUnset::Fail,
            files: RefCell::default(),
            inputs: RefCell::default(),
            private: RefCell::default(),
            concealed: RefCell::default(),
            found: RefCell::default(),
            address_lists: RefCell::default(),
        }
    }

    /// A reader for `weir test`, which gives a stand-in for each variable that is not set.
    pub fn offline(folder: &Path) -> Reader {
        Reader {
            if_unset: IfUnset::StandIn,
            ..Reader::new(folder)
        }
    }

    /// A path that is written in `file`. A relative one starts in that file's folder.
    pub fn resolve(&self, file: u32, path: &str) -> PathBuf {
        if file == MAIN_FILE {
            return self.folder.join(path);
        }
        Path::new(&self.files.borrow()[file as usize].0).with_file_name(path)
    }

    /// Notes a file or a folder that no route may serve. `what` names its kind, as in `the password file`.
    pub fn keep_private(&self, path: &Path, what: &'static str) {
        self.private.borrow_mut().push((path.to_owned(), what));
    }

    /// All that [`Reader::keep_private`] has noted.
    pub fn private_files(&self) -> Vec<(PathBuf, &'static str)> {
        self.private.borrow().clone()
    }

    /// A place as `file:line`.
    pub fn describe(&self, span: Span) -> String {
        let place = self.locate(span);
        format!("{}:{}", place.file, place.line)
    }

    pub fn locate(&self, span: Span) -> Location {
        let (name, text) = &self.files.borrow()[span.file as usize];
        Location::new(name, text, span.start as usize, span.len as usize)
    }

    /// Lists the files to include, and notes the folder so that a new file causes a reload.
    pub fn list_folder(&self, folder: &Path, pattern: &str) -> io::Result<Vec<PathBuf>> {
        let files = list_folder(folder, pattern);
        self.inputs
            .borrow_mut()
            .push(Input::of_folder(folder, pattern, &files));
        files
    }

    /// Reads a text file. `named_at` is where the config names it.
    pub fn open(&self, path: &Path, named_at: Option<Span>) -> Option<u32> {
        let text = self.read(path, named_at, decode)?;
        Some(self.add(&path.display().to_string(), text))
    }

    /// The addresses in a file. `parse` is called only the first time that they are asked for.
    pub fn address_list(
        &self,
        path: &Path,
        only: &[String],
        parse: impl FnOnce() -> Option<AddressSet>,
    ) -> Option<AddressSet> {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let mut lists = self.address_lists.borrow_mut();
        lists
            .entry((path, only.to_vec()))
            .or_insert_with(parse)
            .clone()
    }

    /// Takes `text` as if it were the file `name`, so that it too counts toward the version.
    pub fn open_text(&self, name: &str, text: &str) -> u32 {
        let input = Input::of(Path::new(name), &Ok(text.into()));
        self.inputs.borrow_mut().push(input);
        self.add(name, text.to_owned())
    }

    /// Reads any file. The error of `decode` says what is wrong with its content.
    pub fn read<T>(
        &self,
        path: &Path,
        named_at: Option<Span>,
        decode: impl FnOnce(Vec<u8>) -> Result<T, String>,
    ) -> Option<T> {
        let content = read_capped(path);
        self.inputs.borrow_mut().push(Input::of(path, &content));
        match content.map_err(|error| error.to_string()).and_then(decode) {
            Ok(content) => Some(content),
            Err(cause) => {
                self.report(
                    named_at,
                    Diagnostic::error(format!("cannot read {}: {cause}", path.display())),
                );
                None
            }
        }
    }

    fn add(&self, name: &str, text: String) -> u32 {
        let mut text = if text.contains('\r') {
            text.replace("\r\n", "\n").replace('\r', "\n")
        } else {
            text
        };
        if text.starts_with('\u{feff}') {
            text.remove(0);
        }
        let mut files = self.files.borrow_mut();
        files.push((name.to_owned(), text));
        files.len() as u32 - 1
    }

    pub fn with_text<T>(&self, file: u32, work: impl FnOnce(&str) -> T) -> T {
        work(&self.files.borrow()[file as usize].1)
    }

    /// An empty file is an error: it is what a reader sees in the middle of a save.
    pub fn yaml(&self, file: u32) -> Option<Node> {
        let path = PathBuf::from(&self.files.borrow()[file as usize].0);
        self.keep_private(&path, "the config file");
        match self.with_text(file, |text| yaml::parse(file, text)) {
            Ok((
                Node {
                    value: Value::Null, ..
                },
                _,
            )) => {
                let empty =
                    Diagnostic::error(format!("{} is empty", self.files.borrow()[file as usize].0));
                self.report(
                    None,
                    Diagnostic {
                        help: (file > 0).then(|| "to list nothing, write `{}`".to_owned()),
                        ..empty
                    },
                );
                None
            }
            Ok((root, faults)) => {
                faults.into_iter().for_each(|(span, message)| {
                    self.report(Some(span), Diagnostic::error(message))
                });
                Some(root)
            }
            Err((span, message)) => {
                let help = self.with_text(file, |text| {
                    syntax_help(text, span.start as usize, &message)
                });
                self.report(
                    Some(span),
                    Diagnostic {
                        help: Some(help.to_owned()),
                        ..Diagnostic::error(message)
                    },
                );
                None
            }
        }
    }

    pub fn report(&self, span: Option<Span>, diagnostic: Diagnostic) {
        let mut found = self.found.borrow_mut();
        let entry = (span, diagnostic);
        let alike = found
            .iter()
            .filter(|(_, earlier)| earlier.is_error == entry.1.is_error)
            .count();
        // An anchor that is used twice is read twice.
        if alike < MAX_DIAGNOSTICS && !found.contains(&entry) {
            found.push(entry);
        }
    }

    pub fn conceal(&self, span: Span) {
        self.concealed.borrow_mut().push(span);
    }

    /// Errors come first, each kind in the order of the file.
    pub fn finish(self) -> (Diagnostics, Vec<Input>) {
        let mut files = self.files.into_inner();
        for Span { file, start, len } in self.concealed.into_inner() {
            files[file as usize].1.replace_range(
                start as usize..(start + len) as usize,
                &"*".repeat(len as usize),
            );
        }
        let mut found = self.found.into_inner();
        found.sort_by_key(|(span, diagnostic)| (!diagnostic.is_error, *span));
        let place = |span: Span| {
            let (name, text) = &files[span.file as usize];
            Location::new(name, text, span.start as usize, span.len as usize)
        };
        let placed = found.into_iter().map(|(span, diagnostic)| Diagnostic {
            place: span.map(place),
            ..diagnostic
        });
        (Diagnostics(placed.collect()), self.inputs.into_inner())
    }
}

fn syntax_help(text: &str, at: usize, message: &str) -> &'static str {
    let line_start = text.as_bytes()[..at.min(text.len())]
        .iter()
        .rposition(|&byte| byte == b'\n')
        .map_or(0, |at| at + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    if line.trim_start_matches(' ').starts_with('\t') {
        "indent with spaces, not tabs"
    } else if text.contains('\u{a0}') {
        "the file has a non-breaking space, which YAML does not read as a space; replace it with a normal space"
    } else if message.contains("alias") || message.contains("anchor") {
        "put a value that starts with `*` in quotes; an alias needs an anchor before it"
    } else if message.contains("flow") {
        "close each bracket; inside brackets, put quotes round a value that has `{`, `[` or `,`"
    } else {
        "check the indentation, colons and quotes on this line and the one before"
    }
}
