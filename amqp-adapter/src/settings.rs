use std::fmt;
use std::time::Duration;

use lapin::types::ShortString;
use lapin::uri::AMQPUri;
use serde::Deserialize;
use steadfast::Error;

use crate::topology::DELAYS;

/// A RabbitMQ queue to consume. It must exist, and is never redeclared or published to.
///
/// Beside it the consumer declares the quorum queues `steadfast.<queue>.retry.*` and `steadfast.<queue>.dlq`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { url = \"amqp://localhost:5672\", queue = \"orders\" }")]
#[must_use]
pub struct Amqp {
    url: String,
    queue: String,
    prefix: Option<String>,
    dlq: Option<String>,
    #[serde(default, with = "humantime_serde")]
    max_hold: Option<Duration>,
}

/// The settings, checked and with every name worked out.
pub(crate) struct Plan {
    pub uri: AMQPUri,
    pub source: ShortString,
    /// Where retries arrive when their time has come.
    pub due: ShortString,
    /// Where messages wait that must keep their order, or run alone. One consumer reads it at a time.
    pub held: ShortString,
    /// Shortest first.
    pub delays: Vec<(Duration, ShortString)>,
    pub dlq: ShortString,
    pub max_hold: Duration,
}

impl Amqp {
    /// Connects to `amqp://user:password@host:port/vhost`, or `amqps://` for TLS.
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), queue: String::new(), prefix: None, dlq: None, max_hold: None }
    }

    /// The queue to consume.
    pub fn queue(self, queue: impl Into<String>) -> Self {
        Self { queue: queue.into(), ..self }
    }

    /// Replaces `steadfast.<queue>` in the names of the consumer's own queues. No two source queues may share one.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// Renames the dead-letter queue. One that exists is used as it is.
    pub fn dlq(self, name: impl Into<String>) -> Self {
        Self { dlq: Some(name.into()), ..self }
    }

    /// How long a delivery may wait unacknowledged before it is moved to the consumer's own queue; 10 minutes by
    /// default. Keep it, plus the handler's timeout, below the broker's `consumer_timeout`.
    pub fn max_hold(self, max_hold: Duration) -> Self {
        Self { max_hold: Some(max_hold), ..self }
    }

    pub(crate) fn plan(&self) -> Result<Plan, Error> {
        // The parser's own message could quote part of a password.
        let mut uri: AMQPUri = self.url.parse().map_err(|_| {
            Error::setting(
                "amqp.url",
                "is not an AMQP URL; write amqp://user:password@host:5672/vhost, with special characters percent-encoded",
            )
        })?;
        // `amqp://host/` names the empty virtual host, which RabbitMQ cannot have.
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        // With the broker's default of 60 s, a silent broker goes unnoticed for two minutes.
        uri.query.heartbeat.get_or_insert(15);
        let max_hold = self.max_hold.unwrap_or(Duration::from_secs(600));
        if !(Duration::from_secs(2)..=steadfast::adapter::MAX_DELAY).contains(&max_hold) {
            return Err(Error::setting("amqp.max_hold", "must be from 2s to 30days"));
        }
        let source = name("amqp.queue", self.queue.clone())?;
        let prefix = self.prefix.clone().unwrap_or_else(|| format!("steadfast.{}", self.queue));
        let own = |suffix: &str| name("amqp.prefix", format!("{prefix}.{suffix}"));
        let delays = DELAYS.iter().map(|&(delay, label)| Ok((delay, own(&format!("retry.{label}"))?)));
        let plan = Plan {
            uri,
            source,
            due: own("retry.due")?,
            held: own("retry.held")?,
            delays: delays.collect::<Result<_, Error>>()?,
            dlq: self.dlq.clone().map_or_else(|| own("dlq"), |dlq| name("amqp.dlq", dlq))?,
            max_hold,
        };
        let retries = || plan.delays.iter().map(|(_, name)| name).chain([&plan.due, &plan.held]);
        if retries().any(|name| *name == plan.source) {
            return Err(Error::setting("amqp.prefix", "gives a retry queue the source's name; choose another"));
        }
        if retries().chain([&plan.source]).any(|name| *name == plan.dlq) {
            return Err(Error::setting("amqp.dlq", "is a queue that this consumer reads; choose another name"));
        }
        Ok(plan)
    }
}

fn name(key: &str, name: String) -> Result<ShortString, Error> {
    let printable = !name.is_empty() && !name.contains(char::is_control);
    let name = ShortString::try_new(name).ok().filter(|_| printable);
    name.ok_or_else(|| Error::setting(key, "must give queue names of 1 to 255 bytes of printable text"))
}

impl Plan {
    /// The broker's address, without the account.
    pub fn address(&self) -> String {
        format!("{}:{}", self.uri.authority.host, self.uri.authority.port)
    }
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
        assert_eq!((plan.due.as_str(), plan.dlq.as_str()), ("steadfast.orders.retry.due", "steadfast.orders.dlq"));
        assert_eq!((plan.delays[0].1.as_str(), plan.uri.vhost.as_str()), ("steadfast.orders.retry.100ms", "/"));
    }

    #[test]
    fn bad_settings_are_refused_by_key_and_secrets_stay_out() {
        for (amqp, expected) in [
            (Amqp::new("app:hunter2@127.0.0.1").queue("orders"), "amqp.url"),
            (orders().queue(""), "amqp.queue"),
            (orders().queue("q".repeat(256)), "amqp.queue"),
            (orders().queue("q".repeat(250)), "amqp.prefix"),
            (orders().dlq("orders"), "amqp.dlq"),
            (orders().max_hold(Duration::ZERO), "amqp.max_hold"),
        ] {
            let error = amqp.plan().err().unwrap();
            assert!(matches!(&error, Error::Setting { key, .. } if key == expected), "{error}");
            assert!(!format!("{error} {amqp:?}").contains("hunter2"));
        }
    }
}
