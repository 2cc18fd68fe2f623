//! What must hold of each parser, whatever its input. `scripts/fuzz` looks for an input that makes
//! one panic.

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONTENT_TYPE, FORWARDED};
use http::{HeaderMap, HeaderValue};

use crate::config;
use crate::limit::{Algorithm, Ask, Lockout, Quota, Time};
use crate::policy::{OutputContext, Template};
use crate::request::graphql::Argument;
use crate::request::{
    AddressSet, Body, BodyScanner, ClientIp, Dots, Fold, Head, Request, Source, Target, Via, fold,
    parse_network,
};
use crate::store::{Charge, Memory, Mode};
use crate::units::{parse_duration, parse_rate};

/// By the name of its folder in `tests/seeds`.
pub const PARSERS: [(&str, Check); 17] = [
    ("visitor", super::fuzz_visitors::cookie),
    ("challenge", super::fuzz_visitors::solution),
    ("upload", upload),
    ("shortcut", crate::server::agrees_with_pingora),
    ("graphql", graphql),
    ("json", scanned),
    ("template", template),
    ("units", units),
    ("path", path),
    ("forwarding", forwarding),
    ("proxy", proxy),
    ("account", account),
    ("log", log),
    ("state", state),
    ("config", whole_config),
    ("api_call", super::fuzz_decisions::api_call),
    ("original_request", super::fuzz_decisions::original_request),
];

type Check = fn(&[u8]);

fn lines<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut lines = input.splitn(N, |&byte| byte == b'\n');
    std::array::from_fn(|_| lines.next().unwrap_or_default())
}

/// What is read can be written down and read again.
fn units(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let written = |span: Duration| format!("{}.{:06}s", span.as_secs(), span.subsec_micros());
    if let Ok(span) = parse_duration(&text) {
        assert_eq!(parse_duration(&written(span)), Ok(span));
    }
    if let Ok(rate) = parse_rate(&text) {
        assert_eq!(
            parse_rate(&format!(
                "{}/{}",
                rate.count,
                rate.period.map_or("month".into(), written)
            )),
            Ok(rate)
        );
    }
}

/// A path, and a prefix to strip. No reading can climb, and no respelling reads differently.
fn path(input: &[u8]) {
    let [raw, prefix] = lines(input);
    let Some(target) = Target::parse(raw).ok().filter(|_| raw != b"*") else {
        return;
    };
    for reading in target.resolved() {
        assert!(
            reading
                .segments()
                .all(|segment| !matches!(segment, b"" | b"." | b".."))
        );
        assert!(
            reading
                .without_suffix()
                .is_none_or(|bare| reading.as_bytes().starts_with(bare.as_bytes()))
        );
    }
    // Its route decides whether such a path passes.
    if target.dots == Dots::Double {
        return;
    }
    for respelled in [raw.to_ascii_uppercase(), [b"/;a/", raw, b"/"].concat()] {
        assert_eq!(
            Target::parse(&respelled).as_ref().map(Target::readings),
            Ok(target.readings())
        );
    }
    if let Ok(prefix) = Target::parse(prefix) {
        assert!(Target::parse(&Target::strip(raw, &prefix.readings()[0])).is_ok());
    }
}

/// Nothing that a client writes hides the entry that its proxy adds, or is believed without one.
fn forwarding(input: &[u8]) {
    let (proxy, client) = (IpAddr::from([10, 0, 0, 1]), IpAddr::from([192, 0, 2, 1]));
    for (header, entry) in [
        (ClientIp::default().header, ", 192.0.2.1"),
        (FORWARDED, ", for=192.0.2.1"),
    ] {
        let settings = ClientIp {
            trusted: AddressSet::new(vec![proxy.into()]),
            header,
            ..ClientIp::default()
        };
        let resolve = |peer, line: &[u8]| {
            let headers = HeaderMap::from_iter([(
                settings.header.clone(),
                HeaderValue::from_bytes(line).ok()?,
            )]);
            Some(settings.resolve(peer, &headers))
        };
        let Some((alone, _)) = resolve(proxy, input) else {
            return;
        };
        assert!(alone == alone.to_canonical() && settings.client(alone).contains(&alone));
        assert_eq!(resolve(client, input), Some((client, Via::Peer)));
        assert_eq!(
            resolve(proxy, &[input, entry.as_bytes()].concat()),
            Some((client, Via::Header))
        );
    }
    if let Some(network) = parse_network(&String::from_utf8_lossy(input)) {
        assert_eq!(parse_network(&network.to_string()), Some(network));
    }
}

/// A header is read to its last byte and no further.
fn proxy(input: &[u8]) {
    let read = |mut rest: &[u8]| {
        let client = crate::server::read_proxy_header(&mut rest)
            .now_or_never()?
            .ok()?;
        Some((client, rest.len()))
    };
    if let Some((client, left)) = read(input) {
        let header = &input[..input.len() - left];
        assert_eq!(
            (read(header), read(&header[..header.len() - 1])),
            (Some((client, 0)), None)
        );
    }
}

