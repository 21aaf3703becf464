use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use lapin::types::ShortString;
use serde::Deserialize;
use steadfast::Error;

use crate::nodes::{Nodes, Urls};
use crate::tls::Tls;
use crate::topology::DELAYS;

/// A RabbitMQ queue to consume. One that exists is used as it is, and is never published to.
///
/// Beside it the consumer declares the quorum queues `steadfast.<queue>.retry.*` and `steadfast.<queue>.dlq`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { url = \"amqp://localhost:5672\", queue = \"orders\" }")]
#[must_use]
pub struct Amqp {
    url: Urls,
    #[serde(default)]
    tls: Tls,
    queue: String,
    key_header: Option<String>,
    #[serde(default)]
    declare_source: bool,
    #[serde(default)]
    bindings: Vec<Binding>,
    create_queues: Option<bool>,
    prefix: Option<String>,
    dlq: Option<String>,
    dead_letter_exchange: Option<String>,
    dead_letter_routing_key: Option<String>,
    #[serde(default, with = "humantime_serde")]
    max_hold: Option<Duration>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { exchange = \"shop\", routing_key = \"order.*\" }")]
struct Binding {
    exchange: String,
    #[serde(default)]
    routing_key: String,
}

/// The settings, checked and with every name worked out.
pub(crate) struct Plan {
    pub nodes: Nodes,
    pub tls: Tls,
    pub source: ShortString,
    pub key_header: Option<String>,
    pub declare_source: bool,
    /// Exchanges and routing keys.
    pub bindings: Vec<(ShortString, ShortString)>,
    pub create_queues: bool,
    /// Where retries arrive when their time has come.
    pub due: ShortString,
    /// Where messages wait that must keep their order, or run alone. One consumer reads it at a time.
    pub held: ShortString,
    /// Shortest first.
    pub delays: Vec<(Duration, ShortString)>,
    /// Where messages wait whose route or tenant is behind, by the engine's numbers.
    pub side_queues: Vec<ShortString>,
    /// What comes before the number in a side queue's name.
    pub side_prefix: String,
    pub dead_letters: DeadLetters,
    /// Further queues for dead letters.
    pub destinations: Vec<ShortString>,
    pub max_hold: Duration,
}

pub(crate) enum DeadLetters {
    Queue(ShortString),
    /// With no routing key of its own, a dead letter keeps the original's.
    Exchange {
        name: ShortString,
        routing_key: Option<ShortString>,
    },
}

impl Plan {
    /// Checks a queue's name for dead letters. An error reads on from the setting's key.
    pub fn destination(&self, name: &str) -> Result<ShortString, String> {
        let queue = printable(name).ok_or("must be a queue's name, of 1 to 255 bytes of printable text")?;
        let why_not = if queue == self.source {
            "is the source itself"
        } else if self.is_retry_queue(&queue) {
            "is one of this consumer's retry queues"
        } else if name.starts_with("amq.") {
            "starts with `amq.`, which RabbitMQ keeps for itself"
        } else {
            return Ok(queue);
        };
        Err(format!("{why_not}; name another queue"))
    }

    /// A side queue counts whatever its number, since one that is left over is read too.
    fn is_retry_queue(&self, name: &ShortString) -> bool {
        name.as_str().starts_with(&self.side_prefix) || self.retry_queues().iter().any(|queue| queue.name == name)
    }
}

impl Amqp {
    /// Connects to `amqp://user:password@host:port/vhost`, or `amqps://` for TLS.
    pub fn new(url: impl Into<String>) -> Self {
        Self::cluster([url])
    }

