//! `cargo test -p steadfast-examples --test testing_a_handler`
//!
//! The real engine, a broker in memory, and virtual time: an hour's delay passes at once.

use std::time::Duration;

use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{Consumer, Reason, Retry};
use steadfast_examples::charge;

#[tokio::test(start_paused = true)]
async fn timeouts_are_retried_and_bad_orders_are_dead_lettered() {
    let broker = MemoryBroker::log();
    broker.publish(TestMessage::new(r#"{"id": 10, "total": 250}"#).key("customer-1"));
    broker.publish(TestMessage::new(r#"{"id": 11, "total": -5}"#).key("customer-1"));
    broker.publish(TestMessage::new("not JSON"));

    let stats = Consumer::new("billing", broker.clone())
        .retry(Retry::exponential(Duration::from_secs(3600)))
        .json(charge)
        .run_until(broker.drained())
        .await
        .unwrap();

    assert_eq!((stats.succeeded, stats.retried), (1, 1));
    let reasons: Vec<_> = broker.dead_letters().iter().map(|letter| letter.reason).collect();
    assert_eq!(reasons, [Reason::Malformed, Reason::Rejected]);
}
