//! The group member. Its rebalances are answered outside librdkafka's callback, so that polling never stops.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use steadfast::Error;

use crate::clients::{Quiet, config_error};
use crate::diagnosis::Complaint;
use crate::keyring::Enrolled;
use crate::offsets::list;
use crate::settings::{Plan, Route};
use crate::state::partition::{Commit, Partition, Start};
use crate::topology::TIMEOUT;

const COMMIT_TRIES: usize = 20;
const COMMIT_RETRY_AFTER: Duration = Duration::from_millis(100);

/// A change of assignment that librdkafka is waiting for an answer to.
pub(crate) struct Rebalance {
    pub assigns: bool,
    pub partitions: Vec<(String, i32)>,
}

#[derive(Default)]
pub(crate) struct Listener {
    rebalance: Mutex<Option<Rebalance>>,
    last_complaint: Mutex<Option<Complaint>>,
    saw_event: AtomicBool,
    leaving: AtomicBool,
}

pub(crate) struct Group {
    pub consumer: Enrolled<BaseConsumer<Listener>>,
    is_static: bool,
    cluster: OnceLock<String>,
}

impl Group {
    /// New records and events wake the calling thread.
    pub fn new(plan: &Plan) -> Result<Self, Error> {
        let driver = thread::current();
        let wake = |consumer: &mut BaseConsumer<_>| consumer.set_nonempty_callback(move || driver.unpark());
        let consumer = plan.consumer_config().create_prepared(Listener::default(), wake).map_err(config_error)?;
        Ok(Self { consumer, cluster: OnceLock::new(), is_static: plan.properties.get("group.instance.id").is_some() })
    }

    /// Names a retry topic among clusters, since tools that mirror a group copy its commit metadata.
    pub fn log_name(&self, route: &Route) -> String {
        let cluster = self.cluster.get_or_init(|| self.consumer.client().fetch_cluster_id(TIMEOUT).unwrap_or_default());
        format!("{cluster}:{}", route.retry)
    }

    pub fn take_rebalance(&self) -> Option<Rebalance> {
        self.consumer.context().rebalance.lock().take()
    }

    /// Whether a poll has consumed a log line or a commit's result since the last call.
    pub fn take_event(&self) -> bool {
        self.consumer.context().saw_event.swap(false, Ordering::Relaxed)
    }

    /// librdkafka's own words for the last error, which say more than its code.
    pub fn last_complaint(&self) -> Option<Complaint> {
        self.consumer.context().last_complaint.lock().clone()
    }

    /// An assignment is fetched from `starts`.
    pub fn answer(&self, rebalance: &Rebalance, starts: &[Start]) -> KafkaResult<()> {
        answer(&self.consumer, rebalance, starts)
    }

    pub fn pause(&self, partitions: &[&Partition]) -> KafkaResult<()> {
        if partitions.is_empty() {
            return Ok(());
        }
        self.consumer.pause(&list(partitions.iter().map(|partition| (&*partition.route.source, partition.number))))
    }

    pub fn resume(&self, partitions: &[&Partition]) -> KafkaResult<()> {
        if partitions.is_empty() {
            return Ok(());
        }
        self.consumer.resume(&list(partitions.iter().map(|partition| (&*partition.route.source, partition.number))))?;
        for partition in partitions {
            // The fetcher would sleep for up to a second; a seek to where it is wakes it. Failure costs only that.
            if let Some(next) = partition.next_offset() {
                let _ =
                    self.consumer.seek(&partition.route.source, partition.number, Offset::Offset(next), Duration::ZERO);
            }
        }
        Ok(())
    }

    pub fn rewind(&self, Start { route, number, offset, .. }: &Start) -> KafkaResult<()> {
        self.consumer.resume(&list([(&*route.source, *number)]))?;
        self.consumer.seek(&route.source, *number, Offset::Offset(*offset), TIMEOUT)
    }

