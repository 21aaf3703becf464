use std::future::Future;
use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::adapter::{Profile, Source};
use crate::handler::decode_json;
use crate::settings::check_duration;
use crate::{Buffer, Dedup, Downstream, Error, Failure, Message, Order, Retry, Runner};

/// Builds a consumer: a name, a source, any settings, and last the handler.
#[derive(Debug)]
#[must_use]
pub struct Consumer<S> {
    pub(crate) source: S,
    pub(crate) settings: Settings,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub name: String,
    pub retry: Retry,
    pub downstream: Downstream,
    pub order: Option<Order>,
    pub dedup: Option<Dedup>,
    pub buffer: Buffer,
    pub grace: Duration,
}

impl<S: Source> Consumer<S> {
    /// A consumer with every protection but dedup on. Replicas of it must use the same name.
    pub fn new(name: impl Into<String>, source: S) -> Self {
        let name = name.into();
        let settings = Settings {
            downstream: Downstream::new(&name),
            name,
            retry: Retry::default(),
            order: None,
            dedup: None,
            buffer: Buffer::default(),
            grace: Duration::from_secs(20),
        };
        Self { source, settings }
    }

    /// How failed messages are retried.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.settings.retry = retry;
        self
    }

    /// The bulkhead and breaker that calls go through. By default the consumer has one of its own.
    pub fn downstream(mut self, downstream: Downstream) -> Self {
        self.settings.downstream = downstream;
        self
    }

    /// Which messages run one at a time.
    pub fn order(mut self, order: Order) -> Self {
        self.settings.order = Some(order);
        self
    }

    /// Drops messages whose id has already succeeded.
    pub fn dedup(mut self, dedup: Dedup) -> Self {
        self.settings.dedup = Some(dedup);
        self
    }

    /// The most that is held in memory.
    pub fn buffer(mut self, buffer: Buffer) -> Self {
        self.settings.buffer = buffer;
        self
    }

    /// How long calls in progress get to finish at a stop or a rebalance; 20 s by default. Those cut off run again.
    /// A stop takes at most 5 s longer.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.settings.grace = grace;
        self
    }

    /// Handles each payload as JSON. One that does not decode is dead-lettered without a call.
    pub fn json<T, F, Fut>(self, handler: F) -> Runner
    where
        T: DeserializeOwned + Send + 'static,
        F: FnOnce(Message<T>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        self.raw(|message| async move { handler(decode_json(message)?).await })
    }

    /// Handles each message undecoded; see [`Message::payload`].
    pub fn raw<F, Fut>(self, handler: F) -> Runner
    where
        F: FnOnce(Message) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Runner::new(self, handler)
    }

    /// Checks the settings, as running does, without touching the network.
    pub fn validate(&self) -> Result<(), Error> {
        self.profile().map(drop)
    }

    pub(crate) fn profile(&self) -> Result<Profile, Error> {
        let Settings { name, retry, downstream, dedup, buffer, grace, .. } = &self.settings;
        if name.is_empty() || name.len() > 200 || name.contains(char::is_control) {
            return Err(Error::setting("name", "must be 1 to 200 bytes of printable text, such as \"billing\""));
        }
        retry.validate()?;
        downstream.validate()?;
        dedup.as_ref().map_or(Ok(()), Dedup::validate)?;
        buffer.validate()?;
        check_duration("grace", *grace)?;
        self.source.profile(name)
    }
}
