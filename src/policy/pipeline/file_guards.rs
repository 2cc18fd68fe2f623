//! Finds the routes that guard a file under another of its URLs.
//!
//! `/docs/` and `/docs/index.html` give the same bytes, and `/a.txt.gz` has the content of `/a.txt`. A route
//! that protects one of these URLs must protect the others too.

use std::os::unix::ffi::OsStrExt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use super::Pipeline;
use crate::policy::{Files, Identity, Route};
use crate::request::{Head, Invalid, Request, Target};

const PRECOMPRESSED_EXTENSIONS: [&str; 3] = [".br", ".zst", ".gz"];
const INDEX: &str = "/index.html";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.');

impl<'p> Pipeline<'p> {
    /// The routes of the file's other URLs. Only a route that is written before the request's own route singles
    /// the file out, so later ones are left out.
    pub(super) fn file_guards(
        &self,
        request: &Request<'_>,
        identity: &Identity<'_>,
    ) -> Result<Vec<&'p Route>, Invalid> {
        let mut guards = Vec::new();
        let Some(files) = &self.route.files else {
            return Ok(guards);
        };
        for alias in self.route_aliases() {
            let seen = self.view(alias, request);
            let (path, query) = seen.head.target.split_at(seen.head.path().len());
            for other_path in other_paths(path) {
                let other = Request {
                    head: Head {
                        target: &[other_path.as_bytes(), query].concat(),
                        ..seen.head
                    },
                    target: &Target::parse(other_path.as_bytes())?,
                    ..seen
                };
                let found = self.policy.route(&other, identity)?;
                let earlier = found.filter(|found| found.route < self.found.route);
                let route = earlier.map(|found| &self.policy.routes[found.route]);
                // Beside an upstream, a folder's URL is usually a page of the application, and not a file.
                guards.extend(route.filter(|route| match &route.files {
                    Some(theirs) => theirs.root == files.root,
                    None => route.error_status().is_some() && !files.has_upstream,
                }));
            }
        }
        Ok(guards)
    }
}

/// The other URL paths that give the content of the file at an undecoded path.
fn other_paths(url_path: &[u8]) -> Vec<String> {
    let mut endings = ["/", "/.", INDEX].iter().chain(&PRECOMPRESSED_EXTENSIONS);
    let may_have_others =
        url_path.contains(&b'%') || endings.any(|ending| url_path.ends_with(ending.as_bytes()));
    let Some(Some(file)) = may_have_others.then(|| Files::relative_path(url_path)) else {
        return Vec::new();
    };
    let path = format!("/{}", percent_encode(file.as_os_str().as_bytes(), ESCAPED));
    if url_path.ends_with(b"/") {
        return vec![format!("{}{INDEX}", path.trim_end_matches('/'))];
    }
    let original = PRECOMPRESSED_EXTENSIONS
        .iter()
        .find_map(|extension| path.strip_suffix(extension));
    let folder = original.unwrap_or(&path).strip_suffix(INDEX);
    let others = [
        original.map(str::to_owned),
        folder.map(|folder| format!("{folder}/")),
    ];
    others.into_iter().flatten().collect()
}
