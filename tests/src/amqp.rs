use futures_util::future::join_all;
use lapin::message::Delivery;
use lapin::options::{
    BasicGetOptions, BasicPublishOptions, ConfirmSelectOptions, ExchangeDeclareOptions, ExchangeDeleteOptions,
    QueueBindOptions, QueueDeclareOptions, QueueDeleteOptions,
};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, ExchangeKind, Queue};
use steadfast::testing::{DeadLetter, TestMessage};
use steadfast_amqp::Amqp;

use crate::servers::{self, Server};
use crate::{Broker, RealBroker, clean_up, parse_dead_letter, rabbitmqctl, unique_name};

/// A quorum queue on a real RabbitMQ, behind a fanout exchange of the same name.
pub struct AmqpFixture {
    /// The broker's URL.
    pub url: String,
    /// The source queue.
    pub queue: String,
    connection: tokio::sync::Mutex<Connection>,
    /// Arguments for `rabbitmqctl`, to be run last to first.
    pub(crate) undo: parking_lot::Mutex<Vec<Vec<String>>>,
    _server: Server,
}

impl AmqpFixture {
    /// The last parts of the names of the consumer's delay queues.
    pub const DELAY_QUEUES: [&str; 8] =
        ["retry.100ms", "retry.500ms", "retry.2s", "retry.8s", "retry.30s", "retry.2m", "retry.10m", "retry.1h"];

    pub(crate) async fn at(url: String, server: Server) -> Self {
        let connection = connect(&url).await.into();
        let fixture = Self { url, queue: unique_name(), connection, undo: Default::default(), _server: server };
        fixture.declare_source("quorum").await;
        fixture
    }

    /// The name of one of the consumer's own queues.
    pub fn own_queue(&self, suffix: &str) -> String {
        format!("steadfast.{}.{suffix}", self.queue)
    }

    /// A new channel with confirms on.
    pub async fn channel(&self) -> Channel {
        let mut connection = self.connection.lock().await;
        if !connection.status().connected() {
            *connection = connect(&self.url).await;
        }
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        channel
    }

    /// Declares the source queue, of this type, and binds it.
    pub async fn declare_source(&self, kind: &str) {
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
        self.declare_source_with(arguments).await;
    }

    /// Declares the source queue, with these arguments, and binds it.
    pub async fn declare_source_with(&self, arguments: FieldTable) {
        let (channel, name) = (self.channel().await, || self.queue.as_str().into());
        channel.queue_declare(name(), durable(), arguments).await.unwrap();
        let lasting = ExchangeDeclareOptions { durable: true, ..ExchangeDeclareOptions::default() };
        channel.exchange_declare(name(), ExchangeKind::Fanout, lasting, FieldTable::default()).await.unwrap();
        channel
            .queue_bind(name(), name(), "".into(), QueueBindOptions::default(), FieldTable::default())
            .await
            .unwrap();
    }

    /// The name of an exchange for dead letters, and of a queue behind it. Neither exists until it is declared.
    pub fn team_dlx(&self) -> String {
        format!("dead.{}", self.queue)
    }

    /// Declares [`team_dlx`](Self::team_dlx), and its queue with this binding.
    pub async fn declare_team_dlx(&self, kind: ExchangeKind, key: &str, binding: FieldTable) {
        let (channel, name) = (self.channel().await, || self.team_dlx().into());
        channel.exchange_declare(name(), kind, ExchangeDeclareOptions::default(), FieldTable::default()).await.unwrap();
        channel.queue_declare(name(), durable(), FieldTable::default()).await.unwrap();
        channel.queue_bind(name(), name(), key.into(), QueueBindOptions::default(), binding).await.unwrap();
    }

    /// Deletes a queue.
    pub async fn delete(&self, queue: &str) {
        self.channel().await.queue_delete(queue.into(), QueueDeleteOptions::default()).await.unwrap();
    }

    /// A queue's counts of ready messages and of consumers, if it exists.
    pub async fn inspect(&self, queue: &str) -> Option<Queue> {
        let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
        self.channel().await.queue_declare(queue.into(), passive, FieldTable::default()).await.ok()
    }

