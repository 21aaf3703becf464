use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// Nanoseconds since the Unix epoch, on a clock that never steps. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Time(pub u64);

static ANCHOR: LazyLock<(Time, Instant)> = LazyLock::new(|| {
    let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (Time(0) + wall, std::time::Instant::now().into())
});

impl Time {
    /// Follows Tokio's clock, so that tests can run on virtual time.
    pub fn now() -> Self {
        let (time, instant) = *ANCHOR;
        let now = Instant::now();
        match now.checked_duration_since(instant) {
            Some(elapsed) => time + elapsed,
            None => time - (instant - now),
        }
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}
