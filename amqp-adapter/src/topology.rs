//! The consumer's own queues.

use std::time::Duration;

use lapin::types::{AMQPValue, FieldTable, ShortString};

use crate::settings::{DeadLetters, Plan};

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

/// RabbitMQ 3 refuses -1, which is how 4 writes "no limit".
const ENDLESS_DELIVERIES: i64 = 2_000_000_000;

impl Plan {
    /// The queue for the longest hop that does not overshoot.
    pub fn queue_for(&self, remaining: Duration) -> &ShortString {
        self.delays.iter().rfind(|(delay, _)| *delay <= remaining).map_or(&self.due, |(_, name)| name)
    }

    /// The due queue comes first, because the delay queues empty into it.
    pub fn retry_queues(&self) -> Vec<Queue<'_>> {
        let mut one_reader = quorum();
        one_reader.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
        let delays = self.delays.iter().map(|(delay, name)| {
            let mut arguments = quorum();
            arguments.insert("x-message-ttl".into(), AMQPValue::LongLongInt(delay.as_millis() as i64));
            arguments.insert("x-dead-letter-exchange".into(), text(""));
            arguments.insert("x-dead-letter-routing-key".into(), text(self.due.as_str()));
            arguments.insert("x-dead-letter-strategy".into(), text("at-least-once"));
            Queue { name, arguments }
        });
        let read = [Queue { name: &self.due, arguments: quorum() }, Queue { name: &self.held, arguments: one_reader }];
        let side_queues = self.side_queues.iter().map(|name| Queue { name, arguments: quorum() });
        read.into_iter().chain(side_queues).chain(delays).collect()
    }

    /// Each occurs once.
    pub fn dead_letter_queues(&self) -> impl Iterator<Item = &ShortString> {
        let usual = match &self.dead_letters {
            DeadLetters::Queue(name) => Some(name),
            DeadLetters::Exchange { .. } => None,
        };
        usual.into_iter().chain(self.destinations.iter().filter(move |name| Some(*name) != usual))
    }
}

pub(crate) struct Queue<'a> {
    pub name: &'a ShortString,
    pub arguments: FieldTable,
}

/// The arguments of every queue that the consumer creates.
pub(crate) fn quorum() -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), text("quorum"));
    // By default a quorum queue discards a message after 20 redeliveries, and its oldest when a length limit is hit.
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongLongInt(ENDLESS_DELIVERIES));
    arguments.insert("x-overflow".into(), text("reject-publish"));
    arguments
}

pub(crate) fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}
