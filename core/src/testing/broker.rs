use std::collections::BTreeMap;
use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::{DeadLetter, TestMessage, session};
use crate::adapter::{Attempts, Epoch, Link, Profile, Record, Source, WaitsIn};
use crate::{Error, Header, Origin};

/// A broker in memory, for one consumer at a time. Clones share it, and what it holds outlives a consumer.
#[derive(Clone, Debug)]
pub struct MemoryBroker {
    pub(super) state: Arc<watch::Sender<State>>,
    waiting: WaitsIn,
    seed: u64,
}

#[derive(Debug, Default)]
pub(super) struct State {
    /// Every message that is not settled, by offset.
    pub messages: BTreeMap<i64, Stored>,
    pub dead_letters: Vec<DeadLetter>,
    pub published: i64,
    pub set_aside: u64,
    pub epochs: Epoch,
    /// How many consumers in a row will have died, if the current one does.
    pub crashes: u32,
    pub interruption: Option<Interruption>,
}

#[derive(Debug)]
pub(super) struct Stored {
    pub record: Arc<MemoryRecord>,
    /// Its attempts and due time, once it has waited.
    pub waiting: Option<(Attempts, Instant)>,
    /// The side queue that it is in, and its place there.
    pub aside: Option<(usize, u64)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Interruption {
    Rebalance,
    Disconnect,
}

/// The in-memory broker's form of a message.
#[derive(Debug)]
pub struct MemoryRecord {
    pub(super) message: TestMessage,
    pub(super) offset: i64,
}

impl MemoryBroker {
    /// Behaves like a Kafka partition: keys keep their order, across retries too.
    pub fn log() -> Self {
        Self { state: Arc::default(), waiting: WaitsIn::Engine, seed: 0 }
    }

    /// Behaves like a RabbitMQ queue: a retry goes back to the broker, unless the consumer asks for an order.
    pub fn queue() -> Self {
        Self { waiting: WaitsIn::Broker { max_hold: Duration::from_secs(600) }, ..Self::log() }
    }

    /// Chooses the jitter. On virtual time, the same seed gives the same run.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Adds a message.
    pub fn publish(&self, message: TestMessage) {
        self.state.send_modify(|state| {
            let offset = state.published;
            state.published += 1;
            state.messages.insert(
                offset,
                Stored { record: Arc::new(MemoryRecord { message, offset }), waiting: None, aside: None },
            );
        });
    }

    /// Ends when every message is finished or dead-lettered. Give it to [`run_until`](crate::Runner::run_until).
    pub fn drained(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut state = self.state.subscribe();
        async move { drop(state.wait_for(|state| state.messages.is_empty()).await) }
    }

    /// The dead letters so far, oldest first.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        self.state.borrow().dead_letters.clone()
    }

    /// Takes the messages away from the consumer gracefully, and gives them back.
    pub fn rebalance(&self) {
        self.state.send_modify(|state| state.interruption = Some(Interruption::Rebalance));
    }

    /// Takes the messages away from the consumer without warning, and gives them back.
    pub fn disconnect(&self) {
        self.state.send_modify(|state| state.interruption = Some(Interruption::Disconnect));
    }
}

impl Source for MemoryBroker {
    type Record = MemoryRecord;

    fn profile(&self, _consumer: &str) -> Result<Profile, Error> {
        Ok(Profile { waiting: self.waiting, wake_on_ack: true, seed: Some(self.seed) })
    }

    async fn run(self, link: Link<MemoryRecord>) -> Result<(), Error> {
        session::serve(&self.state, self.waiting, link).await;
        Ok(())
    }
}

impl Record for MemoryRecord {
    fn payload(&self) -> Option<&[u8]> {
        (!self.message.is_tombstone).then_some(&self.message.payload)
    }

    fn key(&self) -> Option<&[u8]> {
        self.message.key.as_deref()
    }

    fn headers(&self) -> Vec<Header<'_>> {
        self.message.borrowed_headers()
    }

    fn origin(&self) -> Origin<'_> {
        Origin { source: "memory", partition: Some(0), offset: Some(self.offset) }
    }

    fn size(&self) -> usize {
        let TestMessage { key, payload, headers, .. } = &self.message;
        let headers: usize = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        key.as_ref().map_or(0, Vec::len) + payload.len() + headers
    }
}
