//! Tenants taking turns, each within its own concurrency and rate.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap, VecDeque};
use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::FixedState;

use super::Id;
use super::ready::{Pick, Ready};
use super::shelf::Shelf;
use crate::policy::backlog::{Backlog, Review};
use crate::settings::TenantLimits;
use crate::time::Time;

/// With more tenants than this, an idle one is forgotten at once, and its next call does not wait for its rate.
const MOST_REMEMBERED: usize = 100_000;

/// Timers wake late, so a high rate is reached only if the calls of this many seconds may start together.
const RATE_SLACK: f64 = 0.02;

/// A hash of a tenant's name.
pub(crate) type TenantId = u64;

#[derive(Default)]
pub(super) struct Tenant {
    ready: Ready,
    running: usize,
    /// When its rate has caught up with the calls that it has started.
    paid_until: Time,
    /// It is in the ring, or waits for its rate.
    is_queued: bool,
    last_was_retry: bool,
    pub backlog: Backlog,
    pub shelf: Shelf,
}

impl Tenant {
    /// When its rate allows its next call.
    fn allows_at(&self, limits: TenantLimits) -> Time {
        let slack = limits.rate.map_or(0.0, |per_second| (per_second * RATE_SLACK).floor() / per_second);
        self.paid_until - Duration::from_secs_f64(slack)
    }

    /// Within limits of its own, its retries would never reach their half of the route's slots, and so always go first.
    fn pick(&self, pick: Pick, limits: TenantLimits) -> Pick {
        let is_limited = limits.concurrency.is_some() || limits.rate.is_some();
        if pick == Pick::Retry && is_limited && self.last_was_retry { Pick::Fresh } else { pick }
    }

    pub fn fresh(&self) -> usize {
        self.ready.fresh()
    }

    pub fn in_hand(&self) -> usize {
        self.ready.len() + self.shelf.loading
    }
}

pub(super) struct Turns {
    limits: TenantLimits,
    /// With a fixed hash, so that a run can be replayed.
    tenants: HashMap<TenantId, Tenant, FixedState>,
    ring: VecDeque<TenantId>,
    throttled: BinaryHeap<Reverse<(Time, TenantId)>>,
    /// Those that are behind, and so may have messages on their shelves.
    pub behind: BTreeSet<TenantId>,
    len: usize,
    fresh: usize,
    in_pace: usize,
}

impl Turns {
    pub fn new(limits: TenantLimits) -> Self {
        let (tenants, ring, throttled, behind) = Default::default();
        Self { limits, tenants, ring, throttled, behind, len: 0, fresh: 0, in_pace: 0 }
    }

    pub fn set_limits(&mut self, limits: TenantLimits) {
        self.limits = limits;
        self.throttled.clear();
        self.ring = self.tenants.keys().copied().collect();
        self.tenants.values_mut().for_each(|tenant| (tenant.paid_until, tenant.is_queued) = (Time(0), true));
    }

    pub fn tenant(&mut self, id: TenantId) -> &mut Tenant {
        self.tenants.entry(id).or_default()
    }

    pub fn shelves(&mut self) -> impl Iterator<Item = &mut Shelf> {
        self.tenants.values_mut().map(|tenant| &mut tenant.shelf)
    }

    pub fn push(&mut self, id: Id, retry: bool, tenant_id: TenantId) {
        let tenant = self.tenants.entry(tenant_id).or_default();
        tenant.ready.push(id, retry);
        self.len += 1;
        self.fresh += usize::from(!retry);
        self.in_pace += usize::from(!tenant.backlog.is_behind());
        if !std::mem::replace(&mut tenant.is_queued, true) {
            self.ring.push_back(tenant_id);
        }
    }

    /// Orders the ring for a trial call: by the newest message, or else differently for each `trial`.
    pub fn aim_trial(&mut self, pick: Pick, trial: usize) {
        let rank = |id: &TenantId| {
            let ready = &self.tenants.get(id)?.ready;
            let has_it = if pick == Pick::Retry { ready.len() > ready.fresh() } else { ready.fresh() > 0 };
            let newest = ready.peek(pick).filter(|_| pick == Pick::Newest);
            has_it.then(|| (newest, FixedState::default().hash_one((id, trial))))
        };
        self.ring.make_contiguous().sort_by_cached_key(|id| Reverse(rank(id)));
    }

