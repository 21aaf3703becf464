//! The guarantees on every broker, and what is particular to Kafka and to RabbitMQ.

mod amqp;
mod conformance;
mod fleet;
mod kafka;
mod kafka_clusters;
mod proxy;
mod scene;
