//! Only a consumer's own success suppresses a message.

use steadfast::dedup::{Claim, Key, MemoryStore, Store, StoreFuture};
use steadfast::testing::TestMessage;
use steadfast::{Dedup, Failure};
use tokio::time::{Duration, Instant, sleep};

use crate::rig::*;

fn with_id(payload: &str) -> TestMessage {
    TestMessage::new(payload).header("id", "1")
}

fn sharing(store: &MemoryStore) -> Dedup {
    Dedup::header("id").store(store.clone())
}

#[tokio::test(start_paused = true)]
async fn a_failure_or_a_crash_after_the_claim_does_not_mark_the_id() {
    for mode in MODES {
        for crash in [false, true] {
            let (rig, store) = (Rig::new(mode), MemoryStore::default());
            rig.publish(with_id("order"));
            let first = rig.start(rig.consumer().dedup(sharing(&store)), move |_| async move {
                if crash { std::future::pending().await } else { error() }
            });
            sleep(ms(100)).await;
            first.crash().await;
            let second = rig.start(rig.consumer().dedup(sharing(&store)), |_| async { Ok(()) });
            assert_eq!(rig.finish(second, secs(if crash { 36 } else { 2 })).await.calls.len(), 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_waits_for_the_original_and_runs_only_if_that_fails() {
    for mode in MODES {
        for original_succeeds in [true, false] {
            let rig = Rig::new(mode);
            rig.broker.publish(with_id("original"));
            rig.broker.publish(with_id("duplicate"));
            let running = rig.start(rig.consumer().dedup(Dedup::header("id")), move |message| async move {
                sleep(secs(5)).await;
                if original_succeeds || message.payload() == b"duplicate" { Ok(()) } else { Err(Failure::reject("no")) }
            });
            rig.until(secs(4)).await;
            assert_eq!((running.stats().duplicates, rig.history.calls().len()), (0, 1));
            assert!(rig.drains_within(secs(7)).await);
            let stats = running.stop().await.unwrap();
            assert_eq!((stats.succeeded, stats.duplicates), (1, u64::from(original_succeeds)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn another_consumers_success_suppresses_no_retry_or_redrive() {
    let store = MemoryStore::default();
    let (audit, billing) = (Rig::new(Mode::Queue), Rig::new(Mode::Queue));
    audit.publish(with_id("order"));
    let running = audit.start(audit.consumer_named("audit").dedup(sharing(&store)), |_| async { Ok(()) });
    audit.finish(running, secs(1)).await;

    let history = billing.history.clone();
    let running = billing.start(billing.consumer().dedup(sharing(&store)), move |_| async move {
        match history.calls().len() {
            1 => Err(Failure::retry_after(secs(1))),
            2 => Err(Failure::reject("no")),
            _ => Ok(()),
        }
    });
    for calls in [2, 3, 3] {
        billing.publish(with_id("order"));
        assert!(billing.drains_within(secs(2)).await);
        assert_eq!(billing.history.calls().len(), calls);
    }
    assert_eq!(running.stop().await.unwrap().duplicates, 1);
}

#[tokio::test(start_paused = true)]
async fn messages_without_an_id_are_never_merged() {
    let rig = Rig::new(Mode::Unordered);
    rig.burst("ok", 3);
    ["a", "b"].into_iter().for_each(|name| rig.publish(TestMessage::new(name).header("id", "")));
    let running = rig.start(rig.consumer().dedup(Dedup::header("id")), fail_bad);
    assert_eq!(rig.finish(running, secs(1)).await.calls.len(), 5);
}

struct Unwell {
    until: Instant,
    hangs: bool,
    store: MemoryStore,
}

impl Store for Unwell {
    fn claim<'a>(&'a self, key: Key<'a>, lease: Duration) -> StoreFuture<'a, Claim> {
        match Instant::now() < self.until {
            true if self.hangs => Box::pin(std::future::pending()),
            true => Box::pin(async { Err("refused".into()) }),
            false => self.store.claim(key, lease),
        }
    }

    fn complete<'a>(&'a self, key: Key<'a>, token: u64, ttl: Duration) -> StoreFuture<'a, ()> {
        self.store.complete(key, token, ttl)
    }

    fn release<'a>(&'a self, key: Key<'a>, token: u64) -> StoreFuture<'a, ()> {
        self.store.release(key, token)
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_fails_or_hangs_pauses_consumption_and_costs_nothing() {
    for hangs in [false, true] {
        let rig = Rig::new(Mode::Keyed);
        rig.publish(with_id("order"));
        let dedup =
            Dedup::header("id").store(Unwell { until: rig.began + secs(600), hangs, store: MemoryStore::default() });
        let running = rig.start(rig.consumer().retry(hasty()).dedup(dedup), fail_bad);
        rig.until(secs(500)).await;
        assert!(running.is_paused(), "hangs: {hangs}");
        let evidence = rig.finish(running, secs(200)).await;
        assert_eq!((evidence.calls.len(), evidence.calls[0].attempt), (1, 1));
    }
}
