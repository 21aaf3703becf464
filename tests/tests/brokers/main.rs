//! The guarantees on every broker, and what is particular to Kafka and to RabbitMQ.

mod amqp;
mod conformance;
mod kafka;
mod kafka_adoption;
mod kafka_clusters;
mod kafka_leaving;
mod kafka_scale;
mod proxy;
mod scene;
