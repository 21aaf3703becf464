use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::Deserialize;
use steadfast::Error;

use crate::keyring::Keyring;
use crate::naming::{Naming, Templates};
use crate::properties::{Properties, Written};
use crate::token::{Token, TokenSource};

/// Kafka topics to consume as one group.
///
/// For each topic it creates `<topic>.<group>.retry` and `<topic>.<group>.dlq`, if they are missing. A new group
/// starts at the earliest offset.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { brokers = \"localhost:9092\", topics = [\"orders\"] }")]
#[must_use]
pub struct Kafka {
    brokers: String,
    #[serde(default)]
    topics: Vec<String>,
    pattern: Option<String>,
    group: Option<String>,
    retry_topic: Option<String>,
    dlq_topic: Option<String>,
    create_topics: Option<bool>,
    #[serde(default)]
    in_place: bool,
    #[serde(skip)]
    drain: bool,
    #[serde(default)]
    properties: Written,
    #[serde(skip)]
    tokens: Option<TokenSource>,
}

/// The settings, checked and with every name worked out.
pub(crate) struct Plan {
    pub brokers: String,
    pub group: String,
    pub naming: Naming,
    pub create_topics: bool,
    pub in_place: bool,
    pub drain: bool,
    pub properties: Properties,
    pub tokens: Option<TokenSource>,
    pub keyring: Arc<Keyring>,
    subscribed: RwLock<BTreeMap<String, Arc<Route>>>,
}

/// A source topic, and where its copies go.
#[derive(Debug, Default)]
pub(crate) struct Route {
    pub source: String,
    pub retry: String,
    pub dlq: String,
    /// The further topics for dead letters, by the engine's names for them.
    pub destinations: BTreeMap<Arc<str>, String>,
    /// Where a group with no offsets in this topic starts.
    pub starts_at_end: bool,
}

impl Route {
    pub fn dead_letter_topic(&self, destination: Option<&str>) -> &str {
        destination.and_then(|name| self.destinations.get(name)).unwrap_or(&self.dlq)
    }
}

impl Plan {
    /// The route of any topic that these settings cover, whether or not it is subscribed to just now.
    pub fn route(&self, topic: &str) -> Option<Arc<Route>> {
        let subscribed = self.subscribed.read().get(topic).cloned();
        subscribed.or_else(|| self.naming.route(topic, false).ok().filter(|_| self.naming.reads(topic)).map(Arc::new))
    }

    /// The routes of the topics that are subscribed to, by name.
    pub fn routes(&self) -> Vec<Arc<Route>> {
        self.subscribed.read().values().cloned().collect()
    }

    pub fn set_routes(&self, routes: BTreeMap<String, Arc<Route>>) {
        *self.subscribed.write() = routes;
    }
}

impl Kafka {
    /// Connects through these `host:port` addresses, separated by commas.
    pub fn new(brokers: impl Into<String>) -> Self {
        Self {
            brokers: brokers.into(),
            topics: Vec::new(),
            pattern: None,
            group: None,
            retry_topic: None,
            dlq_topic: None,
            create_topics: None,
            in_place: false,
            drain: false,
            properties: Written::default(),
            tokens: None,
        }
    }

