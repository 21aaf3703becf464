//! Reading records, and pushing back when the engine has no room.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use rdkafka::Message;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use steadfast::Error;
use steadfast::adapter::{Flow, Intake};

use super::Driver;
use super::assignment::{MEMBERSHIP, client_error};
use crate::record::Content;
use crate::source::{CONNECTION, failed, spawn, unreachable};
use crate::state::partition::Partition;
use crate::topology;

/// A pause throws the prefetch away. So without room, one record is taken this often instead, which keeps the
/// membership and finds any rebalance.
const TRICKLE: Duration = Duration::from_millis(250);
/// The records and bytes that may gather that way before there is a pause after all.
const MOST_HELD: (usize, usize) = (1024, 8 << 20);
/// The most records read before the engine gets them.
const BATCH: usize = 1024;
const PING_INTERVAL: Duration = Duration::from_secs(1);

impl Driver {
    pub(super) fn take_records(&mut self, now: Instant, wall: SystemTime, mut flow: Flow) -> Result<(), Error> {
        if self.is_congested() {
            flow.messages = 0;
        }
        self.partitions.output.deliver(&mut flow, wall);
        let is_wanted = self.partitions.wanted();
        let has_room = flow.has_room() && !self.partitions.iter().all(Partition::is_restoring);
        if has_room {
            self.pauses.resume(&self.group, &self.partitions, is_wanted).map_err(client_error)?;
        } else if now < self.last_poll + TRICKLE {
            return Ok(());
        } else {
            let (records, bytes) = self.partitions.output.backlog();
            if flow.intake == Intake::Paused || records >= MOST_HELD.0 || bytes >= MOST_HELD.1 {
                self.pauses.pause(&self.group, self.partitions.iter()).map_err(client_error)?;
            }
        }
        // A member without partitions waits for nothing but the group.
        if self.partitions.iter().len() > 0 {
            self.last_poll = now;
        }

        let group = Arc::clone(&self.group);
        for _ in 0..BATCH {
            match group.consumer.poll(Duration::ZERO) {
                Some(Ok(message)) => {
                    let content = Content::copy(&message, self.partitions.output.spares.buffers());
                    let partition = self.partitions.read(message.topic(), message.partition(), content);
                    // Only now, since one that has nothing more to deliver costs nothing.
                    if let Some(partition) = partition.filter(|partition| !is_wanted(partition)) {
                        self.pauses.pause(&group, [partition]).map_err(client_error)?;
                    }
                    self.partitions.output.deliver(&mut flow, wall);
                    if !has_room || !flow.has_room() {
                        return Ok(());
                    }
                }
                Some(Err(error)) => self.report(error)?,
                // An event looks like an empty queue, and only an empty queue's next record wakes this thread.
                None => match group.take_rebalance() {
                    Some(rebalance) => {
                        self.last_poll = now;
                        self.rebalance(now, rebalance)?;
                        break;
                    }
                    None if group.take_event() => {}
                    None => return Ok(()),
                },
            }
        }
        thread::current().unpark();
        Ok(())
    }

    fn report(&mut self, error: KafkaError) -> Result<(), Error> {
        if let Some((code, reason)) = self.group.consumer.client().fatal_error() {
            return Err(failed(&self.plan, code, &reason));
        }
        let (mut problem, is_news) = (None, self.ping.as_ref().is_none_or(JoinHandle::is_finished));
        match error.rdkafka_error_code() {
            // One broker of several going away is routine.
            Some(RDKafkaErrorCode::BrokerTransportFailure) => return Ok(()),
            // The cluster answers all the while, so only an assignment shows that these have passed.
            Some(RDKafkaErrorCode::InconsistentGroupProtocol | RDKafkaErrorCode::GroupAuthorizationFailed) => {
                self.link.health.problem(MEMBERSHIP, unreachable(&self.plan, &self.group, &error.to_string()));
                return Ok(());
            }
            Some(RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::UnknownPartition) if is_news => {
                let is_gone = |topic: &String| matches!(topology::shape(self.group.consumer.client(), topic), Ok(None));
                let gone = self.plan.routes().into_iter().map(|route| route.source.clone()).find(is_gone);
                problem = gone.map(|topic| format!("topic {topic} is gone; create it again, or stop reading it"));
            }
            _ => {}
        }
        if is_news {
            let problem = problem.unwrap_or_else(|| unreachable(&self.plan, &self.group, &error.to_string()));
            self.link.health.problem(CONNECTION, problem);
            let (group, plan, health) = (Arc::downgrade(&self.group), Arc::clone(&self.plan), self.link.health.clone());
            let ping = move || {
                loop {
                    thread::sleep(PING_INTERVAL);
                    let Some(group) = group.upgrade() else { return };
                    let exists = |topic: &str| matches!(topology::shape(group.consumer.client(), topic), Ok(Some(_)));
                    if plan.routes().iter().all(|route| exists(&route.source)) {
                        return health.resolved(CONNECTION);
                    }
                }
            };
            self.ping = Some(spawn("steadfast-ping", ping)?);
        }
        Ok(())
    }
}
