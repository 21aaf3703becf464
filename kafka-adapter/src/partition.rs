//! One owned partition: its offsets and its entries in the retry log. It does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use steadfast::adapter::{Cause, Epoch, Id, RetryState};

use crate::entry::{self, Address, Entry};
use crate::ledger::Ledger;
use crate::record::{Content, KafkaRecord};
use crate::settings::Route;
use crate::spares::Spares;

/// A record to produce.
pub(crate) struct Write {
    pub record: Arc<KafkaRecord>,
    pub purpose: Purpose,
}

pub(crate) enum Purpose {
    Put { address: Address, state: RetryState, version: u64 },
    Tombstone { address: Address, barrier: u64 },
    DeadLetter { id: Id, cause: Cause },
}

/// What partitions want done.
#[derive(Default)]
pub(crate) struct Output {
    /// With the state of their entry, if they have one.
    pub deliveries: VecDeque<(Arc<KafkaRecord>, Option<RetryState>)>,
    pub writes: VecDeque<Write>,
    pub spares: Spares,
}

/// What the retry log holds for a partition.
pub(crate) struct Restored {
    /// Where new entries go.
    pub log_partition: i32,
    /// Entries whose offsets the source will not deliver again, in offset order.
    pub passed: Vec<Entry>,
    /// The others, in offset order.
    pub ahead: VecDeque<Entry>,
}

pub(crate) struct Partition {
    pub route: Arc<Route>,
    pub number: i32,
    pub epoch: Epoch,
    group: Arc<str>,
    ledger: Ledger<Arc<KafkaRecord>>,
    /// By the record's serial, with the version of the newest put.
    entries: HashMap<u64, (Address, u64)>,
    /// `None` until the log has been read.
    log_partition: Option<i32>,
    /// Source records that came before that.
    early: Vec<Content>,
    ahead: VecDeque<Entry>,
    /// The offset, timestamp and payload length of the last source record.
    last_read: Option<(i64, i64, Option<usize>)>,
    serials: u64,
    unconfirmed: usize,
    unique: fastrand::Rng,
}

