//! Conditional requests and ranges for a file (RFC 9110, sections 13 and 14).

use std::num::NonZeroUsize;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use http::header::{
    IF_MATCH, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE, RANGE,
};
use http::{HeaderMap, HeaderName};
use http_range_header::{RangeUnsatisfiableError, parse_range_header_with_max_ranges};

use crate::request::list_items;
use crate::static_files::OpenFile;

/// A request with more ranges gets the whole file.
const MAX_RANGES: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// The last second that an HTTP date can express.
const LAST_SECOND: u64 = 253_402_300_799;

/// What tells one version of a file from another.
pub struct Validators {
    pub etag: String,
    /// The file's time of modification, in whole seconds.
    pub modified: SystemTime,
}

/// What a request gets of a file.
pub enum Selection {
    Whole,
    Ranges(Vec<Range<u64>>),
    NotModified,
    PreconditionFailed,
    Unsatisfiable,
}

impl Validators {
    /// The tag has the form that nginx uses, so browsers' copies stay valid when a site moves.
    pub fn of(file: &OpenFile) -> Validators {
        let since_epoch = file.modified.duration_since(SystemTime::UNIX_EPOCH);
        let seconds = since_epoch.unwrap_or_default().as_secs().min(LAST_SECOND);
        let (dash, coding) = file
            .precompressed
            .map_or(("", ""), |variant| ("-", variant.coding));
        Validators {
            etag: format!("\"{seconds:x}-{:x}{dash}{coding}\"", file.length),
            modified: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds),
        }
    }

    /// Evaluates a request's conditions and `Range` against a file of `length` bytes.
    pub fn select(&self, headers: &HeaderMap, length: u64) -> Selection {
        let text = |name: HeaderName| headers.get(name)?.to_str().ok();
        let date = |name| httpdate::parse_http_date(text(name)?).ok();
        let is_own = |tag: &[u8]| tag == b"*" || tag == self.etag.as_bytes();
        let fails = match headers.contains_key(IF_MATCH) {
            true => !list_items(headers, IF_MATCH).any(is_own),
            false => date(IF_UNMODIFIED_SINCE).is_some_and(|date| self.modified > date),
        };
        if fails {
            return Selection::PreconditionFailed;
        }
        // The date must be the same, since a release that is rolled back has older files.
        let is_cached = match headers.contains_key(IF_NONE_MATCH) {
            true => list_items(headers, IF_NONE_MATCH)
                .any(|tag| is_own(tag.strip_prefix(b"W/").unwrap_or(tag))),
            false => date(IF_MODIFIED_SINCE) == Some(self.modified),
        };
        if is_cached {
            return Selection::NotModified;
        }
        let is_same_version = || {
            text(IF_RANGE)
                .is_none_or(|tag| tag == self.etag || date(IF_RANGE) == Some(self.modified))
        };
        match text(RANGE) {
            Some(range) if length > 0 && is_same_version() => {
                select_ranges(&range.to_ascii_lowercase(), length)
            }
            _ => Selection::Whole,
        }
    }
}

fn select_ranges(header: &str, length: u64) -> Selection {
    if !header.starts_with("bytes=") {
        return Selection::Whole;
    }
    let parsed = parse_range_header_with_max_ranges(header, MAX_RANGES);
    let ranges: Vec<Range<u64>> = match parsed.and_then(|ranges| ranges.validate(length)) {
        Ok(ranges) => ranges
            .iter()
            .map(|range| *range.start()..*range.end() + 1)
            .collect(),
        Err(RangeUnsatisfiableError::Rejected(_)) => return Selection::Whole,
        Err(_) => return Selection::Unsatisfiable,
    };
    // Ranges that overlap must not make the response larger than the file.
    if ranges
        .iter()
        .map(|range| range.end - range.start)
        .sum::<u64>()
        > length
    {
        return Selection::Whole;
    }
    Selection::Ranges(ranges)
}
