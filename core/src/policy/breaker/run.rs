use std::time::Duration;

use super::Signal;
use super::streak::Streak;
use super::tolerance::Tolerance;
use crate::time::Time;

/// A run this many times the configured length needs no quiet second.
const LONG_RUN: usize = 5;

/// The default trigger: the failures since the last success, and whether they look like an outage.
#[derive(Debug, Default)]
pub(super) struct Run {
    /// How many messages make a run.
    length: usize,
    pub streak: Streak,
    pub tolerance: Tolerance,
    pub first_vote: Time,
    pub last_vote: Time,
    /// The newest call that voted. A later one that succeeds is as good as a probe.
    pub end: Time,
    last_success: Time,
    last_unavailable: Time,
    /// Plain errors that voted since the last success.
    errors: usize,
}

impl Run {
    pub fn new(length: usize) -> Self {
        Self { length, ..Self::default() }
    }

    /// Says whether the call cast a vote for an outage.
    pub fn count(&mut self, now: Time, call: Time, signal: Signal) -> bool {
        match signal {
            Signal::Success => self.succeed(now, call),
            Signal::Neutral | Signal::SlowDown(_) => self.streak.withdraw(call),
            Signal::Failure | Signal::LoneFailure if self.streak.contains(call) => {
                self.errors = self.errors.saturating_add(1);
                self.vote(now, call);
                return true;
            }
            Signal::Unavailable if call > self.last_success => {
                self.last_unavailable = self.last_unavailable.max(call);
                self.vote(now, call);
                return true;
            }
            Signal::Failure | Signal::LoneFailure | Signal::Unavailable => {}
        }
        false
    }

    fn succeed(&mut self, now: Time, call: Time) {
        if call > self.last_success {
            (self.last_success, self.errors) = (call, 0);
        }
        self.tolerance.count_success();
        self.streak.succeed(call);
        self.first_vote = now;
    }

    fn vote(&mut self, now: Time, call: Time) {
        if self.streak.failed() == 0 {
            self.first_vote = now;
        }
        self.last_vote = now;
        self.end = self.end.max(call);
        self.streak.fail(call);
    }

    /// A trial has succeeded.
    pub fn recover(&mut self, call: Time) {
        (self.streak, self.errors) = (Streak::default(), 0);
        self.last_success = self.last_success.max(call);
        self.tolerance.raise();
    }

    /// Forgets that the downstream said it was unavailable.
    pub fn forget_unavailable(&mut self) {
        if self.said_unavailable() {
            self.streak = Streak::default();
        }
        self.last_unavailable = Time(0);
    }

    fn said_unavailable(&self) -> bool {
        self.last_unavailable > self.last_success
    }

    fn leniency(&self) -> u32 {
        if self.said_unavailable() { 1 } else { self.tolerance.factor() }
    }

    /// Whether the run around this failed call is long enough to act on at once.
    pub fn is_long(&self, call: Time) -> bool {
        self.streak.run_around(call) >= self.length * LONG_RUN * self.leniency() as usize
    }

    pub fn suspects_outage(&self) -> bool {
        self.streak.failed() >= self.length || self.said_unavailable()
    }

    /// Whether so few messages have had plain errors that they may all be bad.
    pub fn has_few_errors(&self) -> bool {
        self.errors < self.length
    }

    /// How long a short run must stand, if that is usually `quiet`.
    pub fn stretch(&self, quiet: Duration) -> Duration {
        quiet * self.leniency()
    }
}
