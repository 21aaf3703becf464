//! Turns one consumer's table into a runner.

use std::time::Duration;

use bytesize::ByteSize;
use steadfast::adapter::Source;
use steadfast::dedup::MemoryStore;
use steadfast::{Buffer, Consumer, DeadLetters, Dedup, Order, Retry, Route, Runner, Tenants, Unrouted};

use super::conditions::Origins;
use super::routes::{self, Chain, Layout};
use super::{Document, Downstreams, Mistake, schema};
use crate::HttpHandler;
use crate::service::Member;

const NO_SOURCE: &str = "has no source; add kafka = { brokers = \"localhost:9092\", topics = [\"orders\"] } or \
                         amqp = { url = \"amqp://localhost:5672\", queue = \"orders\" }";
const NO_HTTP: &str = "is missing; add a line such as http = { url = \"http://127.0.0.1:8080/orders\" }";

/// Makes a named consumer's runner with another source than the file's.
pub(super) type StandIn<'a> = &'a dyn Fn(&str, Parts) -> Result<Runner, Mistake>;

#[derive(Debug)]
pub(super) struct Configured {
    pub member: Member,
    /// Lines that say where its messages come from and go to.
    pub summary: Vec<String>,
}

/// All of a consumer but its source.
pub(super) struct Parts {
    routes: Vec<Route>,
    route_names: Vec<String>,
    rest: Rest,
    order: Option<Order>,
    retry: Option<Retry>,
    tenants: Option<Tenants>,
    dedup: Option<Dedup>,
    dead_letters: DeadLetters,
    buffer: Buffer,
    grace: Option<Duration>,
}

/// What takes the messages that no route does.
enum Rest {
    Handled(Box<Chain>),
    Unrouted(Unrouted),
}

impl Configured {
    /// A mistake's key is relative to the consumer's table.
    pub fn new(
        name: &str,
        mut table: schema::Consumer,
        downstreams: &mut Downstreams,
        document: &Document<'_>,
        stand_in: Option<StandIn<'_>>,
    ) -> Result<Self, Mistake> {
        let (kafka, amqp) = (table.kafka.take(), table.amqp.take());
        let origins = match (&kafka, &amqp) {
            (Some(_), Some(_)) => return Err(Mistake::new("amqp", "is set as well as `kafka`; remove one of them")),
            (None, None) => return Err(Mistake::new("", NO_SOURCE)),
            (kafka, _) => Origins::read(document, name, kafka.is_some()),
        };
        let mut layout = Layout::new(name, table.downstream.take(), origins, downstreams)?;
        let parts = Parts::new(table, &mut layout)?;
        let runner = match (stand_in, kafka, amqp) {
            (Some(stand_in), ..) => stand_in(name, parts),
            #[cfg(feature = "kafka")]
            (_, Some(kafka), _) => parts.runner(name, kafka),
            #[cfg(feature = "amqp")]
            (.., Some(amqp)) => parts.runner(name, amqp),
            _ => {
                let broker = layout.origins.broker();
                Err(Mistake::new(broker, format!("is not in this build; turn on the `{broker}` feature")))
            }
        }?;
        Ok(Self { member: Member { name: name.to_owned(), runner }, summary: layout.summary })
    }
}

impl Parts {
    fn new(table: schema::Consumer, layout: &mut Layout<'_>) -> Result<Self, Mistake> {
        let schema::Consumer { http, batch, fallbacks, routes, unrouted, .. } = table;
        let schema::Consumer { order, retry, tenants, dedup, dead_letters, buffer, grace, .. } = table;
        let route_names: Vec<_> = routes.iter().map(|route| route.name.clone()).collect();
        let routes = layout.routes(routes)?;
        let rest = match http {
            None if routes.is_empty() => Err(Mistake::new("http", NO_HTTP)),
            Some(_) if unrouted.is_some() => Err(Mistake::new(
                "unrouted",
                "has no effect, since `http` takes what no route does; remove one of them",
            )),
            Some(http) => {
                Ok(Rest::Handled(Box::new(layout.own_handler(http, batch, fallbacks, !routes.is_empty())?)))
            }
            None if batch.is_some() || !fallbacks.is_empty() => {
                let key = if batch.is_some() { "batch" } else { "fallbacks" };
                Err(Mistake::new(key, "is for the consumer's own `http`, and it has none; move it to a route"))
            }
            None => Ok(Rest::Unrouted(layout.unrouted(unrouted.unwrap_or(Unrouted::DeadLetter)))),
        }?;
        let dead_letters = build_dead_letters(dead_letters, &mut layout.summary)?;
        let dedup = dedup.map(build_dedup).transpose()?;
        Ok(Self { routes, route_names, rest, order, retry, tenants, dedup, dead_letters, buffer, grace })
    }

    pub fn runner(self, name: &str, source: impl Source) -> Result<Runner, Mistake> {
        let mut consumer = Consumer::new(name, source).dead_letters(self.dead_letters).buffer(self.buffer);
        consumer = self.routes.into_iter().fold(consumer, Consumer::route);
        consumer = self.order.into_iter().fold(consumer, Consumer::order);
        consumer = self.retry.into_iter().fold(consumer, Consumer::retry);
        consumer = self.tenants.into_iter().fold(consumer, Consumer::tenants);
        consumer = self.dedup.into_iter().fold(consumer, Consumer::dedup);
        consumer = self.grace.into_iter().fold(consumer, Consumer::grace);
        let runner = match self.rest {
            Rest::Unrouted(rule) => consumer.unrouted(rule),
            Rest::Handled(chain) => {
                let Chain { handler, downstream, fallbacks } = *chain;
                // No route inherits this downstream, since each has been given one.
                fallbacks.into_iter().fold(consumer, Consumer::fallback).downstream(downstream).handler(handler)
            }
        };
        runner.validate().map_err(|error| routes::by_position(error.into(), &self.route_names))?;
        Ok(runner)
    }
}

fn build_dead_letters(table: schema::DeadLetters, summary: &mut Vec<String>) -> Result<DeadLetters, Mistake> {
    let mut dead_letters = DeadLetters::default();
    for (reason, destination) in table.by_reason {
        summary.push(format!("  dead letters with reason {reason} -> {destination}"));
        dead_letters = dead_letters.by_reason(reason, destination);
    }
    if let Some(url) = table.hook {
        let hook = HttpHandler::for_setting("dead_letters.hook", &url)?;
        summary.push(format!("  dead-letter hook -> POST {hook}"));
        dead_letters = dead_letters.hook(|message, _| hook.notify(message));
    }
    if table.hold_keys {
        summary.push("  dead letters hold their keys until released".to_owned());
        dead_letters = dead_letters.hold_keys();
    }
    Ok(dead_letters)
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
