//! The librdkafka settings of each client that the adapter opens.

use rdkafka::client::ClientContext;
use rdkafka::config::{ClientConfig, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::KafkaError;
use steadfast::Error;

use crate::settings::Plan;

impl Plan {
    fn config(&self, defaults: &[(&str, &str)], fixed: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("client.id", "steadfast");
        // A topic that the broker made up would not be compacted, and would lose retries.
        config.set("allow.auto.create.topics", "false");
        let properties = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in defaults.iter().copied().chain(properties).chain(fixed.iter().copied()) {
            config.set(name, value);
        }
        config
    }

    fn reader_config(&self, defaults: &[(&str, &str)], fixed: &[(&str, &str)]) -> ClientConfig {
        let mut config = self.config(defaults, fixed);
        config.set("group.id", &self.group).set("auto.offset.reset", "earliest");
        config.set("enable.auto.commit", "false").set("enable.auto.offset.store", "false");
        config
    }

    pub fn consumer_config(&self) -> ClientConfig {
        let mut defaults = vec![
            // The default of a second leaves the handler idle each time the prefetch has filled.
            ("fetch.queue.backoff.ms", "5"),
            ("queued.max.messages.kbytes", "16384"),
            // A resumed partition waits for the fetch that is in progress.
            ("fetch.wait.max.ms", "100"),
        ];
        // With the newer protocol the broker decides these, and the client refuses them.
        if self.properties.get("group.protocol").is_none_or(|protocol| protocol != "consumer") {
            defaults.extend([
                ("partition.assignment.strategy", "cooperative-sticky"),
                ("session.timeout.ms", "10000"),
                ("heartbeat.interval.ms", "1000"),
            ]);
        }
        self.reader_config(&defaults, &[])
    }

    pub fn log_reader_config(&self) -> ClientConfig {
        self.reader_config(
            &[("fetch.queue.backoff.ms", "5"), ("queued.max.messages.kbytes", "16384")],
            &[("enable.partition.eof", "true"), ("fetch.wait.max.ms", "10")],
        )
    }

    pub fn producer_config(&self) -> ClientConfig {
        self.config(
            &[
                // Java's, so that a dead letter's key lands where other tools expect it.
                ("partitioner", "murmur2_random"),
                // A record may have fitted its own topic only because it was compressed.
                ("compression.codec", "zstd"),
                // The broker's size limit applies to a whole batch, and our topics allow at least 256 KiB.
                ("batch.size", "131072"),
                ("queue.buffering.max.kbytes", "131072"),
            ],
            &[
                ("enable.idempotence", "true"),
                // A write that timed out would be overtaken by later ones.
                ("message.timeout.ms", "0"),
                // The topic's limit is the one that counts.
                ("message.max.bytes", "1000000000"),
            ],
        )
    }

    pub fn admin_config(&self) -> ClientConfig {
        self.config(&[], &[])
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

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(target: "librdkafka", %error, "{reason}");
    }
}

impl ConsumerContext for Quiet {}
