use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Deserialize;
use steadfast::Error;

/// Properties that a guarantee rests on, or that have a setting of their own, and what to do instead.
const RESERVED: [(&[&str], &str); 5] = [
    (&["bootstrap.servers", "metadata.broker.list"], "use `brokers`"),
    (&["group.id"], "use `group`"),
    (
        &["enable.auto.commit", "auto.commit.enable", "enable.auto.offset.store", "enable.partition.eof"],
        "remove it: Steadfast commits only what is finished or stored",
    ),
    (
        &[
            "acks",
            "request.required.acks",
            "enable.idempotence",
            "transactional.id",
            "delivery.report.only.error",
            "message.timeout.ms",
            "delivery.timeout.ms",
        ],
        "remove it: copies must be confirmed by every replica, in order",
    ),
    (
        &["auto.offset.reset", "allow.auto.create.topics"],
        "remove it: it could skip records or lose retries. To start elsewhere, set the group's offsets first",
    ),
];

/// Kafka topics to consume as one group.
///
/// For each topic it creates `<topic>.<group>.retry` and `<topic>.<group>.dlq`, if they are missing. A new group
/// starts at the earliest offset.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { brokers = \"localhost:9092\", topics = [\"orders\"] }")]
#[must_use]
pub struct Kafka {
    brokers: String,
    topics: Vec<String>,
    group: Option<String>,
    retry_topic: Option<String>,
    dlq_topic: Option<String>,
    #[serde(default)]
    in_place: bool,
    #[serde(skip)]
    drain: bool,
    #[serde(default)]
    properties: BTreeMap<String, String>,
}

/// The settings, checked and with every name worked out.
pub(crate) struct Plan {
    pub brokers: String,
    pub group: String,
    pub routes: Vec<Arc<Route>>,
    pub in_place: bool,
    pub drain: bool,
    pub properties: BTreeMap<String, String>,
}

/// A source topic, and where its copies go.
#[derive(Debug, Default)]
pub(crate) struct Route {
    pub source: String,
    pub retry: String,
    pub dlq: String,
    /// Where a group with no offsets in this topic starts.
    pub starts_at_end: bool,
}

impl Kafka {
    /// Connects through these `host:port` addresses, separated by commas.
    pub fn new(brokers: impl Into<String>) -> Self {
        Self {
            brokers: brokers.into(),
            topics: Vec::new(),
            group: None,
            retry_topic: None,
            dlq_topic: None,
            in_place: false,
            drain: false,
            properties: BTreeMap::new(),
        }
    }

    /// Adds a topic, which must exist.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.topics.push(topic.into());
        self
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
        self.properties.insert(name.into(), value.into());
        self
    }

    pub(crate) fn plan(&self, consumer: &str) -> Result<Plan, Error> {
        if self.brokers.trim().is_empty() || self.brokers.contains(['\0', '@']) {
            return Err(Error::setting("kafka.brokers", "must list addresses, such as \"localhost:9092\""));
        }
        if self.topics.is_empty() {
            return Err(Error::setting("kafka.topics", "is empty; name a topic, such as [\"orders\"]"));
        }
        let group = self.group.as_deref().unwrap_or(consumer);
        if group.is_empty() || group.contains(char::is_control) {
            return Err(Error::setting("kafka.group", "must be printable text, such as \"billing\""));
        }
        for name in self.properties.keys() {
            let bare = name.strip_prefix("topic.").unwrap_or(name);
            if let Some((_, remedy)) = RESERVED.iter().find(|(names, _)| names.contains(&bare)) {
                return Err(Error::setting(format!("kafka.properties.{name}"), format!("cannot be set; {remedy}")));
            }
        }
        let mut topics: Vec<&String> = self.topics.iter().collect();
        topics.sort();
        topics.dedup();
        let routes =
            topics.into_iter().map(|topic| self.route(topic, group).map(Arc::new)).collect::<Result<_, _>>()?;
        Ok(Plan {
            brokers: self.brokers.clone(),
            group: group.to_owned(),
            routes,
            in_place: self.in_place,
            drain: self.drain,
            properties: self.properties.clone(),
        })
    }

    fn route(&self, topic: &str, group: &str) -> Result<Route, Error> {
        check_topic_name("kafka.topics", topic)?;
        let name = |key, template: &Option<String>, default| {
            let name = template.as_deref().unwrap_or(default).replace("{topic}", topic).replace("{group}", group);
            check_topic_name(key, &name)?;
            if self.topics.contains(&name) {
                return Err(Error::setting(
                    key,
                    format!("is {name:?}, which this consumer reads; choose another name"),
                ));
            }
            Ok(name)
        };
        let retry = name("kafka.retry_topic", &self.retry_topic, "{topic}.{group}.retry")?;
        let dlq = name("kafka.dlq_topic", &self.dlq_topic, "{topic}.{group}.dlq")?;
        if retry == dlq {
            return Err(Error::setting("kafka.dlq_topic", "is also the retry topic; choose another name"));
        }
        Ok(Route { source: topic.to_owned(), retry, dlq, starts_at_end: false })
    }
}

fn check_topic_name(key: &str, name: &str) -> Result<(), Error> {
    let legal = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    if (1..=249).contains(&name.len()) && name.chars().all(legal) && name != "." && name != ".." {
        return Ok(());
    }
    Err(Error::setting(key, format!("gives the topic name {name:?}; use 1 to 249 letters, digits, '.', '_' or '-'")))
}

/// Property values are left out, since passwords are among them.
impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka")
            .field("brokers", &self.brokers)
            .field("topics", &self.topics)
            .field("group", &self.group)
            .field("properties", &self.properties.keys())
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
        let route = &orders().plan("billing").unwrap().routes[0];
        assert_eq!((&*route.retry, &*route.dlq), ("orders.billing.retry", "orders.billing.dlq"));
        let route = &orders().group("g").dlq_topic("dead.{group}").plan("billing").unwrap().routes[0];
        assert_eq!((&*route.retry, &*route.dlq), ("orders.g.retry", "dead.g"));
    }

    #[test]
    fn bad_settings_are_refused_by_key_and_secrets_stay_out() {
        for (kafka, expected) in [
            (Kafka::new("127.0.0.1:1"), "kafka.topics"),
            (orders().topic("a\0b"), "kafka.topics"),
            (orders().group("two words"), "kafka.retry_topic"),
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
