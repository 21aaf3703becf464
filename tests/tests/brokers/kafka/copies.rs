//! Retry entries and dead letters are faithful, and their source waits until they are stored.

use std::time::SystemTime;

use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::{Message as _, Timestamp};
use steadfast::{Failure, Message, Order, Retry};
use tokio::time::sleep;

use super::wire::{PRODUCE, Verdict, tap};
use super::*;
use crate::scene::{Running, fail_if, ms, numbered};

/// Or retention would delete a source record with an old timestamp before it is read.
const KEEP_FOR_EVER: Properties = &[("retention.ms", "-1")];

fn header<'a>(record: &'a OwnedMessage, name: &str) -> &'a str {
    let found = record.headers().unwrap().iter().find(|header| header.key == name).unwrap();
    std::str::from_utf8(found.value.unwrap()).unwrap()
}

async fn dead_letters_in_source_order(scene: &Scene) -> Vec<OwnedMessage> {
    let mut letters = scene.broker.records(&scene.broker.dlq_topic()).await;
    letters
        .sort_by_key(|it| ["partition", "offset"].map(|of| header(it, &format!("steadfast-origin-{of}")).to_owned()));
    letters
}

async fn until_problem(running: &Running, text: &str) {
    running.until("health says why", |status| status.problems.values().any(|it| it.contains(text))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nulls_repeated_headers_and_old_timestamps_survive_the_log_and_the_dlq() {
    let scene = Scene::new().await;
    scene.configure(&scene.broker.topic, KEEP_FOR_EVER).await;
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
async fn empty_and_binary_records_and_header_names_that_are_not_text_survive_the_log() {
    const NAME: &[u8] = b"caf\xe9";
    const BODIES: [Option<&[u8]>; 3] = [None, Some(b""), Some(b"\0\xff\xfe")];
    let scene = Scene::new().await;
    for body in BODIES {
        // SAFETY: rdkafka only copies the bytes, and has no other way to send what is not UTF-8.
        let key = unsafe { std::str::from_utf8_unchecked(std::hint::black_box(NAME)) };
        let mut record = FutureRecord::<[u8], [u8]>::to(&scene.broker.topic).partition(0);
        (record.key, record.payload) = (body, body);
        let record = record.headers(OwnedHeaders::new().insert(Header { key, value: body }));
        scene.broker.producer.send(record, Duration::ZERO).await.unwrap();
    }
    let running = scene.start(scene.consumer(), async |_| Err(Failure::retry_after(ms(300))));
    scene.broker.until_committed().await;
    running.stop().await;
    let running = scene.start(scene.consumer(), async |message: Message| {
        let body = BODIES[usize::try_from(message.origin().offset.unwrap()).unwrap()];
        let (payload, headers) = ((!message.is_tombstone()).then(|| message.payload()), message.headers());
        let intact = [message.key(), payload, headers[0].value.as_deref()] == [body; 3] && headers[0].name == NAME;
        Err(Failure::reject(intact.to_string()))
    });
    scene.broker.until_drained().await;
    running.stop().await;

    let letters = dead_letters_in_source_order(&scene).await;
    assert_eq!(letters.len(), BODIES.len());
    for (letter, body) in letters.iter().zip(BODIES) {
        let first = letter.headers().unwrap().get(0);
        assert_eq!([letter.key(), letter.payload(), first.value], [body; 3]);
        assert_eq!((first.key, header(letter, "steadfast-error")), ("caf\u{fffd}", "true"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_do_not_grow_over_hundreds_of_attempts_with_huge_errors() {
    let scene = Scene::new().await;
    scene.publish_to(2, numbered(0..1, 1)).await;
    let retry = Retry::exponential(ms(5)).multiplier(1.0).attempts(200);
    let running = scene.start(scene.consumer().retry(retry), async |_| Err(Failure::retry("é€".repeat(20_000))));
    running.until("it is a dead letter", |status| status.stats.dead_lettered == 1).await;
    running.stop().await;

    // Reading them checks that each of our headers occurs once.
    assert_eq!(scene.broker.dead_letters().await[0].attempts, 200);
    let letter = dead_letters_in_source_order(&scene).await.remove(0);
    assert_eq!(["partition", "offset"].map(|of| header(&letter, &format!("steadfast-origin-{of}"))), ["2", "0"]);
    let size = |record: &OwnedMessage| {
        let headers = record.headers().into_iter().flat_map(Headers::iter);
        record.payload().map_or(0, <[u8]>::len)
            + headers.map(|it| it.key.len() + it.value.unwrap().len()).sum::<usize>()
    };
    assert!(size(&letter) < 2048, "{}", size(&letter));
    let largest_entry = scene.broker.records(&scene.broker.retry_topic()).await.iter().map(size).max().unwrap();
    assert!(largest_entry < 128, "{largest_entry}");
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_of_records_from_the_past_and_the_future_are_stamped_now_and_outlive_retention() {
    const DELAY: Duration = ms(1500);
    const DAY: Properties = &[("retention.ms", "86400000")];
    let scene = Scene::new().await;
    scene.configure(&scene.broker.topic, KEEP_FOR_EVER).await;
    scene.broker.create_topic(&scene.broker.dlq_topic(), 4, DAY).await;
    let now = || Timestamp::from(SystemTime::now()).to_millis().unwrap();
    let began = now();
    // Kafka refuses a record that is more than an hour ahead.
    let stamps = [1, began - 30 * 86_400_000, began + 1_800_000];
    for (partition, stamp) in (0..).zip(stamps) {
        let payload = partition.to_string();
        let record = FutureRecord::<str, _>::to(&scene.broker.topic).partition(partition).timestamp(stamp);
        scene.broker.producer.send(record.payload(&payload), Duration::ZERO).await.unwrap();
    }
    let start = || {
        scene.start(scene.consumer().retry(Retry::exponential(DELAY).jitter(0.0).attempts(2)), async |_| fail_if(true))
    };
    let running = start();
    scene.broker.until_committed().await;
    running.stop().await;
    let running = start();
    scene.broker.until_drained().await;
    running.stop().await;
    scene.configure(&scene.broker.topic, DAY).await;
    let left = |reader: &rdkafka::consumer::BaseConsumer, topic: &str| {
        rdkafka::consumer::Consumer::fetch_watermarks(reader, topic, 1, Duration::from_secs(30)).unwrap()
    };
    eventually("retention has run", async || scene.broker.inspect(&scene.broker.topic, left).await == (1, 1)).await;

    guarantees::on_time(&scene.evidence().await, |_| DELAY..DELAY * 10).unwrap();
    let letters = dead_letters_in_source_order(&scene).await;
    let originals: Vec<i64> =
        letters.iter().map(|it| header(it, "steadfast-origin-timestamp").parse().unwrap()).collect();
    assert_eq!(originals, stamps);
    for copy in letters.iter().chain(&scene.broker.records(&scene.broker.retry_topic()).await) {
        assert!((began..=now()).contains(&copy.timestamp().to_millis().unwrap()));
    }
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
async fn a_retry_that_cannot_be_stored_stays_in_the_source_through_a_restart() {
    let scene = Scene::new().await;
    let retry_topic = scene.broker.retry_topic();
    scene.broker.create_topic(&retry_topic, 1, &[("cleanup.policy", "compact"), ("max.message.bytes", "1000")]).await;
    let large = TestMessage::new((0..5000).map(|_| fastrand::u8(..)).collect::<Vec<_>>());
    scene.publish_to(0, vec![large, TestMessage::new("small")]).await;
    let start = || {
        scene.start(scene.consumer(), async |message: Message| match message.payload() {
            b"small" => Ok(()),
            _ => Err(Failure::retry_after(Duration::from_secs(3600))),
        })
    };
    let running = start();
    until_problem(&running, &retry_topic).await;
    running.try_stop().await.expect_err("the stop must say that something was not stored");
    assert_eq!(scene.broker.committed().await, 0);

    let running = start();
    until_problem(&running, &retry_topic).await;
    scene.configure(&retry_topic, &[("cleanup.policy", "compact"), ("max.message.bytes", "100000")]).await;
    scene.broker.until_committed().await;
    running.stop().await;
    assert_eq!(scene.broker.live_entries().await, [0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_letter_whose_topic_is_gone_stays_in_the_source_until_a_restart_creates_it() {
    let scene = Scene::new().await;
    let start = || scene.start(scene.consumer().grace(ms(500)), async |_| Err(Failure::reject("bad")));
    let running = start();
    scene.broker.watch().settled(1).await;
    scene.delete(&scene.broker.dlq_topic()).await;
    scene.publish(numbered(0..1, 1)).await;
    until_problem(&running, &scene.broker.dlq_topic()).await;
    running.try_stop().await.expect_err("the stop must say that something was not stored");
    assert_eq!(scene.broker.committed().await, 0);

    let running = start();
    scene.broker.until_drained().await;
    running.stop().await;
    guarantees::no_loss(&scene.evidence().await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_whose_answer_was_lost_is_stored_once() {
    let scene = Scene::new().await;
    let writes = std::sync::atomic::AtomicUsize::new(0);
    let (_proxy, source) = tap(&scene.broker, move |api, _| {
        let loses = api == PRODUCE && writes.fetch_add(1, SeqCst).is_multiple_of(2);
        if loses { Verdict::LoseAnswer } else { Verdict::Pass }
    })
    .await;
    scene.publish(numbered(0..1, 1)).await;
    let running = scene.start(consumer(source, &[]).retry(quick_retry().attempts(2)), async |_| fail_if(true));
    scene.broker.until_drained().await;
    running.until("it is a dead letter", |status| status.stats.dead_lettered == 1).await;
    running.stop().await;
    assert_flawless(&scene.evidence().await);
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
