mod gate;
mod shared;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Deserialize;

pub(crate) use gate::{Gate, Member};
pub(crate) use shared::Seat;
use shared::Shared;

use crate::settings::{check_duration, check_range};
use crate::{Breaker, Error};

/// Something that handlers call, with its bulkhead and its circuit breaker.
///
/// Consumers that are given clones of one `Downstream` share its limits, take turns at them, and pause together.
/// Set it up before cloning it: each setter makes a separate downstream.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { concurrency = 64, timeout = \"30s\" }")]
pub struct Downstream {
    #[serde(skip)]
    pub(crate) name: String,
    pub(crate) concurrency: usize,
    #[serde(with = "humantime_serde")]
    pub(crate) timeout: Duration,
    rate: Option<f64>,
    breaker: Breaker,
    #[serde(skip)]
    shared: Arc<OnceLock<Arc<Shared>>>,
}

impl Default for Downstream {
    fn default() -> Self {
        Self::new("")
    }
}

impl Downstream {
    /// 64 calls at once, a 30 s timeout, no rate limit and the default [`Breaker`].
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            concurrency: 64,
            timeout: Duration::from_secs(30),
            rate: None,
            breaker: Breaker::default(),
            shared: Arc::default(),
        }
    }

    /// The name in logs and metrics, for a downstream that was read from a config file.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), shared: Arc::default(), ..self }
    }

    /// The most calls that run at once. Other messages wait, which is never a failure.
    #[must_use]
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, shared: Arc::default(), ..self }
    }

    /// How long a call may take. It is then dropped and retried, though what it had sent may still take effect.
    /// A handler that blocks its thread cannot be dropped.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, shared: Arc::default(), ..self }
    }

    /// The most calls that start per second, evenly spaced. Retries and probes count.
    #[must_use]
    pub fn rate(self, per_second: f64) -> Self {
        Self { rate: Some(per_second), shared: Arc::default(), ..self }
    }

    /// When the downstream counts as down.
    #[must_use]
    pub fn breaker(self, breaker: Breaker) -> Self {
        Self { breaker, shared: Arc::default(), ..self }
    }

    /// Checks the settings, as starting a consumer does.
    pub fn validate(&self) -> Result<(), Error> {
        check_range("concurrency", self.concurrency, 1..=1_000_000)?;
        check_duration("timeout", self.timeout)?;
        self.rate.map_or(Ok(()), |rate| check_range("rate", rate, 0.0001..=10_000_000.0))?;
        self.breaker.validate()
    }

    pub(crate) fn for_fallback(&self, name: String) -> Self {
        Self::new(name).concurrency(self.concurrency).timeout(self.timeout)
    }

    pub(crate) fn longest_timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn join(&self, waker: std::task::Waker) -> Seat {
        self.shared.get_or_init(|| Arc::new(Shared::new(self))).join(waker)
    }
}
