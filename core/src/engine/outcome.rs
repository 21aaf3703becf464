//! What follows from the end of a call.

use std::time::Duration;

use super::route::Role;
use super::slot::{Accusation, Mark, Stage, Tenure};
use super::{Engine, Gates, Id, Notice};
use crate::adapter::{Cause, Command, MAX_DELAY, Reason, Waiting, WaitsIn};
use crate::downstream::Gate;
use crate::policy::breaker::Signal;
use crate::policy::outages::Verdict;
use crate::time::Time;

/// Keeps `retry_after(0)` from spinning.
const MIN_DEFERRAL: Duration = Duration::from_millis(10);

pub(super) const STORE_DOWN_WAIT: Duration = Duration::from_secs(1);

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
    /// The dedup store is down, which is never the message's fault.
    StoreDown,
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
struct Ended {
    call: Time,
    /// The time by which to judge a failure.
    at: Time,
    size: u32,
    mark: Mark,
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
            Outcome::StoreDown => return Signal::Unavailable,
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

    fn settle_unfinished(&mut self, now: Time, gate: &Gate, id: Id, outcome: Outcome, previous: Verdict, ended: Ended) {
        let (route_id, is_detour) = (self.slots[id].route, self.slots[id].route != self.slots[id].home);
        let is_untried = match outcome {
            Outcome::StoreDown => true,
            Outcome::Deferred(_) => self.suspects.may_meet_stale_claim(now),
            _ => false,
        };
        let (slot, route) = (&mut self.slots[id], &mut self.routes[route_id]);
        if !is_untried {
            slot.attempts.survive();
        }
        // A batch that failed whole, or was cut off, says nothing of this message.
        if !is_detour && !matches!(outcome, Outcome::Split { .. } | Outcome::Cancelled) {
            if !matches!(outcome, Outcome::Deferred(_) | Outcome::StoreDown) {
                let is_rejected = matches!(outcome, Outcome::Refused { .. }) && gate.counts_rejects();
                slot.attempts.note_call(is_rejected, matches!(outcome, Outcome::Throttled(_)));
            }
            // A store that is down let no call start.
            if route.rules.retry.max_age.is_some() && !matches!(outcome, Outcome::StoreDown) {
                slot.attempts.count_age_from(ended.call);
            }
        }
        match outcome {
            // Another message of its batch was cut off, or may be to blame.
            Outcome::Cancelled | Outcome::Split { .. } if slot.tenure != Tenure::Owned => drop(self.release(now, id)),
            Outcome::Cancelled => self.line_up(id, previous != Verdict::Pending),
            Outcome::Split { .. } => {
                slot.batch_limit = ended.size.div_ceil(2);
                if slot.batch_limit == 1 && !is_detour {
                    slot.attempts.isolate();
                }
                let retry = !is_detour && slot.attempts.last_failure().is_some();
                self.line_up(id, retry);
            }
            Outcome::StoreDown => {
                self.stats.deferred += 1;
                slot.due = now + STORE_DOWN_WAIT;
                self.wait(now, id);
            }
            // Waiting is no failure, so the message does not lose its last chance by it.
            Outcome::Deferred(delay) | Outcome::Throttled(delay)
                if slot.cause.is_some() && route.rules.role != Role::Hook =>
            {
                self.stats.deferred += 1;
                slot.due = now + delay.clamp(MIN_DEFERRAL, MAX_DELAY);
                self.wait_at_fallback(now, id, ended.mark);
            }
            outcome if is_detour => {
                if let Outcome::Failed { error, .. } | Outcome::Refused { error, .. } = outcome {
                    route.counts.failed += 1;
                    self.actions.notices.push(Notice::DetourFailed {
                        record: slot.record.clone(),
                        route: route_id,
                        error,
                    });
                }
                self.unmark(id, ended.mark);
                self.pass_on(now, id);
            }
            Outcome::Deferred(delay) | Outcome::Throttled(delay) => {
                self.stats.deferred += 1;
                slot.due = now + delay.clamp(MIN_DEFERRAL, MAX_DELAY);
                if self.is_past_its_age(self.slots[id].due, id) {
                    self.unmark(id, ended.mark);
                    return self.expire(now, id, None);
                }
                self.wait(now, id);
            }
            Outcome::Refused { reason, error } if !gate.counts_rejects() => {
                // The dead letter may take long to store, and until then each crash would count against it.
                slot.attempts = slot.attempts.acquitted();
                self.unmark(id, ended.mark);
                self.give_up(now, id, Cause { reason, attempts: self.attempt(id), error });
            }
            Outcome::Refused { reason, error } => {
                let accusation = Accusation { reason, error, unavailable: false, refused: true, call: ended.call };
                self.fail(now, gate, id, accusation, previous, ended);
            }
            Outcome::Failed { reason, error, unavailable } => {
                let accusation = Accusation { reason, error, unavailable, refused: false, call: ended.call };
                self.fail(now, gate, id, accusation, previous, ended);
            }
            Outcome::Succeeded | Outcome::Duplicate | Outcome::Skipped => {}
        }
    }

    fn fail(&mut self, now: Time, gate: &Gate, id: Id, accusation: Accusation, previous: Verdict, ended: Ended) {
        let (slot, unavailable) = (&mut self.slots[id], accusation.unavailable);
        let route = &mut self.routes[slot.route];
        let max_attempts = route.max_attempts;
        route.counts.failed += 1;
        self.stats.failed += 1;
        // Repeats of `unavailable` count as one. Dated anew each time, it would outrun slow successes for ever.
        let repeat = unavailable && slot.attempts.pending() > 0 && !matches!(previous, Verdict::Refunded { .. });
        let last_attempt = slot.attempts.spent() >= max_attempts;
        let dated = slot.attempts.last_failure().filter(|_| repeat && !last_attempt).unwrap_or(ended.at);
        slot.attempts.fail(previous, dated, gate.id, unavailable);
        // A failure in a known outage is refunded before it is stored.
        slot.attempts.apply(gate.circuit.outages.verdict(ended.at));
        // Plain errors past the last attempt are looking for the end of an outage, so back off no further.
        let step = slot.attempts.step().min(if unavailable { u32::MAX } else { max_attempts });
        let is_last = slot.attempts.spent() >= max_attempts || (accusation.refused && slot.attempts.pending() > 0);
        let (is_owned, route_id) = (slot.tenure == Tenure::Owned, slot.route);
        self.slots[id].due = now + self.backoff(id, step);
        if is_last && is_owned {
            self.slots.set_stage(id, Stage::Accused(Box::new(accusation)));
            self.routes[route_id].accused.push_back(id);
            self.unmark(id, ended.mark);
        } else {
            self.retry(now, id, accusation.error, ended.mark);
        }
    }

    pub(super) fn ack(&mut self, now: Time, id: Id) {
        let record = self.release(now, id);
        self.actions.commands.push(Command::Ack(record));
    }

    pub(super) fn retry(&mut self, now: Time, id: Id, error: String, mark: Mark) {
        let slot = &self.slots[id];
        if self.is_past_its_age(slot.due, id) {
            self.unmark(id, mark);
            return self.expire(now, id, Some(error));
        }
        let attempt = slot.attempts.spent().clamp(1, self.routes[slot.route].max_attempts);
        let (record, delay) = (slot.record.clone(), slot.due.since(now));
        self.stats.retried += 1;
        self.actions.notices.push(Notice::Retrying { record, attempt, delay, error });
        self.wait(now, id);
    }

    /// Puts a message away until it is due on its own route.
    pub(super) fn wait(&mut self, now: Time, id: Id) {
        let slot = &mut self.slots[id];
        slot.go_home();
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
