//! Finding the message that kills the process.
//!
//! After two crashes in a row, each call is marked in storage before it begins. A message whose mark outlives the
//! process is a suspect, and runs alone. One that is running alone at two more crashes is the culprit.

use std::collections::VecDeque;
use std::time::Duration;

use super::slot::{Mark, Stage};
use super::{Engine, Id};
use crate::BreakerState;
use crate::adapter::{Cause, Command, Reason, Waiting};
use crate::downstream::Gate;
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
        self.suspects.probation_ends = Some(now + PROBATION + self.rules.timeout);
        if crashes >= MARK_AFTER_CRASHES && !std::mem::replace(&mut self.suspects.marks_calls, true) {
            self.actions.notices.push(super::Notice::Crashes(crashes));
        }
    }

    pub(super) fn review_probation(&mut self, now: Time, gate: &Gate) {
        let Some(end) = self.suspects.probation_ends else { return };
        if gate.circuit.state() != BreakerState::Closed || self.claim(gate).wants_to_run_alone {
            self.suspects.probation_ends = Some(now + PROBATION + self.rules.timeout);
        } else if end <= now {
            (self.suspects.probation_ends, self.suspects.marks_calls) = (None, false);
            self.actions.commands.push(Command::Survived);
        }
    }

    /// Takes a message that is due, and was running at a crash.
    pub(super) fn suspect(&mut self, id: Id) {
        let attempts = self.slots[id].attempts;
        if attempts.deaths() < GUILTY_AFTER_DEATHS {
            return self.suspects.ready.push_back(id);
        }
        let error = "the process died each time that this message ran, twice with nothing else running".to_owned();
        let attempts = attempts.spent().saturating_add(attempts.deaths().into());
        self.dead_letter(id, Cause { reason: Reason::Crash, attempts, error });
    }

    pub(super) fn claim(&self, gate: &Gate) -> Claim {
        let could_start = !self.suspects.ready.is_empty() && gate.circuit.admits() != Admits::Nothing;
        Claim { wants_to_run_alone: could_start || self.suspects.trial.is_some(), is_quiet: self.stats.running == 0 }
    }

    pub(super) fn admit_suspect(&mut self, now: Time, gate: &mut Gate) {
        if self.suspects.trial.is_some() || self.stats.running > 0 {
            return gate.leave_line(self.rules.member);
        }
        if gate.share(self.rules.member) > 0
            && gate.pass_rate(now)
            && let Some(id) = self.suspects.ready.pop_front()
        {
            gate.leave_line(self.rules.member);
            self.suspects.trial = Some(Trial::Running(id));
            self.start(now, gate, id, true);
        }
    }

    pub(super) fn mark(&mut self, id: Id) {
        self.checkpoint(id, Waiting { attempts: self.slots[id].attempts.if_fatal(), delay: Duration::ZERO });
    }

    /// Stores the message without its mark, where nothing else will.
    pub(super) fn unmark(&mut self, id: Id) {
        self.checkpoint(id, Waiting { attempts: self.slots[id].attempts, delay: Duration::ZERO });
    }

    pub(super) fn begin_marked_call(&mut self, id: Id) {
        if let Stage::Running { mark: mark @ Mark::Pending, .. } = &mut self.slots[id].stage {
            *mark = Mark::Stored;
            self.submit(id);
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
