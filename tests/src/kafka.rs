use std::time::Duration;

use futures_util::future::join_all;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{Header, Headers, OwnedHeaders, OwnedMessage};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use steadfast::testing::{DeadLetter, TestMessage};
use steadfast_kafka::Kafka;

use crate::servers::{self, Server};
use crate::{Broker, CONSUMER, RealBroker, clean_up, eventually, parse_dead_letter, unique_name};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A topic and a group on a real Kafka. Every topic whose name starts with that topic's is deleted with it.
pub struct KafkaFixture {
    /// The bootstrap address.
    pub brokers: String,
    /// The source topic.
    pub topic: String,
    /// The group that [`Broker::source`] joins.
    pub group: String,
    /// For records that a [`TestMessage`] cannot express.
    pub producer: FutureProducer,
    /// For changing topics.
    pub admin: AdminClient<DefaultClientContext>,
    _server: Server,
}

impl KafkaFixture {
    /// The source's partitions.
    pub const PARTITIONS: i32 = 4;

    async fn with_partitions(partitions: i32) -> Self {
        let server = servers::kafka().await;
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &server.address).set("enable.idempotence", "true");
        let topic = unique_name();
        let fixture = Self {
            brokers: server.address.clone(),
            group: format!("{topic}-{CONSUMER}"),
            topic,
            producer: config.set("message.max.bytes", "100000000").create().unwrap(),
            admin: config.create().unwrap(),
            _server: server,
        };
        // The test broker would delete a record with an old timestamp within a second.
        fixture.create_topic(&fixture.topic, partitions, &[("retention.ms", "-1")]).await;
        fixture
    }

    /// The retry topic's name.
    pub fn retry_topic(&self) -> String {
        format!("{}.{}.retry", self.topic, self.group)
    }

    /// The dead-letter topic's name.
    pub fn dlq_topic(&self) -> String {
        format!("{}.{}.dlq", self.topic, self.group)
    }

    /// Creates a topic, and waits until it can be used.
    pub async fn create_topic(&self, name: &str, partitions: i32, config: &[(&str, &str)]) {
        let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(1));
        topic.config.extend(config);
        let created = self.admin.create_topics([&topic], &AdminOptions::new().request_timeout(Some(TIMEOUT))).await;
        created.unwrap_or_else(|error| panic!("no Kafka at {}: {error}", self.brokers)).remove(0).unwrap();
        let name = name.to_owned();
        let exists = |reader: &BaseConsumer, name: &str| partitions_of(reader, name) > 0;
        eventually("the topic exists", async || self.inspect(&name, exists).await).await;
    }

    /// The names of the topics that start with the source's, without that start.
    pub async fn topics(&self) -> Vec<String> {
        self.inspect(&self.topic, |reader, prefix| {
            let all = reader.fetch_metadata(None, TIMEOUT).unwrap();
            let names = all.topics().iter().filter_map(|topic| topic.name().strip_prefix(prefix));
            let mut names: Vec<_> = names.map(str::to_owned).collect();
            names.sort();
            names
        })
        .await
    }

    /// Every record in a topic. One that does not exist has none.
    pub async fn records(&self, topic: &str) -> Vec<OwnedMessage> {
        self.inspect(topic, |reader, topic| {
            let mut unread = partitions_of(reader, topic);
            let mut all = every_partition(topic, unread);
            all.set_all_offsets(Offset::Beginning).unwrap();
            reader.assign(&all).unwrap();
            let mut records = Vec::new();
            while unread > 0 {
                match reader.poll(TIMEOUT).expect("the topic can be read") {
                    Err(KafkaError::PartitionEOF(partition)) => {
                        let mut done = TopicPartitionList::new();
                        done.add_partition(topic, partition);
                        reader.incremental_unassign(&done).unwrap();
                        unread -= 1;
                    }
                    record => records.push(record.unwrap().detach()),
                }
            }
            records
        })
        .await
    }

    /// The sum of the group's committed offsets.
    pub async fn committed(&self) -> i64 {
        self.inspect(&self.topic, |reader, topic| {
            let offsets =
                reader.committed_offsets(every_partition(topic, partitions_of(reader, topic)), TIMEOUT).unwrap();
            offsets.elements().iter().map(|found| found.offset().to_raw().unwrap().max(0)).sum()
        })
        .await
    }

    /// Runs blocking calls with a client in the group that never joins it.
    pub async fn inspect<T: Send + 'static>(
        &self,
        topic: &str,
        look: impl FnOnce(&BaseConsumer, &str) -> T + Send + 'static,
    ) -> T {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("group.id", &self.group).set("enable.auto.commit", "false");
        config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
        let topic = topic.to_owned();
        tokio::task::spawn_blocking(move || look(&config.create().unwrap(), &topic)).await.unwrap()
    }
}

fn partitions_of(reader: &BaseConsumer, topic: &str) -> i32 {
    reader.fetch_metadata(Some(topic), TIMEOUT).unwrap().topics()[0].partitions().len().try_into().unwrap()
}

fn every_partition(topic: &str, count: i32) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for partition in 0..count {
        list.add_partition(topic, partition);
    }
    list
}

impl Broker for KafkaFixture {
    type Source = Kafka;
    const KEEPS_ORDER: bool = true;

    async fn create() -> Self {
        Self::with_partitions(Self::PARTITIONS).await
    }

    fn source(&self) -> Kafka {
        Kafka::new(&self.brokers).topic(&self.topic).group(&self.group)
    }

    async fn publish(&self, messages: &[TestMessage]) {
        let deliveries = messages.iter().map(|message| {
            let add = |headers: OwnedHeaders, (key, value): &(String, Vec<u8>)| {
                headers.insert(Header { key, value: Some(value) })
            };
            let mut record = FutureRecord::to(&self.topic).payload(&message.payload);
            record.key = message.key.as_ref();
            let record = record.headers(message.headers.iter().fold(OwnedHeaders::new(), add));
            self.producer.send_result(record).map_err(|(error, _)| error).unwrap()
        });
        for delivery in join_all(deliveries).await {
            delivery.unwrap().unwrap();
        }
    }

    async fn dead_letters(&self) -> Vec<DeadLetter> {
        self.dead_letters_at(&self.dlq_topic()).await
    }
}

impl RealBroker for KafkaFixture {
    async fn create_undivided() -> Self {
        Self::with_partitions(1).await
    }

    fn destination(&self) -> String {
        format!("{}-refused", self.topic)
    }

    async fn dead_letters_at(&self, topic: &str) -> Vec<DeadLetter> {
        let parse = |record: &OwnedMessage| {
            let headers = record.headers().into_iter().flat_map(Headers::iter);
            parse_dead_letter(TestMessage {
                key: record.key().map(<[u8]>::to_vec),
                payload: record.payload().unwrap_or_default().to_vec(),
                is_tombstone: record.payload().is_none(),
                headers: headers
                    .map(|header| (header.key.to_owned(), header.value.unwrap_or_default().to_vec()))
                    .collect(),
            })
        };
        self.records(topic).await.iter().map(parse).collect()
    }
}

impl Drop for KafkaFixture {
    fn drop(&mut self) {
        let Ok(all) = self.admin.inner().fetch_metadata(None, TIMEOUT) else { return };
        let topics: Vec<_> = all.topics().iter().map(|it| it.name()).filter(|it| it.starts_with(&self.topic)).collect();
        clean_up(async {
            drop(self.admin.delete_topics(&topics, &AdminOptions::new().request_timeout(Some(TIMEOUT))).await)
        });
    }
}
