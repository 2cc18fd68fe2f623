//! Refuses heads that servers disagree about, where the parsers have let them through.

use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderName, Method, Version};

use crate::request::Head;

/// What is wrong with the head, if anything is. `has_framing` says whether it has a `Content-Length` or a
/// `Transfer-Encoding`.
pub(super) fn fault(head: &Head<'_>, version: Version, has_framing: bool) -> Option<&'static str> {
    let only = |name: HeaderName, test: &dyn Fn(&[u8]) -> bool| {
        let mut values = head.headers.get_all(name).iter();
        values.next().is_none_or(|value| test(value.as_bytes())) && values.next().is_none()
    };
    // Over HTTP/1 Pingora refuses two hosts, and a target's own wins over the header.
    let has_one_host =
        version != Version::HTTP_2 || only(HOST, &|host| host.eq_ignore_ascii_case(head.authority));
    let lacks_host = head.authority.is_empty() && version != Version::HTTP_10;

    if head.method == Method::CONNECT {
        Some("CONNECT is not served")
    } else if has_framing
        && !only(TRANSFER_ENCODING, &|coding| {
            coding.eq_ignore_ascii_case(b"chunked")
        })
    {
        Some("the only transfer coding that is served is `chunked`")
    } else if has_framing
        && !only(CONTENT_LENGTH, &|length| {
            !length.is_empty() && length.iter().all(u8::is_ascii_digit)
        })
    {
        Some("the request must have one Content-Length")
    } else if !has_one_host || lacks_host || !head.has_valid_authority() {
        Some("the request must name one valid host")
    } else if head.target == b"*" && head.method != Method::OPTIONS {
        Some("only OPTIONS can have the target `*`")
    } else {
        None
    }
}
