use std::time::Duration;

use serde::Deserialize;

use super::{check_cap, check_duration, check_range};
use crate::Error;

/// How often, and how soon, a failed message is tried again.
///
/// The default is 10 attempts, with delays that start at 1 s and double up to 5 minutes, each moved by up to ±25%.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { attempts = 10, delay = \"1s\" }")]
pub struct Retry {
    pub(crate) attempts: u32,
    #[serde(with = "humantime_serde")]
    pub(crate) delay: Duration,
    #[serde(with = "humantime_serde")]
    max_delay: Option<Duration>,
    pub(crate) multiplier: f64,
    pub(crate) jitter: f64,
}

impl Default for Retry {
    fn default() -> Self {
        Self::exponential(Duration::from_secs(1))
    }
}

impl Retry {
    /// Delays that start at `delay` and double.
    pub fn exponential(delay: Duration) -> Self {
        Self { attempts: 10, delay, max_delay: None, multiplier: 2.0, jitter: 0.25 }
    }

    /// Calls before the message is dead-lettered, counting the first.
    #[must_use]
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }

    /// The longest delay. The default is 5 minutes, or the first delay if that is longer.
    #[must_use]
    pub fn max_delay(self, max_delay: Duration) -> Self {
        Self { max_delay: Some(max_delay), ..self }
    }

    /// How many times longer each delay is than the last. 1 gives a fixed delay.
    #[must_use]
    pub fn multiplier(self, multiplier: f64) -> Self {
        Self { multiplier, ..self }
    }

    /// The share by which a delay is moved at random, from 0 to 1. Without it, what failed together retries together.
    #[must_use]
    pub fn jitter(self, jitter: f64) -> Self {
        Self { jitter, ..self }
    }

    pub(crate) fn cap(&self) -> Duration {
        self.max_delay.unwrap_or(self.delay.max(Duration::from_secs(300)))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("retry.attempts", self.attempts, 1..=u32::MAX)?;
        check_duration("retry.delay", self.delay)?;
        check_cap("retry.max_delay", self.max_delay, self.delay)?;
        check_range("retry.multiplier", self.multiplier, 1.0..=1000.0)?;
        check_range("retry.jitter", self.jitter, 0.0..=1.0)
    }
}
