use std::time::Duration;

use serde::Deserialize;

use super::{check_cap, check_duration, check_range};
use crate::Error;

/// When a downstream counts as down, and how often it is probed.
///
/// The breaker opens when 25 different messages fail in a row. It also opens when 5 have, or one was
/// [unavailable](crate::Failure::unavailable), and a second passes without a success. It then probes after 1 s, and
/// doubles the wait up to 10 s.
///
/// Before it opens it tries one message that has never failed. If that succeeds, the failures were the messages' own,
/// and longer runs of errors are let through until they have passed.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { open_for = \"1s\", max_open_for = \"10s\" }")]
pub struct Breaker {
    pub(crate) failures: u32,
    #[serde(with = "humantime_serde")]
    pub(crate) open_for: Duration,
    #[serde(with = "humantime_serde")]
    max_open_for: Option<Duration>,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { failures: 5, open_for: Duration::from_secs(1), max_open_for: None }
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

    pub(crate) fn cap(&self) -> Duration {
        self.max_open_for.unwrap_or(self.open_for.max(Duration::from_secs(10)))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("breaker.failures", self.failures, 1..=1000)?;
        check_duration("breaker.open_for", self.open_for)?;
        check_cap("breaker.max_open_for", self.max_open_for, self.open_for)
    }
}
