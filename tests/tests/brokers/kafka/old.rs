//! What only Kafka can get wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rdkafka::admin::{AdminOptions, AlterConfig, NewPartitions, ResourceSpecifier};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::FutureRecord;
use rdkafka::{Message as _, Timestamp};
use steadfast::testing::{TestMessage, guarantees};
use steadfast::{BreakerState, Consumer, Downstream, Failure, Message, Order, Retry};
use steadfast_kafka::Kafka;
use steadfast_tests::{Broker, CONSUMER, KafkaFixture, eventually};
use tokio::time::sleep;

use crate::proxy::Proxy;
use crate::scene::{Running, fail_if, ms, number, numbered, quick_retry};

type Scene = crate::scene::Scene<KafkaFixture>;

async fn scaling_repeats_nothing(property: (&str, &str)) {
    let scene = Scene::new().await;
    let scaling = Arc::new(AtomicBool::new(true));
    let start = || {
        let scaling = Arc::clone(&scaling);
        let consumer = Consumer::new(CONSUMER, scene.broker.source().property(property.0, property.1));
        scene.start(
            consumer.retry(quick_retry()).downstream(Downstream::new("d").concurrency(8)),
            move |message: Message| async move {
                let slow = message.key() == Some(b"hot") && scaling.load(SeqCst);
                sleep(ms(if slow { 200 } else { u64::from(number(message.payload()) % 10) })).await;
                fail_if(number(message.payload()) % 16 == 1 && message.attempt() == 1)
            },
        )
    };
    let mut published = 0;
    let mut keep_busy_until_working = async |member: &Running| {
        eventually("the new member has done some work", async || {
            // A hot key's backlog leaves unfinished offsets below finished ones.
            let skewed = |message: TestMessage| {
                if number(&message.payload).is_multiple_of(4) { message.key("hot") } else { message }
            };
            scene.publish(numbered(published..published + 12, 50).into_iter().map(skewed).collect()).await;
            published += 12;
            member.monitor.status().stats.succeeded >= 100
        })
        .await;
    };
    let mut older = start();
    keep_busy_until_working(&older).await;
    for _ in 0..2 {
        let newer = start();
        keep_busy_until_working(&newer).await;
        std::mem::replace(&mut older, newer).stop().await;
    }
    scaling.store(false, SeqCst);
    scene.until_successes(published as usize).await;
    eventually("the commit reaches the end", async || scene.broker.committed().await == i64::from(published)).await;
    older.stop().await;

    let evidence = scene.evidence().await;
    guarantees::no_loss(&evidence).unwrap();
    guarantees::key_order(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_a_cooperative_group_repeats_nothing() {
    scaling_repeats_nothing(("partition.assignment.strategy", "cooperative-sticky")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_an_eager_group_repeats_nothing() {
    scaling_repeats_nothing(("partition.assignment.strategy", "range")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_a_group_on_the_consumer_protocol_repeats_nothing() {
    scaling_repeats_nothing(("group.protocol", "consumer")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiting_retry_does_not_pin_the_commit_and_ends_in_a_tombstone() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..5, 1)).await;
    let ready = Arc::new(AtomicBool::new(false));
    let is_ready = Arc::clone(&ready);
    let running = scene.start(scene.consumer(), move |_| async move {
        if is_ready.load(SeqCst) { Ok(()) } else { Err(Failure::retry_after(ms(500))) }
    });
    eventually("the commit passes the whole key", async || scene.broker.committed().await == 5).await;
    running.crash().await;

    ready.store(true, SeqCst);
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    scene.until_successes(5).await;
    running.stop().await;
    guarantees::key_order(&scene.evidence().await).unwrap();
    let log = scene.broker.records(&scene.broker.retry_topic()).await;
    let newest: std::collections::HashMap<_, _> = log.iter().map(|record| (record.key(), record.payload())).collect();
    assert_eq!(newest.into_values().collect::<Vec<_>>(), [None; 5]);
}

#[tokio::test(flavor = "multi_thread")]
async fn entries_are_found_in_a_smaller_retry_topic_and_after_it_grows() {
    let scene = Scene::new().await;
    let retry_topic = scene.broker.retry_topic();
    scene.broker.create_topic(&retry_topic, 2, &[("cleanup.policy", "compact")]).await;
    scene.publish(numbered(0..40, 40)).await;
    let running = scene.start(scene.consumer(), async |_| Err(Failure::retry_after(ms(2000))));
    eventually("all are in the log", async || scene.broker.committed().await == 40).await;
    running.stop().await;

    let grown =
        scene.broker.admin.create_partitions([&NewPartitions::new(&retry_topic, 7)], &AdminOptions::new()).await;
    grown.unwrap().remove(0).unwrap();
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    scene.until_successes(40).await;
    running.stop().await;
    scene.flush().await;
    guarantees::clean_handover(&scene.evidence().await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn nulls_repeated_headers_and_old_timestamps_survive_the_log_and_the_dlq() {
    let scene = Scene::new().await;
    let sent = [("twice", Some("1")), ("twice", Some("")), ("null", None), ("steadfast-attempts", Some("50"))];
    let headers = sent.iter().fold(OwnedHeaders::new(), |all, &(key, value)| all.insert(Header { key, value }));
    let record = FutureRecord::<str, str>::to(&scene.broker.topic).partition(3).timestamp(1000).headers(headers);
    scene.broker.producer.send(record, Duration::ZERO).await.unwrap();
    let intact = move |message: &Message| {
        let seen = message.headers();
        let seen = seen.iter().map(|header| (header.name, header.value.as_deref()));
        message.is_tombstone()
            && message.key().is_none()
            && seen.eq(sent.map(|(name, value)| (name.as_bytes(), value.map(str::as_bytes))))
    };
    let consumer = || scene.consumer().retry(Retry::exponential(ms(3000)).attempts(2));
    let running = scene.start(consumer(), async |_| fail_if(true));
    running.until("it has failed", |status| status.stats.retried == 1).await;
    running.stop().await;
    let running =
        scene.start(consumer(), move |message| async move { Err(Failure::reject(intact(&message).to_string())) });
    running.until("it is a dead letter", |status| status.stats.dead_lettered == 1).await;
    running.stop().await;

    let letter = scene.broker.records(&scene.broker.dlq_topic()).await.remove(0);
    assert_eq!((letter.key(), letter.payload()), (None, None));
    assert!(matches!(letter.timestamp(), Timestamp::CreateTime(millis) if millis > 1_000_000));
    let headers = letter.headers().unwrap().iter().filter(|header| header.key != "steadfast-failed-at");
    let headers: Vec<_> =
        headers.map(|it| (it.key, it.value.map(|value| std::str::from_utf8(value).unwrap()))).collect();
    let added = [
        ("steadfast-format", "1"),
        ("steadfast-consumer", CONSUMER),
        ("steadfast-reason", "rejected"),
        ("steadfast-error", "true"),
        ("steadfast-attempts", "2"),
        ("steadfast-origin", &scene.broker.topic),
        ("steadfast-origin-partition", "3"),
        ("steadfast-origin-offset", "0"),
        ("steadfast-origin-timestamp", "1000"),
    ];
    assert_eq!(headers, [&sent[..3], &added.map(|(name, value)| (name, Some(value)))].concat());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_letter_that_cannot_be_stored_holds_the_commit_until_it_can() {
    let scene = Scene::new().await;
    let dlq = scene.broker.dlq_topic();
    scene.broker.create_topic(&dlq, 1, &[("max.message.bytes", "1000")]).await;
    scene.publish(vec![TestMessage::new((0..5000).map(|_| fastrand::u8(..)).collect::<Vec<_>>())]).await;
    let running = scene.start(scene.consumer(), async |_| Err(Failure::reject("bad")));
    running
        .until("health says why", |status| status.problems.values().any(|it| it.contains("max.message.bytes")))
        .await;
    sleep(ms(500)).await;
    assert_eq!(scene.broker.committed().await, 0);

    let repair = AlterConfig::new(ResourceSpecifier::Topic(&dlq)).set("max.message.bytes", "100000");
    scene.broker.admin.alter_configs([&repair], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    running.until("it is stored", |status| status.stats.dead_lettered == 1 && status.problems.is_empty()).await;
    running.stop().await;
    assert_eq!((scene.broker.committed().await, scene.broker.dead_letters().await.len()), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_pause_keeps_the_membership_and_does_not_outlive_a_rebalance() {
    let scene = Scene::new().await;
    let down = Arc::new(AtomicBool::new(true));
    let is_down = Arc::clone(&down);
    let short_leash = [("session.timeout.ms", "6000"), ("max.poll.interval.ms", "6000")];
    let source =
        short_leash.into_iter().fold(scene.broker.source(), |kafka, (name, value)| kafka.property(name, value));
    scene.publish(numbered(0..200, 200)).await;
    let paused = scene.start(Consumer::new(CONSUMER, source), move |_| async move { fail_if(is_down.load(SeqCst)) });
    paused.until("the breaker is open", |status| status.breaker == BreakerState::Open).await;
    sleep(ms(8000)).await;
    assert_eq!(paused.monitor.status().stats.received, 200, "a rebalance would have delivered them again");

    let visitor = scene.start(scene.consumer(), async |_| Ok(()));
    visitor.until("it has taken some over", |status| status.stats.succeeded > 0).await;
    visitor.stop().await;
    down.store(false, SeqCst);
    scene.publish(numbered(200..400, 200)).await;
    scene.until_successes(400).await;
    paused.stop().await;
    guarantees::clean_handover(&scene.evidence().await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_start_is_refused_for_a_missing_topic_or_a_retry_topic_that_deletes() {
    let scene = Scene::new().await;
    scene.broker.create_topic(&scene.broker.retry_topic(), 1, &[]).await;
    let missing = Kafka::new(&scene.broker.brokers).topic("no-such-topic");
    for (source, cause) in [(missing, "no-such-topic does not exist"), (scene.broker.source(), "set it to compact")] {
        let runner = Consumer::new(CONSUMER, source).raw(async |_| Ok(()));
        let error = runner.run_until(sleep(Duration::from_secs(30))).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn an_unreachable_cluster_is_reported_and_does_not_block_a_stop() {
    let scene = Scene::new().await;
    let proxy = Proxy::to(scene.broker.brokers.clone()).await;
    proxy.cut(false);
    let source = Kafka::new(format!("127.0.0.1:{}", proxy.port)).topic(&scene.broker.topic);
    let running = scene.start(Consumer::new(CONSUMER, source), async |_| Ok(()));
    running.until("health says why", |status| status.problems.contains_key("connection")).await;
    assert_eq!(running.stop().await.received, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_of_copies_fits_topics_with_a_small_size_limit() {
    let scene = Scene::new().await;
    let noise = || (0..20_000).map(|_| fastrand::u8(..)).collect::<Vec<_>>();
    scene.publish((0..200).map(|_| TestMessage::new(noise()).key("one partition")).collect()).await;
    let small = AlterConfig::new(ResourceSpecifier::Topic(&scene.broker.topic)).set("max.message.bytes", "30000");
    scene.broker.admin.alter_configs([&small], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    let running = scene.start(scene.consumer().order(Order::None), async |_| Err(Failure::reject("bad")));
    running.until("all are dead letters", |status| status.stats.dead_lettered == 200).await;
    running.stop().await;
}
