//! `max_body` and `buffer_body`.

use crate::assert_has;
use crate::support::*;

fn bytes(length: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(|| random.u8(..))
        .take(length)
        .collect()
}

/// Sends the head of an upload of `length` bytes, and the first `sent` of them.
fn begin(weir: &Weir, client: usize, length: usize, sent: usize) -> Connection {
    let mut connection = Connection::open(weir.address);
    connection.write(
        post("/", &bytes(length)[..sent])
            .client(client)
            .header("Content-Length", length)
            .bytes(),
    );
    connection
}

/// The sizes of the files with no name that the gateway has open.
fn spilled(weir: &Weir) -> Vec<u64> {
    let open = std::fs::read_dir(format!("/proc/{}/fd", weir.process.0.id()))
        .unwrap()
        .flatten();
    let is_unnamed = |path: &std::path::PathBuf| {
        path.read_link()
            .is_ok_and(|to| to.to_string_lossy().ends_with("(deleted)"))
    };
    open.map(|entry| entry.path())
        .filter(is_unnamed)
        .filter_map(|path| Some(path.metadata().ok()?.len()))
        .collect()
}

#[test]
fn a_body_over_the_cap_gets_413_by_its_length_or_by_counting() {
    for buffering in ["", "buffer_body: true\n"] {
        let (weir, backend) = serve(&format!(
            "{buffering}max_body: 1KiB\nroutes: [{{ path: /any, max_body: off }}, {{ path: /* }}]"
        ));
        assert_eq!(
            [1_024, 1_025].map(|length| weir.status(&post("/", bytes(length)))),
            [200, 413]
        );
        assert_eq!(weir.status(&post("/any", bytes(100_000))), 200);
        let mut connection = Connection::open(weir.address);
        connection.write(post("/", "").header("Transfer-Encoding", "chunked").bytes());
        connection
            .write_chunk(&bytes(1_000))
            .write_chunk(&bytes(1_000))
            .write_chunk(b"");
        assert_eq!(connection.message().unwrap().status, 413);
        assert_eq!(
            Http2::open(weir.address, None)
                .send(&post("/", bytes(2_000)))
                .status,
            413
        );
        let expecting = post("/", "")
            .header("Content-Length", 5_000)
            .header("Expect", "100-continue");
        assert_eq!(weir.status(&expecting), 413);
        assert_eq!(backend.count(), 2);
    }
}

#[test]
fn fifty_slow_uploads_leave_one_worker_free() {
    let (weir, backend) = serve(
        "max_body: 1MiB\nbuffer_body: true\nupstreams: { app: { servers: 'BACKEND', max_in_flight: 1 } }\n\
         limits: { worker: { key: global, concurrency: 1, wait: 30s } }",
    );
    let mut slow: Vec<_> = (0..50)
        .map(|client| begin(&weir, client, 300_000, 200_000))
        .collect();
    until("they are on disk", || spilled(&weir).len() == 50);
    assert_eq!(backend.connections(), 0);
    assert_eq!(weir.admitted(&get("/"), 5), 5);

    // Half of them leave, and the others go on across a reload.
    slow.truncate(25);
    weir.reload("max_body: 2MiB\nbuffer_body: true");
    let whole = bytes(300_000);
    for connection in &mut slow {
        assert!(connection.write(&whole[200_000..]).message().unwrap().body == whole);
    }
    assert_eq!(backend.count(), 30);
    until("the disk is free", || spilled(&weir).is_empty());
}

