//! The Redis store, on real servers.
#![allow(clippy::unwrap_used, clippy::panic, reason = "these are tests")]

mod cluster;
mod outages;
mod security;
mod server;
mod urls;

use std::ops::Range;
use std::time::Duration;

use steadfast::dedup::Answer::{Busy, Done, Granted};
use steadfast::dedup::{Action, Answer, Key, Request, Store};
use steadfast::testing::store_contract;
use steadfast_stores::Redis;

use self::server::{Server, until, variable};

const LONG: Duration = Duration::from_secs(600);
const HOLD: Action = Action::Hold(LONG);
const COMPLETE: Action = Action::Complete { ttl: LONG, result: None };
/// What docs/stores.md says that a user needs.
const PERMISSIONS: &str = "~steadfast:* +eval +evalsha +mget +set +del +select +asking +cluster|slots +info";

fn store(url: &str) -> Redis {
    Redis::new(url).unwrap()
}

fn batch(ids: Range<u32>, token: u64, action: Action) -> Vec<Request> {
    ids.map(|id| Request { key: Key(u128::from(id).to_be_bytes()), token, action: action.clone() }).collect()
}

async fn expect(store: &Redis, ids: Range<u32>, token: u64, action: Action, answer: Answer) {
    assert_eq!(store.apply(&batch(ids.clone(), token, action)).await.unwrap(), vec![answer; ids.len()]);
}

/// An empty batch must fail too, or the consumer would take the store for a healthy one.
async fn expect_failure(store: &Redis, words: &str) -> String {
    let error = store.apply(&[]).await.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
    error
}

#[tokio::test]
async fn it_keeps_the_contract() {
    let url = variable("STEADFAST_TEST_REDIS");
    store_contract::check(&store(&url), &store(&url)).await.unwrap();
}

#[tokio::test]
async fn format_1_is_read_and_written() {
    let server = Server::start("").await;
    let store = store(&server.url());
    let result = |bytes: &[u8]| Action::Complete { ttl: LONG, result: Some(bytes.into()) };
    for (id, key, value, action, answer) in [
        (10, "steadfast:0000000000000000000000000000000a", "1h00000000000000ff", HOLD, Busy),
        (11, "steadfast:0000000000000000000000000000000b", "1d", COMPLETE, Done(None)),
        (12, "steadfast:0000000000000000000000000000000c", "1r", result(b""), Done(Some(Vec::new()))),
        (13, "steadfast:0000000000000000000000000000000d", "1rpaid", result(b"paid"), Done(Some(b"paid".into()))),
    ] {
        expect(&store, id..id + 1, 255, action, Granted).await;
        assert_eq!(server.get::<String>(&format!("GET {key}")), value);
        assert!((500..=600).contains(&server.get::<i64>(&format!("TTL {key}"))));
        expect(&store, id..id + 1, 1, HOLD, answer).await;
    }
}

#[tokio::test]
async fn an_unknown_value_is_an_error_and_is_left_alone() {
    let server = Server::start("").await;
    let (store, key) = (store(&server.url()), "steadfast:00000000000000000000000000000001");
    for write in [format!("SET {key} 2d"), format!("SET {key} "), format!("HSET {key} format 2")] {
        server.run("FLUSHALL");
        server.run(&write);
        let before: Vec<u8> = server.get(&format!("DUMP {key}"));
        for action in [HOLD, COMPLETE] {
            let error = store.apply(&batch(1..2, 1, action)).await.unwrap_err().to_string();
            assert!(error.contains(&format!("has an unknown value at {key}")), "{error}");
        }
        _ = store.apply(&batch(1..2, 1, Action::Release)).await;
        assert_eq!(server.get::<Vec<u8>>(&format!("DUMP {key}")), before);
    }
}

#[tokio::test]
async fn prefixes_and_databases_keep_ids_apart() {
    let server = Server::start("").await;
    let url = server.url();
    for store in [store(&url), store(&format!("{url}/3")), store(&format!("{url}?prefix=a%20b:"))] {
        expect(&store, 1..5, 1, COMPLETE, Granted).await;
    }
    expect(&store(&url).prefix("a b:"), 1..5, 1, HOLD, Done(None)).await;
    expect_failure(&store(&format!("{url}/99")), "has no database 99").await;
}

#[tokio::test]
async fn a_batch_is_one_script_with_one_write_for_each_request() {
    let server = Server::start("").await;
    let store = store(&server.url());
    expect(&store, 0..1, 1, Action::Release, Granted).await;
    server.run("CONFIG RESETSTAT");
    expect(&store, 0..100, 1, HOLD, Granted).await;
    expect(&store, 0..100, 1, COMPLETE, Granted).await;
    expect(&store, 0..100, 2, HOLD, Done(None)).await;
    let calls = ["evalsha", "eval", "mget", "set"].map(|name| server.count(&format!("cmdstat_{name}:calls=")));
    assert_eq!(calls, [3, 0, 3, 200]);
}

#[tokio::test]
async fn a_policy_that_evicts_is_warned_of_once() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let _logging =
        tracing::subscriber::set_default(tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish());
    let server = Server::start("").await;
    let store = store(&server.url());
    for (limit, policy, warnings) in
        [("1gb", "noeviction", 0), ("0", "allkeys-lru", 0), ("1gb", "volatile-lru", 1), ("1gb", "volatile-lru", 1)]
    {
        server.run(&format!("CONFIG SET maxmemory {limit} maxmemory-policy {policy}"));
        server.run("CLIENT KILL TYPE normal");
        store.apply(&[]).await.unwrap();
        assert_eq!(std::fs::read_to_string(&log).unwrap().matches("Redis evicts dedup ids").count(), warnings);
    }
}