    /// Only a synchronous commit reports failure.
    pub fn commit<'a>(
        &self,
        commits: impl Iterator<Item = (&'a Route, i32, Commit)>,
        mode: CommitMode,
    ) -> KafkaResult<()> {
        let mut offsets = TopicPartitionList::new();
        for (route, number, Commit { offset, notes }) in commits {
            let mut element = offsets.add_partition(&route.source, number);
            element.set_offset(Offset::Offset(offset))?;
            element.set_metadata(notes.encode(&self.log_name(route), number));
        }
        let mut tries = 0;
        while offsets.count() > 0 {
            if self.consumer.assignment_lost() {
                return Err(KafkaError::ConsumerCommit(RDKafkaErrorCode::AssignmentLost));
            }
            tries += 1;
            match self.consumer.commit(&offsets, mode) {
                Err(KafkaError::ConsumerCommit(
                    RDKafkaErrorCode::RebalanceInProgress
                    | RDKafkaErrorCode::IllegalGeneration
                    | RDKafkaErrorCode::StaleMemberEpoch,
                )) if tries < COMMIT_TRIES => thread::sleep(COMMIT_RETRY_AFTER),
                result => return result,
            }
        }
        Ok(())
    }
}

/// Closing waits for every rebalance to be answered, so from here on the callback does it.
impl Drop for Group {
    fn drop(&mut self) {
        self.consumer.context().leaving.store(true, Ordering::Relaxed);
        if let Some(rebalance) = self.take_rebalance() {
            let _ = self.answer(&rebalance, &[]);
        }
        // Without partitions, a cooperative member would close without leaving, and the group would wait for it.
        if !self.is_static && self.consumer.assignment().is_ok_and(|partitions| partitions.count() == 0) {
            self.consumer.unsubscribe();
        }
    }
}

/// Whether a commit failed because the group has moved on without this member.
pub(crate) fn is_fenced(code: RDKafkaErrorCode) -> bool {
    use RDKafkaErrorCode::{AssignmentLost, IllegalGeneration, RebalanceInProgress, StaleMemberEpoch, UnknownMemberId};
    matches!(code, AssignmentLost | IllegalGeneration | RebalanceInProgress | StaleMemberEpoch | UnknownMemberId)
}

fn answer(consumer: &BaseConsumer<Listener>, rebalance: &Rebalance, starts: &[Start]) -> KafkaResult<()> {
    let mut partitions = list(rebalance.partitions.iter().map(|(topic, partition)| (topic.as_str(), *partition)));
    for Start { route, number, offset, .. } in starts {
        partitions.set_partition_offset(&route.source, *number, Offset::Offset(*offset))?;
    }
    match (consumer.rebalance_protocol(), rebalance.assigns) {
        (RebalanceProtocol::Cooperative, true) => consumer.incremental_assign(&partitions),
        (RebalanceProtocol::Cooperative, false) => consumer.incremental_unassign(&partitions),
        (_, true) => consumer.assign(&partitions),
        (_, false) => consumer.unassign(),
    }
}

impl ClientContext for Listener {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.saw_event.store(true, Ordering::Relaxed);
        // The group's offset is gone, so records may have expired unread.
        if facility == "OFFSET" && matches!(level, RDKafkaLogLevel::Warning) {
            tracing::warn!("{message}; check that the topic's retention outlasts an outage");
        }
        // A broker that hangs up causes no error event. Where there is one, it follows this line.
        if facility == "FAIL" && !matches!(level, RDKafkaLogLevel::Debug) {
            let reason = message.split_once("]: ").map_or(message, |(_thread, reason)| reason);
            *self.last_complaint.lock() = Some(Complaint::new(RDKafkaErrorCode::BrokerTransportFailure, reason));
        }
        Quiet.log(level, facility, message);
    }

    fn stats_raw(&self, statistics: &[u8]) {
        self.saw_event.store(true, Ordering::Relaxed);
        Quiet.stats_raw(statistics);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            None | Some(RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF) => {}
            Some(code) => *self.last_complaint.lock() = Some(Complaint::new(code, reason)),
        }
        Quiet.error(error, reason);
    }
}

impl ConsumerContext for Listener {
    fn commit_callback(&self, _: KafkaResult<()>, _: &TopicPartitionList) {
        self.saw_event.store(true, Ordering::Relaxed);
    }

    fn rebalance(&self, consumer: &BaseConsumer<Self>, kind: RDKafkaRespErr, partitions: &mut TopicPartitionList) {
        let rebalance = Rebalance {
            assigns: kind == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS,
            partitions: partitions
                .elements()
                .iter()
                .map(|found| (found.topic().to_owned(), found.partition()))
                .collect(),
        };
        if self.leaving.load(Ordering::Relaxed) {
            let _ = answer(consumer, &rebalance, &[]);
        } else {
            *self.rebalance.lock() = Some(rebalance);
        }
    }
}
