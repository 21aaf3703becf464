//! Fixtures for tests on real brokers. Each has topics or queues of its own, and removes them when it is dropped.

mod amqp;
mod amqp_control;
mod group;
pub mod journal;
mod kafka;
mod kafka_access;
pub mod log;
mod servers;

use std::future::Future;
use std::time::Duration;

pub use amqp::AmqpFixture;
pub use amqp_control::{AMQP_PASSWORD, amqp_certificate, rabbitmqctl, restart_rabbitmq};
pub use group::Group;
pub use kafka::KafkaFixture;
pub use kafka_access::{Listener, certificate, unsigned_jwt};
use steadfast::adapter::Source;
use steadfast::testing::{DeadLetter, MemoryBroker, TestMessage};

/// The consumer's name in every test, and so the Kafka group's last part.
pub const CONSUMER: &str = "billing";

/// What a test needs of any broker.
pub trait Broker: Sized {
    /// What a consumer reads.
    type Source: Source;
    /// Whether keys keep their order by default.
    const KEEPS_ORDER: bool;

    /// Makes an empty source.
    fn create() -> impl Future<Output = Self>;
    /// A source for one more consumer.
    fn source(&self) -> Self::Source;
    /// Returns once the broker has the messages.
    fn publish(&self, messages: &[TestMessage]) -> impl Future<Output = ()>;
    /// The dead letters so far. Reading leaves them in place.
    fn dead_letters(&self) -> impl Future<Output = Vec<DeadLetter>>;
}

/// What a test needs of a real broker besides.
pub trait RealBroker: Broker {
    /// Makes an empty source that is one partition or queue.
    fn create_undivided() -> impl Future<Output = Self>;
    /// The name of a further topic or queue for dead letters. It is removed with the fixture.
    fn destination(&self) -> String;
    /// The dead letters there so far.
    fn dead_letters_at(&self, name: &str) -> impl Future<Output = Vec<DeadLetter>>;
}

impl Broker for MemoryBroker {
    type Source = Self;
    const KEEPS_ORDER: bool = true;

    async fn create() -> Self {
        Self::log()
    }

    fn source(&self) -> Self {
        self.clone()
    }

    async fn publish(&self, messages: &[TestMessage]) {
        messages.iter().cloned().for_each(|message| Self::publish(self, message));
    }

    async fn dead_letters(&self) -> Vec<DeadLetter> {
        Self::dead_letters(self)
    }
}

/// Waits for a condition, and panics if it takes more than a minute.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    assert!(tokio::time::timeout(Duration::from_secs(60), wait).await.is_ok(), "gave up waiting until {what}");
}

fn unique_name() -> String {
    format!("test-{:012x}", fastrand::u64(..1 << 48))
}

/// Splits a dead letter as any client reads it into the original and what Steadfast added.
fn parse_dead_letter(mut message: TestMessage) -> DeadLetter {
    let added: Vec<_> = message.headers.extract_if(.., |(name, _)| name.starts_with("steadfast-")).collect();
    let find = |name: &str| {
        let mut values = added.iter().filter(|header| header.0 == name);
        let value = values.next().map(|header| String::from_utf8(header.1.clone()).expect("headers hold text"));
        assert!(values.next().is_none(), "{name} occurs twice");
        value
    };
    let header = |name: &str| find(name).unwrap_or_else(|| panic!("a dead letter has no {name}"));
    message.key = message.key.or(find("steadfast-origin-routing-key").map(String::into_bytes));
    DeadLetter {
        message,
        reason: serde_json::from_value(header("steadfast-reason").into()).unwrap(),
        attempts: header("steadfast-attempts").parse().unwrap(),
        error: header("steadfast-error"),
        destination: None,
    }
}

/// Runs clean-up to its end from a `Drop`, whatever runtime the test has.
fn clean_up(work: impl Future<Output = ()> + Send) {
    std::thread::scope(|scope| {
        let _ = scope.spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(work)).join();
    });
}
