//! The file's tables. Those that the library has a type for use that type.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
#[cfg(not(feature = "amqp"))]
use serde::de::IgnoredAny as Amqp;
#[cfg(not(feature = "kafka"))]
use serde::de::IgnoredAny as Kafka;
use steadfast::{Buffer, Downstream, Order, Retry};
#[cfg(feature = "amqp")]
use steadfast_amqp::Amqp;
#[cfg(feature = "kafka")]
use steadfast_kafka::Kafka;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct File {
    pub admin: Option<Admin>,
    pub downstreams: BTreeMap<String, Downstream>,
    pub consumers: BTreeMap<String, Consumer>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { listen = \"127.0.0.1:9464\" }")]
pub(super) struct Admin {
    pub listen: String,
}

impl Default for Admin {
    fn default() -> Self {
        Self { listen: "127.0.0.1:9464".into() }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a consumer's table, under a heading such as [consumers.billing]")]
pub(super) struct Consumer {
    pub kafka: Option<Kafka>,
    pub amqp: Option<Amqp>,
    pub http: Option<Http>,
    pub downstream: Option<String>,
    pub order: Option<Order>,
    #[serde(default)]
    pub retry: Retry,
    pub dedup: Option<Dedup>,
    #[serde(default)]
    pub buffer: Buffer,
    #[serde(default, with = "humantime_serde")]
    pub grace: Option<Duration>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { url = \"http://127.0.0.1:8080/orders\" }")]
pub(super) struct Http {
    pub url: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { header = \"event-id\" }")]
pub(super) struct Dedup {
    pub header: String,
    pub store: Option<String>,
    #[serde(default, with = "humantime_serde")]
    pub ttl: Option<Duration>,
    pub max_bytes: Option<ByteSize>,
}
