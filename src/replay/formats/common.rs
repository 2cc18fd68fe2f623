//! The Common and Combined formats, and nginx's `main`, which adds `X-Forwarded-For`.

use http::HeaderValue;
use http::header::{REFERER, USER_AGENT};

use super::values::{NO_REQUEST, Reading, UNKNOWN, address, from_stamp, quoted};
use crate::limit::Time;
use crate::replay::record::{FORWARDED_FOR, Format, Record};
use crate::request::{parse_address, split_absolute};

/// The time as the Common format has it, such as `05/Jan/2026:10:00:00 +0000`.
pub fn usual_time(text: &[u8]) -> Option<Time> {
    from_stamp(jiff::Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text).ok()?)
}

/// `[HOST:PORT] IP IDENT USER [TIME] "REQUEST" STATUS BYTES ["REFERER" "USER-AGENT"]`
pub fn read(line: &[u8], read_time: impl Fn(&[u8]) -> Option<Time>) -> Reading<Record> {
    let close = memchr::memmem::find(line, b"] \"").ok_or(UNKNOWN)?;
    let open = memchr::memrchr(b'[', &line[..close]).ok_or(UNKNOWN)?;
    let stamp = read_time(&line[open + 1..close]);
    let before = String::from_utf8_lossy(&line[..open]);
    let words: Vec<&str> = before.split_ascii_whitespace().collect();
    let (host, client_at) = host_and_client(&words).ok_or(UNKNOWN)?;
    let user = words
        .get(client_at + 2)
        .filter(|user| !matches!(**user, "-" | "\"\""));
    let mut record = Record {
        host: host.map(str::to_owned),
        basic_user: user.map(|user| (*user).to_owned()),
        ..Record::new(
            Format::Common,
            stamp.ok_or("its time cannot be read")?,
            address(words[client_at])?,
        )
    };

    let (request, rest) = quoted(&line[close + 2..]).ok_or("it is cut short")?;
    let mut words = request.splitn(3, |&byte| byte == b' ');
    let (Some(method), Some(target), Some([b'H', b'T', b'T', b'P', b'/', ..])) =
        (words.next(), words.next(), words.next())
    else {
        return Err(NO_REQUEST);
    };
    record.method = Some(
        http::Method::from_bytes(method)
            .map_err(|_| NO_REQUEST)?
            .to_string(),
    );
    let absolute = split_absolute(target);
    record.target = Some(absolute.map_or(target, |(_, target)| target).to_vec());
    record.host = absolute
        .map(|(host, _)| String::from_utf8_lossy(host).into_owned())
        .or(record.host);
    let status = rest.trim_ascii().split(|&byte| byte == b' ').next();
    // A request that got no response has a dash, or from nginx `000` or `009`.
    record.status = match status {
        Some(b"-" | b"0" | b"000" | b"009") => None,
        Some(word) => {
            let status = std::str::from_utf8(word)
                .ok()
                .and_then(|word| word.parse().ok());
            Some(
                status
                    .filter(|status| (100..1_000).contains(status))
                    .ok_or("it is cut short")?,
            )
        }
        None => return Err("it is cut short"),
    };

    let mut rest = rest;
    for name in [REFERER, USER_AGENT, FORWARDED_FOR] {
        let Some((value, after)) = memchr::memchr(b'"', rest).and_then(|at| quoted(&rest[at..]))
        else {
            break;
        };
        (record.format, rest) = (Format::Combined, after);
        record.headers.extend(
            HeaderValue::from_bytes(&value)
                .ok()
                .filter(|value| value != "-")
                .map(|value| (name, value)),
        );
    }
    Ok(record)
}

/// The virtual host, and the index of the client, among the words before the time. The first of them may be a collector's, and a user's name may
/// be several.
fn host_and_client<'a>(words: &[&'a str]) -> Option<(Option<&'a str>, usize)> {
    let is_client = |at: &usize| {
        let follows_comma = *at > 0 && words[at - 1].ends_with(',');
        parse_address(words[*at]).is_some() && !follows_comma
    };
    let mut places = 0..words.len().saturating_sub(2);
    // The ident is nearly always a dash. A client chooses the name after it, so the earliest wins.
    let before_ident = places
        .clone()
        .filter(|at| words[at + 1] == "-")
        .filter(|at| {
            words[*at + 2..].len() <= 4 && !words[at + 2..].iter().any(|word| word.starts_with('['))
        })
        .find(is_client);
    let Some(at) = before_ident.or_else(|| places.rfind(is_client)) else {
        return words.first().map(|_| (None, 0));
    };
    let is_host = |word: &&str| {
        let (name, port) = word.rsplit_once(':').unwrap_or((word, ""));
        let has_port = port.parse::<u16>().is_ok();
        let is_name = name.starts_with('[') || !name.contains([':', '|']);
        is_name && !word.ends_with(':') && (at == 1 || (has_port && name.contains('.')))
    };
    Some((words[..at].last().copied().filter(is_host), at))
}
