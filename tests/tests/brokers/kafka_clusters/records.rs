use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::Message as _;
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use steadfast::Failure;
use steadfast_tests::{Broker, eventually};

use super::{Scene, consumer};
use crate::scene::{ms, number};

const TIMEOUT: Duration = Duration::from_secs(30);

fn producer(scene: &Scene, name: &str, value: &str) -> FutureProducer {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", &scene.broker.brokers).set("message.max.bytes", "100000000");
    config.set(name, value).create().unwrap()
}

async fn produce(scene: &Scene, producer: &FutureProducer, payload: &[u8]) {
    let record = FutureRecord::<str, _>::to(&scene.broker.topic).partition(0).payload(payload);
    producer.send(record, Duration::ZERO).await.unwrap();
}

/// Sends one record through the retry log, a restart and the DLQ.
async fn copy_whole(scene: &Scene, source: steadfast_kafka::Kafka, payload: &[u8]) {
    let running = scene.start(consumer(source.clone()), async |_| Err(Failure::retry_after(ms(300))));
    eventually("it is in the retry log", async || scene.broker.committed().await == 1).await;
    running.stop().await;
    let running = scene.start(consumer(source), async |_| Err(Failure::reject("bad")));
    running.until("it is a dead letter", |status| status.stats.dead_lettered == 1).await;
    running.stop().await;
    let letter = scene.broker.records(&scene.broker.dlq_topic()).await.remove(0);
    assert!(letter.payload() == Some(payload), "the payload has changed");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_codec_is_read_and_written() {
    // Too large for any of the topics unless it is compressed.
    let payload = b"steadfast ".repeat(500_000);
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        let scene = Scene::new().await;
        produce(&scene, &producer(&scene, "compression.type", codec), &payload).await;
        copy_whole(&scene, scene.broker.source().property("compression.type", codec), &payload).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_largest_record_of_a_source_fits_its_copies() {
    let mut scene = Scene::new().await;
    scene.broker.admin.delete_topics(&[&scene.broker.topic], &Default::default()).await.unwrap();
    scene.broker.topic += "-large";
    scene.broker.create_topic(&scene.broker.topic, 1, &[("max.message.bytes", "3000000")]).await;
    let payload: Vec<_> = (0..2_999_900).map(|_| fastrand::u8(..)).collect();
    produce(&scene, &scene.broker.producer, &payload).await;
    // Just enough to fetch the record, and too little for its retry entry.
    let source = scene.broker.source().property("fetch.max.bytes", "1000000");
    copy_whole(&scene, source.property("receive.message.max.bytes", "3000100"), &payload).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn aborted_records_are_not_handled_and_the_commit_passes_the_markers() {
    let scene = Scene::new().await;
    let transactional = producer(&scene, "transactional.id", &scene.broker.topic);
    transactional.init_transactions(TIMEOUT).unwrap();
    for (payload, commits) in [("1", true), ("2", false), ("3", true)] {
        transactional.begin_transaction().unwrap();
        produce(&scene, &transactional, payload.as_bytes()).await;
        if commits { transactional.commit_transaction(TIMEOUT) } else { transactional.abort_transaction(TIMEOUT) }
            .unwrap();
    }
    let running = scene.start(scene.consumer(), async |message: steadfast::Message| match number(message.payload()) {
        2 => Err(Failure::reject("aborted")),
        _ => Ok(()),
    });
    // Each record is followed by its marker, so the third is at offset 4.
    eventually("the commit passes the last record", async || scene.broker.committed().await >= 5).await;
    let stats = running.stop().await;
    assert_eq!((stats.received, stats.succeeded), (2, 2));
}
