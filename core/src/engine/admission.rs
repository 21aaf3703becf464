//! Starting calls.

use std::time::Duration;

use super::ready::Pick;
use super::route::Role;
use super::slot::{Mark, Stage};
use super::{Engine, Id, Job, RouteId};
use crate::downstream::Gate;
use crate::policy::breaker::Admits;
use crate::time::Time;

impl<T: Clone> Engine<T> {
    pub(super) fn admit(&mut self, now: Time, gate: &mut Gate, route_id: RouteId) {
        let (member, admits) = (self.routes[route_id].rules.member, gate.circuit.admits());
        if self.awaits_canary(now, route_id, admits == Admits::Canary) {
            return;
        }
        let route = &self.routes[route_id];
        if admits == Admits::Canary && route.line.fresh() == 0 {
            gate.leave_line(member);
            // A call in progress, or another member's message, may yet show that the downstream is up.
            if gate.is_idle() {
                gate.circuit.open(now);
            }
            return;
        }
        let trial = self.routes[route_id].next_trial(admits);
        let mut next = self.next_call(now, gate, route_id, trial);
        let (share, mut started) = (next.map_or(0, |_| gate.share(member)), 0);
        while let Some(pick) = next.filter(|_| started < share && gate.pass_rate(now)) {
            self.routes[route_id].trials += usize::from(trial.is_some());
            self.start_next(now, gate, route_id, pick, trial.is_some());
            started += 1;
            next = self.next_call(now, gate, route_id, trial);
        }
        if started > 0 || next.is_none() {
            gate.leave_line(member);
        }
        if next.is_some() {
            gate.join_line(member);
        }
    }

    /// Whether the route has a call to start now, and with which message.
    fn next_call(&mut self, now: Time, gate: &Gate, route_id: RouteId, trial: Option<Pick>) -> Option<Pick> {
        loop {
            let route = &mut self.routes[route_id];
            // Retries go first, but take at most half of the slots while fresh work waits.
            let slots = gate.concurrency().min(route.rules.max_calls);
            let retry = if slots == 1 { !route.last_was_retry } else { route.running_retries < slots / 2 };
            let pick = trial.unwrap_or(if retry { Pick::Retry } else { Pick::Fresh });
            match (trial, route.line.turns()) {
                (Some(_), Some(turns)) => turns.aim_trial(pick, route.trials),
                (None, _) if route.short_waits >= route.most_short_waits => return None,
                _ => {}
            }
            let id = route.line.peek(now, pick).filter(|_| route.counts.running < route.rules.max_calls)?;
            if route.rules.retry.max_age.is_none() || !self.is_past_its_age(now, id) {
                return (trial.is_some() || self.has_gathered(now, route_id, id)).then_some(pick);
            }
            self.routes[route_id].line.pop(pick);
            self.expire(now, id, None);
        }
    }

    /// Whether a batch that begins with this message should wait no longer.
    fn has_gathered(&mut self, now: Time, route_id: RouteId, first: Id) -> bool {
        let Some(batch) = self.routes[route_id].rules.batch else { return true };
        let slot = &self.slots[first];
        let until = slot.arrived.max(slot.due) + batch.wait;
        let is_done = self.routes[route_id].line.len() >= self.batch_limit(first) || until <= now || self.is_full();
        if !is_done {
            self.routes[route_id].wake_by(until);
        }
        is_done
    }

    /// The most messages that this one may share a call with, itself included.
    fn batch_limit(&self, id: Id) -> usize {
        let slot = &self.slots[id];
        let is_alone = slot.attempts.runs_alone() || self.needs_mark(id);
        if is_alone { 1 } else { self.routes[slot.route].batch_size().min(slot.batch_limit as usize) }
    }

