//! Which topics a consumer reads, and what their retry and dead-letter topics are called.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use regex::Regex;
use steadfast::Error;

use crate::settings::Route;

/// Kafka's own topics, and how Steadfast and other frameworks usually end the names of their copies.
const USUAL_COPIES: &str = r"__.*|(?i:.*[._-](?:retry|dlq|dlt)(?:[._-][0-9]+)?)";

pub(crate) struct Naming {
    /// The topics that are named one by one.
    pub topics: BTreeSet<String>,
    pattern: Option<Regex>,
    /// Names that a pattern never picks.
    copies: Regex,
    group: String,
    retry: String,
    dlq: String,
    destinations: Vec<Arc<str>>,
}

/// Names in which `{topic}` and `{group}` are yet to be filled in.
pub(crate) struct Templates<'a> {
    pub retry: &'a str,
    pub dlq: &'a str,
    /// Further topics for dead letters.
    pub destinations: &'a [Arc<str>],
}

impl Naming {
    pub fn new(topics: &[String], pattern: Option<&str>, group: &str, templates: Templates<'_>) -> Result<Self, Error> {
        let Templates { retry, dlq, destinations } = templates;
        if topics.is_empty() && pattern.is_none() {
            return Err(Error::setting("kafka.topics", "is empty; name a topic, such as [\"orders\"], or a `pattern`"));
        }
        let pattern = pattern.map(whole_name).transpose().map_err(|error| {
            let error = error.to_string();
            let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Error::setting(
                "kafka.pattern",
                format!("is not a regular expression ({cause}); write one like 'orders-.*'"),
            )
        })?;
        let ours = [retry, dlq].into_iter().chain(destinations.iter().map(|name| &**name));
        let copies = ours.map(|template| any_name_from(template, group)).chain([USUAL_COPIES.to_owned()]);
        let copies = whole_name(&Vec::from_iter(copies).join("|"));
        let naming = Self {
            topics: topics.iter().cloned().collect(),
            pattern,
            copies: copies
                .map_err(|_| Error::setting("kafka.retry_topic", "or `dlq_topic` is too long; shorten it"))?,
            group: group.to_owned(),
            retry: retry.to_owned(),
            dlq: dlq.to_owned(),
            destinations: destinations.to_vec(),
        };
        for topic in naming.known_topics() {
            naming.route(topic, false)?;
        }
        Ok(naming)
    }

    /// With a pattern alone, the shortest name shows whether the templates can work at all.
    fn known_topics(&self) -> impl Iterator<Item = &str> {
        self.topics.iter().map(String::as_str).chain(self.topics.is_empty().then_some("t"))
    }

    pub fn has_pattern(&self) -> bool {
        self.pattern.is_some()
    }

    /// Whether the pattern matches a topic that is not named. It may be a copy all the same.
    pub fn matches(&self, topic: &str) -> bool {
        !self.topics.contains(topic) && self.pattern.as_ref().is_some_and(|pattern| pattern.is_match(topic))
    }

    pub fn is_copy(&self, topic: &str) -> bool {
        self.copies.is_match(topic)
    }

    pub fn reads(&self, topic: &str) -> bool {
        self.topics.contains(topic) || (self.matches(topic) && !self.is_copy(topic))
    }

    pub fn route(&self, topic: &str, starts_at_end: bool) -> Result<Route, Error> {
        let blame = |key| move |problem| Error::setting(key, problem);
        check_topic_name(topic).map_err(blame("kafka.topics"))?;
        let retry = self.copy_topic(&self.retry, topic).map_err(blame("kafka.retry_topic"))?;
        let dlq = self.dead_letter_topic(&self.dlq, topic).map_err(blame("kafka.dlq_topic"))?;
        let mut destinations = BTreeMap::new();
        for template in &self.destinations {
            let name = self.dead_letter_topic(template, topic).map_err(blame("dead_letters"))?;
            destinations.insert(Arc::clone(template), name);
        }
        Ok(Route { source: topic.to_owned(), retry, dlq, destinations, starts_at_end })
    }

    /// An error reads on from the setting's key, here and below.
    pub fn check_destination(&self, template: &str) -> Result<(), String> {
        self.known_topics().try_for_each(|topic| self.dead_letter_topic(template, topic).map(drop))
    }

    fn dead_letter_topic(&self, template: &str, topic: &str) -> Result<String, String> {
        let name = self.copy_topic(template, topic)?;
        let sources = self.topics.iter().map(String::as_str).filter(|source| name.contains(source));
        if sources.chain([topic]).any(|source| self.fill(&self.retry, source) == name) {
            return Err(format!("is {name:?}, which is also a retry topic; choose another name"));
        }
        Ok(name)
    }

    fn copy_topic(&self, template: &str, topic: &str) -> Result<String, String> {
        let name = self.fill(template, topic);
        check_topic_name(&name)?;
        if name == topic || self.topics.contains(&name) {
            return Err(format!("is {name:?}, which this consumer reads; choose another name"));
        }
        Ok(name)
    }

    fn fill(&self, template: &str, topic: &str) -> String {
        template.replace("{group}", &self.group).replace("{topic}", topic)
    }
}

fn whole_name(pattern: &str) -> Result<Regex, regex::Error> {
    // Alone first, since the brackets could balance a stray one.
    Regex::new(pattern)?;
    Regex::new(&format!("^(?:{pattern})$"))
}

/// A pattern for what the template gives for any topic, and for any group if it has a word to tell such names by.
fn any_name_from(template: &str, group: &str) -> String {
    let has_word = template.replace("{topic}", "").replace("{group}", "").contains(char::is_alphanumeric);
    let group = if has_word { ".+".to_owned() } else { regex::escape(group) };
    regex::escape(template).replace(r"\{topic\}", ".+").replace(r"\{group\}", &group)
}

fn check_topic_name(name: &str) -> Result<(), String> {
    let legal = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    if (1..=249).contains(&name.len()) && name.chars().all(legal) && name != "." && name != ".." {
        return Ok(());
    }
    Err(format!("gives the topic name {name:?}; use 1 to 249 letters, digits, '.', '_' or '-'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_never_a_copy() {
        let named = ["orders.audit.dlq".to_owned()];
        let destinations = &["orders-rejected".into(), "{topic}-late".into()];
        let templates = Templates { retry: "{topic}.{group}", dlq: "{topic}-dead-{group}", destinations };
        let naming = Naming::new(&named, Some("orders.*|__.*"), "g", templates).unwrap();
        for topic in ["orders", "orders.eu", "orders-retrying", "orders.audit.dlq"] {
            assert!(naming.reads(topic), "{topic}");
        }
        let ours = ["orders.g", "orders.gone.g", "orders-dead-g", "orders-rejected", "orders.eu-late"];
        let others = ["orders-dead-h", "orders.h.retry", "orders.h.dlq", "orders.DLT", "orders-retry-1000"];
        for topic in ours.into_iter().chain(others).chain(["old-orders", "__consumer_offsets"]) {
            assert!(!naming.reads(topic), "{topic}");
        }
    }
}
