//! Tests a handler through the real engine, with no broker and no waiting.
//!
//! Under `#[tokio::test(start_paused = true)]` time is virtual, so hours of retries take milliseconds.
//! [`MemoryBroker`] is the source. [`History`] records calls, and [`guarantees`] checks them.

mod broker;
pub mod guarantees;
mod history;
mod message;
mod session;
mod side_queues;
pub mod store_contract;

pub use broker::MemoryBroker;
pub use history::{Call, CallInProgress, History};
pub use message::{DeadLetter, TestMessage};
