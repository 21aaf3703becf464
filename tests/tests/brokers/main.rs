//! The guarantees on every broker, and what is particular to Kafka and to RabbitMQ.

mod amqp;
mod conformance;
mod kafka;
mod proxy;
mod scene;
