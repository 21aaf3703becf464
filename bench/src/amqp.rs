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
const OWN_QUEUES: [&str; 9] =
    ["retry.100ms", "retry.500ms", "retry.2s", "retry.8s", "retry.30s", "retry.2m", "retry.10m", "retry.due", "dlq"];

async fn connect() -> Result<(Connection, Channel)> {
    let connection = Connection::connect(&address("STEADFAST_TEST_AMQP")?, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

pub async fn fill(queue: &str, quorum: bool, workload: &Workload) -> Result<()> {
    let (_connection, channel) = &connect().await?;
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString(if quorum { "quorum" } else { "classic" }.into()));
    channel.queue_delete(queue.into(), Default::default()).await?;
    channel.queue_declare(queue.into(), QueueDeclareOptions { durable: true, ..Default::default() }, arguments).await?;
    channel.confirm_select(Default::default()).await?;
    let publish = async |(_, payload): (String, String)| {
        let persistent = BasicProperties::default().with_delivery_mode(2);
        let sent = channel.basic_publish("".into(), queue.into(), Default::default(), payload.as_bytes(), persistent);
        ensure!(sent.await?.await?.is_ack(), "the broker refused a message");
        Ok(())
    };
    stream::iter(workload.messages()?).map(Ok).try_for_each_concurrent(512, publish).await
}

pub async fn remove(queue: &str) -> Result<()> {
    let (_connection, channel) = connect().await?;
    for name in OWN_QUEUES.map(|suffix| format!("steadfast.{queue}.{suffix}")).into_iter().chain([queue.to_owned()]) {
        channel.queue_delete(name.into(), Default::default()).await?;
    }
    Ok(())
}

pub fn source(queue: &str) -> Result<Amqp> {
    Ok(Amqp::new(address("STEADFAST_TEST_AMQP")?).queue(queue))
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
