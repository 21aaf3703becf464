//! The user's librdkafka properties: how they are read, and which are refused.

use std::collections::BTreeMap;
use std::fmt;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use serde::{Deserialize, Deserializer};
use steadfast::Error;

/// The producer's default. The broker's size limit applies to a whole batch, and our topics allow at least 256 KiB.
pub(crate) const BATCH_BYTES: i64 = 128 * 1024;
/// The producer's default, which is more than the largest record that the member fetches by default.
pub(crate) const PRODUCER_QUEUE_KIB: i64 = 128 * 1024;

/// Other names for a property, and the name used here. Left as they are, two names would be applied in random order.
const ALIASES: [(&str, &str); 12] = [
    ("metadata.broker.list", "bootstrap.servers"),
    ("max.in.flight.requests.per.connection", "max.in.flight"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("sasl.oauthbearer.client.credentials.client.id", "sasl.oauthbearer.client.id"),
    ("sasl.oauthbearer.client.credentials.client.secret", "sasl.oauthbearer.client.secret"),
    ("fetch.message.max.bytes", "max.partition.fetch.bytes"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("message.send.max.retries", "retries"),
    ("compression.type", "compression.codec"),
    ("request.required.acks", "acks"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("auto.commit.enable", "enable.auto.commit"),
];

/// librdkafka takes these with `topic.` in front too.
const PER_TOPIC: [&str; 10] = [
    "acks",
    "auto.offset.reset",
    "compression.codec",
    "compression.level",
    "enable.auto.commit",
    "message.timeout.ms",
    "offset.store.method",
    "partitioner",
    "queuing.strategy",
    "request.timeout.ms",
];

const TRUE: &[&str] = &["true", "t", "1"];
const FALSE: &[&str] = &["false", "f", "0"];
const EARLIEST: &[&str] = &["earliest", "smallest", "beginning"];
const LATEST: &[&str] = &["latest", "largest", "end"];

/// Properties that a guarantee rests on: the values that say what Steadfast does anyway, and why no other will do.
const FIXED: [(&str, &[&str], &str); 21] = [
    ("enable.auto.commit", FALSE, "only what is finished or stored may be committed"),
    ("enable.auto.offset.store", FALSE, "only what is finished or stored may be committed"),
    ("offset.store.method", &["broker"], "the next owner of a partition must find its offset"),
    ("enable.partition.eof", &[], "each client sets it as it needs, to find the end of the retry log"),
    ("group.protocol.type", &["consumer"], "the members of a group must share their partitions"),
    ("topic.blacklist", &[], "it could hide a retry topic; narrow `topics` or `pattern` instead"),
    ("allow.auto.create.topics", FALSE, "a retry topic that the broker made up would lose messages"),
    ("api.version.request", TRUE, "the old protocol drops headers and cannot keep writes in order"),
    ("acks", &["all", "-1"], "a copy must be on every replica in sync before its original is committed"),
    ("enable.idempotence", TRUE, "copies must be written in order"),
    ("queuing.strategy", &["fifo"], "copies must be written in order"),
    ("queue.buffering.backpressure.threshold", &["1"], "copies must be written in order"),
    ("message.timeout.ms", &["0"], "a copy that timed out would be overtaken by later ones"),
    ("retries", &["2147483647"], "a copy that was given up would be overtaken by later ones; see `retry` for handlers"),
    ("enable.gapless.guarantee", FALSE, "one refused copy would stop the consumer"),
    ("transactional.id", &[], "copies are not written in transactions, and members would fence each other"),
    ("delivery.report.only.error", FALSE, "a copy must be confirmed before its original is committed"),
    ("enabled_events", &[], "Steadfast must see every rebalance and confirmation"),
    ("log.queue", TRUE, "the client's log would go to standard error"),
    ("enable_sasl_queue", FALSE, "nothing would serve that queue"),
    ("test.mock.num.brokers", &["0"], "the clients would ignore `brokers`, and copies would vanish"),
];

/// Properties as the user wrote them.
#[derive(Clone, Default)]
pub(crate) struct Written(Vec<(String, String)>);

/// Properties that were checked, under one name each.
pub(crate) struct Properties {
    values: BTreeMap<String, String>,
    /// `auto.offset.reset` asks for the latest offset. librdkafka is not told, or it could skip records.
    pub starts_at_end: bool,
}

impl Written {
    pub fn set(&mut self, name: String, value: String) {
        self.0.retain(|(known, _)| *known != name);
        self.0.push((name, value));
    }

    pub fn check(&self) -> Result<Properties, Error> {
        let mut values = BTreeMap::new();
        for (written, value) in &self.0 {
            let name = usual_name(written);
            check(name, value).map_err(|problem| refuse(written, problem))?;
            if values.insert(name.to_owned(), value.clone()).is_some_and(|other| other != *value) {
                return Err(refuse(written, format!("sets `{name}` a second time, to another value; remove one")));
            }
        }
        values.retain(|name, _| FIXED.iter().all(|(fixed, ..)| fixed != name));
        let starts_at_end = values.remove("auto.offset.reset").is_some_and(|reset| is_one_of(&reset, LATEST));
        Ok(Properties { values, starts_at_end })
    }
}

impl Properties {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }

    pub fn number(&self, name: &str) -> Option<i64> {
        self.get(name)?.trim().parse().ok()
    }

    pub fn is(&self, name: &str, value: &str) -> bool {
        self.get(name).is_some_and(|given| is_one_of(given, &[value]))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn uses_sasl(&self) -> bool {
        self.is("security.protocol", "sasl_ssl") || self.is("security.protocol", "sasl_plaintext")
    }

    /// Checks that the properties describe one whole way to log in, and completes them for a token callback.
    pub fn settle_login(&mut self, has_callback: bool) -> Result<(), Error> {
        if has_callback {
            self.values.entry("security.protocol".into()).or_insert("sasl_ssl".into());
            self.values.entry("sasl.mechanism".into()).or_insert("OAUTHBEARER".into());
        }
        let (protocol, mechanism) = (self.get("security.protocol"), self.get("sasl.mechanism"));
        let oauth = self.is("sasl.mechanism", "OAUTHBEARER");
        let built_in = self.is("sasl.oauthbearer.method", "oidc")
            || self.get("enable.sasl.oauthbearer.unsecure.jwt").is_some_and(|value| is_one_of(value, TRUE));
        let has_credentials = self.get("sasl.username").or(self.get("sasl.password")).is_some();
        let (name, problem) = if !self.uses_sasl() {
            if !has_callback && (protocol.is_some() || (mechanism.is_none() && !has_credentials)) {
                return Ok(());
            }
            ("security.protocol", "must be \"sasl_ssl\" or \"sasl_plaintext\", or the login is not used")
        } else if mechanism.is_none() {
            ("sasl.mechanism", "is missing; set it to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER")
        } else if has_callback && (!oauth || built_in) {
            ("sasl.mechanism", "describes another login than the token callback; remove one of the two")
        } else if oauth && !has_callback && !built_in {
            ("sasl.mechanism", "is OAUTHBEARER, which needs a token callback; use the library's `Kafka::oauth`")
        } else {
            return Ok(());
        };
        Err(refuse(name, problem))
    }
}

fn refuse(name: &str, problem: impl Into<String>) -> Error {
    Error::setting(format!("kafka.properties.{name}"), problem)
}

fn is_one_of(value: &str, spellings: &[&str]) -> bool {
    spellings.iter().any(|spelling| spelling.eq_ignore_ascii_case(value.trim()))
}

fn unaliased(name: &str) -> &str {
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, usual)| usual)
}

fn usual_name(written: &str) -> &str {
    let per_topic = written.strip_prefix("topic.").map(unaliased).filter(|name| PER_TOPIC.contains(name));
    per_topic.unwrap_or(unaliased(written))
}

/// The problem reads on from the property's name, and does not quote its value.
fn check(name: &str, value: &str) -> Result<(), String> {
    if let Some((_, harmless, reason)) = FIXED.iter().find(|(fixed, ..)| *fixed == name) {
        return match harmless.first() {
            _ if is_one_of(value, harmless) => Ok(()),
            Some(only) => Err(format!("can only be {only}, so remove it: {reason}")),
            None => Err(format!("cannot be set, so remove it: {reason}")),
        };
    }
    let number = value.trim().parse::<i64>().ok();
    match name {
        "bootstrap.servers" => Err("cannot be set; use `brokers`".into()),
        "group.id" => Err("cannot be set; use `group`".into()),
        "auto.offset.reset" if is_one_of(value, EARLIEST) || is_one_of(value, LATEST) => Ok(()),
        "auto.offset.reset" => Err("must be \"earliest\" or \"latest\", or a partition could stay unread".into()),
        "topic.metadata.refresh.interval.ms" if number.is_none_or(|millis| millis <= 0) => {
            Err("must be a positive number, or new partitions would never be read".into())
        }
        "batch.size" if number.is_none_or(|bytes| bytes > BATCH_BYTES) => {
            Err(format!("must be at most {BATCH_BYTES}, or a topic could refuse a whole batch of copies for its size"))
        }
        "queue.buffering.max.kbytes" if number.is_none_or(|kib| kib < PRODUCER_QUEUE_KIB) => {
            Err(format!("must be at least {PRODUCER_QUEUE_KIB}, or a large record could never be copied"))
        }
        _ => match ClientConfig::new().set(name, value).create_native_config() {
            Ok(_) => Ok(()),
            Err(KafkaError::ClientConfig(_, problem, ..)) if problem.contains("libcurl") => {
                Err("needs librdkafka's OIDC login, which is not in this build; fetch tokens with `Kafka::oauth`"
                    .into())
            }
            // rdkafka's own text ends with the value, which may be a password.
            Err(KafkaError::ClientConfig(_, problem, ..)) => {
                Err(format!("was refused by librdkafka ({problem}); see its CONFIGURATION.md"))
            }
            Err(_) => Err("holds a NUL character; remove it".into()),
        },
    }
}

/// Values are left out, since passwords are among them.
impl fmt::Debug for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "use text, a number, true or false")]
enum Value {
    Text(String),
    Flag(bool),
    Whole(i64),
    Fraction(f64),
    List(Vec<String>),
    /// What TOML makes of a dotted key without quotes.
    Table(BTreeMap<String, Value>),
}

