//! RabbitMQ for [Steadfast](steadfast): confirmed retries through delay queues, with no plugin.
//!
//! ```no_run
//! use steadfast::{Consumer, Failure, Message};
//! use steadfast_amqp::Amqp;
//!
//! async fn print(message: Message) -> Result<(), Failure> {
//!     println!("a message from {} has {} bytes", message.origin(), message.payload().len());
//!     Ok(())
//! }
//!
//! # async fn example() -> Result<(), steadfast::Error> {
//! Consumer::new("billing", Amqp::new("amqp://localhost:5672").queue("orders")).raw(print).run().await?;
//! # Ok(())
//! # }
//! ```

mod acks;
mod connection;
mod copy;
mod outbox;
mod prefetch;
mod probation;
mod publisher;
mod record;
mod session;
mod settings;
mod source;
mod subscription;
mod topology;

pub use settings::Amqp;
