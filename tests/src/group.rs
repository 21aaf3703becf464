//! A Kafka group as an operator sees it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::{KafkaFixture, eventually};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Looks at a fixture's group without joining it. It keeps its connection, so it can look often.
#[derive(Clone)]
pub struct Group {
    client: Arc<BaseConsumer>,
    name: String,
    topic: String,
}

impl Group {
    async fn ask<T: Send + 'static>(&self, question: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let group = self.clone();
        tokio::task::spawn_blocking(move || question(&group)).await.unwrap()
    }

    fn partitions(&self) -> std::ops::Range<i32> {
        let metadata = self.client.fetch_metadata(Some(&self.topic), TIMEOUT).unwrap();
        0..metadata.topics()[0].partitions().len().try_into().unwrap()
    }

    /// The committed offset of each partition, or 0.
    pub async fn commits(&self) -> Vec<i64> {
        self.ask(|group| {
            let mut list = TopicPartitionList::new();
            list.add_partition_range(&group.topic, 0, group.partitions().end - 1);
            let list = group.client.committed_offsets(list, TIMEOUT).unwrap();
            list.elements().iter().map(|found| found.offset().to_raw().unwrap().max(0)).collect()
        })
        .await
    }

    /// The end of each partition, or `None` while one has no leader.
    pub async fn ends(&self) -> Option<Vec<i64>> {
        self.ask(|group| {
            let end = |partition| Some(group.client.fetch_watermarks(&group.topic, partition, TIMEOUT).ok()?.1);
            group.partitions().map(end).collect()
        })
        .await
    }

    /// Sets an offset, as tools do while a group is empty.
    pub async fn commit(&self, partition: i32, offset: i64, metadata: &[u8]) {
        eventually("the group is empty and takes the commit", async || {
            let metadata = metadata.to_vec();
            let commit = move |group: &Self| {
                let mut list = TopicPartitionList::new();
                let mut element = list.add_partition(&group.topic, partition);
                element.set_offset(Offset::Offset(offset)).unwrap();
                // SAFETY: rdkafka only copies the bytes, and has no other way to send what is not UTF-8.
                element.set_metadata(unsafe { std::str::from_utf8_unchecked(&metadata) });
                group.client.commit(&list, CommitMode::Sync).is_ok()
            };
            self.ask(commit).await
        })
        .await;
    }

    /// Waits until a classic group has this many members, each with partitions, and returns their ids.
    pub async fn settled(&self, members: usize) -> Vec<String> {
        let look = |group: &Self| {
            let list = group.client.fetch_group_list(Some(&group.name), TIMEOUT).ok()?;
            let stable = list.groups().iter().find(|found| found.state() == "Stable")?;
            // An assignment begins with a version of two bytes and its number of topics.
            let has_partitions = |assignment: &[u8]| assignment.get(2..6).is_some_and(|topics| topics != [0; 4]);
            let ids =
                stable.members().iter().map(|it| it.assignment().is_some_and(has_partitions).then(|| it.id().into()));
            ids.collect::<Option<Vec<String>>>()
        };
        let mut ids = Vec::new();
        eventually(&format!("the group settles with {members} members"), async || {
            ids = self.ask(look).await.unwrap_or_default();
            ids.len() == members
        })
        .await;
        ids
    }
}

impl KafkaFixture {
    fn group_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("group.id", &self.group).set("enable.auto.commit", "false");
        config
    }

    /// The fixture's group.
    pub fn watch(&self) -> Group {
        let client = Arc::new(self.group_config().create().unwrap());
        Group { client, name: self.group.clone(), topic: self.topic.clone() }
    }

    /// Makes an eager group rebalance twice and end as it began: a member that reads another topic joins and leaves.
    pub async fn shake(&self) {
        let (mut config, other_topic) = (self.group_config(), self.dlq_topic());
        config.set("partition.assignment.strategy", "range").set("heartbeat.interval.ms", "100");
        let visit = move || {
            let (visitor, began): (BaseConsumer, _) = (config.create().unwrap(), Instant::now());
            visitor.subscribe(&[&other_topic]).unwrap();
            while visitor.assignment().unwrap().count() == 0 {
                assert!(began.elapsed() < TIMEOUT, "the group never finished its rebalance");
                visitor.poll(Duration::from_millis(10));
            }
        };
        tokio::task::spawn_blocking(visit).await.unwrap();
    }

    /// The source offsets of the retry topic's entries that no tombstone has ended, in order.
    pub async fn live_entries(&self) -> Vec<i64> {
        let log = self.records(&self.retry_topic()).await;
        let newest: HashMap<_, _> = log.iter().map(|record| (record.key().unwrap(), record.payload())).collect();
        let offset = |key| std::str::from_utf8(key).unwrap().split(':').nth(2).unwrap().parse().unwrap();
        let mut live: Vec<_> = newest.into_iter().filter_map(|(key, value)| value.map(|_| offset(key))).collect();
        live.sort_unstable();
        live
    }

    /// Waits until the commits are at the end, so that every record is finished or in the retry topic.
    pub async fn until_committed(&self) {
        let group = self.watch();
        eventually("the commits reach the end", async || group.ends().await == Some(group.commits().await)).await;
    }

    /// Waits until nothing is left in the source or the retry topic.
    pub async fn until_drained(&self) {
        self.until_committed().await;
        eventually("every retry entry has ended", async || self.live_entries().await.is_empty()).await;
    }
}
