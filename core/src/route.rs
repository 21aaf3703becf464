use std::fmt;

use crate::{Downstream, Error, Fallback, Handler, Message, Retry, Tenants};

pub(crate) type Condition = Box<dyn Fn(&Message) -> bool + Send>;

/// Some of a consumer's messages, with a handler, downstream and retry policy of their own. Its outage or slowness
/// leaves the other routes running, also on a shared partition or queue.
///
/// A message takes the first route whose conditions all hold. Key order spans routes, so a message still waits for the
/// earlier ones of its key.
#[must_use]
pub struct Route {
    pub(crate) name: String,
    pub(crate) conditions: Vec<Condition>,
    pub(crate) handler: Handler,
    pub(crate) policies: Policies,
}

/// What a route can have of its own.
#[derive(Debug, Default)]
pub(crate) struct Policies {
    pub retry: Option<Retry>,
    pub downstream: Option<Downstream>,
    pub tenants: Option<Tenants>,
    pub fallbacks: Vec<Fallback>,
}

/// What happens to a message that no route takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unrouted {
    /// It is dead-lettered, with the reason `unrouted`.
    DeadLetter,
    /// It is acknowledged, and counted as skipped.
    Skip,
}

impl Route {
    /// A route with this name in logs and metrics. Give it at least one condition.
    pub fn new(name: impl Into<String>, handler: Handler) -> Self {
        Self { name: name.into(), conditions: Vec::new(), handler, policies: Policies::default() }
    }

    /// Takes the messages of this topic or queue.
    pub fn topic(self, topic: impl Into<String>) -> Self {
        let topic = topic.into();
        self.when(move |message| message.origin().source == topic)
    }

    /// Takes the messages whose header has this value.
    pub fn header(self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        let (name, value) = (name.into(), value.into());
        self.when(move |message| message.header(&name).is_some_and(|found| *found == *value))
    }

    /// Takes the messages that this is true of, such as [`Message::is_tombstone`]. It runs as messages arrive, so it
    /// must be quick, and must not use the consumer's [`Control`](crate::Control). A message on which it panics is dead-lettered.
    pub fn when(mut self, condition: impl Fn(&Message) -> bool + Send + 'static) -> Self {
        self.conditions.push(Box::new(condition));
        self
    }

    /// How its messages are retried. The default is the consumer's policy.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.policies.retry = Some(retry);
        self
    }

    /// The bulkhead and breaker that its calls go through. The default is the one that the consumer was given, or if
    /// there is none, one of its own.
    pub fn downstream(mut self, downstream: Downstream) -> Self {
        self.policies.downstream = Some(downstream);
        self
    }

    /// Its tenants. The default is the consumer's rule, whose limits then apply to each route apart.
    pub fn tenants(mut self, tenants: Tenants) -> Self {
        self.policies.tenants = Some(tenants);
        self
    }

    /// Adds a fallback to its chain. It has none of the consumer's.
    pub fn fallback(mut self, fallback: Fallback) -> Self {
        self.policies.fallbacks.push(fallback);
        self
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.conditions.is_empty() {
            return Err(Error::setting("when", "is missing; say which messages the route takes, by topic or header"));
        }
        self.handler.validate()?;
        self.policies.validate()
    }
}

impl Policies {
    pub fn validate(&self) -> Result<(), Error> {
        const MOST_FALLBACKS: usize = 16;
        if self.fallbacks.len() > MOST_FALLBACKS {
            return Err(Error::setting("fallbacks", format!("has over {MOST_FALLBACKS}; remove some")));
        }
        self.retry.iter().try_for_each(Retry::validate)?;
        self.downstream.iter().try_for_each(Downstream::validate)?;
        self.tenants.iter().try_for_each(Tenants::validate)?;
        self.fallbacks.iter().try_for_each(|fallback| fallback.validate().map_err(|error| error.under("fallbacks")))
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route").field("name", &self.name).field("policies", &self.policies).finish_non_exhaustive()
    }
}
