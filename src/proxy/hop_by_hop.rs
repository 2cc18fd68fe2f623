//! Headers that go no further than the connection on which they came (RFC 9110, section 7.6.1).

use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName};
use smallvec::SmallVec;

use crate::request::items_of;

/// Tells the hop-by-hop headers of one message.
#[derive(Default)]
pub struct HopByHop<'a> {
    /// The names in its `Connection`.
    named: SmallVec<[&'a [u8]; 2]>,
}

impl<'a> HopByHop<'a> {
    pub fn of(headers: &'a HeaderMap) -> HopByHop<'a> {
        let mut named = SmallVec::new();
        // Nearly every line is this one word, which `contains` knows already.
        for line in headers.get_all(CONNECTION) {
            if line != "keep-alive" {
                named.extend(items_of(line));
            }
        }
        HopByHop { named }
    }

    /// Naming the framing in `Connection` does not remove it.
    #[inline]
    pub fn contains(&self, name: &HeaderName) -> bool {
        let is_always = matches!(
            name.as_str(),
            "connection"
                | "upgrade"
                | "te"
                | "proxy-authorization"
                | "keep-alive"
                | "proxy-connection"
        );
        let is_named = self
            .named
            .iter()
            .any(|option| option.eq_ignore_ascii_case(name.as_ref()));
        is_always || (is_named && name != CONTENT_LENGTH && name != TRANSFER_ENCODING)
    }
}
