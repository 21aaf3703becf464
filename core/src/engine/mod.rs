//! Decides what happens to each message. It does no I/O and reads no clock, and a message is an opaque `T` to it.

mod actions;
mod admission;
mod attempts;
mod blame;
mod crowding;
mod detour;
mod flow;
mod handover;
mod holds;
mod isolation;
mod lanes;
mod line;
mod lingering;
mod outcome;
mod parking;
mod ready;
mod route;
mod setbacks;
mod shelf;
mod slot;
mod slots;
mod suspects;
mod tenants;
mod weight;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use actions::Actions;
pub(crate) use actions::{Job, Notice};
pub use attempts::Attempts;
use crowding::Crowding;
use handover::Handover;
pub use lanes::Id;
pub(crate) use outcome::Outcome;
use parking::{LONG_WAIT, Parking};
use route::Route;
pub(crate) use route::{Placement, Role, RouteCounts, RouteId, RouteRules};
use shelf::Hurdle;
use slot::Stage;
use slots::Slots;
use suspects::Suspects;
pub(crate) use suspects::{Claim, Turn};

use crate::adapter::{Delivery, Flow, Lane, Limits, MAX_DELAY, Reason, Waiting, WaitsIn};
use crate::downstream::Gate;
use crate::settings::TenantLimits;
use crate::time::Time;
use crate::{BreakerState, Order, Stats};

/// The gates of all routes, each once.
pub(crate) type Gates<'a> = [&'a mut Gate];

pub(crate) struct Rules {
    pub limits: Limits,
    /// The most messages to park.
    pub parked: usize,
    pub order: Order,
    /// The longest that any call may take, or that its dedup claim may outlive it.
    pub timeout: Duration,
    pub waits_in: WaitsIn,
    /// How long running calls get when their epoch ends.
    pub grace: Duration,
    /// Several routes or tenants share the source.
    pub isolates: bool,
    pub holds_keys: bool,
    pub destinations: BTreeMap<Reason, Arc<str>>,
    pub seed: u64,
}

/// What the driver has read from a delivery.
pub(crate) struct Facts {
    pub lane: Option<Lane>,
    pub size: usize,
    pub placement: Placement,
    /// It comes from a side queue.
    pub returned: bool,
}

pub(crate) struct Engine<T> {
    rules: Rules,
    routes: Vec<Route>,
    main_routes: usize,
    slots: Slots<T>,
    timers: BTreeSet<(Time, Id)>,
    parking: Parking,
    crowding: Crowding,
    suspects: Suspects,
    /// Parked messages that are being read back from a shelf.
    drawn: BTreeMap<Id, (RouteId, Hurdle)>,
    holds: BTreeSet<Id>,
    handovers: Vec<Handover>,
    next_hold_check: Time,
    next_review: Time,
    /// A message has joined a line since its route was served.
    has_unseen_work: bool,
    stopping: bool,
    random: fastrand::Rng,
    stats: Stats,
    /// Whether anyone listens for events.
    pub reports: bool,
    pub actions: Actions<T>,
}

impl<T: Clone> Engine<T> {
    pub fn new(now: Time, rules: Rules, routes: Vec<RouteRules>) -> Self {
        Self {
            actions: Actions::new(routes.len()),
            main_routes: routes.iter().filter(|route| route.role == Role::Main).count(),
            routes: routes.into_iter().map(|rules| Route::new(now, rules)).collect(),
            slots: Slots::new(),
            timers: BTreeSet::new(),
            parking: Parking::default(),
            crowding: Crowding::default(),
            suspects: Suspects::default(),
            drawn: BTreeMap::new(),
            holds: BTreeSet::new(),
            handovers: Vec::new(),
            next_hold_check: Time(0),
            next_review: Time(0),
            has_unseen_work: false,
            stopping: false,
            random: fastrand::Rng::with_seed(rules.seed),
            stats: Stats::default(),
            reports: false,
            rules,
        }
    }

