//! Keeps a route or tenant that is down or slow from holding up the others on the same source.

use std::time::Duration;

use super::shelf::Hurdle;
use super::slot::{Slot, Stage};
use super::{Engine, Id, RouteId};
use crate::adapter::WaitsIn;
use crate::policy::backlog::{REVIEW_INTERVAL, Review};
use crate::time::Time;

/// How many runnable messages a route that is behind keeps in hand, at most, if it starts none. A broker that counts
/// them against its prefetch must still have room for the other routes.
const ROUTE_KEEPS: usize = 64;
const TENANT_KEEPS: usize = 8;
/// A message that has waited this long behind its key is in the way.
const BLOCKED_TOO_LONG: Duration = Duration::from_millis(500);

/// Counts down, and says whether the count had already run out.
pub(super) fn is_past(count: &mut usize) -> bool {
    std::mem::replace(count, count.saturating_sub(1)) == 0
}

impl<T: Clone> Engine<T> {
    pub(super) fn next_isolation_review(&self) -> Option<Time> {
        let has_tenants = || self.routes.iter().any(|route| route.line.remembers_tenants());
        let is_needed = self.rules.isolates && (self.slots.len() > 0 || has_tenants());
        is_needed.then_some(self.next_review)
    }

    pub(super) fn review_isolation(&mut self, now: Time) {
        if self.next_isolation_review().is_none_or(|at| now < at) {
            return;
        }
        self.next_review = now + REVIEW_INTERVAL;
        let (buffer, held) = (self.buffer(), self.slots.usage().held);
        let capacity = buffer.messages.min(buffer.bytes / (held.bytes / held.messages.max(1)).max(1));
        let most = capacity / (4 * self.main_routes);
        let hungry = self.routes[..self.main_routes].iter().filter(|route| route.wants_more()).count();
        for id in 0..self.main_routes {
            let others_want_more = hungry > usize::from(self.routes[id].wants_more());
            self.review_tenants(now, id, most);
            self.review_route(id, most, others_want_more);
        }
        if hungry > 0 && self.rules.waits_in == WaitsIn::Engine {
            self.store_slow_lanes(now);
        }
    }

    fn review_tenants(&mut self, now: Time, id: RouteId, most: usize) {
        let route = &mut self.routes[id];
        let others_want_more = route.line.len() >= (route.width / 2).min(ROUTE_KEEPS).min(most);
        let Some(turns) = route.line.turns() else { return };
        let review = Review { least: TENANT_KEEPS, most, others_want_more };
        let surplus = turns.review(now, review, |id| !self.slots[id].returned);
        self.set_surplus_aside(surplus, |slot| Hurdle::Tenant(slot.tenant));
    }

    fn review_route(&mut self, id: RouteId, most: usize, others_want_more: bool) {
        let (route, is_shared) = (&mut self.routes[id], self.main_routes > 1);
        route.most_short_waits =
            if self.rules.waits_in == WaitsIn::Engine && is_shared { most.max(route.width) } else { usize::MAX };
        let least = route.width.min(ROUTE_KEEPS).max(route.batch_size());
        let in_hand = route.in_hand() - route.shelf.loading;
        route.backlog.review(in_hand, route.shelf.len(), Review { least, most, others_want_more });
        let (surplus, is_flowing) = (route.backlog.surplus(in_hand), route.is_flowing);
        if surplus > 0 {
            let mut stay = (in_hand - surplus).saturating_sub(route.detoured);
            let surplus = route.line.extract(|id, tenant_is_behind| {
                !(tenant_is_behind && is_flowing) && is_past(&mut stay) && !self.slots[id].returned
            });
            self.set_surplus_aside(surplus, |_| Hurdle::Route);
        }
    }

    /// They are older than any that are on the shelf already.
    fn set_surplus_aside(&mut self, mut surplus: Vec<Id>, hurdle: fn(&Slot<T>) -> Hurdle) {
        surplus.sort_unstable();
        // Stored oldest first, which is how they will be read back.
        if self.rules.waits_in == WaitsIn::Engine {
            surplus.iter().for_each(|&id| self.store_with_followers(id));
            surplus.reverse();
        }
        surplus.into_iter().for_each(|id| self.set_aside(id, hurdle(&self.slots[id]), true));
    }

    /// Stores what will not be finished soon, so that it pins neither the source's position nor its prefetch.
    fn store_slow_lanes(&mut self, now: Time) {
        let is_old = |slot: &Slot<T>| slot.arrived + BLOCKED_TOO_LONG <= now;
        let heads = self.slots.iter().filter(|(_, slot)| matches!(slot.stage, Stage::Ready | Stage::Running { .. }));
        let slow: Vec<(Id, bool)> = heads
            .filter(|&(_, slot)| slot.route < self.main_routes && is_old(slot))
            .filter_map(|(id, slot)| {
                let route = &self.routes[slot.route];
                let is_stuck = !route.is_flowing || route.backlog.is_still();
                let lags = is_stuck || route.backlog.is_behind() || route.line.is_behind(slot.tenant);
                let blocks = self.slots.next(id).and_then(|next| self.slots.get(next)).is_some_and(is_old);
                (lags || blocks).then_some((id, is_stuck && slot.recalled))
            })
            .collect();
        for (id, hogs_recall) in slow {
            self.store_with_followers(id);
            if hogs_recall {
                self.end_recall(id);
            }
        }
    }
}
