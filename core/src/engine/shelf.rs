//! Setting aside runnable messages that would only be in the way, and drawing them back.
//!
//! Where messages wait in the engine, one that is set aside is stored, may be parked, and keeps its place on a shelf.
//! Otherwise it goes to its route's side queue in the broker, which hands it back as there is room.

use std::collections::VecDeque;

use super::slot::Stage;
use super::tenants::TenantId;
use super::{Engine, Id, RouteId};
use crate::adapter::{Command, WaitsIn};
use crate::time::Time;

/// The most retries that wait for the budget in memory where they cannot be parked, or are being read back for it.
const POSTPONED_IN_HAND: usize = 256;

#[derive(Default)]
pub(super) struct Shelf {
    /// Apart, as in the line, so that neither kind keeps the other from being drawn.
    retries: VecDeque<Id>,
    fresh: VecDeque<Id>,
    /// Drawn, and being read back.
    pub loading: usize,
}

/// What a message can wait for, in the order in which it meets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hurdle {
    Budget,
    Route,
    Tenant(TenantId),
}

impl Shelf {
    pub fn waiting(&self) -> usize {
        self.retries.len() + self.fresh.len()
    }

    pub fn len(&self) -> usize {
        self.waiting() + self.loading
    }

    fn queue(&mut self, retry: bool) -> &mut VecDeque<Id> {
        if retry { &mut self.retries } else { &mut self.fresh }
    }

    pub fn extract(&mut self, mut goes: impl FnMut(Id) -> bool) -> Vec<Id> {
        let mut taken = Vec::new();
        for queue in [&mut self.retries, &mut self.fresh] {
            let (gone, rest): (VecDeque<Id>, _) = queue.iter().partition(|&&id| goes(id));
            *queue = rest;
            taken.extend(gone);
        }
        taken
    }
}

/// What a route or tenant has in hand, and how much it should.
struct Stock {
    fresh: usize,
    all: usize,
    keep: usize,
}

impl Stock {
    /// Only untried messages tell an outage from poison, so retries must not take all the room.
    fn lacks_fresh(&self) -> bool {
        self.fresh * 2 < self.keep
    }
}

impl<T: Clone> Engine<T> {
    fn shelf(&mut self, route: RouteId, hurdle: Hurdle) -> &mut Shelf {
        let route = &mut self.routes[route];
        match (hurdle, route.line.turns()) {
            (Hurdle::Budget, _) => &mut route.postponed,
            (Hurdle::Tenant(tenant), Some(turns)) => &mut turns.tenant(tenant).shelf,
            _ => &mut route.shelf,
        }
    }

    fn stock(&mut self, route: RouteId, hurdle: Hurdle) -> Stock {
        let route = &mut self.routes[route];
        if let (Hurdle::Tenant(tenant), Some(turns)) = (hurdle, route.line.turns()) {
            let tenant = turns.tenant(tenant);
            let fresh = tenant.fresh() + tenant.shelf.loading;
            return Stock { fresh, all: tenant.in_hand(), keep: tenant.backlog.keep() };
        }
        Stock {
            fresh: route.line.fresh() + route.shelf.loading + route.detoured,
            all: route.in_hand(),
            keep: route.backlog.keep(),
        }
    }