    pub fn accept(&mut self, now: Time, delivery: Delivery<T>, Facts { lane, size, placement, returned }: Facts) {
        if self.stopping {
            return;
        }
        self.stats.received += 1;
        let Waiting { attempts, delay } = delivery.waiting.unwrap_or_default();
        if attempts.last_failure().is_none() {
            self.count_fresh_arrival();
        }
        let (id, before) = self.slots.push(now, lane, delivery.epoch, delivery.record, size, placement);
        if delivery.waiting.is_some() || returned {
            let slot = &mut self.slots[id];
            slot.due = if delay > MAX_DELAY { now } else { now + delay };
            (slot.attempts, slot.returned) = (attempts.seen_at(now), returned);
        }
        let Some(before) = before else { return self.schedule(now, id) };
        self.slots.set_stage(id, Stage::Blocked);
        if *self.slots.stalled(before) {
            self.store_blocked(id);
        }
    }

    /// Acts on all that is due, starts what may start, and returns how much more the source may deliver.
    pub fn advance(&mut self, now: Time, gates: &mut Gates<'_>, ask: impl FnOnce(Claim) -> Turn) -> Flow {
        gates.iter_mut().for_each(|gate| gate.circuit.advance(now));
        for id in 0..self.routes.len() {
            let route = &mut self.routes[id];
            let gate = &*gates[route.rules.gate];
            (route.width, route.wake) = (gate.concurrency().min(route.rules.max_calls) * route.batch_size(), None);
            self.judge_accused(now, gate, id);
        }
        while let Some(&(due, id)) = self.timers.first()
            && due <= now
        {
            self.stop_timer(due, id);
            self.make_ready(now, id, true, None);
        }
        let turn = ask(self.claim(gates));
        // A detour leads only to later routes, so a message can reach its next stop in the same turn.
        (0..self.routes.len()).for_each(|route| self.serve(now, gates, route, turn));
        self.has_unseen_work = false;
        self.count_detoured();
        if turn == Turn::Alone {
            self.admit_suspect(now, gates);
        }
        self.review_probation(now, gates);
        self.review_isolation(now);
        self.review_long_held(now, gates);
        self.advance_handovers(now);
        if self.stopping {
            return Flow::default();
        }
        self.park_idle(now, gates);
        (0..self.main_routes).for_each(|route| self.draw(now, route));
        self.recall(now);
        self.flow(now, gates)
    }

    fn serve(&mut self, now: Time, gates: &mut Gates<'_>, id: RouteId, turn: Turn) {
        let RouteRules { role, gate, member, .. } = self.routes[id].rules;
        match turn {
            Turn::Shared => {
                self.draw(now, id);
                self.admit(now, gates[gate], id);
            }
            Turn::Alone | Turn::Wait => gates[gate].leave_line(member),
        }
        let breaker = gates[gate].circuit.state();
        let was = std::mem::replace(&mut self.routes[id].counts.breaker, breaker);
        self.routes[id].is_flowing = match role {
            Role::Main if breaker == BreakerState::Closed => {
                if was != BreakerState::Closed {
                    self.end_diversion(id);
                }
                true
            }
            Role::Main => {
                if was == BreakerState::Closed {
                    self.store_refunds(now, gates[gate], id);
                }
                self.make_room_to_look_further(now, gates, id);
                self.divert(now, gates, id)
            }
            _ => {
                self.bypass(now, gates[gate], id);
                breaker == BreakerState::Closed
            }
        };
    }

    /// When `advance` next has something to do, if no event comes first.
    pub fn next_wake(&self, now: Time, gates: &Gates<'_>) -> Option<Time> {
        let of_routes = self.routes.iter().enumerate().filter_map(|(id, route)| {
            let gate = &*gates[route.rules.gate];
            let ahead = [route.wake, route.line.next_wake(), flow::look_ahead(&gate.circuit)];
            let ahead = ahead.into_iter().flatten().filter(|&at| at > now);
            ahead.chain(self.next_judgement(now, gate, id)).chain(gate.next_wake(now)).min()
        });
        [
            self.timers.first().map(|&(due, _)| due),
            self.next_handover_deadline(),
            self.may_hold_too_long().then_some(self.next_hold_check),
            self.next_isolation_review(),
            self.parking.next_wake(now),
            self.crowding.next_wake().filter(|_| !self.stopping),
            self.suspects.next_wake(now),
            self.has_unseen_work.then_some(now),
        ]
        .into_iter()
        .flatten()
        .chain(of_routes)
        .min()
    }

