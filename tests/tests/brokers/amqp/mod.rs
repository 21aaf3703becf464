//! What only RabbitMQ can get wrong.

mod copies;
mod dead_letters;
mod delays;
mod faults;
mod killers;
mod order;
mod outages;
mod prefetch;
mod queues;
mod redeliveries;
mod relay;
mod security;
mod side_queues;
mod stops;

use std::time::Duration;

use lapin::types::{AMQPValue, FieldTable};
use serde_json::json;
use steadfast::testing::{TestMessage, guarantees};
use steadfast::{Consumer, Failure, Message, Phase};
use steadfast_amqp::Amqp;
use steadfast_tests::{AmqpFixture, CONSUMER, eventually};
use tokio::time::sleep;

use crate::scene::{Running, fail_if, number, quick_retry};

type Scene = crate::scene::Scene<AmqpFixture>;

fn consumer(source: Amqp) -> Consumer<Amqp> {
    Consumer::new(CONSUMER, source).retry(quick_retry())
}

async fn fails_once(message: Message) -> Result<(), Failure> {
    fail_if(message.attempt() == 1)
}

async fn retried_then_rejected(message: Message) -> Result<(), Failure> {
    fail_if(message.attempt() == 1)?;
    Err(Failure::reject("bad"))
}

fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    std::collections::BTreeMap::from(fields.map(|(name, value)| (name.into(), value))).into()
}

async fn ready(scene: &Scene, queue: &str) -> u32 {
    scene.broker.inspect(queue).await.unwrap().message_count()
}

async fn until_ready(scene: &Scene, queue: &str, count: u32) {
    eventually(&format!("{queue} holds {count} messages"), async || ready(scene, queue).await == count).await;
}

/// Checks that nothing is left to run, once every consumer has stopped.
async fn assert_drained(broker: &AmqpFixture) {
    for queue in AmqpFixture::DELAY_QUEUES
        .into_iter()
        .chain(["retry.due"])
        .map(|suffix| broker.own_queue(suffix))
        .chain([broker.queue.clone()])
    {
        assert_eq!(broker.inspect(&queue).await.unwrap().message_count(), 0, "{queue}");
    }
}

/// The settings of one consumer in a process of its own.
fn member_settings(broker: &AmqpFixture) -> serde_json::Value {
    let amqp = json!({ "url": broker.url, "queue": broker.queue });
    json!({ "amqp": amqp, "retry": { "delay": "200ms" }, "order": "none", "concurrency": 8 })
}

/// The payloads in a queue, sorted.
async fn numbers_in(scene: &Scene, queue: &str) -> Vec<u32> {
    let mut numbers: Vec<_> = scene.broker.peek(queue).await.iter().map(|delivery| number(&delivery.data)).collect();
    numbers.sort_unstable();
    numbers
}

async fn until_consuming(running: &Running) {
    running.until("it is consuming", |status| status.phase == Phase::Running && status.problems.is_empty()).await;
}

async fn until_health_says(running: &Running, words: &str) {
    let says = |status: &steadfast::Status| status.problems.values().any(|problem| problem.contains(words));
    running.until(&format!("health says \"{words}\""), says).await;
}

async fn until_nothing_is_lost(scene: &Scene) {
    eventually("every message is settled", async || guarantees::no_loss(&scene.evidence().await).is_ok()).await;
}

/// The error that ends the start.
async fn refusal(source: Amqp) -> String {
    refusal_of(consumer(source)).await
}

async fn refusal_of(consumer: Consumer<Amqp>) -> String {
    consumer.raw(async |_| Ok(())).run_until(sleep(Duration::from_secs(30))).await.unwrap_err().to_string()
}

/// Takes one new message through a retry to a dead letter.
async fn retry_and_dead_letter(scene: &Scene, source: Amqp) {
    let running = scene.start(consumer(source), retried_then_rejected);
    until_consuming(&running).await;
    scene.publish(vec![TestMessage::new("0")]).await;
    running.until("it is a dead letter", |status| status.stats.dead_lettered == 1).await;
    assert_eq!(running.stop().await.retried, 1);
}
