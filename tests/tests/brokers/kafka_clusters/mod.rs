//! Kafka as people really run it: secured, administered by someone else, and filled by other producers.

mod groups;
mod patterns;
mod records;
mod security;
mod topics;

use std::time::Duration;

use rdkafka::producer::FutureRecord;
use steadfast::{Consumer, Failure, Message};
use steadfast_kafka::Kafka;
use steadfast_tests::{Broker, CONSUMER, KafkaFixture, eventually};
use tokio::time::sleep;

use crate::scene::{Running, ms, number, numbered};

type Scene = crate::scene::Scene<KafkaFixture>;

fn consumer(source: Kafka) -> Consumer<Kafka> {
    Consumer::new(CONSUMER, source)
}

/// Takes messages through the retry log, a restart and the DLQ, which needs every kind of client.
async fn use_every_client(scene: &Scene, source: Kafka) {
    scene.publish(numbered(0..2, 2)).await;
    let running = scene.start(consumer(source.clone()), async |_| Err(Failure::retry_after(ms(300))));
    eventually("both are in the retry log", async || scene.broker.committed().await == 2).await;
    running.stop().await;

    let running = scene.start(consumer(source), async |message: Message| match number(message.payload()) {
        0 => Ok(()),
        _ => Err(Failure::reject("bad")),
    });
    running.until("both have ended", |status| (status.stats.succeeded, status.stats.dead_lettered) == (1, 1)).await;
    running.stop().await;
    assert_eq!(scene.broker.dead_letters().await.len(), 1);
}

/// The error that a consumer ends with.
async fn refusal(source: Kafka) -> String {
    refusal_of(consumer(source)).await
}

async fn refusal_of(consumer: Consumer<Kafka>) -> String {
    let runner = consumer.raw(async |_| Ok(()));
    runner.run_until(sleep(Duration::from_secs(30))).await.expect_err("the consumer was not refused").to_string()
}

async fn until_problem(running: &Running, words: &str) {
    let what = format!("health says {words:?}");
    running.until(&what, |status| status.problems.values().any(|problem| problem.contains(words))).await;
}

async fn send(scene: &Scene, topic: &str, payload: &str) {
    scene.broker.producer.send(FutureRecord::<str, _>::to(topic).payload(payload), Duration::ZERO).await.unwrap();
}
