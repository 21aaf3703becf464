use std::time::Duration;

use crate::Breaker;
use crate::time::Time;

/// The longest pause that a downstream can ask for at once.
pub(crate) const MAX_PAUSE: Duration = Duration::from_secs(3600);

/// Stops calls when the downstream asks, and brings them back gently after that or after an outage.
#[derive(Debug)]
pub(crate) struct Pace {
    ramp_start: usize,
    ramps_after_outage: bool,
    /// Calls allowed at once. Each that ends allows one more, so it doubles per round.
    pub allowed: usize,
    pub paused_until: Time,
}

impl Pace {
    pub fn new(settings: &Breaker) -> Self {
        let (ramp_start, ramps_after_outage) = (settings.ramp_start(), settings.ramp);
        Self { ramp_start, ramps_after_outage, allowed: usize::MAX, paused_until: Time(0) }
    }

    pub fn pause(&mut self, now: Time, pause: Duration) {
        self.paused_until = self.paused_until.max(now + pause.min(MAX_PAUSE));
        self.allowed = self.ramp_start;
    }

    pub fn note_outage(&mut self) {
        if self.ramps_after_outage {
            self.allowed = self.ramp_start;
        }
    }

    /// A call from before the pause says nothing of what the downstream can take after it.
    pub fn finish(&mut self, call: Time) {
        self.allowed = self.allowed.saturating_add(usize::from(call >= self.paused_until));
    }
}
