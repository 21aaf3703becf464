//! The handler that the examples share. It knows nothing of the broker.

use serde::Deserialize;
use steadfast::{Failure, Message};

/// What producers send, as JSON.
#[derive(Debug, Deserialize)]
pub struct Order {
    /// The order's number.
    pub id: u64,
    /// In cents.
    pub total: i64,
}

/// Charges an order. The pretend gateway times out on the first attempt for every tenth one.
pub async fn charge(order: Message<Order>) -> Result<(), Failure> {
    if order.total < 0 {
        return Err(Failure::reject("negative total"));
    }
    call_gateway(&order, order.attempt()).await?;
    println!("charged {} cents for order {} on attempt {}", order.total, order.id, order.attempt());
    Ok(())
}

async fn call_gateway(order: &Order, attempt: u32) -> std::io::Result<()> {
    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    if order.id.is_multiple_of(10) && attempt == 1 { Err(std::io::ErrorKind::TimedOut.into()) } else { Ok(()) }
}

/// Compiles the code in the docs.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/library.md")]
#[doc = include_str!("../../docs/policies.md")]
#[doc = include_str!("../../docs/handlers.md")]
#[doc = include_str!("../../docs/retries.md")]
#[doc = include_str!("../../docs/routes.md")]
#[doc = include_str!("../../docs/downstreams.md")]
#[doc = include_str!("../../docs/dead-letters.md")]
#[doc = include_str!("../../docs/dedup.md")]
#[doc = include_str!("../../docs/stores.md")]
#[doc = include_str!("../../docs/rabbitmq-migration.md")]
#[doc = include_str!("../../docs/kafka-clusters.md")]
#[doc = include_str!("../../docs/kafka-migration.md")]
#[doc = include_str!("../../docs/rabbitmq-clusters.md")]
#[doc = include_str!("../../docs/postgres.md")]
struct Docs;