    /// Brings a tenant that may start a message to the front of the ring.
    pub fn peek(&mut self, now: Time, pick: Pick) -> Option<Id> {
        while let Some(&Reverse((until, id))) = self.throttled.peek()
            && until <= now
        {
            self.throttled.pop();
            self.ring.push_back(id);
        }
        while let Some(&id) = self.ring.front() {
            let tenant = self.tenants.entry(id).or_default();
            if tenant.ready.len() == 0 || self.limits.concurrency.is_some_and(|most| tenant.running >= most) {
                tenant.is_queued = false;
            } else if tenant.allows_at(self.limits) <= now {
                return tenant.ready.peek(tenant.pick(pick, self.limits));
            } else {
                self.throttled.push(Reverse((tenant.allows_at(self.limits), id)));
            }
            self.ring.pop_front();
        }
        None
    }

    pub fn pop(&mut self, pick: Pick) -> Option<(Id, bool)> {
        let tenant = self.tenants.get_mut(self.ring.front()?)?;
        let (id, retry) = tenant.ready.pop(tenant.pick(pick, self.limits))?;
        tenant.last_was_retry = retry;
        self.ring.rotate_left(1);
        tenant.backlog.count_start();
        self.len -= 1;
        self.fresh -= usize::from(!retry);
        self.in_pace -= usize::from(!tenant.backlog.is_behind());
        Some((id, retry))
    }

    pub fn allows_at(&self, id: TenantId) -> Time {
        self.tenants.get(&id).map_or(Time(0), |tenant| tenant.allows_at(self.limits))
    }

    pub fn count_start(&mut self, now: Time, id: TenantId) {
        let tenant = self.tenants.entry(id).or_default();
        tenant.running += 1;
        if let Some(per_second) = self.limits.rate {
            tenant.paid_until = tenant.paid_until.max(now) + Duration::from_secs_f64(per_second.recip());
        }
    }

    pub fn count_end(&mut self, id: TenantId) {
        let tenant = self.tenants.entry(id).or_default();
        tenant.running -= 1;
        if tenant.ready.len() > 0 && !std::mem::replace(&mut tenant.is_queued, true) {
            self.ring.push_back(id);
        }
    }

    pub fn extract(&mut self, taken: &mut Vec<Id>, mut goes: impl FnMut(Id, bool) -> bool) {
        for tenant in self.tenants.values_mut() {
            tenant.ready.extract(taken, |id| goes(id, tenant.backlog.is_behind()));
        }
        self.recount();
    }

    /// Forgets the idle tenants, and takes out the surplus of those that are behind.
    pub fn review(&mut self, now: Time, review: Review, may_move: impl Fn(Id) -> bool) -> Vec<Id> {
        let (has_room, mut taken) = (self.tenants.len() <= MOST_REMEMBERED, Vec::new());
        self.behind.clear();
        self.tenants.retain(|&id, tenant| {
            // However few each has, thousands that wait for their rates would fill the read-ahead.
            let least = if tenant.allows_at(self.limits) > now { 0 } else { review.least };
            tenant.backlog.review(tenant.ready.len(), tenant.shelf.len(), Review { least, ..review });
            if tenant.backlog.is_behind() {
                self.behind.insert(id);
                let mut stay = tenant.ready.len() - tenant.backlog.surplus(tenant.ready.len());
                tenant.ready.extract(&mut taken, |id| super::isolation::is_past(&mut stay) && may_move(id));
            }
            let is_busy = tenant.ready.len() + tenant.running > 0 || tenant.is_queued || tenant.backlog.is_behind();
            is_busy || (has_room && now < tenant.paid_until)
        });
        self.recount();
        taken
    }

    fn recount(&mut self) {
        (self.len, self.fresh, self.in_pace) = (0, 0, 0);
        for Tenant { ready, backlog, .. } in self.tenants.values() {
            self.len += ready.len();
            self.fresh += ready.fresh();
            self.in_pace += if backlog.is_behind() { 0 } else { ready.len() };
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tenants.is_empty()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn fresh(&self) -> usize {
        self.fresh
    }

    pub fn in_pace(&self) -> usize {
        self.in_pace
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.throttled.peek().map(|&Reverse((until, _))| until)
    }
}
