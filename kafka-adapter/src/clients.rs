//! The librdkafka settings of each client that the adapter opens.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::client::ClientContext;
use rdkafka::config::{ClientConfig, FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, KafkaResult};
use steadfast::Error;

use crate::keyring::{Enrolled, Keyring, Native};
use crate::properties::{BATCH_BYTES, PRODUCER_QUEUE_KIB};
use crate::settings::Plan;

/// Properties that the other clients must not get.
const MEMBER_ONLY: [&str; 3] = [
    // A second client with this id could fence the member.
    "group.instance.id",
    // A follower may lag, so a log reader would take an old end for the end of the log.
    "client.rack",
    // The reports would pile up in a client that is idle.
    "statistics.interval.ms",
];
/// The most requests that an idempotent producer can keep in order.
const MAX_IN_FLIGHT: i64 = 5;
const SESSION_MS: &str = "10000";
const HEARTBEAT_MS: &str = "1000";

/// A client's settings. Only a client that is created through this gets OAUTHBEARER tokens.
pub(crate) struct Config {
    settings: ClientConfig,
    keyring: Arc<Keyring>,
}

impl Config {
    pub fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.settings.set(name, value.to_string());
        self
    }

    pub fn create_with_context<C, T>(&self, context: C) -> KafkaResult<Enrolled<T>>
    where
        C: ClientContext,
        T: FromClientConfigAndContext<C> + Native,
    {
        self.create_prepared(context, |_| {})
    }

    /// `prepare` has the client to itself, before it is shared.
    pub fn create_prepared<C, T>(&self, context: C, prepare: impl FnOnce(&mut T)) -> KafkaResult<Enrolled<T>>
    where
        C: ClientContext,
        T: FromClientConfigAndContext<C> + Native,
    {
        let mut client = self.settings.create_with_context(context)?;
        prepare(&mut client);
        Ok(self.keyring.enrol(client))
    }

    fn for_reading(mut self, group: &str) -> Self {
        self.set("group.id", group).set("auto.offset.reset", "earliest");
        self.set("enable.auto.commit", false).set("enable.auto.offset.store", false);
        self
    }

    fn outside_the_group(mut self) -> Self {
        for name in MEMBER_ONLY {
            self.settings.remove(name);
        }
        self
    }
}

impl Plan {
    fn config(&self, defaults: &[(&str, &str)]) -> Config {
        let mut settings = ClientConfig::new();
        // A listener that hangs up, as one does on the wrong protocol, is only logged, at this level.
        let debugs = self.properties.get("debug").is_some();
        settings.set_log_level(if debugs { RDKafkaLogLevel::Debug } else { RDKafkaLogLevel::Info });
        settings.set("bootstrap.servers", &self.brokers).set("client.id", "steadfast");
        // A topic that the broker made up would not be compacted, and would lose retries.
        settings.set("allow.auto.create.topics", "false");
        for (name, value) in defaults.iter().copied().chain(self.properties.iter()) {
            settings.set(name, value);
        }
        Config { settings, keyring: Arc::clone(&self.keyring) }
    }

    pub fn consumer_config(&self) -> Config {
        let mut defaults = vec![
            // The default of a second leaves the handler idle each time the prefetch has filled.
            ("fetch.queue.backoff.ms", "5"),
            ("queued.max.messages.kbytes", "16384"),
            // A resumed partition waits for the fetch that is in progress.
            ("fetch.wait.max.ms", "100"),
        ];
        // With the newer protocol the broker decides these, and the client refuses them.
        if !self.properties.is("group.protocol", "consumer") {
            defaults.extend([
                ("partition.assignment.strategy", "cooperative-sticky"),
                ("session.timeout.ms", SESSION_MS),
                ("heartbeat.interval.ms", HEARTBEAT_MS),
            ]);
        }
        self.config(&defaults).for_reading(&self.group)
    }

