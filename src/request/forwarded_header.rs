//! The `Forwarded` header (RFC 7239).

use http::HeaderMap;
use http::header::FORWARDED;

/// The elements of `Forwarded`: one for each hop, the nearest first.
pub fn elements(headers: &HeaderMap) -> impl DoubleEndedIterator<Item = &str> {
    let lines = headers.get_all(FORWARDED).iter().rev();
    let elements = lines.flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
    elements.filter_map(|element| std::str::from_utf8(element).ok())
}

pub fn parameter<'a>(element: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = element.split(';').filter_map(|pair| pair.split_once('='));
    let (_, value) = pairs.find(|(found, _)| found.trim().eq_ignore_ascii_case(name))?;
    Some(value.trim().trim_matches('"'))
}

/// The header written anew with only `for`, `by` and `proto`. A value that is not plain is left out,
/// since a backend's parser might find a host in it.
pub fn without_host(headers: &HeaderMap) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:[]".contains(&byte);
    let hop = |element| {
        let pairs = ["for", "by", "proto"].into_iter().filter_map(|name| {
            let value = parameter(element, name).filter(|value| value.bytes().all(is_plain))?;
            let quote = if value.contains(':') { "\"" } else { "" };
            Some(format!("{name}={quote}{value}{quote}"))
        });
        pairs.collect::<Vec<_>>().join(";")
    };
    let hops = elements(headers).rev().map(hop);
    let hops: Vec<String> = hops.filter(|hop| !hop.is_empty()).collect();
    hops.join(", ")
}

#[test]
fn a_host_is_removed_and_the_addresses_stay() {
    let line = r#"x="a;host=evil";host=evil, for="[::1]:80";Host=evil;proto=https, for=192.0.2.1"#;
    let headers = HeaderMap::from_iter([(FORWARDED, line.parse().unwrap())]);
    assert_eq!(
        without_host(&headers),
        r#"for="[::1]:80";proto=https, for=192.0.2.1"#
    );
}
