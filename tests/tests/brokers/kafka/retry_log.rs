//! The retry topic through growth, compaction and changes of settings.

use rdkafka::producer::FutureProducer;
use rdkafka::{ClientConfig, Message as _};
use steadfast::{Failure, Message, Retry};

use super::*;
use crate::scene::{fail_if, ms, numbered};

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

    scene.grow(&retry_topic, 7).await;
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    scene.until_successes(40).await;
    running.stop().await;
    scene.flush().await;
    guarantees::clean_handover(&scene.evidence().await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_from_a_wide_source_arrive_in_narrow_topics_and_follow_java_once_those_grow() {
    let mut scene = Scene::new().await;
    let mut java = ClientConfig::new();
    java.set("bootstrap.servers", &scene.broker.brokers).set("partitioner", "murmur2_random");
    scene.grow(&scene.broker.topic, 12).await;
    scene.broker.producer = java.set("enable.idempotence", "true").create::<FutureProducer>().unwrap();
    let (retry_topic, dlq) = (scene.broker.retry_topic(), scene.broker.dlq_topic());
    scene.broker.create_topic(&retry_topic, 3, &[("cleanup.policy", "compact")]).await;
    scene.broker.create_topic(&dlq, 1, &[]).await;
    let put_off = async |published| {
        scene.publish(numbered(published, 60)).await;
        let running = scene.start(scene.consumer(), async |message: Message| match number(message.payload()) {
            0..60 => Err(Failure::reject("bad")),
            _ => Err(Failure::retry_after(ms(1000))),
        });
        scene.broker.until_committed().await;
        running.stop().await;
    };
    put_off(0..120).await;
    assert!(scene.broker.watch().commits().await[11] > 0);
    scene.grow(&retry_topic, 12).await;
    scene.grow(&dlq, 12).await;
    put_off(120..180).await;
    let running = scene.start(scene.consumer(), async |message: Message| match number(message.payload()) {
        60..120 => Ok(()),
        _ => Err(Failure::reject("bad")),
    });
    scene.broker.until_drained().await;
    running.stop().await;

    assert_flawless(&scene.evidence().await);
    let places = async |topic| {
        let records = scene.broker.records(topic).await;
        let mut places: Vec<_> = records.iter().map(|it| (number(it.payload().unwrap()), it.partition())).collect();
        places.retain(|&(n, _)| n >= 120);
        places.sort_unstable();
        places
    };
    assert_eq!(places(&dlq).await, places(&scene.broker.topic).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn compaction_keeps_what_waits_and_revives_nothing() {
    let scene = Scene::new().await;
    let retry_topic = scene.broker.retry_topic();
    let eager = [("cleanup.policy", "compact"), ("segment.ms", "200"), ("min.cleanable.dirty.ratio", "0.01")];
    scene.broker.create_topic(&retry_topic, 1, &eager).await;
    scene.publish_to(0, numbered(0..40, 4)).await;
    let running = scene.start(scene.consumer(), async |message: Message| match number(message.payload()) {
        // Written again and again, which closes segments.
        20..22 => Err(Failure::retry_after(ms(100))),
        n => fail_if(n < 4 && message.attempt() == 1),
    });
    scene.until_successes(30).await;
    eventually("the log is compacted", async || {
        let log = scene.broker.records(&retry_topic).await;
        log.last().is_some_and(|last| last.offset() >= i64::try_from(log.len()).unwrap() + 30)
    })
    .await;
    running.stop().await;
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    scene.broker.until_drained().await;
    running.stop().await;
    assert_flawless(&scene.evidence().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_retries_keep_their_due_times_under_a_new_schedule_that_allows_no_more() {
    const DELAY: Duration = ms(3000);
    let scene = Scene::new().await;
    scene.spread(numbered(0..8, 4)).await;
    let running = scene.start(scene.consumer().retry(Retry::exponential(DELAY).jitter(0.0)), async |_| fail_if(true));
    scene.broker.until_committed().await;
    running.stop().await;
    let stricter = Retry::exponential(Duration::from_secs(3600)).attempts(1);
    let running = scene.start(scene.consumer().retry(stricter), async |_| Ok(()));
    scene.broker.until_drained().await;
    running.stop().await;

    let evidence = scene.evidence().await;
    assert_eq!(evidence.dead_letters, []);
    assert_flawless(&evidence);
    guarantees::on_time(&evidence, |_| DELAY..NEVER).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_start_is_refused_for_a_missing_topic_or_a_retry_topic_that_deletes() {
    let scene = Scene::new().await;
    scene.broker.create_topic(&scene.broker.retry_topic(), 1, &[]).await;
    let missing = Kafka::new(&scene.broker.brokers).topic("no-such-topic");
    for (source, cause) in [(missing, "no-such-topic does not exist"), (scene.broker.source(), "set it to compact")] {
        let runner = Consumer::new(CONSUMER, source).raw(async |_| Ok(()));
        let error = runner.run_until(tokio::time::sleep(Duration::from_secs(30))).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
