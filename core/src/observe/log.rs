use std::sync::Arc;
use std::time::Duration;

use super::BreakerState;
use crate::adapter::Record;
use crate::engine::Notice;
use crate::time::Time;

const LINES_PER_WINDOW: u32 = 10;
const WINDOW: Duration = Duration::from_secs(10);

/// Logs what happens to messages. Past a few lines they drop to debug level, so that an outage is no flood.
#[derive(Default)]
pub(crate) struct Log {
    retries: Allowance,
    detours: Allowance,
    dead_letters: Allowance,
}

#[derive(Default)]
struct Allowance {
    window_ends: Time,
    lines: u32,
}

impl Allowance {
    fn take(&mut self, now: Time, consumer: &str, what: &str) -> bool {
        if now >= self.window_ends {
            *self = Self { window_ends: now + WINDOW, lines: 0 };
        }
        self.lines = self.lines.saturating_add(1);
        if self.lines == LINES_PER_WINDOW + 1 {
            tracing::warn!(consumer, "many {what}; for up to {WINDOW:?} more of them are logged at debug level");
        }
        self.lines <= LINES_PER_WINDOW
    }
}

macro_rules! warn_or_debug {
    ($loud:expr, $($line:tt)+) => {
        if $loud { tracing::warn!($($line)+) } else { tracing::debug!($($line)+) }
    };
}

impl Log {
    pub fn notice(&mut self, now: Time, consumer: &str, routes: &[Arc<str>], notice: Notice<Arc<impl Record>>) {
        match notice {
            Notice::Retrying { record, attempt, delay, error } => warn_or_debug!(
                self.retries.take(now, consumer, "retries"),
                consumer, origin = %record.origin(), attempt, error, delay_ms = delay.as_millis(), "the call failed, and will be retried"
            ),
            Notice::DetourFailed { record, route, error } => warn_or_debug!(
                self.detours.take(now, consumer, "failures of fallbacks and hooks"),
                consumer, origin = %record.origin(), error, "{} failed", routes[route]
            ),
            Notice::DeadLettering { record, cause } => warn_or_debug!(
                self.dead_letters.take(now, consumer, "dead letters"),
                consumer, origin = %record.origin(), reason = %cause.reason, attempts = cause.attempts,
                error = cause.error, "sending a message to the dead letters"
            ),
            Notice::Crashes(crashes) => tracing::warn!(
                consumer,
                crashes,
                "the last owners of this work died; calls are slower for a while, to find any message that kills the process"
            ),
            Notice::Called { .. } | Notice::DeadLettered { .. } => {}
            Notice::CutOff { calls } => {
                tracing::warn!(consumer, calls, "cut off calls in progress; their messages will run again");
            }
        }
    }
}

pub(crate) fn breaker(downstream: &str, from: BreakerState, to: BreakerState) {
    match (from, to) {
        (BreakerState::Closed, _) => {
            tracing::warn!(downstream, "the breaker opened; consumption is paused until a probe succeeds");
        }
        (_, BreakerState::Closed) => tracing::info!(downstream, "the breaker closed; consumption resumes"),
        (_, BreakerState::HalfOpen) => tracing::debug!(downstream, "probing"),
        (_, BreakerState::Open) => tracing::debug!(downstream, "the probe failed"),
    }
}
