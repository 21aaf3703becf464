use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use slab::Slab;

use super::lanes::Lanes;
use super::slot::{Slot, Stage, Stub};
use super::weight::Weight;
use super::{Id, Placement};
use crate::adapter::{Epoch, Lane, Ticket};
use crate::time::Time;

enum Message {
    Held(usize),
    Parked(Stub),
}

/// How the buffer is used.
#[derive(Default)]
pub(super) struct Usage {
    /// In memory, or on its way back there.
    pub held: Weight,
    /// The part of that which was read back to be run soon.
    pub recalled: Weight,
    /// The part that cannot run soon.
    pub idle: Weight,
    pub idle_by_epoch: HashMap<Epoch, Weight>,
    /// How many messages have ceased to be idle.
    pub drained: u64,
}

/// Every message that the engine knows of, in memory or parked. Indexing is for those in memory.
pub(super) struct Slots<T> {
    lanes: Lanes<Message>,
    held: Slab<Slot<T>>,
    usage: Usage,
}

impl Usage {
    fn count_idle(&mut self, epoch: Epoch, size: usize, idle: bool) {
        let (weight, of_epoch) = (Weight::of_one(size), self.idle_by_epoch.entry(epoch).or_default());
        if idle {
            (self.idle, *of_epoch) = (self.idle + weight, *of_epoch + weight);
        } else {
            (self.idle, *of_epoch) = (self.idle - weight, *of_epoch - weight);
            self.drained += 1;
        }
    }

    fn add<T>(&mut self, epoch: Epoch, slot: &Slot<T>) {
        self.held += Weight::of_one(slot.size);
        if slot.recalled {
            self.recalled += Weight::of_one(slot.size);
        }
        if slot.is_idle() {
            self.count_idle(epoch, slot.size, true);
        }
    }

    fn remove<T>(&mut self, epoch: Epoch, slot: &Slot<T>) {
        self.held -= Weight::of_one(slot.size);
        if slot.recalled {
            self.recalled -= Weight::of_one(slot.size);
        }
        if slot.is_idle() {
            self.count_idle(epoch, slot.size, false);
        }
    }
}

impl<T> Slots<T> {
    pub fn new() -> Self {
        Self { lanes: Lanes::new(), held: Slab::new(), usage: Usage::default() }
    }

    /// Returns its id, and that of the message before it in its lane.
    pub fn push(
        &mut self,
        now: Time,
        lane: Option<Lane>,
        epoch: Epoch,
        record: T,
        size: usize,
        placement: Placement,
    ) -> (Id, Option<Id>) {
        let (id, before) = self.lanes.push(lane, epoch, Message::Held(self.held.vacant_key()));
        self.held.insert(Slot::new(id, record, size, now, placement));
        self.usage.held += Weight::of_one(size);
        (id, before)
    }

    pub fn push_parked(&mut self, lane: Option<Lane>, epoch: Epoch, stub: Stub) -> (Id, Option<Id>) {
        self.lanes.push(lane, epoch, Message::Parked(stub))
    }

    /// Removes the head of a lane, and returns it with the new head.
    pub fn pop(&mut self, id: Id) -> (T, Option<Id>) {
        let slot = self.take(id);
        (slot.record, self.lanes.pop(id).1)
    }

    fn take(&mut self, id: Id) -> Slot<T> {
        let slot = self.held.remove(self.key(id));
        self.usage.remove(self.lanes.epoch(id), &slot);
        slot
    }

    /// Drops the messages of these epochs that are parked or at rest.
    pub fn forget(&mut self, ending: impl Fn(Epoch) -> bool) {
        let goes = |lanes: &Lanes<_>, slot: &Slot<T>| slot.is_at_rest() && ending(lanes.epoch(slot.id));
        self.held.retain(|_, slot| !goes(&self.lanes, slot));
        self.lanes.remove_where(|epoch, message| match *message {
            Message::Held(key) => !self.held.contains(key),
            Message::Parked(_) => ending(epoch),
        });
        self.usage = Usage { drained: self.usage.drained, ..Usage::default() };
        self.held.iter().for_each(|(_, slot)| self.usage.add(self.lanes.epoch(slot.id), slot));
        for message in self.lanes.messages() {
            if let Message::Parked(stub @ Stub { loading: true, .. }) = message {
                self.usage.held += stub.weight();
                self.usage.recalled += stub.weight();
            }
        }
    }

