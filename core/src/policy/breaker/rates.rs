use std::time::Duration;

use foldhash::HashSet;

use super::Signal;
use crate::Breaker;
use crate::policy::window::{Tally, Window};
use crate::time::Time;

/// The rates at which calls count as going badly.
#[derive(Clone, Copy, Debug)]
pub(super) struct Thresholds {
    failed: Option<f64>,
    slow: Option<f64>,
    slower_than: Option<Duration>,
}

impl Thresholds {
    pub fn of_window(settings: &Breaker) -> Self {
        Self { failed: settings.failure_rate, slow: settings.slow_call_rate, slower_than: settings.slower_than }
    }

    /// Probes can fail whatever opened the breaker.
    pub fn of_probes(settings: &Breaker) -> Self {
        Self { failed: settings.failure_rate.or(Some(0.5)), ..Self::of_window(settings) }
    }

    pub fn tally(&self, took: Duration, signal: Signal) -> Tally {
        Tally::of_one(signal.is_failure(), self.slower_than.is_some_and(|limit| took > limit))
    }

    pub fn are_met(&self, tally: Tally) -> bool {
        self.failed.is_some_and(|share| tally.failure_rate() >= share)
            || self.slow.is_some_and(|share| tally.slow_rate() >= share)
    }
}

/// The failure-rate and slow-call triggers, over the calls that vote.
#[derive(Debug)]
pub(super) struct Rates {
    thresholds: Thresholds,
    fewest_calls: u64,
    window: Window,
    running_voters: HashSet<Time>,
    /// Voters that failed since a call last succeeded.
    pub failed_in_a_row: u32,
}

impl Rates {
    pub fn new(settings: &Breaker) -> Self {
        Self {
            thresholds: Thresholds::of_window(settings),
            fewest_calls: settings.fewest_calls(),
            window: Window::new(settings.window()),
            running_voters: HashSet::default(),
            failed_in_a_row: 0,
        }
    }

    pub fn start_voter(&mut self, call: Time) {
        self.running_voters.insert(call);
    }

    /// Says whether the call was counted.
    pub fn count(&mut self, now: Time, call: Time, signal: Signal) -> bool {
        let counts = self.running_voters.remove(&call) && signal.is_telling();
        if counts {
            self.window.record(now, self.thresholds.tally(now.since(call), signal));
        }
        self.failed_in_a_row =
            if signal == Signal::Success { 0 } else { self.failed_in_a_row.saturating_add(counts.into()) };
        counts
    }

    /// The calls in the window, if there are enough to have rates.
    pub fn tally(&mut self, now: Time) -> Option<Tally> {
        Some(self.window.total(now)).filter(|tally| tally.calls >= self.fewest_calls)
    }

    pub fn are_too_high(&mut self, now: Time) -> bool {
        self.tally(now).is_some_and(|tally| self.thresholds.are_met(tally))
    }
}
