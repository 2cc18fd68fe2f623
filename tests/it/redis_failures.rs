//! Redis failing under traffic: a single server, Sentinel and Cluster.

use std::sync::atomic::Ordering::SeqCst;

use crate::support::*;

const FALLBACK: &str = "weir_store_fallback";

/// A route for each failure policy, and one that takes the background traffic.
const POLICIES: &str = "limits:
  local: { key: ip, rate: 3/h, when: { path: /local } }
  fewer: { key: ip, rate: 3/h, when: { path: /fewer }, on_store_error: { rate: 1/h } }
  open: { key: ip, rate: 3/h, when: { path: /open }, on_store_error: open }
  closed: { key: ip, rate: 3/h, when: { path: /closed }, on_store_error: closed }
  traffic: { key: global, rate: 100000/s, when: { path: /traffic } }";

fn pair(redis: &str) -> [Weir; 2] {
    let backend = Backend::start();
    [(); 2].map(|()| {
        Weir::start(
            &backend,
            &format!("redis: {{ {redis}, timeout: 1s }}\n{POLICIES}"),
        )
    })
}

/// Polls with a new client each time, until two instances share one's allowance.
#[track_caller]
fn await_sharing(instances: &[Weir; 2]) {
    until("the limit is shared", || {
        let request = get("/local").client(fastrand::usize(100..60_000));
        instances
            .iter()
            .map(|weir| weir.admitted(&request, 3))
            .sum::<usize>()
            == 3
    });
}

fn with_traffic(weir: &Weir, during: impl FnOnce()) {
    let statuses = under_traffic(|(): &mut ()| weir.status(&get("/traffic")), during);
    assert_eq!(count(&statuses, 200), statuses.len());
}

#[test]
fn each_policy_holds_while_redis_is_frozen_or_dead_and_sharing_resumes() {
    let mut redis = Redis::start("save ''", &[]);
    let instances = pair(&format!("url: '{}'", redis.url()));
    let weir = &instances[0];
    with_traffic(weir, || {
        for (outage, signal) in [Signal::SIGSTOP, Signal::SIGKILL].into_iter().enumerate() {
            await_sharing(&instances);
            redis.process.signal(signal);
            weir.await_metric(FALLBACK, 1);
            let admitted = |path| weir.admitted(&get(path).client(outage), 50);
            assert_eq!(
                ["/local", "/fewer", "/open", "/closed"].map(admitted),
                [3, 1, 50, 0]
            );
            let closed = weir.send(&get("/closed"));
            assert_eq!(
                (
                    closed.status,
                    closed.retry_after(),
                    get("/readyz").to(weir.admin()).status
                ),
                (503, 1, 200)
            );
            assert!(
                weir.metric("weir_store_errors_total") <= 8 * (outage as u64 + 1),
                "a few requests waited, and then none"
            );
            if signal == Signal::SIGSTOP {
                redis.process.signal(Signal::SIGCONT)
            } else {
                redis.restart()
            }
            weir.await_metric(FALLBACK, 0);
        }
        await_sharing(&instances);
    });
    assert_eq!(
        ["Redis is unavailable", "Redis is back"].map(|text| weir.log().matches(text).count()),
        [2, 2]
    );
}

#[test]
fn weir_starts_while_redis_is_down_and_its_blocks_outlive_an_empty_redis() {
    let mut redis = Redis::start("save ''", &[]);
    redis.process.signal(Signal::SIGKILL);
    let instances = pair(&format!("url: '{}'", redis.url()));
    assert_eq!(instances[0].admitted(&get("/local"), 9), 3);
    instances[0].ctl("block --ip 10.0.7.1 --for 1h").ok();
    redis.restart();
    await_sharing(&instances);
    instances[1].await_block("10.0.7.1");
    assert_eq!(instances[1].status(&get("/").client(7)), 403);
    redis.query::<()>("FLUSHALL");
    until("the block is back in Redis", || {
        redis.query::<usize>("HLEN weir:1:{board}:records") == 1
    });
}