    /// Adds a topic, which must exist.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.topics.push(topic.into());
        self
    }

    /// Also reads every topic whose whole name matches this regular expression, including those created later.
    /// Retry and dead-letter topics never match.
    pub fn pattern(self, regex: impl Into<String>) -> Self {
        Self { pattern: Some(regex.into()), ..self }
    }

    /// The consumer group. The default is the consumer's name.
    pub fn group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// Renames the retry topic. `{topic}` and `{group}` are filled in. Retries waiting under another name stay there.
    pub fn retry_topic(self, name: impl Into<String>) -> Self {
        Self { retry_topic: Some(name.into()), ..self }
    }

    /// Renames the dead-letter topic. `{topic}` and `{group}` are filled in.
    pub fn dlq_topic(self, name: impl Into<String>) -> Self {
        Self { dlq_topic: Some(name.into()), ..self }
    }

    /// Whether missing retry and dead-letter topics are created, as they are by default. If not, the start fails with
    /// a list of the topics, settings and ACLs that are needed.
    pub fn create_topics(self, create: bool) -> Self {
        Self { create_topics: Some(create), ..self }
    }

    /// Keeps retries in memory and the commit behind them, so that consumers without Steadfast can share the group.
    /// No retry topic is needed. A restart or rebalance repeats all work since the oldest waiting retry.
    pub fn in_place(self) -> Self {
        Self { in_place: true, ..self }
    }

    /// Finishes what waits in the retry topic, takes no new work, and then ends the run. Stop the group's other
    /// members first: a drain ends only once it holds every partition.
    pub fn drain(self) -> Self {
        Self { drain: true, ..self }
    }

    /// Sets a librdkafka property on every client. Those that would break a guarantee are refused at the start.
    pub fn property(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.properties.set(name.into(), value.into());
        self
    }

    /// Logs in by SASL OAUTHBEARER, over TLS unless `security.protocol` says otherwise.
    ///
    /// `fetch` is called at the start and before each token expires, once for all clients. A call that fails, panics
    /// or takes over ten seconds is repeated, and the consumer's status shows the error, so keep secrets out of that.
    pub fn oauth<F, Fut, E>(self, fetch: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Token, E>> + Send + 'static,
        E: fmt::Display,
    {
        Self { tokens: Some(TokenSource::new(fetch)), ..self }
    }

    pub(crate) fn plan(&self, consumer: &str) -> Result<Plan, Error> {
        self.plan_with(consumer, &[])
    }

    pub(crate) fn plan_with(&self, consumer: &str, destinations: &[Arc<str>]) -> Result<Plan, Error> {
        if self.brokers.trim().is_empty() || self.brokers.contains(['\0', '@']) {
            return Err(Error::setting("kafka.brokers", "must list addresses, such as \"localhost:9092\""));
        }
        let group = self.group.as_deref().unwrap_or(consumer);
        if group.is_empty() || group.contains(char::is_control) {
            return Err(Error::setting("kafka.group", "must be printable text, such as \"billing\""));
        }
        let retry = self.retry_topic.as_deref().unwrap_or("{topic}.{group}.retry");
        let dlq = self.dlq_topic.as_deref().unwrap_or("{topic}.{group}.dlq");
        let naming = Naming::new(&self.topics, self.pattern.as_deref(), group, Templates { retry, dlq, destinations })?;
        let mut properties = self.properties.check()?;
        properties.settle_login(self.tokens.is_some())?;
        Ok(Plan {
            brokers: self.brokers.clone(),
            group: group.to_owned(),
            naming,
            create_topics: self.create_topics.unwrap_or(true),
            in_place: self.in_place,
            drain: self.drain,
            properties,
            tokens: self.tokens.clone(),
            keyring: Arc::default(),
            subscribed: RwLock::default(),
        })
    }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka")
            .field("brokers", &self.brokers)
            .field("topics", &self.topics)
            .field("pattern", &self.pattern)
            .field("group", &self.group)
            .field("properties", &self.properties)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use steadfast::adapter::Source;

    use super::*;

    fn orders() -> Kafka {
        Kafka::new("127.0.0.1:1").topic("orders")
    }

    #[test]
    fn names_follow_the_topic_and_group() {
        let route = orders().plan("billing").unwrap().route("orders").unwrap();
        assert_eq!((&*route.retry, &*route.dlq), ("orders.billing.retry", "orders.billing.dlq"));
        let route = orders().group("g").dlq_topic("dead.{group}").plan("billing").unwrap().route("orders").unwrap();
        assert_eq!((&*route.retry, &*route.dlq), ("orders.g.retry", "dead.g"));
    }

    #[test]
    fn a_destination_is_filled_in_for_each_source_and_is_never_a_topic_that_is_read() {
        let kafka = orders().topic("refunds");
        let route = kafka.plan_with("g", &["{topic}.{group}.late".into()]).unwrap().route("refunds").unwrap();
        let topics = [Some("{topic}.{group}.late"), None].map(|name| route.dead_letter_topic(name));
        assert_eq!(topics, ["refunds.g.late", "refunds.g.dlq"]);
        for good in ["rejected", "{topic}.{group}.late", "orders.g.dlq"] {
            assert_eq!(kafka.check_destination("g", good), Ok(()));
        }
        for (bad, why) in [
            ("", "1 to 249"),
            ("a\0b", "1 to 249"),
            ("{topic}", "reads"),
            ("refunds", "reads"),
            ("refunds.g.retry", "retry topic"),
            ("{topic}.{group}.retry", "retry topic"),
        ] {
            assert!(kafka.check_destination("g", bad).is_err_and(|error| error.contains(why)), "{bad}");
        }
    }

    #[test]
    fn a_topic_that_the_pattern_covers_has_a_route_without_a_subscription() {
        let plan = orders().pattern("eu-.*").plan("billing").unwrap();
        assert_eq!(plan.route("eu-1").unwrap().retry, "eu-1.billing.retry");
        assert!(plan.routes().is_empty() && plan.route("us-1").is_none() && plan.route("eu-1.g.dlq").is_none());
    }

    #[test]
    fn bad_settings_are_refused_by_key_and_secrets_stay_out() {
        for (kafka, expected) in [
            (Kafka::new("127.0.0.1:1"), "kafka.topics"),
            (orders().topic("a\0b"), "kafka.topics"),
            (orders().group("two words"), "kafka.retry_topic"),
            (orders().pattern("a)|(b"), "kafka.pattern"),
            (Kafka::new("127.0.0.1:1").pattern("a.*").retry_topic("{topic}"), "kafka.retry_topic"),
            (orders().dlq_topic("orders"), "kafka.dlq_topic"),
            (orders().property("enable.auto.commit", "true"), "kafka.properties.enable.auto.commit"),
            (orders().property("topic.acks", "0"), "kafka.properties.topic.acks"),
            (orders().property("sasl.pasword", "hunter2"), "kafka.properties.sasl.pasword"),
        ] {
            let error = kafka.profile("billing").unwrap_err();
            assert!(matches!(&error, Error::Setting { key, .. } if key == expected), "{error}");
            assert!(!format!("{error} {kafka:?}").contains("hunter2"));
        }
    }
}
