//! `cargo run -p steadfast-examples --example rabbitmq -- amqp://localhost:5672 orders`
//!
//! Consumes messages such as `{"id": 10, "total": 250}` until Ctrl-C. A failed one waits in a delay queue.

use std::time::Duration;

use steadfast::{Consumer, Dedup, Downstream, Retry};
use steadfast_amqp::Amqp;
use steadfast_examples::charge;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let mut arguments = std::env::args().skip(1);
    let url = arguments.next().unwrap_or("amqp://localhost:5672".into());
    let queue = arguments.next().unwrap_or("orders".into());

    Consumer::new("billing", Amqp::new(url).queue(queue))
        .retry(Retry::exponential(Duration::from_secs(1)).attempts(10))
        .downstream(Downstream::new("payments").concurrency(64).rate(200.0))
        .dedup(Dedup::header("message-id"))
        .json(charge)
        .run()
        .await?;
    Ok(())
}
