//! The guarantees on every broker, and what is particular to Kafka and to RabbitMQ.

mod amqp;
mod bulkheads;
mod conformance;
mod endings;
mod fleet;
mod kafka;
mod kafka_clusters;
mod proxy;
mod scene;
mod suite;
