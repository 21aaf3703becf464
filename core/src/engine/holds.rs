//! Dead letters that keep the later messages of their keys waiting until an operator releases them.
//!
//! The original stays at the head of its lane, and is stored with a flag, so the next owner holds the key too.

use super::slot::{Stage, Tenure};
use super::{Attempts, Engine, Id};
use crate::Release;
use crate::adapter::Waiting;
use crate::time::Time;

impl<T: Clone> Engine<T> {
    pub(super) fn would_hold_key(&self, id: Id) -> bool {
        self.rules.holds_keys && self.slots.has_lane(id)
    }

    /// Its dead letter has been stored.
    pub(super) fn begin_hold(&mut self, now: Time, id: Id) {
        let slot = &mut self.slots[id];
        slot.go_home();
        slot.attempts = Attempts::holding_key();
        let (attempts, tenure) = (slot.attempts, slot.tenure);
        self.checkpoint(id, Waiting { attempts, ..Waiting::default() });
        if tenure == Tenure::Owned { self.hold(id) } else { drop(self.release(now, id)) }
    }

    pub(super) fn hold(&mut self, id: Id) {
        self.slots.set_stage(id, Stage::Holding);
        self.holds.insert(id);
        self.stall(id);
        self.end_recall(id);
    }

    /// The messages that hold their keys, oldest first.
    pub fn holds(&self) -> impl Iterator<Item = (Id, &T)> {
        self.holds.iter().map(|&id| (id, &self.slots[id].record))
    }

    pub fn end_hold(&mut self, now: Time, id: Id, release: Release) {
        if !self.holds.remove(&id) {
            return;
        }
        match release {
            Release::Skip => self.ack(now, id),
            Release::Retry => {
                // An adapter may take a checkpoint with no state at all for one that changes nothing.
                let slot = &mut self.slots[id];
                (slot.attempts, slot.due) = (Attempts::released(), now);
                self.wait(now, id);
            }
        }
    }
}
