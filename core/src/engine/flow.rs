//! How much more to take from the source.

use std::time::Duration;

use super::weight::Weight;
use super::{Engine, Gates, Role, RouteId};
use crate::adapter::{Flow, Intake, WaitsIn};
use crate::policy::breaker::{Admits, Circuit};
use crate::time::Time;

/// Runnable messages to keep in hand, at least.
pub(super) const READ_AHEAD: usize = 2048;
/// How many messages further to look before each probe, in case all those in hand are bad.
const LOOK_AHEAD: usize = 1024;
/// How long before a probe the looking starts.
const LOOK_FOR: Duration = Duration::from_millis(500);

impl<T: Clone> Engine<T> {
    pub(super) fn flow(&mut self, now: Time, gates: &Gates<'_>) -> Flow {
        let (usage, mut room) = (self.slots.usage(), self.room());
        if self.rules.waits_in == WaitsIn::Engine {
            self.crowding.review(now, usage, room, &mut self.actions.commands);
            // In steps, so that a partition is paused before it has taken everything.
            room = if self.crowding.holds_intake { Weight::default() } else { room.part(2) };
        }
        let mut looking = 0;
        for route in 0..self.main_routes {
            looking = looking.max(self.look(now, &gates[self.routes[route].rules.gate].circuit, route));
        }
        let concurrency = self.routes[..self.main_routes].iter().map(|route| route.width).sum();
        let (intake, wanted) = self.wanted(concurrency).map_or((Intake::Looking, looking), |it| (Intake::Open, it));
        // A broker's prefetch must also have room for the message that each tenant who is behind keeps in hand.
        let concurrency = concurrency + self.routes.iter().map(|route| route.line.tenants_behind()).sum::<usize>();
        let flow = Flow { intake, messages: wanted.min(room.messages), bytes: room.bytes, concurrency };
        if intake == Intake::Open || flow.has_room() { flow } else { Flow::default() }
    }

    /// How many more runnable messages to have in hand, unless every route is down.
    fn wanted(&self, concurrency: usize) -> Option<usize> {
        let (main, others) = self.routes.split_at(self.main_routes);
        if !main.iter().any(|route| route.is_flowing) {
            return None;
        }
        if !main.iter().any(|route| route.wants_more() || (route.is_flowing && !route.backlog.is_behind())) {
            return Some(0);
        }
        let unrouted = others.iter().filter(|route| route.rules.role == Role::Unrouted);
        let keep_up = main.iter().filter(|route| !route.backlog.is_behind());
        let ready: usize = keep_up.chain(unrouted).map(|route| route.line.in_pace() + route.detoured).sum();
        // A backlog of retries must not keep new messages out.
        let ready = ready.saturating_sub(self.slots.usage().recalled.messages);
        Some(READ_AHEAD.max(concurrency * 2).saturating_sub(ready))
    }

    /// While a route's breaker is open: how many more messages to take, in search of a good probe.
    fn look(&mut self, now: Time, circuit: &Circuit, id: RouteId) -> usize {
        let route = &mut self.routes[id];
        match look_ahead(circuit).filter(|&start| start <= now) {
            Some(start) if route.look.0 != start => {
                (route.look, route.wants_probe) = ((start, LOOK_AHEAD), true);
                self.draw_for_probe(now, id);
                LOOK_AHEAD
            }
            Some(_) => route.look.1,
            None if circuit.admits() == Admits::Probe && route.line.len() == 0 => LOOK_AHEAD,
            None => 0,
        }
    }

    pub(super) fn count_fresh_arrival(&mut self) {
        self.routes.iter_mut().for_each(|route| route.look.1 = route.look.1.saturating_sub(1));
    }

    pub(super) fn buffer(&self) -> Weight {
        Weight { messages: self.rules.limits.messages, bytes: self.rules.limits.bytes }
    }

    /// What is free for new messages. While any are parked, half of the buffer is kept for reading those back.
    fn room(&self) -> Weight {
        let (buffer, usage) = (self.buffer(), self.slots.usage());
        let free = buffer - usage.held;
        let half = Weight { messages: buffer.messages / 2, ..buffer.part(2) };
        if self.slots.parked() == 0 { free } else { free.min(half - (usage.held - usage.recalled)) }
    }

    /// Whether the source is kept waiting for lack of room.
    pub(super) fn is_full(&self) -> bool {
        !self.room().has_room() || self.crowding.has_paused()
    }

    /// Whether giving messages back to the broker would let others in.
    pub(super) fn could_make_room(&self) -> bool {
        self.rules.waits_in != WaitsIn::Engine && self.is_full()
    }
}

pub(super) fn is_looking(now: Time, circuit: &Circuit) -> bool {
    look_ahead(circuit).is_some_and(|start| start <= now)
}

/// While the breaker is open: when to start looking for the next probe.
pub(super) fn look_ahead(circuit: &Circuit) -> Option<Time> {
    circuit.next_probe().map(|(due, wait)| due - LOOK_FOR.min(wait / 2))
}