impl Partition {
    pub fn new(route: Arc<Route>, number: i32, epoch: Epoch, group: Arc<str>, seed: u64) -> Self {
        Self {
            route,
            number,
            epoch,
            group,
            ledger: Ledger::new(),
            entries: HashMap::default(),
            log_partition: None,
            early: Vec::new(),
            ahead: VecDeque::new(),
            last_read: None,
            serials: 0,
            unconfirmed: 0,
            unique: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn is_restored(&self) -> bool {
        self.log_partition.is_some()
    }

    pub fn next_offset(&self) -> Option<i64> {
        self.ledger.next()
    }

    pub fn position(&self) -> Option<i64> {
        self.ledger.position()
    }

    pub fn is_flushed(&self) -> bool {
        self.unconfirmed == 0
    }

    pub fn restore(&mut self, restored: Restored, output: &mut Output) {
        self.log_partition = Some(restored.log_partition);
        self.ahead = restored.ahead;
        restored.passed.into_iter().for_each(|entry| self.revive(entry, false, output));
        std::mem::take(&mut self.early).into_iter().for_each(|content| self.read(content, output));
    }

    /// Takes a source record, after any restored entries that come before it.
    pub fn read(&mut self, content: Content, output: &mut Output) {
        if !self.is_restored() {
            return self.early.push(content);
        }
        // librdkafka can repeat the record that was being polled as it paused for a rebalance.
        let mark = content.timestamp.map(|time| (content.offset, time, content.payload.as_ref().map(Vec::len)));
        if std::mem::replace(&mut self.last_read, mark) == mark && mark.is_some() {
            return;
        }
        let mut has_twin = false;
        while let Some(entry) = self.ahead.pop_front_if(|entry| entry.content.offset <= content.offset) {
            // After a topic is recreated, the same offset is another record.
            let twin = !has_twin && entry.content == content;
            has_twin |= twin;
            self.revive(entry, twin, output);
        }
        if !has_twin {
            let record = self.adopt(content, true, output);
            output.deliveries.push_back((record, None));
        }
    }

    fn revive(&mut self, entry: Entry, from_source: bool, output: &mut Output) {
        let record = self.adopt(entry.content, from_source, output);
        if from_source {
            self.ledger.store(record.place());
        }
        self.entries.insert(record.serial, (entry.address, 0));
        output.deliveries.push_back((record, Some(entry.state)));
    }

    fn adopt(&mut self, content: Content, from_source: bool, output: &mut Output) -> Arc<KafkaRecord> {
        self.serials += 1;
        let (route, partition, epoch, serial) = (Arc::clone(&self.route), self.number, self.epoch, self.serials);
        let record = output.spares.share(KafkaRecord { route, partition, epoch, serial, from_source, content });
        if from_source {
            self.ledger.read(record.place(), Arc::clone(&record));
        }
        record
    }

    pub fn finish(&mut self, record: Arc<KafkaRecord>, output: &mut Output) {
        // Were its successor committed first, a crash would replay this record alone, out of order.
        let ended = self.entries.remove(&record.serial).map(|(address, _)| (address, self.ledger.set_barrier()));
        if record.from_source {
            self.ledger.finish(record.place());
        }
        if let Some((address, barrier)) = ended {
            // The engine no longer counts the content, so a tombstone that has to wait must not hold it.
            let husk = KafkaRecord { route: Arc::clone(&record.route), content: Content::default(), ..*record };
            self.write(Arc::new(husk), Purpose::Tombstone { address, barrier }, output);
        }
        output.spares.keep(record);
    }

    pub fn checkpoint(&mut self, record: Arc<KafkaRecord>, state: RetryState, output: &mut Output) {
        let (address, version) = self.entries.entry(record.serial).or_insert_with(|| {
            let (offset, unique) = (record.content.offset, self.unique.u64(..));
            let key = entry::key(&self.route.source, self.number, offset, unique, &self.group);
            (Address { log_partition: self.log_partition.unwrap_or(0), key }, 0)
        });
        *version += 1;
        let put = Purpose::Put { address: address.clone(), state, version: *version };
        self.write(record, put, output);
    }

    pub fn dead_letter(&mut self, id: Id, record: Arc<KafkaRecord>, cause: Cause, output: &mut Output) {
        self.write(record, Purpose::DeadLetter { id, cause }, output);
    }

    /// Stores what is unfinished below a finished record, so that a plain offset makes the next owner repeat nothing.
    pub fn hand_over(&mut self, output: &mut Output) {
        let unstored = self.ledger.stragglers().filter(|record| !self.entries.contains_key(&record.serial));
        for record in unstored.cloned().collect::<Vec<_>>() {
            self.checkpoint(record, RetryState::default(), output);
        }
    }

    fn write(&mut self, record: Arc<KafkaRecord>, purpose: Purpose, output: &mut Output) {
        self.unconfirmed += 1;
        output.writes.push_back(Write { record, purpose });
    }

    /// The broker has a write. Returns the id to report, for a dead letter.
    pub fn confirm(&mut self, write: Write, output: &mut Output) -> Option<Id> {
        self.unconfirmed -= 1;
        match write.purpose {
            Purpose::Put { .. } if write.record.from_source => self.ledger.store(write.record.place()),
            Purpose::Put { .. } => {}
            Purpose::Tombstone { barrier, .. } => self.ledger.lift_barrier(barrier),
            Purpose::DeadLetter { id, .. } => {
                self.finish(write.record, output);
                return Some(id);
            }
        }
        None
    }

    /// Whether a write that has not been stored still matters. If not, it is written off.
    pub fn still_wants(&mut self, write: &Write) -> bool {
        let Purpose::Put { version, .. } = write.purpose else { return true };
        let newest = self.entries.get(&write.record.serial).is_some_and(|&(_, newest)| newest == version);
        self.unconfirmed -= usize::from(!newest);
        newest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn content(offset: i64) -> Content {
        Content { offset, ..Content::default() }
    }

    fn entry(content: Content) -> Entry {
        Entry { address: Address { log_partition: 0, key: String::new() }, state: RetryState::default(), content }
    }

    fn partition(passed: Vec<Entry>, ahead: Vec<Entry>, offsets: &[i64]) -> (Partition, Output) {
        let route = Route::default();
        let (mut partition, mut output) = (Partition::new(route.into(), 0, 1, "g".into(), 0), Output::default());
        offsets.iter().for_each(|&offset| partition.read(content(offset), &mut output));
        assert!(output.deliveries.is_empty(), "nothing runs before the log is read");
        partition.restore(Restored { log_partition: 0, passed, ahead: ahead.into() }, &mut output);
        (partition, output)
    }

    fn record(output: &Output, index: usize) -> Arc<KafkaRecord> {
        Arc::clone(&output.deliveries[index].0)
    }

    fn confirm_all(partition: &mut Partition, output: &mut Output) {
        while let Some(write) = output.writes.pop_front() {
            partition.confirm(write, output);
        }
    }

    #[test]
    fn entries_and_source_records_merge_by_offset() {
        let other_record = Content { payload: Some(vec![1]), ..content(8) };
        let ahead = vec![entry(content(5)), entry(content(6)), entry(other_record)];
        let (_, output) = partition(vec![entry(content(2))], ahead, &[4, 5, 7, 8]);
        let seen: Vec<_> =
            output.deliveries.iter().map(|(record, state)| (record.content.offset, state.is_some())).collect();
        assert_eq!(seen, [(2, true), (4, false), (5, true), (6, true), (7, false), (8, true), (8, false)]);
    }

    #[test]
    fn a_repeat_of_the_last_record_is_dropped_but_another_at_its_offset_is_not() {
        let (mut partition, mut output) = partition(vec![], vec![], &[]);
        for timestamp in [1, 1, 2] {
            partition.read(Content { timestamp: Some(timestamp), ..content(5) }, &mut output);
        }
        assert_eq!(output.deliveries.len(), 2);
    }

    #[test]
    fn the_commit_passes_a_failed_record_only_once_its_entry_is_confirmed() {
        let (mut partition, mut output) = partition(vec![], vec![], &[0, 1]);
        partition.checkpoint(record(&output, 0), RetryState::default(), &mut output);
        partition.finish(record(&output, 1), &mut output);
        assert_eq!(partition.position(), Some(0));
        confirm_all(&mut partition, &mut output);
        assert_eq!(partition.position(), Some(2));
    }

    #[test]
    fn a_successor_is_not_committed_before_the_tombstone() {
        let (mut partition, mut output) = partition(vec![entry(content(2))], vec![], &[7]);
        partition.finish(record(&output, 0), &mut output);
        partition.finish(record(&output, 1), &mut output);
        assert_eq!(partition.position(), Some(7));
        confirm_all(&mut partition, &mut output);
        assert_eq!(partition.position(), Some(8));
    }

    #[test]
    fn a_handover_stores_only_what_pins_a_finished_record() {
        let (mut partition, mut output) = partition(vec![], vec![], &[0, 1, 2, 3]);
        partition.finish(record(&output, 2), &mut output);
        partition.hand_over(&mut output);
        assert_eq!(output.writes.len(), 2);
        confirm_all(&mut partition, &mut output);
        assert_eq!((partition.position(), partition.is_flushed()), (Some(3), true));
    }

    #[test]
    fn a_failed_put_is_not_repeated_after_its_tombstone() {
        let (mut partition, mut output) = partition(vec![], vec![], &[0]);
        partition.checkpoint(record(&output, 0), RetryState::default(), &mut output);
        let put = output.writes.pop_front().unwrap();
        assert!(partition.still_wants(&put));
        partition.finish(record(&output, 0), &mut output);
        assert!(!partition.still_wants(&put));
        confirm_all(&mut partition, &mut output);
        assert!(partition.is_flushed());
    }
}
