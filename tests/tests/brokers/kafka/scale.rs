//! More than the buffer holds: parked retries, hot keys, slow partitions and many partitions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rdkafka::message::Message as _;
use rdkafka::producer::FutureRecord;
use steadfast::testing::{TestMessage, guarantees};
use steadfast::{Breaker, Buffer, Consumer, Downstream, Failure, Message, Order, Retry};
use steadfast_tests::{Broker, CONSUMER, eventually};

use super::Scene;
use crate::scene::{fail_if, ms, number, numbered};

/// A chance run of failures must not pass for an outage, which would refund their attempts.
fn never_down() -> Downstream {
    Downstream::new("d").breaker(Breaker::default().failures(1000))
}

fn small() -> Buffer {
    Buffer::default().messages(200)
}

#[tokio::test(flavor = "multi_thread")]
async fn parked_retries_keep_their_order_attempts_and_due_times_across_a_restart() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..6000, 2000)).await;
    let retry = Retry::exponential(ms(12_000));
    let start = || {
        scene.start(
            scene.consumer().buffer(small()).retry(retry.clone()).downstream(never_down()),
            async |message: Message| {
                fail_if(
                    number(message.payload()) < 2000 && number(message.payload()) % 2 == 1 && message.attempt() == 1,
                )
            },
        )
    };
    let running = start();
    running.until("ten buffers are parked", |status| status.stats.parked > 2000).await;
    running.stop().await;
    let running = start();
    scene.until_successes(6000).await;
    assert_eq!(running.stop().await.parked, 0);
    scene.flush().await;

    let evidence = scene.evidence().await;
    guarantees::key_order(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
    guarantees::faithful_copies(&evidence).unwrap();
    assert_eq!(evidence.calls.iter().filter(|call| !call.succeeded).count(), 1000, "a forgotten attempt fails again");
    guarantees::on_time(&evidence, |call| guarantees::backoff(&retry, call).start..ms(60_000)).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blocked_hot_key_does_not_stall_the_keys_behind_its_backlog() {
    let scene = Scene::new().await;
    let hot = |message: TestMessage| if number(&message.payload) < 5000 { message.key("hot") } else { message };
    scene.publish(numbered(0..5200, 200).into_iter().map(hot).collect()).await;
    let blocked = Arc::new(AtomicBool::new(true));
    let is_blocked = Arc::clone(&blocked);
    let running = scene.start(scene.consumer().buffer(small()), move |message: Message| async move {
        let waits = message.payload() == b"0" && is_blocked.load(SeqCst);
        if waits { Err(Failure::retry_after(ms(1000))) } else { Ok(()) }
    });
    scene.until_successes(200).await;
    eventually("the commit has passed the backlog", async || scene.broker.committed().await == 5200).await;
    assert!(running.monitor.status().stats.buffered <= 200);
    blocked.store(false, SeqCst);
    scene.until_successes(5200).await;
    running.stop().await;
    let evidence = scene.evidence().await;
    guarantees::key_order(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_that_cannot_be_parked_does_not_stall_the_others() {
    for case in ["in place", "partition order", "index full"] {
        let scene = Scene::new().await;
        scene.publish_to(0, numbered(0..3000, 1)).await;
        let consumer = match case {
            "in place" => Consumer::new(CONSUMER, scene.broker.source().in_place()).buffer(small()),
            "partition order" => scene.consumer().order(Order::Partition).buffer(small()),
            _ => scene.consumer().buffer(small().parked(500)),
        };
        let blocked = Arc::new(AtomicBool::new(true));
        let is_blocked = Arc::clone(&blocked);
        let running = scene.start(consumer, move |message: Message| async move {
            let waits = message.payload() == b"0" && is_blocked.load(SeqCst);
            if waits { Err(Failure::retry_after(ms(500))) } else { Ok(()) }
        });
        running.until("it has had time to fill the buffer", |status| status.stats.deferred > 2).await;
        scene.publish_to(1, numbered(3000..6000, 3000)).await;
        scene.until_successes(3000).await;
        assert!(running.monitor.status().stats.received < 4000, "{case}");
        blocked.store(false, SeqCst);
        scene.until_successes(6000).await;
        running.stop().await;
        let calls = scene.history.calls();
        let hot = calls.iter().filter(|call| call.succeeded).map(|call| number(&call.message.payload));
        assert!(hot.filter(|&number| number < 3000).eq(0..3000), "{case}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_entry_that_a_late_write_moved_is_found_again() {
    let scene = Scene::new().await;
    let (log, eager) = (scene.broker.retry_topic(), [("cleanup.policy", "compact")]);
    scene.broker.create_topic(&log, 1, &eager).await;
    scene.publish(numbered(0..400, 400)).await;
    let waits = Arc::new(AtomicBool::new(true));
    let must_wait = Arc::clone(&waits);
    let running = scene.start(scene.consumer().buffer(small()), move |_| async move {
        if must_wait.load(SeqCst) { Err(Failure::retry_after(ms(20_000))) } else { Ok(()) }
    });
    running.until("they are parked", |status| status.stats.deferred == 400 && status.stats.parked > 300).await;
    eventually("all are in the log", async || scene.broker.committed().await == 400).await;
    waits.store(false, SeqCst);

    for entry in scene.broker.records(&log).await {
        let again = FutureRecord::to(&log).key(entry.key().unwrap()).payload(entry.payload().unwrap());
        scene.broker.producer.send_result(again).unwrap();
    }
    let quick = [("cleanup.policy", "compact"), ("segment.ms", "100"), ("min.cleanable.dirty.ratio", "0.01")];
    scene.configure(&log, &quick).await;
    eventually("the first writes are compacted away", async || {
        let roll = FutureRecord::to(&log).key("roll").payload("");
        scene.broker.producer.send(roll, Duration::ZERO).await.unwrap();
        scene.broker.records(&log).await[0].offset() >= 400
    })
    .await;
    eventually("all have run", async || guarantees::no_loss(&scene.evidence().await).is_ok()).await;
    assert!(running.stop().await.received > 400, "the log was read again");
}

#[tokio::test(flavor = "multi_thread")]
async fn five_hundred_partitions_retry_and_change_hands() {
    // Creating them keeps the broker from all else for a while.
    let scene = Scene::alone().await;
    scene.grow(&scene.broker.topic, 500).await;
    scene.publish(numbered(0..10_000, 2500)).await;
    let start = || {
        scene.start(
            scene.consumer().retry(Retry::exponential(ms(5000))).downstream(never_down()),
            async |message: Message| {
                fail_if(
                    number(message.payload()) < 2500 && number(message.payload()) % 4 == 1 && message.attempt() == 1,
                )
            },
        )
    };
    let first = start();
    first.until("the retries wait", |status| status.stats.retried >= 625).await;
    let second = start();
    second.until("it has taken some over", |status| status.stats.received > 0).await;
    first.stop().await;
    scene.until_successes(10_000).await;
    second.stop().await;
    assert_eq!(scene.broker.committed().await, 10_000);
    let evidence = scene.evidence().await;
    guarantees::key_order(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
}
