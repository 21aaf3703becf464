use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message};
use steadfast_kafka::Kafka;

use crate::address;
use crate::tally::Tally;
use crate::workload::Workload;

const PARTITIONS: i32 = 8;
const TIMEOUT: Duration = Duration::from_secs(60);

fn config() -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", address("STEADFAST_TEST_KAFKA")?);
    Ok(config)
}

pub async fn fill(topic: &str, workload: &Workload) -> Result<()> {
    let admin: AdminClient<DefaultClientContext> = config()?.create()?;
    let new = NewTopic::new(topic, PARTITIONS, TopicReplication::Fixed(1)).set("max.message.bytes", "16000000");
    for created in admin.create_topics([&new], &AdminOptions::new()).await? {
        created.map_err(|(topic, code)| anyhow!("cannot create {topic}: {code}"))?;
    }
    let producer: BaseProducer =
        config()?.set("enable.idempotence", "true").set("message.max.bytes", "16000000").create()?;
    for (key, payload) in workload.messages()? {
        while let Err((error, _)) = producer.send(BaseRecord::to(topic).key(&key).payload(&payload)) {
            anyhow::ensure!(error == KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), error);
            producer.poll(Duration::from_millis(10));
        }
    }
    Ok(producer.flush(TIMEOUT)?)
}

pub async fn remove(topic: &str) -> Result<()> {
    let admin: AdminClient<DefaultClientContext> = config()?.create()?;
    admin.delete_topics(&[topic, &format!("{topic}.retry"), &format!("{topic}.dlq")], &AdminOptions::new()).await?;
    Ok(())
}

pub fn source(topic: &str, run: u32) -> Result<Kafka> {
    let kafka = Kafka::new(address("STEADFAST_TEST_KAFKA")?).topic(topic).group(format!("{topic}-steadfast-{run}"));
    Ok(kafka.retry_topic("{topic}.retry").dlq_topic("{topic}.dlq"))
}

/// The fastest plain loop: one thread, no copy, offsets committed in the background.
pub fn bare(topic: &str, run: u32, tally: &Tally) -> Result<()> {
    let consumer: BaseConsumer = config()?
        .set("group.id", format!("{topic}-bare-{run}"))
        .set("auto.offset.reset", "earliest")
        .set("fetch.queue.backoff.ms", "5")
        .set("fetch.wait.max.ms", "100")
        .set("queued.max.messages.kbytes", "16384")
        .create()?;
    consumer.subscribe(&[topic])?;
    while !tally.is_complete() {
        // Joining the group also ends a poll.
        let message = (0..3).find_map(|_| consumer.poll(TIMEOUT)).context("the topic ran dry")??;
        tally.count(message.payload().unwrap_or_default());
    }
    Ok(())
}
