//! What the name of a path says about it: a static file, a login, or something that scanners look for.

use crate::replay::record::Record;
use crate::replay::traffic_profile::clean_path;

/// The extensions of assets: static files that a page or a player loads by the dozen.
const ASSET_EXTENSIONS: [&str; 30] = [
    "css",
    "js",
    "mjs",
    "map",
    "wasm",
    "png",
    "jpg",
    "jpeg",
    "gif",
    "webp",
    "avif",
    "svg",
    "ico",
    "bmp",
    "woff",
    "woff2",
    "ttf",
    "otf",
    "eot",
    "mp3",
    "mp4",
    "ogg",
    "webm",
    "m3u8",
    "m4s",
    "ts",
    "vtt",
    "pbf",
    "mvt",
    "webmanifest",
];
/// Parts of the paths that scanners ask every site for.
const PROBED: [&str; 14] = [
    "/.env",
    "/.git",
    "/.aws",
    "/.ssh",
    ".php",
    ".asp",
    ".cgi",
    ".sql",
    ".bak",
    "/wp-",
    "/cgi-bin",
    "admin",
    "backup",
    "/actuator",
];
/// Words that can stand beside `login` without changing its meaning, as in `wp-login.php` or `/login/submit`.
const FILLERS: [&str; 32] = [
    "wp", "j", "spring", "user", "users", "admin", "account", "customer", "member", "ajax", "api",
    "do", "post", "submit", "form", "index", "process", "new", "email", "by", "with", "name",
    "php", "asp", "aspx", "jsp", "html", "htm", "cgi", "json", "action", "special",
];
/// The query parameters by which an application with one script chooses a page.
const PAGE_PARAMETERS: [&str; 9] = [
    "action", "act", "do", "mode", "page", "r", "route", "task", "title",
];

/// How plainly a path is a login.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Name {
    /// `wp-login.php` or `xmlrpc.php`, which respond to a wrong password with 200.
    WordPress,
    /// It says so, as `/users/sign_in` does.
    Login,
    /// It may take a password, but applications also poll such paths: `/session`, `/oauth/token`.
    Credentials,
    #[default]
    Other,
}

/// A URL at which a login could be.
#[derive(Clone, Default, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    pub path: String,
    /// The parameter and value that make it a login, as in `index.php?action=login`.
    pub query: Option<(&'static str, String)>,
}

impl Location {
    pub fn of(record: &Record) -> Option<Location> {
        let path = clean_path(record)?;
        let query = url::form_urlencoded::parse(record.head().query()).find_map(|(name, value)| {
            let name = PAGE_PARAMETERS.into_iter().find(|known| *known == name)?;
            let is_login = value.len() <= 50 && name_of(&value) == Name::Login;
            (is_login && !name_of(&path).is_login()).then(|| (name, value.to_ascii_lowercase()))
        });
        Some(Location { path, query })
    }

    pub fn name(&self) -> Name {
        match self.query {
            Some(_) => Name::Login,
            None => name_of(&self.path),
        }
    }

    /// Whether it is WordPress's API, which responds with 200 to a right password and to a wrong one.
    pub fn is_xmlrpc(&self) -> bool {
        self.path.ends_with("/xmlrpc.php")
    }

    /// Whether Git or Git LFS asks for this path. They send credentials only after a 401.
    pub fn is_git(&self) -> bool {
        let ends = ["/info/refs", "/git-upload-pack", "/git-receive-pack"];
        ends.iter().any(|end| self.path.ends_with(end))
            || self.path.contains(".git/")
            || self.path.contains("/info/lfs/")
    }

    /// Clients choose URLs, so only one that means itself in a route and in a comment is written there.
    pub fn is_plain(&self) -> bool {
        let value = self.query.iter().flat_map(|(_, value)| value.bytes());
        self.path.bytes().chain(value).all(is_plain_byte)
    }
}

fn is_plain_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"/._-~@+:".contains(&byte)
}

/// With every byte that is not plain percent-encoded.
impl std::fmt::Display for Location {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let encoded = |text: &str| -> String {
            let encode = |byte| match is_plain_byte(byte) {
                true => char::from(byte).to_string(),
                false => format!("%{byte:02X}"),
            };
            text.bytes().map(encode).collect()
        };
        out.write_str(&encoded(&self.path))?;
        match &self.query {
            Some((name, value)) => write!(out, "?{name}={}", encoded(value)),
            None => Ok(()),
        }
    }
}

impl Name {
    pub fn is_login(self) -> bool {
        matches!(self, Name::WordPress | Name::Login)
    }
}

/// Only the end of a path counts, so `/login/status` and `/author/pat` are not logins.
fn name_of(path: &str) -> Name {
    let path = path.to_ascii_lowercase();
    if path.ends_with("/wp-login.php") || path.ends_with("/xmlrpc.php") {
        return Name::WordPress;
    }
    let mut segments = path.rsplit('/').map(|segment| {
        let words = segment.split(|letter: char| !letter.is_ascii_alphanumeric());
        words
            .filter(|word| !FILLERS.contains(word))
            .collect::<String>()
    });
    let last = segments
        .find(|segment| !segment.is_empty())
        .unwrap_or_default();
    // Paths are in lower case, so the words of `userLogin` have no separator.
    let is = |stem: &str| {
        last.split_once(stem)
            .is_some_and(|(before, after)| is_only_fillers(before) && is_only_fillers(after))
    };
    if [
        "login",
        "logon",
        "signin",
        "authenticate",
        "logincheck",
        "securitycheck",
    ]
    .into_iter()
    .any(is)
    {
        Name::Login
    } else if [
        "auth",
        "session",
        "sessions",
        "token",
        "tokens",
        "password",
        "otp",
        "totp",
        "2fa",
        "mfa",
        "credentials",
    ]
    .into_iter()
    .any(is)
    {
        Name::Credentials
    } else {
        Name::Other
    }
}

/// Whether the text is at most two fillers, written together.
fn is_only_fillers(text: &str) -> bool {
    let is_one = |text: &str| text.is_empty() || FILLERS.contains(&text);
    is_one(text)
        || FILLERS
            .iter()
            .filter_map(|word| text.strip_prefix(word))
            .any(is_one)
}

/// Whether [`asset_pattern`] matches the request's path.
pub fn is_asset(record: &Record) -> bool {
    let path = record.head().path();
    let extension = memchr::memrchr(b'.', path).map(|dot| &path[dot + 1..]);
    extension.is_some_and(|extension| {
        ASSET_EXTENSIONS
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known.as_bytes()))
    })
}

/// A `path_regex` for assets.
pub fn asset_pattern() -> String {
    format!(r"\.({})$", ASSET_EXTENSIONS.join("|"))
}

pub fn is_probed(clean_path: &str) -> bool {
    PROBED.iter().any(|part| clean_path.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_path_makes_it_a_login() {
        let cases = [
            (Name::WordPress, "/xmlrpc.php /blog/wp-login.php"),
            (
                Name::Login,
                "/login /users/sign_in /Account/LogOn.aspx /login/index.php /api/userLogin /j_security_check /login_check /Users/AuthenticateByName /login.do",
            ),
            (
                Name::Credentials,
                "/session /oauth/token /api/auth /api/auth/callback/credentials",
            ),
            (
                Name::Other,
                "/ /index.php /author/pat /login/status /login/v2/poll /api/isLogin /auth/refresh /session/heartbeat /hotpot /plugin /blogin /designing",
            ),
        ];
        for (name, paths) in cases {
            for path in paths.split(' ') {
                assert_eq!(name_of(path), name, "{path}");
            }
        }
    }
}
