//! Which topics a consumer reads, and what their retry and dead-letter topics are called.

use std::collections::BTreeSet;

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
    retry: String,
    dlq: String,
}

impl Naming {
    /// `retry` and `dlq` are templates.
    pub fn new(topics: &[String], pattern: Option<&str>, group: &str, retry: &str, dlq: &str) -> Result<Self, Error> {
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
        let copies = whole_name(&[USUAL_COPIES, &any_name_from(retry, group), &any_name_from(dlq, group)].join("|"));
        let naming = Self {
            topics: topics.iter().cloned().collect(),
            pattern,
            copies: copies
                .map_err(|_| Error::setting("kafka.retry_topic", "or `dlq_topic` is too long; shorten it"))?,
            retry: retry.replace("{group}", group),
            dlq: dlq.replace("{group}", group),
        };
        // With a pattern alone, the shortest name shows whether the templates can work at all.
        for topic in topics.iter().map(String::as_str).chain(topics.is_empty().then_some("t")) {
            naming.route(topic, false)?;
        }
        Ok(naming)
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
        check_topic_name("kafka.topics", topic)?;
        let name = |key, template: &str| {
            let name = template.replace("{topic}", topic);
            check_topic_name(key, &name)?;
            if name == topic || self.topics.contains(&name) {
                return Err(Error::setting(
                    key,
                    format!("is {name:?}, which this consumer reads; choose another name"),
                ));
            }
            Ok(name)
        };
        let (retry, dlq) = (name("kafka.retry_topic", &self.retry)?, name("kafka.dlq_topic", &self.dlq)?);
        if retry == dlq {
            return Err(Error::setting("kafka.dlq_topic", "is also the retry topic; choose another name"));
        }
        Ok(Route { source: topic.to_owned(), retry, dlq, starts_at_end })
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

fn check_topic_name(key: &str, name: &str) -> Result<(), Error> {
    let legal = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
    if (1..=249).contains(&name.len()) && name.chars().all(legal) && name != "." && name != ".." {
        return Ok(());
    }
    Err(Error::setting(key, format!("gives the topic name {name:?}; use 1 to 249 letters, digits, '.', '_' or '-'")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_never_a_copy() {
        let named = ["orders.audit.dlq".to_owned()];
        let naming =
            Naming::new(&named, Some("orders.*|__.*"), "g", "{topic}.{group}", "{topic}-dead-{group}").unwrap();
        for topic in ["orders", "orders.eu", "orders-retrying", "orders.audit.dlq"] {
            assert!(naming.reads(topic), "{topic}");
        }
        let ours = ["orders.g", "orders.gone.g", "orders-dead-g"];
        let others = ["orders-dead-h", "orders.h.retry", "orders.h.dlq", "orders.DLT", "orders-retry-1000"];
        for topic in ours.into_iter().chain(others).chain(["old-orders", "__consumer_offsets"]) {
            assert!(!naming.reads(topic), "{topic}");
        }
    }
}
