//! Finds how many calls at once a downstream can use, by experiment.
//!
//! It measures the limit, tries a higher or a lower one, and keeps the better. Comparing two neighbours needs no
//! baseline of latency or errors, so a downstream that is slow or flaky at any load is not taken for overloaded.

use std::time::Duration;

use super::breaker::Signal;
use crate::time::Time;

const START: usize = 4;
/// The ratio between the limits compared. It is squared each time a trial wins.
const SMALLEST_STEP: f64 = 1.15;
const LARGEST_STEP: f64 = 2.0;
/// A limit that is 10% higher must bring about 4% more successes; otherwise its calls only queue.
const WORTHWHILE_GAIN: f64 = 0.4;
/// Calls to measure for the largest step. A smaller difference takes more to see.
const FEWEST_CALLS: f64 = 16.0;
/// A slow-down stops all calls, so after one the limit rests for this many times its pause.
const REST_PAUSES: u32 = 15;
const LONGEST_REST: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(crate) struct Capacity {
    floor: usize,
    ceiling: usize,
    limit: usize,
    rising: bool,
    step: f64,
    /// While a limit is on trial: the one before it, with its score.
    rival: Option<(usize, f64)>,
    sample: Sample,
    /// How many calls ran once the latest had started.
    level: usize,
    /// When the last round of slow-downs began, and how low it may take the limit.
    cut: (Time, usize),
    rests_until: Time,
}

#[derive(Debug, Default)]
struct Sample {
    /// Calls still to end that met the previous limit.
    stale: usize,
    calls: usize,
    successes: usize,
    success_time: Duration,
    peak: usize,
}

impl Sample {
    /// Successes per second by Little's law, less a price for the slots. Errors count as if they took as long as
    /// successes, since being shed quickly still costs a message an attempt.
    fn score(&self, limit: usize) -> f64 {
        let latency = self.success_time.as_secs_f64() / self.successes.max(1) as f64;
        let share = self.successes as f64 / self.calls.max(1) as f64;
        self.peak.min(limit) as f64 * share / latency.max(1e-6) / (limit as f64).powf(WORTHWHILE_GAIN)
    }
}

impl Capacity {
    pub fn new(floor: usize, ceiling: usize) -> Self {
        Self {
            floor,
            ceiling,
            limit: START.max(floor).min(ceiling),
            rising: true,
            step: LARGEST_STEP,
            rival: None,
            sample: Sample::default(),
            level: 0,
            cut: (Time(0), 0),
            rests_until: Time(0),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn set_ceiling(&mut self, ceiling: usize) {
        self.ceiling = ceiling;
        self.interrupt();
    }

    /// Something else holds calls back, so the experiment is void.
    pub fn interrupt(&mut self) {
        let settled = self.rival.take().map_or(self.limit, |(limit, _)| limit);
        self.move_to(settled);
    }

    pub fn start(&mut self, running: usize) {
        self.level = running;
        self.sample.peak = self.sample.peak.max(running);
    }

    /// Each call of a round that is told to slow down is one too many.
    pub fn slow_down(&mut self, now: Time, call: Time, pause: Duration) {
        if call > self.cut.0 {
            self.limit = self.limit.min(self.level);
            self.cut = (now.max(call), self.limit / 2);
        }
        (self.rival, self.rising, self.step) = (None, true, SMALLEST_STEP);
        self.move_to(self.limit.saturating_sub(1).max(self.cut.1));
        self.rests_until = self.rests_until.max(now + pause.saturating_mul(REST_PAUSES).min(LONGEST_REST));
    }

    pub fn finish(&mut self, now: Time, took: Duration, signal: Signal) {
        let sample = &mut self.sample;
        if !signal.is_telling() || now < self.rests_until {
            return;
        }
        if sample.stale > 0 {
            sample.stale -= 1;
            return;
        }
        sample.calls += 1;
        if signal == Signal::Success {
            sample.successes += 1;
            sample.success_time = sample.success_time.saturating_add(took);
        }
        if sample.calls >= self.limit.max((FEWEST_CALLS / (self.step - 1.0)) as usize) {
            self.decide();
        }
    }

    fn decide(&mut self) {
        let Sample { calls, successes, peak, .. } = self.sample;
        let score = self.sample.score(self.limit);
        match self.rival.take() {
            Some((limit, rival)) if score <= rival && (successes > 0 || limit < self.limit || rival > 0.0) => {
                (self.rising, self.step) = (!self.rising, SMALLEST_STEP);
                return self.move_to(limit);
            }
            Some(_) => self.step = (self.step * self.step).min(LARGEST_STEP),
            // A quiet queue says nothing of capacity.
            None if peak * 2 <= self.limit && successes == calls => return self.move_to(self.limit),
            None => {}
        }
        self.rising &= successes > 0;
        if self.next_trial() == self.limit {
            (self.rising, self.step) = (!self.rising, SMALLEST_STEP);
        }
        self.rival = Some((self.limit, score));
        self.move_to(self.next_trial());
    }

    fn next_trial(&self) -> usize {
        let limit = self.limit as f64;
        self.bound(if self.rising { (limit * self.step).ceil() } else { (limit / self.step).floor() } as usize)
    }

    fn move_to(&mut self, limit: usize) {
        self.sample = Sample { stale: self.limit, ..Sample::default() };
        self.limit = self.bound(limit);
    }

    fn bound(&self, limit: usize) -> usize {
        limit.max(self.floor).min(self.ceiling)
    }
}
