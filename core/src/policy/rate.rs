use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::{Clock, FakeRelativeClock};
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};

use crate::time::Time;

/// Spaces calls evenly. The limiter's clock is moved by hand, so that the time stays an input.
#[derive(Debug)]
pub(crate) struct Rate {
    limiter: RateLimiter<NotKeyed, InMemoryState, FakeRelativeClock, NoOpMiddleware<Nanos>>,
    seen: Time,
}

impl Rate {
    pub fn new(per_second: f64, now: Time) -> Option<Self> {
        // Timers wake late, so without 20 ms of slack a high rate is never reached.
        let burst = NonZeroU32::MIN.saturating_add((per_second / 50.0) as u32);
        let quota = Quota::with_period(Duration::try_from_secs_f64(per_second.recip()).ok()?)?.allow_burst(burst);
        Some(Self { limiter: RateLimiter::direct_with_clock(quota, FakeRelativeClock::default()), seen: now })
    }

    /// Takes one call's allowance, or says when there will be one.
    pub fn take(&mut self, now: Time) -> Result<(), Time> {
        let clock = self.limiter.clock();
        clock.advance(now.since(self.seen));
        self.seen = self.seen.max(now);
        self.limiter.check().map_err(|refusal| now + refusal.wait_time_from(clock.now()))
    }
}
