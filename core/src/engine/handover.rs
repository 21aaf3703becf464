//! Letting go of messages when their epoch ends or the consumer stops.

use std::collections::BTreeSet;

use foldhash::HashSet;

use super::slot::{Mark, Stage, Tenure};
use super::{Engine, Gates, Id, Notice};
use crate::adapter::{Command, Epoch};
use crate::policy::breaker::Signal;
use crate::time::Time;

/// Waits for the calls and copies in progress, and then answers the adapter.
pub(super) struct Handover {
    /// `None` when the whole consumer stops.
    epochs: Option<Vec<Epoch>>,
    unfinished: Vec<Id>,
    deadline: Time,
}

impl<T: Clone> Engine<T> {
    pub fn revoke(&mut self, now: Time, epochs: Vec<Epoch>) {
        let ending: HashSet<Epoch> = epochs.iter().copied().collect();
        let unfinished = self.let_go(now, |epoch| ending.contains(&epoch));
        self.handovers.push(Handover { epochs: Some(epochs), unfinished, deadline: now + self.rules.grace });
    }

    pub fn lose(&mut self, now: Time, epochs: &[Epoch]) {
        let ending: HashSet<Epoch> = epochs.iter().copied().collect();
        let unfinished = self.let_go(now, |epoch| ending.contains(&epoch));
        self.cut_off(now, &unfinished);
    }

    pub fn stop(&mut self, now: Time) {
        if !std::mem::replace(&mut self.stopping, true) {
            let unfinished = self.let_go(now, |_| true);
            self.handovers.push(Handover { epochs: None, unfinished, deadline: now + self.rules.grace });
        }
    }

    /// Frees the slots of calls that will never report, for the other consumers of the downstream.
    pub fn abandon(&mut self, now: Time, gates: &mut Gates<'_>) {
        let calls = self.slots.iter().filter_map(|(_, slot)| match slot.stage {
            Stage::Running { call, .. } => Some((slot.route, call)),
            _ => None,
        });
        for (route, call) in calls.collect::<BTreeSet<_>>() {
            let route = &mut self.routes[route];
            gates[route.rules.gate].finish(now, route.rules.member, call, Signal::Neutral);
            route.counts.running -= 1;
            self.stats.running -= 1;
        }
    }

    /// Drops the messages of these epochs that are only waiting, and returns the rest.
    fn let_go(&mut self, now: Time, ending: impl Fn(Epoch) -> bool) -> Vec<Id> {
        self.slots.forget(&ending);
        self.forget_parked();
        self.forget_shelved();
        self.crowding.forget(&ending);
        let slots = &self.slots;
        for route in &mut self.routes {
            route.short_waits = 0;
            route.line.extract(|id, _| slots.get(id).is_none());
            route.accused.retain(|&id| !ending(slots.epoch(id)));
        }
        let waits_briefly = slots.iter().filter(|(_, slot)| matches!(slot.stage, Stage::Waiting { long: false }));
        waits_briefly.for_each(|(_, slot)| self.routes[slot.route].short_waits += 1);
        self.holds.retain(|&id| slots.get(id).is_some());
        self.suspects.ready.retain(|&id| slots.get(id).is_some());
        self.timers.retain(|&(_, id)| slots.get(id).is_some());
        let left = slots.iter().filter(|&(id, slot)| ending(slots.epoch(id)) && slot.tenure != Tenure::Orphaned);
        let (mut accused, mut busy): (Vec<_>, Vec<_>) =
            left.map(|(id, _)| id).partition(|&id| matches!(slots[id].stage, Stage::Accused(_)));
        for &id in busy.iter().chain(&accused) {
            self.slots[id].tenure = Tenure::Leaving;
        }
        // Their verdict would come too late, so the next owner gives them one more call.
        for &id in &accused {
            self.wait(now, id);
        }
        busy.append(&mut accused);
        busy
    }

    fn cut_off(&mut self, now: Time, unfinished: &[Id]) {
        let mut calls = 0;
        for &id in unfinished {
            let Some(slot) = self.slots.get(id).filter(|slot| slot.tenure != Tenure::Orphaned) else { continue };
            self.stats.cut_off += 1;
            if let Stage::Running { mark, .. } = slot.stage {
                self.slots[id].tenure = Tenure::Orphaned;
                if mark != Mark::None {
                    // Its slot is freed by the worker, which sees that it is cancelled.
                    self.begin_marked_call(id);
                    self.unmark(id, mark);
                }
                self.actions.cancels.push((self.slots[id].route, id));
                calls += 1;
            } else {
                self.release(now, id);
            }
        }
        if calls > 0 {
            self.actions.notices.push(Notice::CutOff { calls });
        }
    }

    pub(super) fn advance_handovers(&mut self, now: Time) {
        for mut handover in std::mem::take(&mut self.handovers) {
            handover.unfinished.retain(|&id| self.slots.get(id).is_some_and(|slot| slot.tenure != Tenure::Orphaned));
            if handover.unfinished.is_empty() || handover.deadline <= now {
                self.cut_off(now, &handover.unfinished);
                self.actions.commands.push(handover.epochs.map_or(Command::Close, Command::Released));
            } else {
                self.handovers.push(handover);
            }
        }
    }

    pub(super) fn next_handover_deadline(&self) -> Option<Time> {
        self.handovers.iter().map(|handover| handover.deadline).min()
    }
}
