//! What the engine wants done, and what it has to tell.

use std::sync::Arc;
use std::time::Duration;

use super::route::Role;
use super::setbacks::claim_wait;
use super::{Engine, Id, Outcome, RouteId};
use crate::CallResult;
use crate::adapter::{Cause, Command};
use crate::time::Time;

/// The driver empties it after each turn.
pub(crate) struct Actions<T> {
    /// By route.
    pub jobs: Vec<Vec<Job<T>>>,
    pub cancels: Vec<(RouteId, Id)>,
    pub commands: Vec<Command<T>>,
    pub notices: Vec<Notice<T>>,
}

/// A call to start.
pub(crate) struct Job<T> {
    pub id: Id,
    pub record: T,
    pub attempt: u32,
    pub timeout: Duration,
    /// Why its own route gave up on it.
    pub cause: Option<Arc<Cause>>,
    /// How many of the jobs that follow it share its call.
    pub more: u32,
}

/// Something worth a line in the log, or an event.
pub(crate) enum Notice<T> {
    Retrying { record: T, attempt: u32, delay: Duration, error: String },
    DetourFailed { record: T, route: RouteId, error: String },
    DeadLettering { record: T, cause: Cause },
    Crashes(u32),
    CutOff { calls: usize },
    // These two are given only while the engine `reports`.
    Called { record: T, route: RouteId, attempt: u32, took: Duration, result: CallResult },
    DeadLettered { record: T, cause: Arc<Cause> },
}

impl<T> Actions<T> {
    pub(super) fn new(routes: usize) -> Self {
        let jobs = (0..routes).map(|_| Vec::new()).collect();
        Self { jobs, cancels: Vec::new(), commands: Vec::new(), notices: Vec::new() }
    }
}

impl<T> Job<T> {
    #[inline]
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Job<U> {
        let Self { id, record, attempt, timeout, cause, more } = self;
        Job { id, record: convert(record), attempt, timeout, cause, more }
    }
}

impl<T: Clone> Engine<T> {
    pub(super) fn report_call(&mut self, now: Time, id: Id, outcome: &Outcome, call: Time) {
        let slot = &self.slots[id];
        let result = match (self.routes[slot.route].rules.role, outcome.clone()) {
            (Role::Hook, _) => return,
            (Role::Fallback { .. }, Outcome::Succeeded) => CallResult::Degraded,
            (_, Outcome::Succeeded) => CallResult::Succeeded,
            (_, Outcome::Duplicate) => CallResult::Duplicate,
            (_, Outcome::Skipped) => CallResult::Skipped,
            (_, Outcome::Deferred(delay) | Outcome::Throttled(delay)) => CallResult::Deferred(delay),
            (_, Outcome::Unclaimed { is_store_down }) => CallResult::Deferred(claim_wait(is_store_down)),
            (_, Outcome::Failed { error, .. }) => CallResult::Failed(error),
            (_, Outcome::Refused { error, .. }) => CallResult::Rejected(error),
            (_, Outcome::Split { error, .. }) => CallResult::BatchFailed(error),
            (_, Outcome::Cancelled) => CallResult::CutOff,
        };
        let (record, route, attempt) = (slot.record.clone(), slot.route, self.attempt(id));
        self.actions.notices.push(Notice::Called { record, route, attempt, took: now.since(call), result });
    }
}
