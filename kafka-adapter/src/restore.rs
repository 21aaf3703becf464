//! Reads the retry log for newly assigned partitions, on a thread of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};
use steadfast::Error;
use steadfast::adapter::{Epoch, Health};

use crate::clients::Quiet;
use crate::entry::{self, Address, Entry};
use crate::keyring::Enrolled;
use crate::partition::Restored;
use crate::settings::{Plan, Route};
use crate::topology::{self, Problem};

const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const SUBJECT: &str = "retry log";

/// The partitions of one topic to restore, with their epochs.
pub(crate) type Request = (Arc<Route>, BTreeMap<i32, Epoch>);

/// One attempt at reading. After a failure the driver starts another, for the partitions that it then owns.
pub(crate) struct Restore {
    result: Receiver<Vec<(Epoch, Restored)>>,
}

impl Restore {
    /// The calling thread is woken at the end.
    pub fn start(plan: Arc<Plan>, requests: Vec<Request>, health: Health) -> Result<Self, Error> {
        let ((sender, result), driver) = (mpsc::sync_channel(1), thread::current());
        let read = move || {
            let reader =
                plan.log_reader_config().create_with_context(plan.context()).map_err(|error| error.to_string());
            let (mut restored, mut problem) = (Vec::new(), None);
            for request in &requests {
                match reader.as_ref().map_err(String::clone).and_then(|it| restore_topic(it, &plan.group, request)) {
                    Ok(partitions) => restored.extend(partitions),
                    Err(error) => problem = Some(error),
                }
            }
            match problem {
                None => health.resolved(SUBJECT),
                Some(problem) => {
                    health.problem(SUBJECT, format!("cannot read the retry log, so its partitions wait: {problem}"));
                    thread::sleep(RETRY_AFTER);
                }
            }
            let _ = sender.send(restored);
            driver.unpark();
        };
        crate::source::spawn("steadfast-restore", read)?;
        Ok(Self { result })
    }

    /// The partitions that were restored, once the attempt has ended.
    pub fn poll(&self) -> Option<Vec<(Epoch, Restored)>> {
        match self.result.try_recv() {
            Err(TryRecvError::Empty) => None,
            ended => Some(ended.unwrap_or_default()),
        }
    }
}

type Reader = Enrolled<BaseConsumer<Quiet>>;

fn restore_topic(reader: &Reader, group: &str, (route, epochs): &Request) -> Result<Vec<(Epoch, Restored)>, String> {
    let log_partitions = match topology::shape(reader.client(), &route.retry) {
        Ok(Some(shape)) => shape.partitions,
        Ok(None) | Err(Problem::Settling) => {
            return Err(format!("topic {} is gone; restart to create it", route.retry));
        }
        Err(Problem::Passing(problem)) => return Err(problem),
        Err(Problem::Lasting(error)) => return Err(error.to_string()),
    };
    // Partition 0 takes the entries of partitions that the log lacks, and is always read, so either topic can grow.
    let home = |partition: i32| if partition < log_partitions { partition } else { 0 };
    let to_read = epochs.keys().map(|&partition| home(partition)).chain([0]).collect();
    let mut live = read_log(reader, route, to_read, |key| {
        entry::owner(key, &route.source, group).filter(|partition| epochs.contains_key(partition))
    })?;
    let restore = |(&partition, &epoch): (&i32, &Epoch)| {
        let values = live.remove(&partition).unwrap_or_default();
        let decode =
            |((log_partition, key), value): (_, Vec<u8>)| entry::decode(Address { log_partition, key }, &value);
        let mut entries = values.into_iter().map(decode).collect::<Result<Vec<Entry>, _>>()?;
        entries.sort_by_key(|entry| entry.content.offset);
        let unread = if entries.is_empty() { Ok(0..0) } else { unread_offsets(reader, &route.source, partition) };
        let unread = unread.map_err(|error| error.to_string())?;
        let (ahead, passed): (Vec<_>, _) =
            entries.into_iter().partition(|entry| unread.contains(&entry.content.offset));
        Ok((epoch, Restored { log_partition: home(partition), passed, ahead: ahead.into() }))
    };
    epochs.iter().map(restore).collect()
}

/// The newest value of each entry that has no tombstone, by source partition, then by log partition and key.
type Live = HashMap<i32, HashMap<(i32, String), Vec<u8>>>;

fn read_log(
    reader: &Reader,
    route: &Route,
    partitions: BTreeSet<i32>,
    owner: impl Fn(&str) -> Option<i32>,
) -> Result<Live, String> {
    let describe = |error: KafkaError| format!("{}: {error}", route.retry);
    let (mut ends, mut assignment) = (BTreeMap::new(), TopicPartitionList::new());
    for partition in partitions {
        let (low, high) = reader.fetch_watermarks(&route.retry, partition, TIMEOUT).map_err(describe)?;
        if low < high {
            ends.insert(partition, high);
            assignment.add_partition_offset(&route.retry, partition, Offset::Offset(low)).map_err(describe)?;
        }
    }
    let mut live = Live::default();
    if ends.is_empty() {
        return Ok(live);
    }
    reader.assign(&assignment).map_err(describe)?;
    let mut progress = Instant::now();
    while !ends.is_empty() {
        let message = match reader.poll(RETRY_AFTER) {
            Some(Ok(message)) if message.topic() == route.retry => message,
            Some(Err(KafkaError::PartitionEOF(partition))) => {
                ends.remove(&partition);
                continue;
            }
            Some(Err(error)) if progress.elapsed() > TIMEOUT => return Err(describe(error)),
            _ if progress.elapsed() > TIMEOUT => return Err(format!("{} sent nothing for {TIMEOUT:?}", route.retry)),
            _ => continue,
        };
        progress = Instant::now();
        if ends.get(&message.partition()).is_some_and(|&end| message.offset() + 1 >= end) {
            ends.remove(&message.partition());
        }
        let Some(Ok(key)) = message.key_view::<str>() else { continue };
        let Some(entries) = owner(key).map(|partition| live.entry(partition).or_default()) else { continue };
        let address = (message.partition(), key.to_owned());
        match message.payload() {
            Some(value) => entries.insert(address, value.to_vec()),
            None => entries.remove(&address),
        };
    }
    reader.unassign().map_err(describe)?;
    Ok(live)
}

/// The offsets that the group has yet to read from a source partition.
fn unread_offsets(reader: &Reader, topic: &str, partition: i32) -> Result<std::ops::Range<i64>, KafkaError> {
    let (low, high) = reader.fetch_watermarks(topic, partition, TIMEOUT)?;
    let mut wanted = TopicPartitionList::new();
    wanted.add_partition(topic, partition);
    let committed = reader.committed_offsets(wanted, TIMEOUT)?;
    let Some(found) = committed.find_partition(topic, partition) else { return Ok(low..high) };
    found.error()?;
    Ok(found.offset().to_raw().map_or(low, |offset| offset.max(low))..high)
}
