//! Finds the side queues that this consumer does not fill: those of a deployment that had more routes.
//!
//! AMQP cannot list queues, so they are asked for by number until one is missing. The broker logs that as an error, so
//! it is done only at first, and when a replica has begun or ceased to read.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use lapin::options::QueueDeclareOptions;
use lapin::protocol::AMQPSoftError::ACCESSREFUSED;
use lapin::types::{FieldTable, ShortString};
use lapin::{Channel, Queue};

use crate::connection::Connection;
use crate::fault::{channel_refusal, is_missing};
use crate::settings::Plan;

const LOOK_INTERVAL: Duration = Duration::from_secs(5);

struct Search {
    plan: Arc<Plan>,
    connection: Arc<Connection>,
    /// Its own, because asking for a missing queue closes it.
    channel: Option<Channel>,
    /// How many there were at the last search. The due queue tells; the held queue counts only its active one.
    replicas: Option<u32>,
    found: Vec<ShortString>,
    pause: Duration,
}

/// Gives the leftover queues that have messages ready: at once, and then every few seconds.
pub(crate) fn watch(plan: Arc<Plan>, connection: Arc<Connection>) -> BoxStream<'static, Vec<ShortString>> {
    let search = Search { plan, connection, channel: None, replicas: None, found: Vec::new(), pause: Duration::ZERO };
    let next = |mut search: Search| async move {
        loop {
            tokio::time::sleep(std::mem::replace(&mut search.pause, LOOK_INTERVAL)).await;
            match search.look().await {
                Ok(with_messages) => return Some((with_messages, search)),
                // The session notices a lost connection by itself, and a queue whose node is down comes back.
                Err(error) => tracing::debug!(%error, "cannot look for leftover side queues"),
            }
        }
    };
    stream::unfold(search, next).boxed()
}

impl Search {
    async fn look(&mut self) -> lapin::Result<Vec<ShortString>> {
        let replicas = self.inspect(self.plan.due.clone()).await?.map(|due| due.consumer_count());
        if replicas != self.replicas {
            self.find_more().await?;
            self.replicas = replicas;
        }
        let mut with_messages = Vec::new();
        for name in self.found.clone() {
            match self.inspect(name.clone()).await? {
                Some(queue) => with_messages.extend((queue.message_count() > 0).then_some(name)),
                None => self.found.retain(|found| *found != name),
            }
        }
        Ok(with_messages)
    }

    async fn find_more(&mut self) -> lapin::Result<()> {
        for number in self.plan.side_queues.len().. {
            let Ok(name) = ShortString::try_new(format!("{}{number}", self.plan.side_prefix)) else { break };
            if !self.found.contains(&name) {
                if self.inspect(name.clone()).await?.is_none() {
                    break;
                }
                self.found.push(name);
            }
        }
        Ok(())
    }

    /// `None` if it is missing, or hidden from this account.
    async fn inspect(&mut self, name: ShortString) -> lapin::Result<Option<Queue>> {
        let channel = match self.channel.take().filter(|channel| channel.status().connected()) {
            Some(channel) => channel,
            None => self.connection.create_channel().await?,
        };
        let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
        match self.channel.insert(channel).queue_declare(name, passive, FieldTable::default()).await {
            Ok(queue) => Ok(Some(queue)),
            Err(error) => match channel_refusal(&error) {
                Some((kind, why)) if kind == ACCESSREFUSED || is_missing(why) => Ok(None),
                _ => Err(error),
            },
        }
    }
}
