use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::{BreakerMode, BreakerState};

/// A snapshot of a downstream. Durations serialize as text such as `"1s 500ms"`, and times as RFC 3339.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DownstreamStatus {
    /// The breaker's state.
    pub breaker: BreakerState,
    /// Whether the breaker decides for itself.
    pub mode: BreakerMode,
    /// In metrics-only mode: a rate is at its threshold, or a run of messages has failed.
    pub would_open: bool,
    /// The share of the window's calls that failed. `None` if no window is kept, or it holds too few.
    pub failure_rate: Option<f64>,
    /// The share that were slow.
    pub slow_call_rate: Option<f64>,
    /// The concurrency that was set.
    pub concurrency: usize,
    /// The most calls that may run at once, ramp-up aside. It is below `concurrency` only if it adapts.
    pub limit: usize,
    /// Calls running now, over all consumers.
    pub running: usize,
    /// How long a call that starts now may take.
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    /// The most calls that start per second.
    pub rate: Option<f64>,
    /// The end of a pause that the downstream asked for, while it lasts.
    #[serde(with = "humantime_serde")]
    pub throttled_until: Option<SystemTime>,
}
