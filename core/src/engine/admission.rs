//! Starting calls, and giving back what cannot start for a long time.

use std::time::Duration;

use super::slot::{Mark, Stage};
use super::{Engine, Id, Job, flow};
use crate::adapter::WaitsIn;
use crate::downstream::Gate;
use crate::policy::breaker::Admits;
use crate::time::Time;

/// The least time after which a call may count as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(2);

impl<T: Clone> Engine<T> {
    pub(super) fn admit(&mut self, now: Time, gate: &mut Gate) {
        let member = self.rules.member;
        if gate.circuit.admits() == Admits::Canary && !self.ready.has_fresh() {
            gate.leave_line(member);
            // A call in progress, or another member's message, may yet show that the downstream is up.
            if gate.is_idle() {
                gate.circuit.open(now);
            }
            return;
        }
        if self.ready.len() == 0 {
            return gate.leave_line(member);
        }
        let trial = gate.circuit.admits() != Admits::Any;
        let share = gate.share(member).min(self.ready.len());
        let mut started = 0;
        while started < share && gate.pass_rate(now) {
            let next =
                if trial { self.ready.pop_probe() } else { self.ready.pop(self.running_retries, gate.concurrency()) };
            let Some((id, retry)) = next else { break };
            self.start(now, gate, id, retry);
            started += 1;
        }
        if started > 0 {
            gate.leave_line(member);
            if self.ready.len() > 0 {
                gate.join_line(member);
            }
        }
    }

    pub(super) fn start(&mut self, now: Time, gate: &mut Gate, id: Id, retry: bool) {
        let verdict = self.verdict(gate, id);
        let slot = &mut self.slots[id];
        slot.attempts.apply(verdict);
        let call = gate.start(now, slot.attempts.votes(verdict, gate.id));
        slot.timeout = gate.timeout();
        let mark = if self.suspects.marks_calls() || slot.attempts.is_watched() { Mark::Pending } else { Mark::None };
        self.slots.set_stage(id, Stage::Running { call, retry, mark });
        self.running_retries += usize::from(retry);
        self.stats.running += 1;
        if mark == Mark::None { self.submit(id) } else { self.mark(id) }
    }

    pub(super) fn submit(&mut self, id: Id) {
        let slot = &self.slots[id];
        let attempt = slot.attempts.spent().saturating_add(1).min(self.rules.retry.attempts);
        self.actions.jobs.push(Job { id, record: slot.record.clone(), attempt, timeout: slot.timeout });
    }

    /// Puts away retries that fill the buffer until the next probe, to make room for a message that never failed.
    pub(super) fn make_room_to_look_further(&mut self, now: Time, gate: &Gate) {
        let Some((probe, _)) = gate.circuit.next_probe() else { return };
        let looking = flow::look_ahead(&gate.circuit).is_some_and(|start| start <= now);
        if !looking || !self.is_full() || self.ready.has_fresh() {
            return;
        }
        let mut ready = std::mem::take(&mut self.ready);
        ready.retain(|id| {
            if self.rules.waits_in == WaitsIn::Engine {
                return !self.park(id);
            }
            self.slots[id].due = probe;
            self.wait(now, id);
            false
        });
        self.ready = ready;
    }

    pub(super) fn may_hold_too_long(&self) -> bool {
        match self.rules.waits_in {
            WaitsIn::Engine => self.stats.running > 0 && self.is_full(),
            WaitsIn::Broker { .. } => self.ready.len() > 0,
        }
    }

    pub(super) fn review_long_held(&mut self, now: Time, gate: &Gate) {
        match self.rules.waits_in {
            _ if now < self.next_hold_check => {}
            WaitsIn::Engine if self.may_hold_too_long() => self.stall_stuck_lanes(now, gate),
            WaitsIn::Engine => {}
            WaitsIn::Broker { max_hold } => self.requeue_long_held(now, max_hold),
        }
    }

    /// A call that hangs holds up its key as a retry does.
    fn stall_stuck_lanes(&mut self, now: Time, gate: &Gate) {
        self.next_hold_check = now + STUCK_AFTER / 2;
        let patience = gate.circuit.slowest_success().map_or(STUCK_AFTER * 5, |slowest| STUCK_AFTER.max(slowest * 4));
        let is_stuck = |stage: &Stage| matches!(*stage, Stage::Running { call, .. } if call + patience <= now);
        let stuck: Vec<Id> = self.slots.iter().filter(|(_, slot)| is_stuck(&slot.stage)).map(|(id, _)| id).collect();
        stuck.into_iter().for_each(|id| self.stall(id));
    }

    /// A broker that limits how long a delivery may stay unsettled gets it back in time, free of charge.
    fn requeue_long_held(&mut self, now: Time, max_hold: Duration) {
        let interval = max_hold / 4;
        self.next_hold_check = now + interval;
        let mut overdue = Vec::new();
        self.ready.retain(|id| {
            let keep = self.slots[id].arrived + max_hold > now + interval;
            if !keep {
                overdue.push(id);
            }
            keep
        });
        for id in overdue {
            self.wait(now, id);
        }
    }
}
