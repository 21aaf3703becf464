//! One source partition's entries in the retry topic.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use steadfast::adapter::{Receipt, RetryState};

use super::entry::{Address, Location};
use super::floors::Floors;
use super::notes::Starts;
use super::output::{Output, Purpose, Write};
use crate::record::{Content, KafkaRecord};

pub(super) struct RetryLog {
    floors: Floors,
    /// Of the records in memory, by their serial. A parked one's address is read back with it.
    entries: HashMap<u64, Entry>,
    /// Tombstones must be stored in order, and writes to different log partitions are not.
    held_tombstones: VecDeque<(i32, Write)>,
    /// Where the tombstones on their way are going, and how many there are.
    sent_tombstones: (i32, usize),
    unconfirmed: usize,
    unique: fastrand::Rng,
}

struct Entry {
    address: Address,
    /// Of the newest put. It is past that once the entry has ended.
    version: u64,
    /// Its newest put that is confirmed, or until then a place that its first cannot be below.
    at: Location,
}

impl RetryLog {
    pub fn new(home: i32, end: i64, live: impl Iterator<Item = Location>, seed: u64) -> Self {
        let mut floors = Floors::new(home, end);
        live.for_each(|at| floors.add(at));
        Self {
            floors,
            entries: HashMap::default(),
            held_tombstones: VecDeque::new(),
            sent_tombstones: (home, 0),
            unconfirmed: 0,
            unique: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn starts(&self) -> Starts {
        self.floors.starts()
    }

    pub fn is_flushed(&self) -> bool {
        self.unconfirmed == 0
    }

    pub fn is_empty(&self) -> bool {
        self.floors.is_empty() && self.entries.is_empty() && self.is_flushed()
    }

    pub fn held_tombstones(&self) -> usize {
        self.held_tombstones.len()
    }

    pub fn has(&self, record: &KafkaRecord) -> bool {
        self.entries.contains_key(&record.serial)
    }

    pub fn loaded(&mut self, record: &KafkaRecord, at: Location, unique: u64) {
        let address = Address { log_partition: at.log_partition, unique };
        self.entries.insert(record.serial, Entry { address, version: 0, at });
    }

    pub fn parked(&mut self, record: &KafkaRecord) {
        self.entries.remove(&record.serial);
    }

    pub fn put(&mut self, record: Arc<KafkaRecord>, state: RetryState, receipt: Option<Receipt>, output: &mut Output) {
        let entry = self.entries.entry(record.serial).or_insert_with(|| {
            // A put that is reported as failed may have been stored, and the notes must not hide it.
            let at = self.floors.end();
            self.floors.add(at);
            Entry { address: Address { log_partition: at.log_partition, unique: self.unique.u64(..) }, version: 0, at }
        });
        entry.version += 1;
        self.unconfirmed += 1;
        let purpose = Purpose::Put { address: entry.address, state, version: entry.version, receipt };
        output.writes.push_back(Write { record, purpose });
    }

    /// Stores those of these records that have no entry.
    pub fn put_missing<'a>(&mut self, records: impl Iterator<Item = &'a Arc<KafkaRecord>>, output: &mut Output) {
        for record in records {
            if !self.has(record) {
                self.put(Arc::clone(record), RetryState::default(), None, output);
            }
        }
    }

    pub fn end(&mut self, record: &KafkaRecord, barrier: u64, output: &mut Output) {
        let Some(entry) = self.entries.get_mut(&record.serial) else { return };
        entry.version += 1;
        self.unconfirmed += 1;
        // The engine no longer counts the content, so a tombstone that has to wait must not hold it.
        let content = Content { offset: record.content.offset, ..Content::default() };
        let record = Arc::new(KafkaRecord { route: Arc::clone(&record.route), content, ..*record });
        let purpose = Purpose::Tombstone { address: entry.address, barrier };
        self.held_tombstones.push_back((entry.address.log_partition, Write { record, purpose }));
        self.send_tombstones(output);
    }

    fn send_tombstones(&mut self, output: &mut Output) {
        let (going_to, count) = &mut self.sent_tombstones;
        while let Some((partition, write)) = self.held_tombstones.pop_front_if(|(to, _)| *count == 0 || to == going_to)
        {
            (*going_to, *count) = (partition, *count + 1);
            output.writes.push_back(write);
        }
    }

    pub fn confirm_put(&mut self, record: &KafkaRecord, at: Location) {
        self.unconfirmed -= 1;
        self.floors.wrote(at);
        if let Some(entry) = self.entries.get_mut(&record.serial) {
            self.floors.add(at);
            self.floors.remove(std::mem::replace(&mut entry.at, at));
        }
    }

    pub fn confirm_tombstone(&mut self, record: &KafkaRecord, at: Location, output: &mut Output) {
        self.unconfirmed -= 1;
        self.floors.wrote(at);
        if let Some(entry) = self.entries.remove(&record.serial) {
            self.floors.remove(entry.at);
        }
        self.sent_tombstones.1 -= 1;
        self.send_tombstones(output);
    }

    /// Whether a put that has not been stored still matters. If not, it is written off.
    pub fn still_wants(&mut self, record: &KafkaRecord, version: u64) -> bool {
        let newest = self.entries.get(&record.serial).is_some_and(|entry| entry.version == version);
        self.unconfirmed -= usize::from(!newest);
        newest
    }
}
