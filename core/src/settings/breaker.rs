use std::time::Duration;

use serde::Deserialize;

use super::{check_cap, check_duration, check_range};
use crate::policy::window::Span;
use crate::{BreakerMode, Error};

const MAX_CALLS: u32 = 1_000_000;

/// When a downstream counts as down, and how often it is probed.
///
/// The breaker opens when 25 different messages fail in a row. It also opens when 5 have, or one was
/// [unavailable](crate::Failure::unavailable), and a second passes without a success. It then probes after 1 s, and
/// doubles the wait up to 10 s.
///
/// Before it opens it tries one message that has never failed. If that succeeds, the failures were the messages' own,
/// and longer runs of errors are let through until they have passed.
///
/// [`consecutive_failures`](Self::consecutive_failures), [`failure_rate`](Self::failure_rate) and
/// [`slow_call_rate`](Self::slow_call_rate) replace the run of 25, and the first to be met opens it at once. The rule
/// of 5 failures and a quiet second stays, for outages that meet too few messages to set them off. Only a message's
/// first call counts toward any of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { open_for = \"1s\", max_open_for = \"10s\" }")]
pub struct Breaker {
    pub(crate) failures: u32,
    #[serde(with = "humantime_serde")]
    pub(crate) open_for: Duration,
    #[serde(with = "humantime_serde")]
    max_open_for: Option<Duration>,
    pub(crate) open_multiplier: f64,
    pub(crate) consecutive_failures: Option<u32>,
    pub(crate) failure_rate: Option<f64>,
    pub(crate) slow_call_rate: Option<f64>,
    #[serde(with = "humantime_serde")]
    pub(crate) slower_than: Option<Duration>,
    window_calls: Option<u32>,
    #[serde(with = "humantime_serde")]
    window_time: Option<Duration>,
    min_calls: Option<u32>,
    pub(crate) probes: u32,
    pub(crate) ramp: bool,
    ramp_from: Option<usize>,
    pub(crate) count_rejects: bool,
    pub(crate) mode: BreakerMode,
}

impl Default for Breaker {
    fn default() -> Self {
        Self {
            failures: 5,
            open_for: Duration::from_secs(1),
            max_open_for: None,
            open_multiplier: 2.0,
            consecutive_failures: None,
            failure_rate: None,
            slow_call_rate: None,
            slower_than: None,
            window_calls: None,
            window_time: None,
            min_calls: None,
            probes: 1,
            ramp: true,
            ramp_from: None,
            count_rejects: false,
            mode: BreakerMode::Normal,
        }
    }
}

impl Breaker {
    /// How many different messages must fail in a row to be an outage; five times as many open the breaker at once.
    /// Fewer spot an outage on a quieter queue, but take a few bad messages for one.
    #[must_use]
    pub fn failures(self, failures: u32) -> Self {
        Self { failures, ..self }
    }

    /// The wait before the first probe.
    #[must_use]
    pub fn open_for(self, open_for: Duration) -> Self {
        Self { open_for, ..self }
    }

    /// The longest wait between probes, and so the longest that a recovery goes unnoticed.
    #[must_use]
    pub fn max_open_for(self, max_open_for: Duration) -> Self {
        Self { max_open_for: Some(max_open_for), ..self }
    }

    /// What each failed probe multiplies the wait by; 2 by default, and 1 keeps it fixed.
    #[must_use]
    pub fn open_multiplier(self, open_multiplier: f64) -> Self {
        Self { open_multiplier, ..self }
    }

    /// Opens at once when this many different messages fail in a row.
    #[must_use]
    pub fn consecutive_failures(self, failures: u32) -> Self {
        Self { consecutive_failures: Some(failures), ..self }
    }

    /// Opens when this share of the calls in the window, or more, failed: 0.5 is half. Unlike the default, it pauses
    /// healthy messages too when many others are bad.
    #[must_use]
    pub fn failure_rate(self, share: f64) -> Self {
        Self { failure_rate: Some(share), ..self }
    }

    /// Opens when this share of the calls in the window, or more, took longer than `slower_than`, failed or not.
    #[must_use]
    pub fn slow_call_rate(self, share: f64, slower_than: Duration) -> Self {
        Self { slow_call_rate: Some(share), slower_than: Some(slower_than), ..self }
    }

    /// Takes the rates over this many of the latest calls; 100 by default.
    #[must_use]
    pub fn window_calls(self, calls: u32) -> Self {
        Self { window_calls: Some(calls), ..self }
    }

    /// Takes the rates over this much time instead.
    #[must_use]
    pub fn window_time(self, time: Duration) -> Self {
        Self { window_time: Some(time), ..self }
    }

