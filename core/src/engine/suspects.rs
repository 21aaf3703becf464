//! Finding the message that kills the process.
//!
//! After two crashes in a row, each call is marked in storage before it begins. A message whose mark outlives the
//! process is a suspect, and runs alone. One that is running alone at two more crashes is the culprit.

use std::collections::VecDeque;
use std::time::Duration;

use super::slot::{Mark, Stage};
use super::{Engine, Gates, Id};
use crate::adapter::{Cause, Command, Reason, Waiting};
use crate::policy::breaker::Admits;
use crate::time::Time;

/// One crash is routine, and marks are slow.
const MARK_AFTER_CRASHES: u32 = 2;
const GUILTY_AFTER_DEATHS: u8 = 3;
/// How long the process must work, beyond the timeout of a call, before the crashes that came before it are forgotten.
const PROBATION: Duration = Duration::from_secs(10);

/// Which calls the process's other consumers leave this one free to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Shared,
    /// Nothing else runs in the process.
    Alone,
    Wait,
}

/// What an engine tells the process's other consumers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Claim {
    pub wants_to_run_alone: bool,
    pub is_quiet: bool,
}

#[derive(Default)]
pub(super) struct Suspects {
    pub ready: VecDeque<Id>,
    trial: Option<Trial>,
    probation_ends: Option<Time>,
    pub follows_a_crash: bool,
    marks_calls: bool,
}

#[derive(PartialEq, Eq)]
enum Trial {
    Running(Id),
    /// Until its mark is gone from storage, the next crash would count against it.
    Clearing,
}

impl Suspects {
    pub fn next_wake(&self, now: Time) -> Option<Time> {
        self.probation_ends.filter(|&end| end > now)
    }

    pub fn marks_calls(&self) -> bool {
        self.marks_calls || self.trial.is_some()
    }
}

impl<T: Clone> Engine<T> {
    pub fn inherit_crashes(&mut self, now: Time, crashes: u32) {
        (self.suspects.probation_ends, self.suspects.follows_a_crash) =
            (Some(now + PROBATION + self.rules.timeout), true);
        if crashes >= MARK_AFTER_CRASHES && !std::mem::replace(&mut self.suspects.marks_calls, true) {
            self.actions.notices.push(super::Notice::Crashes(crashes));
        }
    }

    pub(super) fn review_probation(&mut self, now: Time, gates: &Gates<'_>) {
        let Some(end) = self.suspects.probation_ends else { return };
        if !self.routes[..self.main_routes].iter().any(|route| route.is_flowing) || self.claim(gates).wants_to_run_alone
        {
            self.suspects.probation_ends = Some(now + PROBATION + self.rules.timeout);
        } else if end <= now {
            (self.suspects.probation_ends, self.suspects.marks_calls) = (None, false);
            self.actions.commands.push(Command::Survived);
        }
    }

    /// Takes a message that is due, and was running at a crash.
    pub(super) fn suspect(&mut self, now: Time, id: Id) {
        self.slots.set_stage(id, Stage::Ready);
        let attempts = self.slots[id].attempts;
        if attempts.deaths() < GUILTY_AFTER_DEATHS {
            return self.suspects.ready.push_back(id);
        }
        let error = "the process died each time that this message ran, twice with nothing else running".to_owned();
        let attempts = attempts.spent().saturating_add(attempts.deaths().into());
        self.give_up(now, id, Cause { reason: Reason::Crash, attempts, error });
    }

    /// The position of the first suspect whose downstream takes calls.
    fn next_suspect(&self, gates: &Gates<'_>) -> Option<usize> {
        let gate = |id: Id| &gates[self.routes[self.slots[id].route].rules.gate];
        self.suspects.ready.iter().position(|&id| gate(id).circuit.admits() != Admits::Nothing)
    }

    pub(super) fn claim(&self, gates: &Gates<'_>) -> Claim {
        let could_start = self.next_suspect(gates).is_some();
        Claim { wants_to_run_alone: could_start || self.suspects.trial.is_some(), is_quiet: self.stats.running == 0 }
    }

    pub(super) fn admit_suspect(&mut self, now: Time, gates: &mut Gates<'_>) {
        let is_quiet = self.suspects.trial.is_none() && self.stats.running == 0;
        let Some(position) = self.next_suspect(gates).filter(|_| is_quiet) else { return };
        let id = self.suspects.ready[position];
        if self.is_past_its_age(now, id) {
            self.suspects.ready.remove(position);
            self.has_unseen_work = true;
            return self.expire(now, id, None);
        }
        let route = &mut self.routes[self.slots[id].route];
        let gate = &mut *gates[route.rules.gate];
        if let Some(at) = route.line.turns().map(|turns| turns.allows_at(self.slots[id].tenant)).filter(|&at| at > now)
        {
            return route.wake_by(at);
        }
        if gate.share(route.rules.member) > 0 && gate.pass_rate(now) {
            gate.leave_line(route.rules.member);
            route.line.turns().into_iter().for_each(|turns| turns.count_start(now, self.slots[id].tenant));
            self.suspects.ready.remove(position);
            self.suspects.trial = Some(Trial::Running(id));
            self.start(now, gate, id, &[], true);
        }
    }

    pub(super) fn mark(&mut self, id: Id) {
        let slot = &self.slots[id];
        self.checkpoint(
            id,
            Waiting { attempts: slot.attempts.if_fatal(slot.route != slot.home), delay: Duration::ZERO },
        );
    }

    /// Stores the message without its mark, where nothing else will.
    pub(super) fn unmark(&mut self, id: Id, mark: Mark) {
        if mark != Mark::None {
            self.checkpoint(id, Waiting { attempts: self.slots[id].attempts, delay: Duration::ZERO });
        }
    }

    pub(super) fn begin_marked_call(&mut self, id: Id) {
        if let Stage::Running { mark: ref mut mark @ Mark::Pending, .. } = self.slots[id].stage {
            *mark = Mark::Stored;
            self.submit(id, 0, self.routes[self.slots[id].route].marked_timeout);
        }
    }

    /// A call has ended, and what follows from it has been asked of the adapter.
    pub(super) fn end_trial(&mut self, id: Id) {
        if self.suspects.trial == Some(Trial::Running(id)) {
            self.suspects.trial = Some(Trial::Clearing);
            self.actions.commands.push(Command::Flush);
        }
    }

    pub fn flushed(&mut self) {
        self.suspects.trial.take_if(|trial| *trial == Trial::Clearing);
    }
}
