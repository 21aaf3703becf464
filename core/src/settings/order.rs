use serde::Deserialize;

/// Which messages must run one at a time, in source order. The default is `Key` on Kafka and `None` on RabbitMQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// Those with the same key in a partition or queue. Messages without a key are unordered.
    Key,
    /// All those in a partition or queue, so one waiting retry holds up all of it.
    Partition,
    /// None of them.
    None,
}
