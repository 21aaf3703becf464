//! Makes a Kafka or RabbitMQ consumer survive failing messages and failing downstreams.
//!
//! A [`Consumer`] wraps an async handler with delayed [retries](Retry), a circuit [breaker](Breaker) that pauses
//! consumption, a [bulkhead](Downstream), [dedup](Dedup) and dead-letter routing. The source is `Kafka` from
//! `steadfast-kafka`, `Amqp` from `steadfast-amqp`, or the in-memory broker of the `testing` feature.
//!
//! ```
//! use std::time::Duration;
//! use steadfast::testing::{MemoryBroker, TestMessage};
//! use steadfast::{Consumer, Downstream, Failure, Message, Retry};
//!
//! #[derive(serde::Deserialize)]
//! struct Order {
//!     total: i64,
//! }
//!
//! async fn charge(order: Message<Order>) -> Result<(), Failure> {
//!     if order.total < 0 {
//!         return Err(Failure::reject("negative total"));
//!     }
//!     Ok(())
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), steadfast::Error> {
//! let broker = MemoryBroker::log();
//! broker.publish(TestMessage::new(r#"{"total": -5}"#));
//!
//! Consumer::new("billing", broker.clone())
//!     .retry(Retry::exponential(Duration::from_secs(1)).attempts(10))
//!     .downstream(Downstream::new("payments").concurrency(64))
//!     .json(charge)
//!     .run_until(broker.drained())
//!     .await?;
//!
//! assert_eq!(broker.dead_letters()[0].error, "negative total");
//! # Ok(())
//! # }
//! ```

pub mod adapter;
mod consumer;
pub mod dedup;
mod downstream;
mod engine;
mod error;
mod failure;
mod fallback;
mod handler;
mod message;
mod observe;
mod policy;
mod route;
mod runtime;
mod settings;
#[cfg(feature = "testing")]
pub mod testing;
mod time;

pub use adapter::{Cause, Reason};
pub use consumer::Consumer;
pub use dedup::Dedup;
pub use downstream::{Downstream, DownstreamStatus};
pub use error::Error;
pub use failure::Failure;
pub use fallback::Fallback;
pub use handler::{BatchResults, Handler, decode};
pub use message::{Header, Message, Origin};
pub use observe::{BreakerState, CallResult, Event, Events, MessageRef, Monitor, Phase, RouteStatus, Stats, Status};
pub use route::{Route, Unrouted};
pub use runtime::{Control, Release, Runner, shutdown_signal};
pub use settings::{
    AdaptiveConcurrency, AdaptiveTimeout, Batch, Breaker, BreakerMode, Buffer, DeadLetters, ErrorClass, Jitter, Order,
    Retry, Tenants,
};