    pub fn stats(&self) -> Stats {
        let (parked, held) = (self.slots.parked(), self.slots.usage().held);
        Stats {
            buffered: self.slots.len() - parked,
            buffered_bytes: held.bytes,
            waiting: self.timers.len() + self.parking.heads(),
            parked,
            set_aside: self.routes.iter().map(|route| route.counts.set_aside).sum(),
            held_keys: self.holds.len(),
            ..self.stats
        }
    }

    pub fn counts(&self, route: RouteId) -> RouteCounts {
        RouteCounts { is_paused: !self.routes[route].is_flowing, ..self.routes[route].counts }
    }

    /// Says whether any route has tenants.
    pub fn set_tenant_limits(&mut self, limits: TenantLimits) -> bool {
        self.routes.iter_mut().filter_map(|route| route.line.turns()).map(|turns| turns.set_limits(limits)).count() > 0
    }

    /// Whether a free slot would find nothing to run, on every route that keeps up.
    pub fn is_hungry(&self) -> bool {
        let keep_up = self.routes.iter().filter(|route| !route.backlog.is_behind());
        keep_up.map(|route| route.line.in_pace() + route.counts.running).sum::<usize>() == 0
    }

    /// Queues the head of a lane, for now or for its due time.
    fn schedule(&mut self, now: Time, id: Id) {
        let Some(slot) = self.slots.get(id) else { return self.schedule_parked(id) };
        let due = slot.due;
        if due <= now {
            // A backlog that is read back is older than any new message, and would keep them all waiting.
            let in_backlog = slot.recalled && self.slots.usage().recalled.messages > flow::READ_AHEAD;
            return self.make_ready(now, id, in_backlog || slot.attempts.last_failure().is_some(), None);
        }
        let long = due > now + LONG_WAIT;
        self.slots.set_stage(id, Stage::Waiting { long });
        self.timers.insert((due, id));
        self.routes[self.slots[id].route].short_waits += usize::from(!long);
        self.stall(id);
        if long {
            self.end_recall(id);
        }
    }

    fn stop_timer(&mut self, due: Time, id: Id) {
        let slot = &self.slots[id];
        let was_short = self.timers.remove(&(due, id)) && matches!(slot.stage, Stage::Waiting { long: false });
        self.routes[slot.route].short_waits -= usize::from(was_short);
    }

    /// Takes the head of a lane that is due. `passed` is what it has been set aside for.
    fn make_ready(&mut self, now: Time, id: Id, retry: bool, passed: Option<Hurdle>) {
        let slot = &self.slots[id];
        if slot.attempts.holds_key() {
            self.hold(id);
        } else if slot.attempts.is_suspect_in(false) {
            self.suspect(now, id);
        } else if self.is_past_its_age(now, id) {
            self.expire(now, id, None);
        } else if slot.route < self.main_routes && (self.rules.isolates || self.routes[slot.route].budget.is_some()) {
            self.line_up_or_set_aside(now, id, retry, passed);
        } else {
            self.line_up(id, retry);
        }
    }

    fn line_up(&mut self, id: Id, retry: bool) {
        self.has_unseen_work = true;
        self.slots.set_stage(id, Stage::Ready);
        let slot = &self.slots[id];
        self.routes[slot.route].line.push(id, retry, slot.tenant);
    }

    /// Forgets the head of a lane, and lets the next message in it go.
    fn release(&mut self, now: Time, id: Id) -> T {
        let (record, next) = self.slots.pop(id);
        next.into_iter().for_each(|next| self.schedule(now, next));
        record
    }
}
