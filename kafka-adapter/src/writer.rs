//! Produces retry entries, tombstones and dead letters, and keeps each until the broker has it.

use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientContext, Message};
use steadfast::Error;
use steadfast::adapter::{Cause, HEADER_PREFIX, Health, Record};

use crate::clients::{Quiet, config_error};
use crate::keyring::Enrolled;
use crate::record::KafkaRecord;
use crate::settings::Plan;
use crate::state::entry;
use crate::state::outbox::{Number, Outbox, RESEND_AFTER};
use crate::state::output::{Purpose, Write};
use crate::state::partitions::Partitions;

const SLOW: Duration = Duration::from_secs(5);
const SUBJECT: &str = "copies";

type Receipts = Arc<Mutex<Vec<(usize, Result<i64, KafkaError>)>>>;

pub(crate) struct Writer {
    producer: Enrolled<ThreadedProducer<Reporter>>,
    consumer: String,
    group: String,
    health: Health,
    receipts: Receipts,
    pub outbox: Outbox,
    last_failure: Option<Instant>,
    troubled: bool,
}

struct Reporter {
    receipts: Receipts,
    driver: Thread,
}

impl Writer {
    /// Receipts wake the calling thread.
    pub fn new(plan: &Plan, consumer: &str, health: Health) -> Result<Self, Error> {
        let receipts = Receipts::default();
        let reporter = Reporter { receipts: Arc::clone(&receipts), driver: thread::current() };
        Ok(Self {
            producer: plan.producer_config().create_with_context(reporter).map_err(config_error)?,
            consumer: consumer.to_owned(),
            group: plan.group.clone(),
            health,
            receipts,
            outbox: Outbox::default(),
            last_failure: None,
            troubled: false,
        })
    }

    /// Sends writes in order, stopping while the producer's queue is full.
    pub fn send(&mut self, now: Instant, partitions: &mut Partitions) {
        while let Some((number, write)) = self.outbox.next(now, partitions) {
            match self.produce(number, &write) {
                Ok(()) => self.outbox.sent(now, number, write),
                Err(KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull)) => {
                    return self.outbox.put_back(number, write);
                }
                Err(error) => self.fail(now, number, write, &error),
            }
        }
    }

    /// Tells the partitions what the broker has confirmed since the last call.
    pub fn confirm(&mut self, now: Instant, partitions: &mut Partitions) -> Result<(), Error> {
        let receipts = std::mem::take(&mut *self.receipts.lock());
        for (number, result) in receipts {
            let Some(write) = self.outbox.answered(number) else { continue };
            match result {
                Ok(offset) => self.outbox.stored(now, number, write, offset, partitions),
                Err(error) => self.fail(now, number, write, &error),
            }
        }
        self.report(now)
    }

    fn fail(&mut self, now: Instant, number: Number, write: Write, error: &KafkaError) {
        if self.last_failure.is_none_or(|last| now >= last + RESEND_AFTER) {
            let remedy = match error.rdkafka_error_code() {
                Some(RDKafkaErrorCode::MessageSizeTooLarge) => "raise the topic's max.message.bytes",
                Some(RDKafkaErrorCode::TopicAuthorizationFailed) => "allow this account to write to the topic",
                _ => "check that the topic exists and has enough replicas in sync",
            };
            let topic = write.topic();
            self.health.problem(SUBJECT, format!("cannot write to {topic} ({error}), so messages wait; {remedy}"));
            self.last_failure = Some(now);
        }
        self.troubled = true;
        self.outbox.failed(now, number, write);
    }

    fn report(&mut self, now: Instant) -> Result<(), Error> {
        let slow = self.outbox.oldest().filter(|(sent, _)| now >= *sent + SLOW);
        let failing = self.outbox.has_failures() || self.last_failure.is_some_and(|last| now < last + SLOW);
        match slow {
            Some((_, write)) if !self.troubled => {
                let problem = format!(
                    "{} is not confirming writes, so messages wait; check the cluster, and that the topic exists",
                    write.topic()
                );
                self.health.problem(SUBJECT, problem);
            }
            None if self.troubled && !failing => self.health.resolved(SUBJECT),
            _ => {}
        }
        self.troubled = slow.is_some() || failing;
        match self.troubled.then(|| self.producer.client().fatal_error()).flatten() {
            Some((code, reason)) => {
                Err(Error::Broker(format!("the Kafka producer failed ({code}: {reason}); start the consumer again")))
            }
            None => Ok(()),
        }
    }

    fn produce(&self, number: Number, write: &Write) -> Result<(), KafkaError> {
        let content = &write.record.content;
        let (key, value);
        // No timestamp is set: an inherited one could make retention delete the copy.
        let mut record = BaseRecord::<[u8], [u8], usize>::with_opaque_to(write.topic(), number);
        match &write.purpose {
            Purpose::Put { address, state, .. } => {
                let unencodable = |_| KafkaError::MessageProduction(RDKafkaErrorCode::ValueSerialization);
                (key, value) = (write.key(*address, &self.group), entry::encode(*state, content).map_err(unencodable)?);
                record = record.partition(address.log_partition).key(key.as_bytes()).payload(&value[..]);
            }
            Purpose::Tombstone { address, .. } => {
                key = write.key(*address, &self.group);
                record = record.partition(address.log_partition).key(key.as_bytes());
            }
            Purpose::DeadLetter { letter, .. } => {
                (record.key, record.payload) = (content.key.as_deref(), content.payload.as_deref());
                record.headers = Some(dead_letter_headers(&write.record, &letter.cause, &self.consumer));
            }
        }
        self.producer.send(record).map_err(|(error, _)| error)
    }
}

fn dead_letter_headers(record: &KafkaRecord, cause: &Cause, consumer: &str) -> OwnedHeaders {
    let mut headers = OwnedHeaders::new();
    for header in record.content.headers.iter().filter(|header| !header.name.starts_with(HEADER_PREFIX.as_bytes())) {
        headers =
            headers.insert(Header { key: &String::from_utf8_lossy(&header.name), value: header.value.as_deref() });
    }
    let timestamp = record.content.timestamp.map(|millis| ("steadfast-origin-timestamp", millis.to_string()));
    for (key, value) in cause.headers(consumer, record.origin()).into_iter().chain(timestamp) {
        headers = headers.insert(Header { key, value: Some(&value) });
    }
    headers
}

impl Write {
    fn topic(&self) -> &str {
        let route = &self.record.route;
        match &self.purpose {
            Purpose::DeadLetter { letter, .. } => route.dead_letter_topic(letter.destination.as_deref()),
            Purpose::Put { .. } | Purpose::Tombstone { .. } => &route.retry,
        }
    }
}

impl ClientContext for Reporter {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        Quiet.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        Quiet.error(error, reason);
    }
}

impl ProducerContext for Reporter {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, number: usize) {
        self.receipts.lock().push((number, result.as_ref().map(Message::offset).map_err(|(error, _)| error.clone())));
        self.driver.unpark();
    }
}
