//! The file's tables. Those that the library has a type for use that type.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
#[cfg(not(feature = "amqp"))]
use serde::de::IgnoredAny as Amqp;
#[cfg(not(feature = "kafka"))]
use serde::de::IgnoredAny as Kafka;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserializer, SeqAccess, Visitor};
use steadfast::{Buffer, Downstream, Order, Reason, Retry, Tenants, Unrouted};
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
    #[serde(skip)]
    pub health_checks: HealthChecks,
}

/// The file once more, for the one key of a downstream that the library takes as a function.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct HealthChecks {
    pub downstreams: BTreeMap<String, HealthCheck>,
}

#[derive(Deserialize)]
pub(super) struct HealthCheck {
    pub health_check: Option<String>,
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
    pub retry: Option<Retry>,
    pub tenants: Option<Tenants>,
    pub batch: Option<Batch>,
    #[serde(default)]
    pub fallbacks: Vec<Fallback>,
    #[serde(default)]
    pub routes: Vec<Route>,
    pub unrouted: Option<Unrouted>,
    #[serde(default)]
    pub dead_letters: DeadLetters,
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
    #[serde(default)]
    pub success: Vec<u16>,
    #[serde(default)]
    pub retry: Vec<u16>,
    #[serde(default)]
    pub unavailable: Vec<u16>,
    #[serde(default)]
    pub reject: Vec<u16>,
    #[serde(default)]
    pub malformed: Vec<u16>,
    #[serde(default)]
    pub slow_down: Vec<u16>,
    #[serde(default)]
    pub retry_after: Vec<u16>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { size = 100, wait = \"50ms\" }")]
pub(super) struct Batch {
    pub size: usize,
    #[serde(with = "humantime_serde")]
    pub wait: Duration,
    pub max_bytes: Option<ByteSize>,
}

impl Default for Batch {
    fn default() -> Self {
        Self { size: 100, wait: Duration::from_millis(50), max_bytes: None }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { http = { url = \"http://127.0.0.1:8081/orders\" } }")]
pub(super) struct Fallback {
    pub http: Http,
    #[serde(default)]
    pub while_open: bool,
    pub downstream: Option<String>,
    pub batch: Option<Batch>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a route's table, under a heading such as [[consumers.billing.routes]]")]
pub(super) struct Route {
    pub name: String,
    #[serde(default)]
    pub when: When,
    pub http: Http,
    pub downstream: Option<String>,
    pub retry: Option<Retry>,
    pub tenants: Option<Tenants>,
    pub batch: Option<Batch>,
    #[serde(default)]
    pub fallbacks: Vec<Fallback>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { headers = { type = \"refund\" } }")]
pub(super) struct When {
    pub topic: Option<AnyOf>,
    pub headers: BTreeMap<String, AnyOf>,
    pub key: Option<AnyOf>,
    pub key_prefix: Option<AnyOf>,
    pub tombstone: Option<bool>,
}

/// One text, or a list of them.
pub(super) struct AnyOf(pub Vec<String>);

impl<'de> Deserialize<'de> for AnyOf {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrList).map(Self)
    }
}

struct TextOrList;

impl<'de> Visitor<'de> for TextOrList {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text in quotes, or a list of such")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(vec![text.to_owned()])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { hold_keys = true }")]
pub(super) struct DeadLetters {
    pub by_reason: BTreeMap<Reason, String>,
    pub hold_keys: bool,
    pub hook: Option<String>,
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
