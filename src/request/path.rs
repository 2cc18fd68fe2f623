//! The cleaned copies of a path on which routes and conditions match.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::Invalid;

/// A path in lower case, decoded, without `;parameters` or empty segments. Each segment has a `/`
/// before it, so the root is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CleanPath(SmallVec<[u8; 96]>);

/// The longest path, in bytes and without its query. It bounds the time that each `path_regex` takes.
const MAX_PATH: usize = 8 << 10;
/// A path with `..` has up to 32 readings, so it may not be longer than this, in bytes.
const MAX_WITH_DOT_DOT: usize = 4_096;

/// Every way in which a backend may read a path. Most paths have one. `%2F` and `\` each double the
/// number, and dot segments may be resolved or taken as they stand.
#[derive(Clone, Debug)]
pub struct Target {
    readings: SmallVec<[CleanPath; 1]>,
    /// How many of the readings, from the first, resolve every dot segment.
    resolved: usize,
    pub dots: Dots,
}

/// The dot segments that a path has, in any reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dots {
    None,
    /// Only `.`.
    Single,
    Double,
}

/// How one backend reads a path.
#[derive(Clone, Copy)]
struct Normalization {
    /// Whether `%2F` separates segments, and whether `\` does.
    encoded_slash: bool,
    backslash: bool,
    /// It resolves dot segments that are spelled no more strangely than this.
    resolves: Option<Spelling>,
    /// Whether `..` can undo an empty segment, rather than the one before that.
    keeps_empty: bool,
}

/// How a segment is written.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Spelling {
    Plain,
    Escaped,
    WithParameters,
}

impl Normalization {
    const USUAL: Normalization = Normalization {
        encoded_slash: false,
        backslash: false,
        resolves: Some(Spelling::WithParameters),
        keeps_empty: false,
    };
}

impl CleanPath {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn segments(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.0.split(|&byte| byte == b'/').skip(1)
    }

    /// The same path without a format suffix such as `.json`, if it has one.
    pub fn without_suffix(&self) -> Option<CleanPath> {
        let dot = self
            .0
            .iter()
            .rposition(|&byte| byte == b'.' || byte == b'/')?;
        (self.0[dot] == b'.' && self.0[dot - 1] != b'/').then(|| CleanPath(self.0[..dot].into()))
    }

    /// The PHP script that a longer path runs: `/login.php` for `/login.php/x`. PHP calls the rest the path info.
    pub fn php_script(&self) -> Option<CleanPath> {
        let dot = memchr::memmem::find(&self.0, b".php/")?;
        Some(CleanPath(self.0[..dot + ".php".len()].into()))
    }

    /// The one reading of a path that needs no cleaning but of its letter case. Most are such.
    fn of_plain(raw: &[u8]) -> Option<CleanPath> {
        let mut before = 0;
        for &byte in raw {
            let is_plain = match byte {
                b'/' | b'.' => before != b'/',
                _ => byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'),
            };
            if !is_plain {
                return None;
            }
            before = byte;
        }
        let mut clean = SmallVec::from_slice(raw.strip_suffix(b"/").unwrap_or(raw));
        clean.make_ascii_lowercase();
        Some(CleanPath(clean))
    }

    /// Raises `dots` to those that it meets.
    fn read(raw: &[u8], mode: Normalization, dots: &mut Dots) -> Result<CleanPath, Invalid> {
        let mut clean = CleanPath::default();
        let (mut start, mut spelling) = (0, Spelling::Plain);
        let mut rest = raw;
        while let Some((&first, tail)) = rest.split_first() {
            let escaped = first == b'%';
            let byte = if escaped {
                decode(tail).ok_or_else(|| bad("has a malformed %-escape"))?
            } else {
                first
            };
            rest = &tail[if escaped { 2 } else { 0 }..];
            if byte == 0 || (!escaped && (byte <= b' ' || byte == 0x7f || byte == b'#')) {
                return Err(bad("has a character that a path may not hold"));
            }
            if (byte == b'/' && (!escaped || mode.encoded_slash))
                || (byte == b'\\' && mode.backslash)
            {
                clean.end_segment(start, spelling, mode, dots)?;
                (start, spelling) = (clean.0.len(), Spelling::Plain);
                clean.0.push(b'/');
            } else if spelling == Spelling::WithParameters || (byte == b';' && !escaped) {
                spelling = Spelling::WithParameters;
            } else if byte == b'/' {
                clean.0.extend_from_slice(b"%2f");
            } else {
                if escaped {
                    spelling = Spelling::Escaped;
                }
                clean.0.push(byte.to_ascii_lowercase());
            }
        }
        clean.end_segment(start, spelling, mode, dots)?;
        if mode.keeps_empty {
            let segments = clean.segments().filter(|segment| !segment.is_empty());
            clean.0 = segments
                .flat_map(|segment| b"/".iter().chain(segment))
                .copied()
                .collect();
        }
        if !clean.0.is_ascii()
            && let Ok(text) = std::str::from_utf8(&clean.0)
        {
            clean.0 = text.to_lowercase().as_bytes().into();
        }
        Ok(clean)
    }

