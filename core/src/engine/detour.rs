//! What happens once a message's own route gives up on it, or is down: fallbacks, the hook, and the dead letter.

use std::sync::Arc;
use std::time::Duration;

use super::parking::LONG_WAIT;
use super::ready::Pick;
use super::route::Role;
use super::slot::{Mark, Stage, Tenure};
use super::{Engine, Gates, Id, Notice, RouteId, flow};
use crate::BreakerState;
use crate::adapter::{Cause, Command, Letter, Reason, WaitsIn};
use crate::downstream::Gate;
use crate::policy::breaker::Admits;
use crate::time::Time;

/// How long a message waits for its own route after the fallbacks for an open breaker have failed it.
const DETOUR_DELAY: Duration = Duration::from_secs(5);

impl<T: Clone> Engine<T> {
    pub(super) fn give_up(&mut self, now: Time, id: Id, cause: Cause) {
        self.slots[id].cause = Some(Arc::new(cause));
        self.pass_on(now, id);
    }

    /// Whether a call at this time would be past the message's `max_age`.
    pub(super) fn is_past_its_age(&self, call: Time, id: Id) -> bool {
        let slot = &self.slots[id];
        let max_age = self.routes[slot.route].rules.retry.max_age;
        slot.attempts.first_call().zip(max_age).is_some_and(|(first, max_age)| call > first + max_age)
    }

    pub(super) fn expire(&mut self, now: Time, id: Id, last_error: Option<String>) {
        let error = last_error.unwrap_or_else(|| "it was still waiting at the end of `retry.max_age`".to_owned());
        self.give_up(now, id, Cause { reason: Reason::Expired, attempts: self.slots[id].attempts.spent(), error });
    }

    fn stops_after(&self, route: RouteId) -> impl Iterator<Item = (RouteId, Role)> {
        let next = |route: RouteId| self.routes[route].rules.next;
        std::iter::successors(next(route), move |&stop| next(stop)).map(|stop| (stop, self.routes[stop].rules.role))
    }

    /// Moves a message to the next stop that takes it.
    pub(super) fn pass_on(&mut self, now: Time, id: Id) {
        let slot = &self.slots[id];
        let reason = slot.cause.as_ref().map(|cause| cause.reason);
        let next = self.stops_after(slot.route).find(|&(_, role)| match (role, reason) {
            (Role::Fallback { .. }, _) if slot.attempts.was_rejected() => false,
            (Role::Fallback { while_open }, None) => while_open,
            (Role::Fallback { .. }, Some(reason)) => {
                matches!(reason, Reason::Exhausted | Reason::Timeout | Reason::Panic | Reason::Expired)
            }
            (_, reason) => reason.is_some(),
        });
        match (next, slot.cause.clone()) {
            (Some((stop, _)), _) if slot.tenure == Tenure::Owned => self.visit(now, id, stop),
            (None, Some(cause)) => self.dead_letter(id, &cause),
            // No call starts during a handover, so the next owner begins again.
            (_, cause) => {
                self.slots[id].due = if cause.is_some() { now } else { now + DETOUR_DELAY };
                self.wait(now, id);
            }
        }
    }

    fn visit(&mut self, now: Time, id: Id, stop: RouteId) {
        let slot = &mut self.slots[id];
        (slot.route, slot.batch_limit, slot.due) = (stop, u32::MAX, now);
        if slot.attempts.is_suspect_in(true) && self.routes[stop].rules.role != Role::Hook {
            self.suspect(now, id);
        } else {
            self.line_up(id, false);
        }
    }

    /// A short wait keeps its place in the chain. Two duplicates that each began again would take the dedup claim
    /// from each other for ever.
    pub(super) fn wait_at_fallback(&mut self, now: Time, id: Id, mark: Mark) {
        let slot = &self.slots[id];
        let may_hold = match self.rules.waits_in {
            WaitsIn::Engine => true,
            WaitsIn::Broker { max_hold } => slot.due < slot.arrived + max_hold / 2,
        };
        if may_hold && slot.tenure == Tenure::Owned && slot.due <= now + LONG_WAIT {
            if self.rules.waits_in == WaitsIn::Engine {
                self.store_with_followers(id);
            }
            self.unmark(id, mark);
            self.schedule(now, id);
        } else {
            self.wait(now, id);
        }
    }