    /// Returns the stage that it was in.
    pub fn set_stage(&mut self, id: Id, stage: Stage) -> Stage {
        let key = self.key(id);
        let slot = &mut self.held[key];
        let (was_idle, old) = (slot.is_idle(), std::mem::replace(&mut slot.stage, stage));
        if was_idle != slot.is_idle() {
            self.usage.count_idle(self.lanes.epoch(id), slot.size, !was_idle);
        }
        old
    }

    /// It will not run soon after all.
    pub fn end_recall(&mut self, id: Id) {
        let (key, epoch) = (self.key(id), self.lanes.epoch(id));
        let slot = &mut self.held[key];
        if slot.recalled {
            self.usage.remove(epoch, slot);
            slot.recalled = false;
            self.usage.add(epoch, slot);
        }
    }

    /// Gives up the body, which is stored under `ticket`.
    pub fn park(&mut self, id: Id, ticket: Ticket) -> T {
        let Slot { record, size, due, stalled, .. } = self.take(id);
        *self.lanes.message_mut(id) = Message::Parked(Stub { stalled, ..Stub::new(ticket, due, size) });
        record
    }

    /// Sets room aside for a body that is about to be read back.
    pub fn begin_load(&mut self, id: Id) {
        if let Message::Parked(stub) = self.lanes.message_mut(id) {
            (stub.loading, stub.wanted) = (true, true);
            self.usage.held += stub.weight();
            self.usage.recalled += stub.weight();
        }
    }

    /// Takes a body back, if it is awaited. Says whether it is the head of its lane.
    pub fn end_load(&mut self, now: Time, id: Id, record: T, placement: Placement) -> Option<bool> {
        let stub = self.stub(id).filter(|stub| stub.loading)?;
        let Stub { ticket, due, size, stalled, is_head, wanted, .. } = *stub;
        let slot = Slot::new(id, record, size as usize, now, placement);
        let slot = Slot { due, stored: true, stalled, ticket: Some(ticket), recalled: wanted || is_head, ..slot };
        if !slot.recalled {
            self.usage.recalled -= Weight::of_one(slot.size);
        }
        *self.lanes.message_mut(id) = Message::Held(self.held.insert(slot));
        Some(is_head)
    }

    fn key(&self, id: Id) -> usize {
        match *self.lanes.message(id) {
            Message::Held(key) => key,
            Message::Parked(_) => usize::MAX,
        }
    }

    /// The message, if it is still known and is in memory.
    pub fn get(&self, id: Id) -> Option<&Slot<T>> {
        self.lanes.contains(id).then(|| self.held.get(self.key(id)))?
    }

    /// The message, if it is still known and is parked.
    pub fn stub(&mut self, id: Id) -> Option<&mut Stub> {
        match self.lanes.contains(id).then(|| self.lanes.message_mut(id))? {
            Message::Parked(stub) => Some(stub),
            Message::Held(_) => None,
        }
    }

    pub fn stalled(&mut self, id: Id) -> &mut bool {
        match self.lanes.message_mut(id) {
            Message::Held(key) => &mut self.held[*key].stalled,
            Message::Parked(stub) => &mut stub.stalled,
        }
    }

    /// Whether it is still known, in memory or parked.
    pub fn contains(&self, id: Id) -> bool {
        self.lanes.contains(id)
    }

    pub fn has_lane(&self, id: Id) -> bool {
        self.lanes.has_lane(id)
    }

    /// The message that is now at the index of an id.
    pub fn at(&self, index: u32) -> Option<Id> {
        self.lanes.is_occupied(index).then(|| self.lanes.id(index))
    }

    pub fn next(&self, id: Id) -> Option<Id> {
        self.lanes.next(id)
    }

    pub fn epoch(&self, id: Id) -> Epoch {
        self.lanes.epoch(id)
    }

    /// The messages in memory.
    pub fn iter(&self) -> impl Iterator<Item = (Id, &Slot<T>)> {
        self.held.iter().map(|(_, slot)| (slot.id, slot))
    }

    pub fn len(&self) -> usize {
        self.lanes.len()
    }

    pub fn parked(&self) -> usize {
        self.lanes.len() - self.held.len()
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    pub fn shrink(&mut self, keep: usize) {
        self.lanes.shrink(keep);
    }
}

impl<T> Index<Id> for Slots<T> {
    type Output = Slot<T>;

    fn index(&self, id: Id) -> &Slot<T> {
        &self.held[self.key(id)]
    }
}

impl<T> IndexMut<Id> for Slots<T> {
    fn index_mut(&mut self, id: Id) -> &mut Slot<T> {
        let key = self.key(id);
        &mut self.held[key]
    }
}
