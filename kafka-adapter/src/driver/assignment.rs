//! Taking partitions over, and handing them on.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use steadfast::Error;
use steadfast::adapter::{CLOSE_TIMEOUT, Epoch};

use super::{Driver, try_commit};
use crate::group::Rebalance;
use crate::state::partition::Partition;
use crate::topology::{self, Problem};

/// How long a rebalance waits for the last copies. Without them the commit is lower, and some work is repeated.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
/// What a stop keeps back for its commit.
const COMMIT_TIME: Duration = Duration::from_millis(1500);
const RETRY_AFTER: Duration = Duration::from_millis(250);
pub(super) const MEMBERSHIP: &str = "group";
const EVICTED: &str = "lost its place in the group, so work since the last commit runs again; rejoining. \
                       Check that the cluster is reachable";

/// A rebalance that has yet to be answered.
pub(super) struct Change {
    rebalance: Rebalance,
    step: Step,
}

enum Step {
    /// The partitions' offsets are looked up at this time.
    TakeOver {
        at: Instant,
        tries: u32,
    },
    AwaitEngine(Vec<Epoch>),
    Flush {
        by: Instant,
    },
}

pub(super) fn client_error(error: KafkaError) -> Error {
    Error::Broker(format!("the Kafka client failed ({error}); start the consumer again"))
}

impl Driver {
    pub(super) fn rebalance(&mut self, now: Instant, rebalance: Rebalance) -> Result<(), Error> {
        if rebalance.assigns {
            self.change = Some(Change { rebalance, step: Step::TakeOver { at: now, tries: 0 } });
            return Ok(());
        }
        let revoked = self.partitions.iter().filter(|Partition { route, number, .. }| {
            rebalance.partitions.iter().any(|(topic, revoked)| revoked == number && *topic == route.source)
        });
        let epochs: Vec<Epoch> = revoked.map(|partition| partition.epoch).collect();
        if self.group.consumer.assignment_lost() {
            self.link.health.problem(MEMBERSHIP, EVICTED);
            (self.evicted, self.owes_a_crash) = (true, true);
            self.pauses.end(&self.group, &self.partitions, &epochs).map_err(client_error)?;
            self.partitions.lose(epochs);
            return self.group.answer(&rebalance, &[]).map_err(client_error);
        }
        tracing::info!(consumer = self.link.consumer, partitions = epochs.len(), "handing partitions over");
        self.partitions.revoke(epochs.clone());
        self.change = Some(Change { rebalance, step: Step::AwaitEngine(epochs) });
        Ok(())
    }

    pub(super) fn released(&mut self, now: Instant, epochs: &[Epoch]) {
        if let Some(Change { step, .. }) = &mut self.change
            && matches!(step, Step::AwaitEngine(awaited) if awaited == epochs)
        {
            *step = Step::Flush { by: now + FLUSH_TIMEOUT };
        }
    }

    pub(super) fn advance_change(&mut self, now: Instant) -> Result<(), Error> {
        let is_due = |change: &mut Change| match change.step {
            Step::TakeOver { at, .. } => at <= now && self.close_by.is_none(),
            Step::AwaitEngine(_) => false,
            Step::Flush { by } => {
                by <= now || self.partitions.iter().filter(|it| it.revoked).all(Partition::is_flushed)
            }
        };
        match self.change.take_if(is_due) {
            None => Ok(()),
            Some(Change { rebalance, step: Step::TakeOver { tries, .. } }) => self.take_over(rebalance, tries),
            Some(Change { rebalance, .. }) => self.hand_over(&rebalance).map_err(client_error),
        }
    }

