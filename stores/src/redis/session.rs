//! The connections and the cluster's layout, which last until something fails.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{Value, cmd};
use tokio::sync::OnceCell;

use super::Shared;
use super::connection::Connection;
use super::fault::Fault;
use super::slots::Slots;
use super::url::Address;

/// How long a node has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(200);
const MOST_HEAD_STARTS: u32 = 10;

pub(super) struct Session {
    /// The node that answered first.
    entry: Address,
    /// `None` for a single server.
    slots: Mutex<Option<Slots>>,
    connections: Mutex<BTreeMap<Address, Arc<OnceCell<Arc<Connection>>>>>,
}

impl Session {
    /// Tries the URL's nodes and those that the cluster last named, beginning with another each time, since one that
    /// is cut off from the rest gives an old layout.
    pub async fn open(shared: &Shared) -> Result<Self, Fault> {
        let mut nodes = shared.url.seeds.clone();
        nodes.extend(shared.known_nodes.lock().iter().filter(|node| !shared.url.seeds.contains(node)).cloned());
        let first = shared.sessions_opened.fetch_add(1, Relaxed) % nodes.len();
        nodes.rotate_left(first);
        let mut tries = FuturesUnordered::new();
        for (turn, node) in (0..).zip(nodes) {
            tries.push(async move {
                tokio::time::sleep(HEAD_START * u32::min(turn, MOST_HEAD_STARTS)).await;
                Self::enter_by(shared, node).await
            });
        }
        loop {
            match tries.next().await {
                Some(Err(_)) if !tries.is_empty() => {}
                Some(outcome) => return outcome,
                None => return Err(Fault { text: "the URL names no node".to_owned(), is_stale: false }),
            }
        }
    }

    async fn enter_by(shared: &Shared, entry: Address) -> Result<Self, Fault> {
        let session = Self { entry, slots: Mutex::default(), connections: Mutex::default() };
        session.learn_layout(shared, &session.entry).await?;
        // Servers that know nothing of each other would each have some of the ids.
        if !session.is_cluster() && shared.url.seeds != [session.entry.clone()] {
            let remedy = "name one server, or only a cluster's nodes and allow this user +cluster|slots";
            return Err(Fault::new(&session.entry, format!("does not answer as a cluster's node; {remedy}")));
        }
        Ok(session)
    }

    pub async fn learn_layout(&self, shared: &Shared, node: &Address) -> Result<(), Fault> {
        match self.connection(shared, node).await?.ask(cmd("CLUSTER").arg("SLOTS")).await? {
            Value::Array(ranges) => {
                let (slots, nodes) = Slots::parse(&ranges, node);
                *self.slots.lock() = Some(slots);
                if !nodes.is_empty() {
                    *shared.known_nodes.lock() = nodes;
                }
                Ok(())
            }
            // It is a single server, or will not say.
            Value::ServerError(error) if matches!(error.code(), "ERR" | "NOPERM") => Ok(()),
            Value::ServerError(error) => Err(Fault::refusal(node, &error)),
            _ => Err(Fault::unintelligible(node)),
        }
    }

    pub fn is_cluster(&self) -> bool {
        self.slots.lock().is_some()
    }

    pub fn owner(&self, key: &str) -> Address {
        self.slots.lock().as_ref().and_then(|slots| slots.owner(key)).unwrap_or(&self.entry).clone()
    }

    pub async fn connection(&self, shared: &Shared, node: &Address) -> Result<Arc<Connection>, Fault> {
        let cell = self.connections.lock().entry(node.clone()).or_default().clone();
        cell.get_or_try_init(|| async { Connection::open(shared, node).await.map(Arc::new) }).await.cloned()
    }
}
