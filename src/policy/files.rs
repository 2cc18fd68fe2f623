//! A route's `files`: the folder that it serves, and which paths and types of file may come from there.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use percent_encoding::percent_decode;

/// The file name extensions that come from disk beside an upstream. Any other file may be a program that
/// the upstream runs, or one of its settings.
const STATIC_EXTENSIONS: [&str; 47] = [
    "html",
    "htm",
    "css",
    "js",
    "mjs",
    "map",
    "json",
    "webmanifest",
    "wasm",
    "txt",
    "xml",
    "rss",
    "atom",
    "pdf",
    "png",
    "apng",
    "jpg",
    "jpeg",
    "gif",
    "webp",
    "avif",
    "heic",
    "jxl",
    "svg",
    "ico",
    "bmp",
    "tif",
    "tiff",
    "woff",
    "woff2",
    "ttf",
    "otf",
    "eot",
    "mp3",
    "m4a",
    "aac",
    "ogg",
    "oga",
    "opus",
    "wav",
    "flac",
    "mp4",
    "m4v",
    "mov",
    "webm",
    "ogv",
    "vtt",
];

#[derive(Debug, Hash)]
pub struct Files {
    /// It may be a symlink, which is followed anew for each request.
    pub root: PathBuf,
    /// The file, relative to the root, that is served in place of a missing one.
    pub fallback: Option<PathBuf>,
    /// Whether the route also has an upstream, which gets every request that no file is served for.
    pub has_upstream: bool,
}

impl Files {
    /// The path relative to the root that a URL's undecoded path names. `None` if it may not be served.
    pub fn relative_path(url_path: &[u8]) -> Option<PathBuf> {
        let decoded: Vec<u8> = percent_decode(url_path.strip_prefix(b"/")?).collect();
        let names = decoded
            .split(|&byte| byte == b'/')
            .filter(|name| !matches!(name, [] | [b'.']));
        let path: PathBuf = names.map(OsStr::from_bytes).collect();
        (!decoded.contains(&0) && Files::is_visible(&path)).then_some(path)
    }

    /// Whether a relative path has only plain names, and none that starts with a dot but `.well-known`.
    pub fn is_visible(path: &Path) -> bool {
        path.components().all(|component| match component {
            Component::Normal(name) => !name.as_bytes().starts_with(b".") || name == ".well-known",
            _ => false,
        })
    }

    /// Whether a file with this name may come from disk.
    pub fn serves_type_of(&self, path: &Path) -> bool {
        let is_static = |extension: &OsStr| {
            STATIC_EXTENSIONS
                .iter()
                .any(|known| extension.eq_ignore_ascii_case(known))
        };
        !self.has_upstream || path.extension().is_some_and(is_static)
    }
}
