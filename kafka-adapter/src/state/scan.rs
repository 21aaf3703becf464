//! Turns a reading of the retry log into an index of a partition's live entries.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashMap;
use steadfast::adapter::{Lane, Ticket};
use steadfast::{Order, Origin};

use super::entry::{self, Key, Location};
use super::notes::Starts;

/// A list this long gets room of `MAPPED_BYTES`. Allocators take so much straight from the system and give it back, and
/// pages that are never touched cost nothing. A smaller one would stay with the process after the takeover.
const MANY: usize = 1 << 14;
const MAPPED_BYTES: usize = 32 << 20;

/// An entry without its content.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stub {
    pub offset: i64,
    pub ticket: Ticket,
    pub due: u64,
    pub lane: Option<Lane>,
    pub fingerprint: u64,
    pub size: u32,
    unique: u64,
    is_tombstone: bool,
}

/// What the retry log holds for a partition.
#[derive(Default)]
pub(crate) struct Restored {
    /// The log partition where new entries go, and an offset that they will not be below. `None` if there is no log.
    pub home: Option<(i32, i64)>,
    /// Entries whose offsets the source will not deliver again, in offset order.
    pub passed: VecDeque<Stub>,
    /// The others, in offset order.
    pub ahead: VecDeque<Stub>,
}

/// Partition 0 takes the entries of partitions that the log lacks, so either topic can grow.
pub(crate) fn home(partition: i32, log_partitions: i32) -> i32 {
    if partition < log_partitions { partition } else { 0 }
}

/// Where to start reading for a partition, given its last owner's hint and the offsets that each log partition holds.
pub(crate) fn starts(partition: i32, home: i32, hint: &Starts, held: impl Fn(i32) -> Range<i64>) -> Starts {
    let to_read = [0, partition].into_iter().filter(|&log_partition| {
        log_partition == home || (log_partition == 0 && (hint.is_empty() || hint.contains_key(&0)))
    });
    let start = |log_partition| {
        let Range { start: low, end: high } = held(log_partition);
        // A hint past the end was about a topic that has since been recreated.
        (log_partition, hint.get(&log_partition).copied().filter(|hinted| (low..=high).contains(hinted)).unwrap_or(low))
    };
    to_read.map(start).collect()
}

/// The reading for one source partition. It must go on to the log's current end: compaction may remove an entry that
/// was written again after the reading began.
pub(crate) struct Scan<'a> {
    origin: Origin<'a>,
    order: Order,
    starts: Starts,
    stubs: Vec<Stub>,
    /// How many there were when the superseded ones were last dropped.
    settled: usize,
    unreadable: HashMap<Ticket, String>,
}

impl<'a> Scan<'a> {
    pub fn new(topic: &'a str, partition: i32, order: Order, starts: Starts) -> Self {
        let origin = Origin { source: topic, partition: Some(partition), offset: None };
        Self { origin, order, starts, stubs: Vec::new(), settled: 0, unreadable: HashMap::default() }
    }

    /// Takes a record of the log that belongs to this partition.
    pub fn read(&mut self, at: Location, key: Key, value: Option<&[u8]>) {
        // It is read for another partition's sake, and what ended it may not be.
        if self.starts.get(&at.log_partition).is_none_or(|&start| at.offset < start) {
            return;
        }
        let mut stub = Stub { offset: key.offset, unique: key.unique, ticket: at.ticket(), ..Stub::default() };
        match value.map(entry::decode) {
            None => stub.is_tombstone = true,
            Some(Ok((state, content))) => {
                stub.due = state.due;
                stub.lane = Lane::of(self.order, self.origin, content.key.as_deref());
                stub.fingerprint = content.fingerprint();
                stub.size = content.size().try_into().unwrap_or(u32::MAX);
            }
            Some(Err(problem)) => {
                let Location { log_partition, offset } = at;
                self.unreadable.insert(stub.ticket, format!("the entry at {log_partition}:{offset} {problem}"));
            }
        }
        if self.stubs.len() == MANY {
            self.stubs.reserve(MAPPED_BYTES / size_of::<Stub>());
        }
        self.stubs.push(stub);
        if self.stubs.len() > self.settled + self.settled / 2 + 4096 {
            self.settle();
        }
    }

    /// Keeps the newest record of each entry, unless that is a tombstone.
    fn settle(&mut self) {
        self.stubs.sort_unstable_by_key(|stub| (stub.offset, stub.unique, stub.ticket));
        self.stubs.dedup_by(|newer, older| {
            let same = (newer.offset, newer.unique) == (older.offset, older.unique);
            if same {
                *older = *newer;
            }
            same
        });
        self.stubs.retain(|stub| !stub.is_tombstone);
        self.settled = self.stubs.len();
    }

    /// `home` is as in [`Restored`]. The group reads the source from `start`, and the source holds `held`.
    pub fn finish(mut self, home: (i32, i64), start: i64, held: Range<i64>) -> Result<Restored, String> {
        self.settle();
        if let Some(problem) = self.stubs.iter().find_map(|stub| self.unreadable.remove(&stub.ticket)) {
            return Err(problem);
        }
        let unread = if (held.start..=held.end).contains(&start) { start..held.end } else { held };
        let ahead = self.stubs.extract_if(.., |stub| unread.contains(&stub.offset)).collect();
        self.stubs.shrink_to_fit();
        Ok(Restored { home: Some(home), passed: self.stubs.into(), ahead })
    }

    pub fn is_empty(&self) -> bool {
        self.stubs.is_empty()
    }
}
