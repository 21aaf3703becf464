//! Starting calls, and giving back what cannot start for a long time.

use super::slots::Stage;
use super::{Engine, Id, Job, flow};
use crate::adapter::WaitsIn;
use crate::downstream::Gate;
use crate::policy::breaker::Admits;
use crate::time::Time;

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
                if trial { self.ready.pop_probe() } else { self.ready.pop(self.running_retries, gate.concurrency) };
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

    fn start(&mut self, now: Time, gate: &mut Gate, id: Id, retry: bool) {
        let verdict = self.verdict(gate, id);
        let slot = &mut self.slots[id];
        slot.attempts.apply(verdict);
        let call = gate.start(now, slot.attempts.votes(verdict, gate.id));
        slot.stage = Stage::Running { call, retry };
        self.running_retries += usize::from(retry);
        self.stats.running += 1;
        let attempt = slot.attempts.spent().saturating_add(1).min(self.rules.retry.attempts);
        self.actions.jobs.push(Job { id, record: slot.record.clone(), attempt });
    }

    /// Gives back retries that fill the buffer until the next probe, to make room for a message that never failed.
    pub(super) fn requeue_to_look_further(&mut self, now: Time, gate: &Gate) {
        let Some((probe, _)) = gate.circuit.next_probe() else { return };
        let looking = flow::look_ahead(&gate.circuit).is_some_and(|start| start <= now);
        if looking && self.could_make_room() && !self.ready.has_fresh() {
            while let Some((id, _)) = self.ready.pop_probe() {
                self.slots[id].due = probe;
                self.wait(now, id);
            }
        }
    }

    /// A broker that limits how long a delivery may stay unsettled gets it back in time, free of charge.
    pub(super) fn requeue_long_held(&mut self, now: Time) {
        let WaitsIn::Broker { max_hold } = self.rules.waits_in else { return };
        if now < self.next_hold_check {
            return;
        }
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
