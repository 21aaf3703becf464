//! Putting away what cannot start or end for a long time.

use std::time::Duration;

use super::slot::{Slot, Stage};
use super::{Engine, Gates, Id, RouteId, flow};
use crate::adapter::WaitsIn;
use crate::time::Time;

/// The least time after which a call may count as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(2);

impl<T: Clone> Engine<T> {
    /// Puts away retries that fill the buffer until the next probe, to make room for a message that never failed.
    /// That may be another route's.
    pub(super) fn make_room_to_look_further(&mut self, now: Time, gates: &Gates<'_>, route: RouteId) {
        let circuit = |route: RouteId| &gates[self.routes[route].rules.gate].circuit;
        let Some((probe, _)) = circuit(route).next_probe().filter(|_| self.is_full()) else { return };
        let is_looking = |id: RouteId| flow::is_looking(now, circuit(id)) && self.routes[id].line.fresh() == 0;
        if self.routes[route].line.fresh() > 0 || !(0..self.main_routes).any(is_looking) {
            return;
        }
        let route = &mut self.routes[route];
        let mut retries = route.line.extract(|_, _| true);
        if self.rules.waits_in != WaitsIn::Engine {
            route.counts.set_aside -= route.postponed.waiting();
            retries.extend(route.postponed.extract(|_| true));
        }
        for id in retries {
            // One that came back runnable before the probe could be put away again at once, without end.
            self.slots[id].due = probe;
            if self.rules.waits_in != WaitsIn::Engine {
                self.wait(now, id);
            } else if !self.park(id) {
                self.line_up(id, true);
            }
        }
    }

    pub(super) fn may_hold_too_long(&self) -> bool {
        match self.rules.waits_in {
            WaitsIn::Engine => self.stats.running > 0 && self.is_full(),
            WaitsIn::Broker { .. } => self.routes.iter().any(|route| route.line.len() + route.postponed.len() > 0),
        }
    }

    pub(super) fn review_long_held(&mut self, now: Time, gates: &Gates<'_>) {
        match self.rules.waits_in {
            _ if now < self.next_hold_check => {}
            WaitsIn::Engine if self.may_hold_too_long() => self.stall_stuck_lanes(now, gates),
            WaitsIn::Engine => {}
            WaitsIn::Broker { max_hold } => self.requeue_long_held(now, max_hold),
        }
    }

    /// A call that hangs holds up its key as a retry does.
    fn stall_stuck_lanes(&mut self, now: Time, gates: &Gates<'_>) {
        self.next_hold_check = now + STUCK_AFTER / 2;
        let is_stuck = |slot: &Slot<T>| {
            let slowest = gates[self.routes[slot.route].rules.gate].circuit.slowest_success();
            let patience = slowest.map_or(STUCK_AFTER * 5, |slowest| STUCK_AFTER.max(slowest * 4));
            matches!(slot.stage, Stage::Running { call, .. } if call + patience <= now)
        };
        let stuck = self.slots.iter().filter(|&(id, slot)| is_stuck(slot) && self.slots.next(id).is_some());
        let stuck: Vec<Id> = stuck.map(|(id, _)| id).collect();
        stuck.into_iter().for_each(|id| self.store_with_followers(id));
    }

    /// A broker that limits how long a delivery may stay unsettled gets it back in time, free of charge.
    fn requeue_long_held(&mut self, now: Time, max_hold: Duration) {
        let interval = max_hold / 4;
        self.next_hold_check = now + interval;
        let is_overdue = |id: Id| self.slots[id].arrived + max_hold <= now + interval;
        let mut overdue = Vec::new();
        for route in &mut self.routes {
            let postponed = route.postponed.extract(is_overdue);
            route.counts.set_aside -= postponed.len();
            overdue.extend(route.line.extract(|id, _| is_overdue(id)).into_iter().chain(postponed));
        }
        for id in overdue {
            self.wait(now, id);
        }
    }
}
