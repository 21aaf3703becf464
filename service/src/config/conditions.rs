//! Turns a route's `when` table into conditions.

use std::fmt;

use steadfast::{Message, Route};

use super::schema::{AnyOf, When};
use super::{Document, Mistake};

/// What a consumer reads, as the file has it.
pub(super) struct Origins {
    is_kafka: bool,
    names: Vec<String>,
    pattern: Option<String>,
}

impl Origins {
    pub fn read(document: &Document<'_>, consumer: &str, is_kafka: bool) -> Self {
        let written =
            |broker, key| document.strings(&["consumers", consumer, broker, key]).into_iter().map(String::from);
        let names = if is_kafka { written("kafka", "topics") } else { written("amqp", "queue") };
        Self { is_kafka, names: names.collect(), pattern: written("kafka", "pattern").next() }
    }

    pub fn broker(&self) -> &'static str {
        if self.is_kafka { "kafka" } else { "amqp" }
    }
}

impl fmt::Display for Origins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pattern = self.pattern.iter().map(|pattern| format!("topics matching {pattern}"));
        write!(f, "{} {}", self.broker(), self.names.iter().cloned().chain(pattern).collect::<Vec<_>>().join(", "))
    }
}

impl When {
    /// Refuses what could never match, since its messages would go elsewhere, or be skipped, without a word.
    pub fn check(&self, origins: &Origins) -> Result<(), Mistake> {
        const EMPTY: &str = "is an empty list, which nothing matches; add a value, or remove it";
        for (key, values) in [("topic", &self.topic), ("key", &self.key), ("key_prefix", &self.key_prefix)] {
            if values.as_ref().is_some_and(|values| values.0.is_empty()) {
                return Err(Mistake::new(&format!("when.{key}"), EMPTY));
            }
        }
        if let Some((name, _)) = self.headers.iter().find(|(_, values)| values.0.is_empty()) {
            return Err(Mistake { path: ["when", "headers", name].map(Into::into).into(), problem: EMPTY.into() });
        }
        let mut topics = self.topic.iter().flat_map(|topics| &topics.0);
        if origins.pattern.is_none() && topics.any(|topic| !origins.names.contains(topic)) {
            let known = AnyOf(origins.names.clone());
            return Err(Mistake::new("when.topic", format!("names one that the consumer does not read; use {known}")));
        }
        if self.tombstone == Some(true) && !origins.is_kafka {
            return Err(Mistake::new(
                "when.tombstone",
                "never holds, since only Kafka has tombstones; remove the route",
            ));
        }
        if self.words().is_empty() {
            let problem = "has no condition; give `topic`, `headers`, `key`, `key_prefix` or `tombstone`, as in \
                           when = { headers = { type = \"refund\" } }. The consumer's own `http` takes the rest";
            return Err(Mistake::new("when", problem));
        }
        Ok(())
    }

    pub fn words(&self) -> String {
        let topic = self.topic.iter().map(|topics| format!("topic is {topics}"));
        let headers = self.headers.iter().map(|(name, values)| format!("header {name} is {values}"));
        let key = self.key.iter().map(|keys| format!("key is {keys}"));
        let prefix = self.key_prefix.iter().map(|prefixes| format!("key starts with {prefixes}"));
        let tombstone = self.tombstone.map(|is| if is { "tombstone" } else { "not a tombstone" }.to_owned());
        topic.chain(headers).chain(key).chain(prefix).chain(tombstone).collect::<Vec<_>>().join(", and ")
    }

    pub fn apply(self, route: Route) -> Route {
        route.when(move |message| self.holds(message))
    }

    fn holds(&self, message: &Message) -> bool {
        self.topic.as_ref().is_none_or(|topics| topics.has(Some(message.origin().source.as_bytes())))
            && self.key.as_ref().is_none_or(|keys| keys.has(message.key()))
            && self.key_prefix.as_ref().is_none_or(|prefixes| prefixes.has_prefix_of(message.key()))
            && self.tombstone.is_none_or(|is| is == message.is_tombstone())
            && self.headers.iter().all(|(name, values)| values.has(message.header(name).as_deref()))
    }
}

impl AnyOf {
    fn has(&self, found: Option<&[u8]>) -> bool {
        self.0.iter().any(|value| Some(value.as_bytes()) == found)
    }

    fn has_prefix_of(&self, found: Option<&[u8]>) -> bool {
        found.is_some_and(|found| self.0.iter().any(|prefix| found.starts_with(prefix.as_bytes())))
    }
}

impl fmt::Display for AnyOf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(|value| format!("\"{value}\"")).collect::<Vec<_>>().join(" or "))
    }
}
