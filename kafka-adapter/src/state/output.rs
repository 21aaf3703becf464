//! What partitions want done.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use steadfast::adapter::{Delivery, Epoch, Event, Flow, Id, Letter, Parked, Receipt, Record, RetryState};

use super::entry::{Address, Entry, Key, Location};
use super::scan::Stub;
use super::spares::Spares;
use crate::record::KafkaRecord;
use crate::settings::Route;

/// A record to produce.
pub(crate) struct Write {
    pub record: Arc<KafkaRecord>,
    pub purpose: Purpose,
}

pub(crate) enum Purpose {
    Put { address: Address, state: RetryState, version: u64, receipt: Option<Receipt> },
    Tombstone { address: Address, barrier: u64 },
    DeadLetter { id: Id, letter: Letter },
}

impl Write {
    /// Its key in the retry topic.
    pub fn key(&self, Address { unique, .. }: Address, group: &str) -> String {
        let KafkaRecord { route, partition, content, .. } = &*self.record;
        Key { partition: *partition, offset: content.offset, unique }.text(&route.source, group)
    }
}

/// An entry to read back.
pub(crate) struct Load {
    pub id: Id,
    pub epoch: Epoch,
    pub route: Arc<Route>,
    pub at: Location,
}

impl Load {
    /// Its entry, if that is the record that the reader has come to.
    pub fn entry_in(&self, offset: i64, key: Option<&[u8]>, value: Option<&[u8]>, group: &str) -> Option<Entry> {
        let (key, value) = key.zip(value).filter(|_| self.at.offset == offset)?;
        Entry::read(key, value, &self.route.source, group)
    }
}

/// What waits for the engine to have room.
pub(super) enum Pending {
    Record(Arc<KafkaRecord>),
    Entries(Epoch, VecDeque<Stub>),
}

#[derive(Default)]
pub(crate) struct Output {
    pub events: Vec<Event<Arc<KafkaRecord>>>,
    pub writes: VecDeque<Write>,
    pub loads: Vec<Load>,
    pub spares: Spares,
    pub(super) pending: VecDeque<Pending>,
}

impl Output {
    /// Moves what is pending to `events`, as far as there is room.
    pub fn deliver(&mut self, flow: &mut Flow, now: SystemTime) {
        while flow.has_room() {
            match self.pending.pop_front() {
                None => return,
                Some(Pending::Record(record)) => {
                    flow.spend(record.size());
                    self.events.push(Event::Delivered(Delivery { epoch: record.epoch, record, waiting: None }));
                }
                Some(Pending::Entries(epoch, mut stubs)) => {
                    let Some(Stub { lane, size, ticket, due, .. }) = stubs.pop_front() else { continue };
                    let delay = RetryState { due, ..RetryState::default() }.waiting(now).delay;
                    flow.spend(0);
                    self.events.push(Event::Found(Parked { epoch, lane, size: size as usize, ticket, delay }));
                    // The engine's index grows as this one empties.
                    if stubs.len() < stubs.capacity() / 2 {
                        stubs.shrink_to_fit();
                    }
                    self.pending.push_front(Pending::Entries(epoch, stubs));
                }
            }
        }
    }

    /// How many source records wait for room, and their size.
    pub fn backlog(&self) -> (usize, usize) {
        self.pending.iter().fold((0, 0), |(records, bytes), pending| match pending {
            Pending::Record(record) => (records + 1, bytes + record.size()),
            Pending::Entries(..) => (records, bytes),
        })
    }

    pub(super) fn discard(&mut self, epochs: &[Epoch]) {
        self.pending.retain(|pending| match pending {
            Pending::Record(record) => !epochs.contains(&record.epoch),
            Pending::Entries(epoch, _) => !epochs.contains(epoch),
        });
    }
}
