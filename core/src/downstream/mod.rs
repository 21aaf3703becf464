mod control;
mod gate;
mod health_check;
mod shared;
mod status;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Deserialize;

pub(crate) use gate::{Gate, Member};
use health_check::HealthCheck;
pub(crate) use shared::Seat;
use shared::Shared;
pub use status::DownstreamStatus;

use crate::settings::{check_duration, check_range};
use crate::{AdaptiveConcurrency, AdaptiveTimeout, Breaker, BreakerMode, Error, Failure};

/// Something that handlers call, with its bulkhead and its circuit breaker.
///
/// Consumers that are given clones of one `Downstream` share its limits, take turns at them, and pause together.
/// Set it up before cloning it: each builder method makes a separate downstream. The `set_` methods change it for
/// all of its clones, running or not.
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
    adaptive_concurrency: Option<AdaptiveConcurrency>,
    adaptive_timeout: Option<AdaptiveTimeout>,
    #[serde(skip)]
    health_check: Option<HealthCheck>,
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
            adaptive_concurrency: None,
            adaptive_timeout: None,
            health_check: None,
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

    /// Finds the downstream's capacity, with [`concurrency`](Self::concurrency) as the ceiling.
    #[must_use]
    pub fn adaptive_concurrency(self, adaptive: AdaptiveConcurrency) -> Self {
        Self { adaptive_concurrency: Some(adaptive), shared: Arc::default(), ..self }
    }

    /// Follows the downstream's latency, with [`timeout`](Self::timeout) as the ceiling.
    #[must_use]
    pub fn adaptive_timeout(self, adaptive: AdaptiveTimeout) -> Self {
        Self { adaptive_timeout: Some(adaptive), shared: Arc::default(), ..self }
    }

    /// Asks this, while the breaker is open, instead of probing with messages. An error, a panic or the timeout keeps
    /// it open. Once the check passes, a message must still succeed to close it, since a check can be wrong.
    #[must_use]
    pub fn health_check<F, Fut>(self, check: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self { health_check: Some(HealthCheck::new(check)), shared: Arc::default(), ..self }
    }

    /// Checks the settings, as starting a consumer does.
    pub fn validate(&self) -> Result<(), Error> {
        self.check_concurrency(self.concurrency)?;
        self.check_timeout(self.timeout)?;
        check_rate(self.rate)?;
        self.breaker.validate()
    }

    fn check_concurrency(&self, concurrency: usize) -> Result<(), Error> {
        check_range("concurrency", concurrency, 1..=1_000_000)?;
        self.adaptive_concurrency.map_or(Ok(()), |adaptive| adaptive.validate(concurrency))
    }

    fn check_timeout(&self, timeout: Duration) -> Result<(), Error> {
        check_duration("timeout", timeout)?;
        self.adaptive_timeout.map_or(Ok(()), |adaptive| adaptive.validate(timeout))
    }

    /// A separate downstream with the concurrency and the longest timeout that this one starts with.
    pub(crate) fn for_fallback(&self, name: String) -> Self {
        Self::new(name).concurrency(self.concurrency).timeout(self.longest_timeout())
    }

    /// A separate downstream whose breaker is disabled.
    pub(crate) fn without_breaker(self) -> Self {
        self.breaker(Breaker::default().mode(BreakerMode::Disabled))
    }

    /// The timeout that it starts with, or the ceiling if it adapts. The gate knows of later changes.
    pub(crate) fn longest_timeout(&self) -> Duration {
        self.timeout
    }

    pub(crate) fn join(&self, waker: std::task::Waker) -> Seat {
        self.shared().join(waker)
    }

    fn shared(&self) -> &Arc<Shared> {
        self.shared.get_or_init(|| Arc::new(Shared::new(self)))
    }
}

fn check_rate(rate: Option<f64>) -> Result<(), Error> {
    rate.map_or(Ok(()), |rate| check_range("rate", rate, 0.0001..=10_000_000.0))
}
