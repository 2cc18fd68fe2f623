//! Reads an `htpasswd` file.

use foldhash::HashMap;

use super::yaml_entry::Entry;
use crate::policy::PasswordHash;

/// The users in the file that `entry` names. A message gives a line's number and never its text, which may
/// be a password.
pub fn read(entry: Entry<'_>) -> Option<HashMap<String, PasswordHash>> {
    let (text, path) = (entry.file_text()?, entry.private_path("the password file")?);
    let mut users = HashMap::default();
    for (line, number) in text.lines().zip(1..) {
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        // A third field is a comment.
        let mut fields = line.split(':').map(str::trim);
        let name = fields.next().filter(|name| !name.is_empty());
        let place = format!("line {number} of {}", path.display());
        match name.zip(fields.next().and_then(PasswordHash::parse)) {
            Some((name, _)) if users.contains_key(name) => {
                entry.reject(
                    format!("{place} lists `{name}` a second time"),
                    "remove one of the lines",
                );
            }
            Some((name, hash)) => drop(users.insert(name.to_owned(), hash)),
            None => entry.reject(
                format!("{place} is not a name with a bcrypt or Apache MD5 hash"),
                "set that password again with `htpasswd -B FILE NAME`",
            ),
        }
    }
    // Only a warning, since an error would keep the last user from being removed.
    if text.trim().is_empty() {
        entry.warn(
            "this file lists no user, so nobody can sign in",
            "add one with `htpasswd -B FILE NAME`",
        );
    }
    Some(users)
}