    /// While a route's breaker is open, hands its messages to a fallback that is up. Says whether there is one.
    pub(super) fn divert(&mut self, now: Time, gates: &Gates<'_>, route: RouteId) -> bool {
        let gate = |stop: RouteId| &gates[self.routes[stop].rules.gate];
        let stand_ins = self.stops_after(route).filter(|&(_, role)| role == Role::Fallback { while_open: true });
        let is_up = |&stop: &RouteId| {
            let circuit = &gate(stop).circuit;
            (circuit.state() == BreakerState::Closed || circuit.admits() != Admits::Nothing)
                && !gate(stop).is_paused(now)
        };
        let Some(stop) = stand_ins.map(|(stop, _)| stop).find(is_up) else { return false };
        let room = if gate(stop).circuit.state() == BreakerState::Closed { self.routes[stop].width * 2 } else { 1 };
        // An untried message stays for the probe that is about to start, or only those that a fallback failed would probe.
        let keeps_one = flow::is_looking(now, &gate(route).circuit);
        let mut rejected = Vec::new();
        while self.routes[stop].line.len() < room
            && let route = &mut self.routes[route]
            && !(keeps_one && (route.line.len(), route.line.fresh()) == (1, 1))
            && route.line.peek(now, Pick::Retry).is_some()
            && let Some((id, retry)) = route.line.pop(Pick::Retry)
        {
            if self.slots[id].attempts.was_rejected() {
                rejected.push((id, retry));
            } else {
                route.backlog.count_start();
                self.visit(now, id, stop);
            }
        }
        rejected.into_iter().for_each(|(id, retry)| self.routes[route].line.push(id, retry, self.slots[id].tenant));
        true
    }

    /// Takes back the messages that still wait for a fallback when their own route has recovered.
    pub(super) fn end_diversion(&mut self, route: RouteId) {
        for (stop, _) in self.stops_after(route).collect::<Vec<_>>() {
            for id in self.routes[stop].line.extract(|id, _| self.slots[id].cause.is_none()) {
                self.slots[id].go_home();
                self.line_up(id, self.slots[id].attempts.last_failure().is_some());
            }
        }
    }

    /// A fallback or hook that is slow is part of its route's backlog.
    pub(super) fn count_detoured(&mut self) {
        for route in 0..self.routes.len() {
            self.routes[route].detoured = self.stops_after(route).map(|(stop, _)| self.routes[stop].line.len()).sum();
        }
    }

    /// Passes on the messages of a fallback that is down. One that has asked for a pause keeps those with nowhere
    /// better to go.
    pub(super) fn bypass(&mut self, now: Time, gate: &mut Gate, fallback: RouteId) {
        let is_down = gate.circuit.state() == BreakerState::Open;
        if !is_down && !gate.is_paused(now) {
            return;
        }
        let route = &mut self.routes[fallback];
        let passed = route.line.extract(|id, _| is_down || self.slots[id].cause.is_none());
        if route.line.len() == 0 {
            gate.leave_line(route.rules.member);
        }
        passed.into_iter().for_each(|id| self.pass_on(now, id));
    }

    fn dead_letter(&mut self, id: Id, cause: &Cause) {
        self.slots.set_stage(id, Stage::Storing { dead: true });
        let (record, destination) = (&self.slots[id].record, self.rules.destinations.get(&cause.reason).cloned());
        self.actions.notices.push(Notice::DeadLettering { record: record.clone(), cause: cause.clone() });
        let letter = Letter { cause: cause.clone(), destination, holds_key: self.would_hold_key(id) };
        self.actions.commands.push(Command::DeadLetter(id, record.clone(), letter));
    }

    /// The broker has confirmed a copy.
    pub fn stored(&mut self, now: Time, id: Id) {
        let Some(slot) = self.slots.get(id) else { return };
        let Stage::Storing { dead } = slot.stage else { return };
        self.stats.dead_lettered += u64::from(dead);
        if let Some(cause) = slot.cause.clone().filter(|_| dead && self.reports) {
            self.actions.notices.push(Notice::DeadLettered { record: slot.record.clone(), cause });
        }
        if dead && self.would_hold_key(id) { self.begin_hold(now, id) } else { drop(self.release(now, id)) }
    }
}
