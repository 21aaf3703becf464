//! A real cluster of three primaries.

use super::*;

async fn node() -> Server {
    let cluster = "cluster-enabled yes\nbind-source-addr 127.0.0.1";
    Server::start(&format!("{cluster}\nrepl-diskless-sync-delay 0\nuser app on >secret {PERMISSIONS}")).await
}

/// Any beyond the first three have no slots.
async fn cluster(size: usize) -> Vec<Server> {
    let mut nodes: Vec<Server> = Vec::new();
    for place in 0..size {
        let node = node().await;
        node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", place + 1));
        if let Some(slots) = ["0 5460", "5461 10922", "10923 16383"].get(place) {
            node.run(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        }
        for other in &nodes {
            node.run(&format!("CLUSTER MEET 127.0.0.1 {} {}", other.port.number, other.bus_port.number));
        }
        nodes.push(node);
    }
    let ids = Vec::from_iter(nodes.iter().map(id));
    let is_ready = |node: &Server| {
        let known: String = node.get("CLUSTER NODES");
        node.get::<String>("CLUSTER INFO").contains("cluster_state:ok") && ids.iter().all(|id| known.contains(id))
    };
    until("the cluster formed", async || nodes.iter().all(is_ready)).await;
    nodes
}

fn id(node: &Server) -> String {
    node.get("CLUSTER MYID")
}

fn store_by(seeds: &str) -> Redis {
    store(&format!("redis://app:secret@{seeds}"))
}

fn redirections(nodes: &[Server], kind: &str) -> u64 {
    nodes.iter().map(|node| node.count(&format!("errorstat_{kind}:count="))).sum()
}

#[tokio::test]
async fn it_keeps_the_contract_and_sends_each_key_straight_to_its_node() {
    let (nodes, dead) = (cluster(3).await, server::Port::reserve());
    let first = store(&nodes[0].tls_url("app:secret", 0));
    let second = store_by(&format!("127.0.0.1:{},{}", dead.number, nodes[2].address()));
    store_contract::check(&first, &second).await.unwrap();
    for prefix in ["steadfast:{tag}", "steadfast:{}{tag}", "steadfast:}{"] {
        expect(&first.clone().prefix(prefix), 0..20, 1, COMPLETE, Granted).await;
    }
    assert_eq!(redirections(&nodes, "MOVED"), 0);
    let sizes = Vec::from_iter(nodes.iter().map(|node| node.get::<u32>("DBSIZE")));
    assert!(sizes.iter().all(|&size| size > sizes.iter().sum::<u32>() / 4), "{sizes:?}");

    for node in &nodes {
        node.run("CONFIG SET maxmemory 1");
        expect_failure(&second, &format!("{} refused (OOM", node.address())).await;
        node.run("CONFIG SET maxmemory 0");
    }
    nodes[0].run("ACL SETUSER app -cluster|slots");
    expect_failure(&store_by(&nodes[0].address()), "allow this user +cluster|slots").await;
}

/// As a proxy for shards does, this node hides its layout, but refuses a call with keys of several slots.
#[tokio::test]
async fn it_keeps_the_contract_on_shards_that_pass_for_one_server() {
    let node = node().await;
    node.run("CLUSTER ADDSLOTSRANGE 0 16383");
    node.run("ACL SETUSER app -cluster|slots");
    until("the node was ready", async || node.get::<String>("CLUSTER INFO").contains("cluster_state:ok")).await;
    let store = store_by(&node.address());
    store_contract::check(&store, &store).await.unwrap();
    assert_eq!(redirections(&[node], "CROSSSLOT"), 1);
}

#[tokio::test]
async fn it_follows_a_slot_that_is_being_moved() {
    let nodes = cluster(3).await;
    let (from, to) = (&nodes[0], &nodes[1]);
    let (store, slot) = (store_by(&from.address()).prefix("steadfast:{b}"), from.get::<u16>("CLUSTER KEYSLOT b"));
    let move_keys = |count: usize| {
        let keys = from.get::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} {count}")).join(" ");
        from.run(&format!("MIGRATE 127.0.0.1 {}  0 30000 KEYS {keys}", to.port.number));
    };
    expect(&store, 0..20, 1, COMPLETE, Granted).await;
    expect(&store, 20..40, 1, HOLD, Granted).await;
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    move_keys(25);
    expect(&store, 0..20, 2, HOLD, Done(None)).await;
    expect(&store, 20..40, 2, HOLD, Busy).await;
    expect(&store, 20..60, 1, COMPLETE, Granted).await;
    assert!(redirections(&nodes, "ASK") > 0);

    move_keys(100);
    for node in [to, from, &nodes[2]] {
        node.run(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
    }
    for _ in 0..2 {
        expect(&store, 0..60, 2, HOLD, Done(None)).await;
        assert_eq!(redirections(&nodes, "MOVED"), 60);
    }
}

#[tokio::test]
async fn it_finds_the_successor_of_the_only_node_that_it_was_given() {
    let mut nodes = cluster(4).await;
    let store = store_by(&nodes[0].address());
    nodes[3].run(&format!("CLUSTER REPLICATE {}", id(&nodes[0])));
    expect(&store, 0..100, 1, COMPLETE, Granted).await;
    // By INFO, which a replica answers even while it loads.
    until("the replica caught up", async || nodes[3].count("db0:keys=") == nodes[0].count("db0:keys=")).await;
    until("it had loaded", async || nodes[3].get::<String>("INFO").contains("master_link_status:up")).await;
    nodes[0].kill();
    expect_failure(&store, &format!("{} cannot be reached", nodes[0].address())).await;
    nodes[3].run("CLUSTER FAILOVER TAKEOVER");
    until("the store recovered", async || store.apply(&batch(0..100, 2, HOLD)).await.is_ok()).await;
    expect(&store, 0..100, 2, HOLD, Done(None)).await;
}
