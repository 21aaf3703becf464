use std::borrow::Cow;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::adapter::{Cause, Record};

/// A message as its producer sent it, on the first call and on every retry. It dereferences to the decoded body.
#[derive(Clone)]
pub struct Message<T = ()> {
    body: T,
    record: Arc<dyn Record>,
    attempt: u32,
    pub(crate) deadline: Instant,
    cause: Option<Arc<Cause>>,
}

/// One header of a message. Kafka allows repeated names, binary names and null values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    /// The name, nearly always text.
    pub name: &'a [u8],
    /// The value. RabbitMQ's numbers and booleans are given as text.
    pub value: Option<Cow<'a, [u8]>>,
}

/// Where a message was first read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin<'a> {
    /// The topic or queue.
    pub source: &'a str,
    /// The partition, on brokers that have them.
    pub partition: Option<i32>,
    /// The offset in the partition, on brokers that have them.
    pub offset: Option<i64>,
}

impl Message {
    pub(crate) fn new(record: Arc<dyn Record>, attempt: u32, deadline: Instant, cause: Option<Arc<Cause>>) -> Self {
        Self { body: (), record, attempt, deadline, cause }
    }

    pub(crate) fn with_body<T>(self, body: T) -> Message<T> {
        let Self { record, attempt, deadline, cause, .. } = self;
        Message { body, record, attempt, deadline, cause }
    }
}

impl<T> Message<T> {
    pub(crate) fn record(&self) -> &Arc<dyn Record> {
        &self.record
    }

    /// Takes the decoded body.
    pub fn into_body(self) -> T {
        self.body
    }

    /// The bytes that were sent. A Kafka tombstone has none.
    pub fn payload(&self) -> &[u8] {
        self.record.payload().unwrap_or_default()
    }

    /// Whether this is a Kafka record with a null value, as opposed to an empty one.
    pub fn is_tombstone(&self) -> bool {
        self.record.payload().is_none()
    }

    /// The Kafka key, or the RabbitMQ routing key.
    pub fn key(&self) -> Option<&[u8]> {
        self.record.key()
    }

    /// The value of the last header with this name.
    pub fn header(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        self.headers().into_iter().rfind(|header| header.name == name.as_bytes())?.value
    }

    /// Every header.
    pub fn headers(&self) -> Vec<Header<'_>> {
        self.record.headers()
    }

    /// Where the message was first read.
    pub fn origin(&self) -> Origin<'_> {
        self.record.origin()
    }

    /// Which attempt this is, from 1. Calls that failed in an outage are not counted, so a number can come again.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// When this call times out. It is then dropped, though what it has sent may still take effect.
    pub fn deadline(&self) -> std::time::Instant {
        self.deadline.into_std()
    }

    /// How long is left until the [deadline](Self::deadline).
    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// For a [fallback](crate::Fallback): why the handler gave up. It is `None` if the handler's breaker is open.
    pub fn cause(&self) -> Option<&Cause> {
        self.cause.as_deref()
    }
}

impl<T> Deref for Message<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.body
    }
}

impl<T> DerefMut for Message<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.body
    }
}

impl<T: fmt::Debug> fmt::Debug for Message<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("origin", &self.origin())
            .field("attempt", &self.attempt)
            .field("body", &self.body)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.source)?;
        self.partition.map_or(Ok(()), |partition| write!(f, "/{partition}"))?;
        self.offset.map_or(Ok(()), |offset| write!(f, "@{offset}"))
    }
}
