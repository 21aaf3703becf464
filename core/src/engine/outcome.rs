//! What follows from the end of a call.

use std::time::Duration;

use super::route::Role;
use super::slot::{Mark, Stage, Tenure};
use super::{Engine, Gates, Id};
use crate::adapter::{Command, Reason};
use crate::downstream::Gate;
use crate::policy::breaker::Signal;
use crate::policy::outages::Verdict;
use crate::time::Time;

/// How a call ended for one message.
#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Succeeded,
    Duplicate,
    /// No route takes it, and the rule is to let it go.
    Skipped,
    Deferred(Duration),
    /// Deferred, and so are all calls to its downstream.
    Throttled(Duration),
    /// Its id is held by another, or the dedup store is down. Neither is the message's fault.
    Unclaimed {
        is_store_down: bool,
    },
    /// May succeed later. `reason` is what a dead letter would say.
    Failed {
        reason: Reason,
        error: String,
        unavailable: bool,
    },
    /// Can never succeed.
    Refused {
        reason: Reason,
        error: String,
    },
    /// Its batch failed as a whole, which may be the fault of any message in it.
    Split {
        error: String,
        refused: bool,
        unavailable: bool,
    },
    Cancelled,
}

/// A call that has ended.
#[derive(Clone, Copy)]
pub(super) struct Ended {
    pub call: Time,
    /// The time by which to judge a failure.
    pub at: Time,
    pub size: u32,
    pub mark: Mark,
}

impl<T: Clone> Engine<T> {
    /// Takes the results of calls. Those of one batch come together.
    pub fn finish(&mut self, now: Time, gates: &mut Gates<'_>, results: &mut Vec<(Id, Outcome)>) {
        let mut results = results.drain(..);
        while let Some((id, outcome)) = results.next() {
            let Some(slot) = self.slots.get(id) else { continue };
            let Stage::Running { call, retry, mark, size, .. } = slot.stage else { continue };
            let route = &mut self.routes[slot.route];
            let (gate, member) = (&mut *gates[route.rules.gate], route.rules.member);
            route.running_retries -= usize::from(retry);
            route.counts.running -= 1;
            self.stats.running -= 1;
            let others = results.as_slice().iter().take(size as usize - 1);
            let signals = others.map(|(id, outcome)| self.signal(gate, *id, outcome));
            let signal = signals.fold(self.signal(gate, id, &outcome), weightier);
            let previous = self.verdict(gate, id);
            let ended = Ended { call, at: gate.finish(now, member, call, signal), size, mark };
            let is_in_doubt = size > 1 && signal.is_failure();
            self.settle(now, gate, id, self.split_if(is_in_doubt, id, outcome), previous, ended);
            for (id, outcome) in results.by_ref().take(size as usize - 1) {
                self.settle(now, gate, id, self.split_if(is_in_doubt, id, outcome), self.verdict(gate, id), ended);
            }
        }
    }

    /// A batch has one vote at most, so one in which nothing succeeded is halved even if each message has an error of
    /// its own. Otherwise they would spend their attempts in an outage that never shows.
    fn split_if(&self, is_in_doubt: bool, id: Id, outcome: Outcome) -> Outcome {
        let is_untried = || {
            let slot = &self.slots[id];
            slot.route == slot.home && slot.attempts.last_failure().is_none()
        };
        match outcome {
            Outcome::Failed { error, unavailable: false, .. } if is_in_doubt && is_untried() => {
                Outcome::Split { error, refused: false, unavailable: false }
            }
            outcome => outcome,
        }
    }

    /// What a message's outcome says about the downstream.
    fn signal(&self, gate: &Gate, id: Id, outcome: &Outcome) -> Signal {
        let unavailable = match *outcome {
            Outcome::Succeeded => return Signal::Success,
            Outcome::Unclaimed { is_store_down: true } => return Signal::Unavailable,
            Outcome::Throttled(pause) => {
                // A message that always says so must not pause every other, each time that it runs.
                let slot = &self.slots[id];
                let is_news = !slot.attempts.has_slowed_down() && self.routes[slot.route].rules.role != Role::Hook;
                return if is_news { Signal::SlowDown(pause) } else { Signal::Neutral };
            }
            Outcome::Failed { unavailable, .. } | Outcome::Split { refused: false, unavailable, .. } => unavailable,
            Outcome::Refused { .. } | Outcome::Split { .. } if gate.counts_rejects() => false,
            _ => return Signal::Neutral,
        };
        let slot = &self.slots[id];
        match self.routes[slot.route].rules.role {
            Role::Hook | Role::Unrouted => Signal::Neutral,
            _ if unavailable && !slot.attempts.is_discredited(self.verdict(gate, id)) => Signal::Unavailable,
            Role::Main if !unavailable && self.has_few_to_try(gate, slot.route) => Signal::LoneFailure,
            _ => Signal::Failure,
        }
    }

    fn settle(&mut self, now: Time, gate: &mut Gate, id: Id, outcome: Outcome, previous: Verdict, ended: Ended) {
        if self.reports {
            self.report_call(now, id, &outcome, ended.call);
        }
        let slot = &mut self.slots[id];
        let (route, tenure) = (&mut self.routes[slot.route], slot.tenure);
        route.line.turns().into_iter().for_each(|turns| turns.count_end(slot.tenant));
        match outcome {
            _ if tenure == Tenure::Orphaned => {
                self.actions.cancels.retain(|&(_, cancelled)| cancelled != id);
                self.release(now, id);
            }
            Outcome::Succeeded if route.rules.role != Role::Hook => {
                if slot.route != slot.home {
                    route.counts.degraded += 1;
                    self.stats.degraded += 1;
                } else {
                    slot.attempts.last_failure().into_iter().for_each(|failed| gate.circuit.confirm(failed));
                    route.counts.succeeded += 1;
                    self.stats.succeeded += 1;
                }
                self.ack(now, id);
            }
            Outcome::Duplicate => {
                self.stats.duplicates += 1;
                self.ack(now, id);
            }
            Outcome::Skipped => {
                self.stats.skipped += 1;
                self.ack(now, id);
            }
            outcome => self.settle_unfinished(now, gate, id, outcome, previous, ended),
        }
        self.end_trial(id);
    }

    pub(super) fn ack(&mut self, now: Time, id: Id) {
        let record = self.release(now, id);
        self.actions.commands.push(Command::Ack(record));
    }
}

/// A batch is one call to the breaker. A request to slow down must be heard, and one success shows that it is up.
fn weightier(a: Signal, b: Signal) -> Signal {
    let weight = |signal: &Signal| match *signal {
        Signal::SlowDown(pause) => (5, pause),
        Signal::Success => (4, Duration::ZERO),
        Signal::Unavailable => (3, Duration::ZERO),
        Signal::Failure => (2, Duration::ZERO),
        Signal::LoneFailure => (1, Duration::ZERO),
        Signal::Neutral => (0, Duration::ZERO),
    };
    std::cmp::max_by_key(a, b, weight)
}
