//! What becomes of a message that its call did not finish.

use std::time::Duration;

use super::outcome::Ended;
use super::route::Role;
use super::slot::{Accusation, Mark, Stage, Tenure};
use super::{Engine, Id, Notice, Outcome};
use crate::adapter::{Cause, Command, MAX_DELAY, Waiting, WaitsIn};
use crate::downstream::Gate;
use crate::policy::outages::Verdict;
use crate::time::Time;

/// Keeps `retry_after(0)` from spinning.
const MIN_DEFERRAL: Duration = Duration::from_millis(10);

/// How long a message waits before it asks for its id again.
pub(super) fn claim_wait(is_store_down: bool) -> Duration {
    Duration::from_millis(if is_store_down { 1000 } else { 250 })
}

impl<T: Clone> Engine<T> {
    pub(super) fn settle_unfinished(
        &mut self,
        now: Time,
        gate: &Gate,
        id: Id,
        outcome: Outcome,
        previous: Verdict,
        ended: Ended,
    ) {
        let (route_id, is_detour) = (self.slots[id].route, self.slots[id].route != self.slots[id].home);
        let (slot, route) = (&mut self.slots[id], &mut self.routes[route_id]);
        // A wait for an id, perhaps for the claim of the very call that died, acquits nobody.
        if !matches!(outcome, Outcome::Unclaimed { .. }) {
            slot.attempts.survive();
        }
        // Nor does a batch that failed whole, or was cut off, say anything of this message.
        if !is_detour && !matches!(outcome, Outcome::Unclaimed { .. } | Outcome::Split { .. } | Outcome::Cancelled) {
            let is_rejected = matches!(outcome, Outcome::Refused { .. }) && gate.counts_rejects();
            slot.attempts.note_call(is_rejected, matches!(outcome, Outcome::Throttled(_)));
            if route.rules.retry.max_age.is_some() {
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
            Outcome::Unclaimed { is_store_down } => {
                self.stats.deferred += 1;
                slot.due = now + claim_wait(is_store_down);
                if slot.cause.is_some() { self.wait_at_fallback(now, id, ended.mark) } else { self.wait(now, id) }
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
