use std::collections::VecDeque;
use std::time::Duration;

use crate::time::Time;

/// A time window forgets its calls in this many steps.
const BUCKETS: u32 = 64;

/// How far back a window reaches.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Span {
    Calls(u64),
    Time(Duration),
}

/// How some calls went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub calls: u64,
    failed: u64,
    slow: u64,
}

impl Tally {
    pub fn of_one(failed: bool, slow: bool) -> Self {
        Self { calls: 1, failed: failed.into(), slow: slow.into() }
    }

    pub fn add(&mut self, other: Self) {
        *self =
            Self { calls: self.calls + other.calls, failed: self.failed + other.failed, slow: self.slow + other.slow };
    }

    fn remove(&mut self, part: Self) {
        *self = Self { calls: self.calls - part.calls, failed: self.failed - part.failed, slow: self.slow - part.slow };
    }

    pub fn failure_rate(&self) -> f64 {
        self.failed as f64 / self.calls.max(1) as f64
    }

    pub fn slow_rate(&self) -> f64 {
        self.slow as f64 / self.calls.max(1) as f64
    }
}

/// A running total of the latest calls. Each bucket is added once and removed once, so an update is O(1).
#[derive(Debug)]
pub(crate) struct Window {
    span: Span,
    /// Each with the time of its first call. In a count window a bucket is one call.
    buckets: VecDeque<(Time, Tally)>,
    total: Tally,
}

impl Window {
    pub fn new(span: Span) -> Self {
        Self { span, buckets: VecDeque::new(), total: Tally::default() }
    }

    pub fn record(&mut self, now: Time, call: Tally) {
        match (self.span, self.buckets.back_mut()) {
            (Span::Time(length), Some((began, bucket))) if now <= *began + length / BUCKETS => bucket.add(call),
            _ => self.buckets.push_back((now, call)),
        }
        self.total.add(call);
        self.forget(now);
    }

    pub fn total(&mut self, now: Time) -> Tally {
        self.forget(now);
        self.total
    }

    fn forget(&mut self, now: Time) {
        while let Some(&(began, bucket)) = self.buckets.front()
            && match self.span {
                Span::Calls(size) => self.total.calls > size,
                Span::Time(length) => began + length <= now,
            }
        {
            self.total.remove(bucket);
            self.buckets.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_window_slides() {
        let mut window = Window::new(Span::Calls(10));
        let mut rate_after = |calls: &str| {
            calls.chars().for_each(|call| window.record(Time(1), Tally::of_one(call == 'F', false)));
            window.total(Time(1)).failure_rate()
        };
        assert_eq!([rate_after("SSFFFFFFSSSS"), rate_after("SSS")], [0.6, 0.3]);
    }

    #[test]
    fn a_time_window_matches_a_recount_to_within_a_bucket_and_stays_small() {
        let length = Duration::from_secs(20);
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut window, mut now, mut failures) = (Window::new(Span::Time(length)), Time(1 << 40), Vec::new());
            for _ in 0..1000 {
                let longest_gap = if random.u8(..200) == 0 { 30_000 } else { 100 };
                now = now + Duration::from_millis(random.u64(..longest_gap));
                let failed = random.bool();
                failures.extend(failed.then_some(now));
                window.record(now, Tally::of_one(failed, false));
                let within = |age| (failures.len() - failures.partition_point(|&at| at + age <= now)) as u64;
                assert!((within(length - length / BUCKETS)..=within(length)).contains(&window.total(now).failed));
                assert!(window.buckets.len() <= BUCKETS as usize);
            }
            assert_eq!(window.total(now + length), Tally::default());
        }
    }
}
