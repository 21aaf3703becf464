use std::ops::{Index, IndexMut};

use slab::Slab;

use super::Attempts;
use crate::adapter::{Epoch, Reason};
use crate::time::Time;

/// Names a message while the engine holds it. Ids sort by arrival, and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    arrival: u64,
    index: usize,
}

/// A message that the engine holds.
pub(super) struct Slot<T> {
    pub record: T,
    pub epoch: Epoch,
    pub lane: Option<u64>,
    pub size: usize,
    pub arrived: Time,
    pub due: Time,
    pub attempts: Attempts,
    /// The adapter has been asked to store it, or read it from storage.
    pub stored: bool,
    pub stage: Stage,
    pub tenure: Tenure,
    /// The next message in its lane.
    pub next: Option<Id>,
}

pub(super) enum Stage {
    /// Behind another message in its lane.
    Blocked,
    /// Not yet due.
    Waiting,
    Ready,
    Running {
        call: Time,
        retry: bool,
    },
    /// Its last attempt failed, and the verdict is awaited.
    Accused(Box<Accusation>),
    /// The adapter is storing a copy.
    Storing {
        dead: bool,
    },
}

pub(super) struct Accusation {
    pub reason: Reason,
    pub error: String,
    pub unavailable: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tenure {
    Owned,
    /// Its epoch is ending: the result still counts, but it will not run here again.
    Leaving,
    /// Its epoch has ended. It holds its lane until its call returns.
    Orphaned,
}

/// Every message that the engine holds, and their size.
pub(super) struct Slots<T> {
    slab: Slab<(u64, Slot<T>)>,
    arrivals: u64,
    bytes: usize,
}

impl<T> Slots<T> {
    pub fn new() -> Self {
        Self { slab: Slab::new(), arrivals: 0, bytes: 0 }
    }

    pub fn insert(&mut self, slot: Slot<T>) -> Id {
        self.arrivals += 1;
        self.bytes += slot.size;
        Id { arrival: self.arrivals, index: self.slab.insert((self.arrivals, slot)) }
    }

    pub fn remove(&mut self, id: Id) -> Slot<T> {
        let (_, slot) = self.slab.remove(id.index);
        self.bytes -= slot.size;
        slot
    }

    pub fn get(&self, id: Id) -> Option<&Slot<T>> {
        self.slab.get(id.index).filter(|(arrival, _)| *arrival == id.arrival).map(|(_, slot)| slot)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &Slot<T>)> {
        self.slab.iter().map(|(index, (arrival, slot))| (Id { arrival: *arrival, index }, slot))
    }

    pub fn len(&self) -> usize {
        self.slab.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl<T> Index<Id> for Slots<T> {
    type Output = Slot<T>;

    fn index(&self, id: Id) -> &Slot<T> {
        &self.slab[id.index].1
    }
}

impl<T> IndexMut<Id> for Slots<T> {
    fn index_mut(&mut self, id: Id) -> &mut Slot<T> {
        &mut self.slab[id.index].1
    }
}
