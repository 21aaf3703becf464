use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties};
use steadfast_amqp::Amqp;

use crate::address;
use crate::tally::Tally;
use crate::workload::Workload;

/// The most that Steadfast's own prefetch grows to.
const PREFETCH: u16 = 2048;
const ACK_EVERY: u64 = 256;
const RETRY_QUEUES: [&str; 12] =
    ["100ms", "500ms", "2s", "8s", "30s", "2m", "10m", "1h", "due", "held", "aside.0", "aside.1"];
const KEY_HEADER: &str = "customer";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    Classic,
    Quorum,
    /// A quorum queue whose messages have their key in a header.
    Keyed,
}

async fn connect() -> Result<(Connection, Channel)> {
    let connection = Connection::connect(&address("STEADFAST_TEST_AMQP")?, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

pub async fn fill(queue: &str, kind: Queue, workload: &Workload) -> Result<()> {
    let (_connection, channel) = &connect().await?;
    let mut arguments = FieldTable::default();
    arguments.insert(
        "x-queue-type".into(),
        AMQPValue::LongString(if kind == Queue::Classic { "classic" } else { "quorum" }.into()),
    );
    channel.queue_delete(queue.into(), Default::default()).await?;
    channel.queue_declare(queue.into(), QueueDeclareOptions { durable: true, ..Default::default() }, arguments).await?;
    channel.confirm_select(Default::default()).await?;
    let publish = async |(key, payload): (String, String)| {
        let mut persistent = BasicProperties::default().with_delivery_mode(2);
        if kind == Queue::Keyed {
            let mut headers = FieldTable::default();
            headers.insert(KEY_HEADER.into(), AMQPValue::LongString(key.into()));
            persistent = persistent.with_headers(headers);
        }
        let sent = channel.basic_publish("".into(), queue.into(), Default::default(), payload.as_bytes(), persistent);
        ensure!(sent.await?.await?.is_ack(), "the broker refused a message");
        Ok(())
    };
    stream::iter(workload.messages()?).map(Ok).try_for_each_concurrent(512, publish).await
}

pub async fn remove(queue: &str) -> Result<()> {
    let (_connection, channel) = connect().await?;
    let retries = RETRY_QUEUES.map(|suffix| format!("steadfast.{queue}.retry.{suffix}"));
    for name in retries.into_iter().chain([format!("steadfast.{queue}.dlq"), queue.to_owned()]) {
        channel.queue_delete(name.into(), Default::default()).await?;
    }
    Ok(())
}

pub fn source(queue: &str) -> Result<Amqp> {
    Ok(Amqp::new(address("STEADFAST_TEST_AMQP")?).queue(queue))
}

pub fn keyed_source(queue: &str) -> Result<Amqp> {
    Ok(source(queue)?.key_header(KEY_HEADER))
}

/// The fastest plain loop: one task, and one ack for many messages.
pub async fn bare(queue: String, tally: &Tally) -> Result<()> {
    let (_connection, channel) = connect().await?;
    channel.basic_qos(PREFETCH, Default::default()).await?;
    let mut deliveries =
        channel.basic_consume(queue.into(), "".into(), Default::default(), FieldTable::default()).await?;
    while !tally.is_complete() {
        let delivery = deliveries.next().await.context("the consumer was cancelled")??;
        tally.count(&delivery.data);
        if delivery.delivery_tag.is_multiple_of(ACK_EVERY) || tally.is_complete() {
            channel.basic_ack(delivery.delivery_tag, BasicAckOptions { multiple: true }).await?;
        }
    }
    Ok(channel.close(200, "OK".into()).await?)
}
