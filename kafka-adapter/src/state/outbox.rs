//! The writes that the broker has yet to confirm, and the order in which they are sent again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use steadfast::adapter::Epoch;

use super::output::{Purpose, Write};
use super::partition::Start;
use super::partitions::Partitions;

pub(crate) const RESEND_AFTER: Duration = Duration::from_secs(1);
/// Writes that may be unconfirmed, however small the buffer is.
const MIN_UNCONFIRMED: usize = 1024;

/// A write's place in the order. It keeps it when it is sent again.
pub(crate) type Number = usize;

#[derive(Default)]
pub(crate) struct Outbox {
    numbered: Number,
    in_flight: BTreeMap<Number, (Instant, Write)>,
    /// They failed, or are tombstones behind one that did.
    waiting: BTreeMap<Number, Write>,
    resend_at: Option<Instant>,
    /// They go before any new write.
    due: BTreeMap<Number, Write>,
    /// The log partitions where a tombstone has failed. Were a later one stored first, a crash would replay the older
    /// message alone, out of order.
    gaps: BTreeSet<(String, i32)>,
}

fn tombstone_goes_to(write: &Write) -> Option<(String, i32)> {
    let Purpose::Tombstone { address, .. } = write.purpose else { return None };
    Some((write.record.route.retry.clone(), address.log_partition))
}

impl Outbox {
    /// The next write to produce. Give it back by [`Self::sent`], [`Self::put_back`] or [`Self::failed`].
    pub fn next(&mut self, now: Instant, partitions: &mut Partitions) -> Option<(Number, Write)> {
        if self.resend_at.take_if(|at| *at <= now).is_some() {
            // One that is still on its way may fail too, and must then keep its place.
            let busy: BTreeSet<_> = self.in_flight.values().filter_map(|(_, write)| tombstone_goes_to(write)).collect();
            self.gaps.retain(|gap| busy.contains(gap));
            self.due.append(&mut self.waiting);
        }
        loop {
            let (number, write) = self.due.pop_first().or_else(|| {
                let write = partitions.output.writes.pop_front()?;
                self.numbered += 1;
                Some((self.numbered, write))
            })?;
            if !self.gaps.is_empty() && tombstone_goes_to(&write).is_some_and(|to| self.gaps.contains(&to)) {
                self.failed(now, number, write);
            } else if partitions.still_wants(&write) {
                return Some((number, write));
            }
        }
    }

    pub fn sent(&mut self, now: Instant, number: Number, write: Write) {
        self.in_flight.insert(number, (now, write));
    }

    /// The producer has no room for it.
    pub fn put_back(&mut self, number: Number, write: Write) {
        self.due.insert(number, write);
    }

    pub fn failed(&mut self, now: Instant, number: Number, write: Write) {
        self.resend_at.get_or_insert(now + RESEND_AFTER);
        self.gaps.extend(tombstone_goes_to(&write));
        self.waiting.insert(number, write);
    }

    /// Takes the write that the broker has answered. Give it back by [`Self::stored`] or [`Self::failed`].
    pub fn answered(&mut self, number: Number) -> Option<Write> {
        self.in_flight.remove(&number).map(|(_, write)| write)
    }

    pub fn stored(&mut self, now: Instant, number: Number, write: Write, offset: i64, partitions: &mut Partitions) {
        // A retry that the broker took for a repeat is stored, but comes back without its offset.
        if offset < 0 && matches!(write.purpose, Purpose::Put { .. }) {
            self.failed(now, number, write);
        } else {
            partitions.confirm(write, offset);
        }
    }

    pub fn has_failures(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The oldest write on its way, and when it was sent.
    pub fn oldest(&self) -> Option<&(Instant, Write)> {
        self.in_flight.values().next()
    }

    /// Whether to take no more work, since each message may add a write.
    pub fn is_congested(&self, partitions: &Partitions, buffer: usize) -> bool {
        let is_producer_full = !self.due.is_empty() || !partitions.output.writes.is_empty();
        let unconfirmed = self.in_flight.len() + self.waiting.len() + partitions.held_tombstones();
        is_producer_full || unconfirmed >= buffer.max(MIN_UNCONFIRMED)
    }

    /// The partitions whose log may be read now. What this member wrote when it last owned one must be in it first.
    pub fn restorable(&self, partitions: &Partitions) -> Vec<(Epoch, Start)> {
        let mut restoring: Vec<_> = partitions.iter().filter(|partition| partition.is_restoring()).collect();
        if !restoring.is_empty() {
            let unsent = self.waiting.values().chain(self.due.values()).chain(&partitions.output.writes);
            let writes = self.in_flight.values().map(|(_, write)| write).chain(unsent);
            let to_log = writes.filter(|write| !matches!(write.purpose, Purpose::DeadLetter { .. }));
            let busy: BTreeSet<_> = to_log.map(|write| (write.record.partition, &write.record.route.source)).collect();
            restoring.retain(|partition| !busy.contains(&(partition.number, &partition.route.source)));
        }
        restoring.into_iter().map(|partition| (partition.epoch, partition.start())).collect()
    }
}
