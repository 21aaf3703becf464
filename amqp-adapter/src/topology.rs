//! The consumer's own queues.

use std::time::Duration;

use lapin::options::QueueDeclareOptions;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Connection, ErrorKind};

use crate::settings::Plan;

/// Each delay queue has one TTL, because only the message at a queue's head expires. The set is fixed, so waiting
/// retries survive a change of schedule. A delay is made of several hops, and a short remainder waits in memory.
pub(crate) const DELAYS: [(Duration, &str); 8] = [
    (Duration::from_millis(100), "100ms"),
    (Duration::from_millis(500), "500ms"),
    (Duration::from_secs(2), "2s"),
    (Duration::from_secs(8), "8s"),
    (Duration::from_secs(30), "30s"),
    (Duration::from_secs(120), "2m"),
    (Duration::from_secs(600), "10m"),
    (Duration::from_secs(3600), "1h"),
];

/// A retry that is due within this time waits in the engine, not in another hop.
pub(crate) const LONGEST_REMAINDER: Duration = Duration::from_secs(1);

impl Plan {
    /// The queue for the longest hop that does not overshoot.
    pub fn queue_for(&self, remaining: Duration) -> &ShortString {
        self.delays.iter().rfind(|(delay, _)| *delay <= remaining).map_or(&self.due, |(_, name)| name)
    }

    /// Declares what is missing. The source must exist.
    pub async fn declare(&self, connection: &Connection) -> lapin::Result<()> {
        check(connection, &self.source).await?;
        let channel = connection.create_channel().await?;
        let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
        channel.queue_declare(self.due.clone(), durable, quorum()).await?;
        let mut one_reader = quorum();
        one_reader.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
        channel.queue_declare(self.held.clone(), durable, one_reader).await?;
        for (delay, name) in &self.delays {
            let mut arguments = quorum();
            arguments.insert("x-message-ttl".into(), AMQPValue::LongLongInt(delay.as_millis() as i64));
            arguments.insert("x-dead-letter-exchange".into(), text(""));
            arguments.insert("x-dead-letter-routing-key".into(), text(self.due.as_str()));
            arguments.insert("x-dead-letter-strategy".into(), text("at-least-once"));
            channel.queue_declare(name.clone(), durable, arguments).await?;
        }
        match check(connection, &self.dlq).await {
            Err(error) if is_not_found(&error) => {
                drop(channel.queue_declare(self.dlq.clone(), durable, quorum()).await?)
            }
            checked => checked?,
        }
        channel.close(200, "OK".into()).await
    }
}

/// On a channel of its own, which the broker closes if the queue is missing.
async fn check(connection: &Connection, queue: &ShortString) -> lapin::Result<()> {
    let channel = connection.create_channel().await?;
    let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
    channel.queue_declare(queue.clone(), passive, FieldTable::default()).await?;
    channel.close(200, "OK".into()).await
}

fn is_not_found(error: &lapin::Error) -> bool {
    let not_found = AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND);
    matches!(error.kind(), ErrorKind::ProtocolError(error) if *error.kind() == not_found)
}

fn quorum() -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), text("quorum"));
    // By default a quorum queue discards a message after 20 redeliveries, and its oldest when a length limit is hit.
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongLongInt(-1));
    arguments.insert("x-overflow".into(), text("reject-publish"));
    arguments
}

pub(crate) fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}
