use std::num::NonZeroU64;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use slab::Slab;

use crate::adapter::Lane;

const NONE: u32 = u32::MAX;

/// Names a message while the engine holds it. Ids sort by arrival, and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    arrival: u64,
    pub(super) index: u32,
}

/// Messages, with those that must run one at a time chained into lanes. Only the head of a lane may run.
///
/// There may be millions, so each byte here counts.
pub(super) struct Lanes<M> {
    nodes: Slab<Node<M>>,
    tails: HashTable<u32>,
    arrivals: u64,
}

struct Node<M> {
    arrival: u64,
    lane: Option<NonZeroU64>,
    next: u32,
    epoch: u32,
    message: M,
}

impl<M> Node<M> {
    fn hash(&self) -> u64 {
        self.lane.map_or(0, NonZeroU64::get)
    }
}

impl<M> Lanes<M> {
    pub fn new() -> Self {
        Self { nodes: Slab::new(), tails: HashTable::new(), arrivals: 0 }
    }

    /// Adds a message at the end of its lane. Returns its id, and that of the message before it.
    pub fn push(&mut self, lane: Option<Lane>, epoch: u32, message: M) -> (Id, Option<Id>) {
        self.arrivals += 1;
        let node = Node { arrival: self.arrivals, lane: lane.map(|lane| lane.0), next: NONE, epoch, message };
        let (hash, nodes) = (node.hash(), &mut self.nodes);
        let index = nodes.insert(node) as u32;
        let id = Id { arrival: self.arrivals, index };
        if lane.is_none() {
            return (id, None);
        }
        let hash_of = |&tail: &u32| nodes[tail as usize].hash();
        match self.tails.entry(hash, |tail| hash_of(tail) == hash, hash_of) {
            Entry::Vacant(entry) => {
                entry.insert(index);
                (id, None)
            }
            Entry::Occupied(entry) => {
                let before = std::mem::replace(entry.into_mut(), index);
                nodes[before as usize].next = index;
                (id, Some(self.id(before)))
            }
        }
    }

    /// Removes the head of a lane, and returns it with the new head.
    pub fn pop(&mut self, id: Id) -> (M, Option<Id>) {
        let next = self.next(id);
        (self.remove(id.index).message, next)
    }

    fn remove(&mut self, index: u32) -> Node<M> {
        let node = self.nodes.remove(index as usize);
        if node.lane.is_some()
            && node.next == NONE
            && let Ok(entry) = self.tails.find_entry(node.hash(), |&tail| tail == index)
        {
            entry.remove();
        }
        node
    }

    /// Removes the messages that `goes` names. A lane that loses its head must lose all that follow it.
    pub fn remove_where(&mut self, goes: impl Fn(u32, &M) -> bool) {
        let gone = |node: &Node<M>| goes(node.epoch, &node.message);
        for index in 0..self.nodes.capacity() {
            let Some(node) = self.nodes.get(index).filter(|node| node.next != NONE && !gone(node)) else { continue };
            let (hash, mut last, mut next) = (node.hash(), NONE, node.next);
            while next != NONE && gone(&self.nodes[next as usize]) {
                (last, next) = (next, self.nodes[next as usize].next);
            }
            self.nodes[index].next = next;
            if let Some(tail) = self.tails.find_mut(hash, |&tail| tail == last) {
                *tail = index as u32;
            }
        }
        for index in 0..self.nodes.capacity() {
            if self.nodes.get(index).is_some_and(gone) {
                self.remove(index as u32);
            }
        }
    }

    /// Gives back the memory of a backlog that has drained.
    pub fn shrink(&mut self, keep: usize) {
        if self.nodes.is_empty() && self.nodes.capacity() > keep {
            (self.nodes, self.tails) = (Slab::new(), HashTable::new());
        }
    }

    pub fn id(&self, index: u32) -> Id {
        Id { arrival: self.nodes[index as usize].arrival, index }
    }

    pub fn next(&self, id: Id) -> Option<Id> {
        Some(self.nodes[id.index as usize].next).filter(|&next| next != NONE).map(|next| self.id(next))
    }

    pub fn epoch(&self, id: Id) -> u32 {
        self.nodes[id.index as usize].epoch
    }

    pub fn contains(&self, id: Id) -> bool {
        self.nodes.get(id.index as usize).is_some_and(|node| node.arrival == id.arrival)
    }

    pub fn has_lane(&self, id: Id) -> bool {
        self.nodes[id.index as usize].lane.is_some()
    }

    pub fn is_occupied(&self, index: u32) -> bool {
        self.nodes.contains(index as usize)
    }

    pub fn message(&self, id: Id) -> &M {
        &self.nodes[id.index as usize].message
    }

    pub fn message_mut(&mut self, id: Id) -> &mut M {
        &mut self.nodes[id.index as usize].message
    }

    pub fn messages(&self) -> impl Iterator<Item = &M> {
        self.nodes.iter().map(|(_, node)| &node.message)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }
}
