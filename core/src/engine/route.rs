//! What the engine keeps for each handler.

use std::collections::VecDeque;
use std::time::Duration;

use super::Id;
use super::line::Line;
use super::ready::{Pick, Ready};
use super::shelf::Shelf;
use super::tenants::{TenantId, Turns};
use crate::downstream::Member;
use crate::policy::backlog::Backlog;
use crate::policy::breaker::Admits;
use crate::policy::budget::Budget;
use crate::settings::TenantLimits;
use crate::time::Time;
use crate::{Batch, BreakerState, Retry};

/// A route's position in the rules. The main ones come first.
pub(crate) type RouteId = usize;

/// Where a message belongs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    pub route: RouteId,
    pub tenant: TenantId,
}

/// Fallbacks and the hook are run as routes too, which messages visit on a detour from their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Main,
    /// Disposes of the messages that no main route takes.
    Unrouted,
    Fallback {
        while_open: bool,
    },
    Hook,
}

pub(crate) struct RouteRules {
    pub role: Role,
    /// Its position among the gates that each turn is given.
    pub gate: usize,
    pub member: Member,
    pub retry: Retry,
    pub batch: Option<Batch>,
    /// A bound on its calls beside the gate's.
    pub max_calls: usize,
    pub tenants: Option<TenantLimits>,
    /// The next stop for a message that it gives up on.
    pub next: Option<RouteId>,
}

/// What a route has done, and holds now.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RouteCounts {
    pub breaker: BreakerState,
    pub is_paused: bool,
    pub succeeded: u64,
    pub degraded: u64,
    pub failed: u64,
    pub running: usize,
    pub set_aside: usize,
}

pub(super) struct Route {
    pub rules: RouteRules,
    pub max_attempts: u32,
    pub line: Line,
    pub backlog: Backlog,
    pub shelf: Shelf,
    pub budget: Option<Budget>,
    /// Retries that wait for the budget.
    pub postponed: Shelf,
    /// Messages whose last attempt failed, oldest first.
    pub accused: VecDeque<Id>,
    pub counts: RouteCounts,
    pub running_retries: usize,
    pub last_was_retry: bool,
    /// Its messages are being worked off, by its handler or by a fallback.
    pub is_flowing: bool,
    /// How many messages it may have in calls at once, by its gate's limit now.
    pub width: usize,
    /// The probe that was last looked for, and how many more messages that look may take from the source.
    pub look: (Time, usize),
    /// A message that never failed is wanted for the next probe, even if the route has enough in hand.
    pub wants_probe: bool,
    /// The breaker wants a canary, and the newest message that was set aside has been drawn for it.
    pub drew_canary: bool,
    /// How many canaries and probes it has sent since calls last flowed.
    pub trials: usize,
    /// Its messages that are in line for its fallbacks and hook.
    pub detoured: usize,
    /// Its messages that are due too soon to be parked, and how many stop it from starting more calls.
    pub short_waits: usize,
    pub most_short_waits: usize,
    /// The timeout of the calls that wait for their marks.
    pub marked_timeout: Duration,
    /// When a batch has gathered for long enough, or the budget allows a retry.
    pub wake: Option<Time>,
}

impl Route {
    pub fn new(now: Time, rules: RouteRules) -> Self {
        let by_tenant = |limits| Line::Tenants(Box::new(Turns::new(limits)));
        Self {
            max_attempts: rules.retry.max_attempts(),
            line: rules.tenants.map_or_else(|| Line::Single(Ready::default()), by_tenant),
            backlog: Backlog::default(),
            shelf: Shelf::default(),
            budget: rules.retry.budget.map(|settings| Budget::new(settings, now)),
            postponed: Shelf::default(),
            accused: VecDeque::new(),
            counts: RouteCounts::default(),
            running_retries: 0,
            last_was_retry: false,
            is_flowing: true,
            width: 1,
            look: (Time(0), 0),
            wants_probe: false,
            drew_canary: false,
            trials: 0,
            detoured: 0,
            short_waits: 0,
            most_short_waits: usize::MAX,
            marked_timeout: Duration::ZERO,
            wake: None,
            rules,
        }
    }

    pub fn batch_size(&self) -> usize {
        self.rules.batch.map_or(1, |batch| batch.size)
    }

    /// The runnable messages that are its own backlog, and not that of a tenant's limit.
    pub fn in_hand(&self) -> usize {
        self.shelf.loading + self.detoured + if self.is_flowing { self.line.in_pace() } else { self.line.len() }
    }

    /// Whether it could use more messages than it has.
    pub fn wants_more(&self) -> bool {
        self.is_flowing && self.in_hand() + self.shelf.waiting() < self.backlog.keep()
    }

    /// Which message to try, if the breaker wants a canary or a probe. The newest is the least like those that failed,
    /// but may be bad every time: under key order, the healthy keys may each have an older message in hand already.
    pub fn next_trial(&mut self, admits: Admits) -> Option<Pick> {
        match (admits, self.trials % 4) {
            (Admits::Any, _) => {
                self.trials = 0;
                None
            }
            (Admits::Nothing, _) => None,
            (_, 2) => Some(Pick::Fresh),
            (Admits::Probe, 3) => Some(Pick::Retry),
            _ => Some(Pick::Newest),
        }
    }

    pub fn wake_by(&mut self, at: Time) {
        self.wake = Some(self.wake.map_or(at, |wake| wake.min(at)));
    }
}
