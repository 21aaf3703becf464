//! Turns one consumer's table into a runner.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use steadfast::adapter::Source;
use steadfast::dedup::MemoryStore;
use steadfast::{Buffer, Consumer, Dedup, Downstream, Order, Retry, Runner};

use super::{Document, Mistake, schema};
use crate::HttpHandler;

#[derive(Debug)]
pub(super) struct Configured {
    pub name: String,
    /// Where its messages come from and go to, for the summary.
    pub route: String,
    pub downstream: Option<String>,
    pub runner: Runner,
}

/// All of a consumer but its source.
struct Parts {
    handler: HttpHandler,
    downstream: Downstream,
    order: Option<Order>,
    retry: Retry,
    dedup: Option<Dedup>,
    buffer: Buffer,
    grace: Option<Duration>,
}

impl Configured {
    /// A mistake's key is relative to the consumer's table.
    #[cfg_attr(not(any(feature = "amqp", feature = "kafka")), expect(unused, reason = "no source can be built"))]
    pub fn new(
        name: &str,
        table: schema::Consumer,
        downstreams: &BTreeMap<String, Downstream>,
        document: &Document<'_>,
    ) -> Result<Self, Mistake> {
        let schema::Consumer { kafka, amqp, http, downstream, order, retry, dedup, buffer, grace } = table;
        let http = http.ok_or_else(|| {
            Mistake::new("http", "is missing; add a line such as http = { url = \"http://127.0.0.1:8080/orders\" }")
        })?;
        let parts = Parts {
            handler: HttpHandler::new(&http.url)?,
            downstream: downstream.as_ref().map_or(Ok(Downstream::new(name)), |name| find(downstreams, name))?,
            dedup: dedup.map(build_dedup).transpose()?,
            order,
            retry,
            buffer,
            grace,
        };
        let route = |broker, key| {
            let written = |key| document.strings(&["consumers", name, broker, key]).into_iter();
            let patterns = written("pattern").map(|pattern| format!("topics matching {pattern}"));
            let sources = written(key).map(str::to_owned).chain(patterns).collect::<Vec<_>>().join(", ");
            format!("{broker} {sources} -> POST {}", parts.handler)
        };
        let (route, runner) = match (kafka, amqp) {
            (Some(_), Some(_)) => Err(Mistake::new("amqp", "is set as well as `kafka`; remove one of them")),
            (None, None) => Err(Mistake::new("", NO_SOURCE)),
            #[cfg(feature = "kafka")]
            (Some(kafka), None) => Ok((route("kafka", "topics"), parts.runner(name, kafka)?)),
            #[cfg(not(feature = "kafka"))]
            (Some(_), None) => Err(Mistake::new("kafka", "is not in this build; turn on the `kafka` feature")),
            #[cfg(feature = "amqp")]
            (None, Some(amqp)) => Ok((route("amqp", "queue"), parts.runner(name, amqp)?)),
            #[cfg(not(feature = "amqp"))]
            (None, Some(_)) => Err(Mistake::new("amqp", "is not in this build; turn on the `amqp` feature")),
        }?;
        Ok(Self { name: name.to_owned(), route, downstream, runner })
    }
}

const NO_SOURCE: &str = "has no source; add kafka = { brokers = \"localhost:9092\", topics = [\"orders\"] } or \
                         amqp = { url = \"amqp://localhost:5672\", queue = \"orders\" }";

impl Parts {
    #[cfg_attr(not(any(feature = "amqp", feature = "kafka")), expect(unused, reason = "no source can be built"))]
    fn runner(self, name: &str, source: impl Source) -> Result<Runner, Mistake> {
        let Self { handler, downstream, order, retry, dedup, buffer, grace } = self;
        let mut consumer = Consumer::new(name, source).downstream(downstream).retry(retry).buffer(buffer);
        if let Some(order) = order {
            consumer = consumer.order(order);
        }
        if let Some(dedup) = dedup {
            consumer = consumer.dedup(dedup);
        }
        if let Some(grace) = grace {
            consumer = consumer.grace(grace);
        }
        let runner = consumer.raw(|message| handler.post(message));
        runner.validate()?;
        Ok(runner)
    }
}

fn find(downstreams: &BTreeMap<String, Downstream>, name: &str) -> Result<Downstream, Mistake> {
    downstreams.get(name).cloned().ok_or_else(|| {
        let known: Vec<_> = downstreams.keys().map(|name| format!("\"{name}\"")).collect();
        let remedy = if known.is_empty() { "remove this line".into() } else { format!("use {}", known.join(" or ")) };
        Mistake::new("downstream", format!("names no downstream; add a [downstreams.NAME] table for it, or {remedy}"))
    })
}

fn build_dedup(table: schema::Dedup) -> Result<Dedup, Mistake> {
    if table.header.trim().is_empty() {
        return Err(Mistake::new("dedup.header", "is empty; name the header that holds the id, such as \"event-id\""));
    }
    if table.store.is_some_and(|store| store != "memory") {
        return Err(Mistake::new("dedup.store", "names a store that this version does not have; use \"memory\""));
    }
    let mut dedup = Dedup::header(table.header);
    if let Some(max_bytes) = table.max_bytes {
        if max_bytes < ByteSize::kib(1) {
            return Err(Mistake::new("dedup.max_bytes", "is under 1 KiB; use a size such as \"64MiB\""));
        }
        dedup = dedup.store(MemoryStore::with_max_bytes(max_bytes.0.try_into().unwrap_or(usize::MAX)));
    }
    Ok(table.ttl.into_iter().fold(dedup, Dedup::ttl))
}