    fn take_over(&mut self, rebalance: Rebalance, tries: u32) -> Result<(), Error> {
        let mut starts = match self.starts(&rebalance.partitions) {
            Ok(starts) => starts,
            Err(problem) => {
                let cause = match problem {
                    Problem::Passing(cause) => cause,
                    Problem::Settling => "a topic is not ready".to_owned(),
                    Problem::Lasting(error) => error.to_string(),
                };
                // A partition that was just created has no leader for a moment.
                if tries > 0 {
                    let problem = format!("cannot read the group's offsets ({cause}); trying again. Check the cluster");
                    self.link.health.problem(MEMBERSHIP, problem);
                }
                let step = Step::TakeOver { at: Instant::now() + RETRY_AFTER, tries: tries.saturating_add(1) };
                self.change = Some(Change { rebalance, step });
                return Ok(());
            }
        };
        (self.evicted, self.has_joined) = (false, true);
        self.link.health.resolved(MEMBERSHIP);
        if !starts.is_empty() {
            // This process did not die. What cut it off most likely did the same to the last owners of the rest.
            let owed = u32::from(std::mem::take(&mut self.owes_a_crash));
            starts.iter_mut().for_each(|start| start.notes.crashes = start.notes.crashes.saturating_sub(owed));
            tracing::info!(consumer = self.link.consumer, partitions = starts.len(), "was assigned partitions");
        }
        let epochs: Vec<Epoch> = starts.iter().map(|start| self.partitions.own(start.clone())).collect();
        // Before anything runs, so that this owner is counted even if its first call kills it.
        let new = self.partitions.iter().filter(|partition| epochs.contains(&partition.epoch));
        try_commit(&self.group, &self.link, new, CommitMode::Sync);
        self.group.answer(&rebalance, &starts).map_err(client_error)
    }

    fn hand_over(&mut self, rebalance: &Rebalance) -> KafkaResult<()> {
        if let Err(error) = self.commit_last(|partition| partition.revoked) {
            tracing::warn!(consumer = self.link.consumer, %error, "the handover's commit failed; some work runs again");
        }
        let epochs: Vec<Epoch> = self.partitions.iter().filter(|it| it.revoked).map(|it| it.epoch).collect();
        self.pauses.end(&self.group, &self.partitions, &epochs)?;
        self.partitions.remove_revoked();
        self.group.answer(rebalance, &[])
    }

    fn commit_last(&self, of: impl Fn(&&Partition) -> bool) -> KafkaResult<()> {
        let commits = self.partitions.iter().filter(&of).map(|it| (&*it.route, it.number, it.last_commit()));
        match self.group.commit(commits, CommitMode::Sync) {
            // Nothing of a deleted topic can run again.
            Err(KafkaError::ConsumerCommit(
                RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::UnknownTopicId,
            )) => {
                let exists = |it: &&Partition| {
                    !matches!(topology::shape(self.group.consumer.client(), &it.route.source), Ok(None))
                };
                let mut known = BTreeMap::new();
                let remaining = self
                    .partitions
                    .iter()
                    .filter(of)
                    .filter(|it| *known.entry(&it.route.source).or_insert_with(|| exists(it)));
                self.group.commit(remaining.map(|it| (&*it.route, it.number, it.last_commit())), CommitMode::Sync)
            }
            committed => committed,
        }
    }

    pub(super) fn begin_close(&mut self, now: Instant) {
        self.close_by = Some(now + CLOSE_TIMEOUT.saturating_sub(COMMIT_TIME));
    }

    pub(super) fn close(&mut self) -> Result<(), Error> {
        // A commit queues behind a request to join, which the group's slowest member may hold up.
        let reaches = |it: &Partition| topology::shape(self.group.consumer.client(), &it.route.source).is_ok();
        if self.partitions.iter().next().is_some_and(reaches) {
            self.link.ask_for_time();
        }
        match self.commit_last(|_| true) {
            Ok(()) if !self.evicted && self.partitions.iter().all(Partition::is_flushed) => Ok(()),
            Ok(()) => Err(Error::Unconfirmed(CLOSE_TIMEOUT)),
            Err(error) => Err(Error::Broker(format!(
                "the last commit failed ({error}), so some finished messages may run again; check the cluster"
            ))),
        }
    }
}

/// The client cannot close while a rebalance is unanswered.
impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(change) = self.change.take() {
            let _ = self.group.answer(&change.rebalance, &[]);
        }
    }
}
