use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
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

/// With the prefetch that Steadfast's own readers have.
fn reader_config() -> Result<ClientConfig> {
    let mut config = config()?;
    config.set("fetch.queue.backoff.ms", "5").set("queued.max.messages.kbytes", "16384");
    Ok(config)
}

pub async fn fill(topic: &str, workload: &Workload) -> Result<()> {
    let admin: AdminClient<DefaultClientContext> = config()?.create()?;
    let new = NewTopic::new(topic, PARTITIONS, TopicReplication::Fixed(1)).set("max.message.bytes", "16000000");
    for created in admin.create_topics([&new], &AdminOptions::new()).await? {
        created.map_err(|(topic, code)| anyhow!("cannot create {topic}: {code}"))?;
    }
    append(topic, workload)
}

pub fn append(topic: &str, workload: &Workload) -> Result<()> {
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

/// Reads a source's retry topic from end to end, and says how long that took.
pub fn read_retry_log(topic: &str, mut take: impl FnMut(&[u8])) -> Result<Duration> {
    let (began, mut partitions) = (Instant::now(), TopicPartitionList::new());
    let consumer: BaseConsumer = reader_config()?
        .set("group.id", format!("{topic}-bare"))
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("fetch.wait.max.ms", "10")
        .create()?;
    partitions.add_partition_range(&format!("{topic}.retry"), 0, PARTITIONS - 1);
    partitions.set_all_offsets(Offset::Beginning)?;
    consumer.assign(&partitions)?;
    let mut unread = PARTITIONS;
    while unread > 0 {
        match consumer.poll(TIMEOUT).context("the retry topic sent nothing")? {
            Err(KafkaError::PartitionEOF(_)) => unread -= 1,
            message => take(message?.payload().unwrap_or_default()),
        }
    }
    Ok(began.elapsed())
}

/// The fastest plain loop: one thread, no copy, offsets committed in the background.
pub fn bare(topic: &str, run: u32, tally: &Tally) -> Result<()> {
    let consumer: BaseConsumer = reader_config()?
        .set("group.id", format!("{topic}-bare-{run}"))
        .set("auto.offset.reset", "earliest")
        .set("fetch.wait.max.ms", "100")
        .create()?;
    consumer.subscribe(&[topic])?;
    while !tally.is_complete() {
        // Joining the group also ends a poll.
        let message = (0..3).find_map(|_| consumer.poll(TIMEOUT)).context("the topic ran dry")??;
        tally.count(message.payload().unwrap_or_default());
    }
    Ok(())
}
