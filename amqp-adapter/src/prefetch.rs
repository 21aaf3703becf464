use std::time::Duration;

use steadfast::adapter::Limits;

/// The prefetch aims at this much work, so that slow jobs are left in the queue for other replicas.
const HORIZON: Duration = Duration::from_millis(250);
const MOST: usize = 2048;
/// What a message is taken to weigh until one has been seen.
const ASSUMED_SIZE: usize = 1 << 20;

/// Chooses a prefetch. The broker counts messages only, so the bound in bytes is kept by way of their size.
pub(crate) struct Prefetch {
    limits: Limits,
    /// A moving average.
    size: Option<usize>,
    settled: usize,
    /// How many were settled in the last full horizon.
    pace: usize,
    horizon_ends: Duration,
}

impl Prefetch {
    pub fn new(limits: Limits) -> Self {
        Self { limits, size: None, settled: 0, pace: 0, horizon_ends: HORIZON }
    }

    pub fn count_delivery(&mut self, size: usize) {
        self.size = Some(self.size.map_or(size, |average| (average * 63 + size) / 64));
    }

    /// `now` is measured from any fixed start.
    pub fn count_settled(&mut self, now: Duration, count: usize) {
        if now >= self.horizon_ends {
            self.pace = if now < self.horizon_ends + HORIZON { self.settled } else { 0 };
            (self.settled, self.horizon_ends) = (0, now + HORIZON);
        }
        self.settled += count;
    }

    /// Enough to keep every slot busy at the recent pace.
    pub fn for_pace(&self) -> usize {
        self.within_buffer(self.pace.max(self.settled).min(MOST).max(self.limits.concurrency * 2))
    }

    /// As many as is reasonable: for retries, which may wait in memory, and for looking past bad messages.
    pub fn deep(&self) -> usize {
        self.within_buffer(MOST.max(self.limits.concurrency * 2))
    }

    /// Whether the buffer can take a new consumer's deliveries beside those in hand.
    pub fn fits(&self, prefetch: usize, in_hand: usize) -> bool {
        in_hand + prefetch <= self.capacity()
    }

    /// Each of the two queues gets half of the buffer.
    fn within_buffer(&self, wanted: usize) -> usize {
        wanted.min(self.capacity() / 2).clamp(1, u16::MAX.into())
    }

    fn capacity(&self) -> usize {
        self.limits.messages.min(self.limits.bytes / self.size.unwrap_or(ASSUMED_SIZE).max(1)).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_pace_within_the_buffer() {
        let mut prefetch = Prefetch::new(Limits { concurrency: 64, messages: 50_000, bytes: 32 << 20 });
        assert_eq!(prefetch.for_pace(), 16);
        prefetch.count_delivery(256);
        assert_eq!((prefetch.for_pace(), prefetch.deep()), (128, 2048));
        prefetch.count_settled(Duration::ZERO, 10_000);
        assert_eq!(prefetch.for_pace(), 2048);
        prefetch.count_settled(Duration::from_secs(5), 1);
        assert_eq!(prefetch.for_pace(), 128);
        (0..500).for_each(|_| prefetch.count_delivery(4 << 20));
        assert_eq!((prefetch.for_pace(), prefetch.deep()), (4, 4));
    }
}