    fn end_segment(
        &mut self,
        start: usize,
        spelling: Spelling,
        mode: Normalization,
        dots: &mut Dots,
    ) -> Result<(), Invalid> {
        let found = match &self.0[start..] {
            b"/" if !mode.keeps_empty => {
                self.0.truncate(start);
                return Ok(());
            }
            b"/." => Dots::Single,
            b"/.." => Dots::Double,
            _ => return Ok(()),
        };
        *dots = found.max(*dots);
        if Some(spelling) > mode.resolves {
            return Ok(());
        }
        self.0.truncate(start);
        if found == Dots::Double {
            let parent = memchr::memrchr(b'/', &self.0)
                .ok_or_else(|| bad("has a `..` segment above its root"))?;
            self.0.truncate(parent);
        }
        Ok(())
    }
}

impl Target {
    /// Cleans `raw`, a path without its query. `*`, as in `OPTIONS *`, is the root.
    pub fn parse(raw: &[u8]) -> Result<Target, Invalid> {
        let raw = if raw == b"*" { b"/" } else { raw };
        if !raw.starts_with(b"/") {
            return Err(bad("does not start with `/`"));
        }
        if raw.len() > MAX_PATH {
            return Err(Invalid::new(414, "the request's path is over 8 KiB"));
        }
        if let Some(only) = CleanPath::of_plain(raw) {
            return Ok(Target {
                readings: SmallVec::from_buf([only]),
                resolved: 1,
                dots: Dots::None,
            });
        }
        let mut target = Target {
            readings: SmallVec::new(),
            resolved: 0,
            dots: Dots::None,
        };
        target.read(raw, Normalization::USUAL)?;
        target.resolved = target.readings.len();

        if target.dots == Dots::Single {
            target.read(
                raw,
                Normalization {
                    resolves: None,
                    ..Normalization::USUAL
                },
            )?;
        }
        if target.dots == Dots::Double {
            if raw.len() > MAX_WITH_DOT_DOT {
                return Err(bad("has a `..` segment, and is over 4 KiB"));
            }
            for resolves in [
                None,
                Some(Spelling::Plain),
                Some(Spelling::Escaped),
                Some(Spelling::WithParameters),
            ] {
                for keeps_empty in [false, true] {
                    target.read(
                        raw,
                        Normalization {
                            resolves,
                            keeps_empty,
                            ..Normalization::USUAL
                        },
                    )?;
                }
            }
        }
        Ok(target)
    }

    /// Adds the readings in `mode`, under each choice of separators that can matter.
    fn read(&mut self, raw: &[u8], mode: Normalization) -> Result<(), Invalid> {
        const SEPARATORS: [(bool, bool); 4] =
            [(false, false), (true, true), (true, false), (false, true)];
        let choices = if memchr::memchr2(b'%', b'\\', raw).is_some() {
            4
        } else {
            1
        };
        for &(encoded_slash, backslash) in &SEPARATORS[..choices] {
            let reading = CleanPath::read(
                raw,
                Normalization {
                    encoded_slash,
                    backslash,
                    ..mode
                },
                &mut self.dots,
            )?;
            if !self.readings.contains(&reading) {
                self.readings.push(reading);
            }
        }
        Ok(())
    }

    /// Never empty. The first resolves dot segments, and takes `%2F` and `\` as data.
    pub fn readings(&self) -> &[CleanPath] {
        &self.readings
    }

    /// The first of the [readings](Target::readings): those that resolve every dot segment.
    pub fn resolved(&self) -> &[CleanPath] {
        &self.readings[..self.resolved]
    }

    /// What follows `prefix` in `raw`, in its original bytes, however the prefix is spelled there.
    pub fn strip<'a>(raw: &'a [u8], prefix: &CleanPath) -> Cow<'a, [u8]> {
        let separator = |at: usize| match &raw[at..] {
            [] => Some(0),
            [b'/' | b'\\', ..] => Some(1),
            [b'%', escape @ ..] if matches!(decode(escape), Some(b'/' | b'\\')) => Some(3),
            _ => None,
        };
        // Only the ends of non-empty segments are tried, and only as many as the prefix has: the
        // work stays linear.
        let mut segment_start = 0;
        let mut tries = 4 * prefix.segments().count();
        for (at, width) in (0..=raw.len()).filter_map(|at| Some((at, separator(at)?))) {
            if at > segment_start && tries > 0 && !is_void(&raw[segment_start..at]) {
                tries -= 1;
                if Target::parse(&raw[..at]).is_ok_and(|head| head.resolved().contains(prefix)) {
                    return Cow::Owned([b"/", &raw[at + width..]].concat());
                }
            }
            segment_start = at + width;
        }
        Cow::Borrowed(raw)
    }
}

/// Whether a segment cleans to nothing.
fn is_void(segment: &[u8]) -> bool {
    let name = segment
        .split(|&byte| byte == b';')
        .next()
        .unwrap_or_default();
    matches!(name, b"" | b"." | b"%2e" | b"%2E")
}

