//! `compress`.

use std::io::{Read, Write};

use crate::support::*;

fn text() -> Vec<u8> {
    (0..20_000)
        .flat_map(|number| format!("line {number}\n").into_bytes())
        .collect()
}

/// Its answer is `body`, as HTML.
fn page(body: &[u8], accepted: &str) -> Request {
    post("/", body)
        .header("Accept-Encoding", accepted)
        .header("X-Reply", "Content-Type: text/html")
}

fn decoded(answer: &Message) -> Vec<u8> {
    let body = &answer.body[..];
    let mut reader: Box<dyn Read> = match answer.header("content-encoding") {
        Some("gzip") => Box::new(flate2::read::GzDecoder::new(body)),
        Some("br") => Box::new(brotli::Decompressor::new(body, 4_096)),
        Some("zstd") => Box::new(zstd::Decoder::new(body).unwrap()),
        _ => Box::new(body),
    };
    let mut plain = Vec::new();
    reader.read_to_end(&mut plain).unwrap();
    plain
}

#[test]
fn the_clients_favourite_coding_is_used() {
    let (weir, _backend) = serve("compress: true");
    let http2 = Http2::open(weir.address, None);
    for (accepted, coding) in [
        ("gzip, deflate, br, zstd", Some("zstd")),
        ("GZIP, br", Some("br")),
        ("br;q=0.5, gzip; q=0.8", Some("gzip")),
        ("*, zstd;q=0", Some("br")),
        ("gzip;q=0", None),
        ("gzip;q=0.1, identity", None),
        ("deflate", None),
    ] {
        let request = page(&text(), accepted);
        for answer in [weir.send(&request), http2.send(&request)] {
            assert_eq!(
                (answer.header("content-encoding"), answer.all("vary")),
                (coding, vec!["Accept-Encoding"]),
                "{accepted}"
            );
            assert!(decoded(&answer) == text());
            assert_eq!(answer.body.len() < text().len() / 3, coding.is_some());
        }
    }
}

#[test]
fn what_must_stay_as_it_is_does() {
    let (weir, _backend) =
        serve("compress: true\nroutes: [{ path: /off, compress: false }, { path: /* }]");
    let typed = |kind: &str| {
        post("/", text())
            .header("Accept-Encoding", "gzip")
            .header("X-Reply", format!("Content-Type: {kind}"))
    };
    let with = |line| page(&text(), "gzip").header("X-Reply", line);
    for request in [
        page(&text()[..1_023], "gzip"),
        typed("image/png"),
        typed("text/event-stream"),
        with("Cache-Control: public, No-Transform"),
        with("Content-Range: bytes 0-1/9").header("X-Status", 206),
        with("Content-Encoding: deflate"),
        Request {
            target: "/off".into(),
            ..page(&text(), "gzip")
        },
    ] {
        let answer = weir.send(&request);
        assert!(
            answer.body == request.body && answer.header("content-encoding") != Some("gzip"),
            "{:?}",
            request.headers
        );
    }
}

#[test]
fn tags_head_and_304_describe_the_compressed_answer() {
    let server = scripted(|socket| {
        let mut connection = Connection::over(socket);
        loop {
            let request = connection.message()?;
            let common = "ETag: \"v1\"\r\nVary: Cookie\r\nAccept-Ranges: bytes";
            if request.header("if-none-match").is_some() {
                connection.write(format!("HTTP/1.1 304 Not Modified\r\n{common}\r\n\r\n"));
                continue;
            }
            connection.write(format!("HTTP/1.1 200 OK\r\nContent-Type: text/css\r\nContent-Length: {}\r\n{common}\r\n\r\n", text().len()));
            if request.line.starts_with("GET") {
                connection.write(text());
            }
        }
    });
    let weir = Scratch::with(&format!(
        "compress: true\nupstreams: {{ app: 'http://{server}' }}"
    ))
    .start();
    let mut connection = Connection::open(weir.address);
    let request = get("/").header("Accept-Encoding", "gzip");
    let fields = |answer: Message| {
        [
            "etag",
            "vary",
            "content-encoding",
            "content-length",
            "accept-ranges",
        ]
        .map(|name| answer.all(name).join(", "))
    };
    let compressed = ["W/\"v1\"", "Cookie, Accept-Encoding", "gzip", "", ""];
    assert_eq!(
        fields(connection.send(&request.clone().method("HEAD"))),
        compressed
    );
    assert_eq!(fields(connection.send(&request)), compressed);
    let unchanged = connection.send(&request.header("If-None-Match", "W/\"v1\""));
    assert_eq!(unchanged.status, 304);
    assert_eq!(
        fields(unchanged)[..3],
        ["W/\"v1\"", "Cookie, Accept-Encoding", ""]
    );
    assert_eq!(connection.send(&get("/")).header("etag"), Some("\"v1\""));
}

#[test]
fn nothing_is_held_back_from_an_answer_that_comes_in_parts() {
    // It sends the rest only when it is asked for something else.
    let (sender, receiver) = std::sync::mpsc::channel::<()>();
    let receiver = parking_lot::Mutex::new(receiver);
    let server = scripted(move |socket| {
        let mut connection = Connection::over(socket);
        let length: usize = connection.message()?.header("x-first")?.parse().ok()?;
        let head = "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n";
        connection.write(
            [
                format!("{head}{length:x}\r\n").as_bytes(),
                &text()[..length],
                b"\r\n",
            ]
            .concat(),
        );
        receiver.lock().recv().ok()?;
        connection.write_chunk(b"end").write_chunk(b"");
        Some(())
    });
    let weir = Scratch::with(&format!(
        "compress: true\nupstreams: {{ app: 'http://{server}' }}"
    ))
    .start();
    for (length, coding) in [(10, None), (5_000, Some("gzip"))] {
        let mut connection = Connection::open(weir.address);
        connection.write(
            get("/")
                .header("Accept-Encoding", "gzip")
                .header("X-First", length)
                .bytes(),
        );
        assert_eq!(
            connection.head().unwrap().header("content-encoding"),
            coding
        );
        let mut decoder = flate2::write::GzDecoder::new(Vec::new());
        while decoder.get_ref().len() < length {
            let chunk = connection.chunk().unwrap();
            match coding {
                Some(_) => decoder
                    .write_all(&chunk)
                    .and_then(|()| decoder.flush())
                    .unwrap(),
                None => decoder.get_mut().extend(chunk),
            }
        }
        assert!(decoder.get_ref()[..] == text()[..length]);
        sender.send(()).unwrap();
    }
}
