//! Taking partitions over, and handing them on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaError;
use steadfast::Error;
use steadfast::adapter::{CLOSE_TIMEOUT, Epoch, Event};

use super::{Driver, find};
use crate::group::Rebalance;
use crate::partition::Partition;
use crate::restore::{Request, Restore};
use crate::settings::Route;

/// How long a rebalance waits for the last copies. Without them the commit is lower, and some work is repeated.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
/// What a stop keeps back for its commit.
const COMMIT_TIME: Duration = Duration::from_millis(1500);
const MEMBERSHIP: &str = "group";
const EVICTED: &str = "lost its place in the group, so work since the last commit runs again; rejoining. \
                       Check that the cluster is reachable";

pub(super) struct Owned {
    pub partition: Partition,
    pub paused: bool,
    pub revoked: bool,
    pub committed: Option<i64>,
}

/// A revocation in progress.
pub(super) struct Handover {
    rebalance: Rebalance,
    epochs: Vec<Epoch>,
    /// Set once the engine has let go.
    flush_by: Option<Instant>,
}

pub(super) fn client_error(error: KafkaError) -> Error {
    Error::Broker(format!("the Kafka client failed ({error}); start the consumer again"))
}

impl Driver {
    pub(super) fn rebalance(&mut self, rebalance: Rebalance) -> Result<(), Error> {
        let consumer = &self.link.consumer;
        if rebalance.assigns {
            self.evicted = false;
            self.link.health.resolved(MEMBERSHIP);
            if !rebalance.partitions.is_empty() {
                tracing::info!(consumer, partitions = rebalance.partitions.len(), "was assigned partitions");
            }
            for (topic, number) in &rebalance.partitions {
                if let Some(route) = self.plan.route(topic) {
                    self.own(route, *number);
                }
            }
            return self.group.answer(&rebalance).map_err(client_error);
        }
        let mut epochs = Vec::new();
        for owned in &mut self.owned {
            let Partition { route, number, epoch, .. } = &owned.partition;
            if rebalance.partitions.iter().any(|(topic, revoked)| revoked == number && *topic == route.source) {
                owned.revoked = true;
                epochs.push(*epoch);
            }
        }
        self.output.deliveries.retain(|(record, _)| !epochs.contains(&record.epoch));
        if self.group.consumer.assignment_lost() {
            self.link.health.problem(MEMBERSHIP, EVICTED);
            self.evicted = true;
            self.events.push(Event::Lost(epochs));
            return self.unassign(&rebalance);
        }
        tracing::info!(consumer, partitions = epochs.len(), "handing partitions over");
        self.events.push(Event::Revoked(epochs.clone()));
        self.handover = Some(Handover { rebalance, epochs, flush_by: None });
        Ok(())
    }

    fn own(&mut self, route: Arc<Route>, number: i32) {
        self.epochs += 1;
        let partition = Partition::new(route, number, self.epochs, self.plan.group.as_str().into(), fastrand::u64(..));
        self.owned.push(Owned { partition, paused: false, revoked: false, committed: None });
    }

    pub(super) fn advance_restore(&mut self) -> Result<(), Error> {
        if let Some(restore) = &self.restore {
            let Some(restored) = restore.poll() else { return Ok(()) };
            self.restore = None;
            for (epoch, restored) in restored {
                if let Some(owned) = self.owned.iter_mut().find(|it| it.partition.epoch == epoch && !it.revoked) {
                    owned.partition.restore(restored, &mut self.output);
                }
            }
        }
        let mut requests: Vec<Request> = Vec::new();
        for Owned { partition, .. } in self.owned.iter().filter(|owned| owned.is_restoring()) {
            match requests.iter_mut().find(|(route, _)| route.source == partition.route.source) {
                Some((_, epochs)) => drop(epochs.insert(partition.number, partition.epoch)),
                None => requests.push((Arc::clone(&partition.route), [(partition.number, partition.epoch)].into())),
            }
        }
        // This member's own late writes for partitions that it lost must be in the log that it reads.
        let is_owned = |epoch| self.owned.iter().any(|owned| owned.partition.epoch == epoch);
        if !requests.is_empty() && self.writer.epochs_in_flight().all(is_owned) {
            self.restore = Some(Restore::start(Arc::clone(&self.plan), requests, self.link.health.clone())?);
        }
        Ok(())
    }

    pub(super) fn released(&mut self, now: Instant, epochs: &[Epoch]) {
        if let Some(handover) = self.handover.as_mut().filter(|handover| handover.epochs == epochs) {
            handover.flush_by = Some(now + FLUSH_TIMEOUT);
            for &epoch in epochs {
                find(&mut self.owned, epoch).into_iter().for_each(|partition| partition.hand_over(&mut self.output));
            }
        }
    }

    pub(super) fn advance_handover(&mut self, now: Instant) -> Result<(), Error> {
        let revoked = || self.owned.iter().filter(|owned| owned.revoked).map(|owned| &owned.partition);
        let ready = |handover: &mut Handover| {
            handover.flush_by.is_some_and(|deadline| deadline <= now || revoked().all(Partition::is_flushed))
        };
        let Some(handover) = self.handover.take_if(ready) else { return Ok(()) };
        if let Err(error) = self.group.commit(revoked(), CommitMode::Sync) {
            tracing::warn!(consumer = self.link.consumer, %error, "the handover's commit failed; some work runs again");
        }
        self.unassign(&handover.rebalance)
    }

    fn unassign(&mut self, rebalance: &Rebalance) -> Result<(), Error> {
        // librdkafka would remember a pause until the partition came back.
        let paused: Vec<_> = self.owned.iter().filter(|it| it.revoked && it.paused).map(|it| &it.partition).collect();
        self.group.resume(&paused).map_err(client_error)?;
        self.owned.retain(|owned| !owned.revoked);
        self.group.answer(rebalance).map_err(client_error)
    }

    pub(super) fn begin_close(&mut self, now: Instant) {
        self.close_by = Some(now + CLOSE_TIMEOUT.saturating_sub(COMMIT_TIME));
        self.owned.iter_mut().for_each(|owned| owned.partition.hand_over(&mut self.output));
    }

    pub(super) fn close(&mut self) -> Result<(), Error> {
        let partitions = || self.owned.iter().map(|owned| &owned.partition);
        match self.group.commit(partitions(), CommitMode::Sync) {
            Ok(()) if !self.evicted && partitions().all(Partition::is_flushed) => Ok(()),
            Ok(()) => Err(Error::Unconfirmed(CLOSE_TIMEOUT)),
            Err(error) => Err(Error::Broker(format!(
                "the last commit failed ({error}), so some finished messages may run again; check the cluster"
            ))),
        }
    }
}

impl Owned {
    pub fn is_restoring(&self) -> bool {
        !self.partition.is_restored() && !self.revoked
    }
}

/// The client cannot close while a rebalance is unanswered.
impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(handover) = self.handover.take() {
            let _ = self.group.answer(&handover.rebalance);
        }
    }
}
