//! What the breaker knows that bears on blaming a message.

use std::time::Duration;

use super::{Circuit, State};
use crate::time::Time;

/// How long a last attempt waits for a verdict after the newest sign of an outage.
const GRACE: Duration = Duration::from_secs(3);
/// How long a run of failures may yet be an outage when it holds up the messages that would tell.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

impl Circuit {
    /// A message that failed at this time has now succeeded.
    pub fn confirm(&mut self, failed: Time) {
        if self.outages.confirm(failed) {
            self.run.tolerance = Default::default();
        }
    }

    pub fn slowest_success(&self) -> Option<Duration> {
        self.slowest_success
    }

    /// How many messages make a run.
    pub fn failures(&self) -> usize {
        self.settings.failures as usize
    }

    pub fn suspects_outage(&self) -> bool {
        self.run.suspects_outage()
    }

    /// One message that fails alone is no sign of an outage, and gets its attempts and no more.
    pub fn several_fail(&self) -> bool {
        self.run.streak.failed() > 1
    }

    /// Whether a message has lately begun to fail, with no success since.
    pub fn is_undecided(&self, now: Time) -> bool {
        self.run.streak.failed() > 0 && now < self.run.last_vote + PATIENCE
    }

    /// Whether this call may have met an outage that ended before the breaker opened.
    pub fn recovered_since(&self, call: Time) -> bool {
        call < self.recovered
    }

    /// When a failure that has no verdict may be put down to its message; `None` while an outage is suspected.
    /// A voter that runs, or waits for the slot of a call that hangs, is given time to bring a verdict.
    pub fn grace_ends(&self, failed: Time, voters_wait: bool) -> Option<Time> {
        match self.state {
            State::Bypassed => Some(failed + GRACE),
            State::Closed if !self.suspects_outage() => {
                let undecided = voters_wait || self.run.streak.has_running();
                let undecided_calls = if undecided { self.timeout * 2 + PATIENCE } else { Duration::ZERO };
                Some(failed.max(self.run.last_vote) + GRACE + undecided_calls)
            }
            _ => None,
        }
    }
}
