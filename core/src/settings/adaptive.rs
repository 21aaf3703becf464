use std::time::Duration;

use serde::Deserialize;

use super::{check_duration, check_range};
use crate::Error;

/// A timeout that follows the downstream: the p99 of its last 500 calls times a factor, moving at most 10% a step.
///
/// The downstream's [`timeout`](crate::Downstream::timeout) is the ceiling and the starting value. Probes always get
/// the ceiling, and one that needed more than the adapted timeout starts it over from there.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { factor = 3.0, floor = \"1s\" }")]
pub struct AdaptiveTimeout {
    pub(crate) factor: f64,
    #[serde(with = "humantime_serde")]
    floor: Option<Duration>,
}

impl Default for AdaptiveTimeout {
    fn default() -> Self {
        Self { factor: 3.0, floor: None }
    }
}

impl AdaptiveTimeout {
    /// How many times the p99 a call may take; 3 by default. Less frees slots sooner, but cuts off more good calls.
    #[must_use]
    pub fn factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// The shortest timeout; 1 s by default.
    #[must_use]
    pub fn floor(self, floor: Duration) -> Self {
        Self { floor: Some(floor), ..self }
    }

    pub(crate) fn shortest(&self) -> Duration {
        self.floor.unwrap_or(Duration::from_secs(1))
    }

    pub(crate) fn validate(&self, ceiling: Duration) -> Result<(), Error> {
        // A call that timed out counts as long as the timeout, so with no margin it could never grow.
        check_range("adaptive_timeout.factor", self.factor, 1.1..=1000.0)?;
        let Some(floor) = self.floor else { return Ok(()) };
        if floor > ceiling {
            let ceiling = humantime::format_duration(ceiling);
            let problem = format!("is above `timeout`, its ceiling; use {ceiling} or less, or a longer `timeout`");
            return Err(Error::setting("adaptive_timeout.floor", problem));
        }
        check_duration("adaptive_timeout.floor", floor)
    }
}

/// A limit that finds the downstream's capacity, by trying more and fewer calls at once and keeping what pays.
///
/// It starts at 4. The downstream's [`concurrency`](crate::Downstream::concurrency) is the ceiling.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { floor = 1 }")]
pub struct AdaptiveConcurrency {
    pub(crate) floor: usize,
}

impl Default for AdaptiveConcurrency {
    fn default() -> Self {
        Self { floor: 1 }
    }
}

impl AdaptiveConcurrency {
    /// The lowest limit; 1 by default. More keeps a few calls that hang from taking every slot.
    #[must_use]
    pub fn floor(self, floor: usize) -> Self {
        Self { floor }
    }

    pub(crate) fn validate(&self, ceiling: usize) -> Result<(), Error> {
        if self.floor > ceiling {
            let problem = format!("is above `concurrency`, its ceiling; use {ceiling} or less, or more `concurrency`");
            return Err(Error::setting("adaptive_concurrency.floor", problem));
        }
        check_range("adaptive_concurrency.floor", self.floor, 1..=ceiling)
    }
}
