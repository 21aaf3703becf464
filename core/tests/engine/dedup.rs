//! Only a consumer's own success suppresses a message.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::adapter::{Link, Profile, Source};
use steadfast::dedup::{Action, Answer, IdPart, Key, MemoryStore, Request, Store, StoreFuture};
use steadfast::testing::{MemoryBroker, TestMessage, store_contract};
use steadfast::{Batch, Consumer, Dedup, Downstream, Error, Failure, Handler, Message, decode};
use tokio::time::{Instant, sleep, timeout};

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
            assert_eq!(rig.finish(second, secs(2)).await.calls.len(), 2);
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

/// A store at the end of a wire, which can be down.
#[derive(Clone)]
struct Remote {
    down: Range<Instant>,
    hangs: bool,
    store: MemoryStore,
    batches: Arc<AtomicUsize>,
}

impl Remote {
    fn new(down: Range<Instant>, hangs: bool) -> Self {
        Self { down, hangs, store: MemoryStore::default(), batches: Arc::default() }
    }

    fn healthy() -> Self {
        Self::new(Instant::now()..Instant::now(), false)
    }
}

impl Store for Remote {
    fn lanes(&self) -> usize {
        2
    }

    fn apply<'a>(&'a self, requests: &'a [Request]) -> StoreFuture<'a, Vec<Answer>> {
        Box::pin(async move {
            assert!(requests.is_sorted_by(|a, b| a.key < b.key));
            self.batches.fetch_add(1, Relaxed);
            sleep(ms(5)).await;
            match self.down.contains(&Instant::now()) {
                true if self.hangs => std::future::pending().await,
                true => Err("refused".into()),
                false => self.store.apply(requests).await,
            }
        })
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_fails_or_hangs_pauses_consumption_and_costs_nothing() {
    for (hangs, others) in [(false, false), (true, false), (false, true)] {
        let rig = Rig::new(Mode::Keyed);
        rig.publish(with_id("order"));
        let dedup = Dedup::header("id").store(Remote::new(rig.began..rig.began + secs(600), hangs));
        let downstream = Downstream::new("payments").timeout(ms(100));
        let running = rig.start(rig.consumer().retry(hasty()).downstream(downstream).dedup(dedup), fail_bad);
        // Messages with no id succeed all the while, which would convict one that failed.
        rig.trickle(ms(200), secs(if others { 500 } else { 0 }), 10);
        rig.until(secs(500)).await;
        let monitor = running.monitor.clone();
        assert!((others || running.is_paused()) && monitor.status().problems.contains_key("dedup"), "hangs: {hangs}");
        let evidence = rig.finish(running, secs(200)).await;
        assert!(evidence.calls.iter().all(|call| call.attempt == 1) && evidence.dead_letters.is_empty());
        assert!(monitor.status().problems.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_down_does_not_start_the_age_of_a_message() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.publish(with_id("order"));
        let dedup = Dedup::header("id").store(Remote::new(rig.began..rig.began + secs(60), false));
        let running = rig.start(rig.consumer().retry(hasty().max_age(secs(5))).dedup(dedup), fail_bad);
        let evidence = rig.finish(running, secs(100)).await;
        assert_eq!((evidence.calls.len(), evidence.dead_letters.len()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_completion_that_fails_is_sent_again_and_the_handler_is_not() {
    let rig = Rig::new(Mode::Keyed);
    ["original", "duplicate"].into_iter().for_each(|name| rig.broker.publish(with_id(name).key("a")));
    let store = Remote::new(rig.began + ms(50)..rig.began + secs(3600), false);
    let running = rig.start(rig.consumer().dedup(Dedup::header("id").store(store)), |_| succeed_after(ms(100)));
    rig.until(secs(100)).await;
    rig.broker.disconnect();
    assert!(rig.drains_within(secs(3600)).await);
    assert_eq!((running.stop().await.unwrap().duplicates, rig.history.calls().len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_lease_lasts_as_long_as_its_call_and_a_stop_leaves_every_mark_stored() {
    let store = Remote::healthy();
    let [slow, other] = [(); 2].map(|()| Rig::new(Mode::Queue));
    let start = |rig: &Rig| {
        rig.publish(with_id("order"));
        let consumer = rig.consumer().downstream(Downstream::new("d").timeout(secs(900)));
        rig.start(consumer.dedup(Dedup::header("id").store(store.clone())), |_| succeed_after(secs(600)))
    };
    let first = start(&slow);
    sleep(secs(1)).await;
    let second = start(&other);
    slow.finish(first, secs(601)).await;
    assert!(other.drains_within(secs(1)).await);
    assert_eq!((second.stop().await.unwrap().duplicates, other.history.calls().len()), (1, 0));
}

/// A source that fails for good after this long.
struct Doomed(MemoryBroker, Duration);

impl Source for Doomed {
    type Record = <MemoryBroker as Source>::Record;

    fn profile(&self, consumer: &str) -> Result<Profile, Error> {
        self.0.profile(consumer)
    }

    async fn run(self, link: Link<Self::Record>) -> Result<(), Error> {
        timeout(self.1, self.0.run(link)).await.map_err(|_| Error::setting("source", "is gone"))?
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_that_fails_leaves_every_mark_stored() {
    let rig = Rig::new(Mode::Queue);
    rig.publish(with_id("order"));
    let store = Remote::new(rig.began + ms(50)..rig.began + secs(2), false);
    let consumer = Consumer::new("billing", Doomed(rig.broker.clone(), secs(1)));
    let runner = consumer.dedup(Dedup::header("id").store(store.clone())).raw(|_| succeed_after(ms(100)));
    assert!(runner.run_until(std::future::pending::<()>()).await.is_err());
    let ask = [Request { key: Key::new("billing", b"1"), token: 0, action: Action::Release }];
    assert_eq!(store.store.apply(&ask).await.unwrap(), [Answer::Done(None)]);
}

#[tokio::test(start_paused = true)]
async fn a_header_does_not_replace_the_message_id() {
    let rig = Rig::new(Mode::Queue);
    // The property comes first among a record's headers.
    for id in ["1", "2"] {
        rig.publish(TestMessage::new(id).header("message-id", id).header("message-id", "forwarded"));
    }
    let running = rig.start(rig.consumer().dedup(Dedup::of([IdPart::MessageId])), fail_bad);
    assert!(rig.drains_within(secs(1)).await);
    assert_eq!(running.stop().await.unwrap().succeeded, 2);
}

#[tokio::test(start_paused = true)]
async fn a_crash_frees_its_ids_when_their_leases_end() {
    let (rig, store) = (Rig::new(Mode::Queue), Remote::healthy());
    rig.publish(with_id("order"));
    let consumer = || rig.consumer().dedup(Dedup::header("id").store(store.clone()).lease(secs(4)));
    let first = rig.start(consumer(), |_| std::future::pending());
    sleep(ms(100)).await;
    first.crash().await;
    rig.finish(rig.start(consumer(), fail_bad), secs(5)).await;
    assert!(rig.starts_of("order")[1] >= secs(4));
}

#[tokio::test(start_paused = true)]
async fn claims_and_completions_share_their_round_trips() {
    let (rig, store) = (Rig::new(Mode::Queue), Remote::healthy());
    rig.burst("ok", 6400);
    let running = rig.start(rig.consumer().dedup(Dedup::of([IdPart::Key]).store(store.clone())), |_| async { Ok(()) });
    rig.finish(running, secs(10)).await;
    assert!(store.batches.load(Relaxed) <= 420, "{:?} batches", store.batches);
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_is_handed_the_result_and_its_hook_can_fail() {
    for batches in [false, true] {
        let rig = Rig::new(Mode::Queue);
        ["original", "duplicate"].into_iter().for_each(|name| rig.broker.publish(with_id(name)));
        let heard = Arc::new(Mutex::new(Vec::new()));
        let hears = Arc::clone(&heard);
        let dedup = Dedup::header("id").store(Remote::healthy()).on_duplicate(async move |message, result| {
            hears.lock().push(result);
            if message.attempt() == 1 { error() } else { Ok(()) }
        });
        let answer = |message: &Message| {
            assert!(message.set_result(vec![0; 65_537]).is_err());
            Ok(message.set_result(message.payload())?)
        };
        let handler = match batches {
            false => Handler::raw(async move |message| answer(&message)),
            true => Handler::batch(decode::raw, Batch::default(), async move |all| all.iter().try_for_each(answer)),
        };
        let stats = rig.consumer().dedup(dedup).handler(handler).run_until(rig.broker.drained()).await.unwrap();
        assert_eq!((stats.succeeded, stats.duplicates), (1, 1));
        assert_eq!(*heard.lock(), [Some(b"original".to_vec()), Some(b"original".to_vec())]);
    }
}

#[tokio::test(start_paused = true)]
async fn parts_of_an_id_never_run_together_and_any_bytes_will_do() {
    let rig = Rig::new(Mode::Partitioned);
    let huge = vec![0xFF; 1 << 20];
    let tenants: [(&[u8], &str); 7] =
        [(b"ab", "c"), (b"a", "bc"), (&huge, "1"), (&huge[1..], "1"), (b"", "1"), (b"", "1"), (b"ab", "c")];
    for (tenant, id) in tenants {
        rig.broker.publish(TestMessage::new(format!(r#"{{"order": {{"id": "{id}"}}}}"#)).header("tenant", tenant));
    }
    let dedup = Dedup::of([IdPart::Header("tenant".into()), IdPart::Field("order.id".into())]);
    let stats = rig.consumer().dedup(dedup).raw(fail_bad).run_until(rig.broker.drained()).await.unwrap();
    assert_eq!((stats.succeeded, stats.duplicates), (6, 1));
}

#[tokio::test(start_paused = true)]
async fn a_position_drops_a_redelivery_but_not_another_record_at_the_same_offset() {
    let dedup = Dedup::of([IdPart::Position]);
    for (payload, duplicates) in [("first", 0), ("first", 1), ("after the topic was made anew", 0)] {
        let rig = Rig::new(Mode::Keyed);
        rig.publish(TestMessage::new(payload));
        let stats = rig.consumer().dedup(dedup.clone()).raw(fail_bad).run_until(rig.broker.drained()).await.unwrap();
        assert_eq!(stats.duplicates, duplicates);
    }
}

#[tokio::test(start_paused = true)]
async fn the_contract_passes_the_memory_store_and_fails_one_that_is_not_shared() {
    let store = MemoryStore::default();
    store_contract::check(&store, &store.clone()).await.unwrap();
    assert!(store_contract::check(&store, &MemoryStore::default()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_crashed_holders_lease_starts_no_deadline() {
    let (rig, store) = (Rig::new(Mode::Queue), Remote::healthy());
    rig.publish(with_id("order"));
    let consumer = || rig.consumer().retry(hasty().max_age(secs(3))).dedup(Dedup::header("id").store(store.clone()));
    let first = rig.start(consumer(), |_| std::future::pending());
    sleep(ms(100)).await;
    first.crash().await;
    assert_eq!(rig.finish(rig.start(consumer(), fail_bad), secs(31)).await.dead_letters, []);
}

#[tokio::test(start_paused = true)]
async fn a_stop_that_cannot_store_its_marks_says_so_in_time() {
    let rig = Rig::new(Mode::Queue);
    rig.publish(with_id("order"));
    let store = Remote::new(rig.began + ms(50)..rig.began + secs(3600), true);
    let running = rig.start(rig.consumer().dedup(Dedup::header("id").store(store)), |_| succeed_after(ms(100)));
    rig.until(secs(1)).await;
    let error = running.stop().await.unwrap_err().to_string();
    assert!(error.contains("did not record 1") && rig.began.elapsed() < secs(6), "{error}");
}
