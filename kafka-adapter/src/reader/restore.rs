//! Reads the retry log for newly assigned partitions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::Instant;

use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};
use steadfast::adapter::{Epoch, Health};
use steadfast::{Error, Order};

use super::{RETRY_AFTER, Reader, TIMEOUT};
use crate::clients::Quiet;
use crate::offsets;
use crate::settings::{Plan, Route};
use crate::state::entry::Location;
use crate::state::partition::Start;
use crate::state::reading::{Held, Reading};
use crate::state::scan::Restored;
use crate::topology::{self, Problem};

const SUBJECT: &str = "retry log";

/// One attempt at reading. After a failure the driver starts another, for the partitions that it then owns.
pub(crate) struct Restore {
    results: Receiver<(Epoch, Restored)>,
}

impl Restore {
    /// The calling thread is woken as results come.
    pub fn start(plan: Arc<Plan>, order: Order, wanted: Vec<(Epoch, Start)>, health: Health) -> Result<Self, Error> {
        let ((sender, results), driver) = (mpsc::sync_channel(wanted.len()), thread::current());
        let mut by_topic = BTreeMap::<String, Vec<_>>::new();
        wanted.into_iter().for_each(|it| by_topic.entry(it.1.route.source.clone()).or_default().push(it));
        let read = move || {
            let reader = plan.log_reader_config().create_with_context(Quiet).map_err(|error| error.to_string());
            let mut problem = None;
            for wanted in by_topic.values() {
                let restored =
                    reader.as_deref().map_err(String::clone).and_then(|it| restore(it, &plan, order, wanted));
                for result in restored.unwrap_or_else(|error| vec![Err(error)]) {
                    match result {
                        Ok(restored) => drop(sender.send(restored)),
                        Err(error) => problem = Some(error),
                    }
                }
                driver.unpark();
            }
            match problem {
                None => health.resolved(SUBJECT),
                Some(problem) => {
                    health.problem(SUBJECT, format!("cannot read the retry log, so its partitions wait: {problem}"));
                    thread::sleep(RETRY_AFTER);
                }
            }
            drop(sender);
            driver.unpark();
        };
        crate::source::spawn("steadfast-restore", read)?;
        Ok(Self { results })
    }

    /// Hands over the partitions that have been read, and says whether the attempt has ended.
    pub fn poll(&self, mut take: impl FnMut(Epoch, Restored)) -> bool {
        loop {
            match self.results.try_recv() {
                Ok((epoch, restored)) => take(epoch, restored),
                Err(error) => return error == TryRecvError::Disconnected,
            }
        }
    }
}

type Outcome = Result<(Epoch, Restored), String>;

/// Restores partitions of one topic.
fn restore(reader: &Reader, plan: &Plan, order: Order, wanted: &[(Epoch, Start)]) -> Result<Vec<Outcome>, String> {
    let Some(route) = wanted.first().map(|(_, start)| &*start.route) else { return Ok(Vec::new()) };
    let without_a_log = || wanted.iter().map(|&(epoch, _)| Ok((epoch, Restored::default()))).collect();
    let log_partitions = match topology::shape(reader.client(), &route.retry) {
        Ok(Some(shape)) => shape.partitions,
        Ok(None) if plan.in_place => return Ok(without_a_log()),
        // A drain must know, whereas in-place retry is also for accounts that may have no retry topic.
        Err(Problem::Lasting(_)) if plan.in_place && !plan.drain => return Ok(without_a_log()),
        Ok(None) | Err(Problem::Settling) => {
            return Err(format!("topic {} is gone; restart to create it", route.retry));
        }
        Err(Problem::Passing(problem)) => return Err(problem),
        Err(Problem::Lasting(error)) => return Err(error.to_string()),
    };
    let describe = |error: KafkaError| format!("{}: {error}", route.retry);
    let look_up = |partitions| offsets::held(reader, &route.retry, partitions).map_err(describe);
    let mut reading = Reading::new((&route.source, &plan.group), order, wanted, log_partitions, look_up)?;
    read_to_end(reader, route, &reading.positions(), |at, key, value| reading.read(at, key, value))?;
    let source = offsets::held(reader, &route.source, reading.with_entries()).map_err(|error| error.to_string())?;
    let outcomes = reading.finish(&source);
    Ok(outcomes.map(|outcome| outcome.map_err(|problem| format!("in {}, {problem}", route.retry))).collect())
}

fn read_to_end(
    reader: &Reader,
    route: &Route,
    ranges: &Held,
    mut take: impl FnMut(Location, &[u8], Option<&[u8]>),
) -> Result<(), String> {
    if ranges.is_empty() {
        return Ok(());
    }
    let describe = |error: KafkaError| format!("{}: {error}", route.retry);
    let mut assignment = TopicPartitionList::new();
    for (&partition, &Range { start, .. }) in ranges {
        assignment.add_partition_offset(&route.retry, partition, Offset::Offset(start)).map_err(describe)?;
    }
    reader.assign(&assignment).map_err(describe)?;
    let (mut unread, mut quiet_since) = (ranges.clone(), None);
    while !unread.is_empty() {
        match reader.poll(RETRY_AFTER) {
            Some(Ok(message)) if message.topic() == route.retry => {
                let at = Location { log_partition: message.partition(), offset: message.offset() };
                take(at, message.key().unwrap_or_default(), message.payload());
                // Others may be writing to a partition that is done, which says nothing of the rest.
                if let Some(range) = unread.get_mut(&at.log_partition) {
                    (range.start, quiet_since) = (at.offset + 1, None);
                }
            }
            Some(Err(KafkaError::PartitionEOF(partition))) if unread.contains_key(&partition) => {
                quiet_since = None;
                let Some(Range { start, .. }) = unread.remove(&partition).filter(|it| !it.is_empty()) else { continue };
                // Either compaction took the last records, or a new leader has yet to learn how far the log goes. It
                // tells no offsets until it has, so the end that comes after that is the true one.
                if offsets::held(reader, &route.retry, [partition]).map_err(describe)?.is_empty() {
                    return Err(format!("partition {partition} of {} has no leader", route.retry));
                }
                reader.seek(&route.retry, partition, Offset::Offset(start), TIMEOUT).map_err(describe)?;
                unread.insert(partition, start..start);
            }
            nothing if quiet_since.get_or_insert_with(Instant::now).elapsed() > TIMEOUT => {
                let _ = reader.unassign();
                let silent = || format!("{} sent nothing for {TIMEOUT:?}", route.retry);
                return Err(nothing.and_then(Result::err).map_or_else(silent, describe));
            }
            _ => {}
        }
    }
    reader.unassign().map_err(describe)
}