    /// The ready messages in a queue, which are then put back.
    pub async fn peek(&self, queue: &str) -> Vec<Delivery> {
        let Some(ready) = self.inspect(queue).await.map(|queue| queue.message_count()) else { return Vec::new() };
        let (channel, mut deliveries) = (self.channel().await, Vec::new());
        while let Some(message) = channel.basic_get(queue.into(), BasicGetOptions::default()).await.unwrap() {
            deliveries.push(message.delivery);
        }
        channel.close(200, "OK".into()).await.unwrap();
        let restored = async || {
            self.inspect(queue).await.unwrap().message_count() as usize >= deliveries.len().max(ready as usize)
        };
        crate::eventually("the messages are back", restored).await;
        deliveries
    }

    /// Publishes to the source: a routing key, a payload and properties for each message.
    pub async fn publish_raw(&self, messages: impl IntoIterator<Item = (&str, &[u8], BasicProperties)>) {
        let (channel, mut confirms) = (self.channel().await, Vec::new());
        for (key, payload, properties) in messages {
            let (exchange, options) = (self.queue.as_str().into(), BasicPublishOptions::default());
            confirms.push(channel.basic_publish(exchange, key.into(), options, payload, properties).await.unwrap());
        }
        assert!(join_all(confirms).await.into_iter().all(|confirm| confirm.unwrap().is_ack()));
    }
}

impl Broker for AmqpFixture {
    type Source = Amqp;
    const KEEPS_ORDER: bool = false;

    async fn create() -> Self {
        let server = servers::rabbitmq().await;
        Self::at(server.address.clone(), server).await
    }

    fn source(&self) -> Amqp {
        Amqp::new(&self.url).queue(&self.queue)
    }

    async fn publish(&self, messages: &[TestMessage]) {
        self.publish_raw(messages.iter().map(|message| {
            let mut headers = FieldTable::default();
            for (name, value) in &message.headers {
                headers.insert(name.as_str().into(), AMQPValue::LongString(value.clone().into()));
            }
            let key = std::str::from_utf8(message.key.as_deref().unwrap_or_default()).unwrap();
            (key, &message.payload[..], BasicProperties::default().with_headers(headers))
        }))
        .await;
    }

    async fn dead_letters(&self) -> Vec<DeadLetter> {
        self.dead_letters_at(&self.own_queue("dlq")).await
    }
}

impl RealBroker for AmqpFixture {
    async fn create_undivided() -> Self {
        Self::create().await
    }

    fn destination(&self) -> String {
        self.own_queue("refused")
    }

    async fn dead_letters_at(&self, queue: &str) -> Vec<DeadLetter> {
        let parse = |delivery: Delivery| {
            let headers = delivery.properties.headers().iter().flat_map(FieldTable::inner);
            let texts = headers
                .filter_map(|(name, value)| Some((name.to_string(), value.as_long_string()?.as_bytes().to_vec())));
            parse_dead_letter(TestMessage {
                key: None,
                headers: texts.collect(),
                payload: delivery.data,
                is_tombstone: false,
            })
        };
        self.peek(queue).await.into_iter().map(parse).collect()
    }
}

impl Drop for AmqpFixture {
    fn drop(&mut self) {
        let own = Self::DELAY_QUEUES
            .into_iter()
            .chain(["retry.due", "retry.held", "retry.aside.0", "retry.aside.1", "retry.aside.2", "dlq", "refused"])
            .map(|suffix| self.own_queue(suffix));
        let exchanges = [self.queue.clone(), self.team_dlx()];
        let queues: Vec<_> = own.chain(exchanges.clone()).collect();
        clean_up(async {
            let connection = connect(&self.url).await;
            let channel = connection.create_channel().await.unwrap();
            for queue in queues {
                channel.queue_delete(queue.into(), QueueDeleteOptions::default()).await.unwrap();
            }
            for exchange in exchanges {
                channel.exchange_delete(exchange.into(), ExchangeDeleteOptions::default()).await.unwrap();
            }
        });
        for arguments in self.undo.get_mut().iter().rev() {
            clean_up(async { drop(rabbitmqctl(&arguments.iter().map(String::as_str).collect::<Vec<_>>()).await) });
        }
    }
}

async fn connect(url: &str) -> Connection {
    let connected = Connection::connect(url, ConnectionProperties::default()).await;
    connected.unwrap_or_else(|error| panic!("no RabbitMQ at STEADFAST_TEST_AMQP: {error}"))
}

fn durable() -> QueueDeclareOptions {
    QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() }
}