    /// Connects to the first of a cluster's nodes that answers, and moves on to the next after a fault.
    pub fn cluster(urls: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            url: Urls(urls.into_iter().map(Into::into).collect()),
            tls: Tls::default(),
            queue: String::new(),
            key_header: None,
            declare_source: false,
            bindings: Vec::new(),
            create_queues: None,
            prefix: None,
            dlq: None,
            dead_letter_exchange: None,
            dead_letter_routing_key: None,
            max_hold: None,
        }
    }

    /// Trusts the authorities in this PEM file, in place of the system's.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(path.into());
        self
    }

    /// Presents a client certificate, from PEM files. To log in with it, end the URL in `?auth_mechanism=external`.
    pub fn tls_certificate(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        (self.tls.certificate, self.tls.key) = (Some(certificate.into()), Some(key.into()));
        self
    }

    /// The queue to consume.
    pub fn queue(self, queue: impl Into<String>) -> Self {
        Self { queue: queue.into(), ..self }
    }

    /// Takes each message's key from this header, in place of its routing key. One without it has no key.
    pub fn key_header(self, name: impl Into<String>) -> Self {
        Self { key_header: Some(name.into()), ..self }
    }

    /// Whether to create the queue, as a quorum queue, if it is missing. Off by default, so that a misspelt name is
    /// an error.
    pub fn declare_source(self, declare_source: bool) -> Self {
        Self { declare_source, ..self }
    }

    /// Binds the queue to an exchange, which must exist. It needs [`declare_source`](Self::declare_source).
    pub fn bind(mut self, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        self.bindings.push(Binding { exchange: exchange.into(), routing_key: routing_key.into() });
        self
    }

    /// Whether to create the consumer's own queues; on by default. If it is off and one is missing, the start fails
    /// with a list of all that is needed.
    pub fn create_queues(self, create: bool) -> Self {
        Self { create_queues: Some(create), ..self }
    }

    /// Replaces `steadfast.<queue>` in the names of the consumer's own queues. No two source queues may share one.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// Renames the dead-letter queue. One that exists is used as it is.
    pub fn dlq(self, name: impl Into<String>) -> Self {
        Self { dlq: Some(name.into()), ..self }
    }

    /// Publishes dead letters to this exchange, in place of a dead-letter queue. One that it routes to no queue
    /// stays unacknowledged.
    pub fn dead_letter_exchange(self, name: impl Into<String>) -> Self {
        Self { dead_letter_exchange: Some(name.into()), ..self }
    }

    /// The routing key for the [`dead_letter_exchange`](Self::dead_letter_exchange); by default the original's.
    pub fn dead_letter_routing_key(self, key: impl Into<String>) -> Self {
        Self { dead_letter_routing_key: Some(key.into()), ..self }
    }

    /// How long a delivery may wait unacknowledged before it is moved to the consumer's own queue; 10 minutes by
    /// default. Keep it, plus the handler's timeout, below the broker's `consumer_timeout`.
    pub fn max_hold(self, max_hold: Duration) -> Self {
        Self { max_hold: Some(max_hold), ..self }
    }

    pub(crate) fn plan(&self) -> Result<Plan, Error> {
        let nodes = Nodes::parse(&self.url)?;
        self.tls.check(&nodes)?;
        let max_hold = self.max_hold.unwrap_or(Duration::from_secs(600));
        if !(Duration::from_secs(2)..=steadfast::adapter::MAX_DELAY).contains(&max_hold) {
            return Err(Error::setting("amqp.max_hold", "must be from 2s to 30days"));
        }
        let source = name("amqp.queue", self.queue.clone())?;
        let prefix = self.prefix.clone().unwrap_or_else(|| format!("steadfast.{}", self.queue));
        let own = |suffix: &str| name("amqp.prefix", format!("{prefix}.{suffix}"));
        let delays = DELAYS.iter().map(|&(delay, label)| Ok((delay, own(&format!("retry.{label}"))?)));
        let plan = Plan {
            nodes,
            tls: self.tls.clone(),
            source,
            key_header: self
                .key_header
                .clone()
                .map(|it| name("amqp.key_header", it).map(|it| it.to_string()))
                .transpose()?,
            declare_source: self.declare_source,
            bindings: self.checked_bindings()?,
            create_queues: self.create_queues.unwrap_or(true),
            due: own("retry.due")?,
            held: own("retry.held")?,
            delays: delays.collect::<Result<_, Error>>()?,
            side_queues: Vec::new(),
            side_prefix: format!("{prefix}.retry.aside."),
            dead_letters: self.dead_letters(own("dlq")?)?,
            destinations: Vec::new(),
            max_hold,
        };
        if plan.is_retry_queue(&plan.source) {
            return Err(Error::setting("amqp.prefix", "gives a retry queue the source's name; choose another"));
        }
        if let DeadLetters::Queue(dlq) = &plan.dead_letters
            && (plan.is_retry_queue(dlq) || *dlq == plan.source)
        {
            return Err(Error::setting("amqp.dlq", "is a queue that this consumer reads; choose another name"));
        }
        Ok(plan)
    }

    /// The plan, with the further queues that the engine asks for.
    pub(crate) fn plan_with(&self, side_queues: usize, destinations: &[Arc<str>]) -> Result<Plan, Error> {
        let plan = self.plan()?;
        let side_queue = |number| name("amqp.prefix", format!("{}{number}", plan.side_prefix));
        let destination = |name: &Arc<str>| plan.destination(name).map_err(|why| Error::setting("dead_letters", why));
        Ok(Plan {
            side_queues: (0..side_queues).map(side_queue).collect::<Result<_, _>>()?,
            destinations: destinations.iter().map(destination).collect::<Result<_, _>>()?,
            ..plan
        })
    }

    fn checked_bindings(&self) -> Result<Vec<(ShortString, ShortString)>, Error> {
        if self.declare_source && self.create_queues == Some(false) {
            return Err(Error::setting("amqp.declare_source", "is on, but `create_queues` is off; change one of them"));
        }
        if !self.declare_source && !self.bindings.is_empty() {
            return Err(Error::setting(
                "amqp.bindings",
                "would change the source; turn on `declare_source` to allow it",
            ));
        }
        let check = |Binding { exchange, routing_key: key }: &Binding| {
            Ok((name("amqp.bindings", exchange.clone())?, routing_key("amqp.bindings", key)?))
        };
        self.bindings.iter().map(check).collect()
    }

    fn dead_letters(&self, default: ShortString) -> Result<DeadLetters, Error> {
        let key = self.dead_letter_routing_key.as_ref().map(|key| routing_key("amqp.dead_letter_routing_key", key));
        Ok(match (self.dlq.clone(), self.dead_letter_exchange.clone(), key.transpose()?) {
            (Some(_), Some(_), _) => {
                return Err(Error::setting("amqp.dlq", "is set as well as `dead_letter_exchange`; remove one of them"));
            }
            (_, None, Some(_)) => {
                return Err(Error::setting("amqp.dead_letter_routing_key", "needs a `dead_letter_exchange`"));
            }
            (None, Some(exchange), routing_key) => {
                DeadLetters::Exchange { name: name("amqp.dead_letter_exchange", exchange)?, routing_key }
            }
            (Some(dlq), None, None) => DeadLetters::Queue(name("amqp.dlq", dlq)?),
            (None, None, None) => DeadLetters::Queue(default),
        })
    }
}

