//! Reads a route's `files`.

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
        fallback = fields.parse("fallback", "a file's path within the root", |text| {
            let path = Files::relative_path(text.as_bytes()).filter(|_| !text.ends_with('/'));
            path.ok_or("write it as `/index.html`")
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
    }
    Some(Files {
        root,
        fallback,
        has_upstream,
    })
}
