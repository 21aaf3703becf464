use super::rates::Thresholds;
use super::{Admits, Signal};
use crate::Breaker;
use crate::policy::window::Tally;
use crate::time::Time;

/// What a round of probes has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    /// With the newest probe that succeeded.
    Up(Time),
    Down,
}

/// The probes of one half-open spell.
///
/// Only untried messages are counted together, so that the retries of bad ones cannot outvote the healthy. When there
/// is none, one message of any kind goes alone.
#[derive(Debug)]
pub(super) struct Round {
    permits: u64,
    thresholds: Thresholds,
    takes_any_message: bool,
    running: Vec<Time>,
    tally: Tally,
    newest_success: Option<Time>,
}

impl Round {
    pub fn new(settings: &Breaker, takes_any_message: bool) -> Self {
        Self {
            permits: settings.probes.into(),
            thresholds: Thresholds::of_probes(settings),
            takes_any_message,
            running: Vec::new(),
            tally: Tally::default(),
            newest_success: None,
        }
    }

    pub fn admits(&self) -> Admits {
        match self.takes_any_message {
            true if self.running.is_empty() => Admits::Probe,
            false if self.tally.calls + (self.running.len() as u64) < self.permits => Admits::Canary,
            _ => Admits::Nothing,
        }
    }

    pub fn takes_any_message(&self) -> bool {
        self.takes_any_message
    }

    pub fn start(&mut self, call: Time) {
        self.running.push(call);
    }

    pub fn has(&self, call: Time) -> bool {
        self.running.contains(&call)
    }

    pub fn finish(&mut self, now: Time, call: Time, signal: Signal) -> Option<Finding> {
        self.running.retain(|&probe| probe != call);
        if !signal.is_telling() {
            return None;
        }
        self.tally.add(self.thresholds.tally(now.since(call), signal));
        if signal == Signal::Success {
            self.newest_success = self.newest_success.max(Some(call));
        }
        let failed_alone = std::mem::take(&mut self.takes_any_message) && signal.is_failure();
        (failed_alone || self.tally.calls >= self.permits).then(|| self.finding())
    }

    /// No untried message is left, so the probes so far must decide.
    pub fn run_dry(&mut self) -> Option<Finding> {
        self.takes_any_message = self.tally.calls == 0;
        (!self.takes_any_message).then(|| self.finding())
    }

    fn finding(&self) -> Finding {
        self.newest_success.filter(|_| !self.thresholds.are_met(self.tally)).map_or(Finding::Down, Finding::Up)
    }
}
