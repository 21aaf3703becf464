use std::time::{Duration, SystemTime};

use super::{Attempts, Waiting};

/// A [`Waiting`] as it is stored: with a time on the wall clock, which another process can read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryState {
    /// Its failures so far.
    pub attempts: Attempts,
    /// Milliseconds since the Unix epoch, or 0 if it need not wait.
    pub due: u64,
}

impl RetryState {
    /// Fixes the due time, rounded up because a retry is never early.
    pub fn new(Waiting { attempts, delay }: Waiting, now: SystemTime) -> Self {
        let due = since_epoch(now).saturating_add(delay).as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        Self { attempts, due: if delay.is_zero() { 0 } else { due } }
    }

    /// What is left of the wait.
    pub fn waiting(self, now: SystemTime) -> Waiting {
        Waiting { attempts: self.attempts, delay: Duration::from_millis(self.due).saturating_sub(since_epoch(now)) }
    }
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}
