//! Kafka for [Steadfast](steadfast): delayed retries that keep key order and do not block the partition.
//!
//! ```no_run
//! use steadfast::{Consumer, Failure, Message};
//! use steadfast_kafka::Kafka;
//!
//! async fn print(message: Message) -> Result<(), Failure> {
//!     println!("{} has {} bytes", message.origin(), message.payload().len());
//!     Ok(())
//! }
//!
//! # async fn example() -> Result<(), steadfast::Error> {
//! Consumer::new("billing", Kafka::new("localhost:9092").topic("orders")).raw(print).run().await?;
//! # Ok(())
//! # }
//! ```

mod clients;
mod diagnosis;
mod driver;
mod group;
mod keyring;
mod naming;
mod offsets;
mod properties;
mod reader;
mod record;
mod settings;
#[cfg(test)]
mod simulation;
mod source;
mod state;
mod subscription;
mod token;
mod topic_ids;
mod topology;
mod writer;

pub use settings::Kafka;
pub use token::Token;
