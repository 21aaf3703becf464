//! Deciding whether failures were the fault of a message or of its downstream.

use super::slot::{Accusation, Mark, Stage};
use super::{Engine, Id, RouteId};
use crate::adapter::{Cause, Waiting, WaitsIn};
use crate::downstream::Gate;
use crate::policy::breaker::PATIENCE;
use crate::policy::outages::Verdict;
use crate::time::Time;

impl<T: Clone> Engine<T> {
    /// Dead-letters or acquits the messages whose last attempt has got its verdict.
    pub(super) fn judge_accused(&mut self, now: Time, gate: &Gate, route: RouteId) {
        let max_attempts = self.routes[route].max_attempts;
        while self.next_judgement(now, gate, route).is_some_and(|at| at <= now)
            && let Some(id) = self.routes[route].accused.pop_front()
        {
            let verdict = self.verdict(gate, id);
            let in_the_way = self.could_make_room();
            // One that can step aside lets others be tried, and so settles the doubt even if it failed alone.
            let unproven = in_the_way || (self.holds_up_a_backlog(gate, id) && gate.circuit.several_fail());
            let in_doubt = unproven && gate.circuit.is_undecided(now);
            let Stage::Accused(accusation) = self.slots.set_stage(id, Stage::Moving) else { continue };
            let slot = &mut self.slots[id];
            let Accusation { reason, error, unavailable, call, .. } = *accusation;
            let recovered = gate.circuit.recovered_since(call);
            let guilty = match verdict {
                // The first success after several failures may be a recovery, which one more call will show.
                Verdict::Charged => slot.attempts.pending() <= 1 || !recovered,
                // With no other call to compare it with, a plain error is the message's own, and `unavailable` is not,
                // unless successes have already disproved it once for each attempt.
                Verdict::Pending => !in_doubt && (!unavailable || slot.attempts.charged() >= max_attempts),
                Verdict::Refunded { .. } => false,
            };
            if guilty {
                let attempts = slot.attempts.spent().min(max_attempts);
                self.give_up(now, id, Cause { reason, attempts, error });
            } else {
                slot.attempts.apply(verdict);
                if matches!(verdict, Verdict::Refunded { .. }) {
                    // A refund moves it back in the schedule.
                    let (step, due) = (slot.attempts.step(), slot.due);
                    self.slots[id].due = due.min(now + self.backoff(id, step));
                } else if verdict == Verdict::Pending && in_the_way {
                    // It leaves its room in the buffer to messages that have not been tried.
                    slot.due = slot.due.max(now + PATIENCE);
                }
                self.retry(now, id, error, Mark::None);
            }
        }
    }

    /// Whether the queue is quiet only because this message keeps others from being tried.
    fn holds_up_a_backlog(&self, gate: &Gate, id: Id) -> bool {
        self.is_full() || (self.slots.next(id).is_some() && self.slots.len() >= gate.circuit.failures())
    }

    /// Whether too few messages can be tried, beside one that has just failed, to make a run.
    pub(super) fn has_few_to_try(&self, gate: &Gate, route: RouteId) -> bool {
        let route = &self.routes[route];
        let few = route.line.len() + route.counts.set_aside + self.timers.len() + self.parking.heads() + 1
            < gate.circuit.failures();
        few && !self.could_make_room() && !gate.others_wait(route.rules.member)
    }

    pub(super) fn next_judgement(&self, now: Time, gate: &Gate, route: RouteId) -> Option<Time> {
        let route = &self.routes[route];
        let &id = route.accused.front()?;
        match self.slots[id].attempts.last_failure() {
            Some(failed) if self.verdict(gate, id) == Verdict::Pending => {
                let voters_wait = route.line.fresh() > 0 || gate.others_wait(route.rules.member);
                gate.circuit.grace_ends(failed, voters_wait)
            }
            _ => Some(now),
        }
    }

    /// When the breaker opens, stores the refunds for the failures that led to it. A message's next owner could not
    /// know that they were an outage.
    pub(super) fn store_refunds(&mut self, now: Time, gate: &Gate, route: RouteId) {
        if self.rules.waits_in != WaitsIn::Engine {
            return;
        }
        let waits = |stage: &Stage| matches!(stage, Stage::Waiting { .. } | Stage::Ready | Stage::Aside);
        let waiting = self.slots.iter().filter(|(_, slot)| slot.route == route && waits(&slot.stage));
        let pending: Vec<Id> = waiting.filter(|(_, slot)| slot.attempts.pending() > 0).map(|(id, _)| id).collect();
        for id in pending {
            if let verdict @ Verdict::Refunded { .. } = self.verdict(gate, id) {
                let slot = &mut self.slots[id];
                slot.attempts.apply(verdict);
                let waiting = Waiting { attempts: slot.attempts, delay: slot.due.since(now) };
                self.checkpoint(id, waiting);
            }
        }
    }

    /// The verdict on a message's last failure.
    pub(super) fn verdict(&self, gate: &Gate, id: Id) -> Verdict {
        self.slots[id].attempts.verdict(&gate.circuit.outages)
    }
}
