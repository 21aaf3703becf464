//! `cargo run -p steadfast-examples --example kafka -- localhost:9092 orders`
//!
//! Consumes records such as `{"id": 10, "total": 250}` until Ctrl-C. While one waits for its retry, later records
//! with its key wait too, and other keys flow on.

use std::time::Duration;

use steadfast::{Consumer, Dedup, Downstream, Retry};
use steadfast_examples::charge;
use steadfast_kafka::Kafka;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let mut arguments = std::env::args().skip(1);
    let brokers = arguments.next().unwrap_or("localhost:9092".into());
    let topic = arguments.next().unwrap_or("orders".into());

    Consumer::new("billing", Kafka::new(brokers).topic(topic))
        .retry(Retry::exponential(Duration::from_secs(1)).attempts(10))
        .downstream(Downstream::new("payments").concurrency(64))
        .dedup(Dedup::header("event-id"))
        .json(charge)
        .run()
        .await?;
    Ok(())
}