/// A content type, a query and a body. Where a plain parser finds a name, Weir finds that one or
/// refuses.
fn account(input: &[u8]) {
    with_request(input, |request| {
        if request.body.is_some_and(|body| body.flaw().is_none()) {
            check_names(request, lines::<3>(input)[2]);
        }
    });
}

/// `input` is a content type, a query and a body.
fn with_request(input: &[u8], check: impl FnOnce(Request<'_>)) {
    let [kind, query, bytes] = lines(input);
    let kind = HeaderValue::from_bytes(kind).into_iter();
    let headers = kind.map(|kind| (CONTENT_TYPE, kind)).collect();
    let Ok(target) = Target::parse(b"/") else {
        return;
    };
    let head = Head {
        method: "POST",
        target: &[b"/?", query].concat(),
        authority: b"a",
        headers: &headers,
        scheme: crate::request::Scheme::Http,
        port: 0,
        is_upload: true,
    };
    check(Request {
        head,
        ip: [192, 0, 2, 1].into(),
        target: &target,
        body: Some(&Body::new(&headers, Bytes::copy_from_slice(bytes), None)),
    });
}

fn check_names(request: Request<'_>, bytes: &[u8]) {
    let query = request.head.query();
    let json: serde_json::Value = serde_json::from_slice(bytes).unwrap_or_default();
    let fields = [query, bytes]
        .into_iter()
        .flat_map(|text| text.split(|&byte| byte == b'&'));
    let mut plain = fields.filter_map(|field| field.strip_prefix(b"email="));
    for (source, expected) in [
        (
            Source::Form("email".into()),
            plain.find(|name| name.iter().all(u8::is_ascii_alphanumeric)),
        ),
        (
            Source::Json(vec!["email".into()]),
            json["email"].as_str().map(str::as_bytes),
        ),
        (
            Source::Json(vec!["user".into(), "email".into()]),
            json["user"]["email"].as_str().map(str::as_bytes),
        ),
    ] {
        let Ok(name) = source.value(&request).map(Option::unwrap_or_default) else {
            continue;
        };
        assert!(expected.is_none_or(|expected| *expected == *name));
        for kind in [Fold::Email, Fold::Phone(phonenumber::country::Id::GB)] {
            assert_eq!(kind.apply(&name).is_empty(), fold(&name).is_empty());
        }
        let Ok(text) = std::str::from_utf8(&name) else {
            continue;
        };
        assert!(
            [text.to_uppercase(), text.to_lowercase()]
                .iter()
                .all(|other| fold(other.as_bytes()) == fold(&name))
        );
    }
}

/// A content type, a query and a body. Whatever is found to be a call, a scanner finds too.
fn graphql(input: &[u8]) {
    with_request(input, |request| check_calls(request, lines::<3>(input)[2]));
}

/// The parts of an upload whose boundary is `b`. What a scanner finds in it does not depend on where
/// it is split, and takes in every call that is found outside its files.
fn upload(input: &[u8]) {
    let whole = [b"multipart/form-data; boundary=b\n\n", input].concat();
    with_request(&whole, |request| {
        let finds = |size: usize| {
            let mut scanner = BodyScanner::for_call("login", request.head.headers);
            input.chunks(size).any(|piece| scanner.feed(piece).is_err())
        };
        assert_eq!([1, 7].map(finds), [finds(usize::MAX); 2]);
        check_calls(request, input);
    });
}

fn check_calls(request: Request<'_>, bytes: &[u8]) {
    let _ = crate::request::method_override::asked_for(&request, &["PUT".to_owned()]);
    let argument = Argument {
        field: "login".to_owned(),
        path: vec!["input".to_owned(), "email".to_owned()],
    };
    let _ = argument.find(&request);
    if matches!(argument.find(&request.without_query()), Ok(Some(_))) {
        let (start, rest) = bytes.split_at(bytes.len() / 2);
        let mut scanner = BodyScanner::for_call("login", request.head.headers);
        assert!(
            scanner
                .begin(start)
                .and_then(|()| scanner.feed(rest))
                .is_err()
        );
    }
}

/// The scanner finds what a parser does, and usage does not depend on where a response is split.
fn scanned(input: &[u8]) {
    let found = crate::request::json::values_at(input, "a.b");
    let read = |size: usize| {
        let mut reader = crate::request::PromptReader::default();
        input.chunks(size).for_each(|chunk| reader.feed(chunk));
        let prompt = reader.finish();
        let llm = std::sync::Arc::new(crate::policy::Llm::default());
        let path = Target::parse(b"/").expect("it is a path");
        let call = llm.call(
            crate::policy::Api::Completions,
            &path.readings()[0],
            &prompt,
            1,
        );
        let edits = call.usage_edits.clone();
        assert!(
            edits
                .windows(2)
                .all(|pair| pair[0].range.end <= pair[1].range.start)
        );
        assert!(
            edits
                .iter()
                .all(|edit| edit.range.end <= input.len() as u64)
        );
        let mut meter =
            crate::policy::UsageMeter::of_tokens(crate::policy::TokenMeter::new(llm, call));
        meter.note_sent();
        meter.read_head(&crate::policy::UpstreamResponse::new(
            200,
            &HeaderMap::new(),
        ));
        input.chunks(size).for_each(|chunk| meter.read_chunk(chunk));
        (meter.bill(), edits)
    };
    assert_eq!(read(1), read(usize::MAX));
    let _ = crate::policy::ApiKey::from_json(input);
    let parsed: serde_json::Value = serde_json::from_slice(input).unwrap_or_default();
    if let Some(text) = parsed["a"]["b"].as_str() {
        assert!(found.contains(&text.as_bytes().to_vec()));
    }
}

/// A template and a value. No value breaks out of where it is put.
fn template(input: &[u8]) {
    let [text, value] = lines(input);
    for (context, marks) in [
        (OutputContext::Url, &b"\r\n <"[..]),
        (OutputContext::Header, b"\r\n\0"),
        (OutputContext::Html, b"<>\"'"),
        (OutputContext::Json, b"\n"),
    ] {
        if let Ok(template) = Template::parse(&String::from_utf8_lossy(text), context) {
            let count = |value: &[u8]| {
                template
                    .fill(|_| value.into())
                    .iter()
                    .filter(|byte| marks.contains(byte))
                    .count()
            };
            assert_eq!(count(value), count(b""));
        }
    }
}

/// A line that was cut short is skipped, or is the same client's at the same time.
fn log(input: &[u8]) {
    let read = |line| {
        crate::replay::Parser::default()
            .read(line)
            .ok()
            .map(|record| (record.time, record.ip))
    };
    let (whole, cut) = (read(input), read(&input[..input.len() * 3 / 4]));
    assert!(whole.zip(cut).is_none_or(|(whole, cut)| whole == cut));
}

/// The records of a state file, which are given a good checksum. What is restored can be charged,
/// saved and restored.
fn state(input: &[u8]) {
    const HOUR: Duration = Duration::from_secs(3_600);
    let now = Time::from_micros(1_767_225_600_000_000);
    let (memory, mut file) = (Memory::default(), [b"WEIRSTAT\x01", input].concat());
    file.extend(crc32fast::hash(&file).to_le_bytes());
    let quotas =
        (1..=6).filter_map(|code| Quota::new(Algorithm::from_code(code)?, 5, HOUR, 5).ok());
    let limit = |quota: Quota| {
        let table = memory.table(&(quota.algorithm as u8).to_string(), 4, false);
        (table.declare("", quota, now), table)
    };
    let limits: Vec<_> = quotas.map(limit).collect();
    let _ = memory.restore(&file, now);
    let ask = Ask {
        units: 2,
        lockout: Some(Lockout {
            term: HOUR,
            max: HOUR,
        }),
        ..Ask::default()
    };
    for (numbers, table) in &limits {
        let subjects: Vec<_> = table
            .export(crate::store::Extent::All, now)
            .map(|(key, ..)| {
                Charge::new(table, numbers, key, ask, Mode::Spend)
                    .cell()
                    .key
            })
            .collect();
        for (subject, later) in subjects.into_iter().chain([1]).zip((0..).step_by(20)) {
            Memory::take(
                &mut [Charge::new(table, numbers, subject, ask, Mode::Spend)],
                now + HOUR / 60 * later,
            );
        }
        table.sweep(now + HOUR);
    }
    file.clear();
    assert!(memory.save(&mut file, now).is_ok() && memory.restore(&file, now).is_ok());
}

/// Every error can be shown.
fn whole_config(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    // A config can name files, and these can block whoever reads them.
    if !["dev", "proc", "sys"]
        .iter()
        .any(|folder| text.contains(folder))
        && let Err(diagnostics) = config::parse("weir.yaml", &text)
    {
        assert!(diagnostics.has_errors() && !diagnostics.to_string().is_empty());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn every_seed_passes_whole_and_cut_short() {
        for (name, check) in super::PARSERS {
            let seeds =
                fs::read_dir(format!("{}/tests/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
            let seeds: Vec<_> = seeds
                .map(|seed| fs::read(seed.unwrap().path()).unwrap())
                .collect();
            assert!(!seeds.is_empty(), "{name} has no seed");
            seeds
                .iter()
                .for_each(|seed| (0..=seed.len()).for_each(|length| check(&seed[..length])));
        }
    }
}