fn name(key: &str, name: String) -> Result<ShortString, Error> {
    printable(&name).ok_or_else(|| Error::setting(key, "must give names of 1 to 255 bytes of printable text"))
}

fn printable(name: &str) -> Option<ShortString> {
    ShortString::try_new(name).ok().filter(|_| !name.is_empty() && !name.contains(char::is_control))
}

fn routing_key(setting: &str, key: &str) -> Result<ShortString, Error> {
    let key = ShortString::try_new(key).ok().filter(|_| !key.contains('\0'));
    key.ok_or_else(|| Error::setting(setting, "must give routing keys of at most 255 bytes, without NUL"))
}

/// The URL is left out, since it holds the password.
impl fmt::Debug for Amqp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Amqp").field("queue", &self.queue).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn orders() -> Amqp {
        Amqp::new("amqp://app:hunter2@127.0.0.1:1/").queue("orders")
    }

    #[test]
    fn names_follow_the_queue() {
        let plan = orders().plan().unwrap();
        assert_eq!(plan.due.as_str(), "steadfast.orders.retry.due");
        assert!(matches!(&plan.dead_letters, DeadLetters::Queue(name) if name.as_str() == "steadfast.orders.dlq"));
        assert_eq!((plan.delays[0].1.as_str(), plan.nodes.vhost()), ("steadfast.orders.retry.100ms", "/"));
    }

    #[test]
    fn a_destination_is_never_a_queue_that_is_read() {
        let plan = orders().plan().unwrap();
        assert!(plan.destination("rejected").is_ok() && plan.destination("steadfast.orders.dlq").is_ok());
        let own = ["due", "held", "2s", "aside.7"].map(|last| format!("steadfast.orders.retry.{last}"));
        for bad in
            own.iter().map(String::as_str).chain(["", "a\0", &"q".repeat(256), "orders", "amq.rabbitmq.reply-to"])
        {
            assert!(plan.destination(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn bad_settings_are_refused_by_key_and_secrets_stay_out() {
        for (amqp, expected) in [
            (Amqp::new("app:hunter2@127.0.0.1").queue("orders"), "amqp.url"),
            (Amqp::new("amqp://app:12/hunter2@127.0.0.1").queue("orders"), "amqp.url"),
            (Amqp::new("amqp://app:hunter2@a,amqp://app:hunter2@b").queue("orders"), "amqp.url"),
            (Amqp::cluster(["amqp://app:hunter2@a/one", "amqp://app:hunter2@b/two"]).queue("orders"), "amqp.url"),
            (Amqp::cluster([""; 0]).queue("orders"), "amqp.url"),
            (orders().tls_ca("ca.pem"), "amqp.tls"),
            (Amqp::new("amqps://a?auth_mechanism=external").queue("orders"), "amqp.tls.certificate"),
            (orders().bind("shop", "#"), "amqp.bindings"),
            (orders().declare_source(true).bind("shop", "k".repeat(256)), "amqp.bindings"),
            (orders().declare_source(true).create_queues(false), "amqp.declare_source"),
            (orders().dlq("dead").dead_letter_exchange("dead"), "amqp.dlq"),
            (orders().dead_letter_exchange(""), "amqp.dead_letter_exchange"),
            (orders().dead_letter_routing_key("dead"), "amqp.dead_letter_routing_key"),
            (orders().queue(""), "amqp.queue"),
            (orders().queue("q".repeat(256)), "amqp.queue"),
            (orders().queue("q".repeat(250)), "amqp.prefix"),
            (orders().dlq("orders"), "amqp.dlq"),
            (orders().dlq("steadfast.orders.retry.aside.0"), "amqp.dlq"),
            (orders().max_hold(Duration::ZERO), "amqp.max_hold"),
        ] {
            let error = amqp.plan().err().unwrap();
            assert!(matches!(&error, Error::Setting { key, .. } if key == expected), "{error}");
            assert!(!format!("{error} {amqp:?}").contains("hunter2"));
        }
    }
}
