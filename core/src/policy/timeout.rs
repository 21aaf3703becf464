use std::collections::VecDeque;
use std::time::Duration;

use super::breaker::Signal;
use crate::AdaptiveTimeout;

const SAMPLES: usize = 500;
/// It steps after this many calls, and after each call that argues for more time.
const CALLS_PER_STEP: u32 = 20;
const STEP: f64 = 0.1;

/// A timeout that follows the recent p99.
#[derive(Debug)]
pub(crate) struct Timeout {
    settings: AdaptiveTimeout,
    ceiling: Duration,
    current: Duration,
    samples: VecDeque<Duration>,
    since_step: u32,
}

impl Timeout {
    pub fn new(settings: AdaptiveTimeout, ceiling: Duration) -> Self {
        Self { settings, ceiling, current: ceiling, samples: VecDeque::new(), since_step: 0 }
    }

    pub fn current(&self) -> Duration {
        self.current
    }

    pub fn set_ceiling(&mut self, ceiling: Duration) {
        (self.ceiling, self.current) = (ceiling, self.current.min(ceiling));
    }

    /// A probe had the ceiling. If it needed it, the outage was of this timeout's making, and closing the breaker on
    /// the old value would fail healthy messages again.
    pub fn record_probe(&mut self, took: Duration, signal: Signal) {
        if signal == Signal::Success && took >= self.current {
            *self = Self::new(self.settings, self.ceiling);
        }
        self.record(took, signal);
    }

    pub fn record(&mut self, took: Duration, signal: Signal) {
        let wants_more = scale(took, self.settings.factor) > self.current;
        // A call that timed out needed at least as long as it got. A quick error says nothing of how long work takes.
        if !(signal == Signal::Success || (signal.is_failure() && wants_more)) {
            return;
        }
        if self.samples.len() == SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(took);
        self.since_step += 1;
        let due = self.since_step >= CALLS_PER_STEP;
        if due || (wants_more && self.current < self.ceiling) {
            self.step(due);
        }
    }

    fn step(&mut self, due: bool) {
        let mut samples = Vec::from(self.samples.clone());
        let rank = (samples.len() * 99).div_ceil(100) - 1;
        let target = scale(*samples.select_nth_unstable(rank).1, self.settings.factor);
        let lowest = if due { scale(self.current, 1.0 - STEP) } else { self.current };
        let moved = target.max(lowest).min(scale(self.current, 1.0 + STEP));
        self.current = moved.max(self.settings.shortest()).min(self.ceiling);
        if due {
            self.since_step = 0;
        }
    }
}

fn scale(duration: Duration, factor: f64) -> Duration {
    Duration::from_nanos((duration.as_nanos() as f64 * factor) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn settled_at_60ms() -> Timeout {
        let mut timeout = Timeout::new(AdaptiveTimeout::default().floor(ms(10)), ms(5000));
        (0..2000).for_each(|n| timeout.record(ms(if n % 200 == 0 { 50 } else { 1 + n % 20 }), Signal::Success));
        assert_eq!(timeout.current(), ms(60));
        timeout
    }

    #[test]
    fn quick_errors_do_not_shrink_it() {
        let mut timeout = settled_at_60ms();
        (0..2000).for_each(|_| timeout.record(ms(1), Signal::Failure));
        assert_eq!(timeout.current(), ms(60));
    }

    #[test]
    fn timeouts_alone_take_it_back_to_the_ceiling() {
        let mut timeout = settled_at_60ms();
        (0..60).for_each(|_| timeout.record(timeout.current(), Signal::Failure));
        assert_eq!(timeout.current(), ms(5000));
    }

    #[test]
    fn it_moves_a_tenth_at_most_and_keeps_its_bounds() {
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut timeout = Timeout::new(AdaptiveTimeout::default().floor(ms(100)), ms(2000));
            for slowest in [10, 5000, 300, 1] {
                for _ in 0..1500 {
                    let (before, needed) = (timeout.current(), ms(random.u64(..=slowest)));
                    timeout.record(needed.min(before), if needed < before { Signal::Success } else { Signal::Failure });
                    assert!((0.8999..=1.1001).contains(&timeout.current().div_duration_f64(before)));
                    assert!((ms(100)..=ms(2000)).contains(&timeout.current()));
                }
            }
            assert_eq!(timeout.current(), ms(100));
        }
    }
}
