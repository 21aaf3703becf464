//! What only Kafka can get wrong.

mod adoption;
mod copies;
mod crashes;
mod handover;
mod killers;
mod leaving;
mod offsets;
mod pauses;
mod rebalances;
mod refetching;
mod retry_log;
mod scale;
mod shutdown;
mod unannounced;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use rdkafka::admin::{AdminOptions, AlterConfig, NewPartitions, ResourceSpecifier};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureRecord, Producer};
use serde_json::{Map, Value, json};
use steadfast::Consumer;
use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::{self, Evidence};
use steadfast_kafka::Kafka;
use steadfast_tests::{Broker, CONSUMER, KafkaFixture, eventually};

use crate::scene::{number, quick_retry};

type Scene = crate::scene::Scene<KafkaFixture>;
type Properties<'a> = &'a [(&'a str, &'a str)];

/// Members learn of a rebalance from their heartbeats.
const COOPERATIVE: Properties = &[("heartbeat.interval.ms", "100")];
const EAGER: Properties = &[("heartbeat.interval.ms", "100"), ("partition.assignment.strategy", "range")];
const CONSUMER_PROTOCOL: Properties = &[("group.protocol", "consumer")];
/// In an eager group, takes the first partitions from a member with the default id.
const FIRST_IN_LINE: Properties = &[("client.id", "a")];
/// The group evicts a member that has not polled for [`LEASH`].
const SHORT_LEASH: Properties = &[("session.timeout.ms", "4000"), ("max.poll.interval.ms", "4000")];
const LEASH: Duration = Duration::from_secs(4);
const NEVER: Duration = Duration::MAX;

fn consumer(source: Kafka, properties: &[Properties]) -> Consumer<Kafka> {
    let source = properties.concat().into_iter().fold(source, |source, (name, value)| source.property(name, value));
    Consumer::new(CONSUMER, source).retry(quick_retry())
}

/// For a classic group that should not wait long for the dead.
const SHORT_SESSION: Properties = &[("session.timeout.ms", "3000")];

/// The settings of one consumer, for a test to change.
fn settings(broker: &KafkaFixture, properties: &[Properties]) -> Value {
    let properties: Map<_, _> =
        properties.concat().into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    json!({
        "kafka": { "brokers": broker.brokers, "topics": [broker.topic], "group": broker.group, "properties": properties },
        "retry": { "delay": "200ms" },
        "order": "key",
        "concurrency": 8,
    })
}

/// A flag that a test shares with its handlers.
#[derive(Clone, Default)]
struct Switch(Arc<AtomicBool>);

impl Switch {
    fn on() -> Self {
        Self(Arc::new(AtomicBool::new(true)))
    }

    fn is_on(&self) -> bool {
        self.0.load(SeqCst)
    }

    fn turn_off(&self) {
        self.0.store(false, SeqCst);
    }
}

/// The partition that [`Scene::spread`] gives a message.
fn partition_of(message: &TestMessage) -> i32 {
    number(&message.payload).cast_signed() % KafkaFixture::PARTITIONS
}

/// Nothing was lost, repeated or run out of order.
#[track_caller]
fn assert_flawless(evidence: &Evidence) {
    guarantees::no_loss(evidence).unwrap();
    guarantees::key_order(evidence).unwrap();
    guarantees::clean_handover(evidence).unwrap();
}

/// For checking `order = "partition"` as the order of one key for each partition.
fn keyed_by_partition(mut evidence: Evidence) -> Evidence {
    evidence.published.iter_mut().for_each(|message| message.key = Some(partition_of(message).to_string().into()));
    evidence
}

impl Scene {
    fn member(&self, properties: &[Properties]) -> Consumer<Kafka> {
        consumer(self.broker.source(), properties)
    }

    async fn publish_by(&self, partition: impl Fn(&TestMessage) -> i32, messages: Vec<TestMessage>) {
        let deliveries = messages.iter().map(|message| {
            let headers = message.headers.iter().map(|(key, value)| Header { key, value: Some(value) });
            let mut record = FutureRecord::to(&self.broker.topic).partition(partition(message));
            (record.key, record.payload) = (message.key.as_ref(), Some(&message.payload));
            let record = record.headers(headers.fold(OwnedHeaders::new(), OwnedHeaders::insert));
            self.broker.producer.send_result(record).map_err(|(error, _)| error).unwrap()
        });
        for delivery in join_all(deliveries).await {
            delivery.unwrap().unwrap();
        }
        self.published.lock().extend(messages);
    }

    async fn publish_to(&self, partition: i32, messages: Vec<TestMessage>) {
        self.publish_by(|_| partition, messages).await;
    }

    /// Deals numbered messages to the partitions in turn. Their number of keys must be a multiple of four.
    async fn spread(&self, messages: Vec<TestMessage>) {
        self.publish_by(partition_of, messages).await;
    }

    /// Replaces a topic's settings.
    async fn configure(&self, topic: &str, settings: Properties<'_>) {
        let mut config = AlterConfig::new(ResourceSpecifier::Topic(topic));
        config.entries.extend(settings.iter().copied());
        let admin = &self.broker.admin;
        admin.alter_configs([&config], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        eventually("the broker has the settings", async || {
            let found = admin.describe_configs([&config.specifier], &AdminOptions::new()).await;
            let found = found.unwrap().remove(0).unwrap();
            settings.iter().all(|&(name, value)| found.get(name).unwrap().value.as_deref() == Some(value))
        })
        .await;
    }

    /// It asks through the producer, which then knows of them too.
    async fn until_partitions(&self, topic: &str, count: usize) {
        eventually(&format!("{topic} has {count} partitions"), async || {
            let metadata = self.broker.producer.client().fetch_metadata(Some(topic), Duration::from_secs(30));
            metadata.unwrap().topics()[0].partitions().len() == count
        })
        .await;
    }

    async fn grow(&self, topic: &str, partitions: usize) {
        let grown =
            self.broker.admin.create_partitions([&NewPartitions::new(topic, partitions)], &AdminOptions::new()).await;
        grown.unwrap().remove(0).unwrap();
        self.until_partitions(topic, partitions).await;
    }

    async fn delete(&self, topic: &str) {
        self.broker.admin.delete_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        self.until_partitions(topic, 0).await;
    }
}
