//! Overriding the breaker, and watching what it would do.

use std::time::Duration;

use super::run::Run;
use super::{Circuit, State};
use crate::BreakerMode;
use crate::policy::window::Tally;
use crate::time::Time;

impl Circuit {
    pub fn mode(&self) -> BreakerMode {
        self.settings.mode
    }

    pub fn set_mode(&mut self, now: Time, mode: BreakerMode) {
        if mode == self.settings.mode {
            return;
        }
        self.settings.mode = mode;
        if mode != BreakerMode::ForcedOpen {
            // As confirmed, so that its messages vote again: the downstream may still be down.
            self.outages.end(now, true);
        }
        self.enter_mode();
    }

    /// Starts afresh in the mode of the settings.
    pub(super) fn enter_mode(&mut self) {
        self.run = Run::new(self.failures());
        (self.wait, self.tripped) = (Duration::ZERO, false);
        self.empty_window();
        self.state = match self.settings.mode {
            BreakerMode::Normal => State::Closed,
            BreakerMode::Disabled | BreakerMode::MetricsOnly => State::Bypassed,
            BreakerMode::ForcedOpen => {
                self.outages.begin();
                State::Forced
            }
        };
    }

    pub fn counts_rejects(&self) -> bool {
        self.settings.count_rejects && self.settings.mode != BreakerMode::Disabled
    }

    /// The calls in the window, if one is kept and holds enough to have rates.
    pub fn tally(&mut self, now: Time) -> Option<Tally> {
        self.rates.as_mut()?.tally(now)
    }

    /// Whether a breaker that only measures has seen enough to open.
    pub fn would_open(&mut self, now: Time) -> bool {
        let Some(rates) = self.rates.as_mut() else { return false };
        let run = self.settings.consecutive_failures.unwrap_or(self.settings.failures);
        self.settings.mode == BreakerMode::MetricsOnly && (rates.failed_in_a_row >= run || rates.are_too_high(now))
    }
}
