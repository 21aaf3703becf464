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
mod confirms;
mod connection;
mod copy;
mod fault;
mod frame;
mod held;
mod leftovers;
mod needs;
mod nodes;
mod outbox;
mod prefetch;
mod probation;
mod publisher;
mod record;
mod session;
mod settings;
mod setup;
mod side_queues;
mod socket;
mod source;
mod subscription;
mod tls;
mod topology;
mod trail;

pub use settings::Amqp;
