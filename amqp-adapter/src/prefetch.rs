use std::time::Duration;

use steadfast::adapter::Limits;

/// The prefetch aims at this much work, so that slow jobs are left in the queue for other replicas.
const HORIZON: Duration = Duration::from_millis(250);
const MOST: usize = 2048;
const SHALLOW: usize = 128;
/// What a message is taken to weigh until one has been seen.
const ASSUMED_SIZE: usize = 1 << 20;

/// Chooses a prefetch. The broker counts messages only, so the bound in bytes is kept by way of their size.
pub(crate) struct Prefetch {
    limits: Limits,
    /// Into how many parts the buffer is cut, while side queues are read. Each subscription stays within one.
    parts: Option<usize>,
    /// A moving average.
    size: Option<usize>,
    settled: usize,
    /// How many were settled in the last full horizon.
    pace: usize,
    horizon_ends: Duration,
}

impl Prefetch {
    pub fn new(limits: Limits) -> Self {
        Self { limits, parts: None, size: None, settled: 0, pace: 0, horizon_ends: HORIZON }
    }

    /// Takes the engine's concurrency as it is now; 0 says nothing.
    pub fn follow(&mut self, concurrency: usize) {
        if concurrency > 0 {
            self.limits.concurrency = concurrency;
        }
    }

    pub fn cut_buffer(&mut self, parts: Option<usize>) {
        self.parts = parts;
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
        self.within_buffer(self.pace.max(self.settled).min(MOST).max(self.limits.concurrency.saturating_mul(2)))
    }

    /// As many as is reasonable: for retries, which may wait in memory, and for looking past bad messages.
    pub fn deep(&self) -> usize {
        self.within_buffer(MOST.max(self.limits.concurrency.saturating_mul(2)))
    }

    /// For deliveries that may stay unacknowledged for long. The broker walks past each of those for every later ack
    /// on the channel.
    pub fn shallow(&self) -> usize {
        self.within_buffer(SHALLOW.max(self.limits.concurrency.saturating_mul(2)))
    }

    /// Whether a new consumer's deliveries fit beside those in hand from the source and the due queue.
    pub fn fits(&self, prefetch: usize, in_hand: usize) -> bool {
        in_hand + prefetch <= self.part().map_or(self.capacity(), |part| part * 2)
    }

    /// Whether a subscription has outgrown its room, because messages have grown or the room has shrunk.
    pub fn is_too_deep(&self, prefetch: usize) -> bool {
        prefetch > self.part().unwrap_or(self.capacity())
    }

    /// With no side queues, the source and the due queue get half each. A part is not filled, so that a small change
    /// in size does not end the subscription.
    fn within_buffer(&self, wanted: usize) -> usize {
        wanted.min(self.part().map_or(self.capacity() / 2, |part| part - part / 5)).clamp(1, u16::MAX.into())
    }

    fn part(&self) -> Option<usize> {
        Some(self.capacity().checked_div(self.parts?)?.max(1))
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

    #[test]
    fn follows_the_concurrency_and_keeps_the_last_that_it_knew() {
        let mut prefetch = Prefetch::new(Limits { concurrency: 64, messages: 50_000, bytes: usize::MAX });
        for (concurrency, expected) in [(500, 1000), (0, 1000), (3, 6), (usize::MAX, 25_000)] {
            prefetch.follow(concurrency);
            assert_eq!(prefetch.for_pace(), expected);
        }
    }
}
