//! The retry topic: records of bytes, and their compaction.

use std::collections::BTreeMap;
use std::ops::Range;

use steadfast::adapter::RetryState;

use crate::state::entry::Location;

#[derive(Default)]
pub struct Log {
    partitions: Vec<LogPartition>,
    /// The entries whose newest record is not a tombstone, by their message and key.
    pub live: BTreeMap<(usize, Vec<u8>), LiveEntry>,
}

#[derive(Default)]
struct LogPartition {
    records: BTreeMap<i64, LogRecord>,
    newest: BTreeMap<Vec<u8>, i64>,
    end: i64,
}

#[derive(Clone)]
pub struct LogRecord {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
    /// `None` if another group wrote it.
    pub message: Option<usize>,
}

pub struct LiveEntry {
    pub at: Location,
    pub state: RetryState,
    /// Another member had taken its partition over by the time that it was stored.
    pub late: bool,
    pub writer: usize,
    /// It will be blamed if its writer dies now.
    pub is_mark: bool,
}

impl LiveEntry {
    pub fn deaths(&self) -> u8 {
        self.state.attempts.to_string().rsplit(',').next().unwrap().parse().unwrap()
    }
}

impl Log {
    pub fn partitions(&self) -> i32 {
        self.partitions.len() as i32
    }

    pub fn grow_to(&mut self, partitions: i32) {
        self.partitions.resize_with(partitions.max(self.partitions()) as usize, LogPartition::default);
    }

    pub fn held(&self, partition: i32) -> Range<i64> {
        let LogPartition { records, end, .. } = &self.partitions[partition as usize];
        records.keys().next().map_or(*end, |&first| first)..*end
    }

    /// `gap` stands for records that have been compacted away.
    pub fn append(&mut self, log_partition: i32, gap: i64, record: LogRecord) -> Location {
        let partition = &mut self.partitions[log_partition as usize];
        let offset = partition.end + gap;
        partition.end = offset + 1;
        partition.newest.insert(record.key.clone(), offset);
        partition.records.insert(offset, record);
        Location { log_partition, offset }
    }

    /// Stores an entry's newest put once more.
    pub fn rewrite(&mut self, name: &(usize, Vec<u8>)) {
        let Location { log_partition, offset } = self.live[name].at;
        let record = self.partitions[log_partition as usize].records[&offset].clone();
        let at = self.append(log_partition, 0, record);
        self.live.entry(name.clone()).and_modify(|entry| entry.at = at);
    }

    /// The first record at or after `from`.
    pub fn fetch(&self, partition: i32, from: i64) -> Option<(i64, &LogRecord)> {
        self.partitions[partition as usize].records.range(from..).next().map(|(&offset, record)| (offset, record))
    }

    pub fn entries_of(&self, message: usize) -> impl Iterator<Item = &LiveEntry> {
        self.live.range((message, Vec::new())..(message + 1, Vec::new())).map(|(_, entry)| entry)
    }

    /// Cleans a partition from its start to a random place. As in Kafka, the last record always stays.
    pub fn compact(&mut self, rng: &mut fastrand::Rng) {
        let Some(LogPartition { records, newest, end }) = rng.choice(&mut self.partitions) else { return };
        let (below, expires) = (if rng.bool() { *end - 1 } else { rng.i64(0..=*end) - 1 }, rng.bool());
        records.retain(|&offset, record| {
            offset >= below || (newest[&record.key] == offset && (record.value.is_some() || !expires))
        });
    }
}
