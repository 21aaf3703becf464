//! Messages that stay with this consumer while their state is stored. It does no I/O.
//!
//! The held queue has one active consumer, which keeps all of it unacknowledged. To store a message, that consumer
//! publishes a copy there, waits for it to come back, and acknowledges the delivery that it had. So the message's
//! attempts outlive the consumer, and neither `consumer_timeout` nor a delivery limit is ever reached.

use std::collections::{BTreeMap, HashMap, VecDeque};

use steadfast::adapter::{Receipt, RetryState};
use tokio::time::Instant;

use crate::trail::{Stamp, Trail, Writer};

/// A message is named by the tag of its first delivery on this channel.
type Tag = u64;

pub(crate) struct Held<R> {
    me: Writer,
    /// One of its own probes has come back. So it is the active consumer, and has seen all that came before.
    active: bool,
    entries: BTreeMap<Tag, Entry<R>>,
    by_id: HashMap<(i64, i64), Tag>,
    last_place: i64,
    /// In the order in which they finished, which their acks must keep.
    finished: VecDeque<Tag>,
    /// Those whose copies have yet to be made.
    to_copy: Vec<Tag>,
    awaited: usize,
    unstored: usize,
    pub out: Output<R>,
}

/// What is to be done.
pub(crate) struct Output<R> {
    pub deliveries: VecDeque<(R, Trail)>,
    pub copies: Vec<(R, Trail)>,
    pub receipts: Vec<Receipt>,
    pub acks: Vec<Tag>,
}

struct Entry<R> {
    record: R,
    state: RetryState,
    returns: u32,
    id: (i64, i64),
    /// The unacknowledged delivery that stands for it, when that came, and its version: 0 for the original.
    delivery: (Tag, Instant, i64),
    /// The version of its newest copy, which may be on its way.
    version: i64,
    receipt: Option<Receipt>,
    needs_copy: bool,
    is_finished: bool,
}

impl<R> Entry<R> {
    fn is_awaited(&self) -> bool {
        self.version > self.delivery.2
    }

    fn trail(&self) -> Trail {
        Trail { state: self.state, returns: self.returns, stamp: None }
    }
}

impl<R: Clone> Held<R> {
    pub fn new(me: Writer) -> Self {
        Self {
            me,
            active: false,
            entries: BTreeMap::new(),
            by_id: HashMap::new(),
            last_place: 0,
            finished: VecDeque::new(),
            to_copy: Vec::new(),
            awaited: 0,
            unstored: 0,
            out: Output { deliveries: VecDeque::new(), copies: Vec::new(), receipts: Vec::new(), acks: Vec::new() },
        }
    }

    pub fn probe(&self) -> Trail {
        Trail { stamp: Some(Stamp { writer: self.me, ..Stamp::default() }), ..Trail::default() }
    }

    pub fn is_mine(&self, trail: &Trail) -> bool {
        trail.stamp.is_some_and(|stamp| stamp.writer == self.me)
    }

