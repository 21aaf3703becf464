//! What follows from the end of a call.

use std::time::Duration;

use super::slot::{Accusation, Mark, Stage, Tenure};
use super::{Engine, Id};
use crate::adapter::{Cause, Command, Letter, MAX_DELAY, Reason, Waiting, WaitsIn};
use crate::downstream::Gate;
use crate::policy::backoff;
use crate::policy::breaker::Signal;
use crate::policy::outages::Verdict;
use crate::time::Time;

/// Keeps `retry_after(0)` from spinning.
const MIN_DEFERRAL: Duration = Duration::from_millis(10);

/// How a call ended.
#[derive(Debug)]
pub(crate) enum Outcome {
    Succeeded,
    Duplicate,
    Deferred(Duration),
    /// Deferred, and so are all calls to its downstream.
    Throttled(Duration),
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
    Cancelled,
}

/// Something worth a line in the log.
pub(crate) enum Notice<T> {
    Retrying { record: T, attempt: u32, delay: Duration, error: String },
    DeadLettering { record: T, cause: Cause },
    Crashes(u32),
    CutOff { calls: usize },
}

impl<T: Clone> Engine<T> {
    pub fn finish(&mut self, now: Time, gate: &mut Gate, id: Id, outcome: Outcome) {
        let Some(&Stage::Running { call, retry, mark }) = self.slots.get(id).map(|slot| &slot.stage) else { return };
        self.running_retries -= usize::from(retry);
        self.stats.running -= 1;
        let previous = self.verdict(gate, id);
        let lone = matches!(outcome, Outcome::Failed { unavailable: false, .. }) && self.has_few_to_try(gate);
        let jitter = if matches!(outcome, Outcome::Failed { .. }) { self.jitter() } else { 0.0 };
        let slot = &mut self.slots[id];
        slot.attempts.survive();
        let signal = match outcome {
            Outcome::Succeeded => Signal::Success,
            Outcome::Failed { unavailable: true, .. } if !slot.attempts.is_discredited(previous) => Signal::Unavailable,
            Outcome::Failed { .. } if lone => Signal::LoneFailure,
            Outcome::Failed { .. } => Signal::Failure,
            Outcome::Throttled(pause) => Signal::SlowDown(pause),
            _ => Signal::Neutral,
        };
        let ended = gate.finish(now, self.rules.member, call, signal);
        match outcome {
            _ if slot.tenure == Tenure::Orphaned => {
                self.actions.cancels.retain(|&cancelled| cancelled != id);
                self.release(now, id);
            }
            Outcome::Cancelled => drop(self.release(now, id)),
            Outcome::Succeeded => {
                if let Some(failed) = slot.attempts.last_failure() {
                    gate.circuit.confirm(failed);
                }
                self.stats.succeeded += 1;
                self.ack(now, id);
            }
            Outcome::Duplicate => {
                self.stats.duplicates += 1;
                self.ack(now, id);
            }
            Outcome::Deferred(delay) | Outcome::Throttled(delay) => {
                self.stats.deferred += 1;
                slot.due = now + delay.clamp(MIN_DEFERRAL, MAX_DELAY);
                self.wait(now, id);
            }
            Outcome::Refused { reason, error } => {
                let attempts = slot.attempts.spent().saturating_add(1).min(self.rules.retry.attempts);
                // The dead letter may take long to store, and until then each crash would count against it.
                if mark != Mark::None {
                    self.unmark(id);
                }
                self.dead_letter(id, Cause { reason, attempts, error });
            }
            Outcome::Failed { reason, error, unavailable } => {
                self.stats.failed += 1;
                // Repeats of `unavailable` count as one. Dated anew each time, it would outrun slow successes for ever.
                let repeat =
                    unavailable && slot.attempts.pending() > 0 && !matches!(previous, Verdict::Refunded { .. });
                let last_attempt = slot.attempts.spent() >= self.rules.retry.attempts;
                let dated = slot.attempts.last_failure().filter(|_| repeat && !last_attempt).unwrap_or(ended);
                slot.attempts.fail(previous, dated, gate.id, unavailable);
                // A failure in a known outage is refunded before it is stored.
                slot.attempts.apply(gate.circuit.outages.verdict(ended));
                // Plain errors past the last attempt are looking for the end of an outage, so back off no further.
                let step = slot.attempts.step().min(if unavailable { u32::MAX } else { self.rules.retry.attempts });
                slot.due = now + backoff::delay(&self.rules.retry, step, jitter);
                if slot.attempts.spent() >= self.rules.retry.attempts && slot.tenure == Tenure::Owned {
                    self.slots.set_stage(id, Stage::Accused(Box::new(Accusation { reason, error, unavailable, call })));
                    self.accused.push_back(id);
                    if mark != Mark::None {
                        self.unmark(id);
                    }
                } else {
                    self.retry(now, id, error);
                }
            }
        }
        self.end_trial(id);
    }

    /// The broker has confirmed a copy.
    pub fn stored(&mut self, now: Time, id: Id) {
        if let Some(&Stage::Storing { dead }) = self.slots.get(id).map(|slot| &slot.stage) {
            self.stats.dead_lettered += u64::from(dead);
            self.release(now, id);
        }
    }

    fn ack(&mut self, now: Time, id: Id) {
        let record = self.release(now, id);
        self.actions.commands.push(Command::Ack(record));
    }

    pub(super) fn dead_letter(&mut self, id: Id, cause: Cause) {
        self.slots.set_stage(id, Stage::Storing { dead: true });
        let slot = &self.slots[id];
        self.actions.notices.push(Notice::DeadLettering { record: slot.record.clone(), cause: cause.clone() });
        self.actions.commands.push(Command::DeadLetter(
            id,
            slot.record.clone(),
            Letter { cause, destination: None, holds_key: false },
        ));
    }

    pub(super) fn retry(&mut self, now: Time, id: Id, error: String) {
        let slot = &self.slots[id];
        let (attempt, delay) = (slot.attempts.spent().clamp(1, self.rules.retry.attempts), slot.due.since(now));
        self.stats.retried += 1;
        self.actions.notices.push(Notice::Retrying { record: slot.record.clone(), attempt, delay, error });
        self.wait(now, id);
    }

    /// Puts a message away until it is due.
    pub(super) fn wait(&mut self, now: Time, id: Id) {
        let slot = &self.slots[id];
        let (waiting, tenure) = (Waiting { attempts: slot.attempts, delay: slot.due.since(now) }, slot.tenure);
        if self.rules.waits_in != WaitsIn::Engine {
            self.actions.commands.push(Command::Requeue(id, slot.record.clone(), waiting));
            self.slots.set_stage(id, Stage::Storing { dead: false });
            return;
        }
        self.checkpoint(id, waiting);
        self.slots.end_recall(id);
        if tenure == Tenure::Owned { self.schedule(now, id) } else { drop(self.release(now, id)) }
    }
}
