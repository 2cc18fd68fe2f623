//! Redis as it is run in earnest: slow, silent, behind one address, or under a certificate for its
//! name.

use crate::login::attempt;
use crate::support::*;

const TWO_KEYS: &str = "limits:
  all: { key: global, rate: 10/h, on_store_error: closed }
  each: { key: ip, rate: 4/h, on_store_error: closed }";

/// A Cluster node that serves `slots`, and its port for other nodes.
fn node(slots: Option<&str>, settings: &str) -> (Redis, u16) {
    let bus = free_port();
    let node = Redis::start(
        &format!("save ''\ncluster-enabled yes\ncluster-port {bus}\n{settings}"),
        &[],
    );
    if let Some(slots) = slots {
        node.query::<()>(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
    }
    (node, bus)
}

fn await_whole(node: &Redis) {
    until("the cluster is whole", || {
        node.query::<String>("CLUSTER INFO")
            .contains("cluster_state:ok")
    });
}

fn admitted_of_five_clients(weir: &Weir) -> usize {
    (0..5)
        .map(|client| weir.admitted(&get("/").client(client), 5))
        .sum()
}

#[test]
fn logins_whose_calls_are_run_late_or_not_settled_lock_nobody_out() {
    let redis = Redis::start("save ''", &[]);
    let login = crate::login::policy("per_account_ip: 3/h, remember: false");
    let (weir, backend) = serve(&format!(
        "redis: {{ url: '{}', timeout: 300ms }}\nsecret: 0123456789abcdef\n{login}",
        redis.url()
    ));
    let guess = attempt("pat", "wrong");
    let held = || {
        let keys: Vec<String> = redis.query("KEYS weir:1:{????????????????}:????????????????");
        keys.iter()
            .filter(|key| redis.query::<usize>(&format!("STRLEN {key}")) > 56)
            .count()
    };

    let mut unsettled = Connection::open(weir.address);
    unsettled.write(attempt("pat", "right").header("X-Hold", 1).bytes());
    backend.await_count(1);
    assert!(held() > 0);
    redis.process.signal(Signal::SIGSTOP);
    assert_eq!(weir.status(&attempt("pat", "right")), 200);
    weir.await_metric("weir_store_fallback", 1);
    backend.release();
    assert_eq!(unsettled.message().unwrap().status, 200);

    redis.process.signal(Signal::SIGCONT);
    weir.await_metric("weir_store_fallback", 0);
    until("every hold is given back", || held() == 0);
    assert_eq!([(); 4].map(|()| weir.status(&guess)), [401, 401, 401, 429]);
}

#[test]
fn a_server_that_refuses_scripts_across_slots_is_used_a_slot_at_a_time() {
    let (server, _) = node(Some("0 16383"), "");
    await_whole(&server);
    let (weir, _) = serve(&crate::redis::sharing(&server.url(), TWO_KEYS));
    assert_eq!(
        (
            admitted_of_five_clients(&weir),
            weir.metric("weir_store_errors_total")
        ),
        (10, 0)
    );
}

#[test]
fn a_tls_cluster_whose_nodes_announce_addresses_is_verified_by_its_name() {
    let authority = Authority::new();
    for (name, admitted) in [("localhost", 10), ("other.test", 0)] {
        let (identity, port) = (authority.issue(name), free_port());
        let files = Scratch::new()
            .file("cert", identity.cert)
            .file("key", identity.key)
            .file("ca", authority.pem());
        let [cert, key, ca] =
            ["cert", "key", "ca"].map(|name| files.path(name).display().to_string());
        let (server, _) = node(
            Some("0 16383"),
            &format!(
                "tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}\ntls-auth-clients no
tls-cluster yes\ncluster-announce-ip 127.0.0.1"
            ),
        );
        await_whole(&server);
        let policy =
            format!("redis: {{ cluster: 'rediss://localhost:{port}', timeout: 10s }}\n{TWO_KEYS}");
        let weir = Scratch::new()
            .variable("SSL_CERT_FILE", ca)
            .serve(&Backend::start(), &policy);
        assert_eq!(admitted_of_five_clients(&weir), admitted, "{}", weir.log());
    }
}

#[test]
fn a_primary_that_goes_silent_is_replaced_by_its_replica() {
    let settings = "repl-diskless-sync-delay 0\ncluster-node-timeout 60000";
    let nodes = [Some("0 8191"), Some("8192 16383"), None].map(|slots| node(slots, settings));
    let [(silent, _), (other, _), (replica, _)] = &nodes;
    for (node, bus) in &nodes[1..] {
        silent.query::<()>(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port));
    }
    nodes.iter().for_each(|(node, _)| await_whole(node));
    replica.query::<()>(&format!(
        "CLUSTER REPLICATE {}",
        silent.query::<String>("CLUSTER MYID")
    ));
    until("the replica follows", || {
        replica
            .query::<String>("INFO replication")
            .contains("master_link_status:up")
    });
    until("all know of it", || {
        other.query::<String>("CLUSTER NODES").contains("slave")
    });

    let limits = "limits: { each: { key: ip, rate: 10000/h, on_store_error: closed } }";
    let (weir, _) = serve(&format!(
        "redis: {{ cluster: '{}', timeout: 200ms }}\n{limits}",
        silent.url()
    ));
    let serves_every_slot = || (0..12).all(|client| weir.status(&get("/").client(client)) == 200);
    until("every slot is served", serves_every_slot);
    silent.process.signal(Signal::SIGSTOP);
    assert!(!serves_every_slot());
    replica.query::<()>("CLUSTER FAILOVER TAKEOVER");
    until("the replica is used", serves_every_slot);
}
