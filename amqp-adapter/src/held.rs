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

    /// Whether no copy is on its way.
    pub fn is_settled(&self) -> bool {
        self.awaited == 0
    }

    /// Whether any message is still only in another queue.
    pub fn has_unstored(&self) -> bool {
        self.unstored > 0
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
        let entry = Entry { record, state, returns, id, delivery, version, receipt: None, is_finished: false };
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
            self.out.receipts.extend(entry.receipt.take());
            self.release();
        }
    }

    pub fn checkpoint(&mut self, tag: Tag, state: RetryState, receipt: Receipt) {
        let Some(entry) = self.entries.get_mut(&tag) else { return };
        // A message that only waits behind another keeps the state that it came with.
        if state != RetryState::default() || entry.state.attempts.is_suspect() {
            (entry.state, entry.returns, entry.receipt) = (state, 0, Some(receipt));
        } else if entry.version > 0 {
            return;
        }
        self.store(tag);
    }

    pub fn store(&mut self, tag: Tag) {
        let Some(entry) = self.entries.get_mut(&tag).filter(|entry| !entry.is_finished) else { return };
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
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MESSAGES: u32 = 8;

    /// The messages of one key, numbered in order, and one consumer of them.
    struct Model {
        /// What the queues hold, each with the tag under which it is unacknowledged.
        source: Vec<(u32, Tag)>,
        held_queue: Vec<(u32, Trail, Tag)>,
        held: Held<(u32, Tag)>,
        tags: Tag,
        /// The next message that has never finished.
        next: u32,
        last_finished: Option<u32>,
    }

    impl Model {
        fn tag(&mut self) -> Tag {
            self.tags += 1;
            self.tags
        }

        fn take_over(&mut self) {
            let (now, writer) = (Instant::now(), self.tag().cast_signed());
            self.held = Held::new((writer, writer));
            for index in 0..self.held_queue.len() {
                let ((number, trail, _), tag) = (self.held_queue[index], self.tag());
                self.held_queue[index].2 = tag;
                self.held.receive(now, tag, (number, tag), trail);
            }
            let (probe, tag) = (self.held.probe(), self.tag());
            self.held.receive(now, tag, (0, tag), probe);
            for index in 0..self.source.len() {
                let (number, tag) = (self.source[index].0, self.tag());
                self.source[index].1 = tag;
                self.held.track(now, tag, (number, tag), Trail::default());
            }
        }

        fn step(&mut self, step: u8) {
            let out = &mut self.held.out;
            match step {
                0 => self.take_over(),
                // A key that fails stores all of its messages.
                1 => Vec::from_iter(out.deliveries.iter().map(|((_, tag), _)| *tag))
                    .into_iter()
                    .for_each(|tag| self.held.store(tag)),
                2..=4 if !out.copies.is_empty() => {
                    let (((number, _), trail), tag) = (out.copies.remove(0), self.tag());
                    self.held_queue.push((number, trail, tag));
                    self.held.receive(Instant::now(), tag, (number, tag), trail);
                }
                5..=7 if !out.acks.is_empty() => {
                    let acked = out.acks.remove(0);
                    self.source.retain(|&(_, tag)| tag != acked);
                    self.held_queue.retain(|&(.., tag)| tag != acked);
                }
                8 => {
                    let Some(((number, tag), _)) = out.deliveries.pop_front() else { return };
                    assert!(number <= self.next, "{number} overtook {}", self.next);
                    (self.next, self.last_finished) = (self.next.max(number + 1), Some(number));
                    self.held.finish(tag);
                }
                _ => {}
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn a_crash_at_any_step_loses_nothing_and_the_key_ends_on_its_last_message(
            steps in prop::collection::vec(prop_oneof![1 => Just(0_u8), 2 => Just(1), 30 => 2..9_u8], 0..120),
        ) {
            let source = (0..MESSAGES).map(|number| (number, 0)).collect();
            let held = Held::new((0, 0));
            let mut model = Model { source, held_queue: Vec::new(), held, tags: 0, next: 0, last_finished: None };
            let to_the_end = [2, 5, 8].into_iter().cycle().take(3000);
            [0].into_iter().chain(steps).chain(to_the_end).for_each(|step| model.step(step));
            prop_assert_eq!((model.next, model.last_finished), (MESSAGES, Some(MESSAGES - 1)));
            prop_assert_eq!((model.source.len(), model.held_queue.len(), model.held.len()), (0, 0, 0));
            prop_assert!(model.held.is_settled() && !model.held.has_unstored() && !model.held.has_stored());
        }
    }
}