impl Value {
    fn flatten(self, name: String, written: &mut Written) {
        let text = match self {
            Self::Text(text) => text,
            Self::Flag(flag) => flag.to_string(),
            Self::Whole(number) => number.to_string(),
            Self::Fraction(number) => number.to_string(),
            Self::List(items) => items.join(","),
            Self::Table(table) => {
                return table.into_iter().for_each(|(key, value)| value.flatten(format!("{name}.{key}"), written));
            }
        };
        written.0.push((name, text));
    }
}

impl<'de> Deserialize<'de> for Written {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut written = Self::default();
        for (name, value) in BTreeMap::<String, Value>::deserialize(deserializer)? {
            value.flatten(name, &mut written);
        }
        Ok(written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(toml: &str) -> Result<Properties, Error> {
        toml::from_str::<Written>(toml).unwrap().check()
    }

    fn assert_refused(result: Result<impl Sized, Error>, name: &str) {
        let Err(error) = result else { panic!("{name} was accepted") };
        assert!(error.to_string().starts_with(&format!("`kafka.properties.{name}`")), "{error}");
        assert!(!error.to_string().contains("hunter2"), "{error}");
    }

    #[test]
    fn toml_values_and_dotted_keys_read_as_written() {
        let toml = r#"
            session.timeout.ms = 45000
            "check.crcs" = true
            queue.buffering.max.ms = 0.5
            debug = ["cgrp", "fetch"]
            topic.compression.type = "lz4"
            topic.metadata.refresh.interval.ms = 1000
        "#;
        let expected = [
            ("check.crcs", "true"),
            ("compression.codec", "lz4"),
            ("debug", "cgrp,fetch"),
            ("linger.ms", "0.5"),
            ("session.timeout.ms", "45000"),
            ("topic.metadata.refresh.interval.ms", "1000"),
        ];
        assert_eq!(read(toml).unwrap().iter().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn what_would_break_a_guarantee_is_refused_under_every_name() {
        for line in [
            "metadata.broker.list = 'b'",
            "topic.enable.auto.commit = true",
            "topic.auto.commit.enable = 1",
            "topic.request.required.acks = 1",
            "delivery.timeout.ms = 5000",
            "message.send.max.retries = 3",
            "topic.queuing.strategy = 'lifo'",
            "topic.blacklist = 'retry'",
            "topic.auto.offset.reset = 'error'",
            "topic.metadata.refresh.interval.ms = -1",
            "batch.size = '0x100000'",
            "queue.buffering.max.kbytes = 1",
            "test.mock.num.brokers = 3",
            "sasl.pasword = 'hunter2'",
            "sasl.jaas.config = 'password=hunter2'",
            r#"sasl.password = "hunter2\u0000""#,
        ] {
            assert_refused(read(line), line.split(' ').next().unwrap());
        }
        assert_refused(read("linger.ms = 1\nqueue.buffering.max.ms = 2"), "queue.buffering.max.ms");
    }

    #[test]
    fn what_steadfast_does_anyway_is_accepted_and_the_start_is_kept_from_librdkafka() {
        let properties = read("enable.auto.commit = false\nacks = 'ALL'\nauto.offset.reset = 'smallest'").unwrap();
        assert_eq!((properties.iter().count(), properties.starts_at_end), (0, false));
        for latest in ["latest", "Largest", "end"] {
            let properties = read(&format!("topic.auto.offset.reset = '{latest}'")).unwrap();
            assert_eq!((properties.iter().count(), properties.starts_at_end), (0, true));
        }
    }

    #[test]
    fn the_built_in_oidc_login_is_refused_with_the_alternative() {
        let error = read("sasl.oauthbearer.method = 'oidc'").map(drop).unwrap_err().to_string();
        assert!(error.contains("`Kafka::oauth`"), "{error}");
    }

    #[test]
    fn half_a_login_is_refused() {
        for (toml, has_callback, name) in [
            ("sasl.username = 'me'\nsasl.password = 'hunter2'", false, "security.protocol"),
            ("security.protocol = 'SASL_SSL'", false, "sasl.mechanism"),
            ("security.protocol = 'sasl_ssl'\nsasl.mechanisms = 'OAUTHBEARER'", false, "sasl.mechanism"),
            ("sasl.mechanism = 'PLAIN'", true, "sasl.mechanism"),
            ("security.protocol = 'ssl'", true, "security.protocol"),
        ] {
            assert_refused(read(toml).unwrap().settle_login(has_callback), name);
        }
    }
}