    pub fn is_active(&self) -> bool {
        self.active
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether no copy is on its way, or yet to be made.
    pub fn is_settled(&self) -> bool {
        self.awaited == 0 && self.to_copy.is_empty()
    }

    /// How many messages are still only in another queue.
    pub fn unstored(&self) -> usize {
        self.unstored
    }

    pub fn has_stored(&self) -> bool {
        !self.by_id.is_empty()
    }

    /// Takes a delivery from another queue, as the next in order.
    pub fn track(&mut self, now: Instant, tag: Tag, record: R, trail: Trail) {
        self.last_place = self.last_place.saturating_add(1);
        self.unstored += 1;
        self.insert(tag, record.clone(), trail, (self.last_place, self.me.1), (tag, now, 0));
        self.out.deliveries.push_back((record, trail));
    }

    fn insert(&mut self, tag: Tag, record: R, trail: Trail, id: (i64, i64), delivery: (Tag, Instant, i64)) {
        let (Trail { state, returns, .. }, version) = (trail, delivery.2);
        let entry = Entry {
            record,
            state,
            returns,
            id,
            delivery,
            version,
            receipt: None,
            needs_copy: false,
            is_finished: false,
        };
        self.entries.insert(tag, entry);
    }

    /// Takes a delivery from the held queue.
    pub fn receive(&mut self, now: Instant, tag: Tag, record: R, mut trail: Trail) {
        let Stamp { id, version, writer } = trail.stamp.unwrap_or_else(Stamp::unowned);
        if version <= 0 {
            self.out.acks.push(tag);
            if writer == self.me && !std::mem::replace(&mut self.active, true) {
                let mut found: Vec<_> = self.entries.values().collect();
                found.sort_by_key(|entry| entry.id);
                self.out.deliveries.extend(found.into_iter().map(|entry| (entry.record.clone(), entry.trail())));
            }
            return;
        }
        if writer == self.me {
            return self.swap(now, tag, id, version);
        }
        if let Some(&known) = self.by_id.get(&id) {
            // An owner died between storing a copy and acknowledging the one before.
            let is_newer = !self.active && self.entries.get(&known).is_some_and(|entry| entry.version < version);
            if !is_newer {
                return self.out.acks.push(tag);
            }
            self.entries.remove(&known);
            self.out.acks.push(known);
        }
        // Only the connection ended during its call, since this process is still here.
        if writer.0 == self.me.0 {
            trail.state.attempts = trail.state.attempts.acquitted();
        }
        self.last_place = self.last_place.max(id.0);
        self.by_id.insert(id, tag);
        self.insert(tag, record.clone(), trail, id, (tag, now, version));
        if self.active {
            self.out.deliveries.push_back((record, trail));
        }
    }

    /// One of this channel's own copies has come back.
    fn swap(&mut self, now: Instant, tag: Tag, id: (i64, i64), version: i64) {
        let entry = self.by_id.get(&id).and_then(|known| self.entries.get_mut(known));
        let Some(entry) = entry.filter(|entry| (entry.delivery.2 + 1..=entry.version).contains(&version)) else {
            // It was sent twice, or overtaken.
            return self.out.acks.push(tag);
        };
        let (old_tag, _, old_version) = std::mem::replace(&mut entry.delivery, (tag, now, version));
        self.out.acks.push(old_tag);
        self.unstored -= usize::from(old_version == 0);
        if !entry.is_awaited() {
            self.awaited -= 1;
            self.out.receipts.extend(entry.receipt.take_if(|_| !entry.needs_copy));
            self.release();
        }
    }

    pub fn checkpoint(&mut self, tag: Tag, state: RetryState, receipt: Option<Receipt>) {
        let Some(entry) = self.entries.get_mut(&tag) else { return };
        // A message that only waits behind another keeps the state that it came with.
        if state != RetryState::default() || entry.state.attempts.is_suspect() {
            (entry.state, entry.returns, entry.receipt) = (state, 0, receipt);
        } else if entry.version > 0 {
            return;
        }
        self.store(tag);
    }

    pub fn store(&mut self, tag: Tag) {
        if self.entries.get_mut(&tag).is_some_and(|entry| !std::mem::replace(&mut entry.needs_copy, true)) {
            self.to_copy.push(tag);
        }
    }

    /// Call it when every ack that was taken from the output has been sent. A copy that overtook the acks of its key
    /// could leave the held queue with the first message and the third, and a crash would then skip the second.
    pub fn make_copies(&mut self) {
        if self.finished.is_empty() && self.out.acks.is_empty() {
            std::mem::take(&mut self.to_copy).into_iter().for_each(|tag| self.make_copy(tag));
        }
    }

    fn make_copy(&mut self, tag: Tag) {
        let Some(entry) = self.entries.get_mut(&tag) else { return };
        entry.needs_copy = false;
        self.awaited += usize::from(!entry.is_awaited());
        entry.version = entry.version.saturating_add(1);
        self.by_id.insert(entry.id, tag);
        let stamp = Some(Stamp { id: entry.id, version: entry.version, writer: self.me });
        self.out.copies.push((entry.record.clone(), Trail { stamp, ..entry.trail() }));
    }

    /// Stores, in order, all that are still only in another queue.
    pub fn store_all(&mut self) {
        self.store_where(|entry| entry.version == 0);
    }

    /// Renews the held queue's deliveries that came before `limit`. Says whether another queue's did too.
    pub fn renew(&mut self, limit: Instant) -> bool {
        let is_old = |entry: &Entry<R>| entry.delivery.1 < limit && !entry.is_awaited();
        self.store_where(|entry| entry.version > 0 && is_old(entry));
        self.entries.values().any(|entry| entry.version == 0 && is_old(entry))
    }

    fn store_where(&mut self, wanted: impl Fn(&Entry<R>) -> bool) {
        let tags: Vec<Tag> = self.entries.iter().filter(|(_, entry)| wanted(entry)).map(|(&tag, _)| tag).collect();
        tags.into_iter().for_each(|tag| self.store(tag));
    }

    pub fn finish(&mut self, tag: Tag) {
        let Some(entry) = self.entries.get_mut(&tag) else { return self.out.acks.push(tag) };
        if !std::mem::replace(&mut entry.is_finished, true) {
            self.finished.push_back(tag);
            self.release();
        }
    }

    /// Were a successor acknowledged while a copy of this message is on its way, a crash would replay it alone.
    fn release(&mut self) {
        while let Some(tag) = self.finished.pop_front_if(|tag| self.entries.get(tag).is_none_or(|it| !it.is_awaited()))
            && let Some(entry) = self.entries.remove(&tag)
        {
            if entry.version > 0 {
                self.by_id.remove(&entry.id);
            }
            self.unstored -= usize::from(entry.delivery.2 == 0);
            self.out.acks.push(entry.delivery.0);
        }
    }
}

#[cfg(test)]
mod tests;
