//! Reads a route's `files`.

use std::path::Path;

use super::schema;
use super::yaml_entry::Entry;
use crate::policy::Files;

pub fn read(entry: Entry<'_>, has_upstream: bool) -> Option<Files> {
    let (mut place, mut fallback) = (entry, None);
    if entry.is_map() {
        let fields = entry.fields(&schema::FILES)?;
        if has_upstream {
            fields.forbid(
                &["fallback"],
                "with `upstream`, which gets the requests for missing files",
            );
        }
        fallback = fields.get("fallback").and_then(|entry| {
            entry.parse("a file's path within the root", |text| {
                let path = Files::relative_path(text.as_bytes()).filter(|_| !text.ends_with('/'));
                path.ok_or("write it as `/index.html`")
            })
        });
        place = fields.get("root")?;
    }
    let root = place.path()?;
    // Only a warning, since one site's missing folder must not stop the others.
    if !root.is_dir() {
        place.warn(
            format!(
                "{} is not a folder, so no file will be found",
                root.display()
            ),
            "",
        );
    } else if would_serve(&root, &place.reader().main_file()) && !has_upstream {
        place.reject(
            "this folder holds the config file, which anyone could then download",
            "put the site's files in a folder of their own",
        );
    }
    Some(Files {
        root,
        fallback,
        has_upstream,
    })
}

fn would_serve(root: &Path, file: &Path) -> bool {
    let real = root.canonicalize().ok().zip(file.canonicalize().ok());
    real.is_some_and(|(root, file)| file.strip_prefix(root).is_ok_and(Files::is_visible))
}