#[test]
fn sentinel_is_followed_to_each_new_primary() {
    let settings = "save ''\nrepl-diskless-sync-delay 0";
    let first = Redis::start(settings, &[]);
    let second = Redis::start(
        &format!("{settings}\nreplicaof 127.0.0.1 {}", first.port),
        &[],
    );
    let follows = |replica: &Redis| {
        until("the replica follows", || {
            replica
                .query::<String>("INFO replication")
                .contains("master_link_status:up")
        })
    };
    follows(&second);
    let monitor = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 3000",
        first.port
    );
    let sentinel = Redis::start(&monitor, &["--sentinel"]);
    let instances = pair(&format!(
        "sentinel: {{ master: main, urls: ['redis://127.0.0.1:{}', '{}'] }}",
        free_port(),
        sentinel.url()
    ));
    with_traffic(&instances[0], || {
        await_sharing(&instances);
        assert_eq!(instances[0].admitted(&get("/closed"), 2), 2);
        // Replication is asynchronous, and a failover loses what has not arrived.
        let offset = |redis: &Redis| {
            redis
                .query::<redis::InfoDict>("INFO replication")
                .get::<u64>("master_repl_offset")
                .unwrap()
        };
        let written = offset(&first);
        until("the replica has the count", || offset(&second) >= written);
        until("Sentinel knows the replica", || {
            format!(
                "{:?}",
                sentinel.query::<redis::Value>("SENTINEL REPLICAS main")
            )
            .contains("\"ok\"")
        });

        let mut watcher = redis::Client::open(first.url())
            .unwrap()
            .get_connection()
            .unwrap();
        let mut stat = |name| {
            redis::cmd("INFO")
                .query::<redis::InfoDict>(&mut watcher)
                .unwrap()
                .get::<u64>(name)
                .unwrap()
        };
        let (polls, connections) = (stat("keyspace_misses"), stat("total_connections_received"));
        until("a while has passed", || {
            stat("keyspace_misses") > polls + 24
        });
        assert!(
            stat("total_connections_received") <= connections + 2,
            "following Sentinel opens no connections"
        );

        // The primary becomes a replica.
        sentinel.query::<()>("SENTINEL FAILOVER main");
        instances
            .iter()
            .for_each(|weir| weir.await_log("new primary", 1));
        await_sharing(&instances);
        assert_eq!(
            instances[1].admitted(&get("/closed"), 9),
            1,
            "the count was replicated"
        );
        follows(&first);

        second.process.signal(Signal::SIGKILL);
        until("Sentinel has failed over", || {
            sentinel
                .query::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main")
                .1
                == first.port
        });
        await_sharing(&instances);
    });
}

#[test]
fn a_primary_that_becomes_a_replica_is_an_outage_until_it_takes_writes_again() {
    let redis = Redis::start("save ''", &[]);
    let instances = pair(&format!("url: '{}'", redis.url()));
    with_traffic(&instances[0], || {
        redis.query::<()>(&format!("REPLICAOF 127.0.0.1 {}", free_port()));
        instances[0].await_metric(FALLBACK, 1);
        redis.query::<()>("REPLICAOF NO ONE");
        await_sharing(&instances);
    });
}

fn cluster() -> [Redis; 2] {
    let buses = [free_port(), free_port()];
    let nodes = buses.map(|bus| {
        Redis::start(
            &format!("save ''\ncluster-enabled yes\ncluster-port {bus}"),
            &[],
        )
    });
    for (index, slots) in ["0 8191", "8192 16383"].into_iter().enumerate() {
        nodes[index].query::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        nodes[index].query::<()>(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
    }
    nodes[0].query::<()>(&format!(
        "CLUSTER MEET 127.0.0.1 {} {}",
        nodes[1].port, buses[1]
    ));
    until("the cluster is whole", || {
        nodes.iter().all(|node| {
            node.query::<String>("CLUSTER INFO")
                .contains("cluster_state:ok")
        })
    });
    nodes
}

#[test]
fn a_cluster_spreads_keys_and_a_refusal_gives_the_other_slots_back() {
    let nodes = cluster();
    for algorithm in [
        "token_bucket",
        "sliding_log",
        "sliding_window",
        "fixed_window",
    ] {
        let policy = format!(
            "redis: {{ cluster: '{}', timeout: 10s }}
limits: {{ all: {{ key: global, rate: 100/366d, algorithm: {algorithm} }}, per-ip: {{ key: ip, rate: 2/day, algorithm: {algorithm} }}, slots: {{ key: host, concurrency: 1 }} }}",
            nodes[0].url()
        );
        let (weir, _) = serve(&policy);
        assert_eq!(
            (0..60)
                .map(|client| weir.admitted(&get("/").client(client), 3))
                .sum::<usize>(),
            100,
            "{algorithm}"
        );
    }
    assert!(nodes.iter().all(|node| node.query::<usize>("DBSIZE") > 40));
}

#[test]
fn a_slot_that_moves_keeps_its_counts() {
    let nodes = cluster();
    let instances = pair(&format!(
        "cluster: ['{}', '{}']",
        nodes[0].url(),
        nodes[1].url()
    ));
    with_traffic(&instances[0], || {
        assert_eq!(instances[0].admitted(&get("/closed"), 2), 2);
        let ids = nodes
            .each_ref()
            .map(|node| node.query::<String>("CLUSTER MYID"));
        let keys = [0, 1].map(|index| {
            nodes[index]
                .query::<Vec<String>>("KEYS *")
                .into_iter()
                .map(move |key| (index, key))
        });
        let slots: std::collections::BTreeSet<(usize, u16)> = keys
            .into_iter()
            .flatten()
            .map(|(index, key)| (index, nodes[index].query(&format!("CLUSTER KEYSLOT {key}"))))
            .collect();
        for (from, slot) in slots {
            let (source, target) = (&nodes[from], &nodes[1 - from]);
            target.query::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", ids[from]));
            source.query::<()>(&format!(
                "CLUSTER SETSLOT {slot} MIGRATING {}",
                ids[1 - from]
            ));
            let closed = &instances[1].api("why?ip=127.0.0.1")["limits"][1];
            assert_eq!(
                (&closed["limit"], &closed["used"]),
                (&"closed".into(), &2.into()),
                "while it moves"
            );
            for key in source.query::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 100")) {
                source.query::<()>(&format!(
                    "MIGRATE 127.0.0.1 {} {key} 0 5000 REPLACE",
                    target.port
                ));
            }
            [target, source].iter().for_each(|node| {
                node.query::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", ids[1 - from]))
            });
        }
        await_sharing(&instances);
        assert_eq!(instances[1].admitted(&get("/closed"), 9), 1);
    });
}