    /// How long a member can be frozen without being evicted. On the newer protocol only the broker knows, and its
    /// default allows more than this.
    pub fn tolerated_silence(&self) -> Duration {
        let millis = |name, default: &str| self.properties.number(name).or(default.parse().ok()).unwrap_or(0);
        let spare =
            millis("session.timeout.ms", SESSION_MS).saturating_sub(millis("heartbeat.interval.ms", HEARTBEAT_MS));
        Duration::from_millis(spare.try_into().unwrap_or(0))
    }

    pub fn log_reader_config(&self) -> Config {
        let defaults = [("fetch.queue.backoff.ms", "5"), ("queued.max.messages.kbytes", "16384")];
        let mut config = self.config(&defaults).for_reading(&self.group).outside_the_group();
        config.set("enable.partition.eof", true).set("fetch.wait.max.ms", 10);
        // An entry is larger than its record, and this also limits what zstd may unpack.
        config.set("receive.message.max.bytes", i32::MAX);
        config
    }

    pub fn producer_config(&self) -> Config {
        let defaults = [
            // Java's, so that a dead letter's key lands where other tools expect it.
            ("partitioner", "murmur2_random"),
            // A record may have fitted its own topic only because it was compressed.
            ("compression.codec", "zstd"),
            ("batch.size", &BATCH_BYTES.to_string()),
            ("queue.buffering.max.kbytes", &PRODUCER_QUEUE_KIB.to_string()),
        ];
        let mut config = self.config(&defaults).outside_the_group();
        let in_flight = self.properties.number("max.in.flight").unwrap_or(MAX_IN_FLIGHT).min(MAX_IN_FLIGHT);
        config.set("enable.idempotence", true).set("max.in.flight", in_flight);
        // A write that timed out would be overtaken by later ones.
        config.set("message.timeout.ms", 0);
        // The topic's limit is the one that counts.
        config.set("message.max.bytes", 1_000_000_000);
        config
    }

    pub fn admin_config(&self) -> Config {
        self.config(&[]).outside_the_group()
    }
}

/// rdkafka's own text for a bad property ends with its value, which may be a password.
pub(crate) fn config_error(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, problem, name, _) => Error::setting(
            format!("kafka.properties.{name}"),
            format!("was refused by librdkafka ({problem}); see its CONFIGURATION.md"),
        ),
        other => Error::setting("kafka.properties", format!("were refused by librdkafka ({other}); correct them")),
    }
}

/// Keeps a client's own log at debug level. What matters reaches the consumer's health, once.
pub(crate) struct Quiet;

impl ClientContext for Quiet {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(target: "librdkafka", ?level, facility, "{message}");
    }

    fn stats_raw(&self, statistics: &[u8]) {
        tracing::debug!(target: "librdkafka", "{}", String::from_utf8_lossy(statistics));
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", %error, "{reason}");
    }
}

impl ConsumerContext for Quiet {}

#[cfg(test)]
mod tests {
    use crate::Kafka;

    #[test]
    fn each_client_gets_the_properties_that_are_safe_for_it() {
        let given = [("group.instance.id", "pod-1"), ("client.rack", "a"), ("auto.offset.reset", "latest")];
        let kafka = Kafka::new("127.0.0.1:1").topic("orders").property("compression.type", "lz4");
        let plan = given.iter().fold(kafka, |kafka, &(name, value)| kafka.property(name, value)).plan("g").unwrap();
        let got = |config: super::Config| given.map(|(name, _)| config.settings.get(name).unwrap_or("").to_owned());
        assert_eq!(got(plan.consumer_config()), ["pod-1", "a", "earliest"]);
        assert_eq!(got(plan.log_reader_config()), ["", "", "earliest"]);
        assert_eq!([got(plan.producer_config()), got(plan.admin_config())], [[""; 3]; 2]);
        assert_eq!(plan.producer_config().settings.get("compression.codec"), Some("lz4"));
    }
}
