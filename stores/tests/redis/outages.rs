//! One server that restarts, fills up, steps down or falls silent.

use std::sync::{Arc, Mutex};

use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{Consumer, Dedup, Message};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::*;

#[tokio::test]
async fn a_consumer_pauses_for_a_restart_and_runs_no_handler_twice() {
    let mut server = Server::start("appendonly yes\nappendfsync always").await;
    let broker = MemoryBroker::queue();
    let publish = |ids: Range<u8>| ids.for_each(|id| broker.publish(TestMessage::new([id]).header("id", [id])));
    let calls = Arc::new(Mutex::new(Vec::new()));
    let (open_gate, gate) = watch::channel(false);
    let record = calls.clone();
    let dedup = Dedup::header("id").store(store(&server.url())).lease(LONG);
    let runner = Consumer::new("billing", broker.clone()).dedup(dedup).raw(move |message: Message| {
        let (record, mut gate) = (record.clone(), gate.clone());
        async move {
            let id = message.payload()[0];
            record.lock().unwrap().push((id, message.attempt()));
            gate.wait_for(|&is_open| is_open || id < 20).await?;
            Ok(())
        }
    });
    let (monitor, call_count) = (runner.monitor(), || calls.lock().unwrap().len());
    let story = async {
        publish(0..24);
        until("four calls were in progress", async || call_count() == 24 && monitor.status().stats.succeeded == 20)
            .await;
        server.kill();
        open_gate.send_replace(true);
        publish(0..40);
        let problem = || monitor.status().problems.get("dedup").cloned().unwrap_or_default();
        until("the outage showed", async || problem().contains("cannot be reached")).await;
        sleep(Duration::from_millis(700)).await;
        assert_eq!(call_count(), 24);
        server.launch().await;
        timeout(Duration::from_secs(60), broker.drained()).await.unwrap();
        assert_eq!(problem(), "");
    };
    let stats = runner.run_until(story).await.unwrap();
    calls.lock().unwrap().sort_unstable();
    assert_eq!(*calls.lock().unwrap(), Vec::from_iter((0..40).map(|id| (id, 1))));
    assert_eq!((stats.succeeded, stats.duplicates, stats.failed, stats.dead_lettered), (40, 24, 0, 0));
}

#[tokio::test]
async fn a_flushed_script_or_a_closed_connection_fails_no_batch() {
    let server = Server::start("").await;
    let store = store(&server.url());
    expect(&store, 0..10, 1, COMPLETE, Granted).await;
    for upset in ["SCRIPT FLUSH", "CLIENT KILL TYPE normal"] {
        server.run(upset);
        expect(&store, 0..10, 2, HOLD, Done(None)).await;
    }
}

#[tokio::test]
async fn a_full_server_is_an_error_until_it_has_room() {
    let server = Server::start("maxmemory 1").await;
    let store = store(&server.url());
    expect_failure(&store, "raise its `maxmemory`").await;
    server.run("CONFIG SET maxmemory 0");
    expect(&store, 0..10, 1, COMPLETE, Granted).await;
}

#[tokio::test]
async fn several_servers_that_are_no_cluster_are_refused() {
    let (first, second) = (Server::start("").await, Server::start("").await);
    expect_failure(&store(&format!("{},{}", first.url(), second.address())), "name one server").await;
}

/// An address that can be moved, as a name in DNS is. A connection stays with the server that it first reached.
struct Proxy {
    url: String,
    target: watch::Sender<String>,
    /// Makes the connections so far carry nothing more, without closing them.
    silence: watch::Sender<()>,
}

impl Proxy {
    async fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let proxy = Self { url, target: watch::Sender::new(server.address()), silence: watch::Sender::new(()) };
        let (target, silence) = (proxy.target.subscribe(), proxy.silence.clone());
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (target, mut silence) = (target.borrow().clone(), silence.subscribe());
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(target).await.unwrap();
                    tokio::select! {
                        biased;
                        _ = silence.changed() => std::future::pending().await,
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                    }
                });
            }
        });
        proxy
    }
}

#[tokio::test]
async fn it_leaves_a_primary_that_has_become_a_replica() {
    let (old, new) = (Server::start("").await, Server::start("").await);
    let proxy = Proxy::to(&old).await;
    let store = store(&proxy.url);
    store.apply(&[]).await.unwrap();
    old.run(&format!("REPLICAOF 127.0.0.1 {}", new.port.number));
    expect_failure(&store, "give the primary's address").await;
    proxy.target.send_replace(new.address());
    expect(&store, 1..11, 1, COMPLETE, Granted).await;
    assert_eq!(new.get::<u32>("DBSIZE"), 10);
}

#[tokio::test]
async fn it_leaves_a_silent_connection_whether_it_or_its_caller_gives_up() {
    let server = Server::start("").await;
    let proxy = Proxy::to(&server).await;
    let store = store(&proxy.url);
    expect(&store, 1..10, 1, COMPLETE, Granted).await;

    proxy.silence.send_replace(());
    timeout(Duration::from_millis(50), store.apply(&batch(10..20, 1, HOLD))).await.unwrap_err();
    expect(&store, 1..10, 2, HOLD, Done(None)).await;

    proxy.silence.send_replace(());
    expect_failure(&store, "gave no answer within 5s").await;
    expect(&store, 1..10, 2, HOLD, Done(None)).await;
}