    /// Puts a runnable message in its route's line, or aside. `passed` is what it has already waited for.
    pub(super) fn line_up_or_set_aside(&mut self, now: Time, id: Id, retry: bool, passed: Option<Hurdle>) {
        let slot = &self.slots[id];
        let (route_id, route, tenant) = (slot.route, &mut self.routes[slot.route], slot.tenant);
        let has_failed = slot.attempts.last_failure().is_some();
        let over_budget = passed.is_none()
            && has_failed
            && route.budget.as_mut().is_some_and(|budget| route.postponed.len() > 0 || budget.take(now).is_err());
        let is_wanted = !over_budget && !has_failed && std::mem::take(&mut route.wants_probe);
        let tenant_is_full = route
            .line
            .turns()
            .map(|turns| turns.tenant(tenant))
            .is_some_and(|tenant| tenant.backlog.is_full(tenant.in_hand() + tenant.shelf.waiting()));
        let route_is_full = route.backlog.is_full(route.in_hand() + route.shelf.waiting());
        let hurdle = match passed {
            _ if over_budget => Hurdle::Budget,
            // A side queue would forget that the message is to be watched.
            _ if is_wanted || slot.returned || slot.attempts.is_watched() => return self.line_up(id, retry),
            Some(Hurdle::Tenant(_)) => return self.line_up(id, retry),
            _ if tenant_is_full => Hurdle::Tenant(tenant),
            None | Some(Hurdle::Budget) if route_is_full => Hurdle::Route,
            _ => return self.line_up(id, retry),
        };
        if !has_failed && self.shelf(route_id, hurdle).fresh.is_empty() && self.stock(route_id, hurdle).lacks_fresh() {
            return self.line_up(id, retry);
        }
        self.set_aside(id, hurdle, false);
    }

    pub(super) fn set_aside(&mut self, id: Id, hurdle: Hurdle, at_front: bool) {
        let slot = &self.slots[id];
        let (route, waits_in_engine) = (slot.route, self.rules.waits_in == WaitsIn::Engine);
        let has_failed = slot.attempts.last_failure().is_some();
        let few = POSTPONED_IN_HAND.min(self.rules.limits.messages / 8);
        let stays = hurdle == Hurdle::Budget && (slot.returned || self.routes[route].postponed.len() < few);
        if !waits_in_engine && !stays {
            self.actions.commands.push(Command::SetAside(id, slot.record.clone(), slot.attempts, route));
            self.slots.set_stage(id, Stage::Storing { dead: false });
            return;
        }
        self.slots.set_stage(id, Stage::Aside);
        self.routes[route].counts.set_aside += 1;
        let ids = self.shelf(route, hurdle).queue(has_failed);
        if at_front {
            ids.push_front(id)
        } else {
            ids.push_back(id)
        }
        if waits_in_engine {
            self.store_with_followers(id);
            self.end_recall(id);
            self.offer_for_parking(id);
        }
    }

    /// Tops up a route's line from its shelves.
    pub(super) fn draw(&mut self, now: Time, route_id: RouteId) {
        if self.routes[route_id].counts.set_aside == 0 {
            return;
        }
        while let route = &self.routes[route_id]
            && route.line.len() - route.line.fresh() < route.width
            && route.postponed.loading < POSTPONED_IN_HAND
            && let Some(place) = self.next_in_reach(route_id, Hurdle::Budget, true)
        {
            let route = &mut self.routes[route_id];
            if let Some(Err(at)) = route.budget.as_mut().map(|budget| budget.take(now)) {
                route.wake_by(at);
                break;
            }
            self.draw_at(now, route_id, Hurdle::Budget, true, place);
        }
        self.top_up(now, route_id, Hurdle::Route);
        for tenant in self.tenants_behind(route_id) {
            self.top_up(now, route_id, Hurdle::Tenant(tenant));
        }
    }

    fn top_up(&mut self, now: Time, route: RouteId, hurdle: Hurdle) {
        loop {
            let stock = self.stock(route, hurdle);
            let has_room = stock.all < stock.keep;
            let wishes = [(stock.lacks_fresh(), false), (has_room, true), (has_room, false)];
            let mut wishes = wishes.into_iter().filter(|&(is_wanted, _)| is_wanted);
            let next = wishes.find_map(|(_, retry)| Some((retry, self.next_in_reach(route, hurdle, retry)?)));
            let Some((retry, place)) = next else { return };
            self.draw_at(now, route, hurdle, retry, place);
        }
    }