    fn start_next(&mut self, now: Time, gate: &mut Gate, route_id: RouteId, pick: Pick, is_trial: bool) {
        let Some((first, retry)) = self.take_from_line(now, route_id, pick) else { return };
        let mut rest = Vec::new();
        if self.routes[route_id].rules.batch.is_some() && !is_trial {
            let mut limit = self.batch_limit(first);
            while rest.len() + 1 < limit
                && let Some(id) = self.routes[route_id].line.peek(now, pick)
                && rest.len() + 1 < self.batch_limit(id)
                && !self.is_past_its_age(now, id)
            {
                limit = limit.min(self.batch_limit(id));
                rest.extend(self.take_from_line(now, route_id, pick).map(|(id, _)| id));
            }
        }
        self.start(now, gate, first, &rest, retry);
    }

    fn take_from_line(&mut self, now: Time, route_id: RouteId, pick: Pick) -> Option<(Id, bool)> {
        let route = &mut self.routes[route_id];
        let (id, retry) = route.line.pop(pick)?;
        route.backlog.count_start();
        route.line.turns().into_iter().for_each(|turns| turns.count_start(now, self.slots[id].tenant));
        route.budget.iter_mut().filter(|_| !retry).for_each(|budget| budget.count_first_call(now));
        Some((id, retry))
    }

    /// Starts one call. Their tenants must have counted its messages.
    pub(super) fn start(&mut self, now: Time, gate: &mut Gate, first: Id, rest: &[Id], retry: bool) {
        let (route_id, size) = (self.slots[first].route, rest.len() + 1);
        let votes = rest
            .iter()
            .fold(self.settle_last_verdict(gate, first), |votes, &id| self.settle_last_verdict(gate, id) || votes);
        // The halves of a batch of a few bad messages must not add up to a run of failures.
        let call = gate.start(now, votes && (size == 1 || size >= gate.circuit.failures()));
        let mark = if self.needs_mark(first) { Mark::Pending } else { Mark::None };
        // An adaptive timeout must not be what dead-letters a message that is only slow.
        let is_last = self.attempt(first) == self.routes[self.slots[first].home].max_attempts;
        let timeout = if is_last { gate.longest_timeout() } else { gate.timeout() };
        for &id in std::iter::once(&first).chain(rest) {
            self.slots.set_stage(id, Stage::Running { call, retry, mark, size: size as u32 });
        }
        let route = &mut self.routes[route_id];
        route.running_retries += usize::from(retry);
        route.last_was_retry = retry;
        route.counts.running += 1;
        self.stats.running += 1;
        if mark != Mark::None {
            route.marked_timeout = gate.longest_timeout();
            return self.mark(first);
        }
        self.submit(first, rest.len(), timeout);
        rest.iter().for_each(|&id| self.submit(id, 0, timeout));
    }

    /// Says whether a failure of its next call would be news to the gate.
    fn settle_last_verdict(&mut self, gate: &Gate, id: Id) -> bool {
        let slot = &mut self.slots[id];
        if slot.route != slot.home {
            return slot.cause.is_none();
        }
        let verdict = slot.attempts.verdict(&gate.circuit.outages);
        slot.attempts.apply(verdict);
        slot.attempts.votes(verdict, gate.id)
    }

    fn needs_mark(&self, id: Id) -> bool {
        let slot = &self.slots[id];
        // The attempts that lead up to a fallback may outlast the probation, so its crashes would never be in a row.
        let is_last_resort = slot.cause.is_some() && self.suspects.follows_a_crash;
        (self.suspects.marks_calls() || slot.attempts.is_watched() || is_last_resort)
            && matches!(self.routes[slot.route].rules.role, Role::Main | Role::Fallback { .. })
    }

    pub(super) fn submit(&mut self, id: Id, more: usize, timeout: Duration) {
        let slot = &self.slots[id];
        let attempt = slot.attempts.next(self.routes[slot.home].max_attempts);
        let (record, cause) = (slot.record.clone(), slot.cause.clone());
        self.actions.jobs[slot.route].push(Job { id, record, attempt, timeout, cause, more: more as u32 });
    }

    /// The number of a message's next call, or of the one in progress.
    pub(super) fn attempt(&self, id: Id) -> u32 {
        let slot = &self.slots[id];
        slot.attempts.next(self.routes[slot.home].max_attempts)
    }
}
