//! Moving a group to Steadfast from a plain consumer, and back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::{ClientConfig, Message as _};
use steadfast::testing::guarantees;
use steadfast::{Consumer, Failure, Message, Phase};
use steadfast_kafka::Kafka;
use steadfast_tests::{Broker, CONSUMER, KafkaFixture, eventually};
use tokio::time::sleep;

use super::Scene;
use crate::scene::{Running, ms, number, numbered};

/// The loop that a team has before Steadfast, with librdkafka's eager assignment.
struct Plain {
    seen: Arc<Mutex<BTreeSet<u32>>>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Plain {
    fn start(KafkaFixture { brokers, topic, group, .. }: &KafkaFixture) -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", brokers).set("group.id", group).set("auto.offset.reset", "earliest");
        let consumer: BaseConsumer = config.set("heartbeat.interval.ms", "200").create().unwrap();
        consumer.subscribe(&[topic]).unwrap();
        let (seen, stop) = (Arc::<Mutex<BTreeSet<u32>>>::default(), Arc::new(AtomicBool::new(false)));
        let (noted, stopped) = (Arc::clone(&seen), Arc::clone(&stop));
        let thread = std::thread::spawn(move || {
            while !stopped.load(SeqCst) {
                if let Some(Ok(record)) = consumer.poll(ms(50)) {
                    noted.lock().insert(number(record.payload().unwrap()));
                }
            }
        });
        Self { seen, stop, thread }
    }

    async fn until_seen(&self, numbers: impl IntoIterator<Item = u32>) {
        let numbers = BTreeSet::from_iter(numbers);
        eventually("the plain consumer has its records", async || self.seen.lock().is_superset(&numbers)).await;
    }

    async fn stop(self) -> BTreeSet<u32> {
        self.stop.store(true, SeqCst);
        tokio::task::spawn_blocking(move || self.thread.join().unwrap()).await.unwrap();
        self.seen.lock().clone()
    }
}

fn succeeded(scene: &Scene) -> BTreeSet<u32> {
    scene.history.calls().iter().filter(|call| call.succeeded).map(|call| number(&call.message.payload)).collect()
}

/// Leaves the messages of every other key waiting in the retry topic for a few seconds.
async fn strand(scene: &Scene) {
    scene.publish(numbered(0..100, 10)).await;
    let running = scene.start(scene.consumer(), async |message: Message| match number(message.payload()) % 2 {
        0 => Ok(()),
        _ => Err(Failure::retry_after(ms(6000))),
    });
    eventually("the commit has passed them", async || scene.broker.committed().await == 100).await;
    assert_eq!(running.stop().await.succeeded, 50);
}

async fn ends_by_itself(running: Running) {
    eventually("the drain ends", async || running.monitor.status().phase == Phase::Stopped).await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_existing_group_carries_on_from_its_offsets() {
    let scene = Scene::new().await;
    scene.broker.publish(&numbered(0..100, 100)).await;
    let plain = Plain::start(&scene.broker);
    plain.until_seen(0..100).await;
    plain.stop().await;
    scene.publish(numbered(100..200, 100)).await;
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    eventually("all is committed", async || scene.broker.committed().await == 200).await;
    running.stop().await;
    assert_eq!(succeeded(&scene), (100..200).collect());
}

#[tokio::test(flavor = "multi_thread")]
async fn in_place_retry_shares_a_group_with_a_plain_consumer_and_strands_nothing() {
    let scene = Scene::new().await;
    let plain = Plain::start(&scene.broker);
    let source = scene.broker.source().in_place().property("partition.assignment.strategy", "range");
    let running = scene.start(Consumer::new(CONSUMER, source), async |message: Message| {
        if number(message.payload()).is_multiple_of(10) { Err(Failure::retry_after(ms(3_600_000))) } else { Ok(()) }
    });
    let mut published = 0;
    eventually("both have work", async || {
        let (before, seen) = (running.monitor.status().stats, plain.seen.lock().len());
        published += 100;
        scene.publish(numbered(published - 100..published, u32::MAX)).await;
        sleep(ms(500)).await;
        let after = running.monitor.status().stats;
        after.deferred > before.deferred && after.succeeded > before.succeeded && plain.seen.lock().len() > seen
    })
    .await;
    running.stop().await;

    let done = succeeded(&scene);
    plain.until_seen((0..published).filter(|number| !done.contains(number))).await;
    plain.stop().await;
    let has_topic = |reader: &BaseConsumer, topic: &str| {
        reader.fetch_metadata(Some(topic), ms(30_000)).unwrap().topics()[0].error().is_none()
    };
    assert!(!scene.broker.inspect(&scene.broker.retry_topic(), has_topic).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn in_place_retry_finishes_what_is_already_in_the_retry_topic() {
    let scene = Scene::new().await;
    strand(&scene).await;
    scene.publish(numbered(100..120, 10)).await;
    let running = scene.start(Consumer::new(CONSUMER, scene.broker.source().in_place()), async |_| Ok(()));
    scene.until_successes(120).await;
    running.stop().await;
    scene.flush().await;
    let evidence = scene.evidence().await;
    guarantees::key_order(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drain_finishes_the_retries_on_time_and_leaves_new_records_to_the_old_consumer() {
    let scene = Scene::new().await;
    strand(&scene).await;
    scene.broker.publish(&numbered(100..200, 10)).await;
    ends_by_itself(scene.start(Consumer::new(CONSUMER, scene.broker.source().drain()), async |_| Ok(()))).await;
    assert_eq!(succeeded(&scene), (0..100).collect());
    let evidence = scene.evidence().await;
    guarantees::key_order(&evidence).unwrap();
    guarantees::on_time(&evidence, |_| ms(6000)..ms(60_000)).unwrap();

    let plain = Plain::start(&scene.broker);
    plain.until_seen(100..200).await;
    assert_eq!(plain.stop().await, (100..200).collect());
    let calls = scene.history.calls().len();
    ends_by_itself(scene.start(Consumer::new(CONSUMER, scene.broker.source().drain()), async |_| Ok(()))).await;
    assert_eq!(scene.history.calls().len(), calls, "the log was left empty");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drain_does_not_claim_to_be_done_beside_another_member_or_when_stopped() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..40, 40)).await;
    let member = scene.start(scene.consumer(), async |_| Ok(()));
    scene.until_successes(40).await;
    let start = |source: Kafka| scene.start(Consumer::new(CONSUMER, source.drain()), async |_| Ok(()));
    let [stopped, patient] = [start(scene.broker.source()), start(scene.broker.source())];
    for drain in [&stopped, &patient] {
        drain.until("health says why it waits", |status| status.problems.contains_key("drain")).await;
    }
    let error = stopped.try_stop().await.unwrap_err().to_string();
    assert!(error.contains("retries may still wait"), "{error}");
    member.stop().await;
    ends_by_itself(patient).await;
}