    fn tenants_behind(&mut self, route: RouteId) -> Vec<TenantId> {
        self.routes[route].line.turns().map(|turns| turns.behind.iter().copied().collect()).unwrap_or_default()
    }

    /// Draws the newest untried message that was set aside, in case all those in hand are bad.
    pub(super) fn draw_for_probe(&mut self, now: Time, route: RouteId) {
        let hurdles = self.tenants_behind(route).into_iter().map(Hurdle::Tenant).chain([Hurdle::Route]);
        let newest = hurdles.filter_map(|hurdle| Some((*self.shelf(route, hurdle).fresh.back()?, hurdle)));
        if let Some((id, hurdle)) = newest.max_by_key(|&(id, _)| id)
            && self.is_in_reach(id)
        {
            self.shelf(route, hurdle).fresh.pop_back();
            self.take_back(now, id, route, hurdle);
        }
    }

    /// Draws a message for a canary, if one is wanted, and says whether any is still being read back.
    pub(super) fn awaits_canary(&mut self, now: Time, route: RouteId, is_wanted: bool) -> bool {
        if !std::mem::replace(&mut self.routes[route].drew_canary, is_wanted) && is_wanted {
            self.draw_for_probe(now, route);
        }
        is_wanted && self.drawn.values().any(|&(of, _)| of == route)
    }

    /// The place of the next message to draw: the oldest, unless the room to read it back will never come.
    fn next_in_reach(&mut self, route: RouteId, hurdle: Hurdle, retry: bool) -> Option<usize> {
        let &oldest = self.shelf(route, hurdle).queue(retry).front()?;
        if self.is_in_reach(oldest) {
            return Some(0);
        }
        if self.stats.running > 0 || self.slots.usage().recalled.messages > 0 {
            return None;
        }
        // The room may be taken by the very messages that wait behind it.
        let queue = std::mem::take(self.shelf(route, hurdle).queue(retry));
        let in_memory = queue.iter().rposition(|&id| self.slots.get(id).is_some());
        *self.shelf(route, hurdle).queue(retry) = queue;
        in_memory
    }

    fn is_in_reach(&self, id: Id) -> bool {
        self.slots.get(id).is_some() || self.has_room_for_a_head()
    }

    fn draw_at(&mut self, now: Time, route: RouteId, hurdle: Hurdle, retry: bool, place: usize) {
        if let Some(id) = self.shelf(route, hurdle).queue(retry).remove(place) {
            self.take_back(now, id, route, hurdle);
        }
    }

    fn take_back(&mut self, now: Time, id: Id, route: RouteId, hurdle: Hurdle) {
        self.routes[route].counts.set_aside -= 1;
        if let Some(slot) = self.slots.get(id) {
            return self.make_ready(now, id, slot.attempts.last_failure().is_some(), Some(hurdle));
        }
        self.shelf(route, hurdle).loading += 1;
        self.drawn.insert(id, (route, hurdle));
        self.load_head(now, id);
    }

    /// What a message that has just been read back has waited for, if it was drawn from a shelf.
    pub(super) fn end_draw(&mut self, id: Id) -> Option<Hurdle> {
        let (route, hurdle) = self.drawn.remove(&id)?;
        self.shelf(route, hurdle).loading -= 1;
        Some(hurdle)
    }

    /// Drops what refers to messages that the slots have just forgotten.
    pub(super) fn forget_shelved(&mut self) {
        let gone: Vec<Id> = self.drawn.keys().copied().filter(|&id| !self.slots.contains(id)).collect();
        gone.into_iter().for_each(|id| _ = self.end_draw(id));
        for route in &mut self.routes {
            let of_tenants = route.line.turns().into_iter().flat_map(|turns| turns.shelves());
            let shelves = of_tenants.chain([&mut route.shelf, &mut route.postponed]);
            route.counts.set_aside -= shelves.map(|it| it.extract(|id| !self.slots.contains(id)).len()).sum::<usize>();
        }
    }
}