    /// How many calls the window must hold to have rates; 20 by default, and never more than `window_calls`.
    #[must_use]
    pub fn min_calls(self, calls: u32) -> Self {
        Self { min_calls: Some(calls), ..self }
    }

    /// How many untried messages decide whether to close; 1 by default. It closes if their rates are below the
    /// thresholds, or without a `failure_rate` if fewer than half fail. With fewer messages in hand, those decide.
    #[must_use]
    pub fn probes(self, probes: u32) -> Self {
        Self { probes, ..self }
    }

    /// Whether concurrency ramps up after closing, as it does by default, or returns at once.
    #[must_use]
    pub fn ramp(self, ramp: bool) -> Self {
        Self { ramp, ..self }
    }

    /// How many calls at once a ramp starts with; 4 by default. It doubles with each round.
    #[must_use]
    pub fn ramp_from(self, calls: usize) -> Self {
        Self { ramp_from: Some(calls), ..self }
    }

    /// Counts rejected and malformed messages as failures, so that a deploy that rejects everything opens the breaker
    /// instead of emptying the source into the dead letters.
    #[must_use]
    pub fn count_rejects(self, count_rejects: bool) -> Self {
        Self { count_rejects, ..self }
    }

    /// The mode to start in.
    #[must_use]
    pub fn mode(self, mode: BreakerMode) -> Self {
        Self { mode, ..self }
    }

    pub(crate) fn has_rates(&self) -> bool {
        self.failure_rate.is_some() || self.slow_call_rate.is_some()
    }

    pub(crate) fn window(&self) -> Span {
        self.window_time.map_or(Span::Calls(self.window_calls.unwrap_or(100).into()), Span::Time)
    }

    pub(crate) fn fewest_calls(&self) -> u64 {
        let wanted = self.min_calls.unwrap_or(20).into();
        match self.window() {
            Span::Calls(size) => size.min(wanted),
            Span::Time(_) => wanted,
        }
    }

    pub(crate) fn ramp_start(&self) -> usize {
        self.ramp_from.unwrap_or(4)
    }

    pub(crate) fn cap(&self) -> Duration {
        self.max_open_for.unwrap_or(self.open_for.max(Duration::from_secs(10)))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("breaker.failures", self.failures, 1..=1000)?;
        check_duration("breaker.open_for", self.open_for)?;
        check_cap("breaker.max_open_for", self.max_open_for, self.open_for)?;
        check_range("breaker.open_multiplier", self.open_multiplier, 1.0..=1000.0)?;
        check_range("breaker.probes", self.probes, 1..=1000)?;
        check_range("breaker.ramp_from", self.ramp_start(), 1..=1_000_000)?;
        let counts = [
            ("breaker.consecutive_failures", self.consecutive_failures, 1000),
            ("breaker.window_calls", self.window_calls, MAX_CALLS),
            ("breaker.min_calls", self.min_calls, MAX_CALLS),
        ];
        for (key, count, most) in counts {
            count.map_or(Ok(()), |count| check_range(key, count, 1..=most))?;
        }
        for (key, share) in
            [("breaker.failure_rate", self.failure_rate), ("breaker.slow_call_rate", self.slow_call_rate)]
        {
            share.map_or(Ok(()), |share| check_range(key, share, 0.001..=1.0))?;
        }
        for (key, time) in [("breaker.slower_than", self.slower_than), ("breaker.window_time", self.window_time)] {
            time.map_or(Ok(()), |time| check_duration(key, time))?;
        }
        self.conflict().map_or(Ok(()), |(key, problem)| Err(Error::setting(format!("breaker.{key}"), problem)))
    }

    /// A key that contradicts another, or does nothing without one.
    fn conflict(&self) -> Option<(&'static str, &'static str)> {
        const NEEDS_RATE: &str = "has no effect without a rate; add `failure_rate` or `slow_call_rate`, or remove it";
        Some(match self {
            Self { window_calls: Some(_), window_time: Some(_), .. } => {
                ("window_time", "conflicts with `window_calls`; keep one of them")
            }
            Self { slow_call_rate: Some(_), slower_than: None, .. } => {
                ("slower_than", "is missing; add the duration above which `slow_call_rate` counts a call as slow")
            }
            Self { slow_call_rate: None, slower_than: Some(_), .. } => {
                ("slower_than", "has no effect alone; add `slow_call_rate`, or remove it")
            }
            Self { ramp: false, ramp_from: Some(_), .. } => {
                ("ramp_from", "conflicts with `ramp = false`; keep one of them")
            }
            _ if self.has_rates() => return None,
            Self { window_calls: Some(_), .. } => ("window_calls", NEEDS_RATE),
            Self { window_time: Some(_), .. } => ("window_time", NEEDS_RATE),
            Self { min_calls: Some(_), .. } => ("min_calls", NEEDS_RATE),
            _ => return None,
        })
    }
}
