use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::slots::{Id, Slots};

/// Messages that must run one at a time, chained through their slots. Only the head of a lane may run.
///
/// A lane is named by a hash. A collision only makes two keys wait for each other.
#[derive(Default)]
pub(super) struct Lanes(HashMap<u64, Lane>);

struct Lane {
    head: Id,
    tail: Id,
    /// Its head has waited for a retry.
    stalled: bool,
}

pub(super) enum Place {
    Head,
    Behind { stalled: bool },
}

impl Lanes {
    pub fn join<T>(&mut self, slots: &mut Slots<T>, lane: u64, id: Id) -> Place {
        match self.0.entry(lane) {
            Entry::Vacant(entry) => {
                entry.insert(Lane { head: id, tail: id, stalled: false });
                Place::Head
            }
            Entry::Occupied(entry) => {
                let lane = entry.into_mut();
                slots[lane.tail].next = Some(id);
                lane.tail = id;
                Place::Behind { stalled: lane.stalled }
            }
        }
    }

    /// Moves on from a head that has gone. `next_stored` says whether the backlog of a stall is still draining.
    pub fn advance(&mut self, lane: u64, next: Option<Id>, next_stored: bool) {
        let Entry::Occupied(mut entry) = self.0.entry(lane) else { return };
        let Some(next) = next else {
            entry.remove();
            return;
        };
        entry.get_mut().head = next;
        entry.get_mut().stalled &= next_stored;
    }

    /// Marks a lane as stalled, and says whether that is news.
    pub fn stall(&mut self, lane: u64) -> bool {
        self.0.get_mut(&lane).is_some_and(|lane| !std::mem::replace(&mut lane.stalled, true))
    }

    /// Unlinks the messages that `keep` refuses. A lane that loses its head must lose all that follow it.
    pub fn retain<T>(&mut self, slots: &mut Slots<T>, keep: impl Fn(Id) -> bool) {
        self.0.retain(|_, lane| {
            let mut next = slots[lane.head].next.take();
            lane.tail = lane.head;
            while let Some(id) = next {
                next = slots[id].next.take();
                if keep(id) {
                    slots[lane.tail].next = Some(id);
                    lane.tail = id;
                }
            }
            keep(lane.head)
        });
    }
}