#[test]
fn a_buffered_body_goes_whole_with_its_length_over_any_protocol_and_through_an_upgrade() {
    let redis = Redis::start("save ''", &[]);
    let (weir, backend) = serve(&format!(
        "max_body: 4MiB\nbuffer_body: true\nredis: {{ url: '{}', timeout: 5s }}\nlimits: {{ few: {{ key: ip, rate: 3/h }} }}",
        redis.url()
    ));
    let whole = bytes(3_000_000);
    assert!(
        Http2::open(weir.address, None)
            .send(&post("/", &whole))
            .body
            == whole
    );
    let mut connection = Connection::open(weir.address);
    connection.write(
        post("/", "")
            .header("Transfer-Encoding", "chunked")
            .header("Expect", "100-continue")
            .bytes(),
    );
    assert_eq!(connection.head().unwrap().status, 100);
    connection.write_chunk(&whole[..100_000]);
    let _successor = weir.upgrade();
    connection.write_chunk(&whole[100_000..]).write_chunk(b"");
    assert!(connection.message().unwrap().body == whole);
    assert_eq!(backend.last().header("content-length"), Some("3000000"));
    assert_eq!(weir.admitted(&post("/", "x"), 3), 1);
}

#[test]
fn at_the_cap_on_disk_the_heaviest_client_gives_way() {
    let (weir, _backend) = serve("max_body: 1MiB\nbuffer_body: true\nmax_spilled: 1MiB");
    let mut heavy = begin(&weir, 1, 1_000_000, 950_000);
    until("it is on disk", || {
        spilled(&weir).iter().sum::<u64>() > 850_000
    });
    assert_eq!(weir.status(&post("/", bytes(300_000)).client(2)), 200);
    assert_eq!(heavy.message().unwrap().status, 503);
    assert_eq!(weir.api("status")["caps_reached"]["spilled"], 1);
}

#[test]
fn a_full_disk_gives_503_and_loses_nothing_else() {
    let files = Scratch::new().preloading(
        "#include <errno.h>\nlong pwrite64(int file, const void *bytes, unsigned long count, long at) { errno = ENOSPC; return -1; }",
    );
    let backend = Backend::start();
    let weir = files.serve(&backend, "max_body: 1MiB\nbuffer_body: true");
    assert_eq!(
        begin(&weir, 1, 200_000, 140_000).message().unwrap().status,
        503
    );
    assert_eq!(weir.status(&post("/", bytes(60_000))), 200);
    assert_eq!(backend.count(), 1);
    weir.await_log("No space left", 1);
    assert_has!(weir.log(), "cannot keep an upload in");
}

#[test]
fn a_crowd_of_uploads_on_a_stalled_disk_holds_eight_threads_and_no_other_request() {
    let files = Scratch::new();
    let disk_is_back = files.path("disk-is-back");
    let files = files.preloading(&format!(
        "#include <sys/syscall.h>\n#include <unistd.h>
        long pwrite64(int file, const void *bytes, unsigned long count, long at) {{
            while (access({disk_is_back:?}, F_OK)) usleep(1000);
            return syscall(SYS_pwrite64, file, bytes, count, at);
        }}"
    ));
    let backend = Backend::start();
    let weir = files.serve(&backend, "max_body: 1MiB\nbuffer_body: true");
    let before = weir.process.threads().count();

    let mut crowd: Vec<_> = (0..60)
        .map(|client| begin(&weir, client, 100_000, 90_000))
        .collect();
    until("eight have a file", || spilled(&weir).len() >= 8);
    assert_eq!(weir.admitted(&post("/", "small"), 5), 5);

    // Half of them leave while they wait for their turn.
    crowd.truncate(30);
    std::fs::write(disk_is_back, "").unwrap();
    let whole = bytes(100_000);
    for connection in &mut crowd {
        assert!(connection.write(&whole[90_000..]).message().unwrap().body == whole);
    }
    let after = weir.process.threads().count();
    assert!(after <= before + 8, "{before} threads became {after}");
    until("the disk is free", || spilled(&weir).is_empty());
}

#[test]
fn a_websocket_is_neither_buffered_nor_capped() {
    let (weir, _backend) = serve("max_body: 10\nbuffer_body: true");
    let mut connection = Connection::open(weir.address);
    connection.write(
        get("/")
            .header("Upgrade", "websocket")
            .header("Connection", "Upgrade")
            .bytes(),
    );
    assert_eq!(connection.head().unwrap().status, 101);
    assert_eq!(
        connection.write(bytes(1_000)).exactly(1_000),
        Some(bytes(1_000))
    );
}