/// The authority of a target in absolute form, and its path and query.
pub fn split_absolute(target: &[u8]) -> Option<(&[u8], &[u8])> {
    if target.starts_with(b"/") {
        return None;
    }
    let after = |scheme: &[u8]| {
        target
            .split_at_checked(scheme.len())
            .filter(|(found, _)| found.eq_ignore_ascii_case(scheme))
    };
    let (_, rest) = after(b"http://").or_else(|| after(b"https://"))?;
    let (authority, target) =
        rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len()));
    Some((authority, if target.is_empty() { b"/" } else { target }))
}

/// One segment of a pattern, cleaned as a request's would be. `None` if no request could have it.
pub fn clean_segment(raw: &str) -> Option<Vec<u8>> {
    let path = format!("/{}", raw.replace(' ', "%20"));
    let clean = CleanPath::read(path.as_bytes(), Normalization::USUAL, &mut Dots::None).ok()?;
    clean.segments().next().map(<[u8]>::to_vec)
}

fn decode(escape: &[u8]) -> Option<u8> {
    let digit = |index: usize| char::from(*escape.get(index)?).to_digit(16);
    Some((digit(0)? * 16 + digit(1)?) as u8)
}

fn bad(fault: &str) -> Invalid {
    Invalid::new(400, format!("the request's path {fault}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings(raw: &str) -> Vec<String> {
        let target = Target::parse(raw.as_bytes()).unwrap();
        target
            .readings()
            .iter()
            .map(|path| String::from_utf8_lossy(path.as_bytes()).into_owned())
            .collect()
    }

    #[test]
    fn respellings_clean_to_one_path() {
        for raw in [
            "/login",
            "/LOGIN",
            "/login/",
            "//login",
            "/l%6Fgin",
            "/login;jsessionid=1",
            "/;a/login//",
        ] {
            assert_eq!(readings(raw), ["/login"], "{raw}");
        }
        assert_eq!(readings("/CAF%C3%89"), ["/café"]);
        assert_eq!(readings("/"), [""]);
    }

    #[test]
    fn a_plain_path_is_read_as_any_other_would_be() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut plain = 0;
        for _ in 0..20_000 {
            let rest = (0..random.usize(..8)).map(|_| *random.choice(b"//..aZ9-_;%\\ ").unwrap());
            let raw: Vec<u8> = [b'/'].into_iter().chain(rest).collect();
            let Some(quick) = CleanPath::of_plain(&raw) else {
                continue;
            };
            let mut dots = Dots::None;
            let slow = CleanPath::read(&raw, Normalization::USUAL, &mut dots).unwrap();
            assert_eq!((quick, Dots::None), (slow, dots));
            plain += 1;
        }
        assert!(plain > 2_000);
    }

    #[test]
    fn doubtful_separators_are_read_both_ways() {
        assert_eq!(readings("/a%2Fb"), ["/a%2fb", "/a/b"]);
        assert_eq!(readings("/a%5cb"), ["/a\\b", "/a/b"]);
        assert_eq!(readings("/a%2fb\\c").len(), 4);
    }

    #[test]
    fn dot_segments_are_read_resolved_first_and_then_as_they_stand() {
        assert_eq!(readings("/a/./b"), ["/a/b", "/a/./b"]);
        assert_eq!(readings("/a/x/../b"), ["/a/b", "/a/x/../b"]);
        assert_eq!(readings("/a/x//../b"), ["/a/b", "/a/x/../b", "/a/x/b"]);
        assert_eq!(
            readings("/a/x/%2e%2E/../b"),
            ["/b", "/a/x/../../b", "/a/x/b"]
        );
        for raw in ["/a/..", "/a/..;x/b", "/a%2f..%2fb", "/a\\..\\b"] {
            assert_eq!(
                Target::parse(raw.as_bytes()).unwrap().dots,
                Dots::Double,
                "{raw}"
            );
        }
    }

    #[test]
    fn improper_targets_are_refused() {
        for raw in [
            "/..",
            "/%2e%2E/a",
            "/a/../../b",
            "login",
            "",
            "/a%",
            "/a%zz",
            "/a%00",
            "/a#b",
            "/a b",
        ] {
            assert_eq!(
                Target::parse(raw.as_bytes()).unwrap_err().status,
                400,
                "{raw}"
            );
        }
        assert_eq!(readings("/.well-known/a..b/..."), ["/.well-known/a..b/..."]);
    }

    #[test]
    fn stripping_keeps_the_original_bytes_of_the_rest() {
        let prefix = Target::parse(b"/api/v1").unwrap().readings()[0].clone();
        for (raw, rest) in [
            ("/api/v1/A%20b//c/", "/A%20b//c/"),
            ("//API//v%31;x/Users", "/Users"),
            ("/api%2Fv1%2FUsers", "/Users"),
            ("/./././api/./././././././v1/./x", "/./x"),
            ("/api/v1", "/"),
            ("/api/v12", "/api/v12"),
        ] {
            assert_eq!(
                Target::strip(raw.as_bytes(), &prefix),
                rest.as_bytes(),
                "{raw}"
            );
        }
    }
}
