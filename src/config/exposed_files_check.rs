//! Keeps a route's `files` from serving the config, its keys and passwords, the log or the state directory.

use std::path::{Path, PathBuf};

use foldhash::HashMap;

use super::file_reader::Reader;
use super::routes::DeclaredRoute;
use super::yaml_entry::Entry;
use crate::policy::Files;

/// Rejects each route that would let clients download one of the config's private files.
pub fn check(reader: &Reader, routes: &[DeclaredRoute<'_>]) {
    let mut by_root = HashMap::<PathBuf, Vec<(&Files, Entry<'_>)>>::default();
    for DeclaredRoute { route, entry, .. } in routes {
        if let Some(files) = &route.files
            && let Ok(root) = files.root.canonicalize()
        {
            let place = entry.member("files").unwrap_or(*entry);
            by_root.entry(root).or_default().push((files, place));
        }
    }
    if by_root.is_empty() {
        return;
    }
    for (path, what) in reader.private_files() {
        let Some(real) = real_path(&path) else {
            continue;
        };
        for root in real.ancestors() {
            let is_visible = real.strip_prefix(root).is_ok_and(Files::is_visible);
            let Some(routes) = by_root.get_mut(root).filter(|_| is_visible) else {
                continue;
            };
            // One error for each route is enough.
            routes.retain(|(files, place)| {
                let is_served = files.serves_type_of(&real) || real.is_dir();
                if is_served {
                    place.reject(
                        format!(
                            "this folder holds {what} {}, which clients could then download",
                            path.display()
                        ),
                        "put the site's files in a folder of their own",
                    );
                }
                !is_served
            });
        }
    }
}

/// The path without symlinks. Its last name need not exist, since Weir creates its log and its `state_dir`.
fn real_path(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok().or_else(|| {
        let absolute = std::path::absolute(path).ok()?;
        let folder = absolute.parent()?.canonicalize().ok()?;
        Some(folder.join(absolute.file_name()?))
    })
}
