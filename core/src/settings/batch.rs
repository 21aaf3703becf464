use std::time::Duration;

use serde::Deserialize;

use super::check_range;
use crate::Error;

/// When messages that have gathered are handed to a [batch handler](crate::Handler::batch). The default is 100
/// messages, or 50 ms.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { size = 100, wait = \"50ms\" }")]
pub struct Batch {
    pub(crate) size: usize,
    #[serde(with = "humantime_serde")]
    pub(crate) wait: Duration,
}

impl Default for Batch {
    fn default() -> Self {
        Self::new(100, Duration::from_millis(50))
    }
}

impl Batch {
    /// A call starts once there are `size` messages for it, or the oldest has waited for `wait`.
    pub fn new(size: usize, wait: Duration) -> Self {
        Self { size, wait }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("batch.size", self.size, 1..=100_000)?;
        check_range("batch.wait", self.wait, Duration::ZERO..=Duration::from_secs(60))
    }
}