#[test]
fn past_the_cap_on_calls_in_flight_the_answer_is_503() {
    let redis = Redis::start("save ''", &[]);
    let limits = "limits: { l: { key: ip, rate: 3/h } }";
    let (weir, backend) = serve(&format!(
        "redis: {{ url: '{}', timeout: 1min }}\n{limits}",
        redis.url()
    ));
    let outcome = |word| format!("weir_requests_total{{outcome=\"{word}\",route=\"default\"}}");
    redis.process.signal(Signal::SIGSTOP);
    let connections = [(); 21].map(|()| Http2::open(weir.address, None));
    let _calls: Vec<_> = connections
        .iter()
        .flat_map(|http2| (0..200).map(|_| http2.start(&get("/"))))
        .collect();
    weir.await_metric(&outcome("unavailable"), 4_200 - 4_096);
    let full = weir.send(&get("/"));
    assert_eq!((full.status, full.retry_after()), (503, 1));
    assert_eq!(
        full.json()["detail"],
        "the gateway is at its cap on calls in flight to Redis"
    );

    redis.process.signal(Signal::SIGCONT);
    weir.await_metric(&outcome("refused"), 4_096 - 3);
    assert_eq!(
        (
            weir.status(&get("/").client(1)),
            weir.metric("weir_store_errors_total")
        ),
        (200, 0)
    );
    backend.await_count(4);
}

#[test]
fn a_full_redis_is_an_outage_however_few_the_requests() {
    let redis = Redis::start("save ''", &[]);
    let [weir, _] = pair(&format!("url: '{}'", redis.url()));
    redis.query::<()>("CONFIG SET maxmemory 1");
    let polls = || {
        redis
            .query::<redis::InfoDict>("INFO stats")
            .get::<u64>("keyspace_misses")
            .unwrap()
    };
    for _ in 0..3 {
        // Plain commands still work, and some come between each two requests.
        let before = polls();
        until("the board has been polled", || polls() >= before + 4);
        assert_eq!(weir.status(&get("/closed")), 503);
    }
    assert_eq!(weir.metric(FALLBACK), 1);
    weir.await_log("OOM", 1);
}

#[test]
fn a_call_whose_reply_is_lost_takes_one_slot() {
    use std::io::{Read, Write};
    let (redis, relay) = (
        Redis::start("save ''", &[]),
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let policy = format!(
        "redis: {{ url: 'redis://{}', timeout: 10s }}",
        relay.local_addr().unwrap()
    );
    let (port, cut) = (
        redis.port,
        std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false)),
    );
    let has_cut = cut.clone();
    std::thread::spawn(move || {
        for mut near in relay.incoming().flatten() {
            let (mut far, has_cut) = (
                std::net::TcpStream::connect(("127.0.0.1", port)).unwrap(),
                has_cut.clone(),
            );
            let (mut from, mut to) = (near.try_clone().unwrap(), far.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            std::thread::spawn(move || {
                let mut bytes = [0; 4_096];
                while let Ok(read @ 1..) = far.read(&mut bytes) {
                    // A reply of four numbers is that of a take.
                    let is_take = bytes[..read].windows(5).any(|reply| reply == b"*4\r\n:");
                    if (is_take && !has_cut.swap(true, SeqCst))
                        || near.write_all(&bytes[..read]).is_err()
                    {
                        break;
                    }
                }
                near.shutdown(std::net::Shutdown::Both)
            });
        }
    });
    let (weir, _) = serve(&format!(
        "{policy}\nlimits: {{ l: {{ key: ip, concurrency: 1, on_store_error: closed }} }}"
    ));
    assert_eq!((weir.admitted(&get("/"), 2), cut.load(SeqCst)), (2, true));
}
