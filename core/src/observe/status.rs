use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

/// Counts since a consumer started, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Deliveries from the broker, retries that waited there included.
    pub received: u64,
    /// Messages whose handler succeeded.
    pub succeeded: u64,
    /// Messages dropped because their id had already succeeded.
    pub duplicates: u64,
    /// Dead letters that the broker confirmed.
    pub dead_lettered: u64,
    /// Calls that returned an error, timed out or panicked.
    pub failed: u64,
    /// Retries scheduled after such a failure.
    pub retried: u64,
    /// Calls put off by `retry_after`, or behind a duplicate in progress.
    pub deferred: u64,
    /// Calls and copies abandoned by a stop, a rebalance or a lost connection. Their messages run again.
    pub cut_off: u64,
    /// Calls running now.
    pub running: usize,
    /// Messages that wait for their retry, in memory or parked.
    pub waiting: usize,
    /// All messages in memory.
    pub buffered: usize,
    /// Their size.
    pub buffered_bytes: usize,
    /// Messages whose body is only in the retry topic.
    pub parked: usize,
}

/// The state of a circuit breaker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BreakerState {
    /// Calls flow.
    #[default]
    Closed,
    /// The downstream is down, and consumption is paused.
    Open,
    /// One probe may run.
    HalfOpen,
}

/// Where a consumer is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Connecting, and creating what it needs.
    #[default]
    Starting,
    /// Consuming.
    Running,
    /// Finishing the calls in progress.
    Stopping,
    /// Ended.
    Stopped,
}

/// A snapshot of a consumer.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Where it is in its life.
    pub phase: Phase,
    /// Its downstream's breaker.
    pub breaker: BreakerState,
    /// What is wrong on the broker's side, by subject. Empty when all is well.
    pub problems: BTreeMap<&'static str, String>,
    /// Its counts.
    pub stats: Stats,
}

/// Reads a consumer's status from anywhere.
#[derive(Clone, Debug, Default)]
pub struct Monitor(pub(super) Arc<Mutex<Status>>);

impl Monitor {
    /// The status now.
    pub fn status(&self) -> Status {
        self.0.lock().clone()
    }

    pub(crate) fn update(&self, stats: Stats, breaker: BreakerState) {
        let mut status = self.0.lock();
        (status.stats, status.breaker) = (stats, breaker);
    }

    /// Moves on to a later phase, and says whether it did.
    pub(crate) fn enter(&self, phase: Phase) -> bool {
        let mut status = self.0.lock();
        let later = phase > status.phase;
        status.phase = status.phase.max(phase);
        later
    }
}
