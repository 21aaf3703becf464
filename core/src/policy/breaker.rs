use std::time::Duration;

use super::outages::Outages;
use super::streak::Streak;
use super::tolerance::Tolerance;
use crate::BreakerState;
use crate::time::Time;

/// How long a short run of failures must stand, with no success, to be an outage.
const QUIET: Duration = Duration::from_secs(1);
/// A run this many times the configured length needs no such wait.
const LONG_RUN: usize = 5;
/// How long a last attempt waits for a verdict after the newest sign of an outage.
const GRACE: Duration = Duration::from_secs(3);
/// How long a run of failures may yet be an outage when it holds up the messages that would tell.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// What one call says about the downstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    Success,
    /// Counts if the call was started as a voter.
    Failure,
    /// A failure with too few other messages in hand to make a run.
    LoneFailure,
    /// Counts whether or not it was started as a voter.
    Unavailable,
    /// The downstream asks that no call start for this long.
    SlowDown(Duration),
    Neutral,
}

/// Which call the breaker would let through now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admits {
    Any,
    /// One call, with a message that has never failed.
    Canary,
    /// One call, with the message most likely to succeed.
    Probe,
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Closed,
    /// A run of failures is either an outage or a run of bad messages; one call with another message tells which.
    Checking {
        since: Time,
        canary: Option<Time>,
    },
    Open {
        until: Time,
    },
    HalfOpen {
        probe: Option<Time>,
    },
}

/// The circuit breaker. A call is named by its start time, which is unique.
#[derive(Debug)]
pub(crate) struct Circuit {
    settings: crate::Breaker,
    timeout: Duration,
    /// How long the slowest of the recent successes took.
    slowest_success: Option<Duration>,
    state: State,
    streak: Streak,
    first_vote: Time,
    last_vote: Time,
    last_unavailable: Time,
    /// Plain errors that voted since the last success.
    errors: u32,
    /// The newest call in the run that the breaker acted on. Any later one is as good as a probe.
    run_end: Time,
    /// When a success last ended a run of several failing messages.
    recovered: Time,
    tolerance: Tolerance,
    wait: Duration,
    pub outages: Outages,
}

impl Circuit {
    pub fn new(settings: crate::Breaker, timeout: Duration) -> Self {
        Self {
            settings,
            timeout,
            slowest_success: None,
            state: State::Closed,
            streak: Streak::default(),
            first_vote: Time(0),
            last_vote: Time(0),
            last_unavailable: Time(0),
            errors: 0,
            run_end: Time(0),
            recovered: Time(0),
            tolerance: Tolerance::default(),
            wait: Duration::ZERO,
            outages: Outages::default(),
        }
    }

    pub fn state(&self) -> BreakerState {
        match self.state {
            State::Closed | State::Checking { .. } => BreakerState::Closed,
            State::Open { .. } => BreakerState::Open,
            State::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    pub fn admits(&self) -> Admits {
        match self.state {
            State::Closed => Admits::Any,
            State::Checking { canary: None, .. } => Admits::Canary,
            State::HalfOpen { probe: None } => Admits::Probe,
            _ => Admits::Nothing,
        }
    }

    /// While open: when the next probe is due, and how long the whole wait is.
    pub fn next_probe(&self) -> Option<(Time, Duration)> {
        match self.state {
            State::Open { until } => Some((until, self.wait)),
            _ => None,
        }
    }

    pub fn start(&mut self, call: Time, votes: bool) {
        match &mut self.state {
            State::Closed if votes => self.streak.start(call),
            State::Checking { canary: trial, .. } | State::HalfOpen { probe: trial } => *trial = Some(call),
            _ => {}
        }
    }

    pub fn finish(&mut self, now: Time, call: Time, signal: Signal) {
        if signal == Signal::Success {
            let fading = self.slowest_success.map_or(0, |slowest| slowest.as_nanos() as u64 / 32 * 31);
            self.slowest_success = Some(now.since(call).max(Duration::from_nanos(fading)));
        }
        match &mut self.state {
            State::Closed => self.count(now, call, signal),
            State::Checking { canary: trial, .. } | State::HalfOpen { probe: trial } if *trial == Some(call) => {
                match signal {
                    Signal::Success => self.close(now, call),
                    Signal::LoneFailure if self.errors < self.settings.failures => self.stand_down(now),
                    Signal::Failure | Signal::LoneFailure | Signal::Unavailable => self.open(now),
                    Signal::Neutral | Signal::SlowDown(_) => *trial = None,
                }
            }
            _ if signal == Signal::Success && call > self.run_end => self.close(now, call),
            // The result of a call that began before the trouble is no probe.
            _ => {}
        }
    }

    fn count(&mut self, now: Time, call: Time, signal: Signal) {
        match signal {
            Signal::Success => {
                if call > self.outages.last_success() {
                    self.errors = 0;
                }
                if self.several_fail() {
                    self.recovered = now;
                }
                self.tolerance.count_success();
                self.streak.succeed(call);
                self.outages.succeed(call);
                self.first_vote = now;
            }
            Signal::Neutral | Signal::SlowDown(_) => self.streak.withdraw(call),
            Signal::Failure | Signal::LoneFailure if self.streak.contains(call) => {
                self.errors = self.errors.saturating_add(1);
                self.vote(now, call);
            }
            Signal::Unavailable if call > self.outages.last_success() => {
                self.last_unavailable = self.last_unavailable.max(call);
                self.vote(now, call);
            }
            Signal::Failure | Signal::LoneFailure | Signal::Unavailable => {}
        }
    }

    fn vote(&mut self, now: Time, call: Time) {
        if self.streak.failed() == 0 {
            self.first_vote = now;
        }
        self.last_vote = now;
        self.run_end = self.run_end.max(call);
        if self.streak.fail(call) >= self.failures() * LONG_RUN * self.tolerance() as usize {
            self.state = State::Checking { since: now, canary: None };
        }
    }

    pub fn open(&mut self, now: Time) {
        self.wait = self.wait.saturating_mul(2).clamp(self.settings.open_for, self.settings.cap());
        self.state = State::Open { until: now + self.wait };
        self.outages.begin();
    }

    fn close(&mut self, now: Time, call: Time) {
        self.state = State::Closed;
        self.wait = Duration::ZERO;
        self.streak = Streak::default();
        self.errors = 0;
        self.recovered = now;
        self.tolerance.raise();
        self.outages.end(now.max(call), false);
        self.outages.succeed(call);
    }

    /// The downstream no longer says that it is unavailable, and the errors that remain would not have opened the
    /// breaker. Staying open would let a bad message hold it for as long as no other can be tried.
    fn stand_down(&mut self, now: Time) {
        self.state = State::Closed;
        self.streak = Streak::default();
        self.last_unavailable = Time(0);
        self.outages.end(now, true);
    }

    /// A message that failed at this time has now succeeded.
    pub fn confirm(&mut self, failed: Time) {
        if self.outages.confirm(failed) {
            self.tolerance = Tolerance::default();
        }
    }

    pub fn slowest_success(&self) -> Option<Duration> {
        self.slowest_success
    }

    /// How many messages make a run.
    pub fn failures(&self) -> usize {
        self.settings.failures as usize
    }

    fn said_unavailable(&self) -> bool {
        self.last_unavailable > self.outages.last_success()
    }

    fn tolerance(&self) -> u32 {
        if self.said_unavailable() { 1 } else { self.tolerance.factor() }
    }

    pub fn suspects_outage(&self) -> bool {
        self.streak.failed() >= self.failures() || self.said_unavailable()
    }

    /// One message that fails alone is no sign of an outage, and gets its attempts and no more.
    pub fn several_fail(&self) -> bool {
        self.streak.failed() > 1
    }

    /// Whether a message has lately begun to fail, with no success since.
    pub fn is_undecided(&self, now: Time) -> bool {
        self.streak.failed() > 0 && now < self.last_vote + PATIENCE
    }

    /// Whether this call may have met an outage that ended before the breaker opened.
    pub fn recovered_since(&self, call: Time) -> bool {
        call < self.recovered
    }

    /// When the passing of time next changes the state.
    pub fn next_change(&self) -> Option<Time> {
        match self.state {
            State::Closed if self.suspects_outage() => {
                let quiet = (QUIET * self.tolerance()).min(self.settings.cap().max(QUIET));
                // A voter that still runs may be a slow success, but there is always one when failures are slow.
                let slow_success = self.slowest_success.map_or(self.timeout, |slowest| self.timeout.min(slowest * 2));
                Some(self.first_vote + quiet + if self.streak.has_running() { slow_success } else { Duration::ZERO })
            }
            State::Checking { since, .. } => Some(since + QUIET),
            State::Open { until } => Some(until),
            State::Closed | State::HalfOpen { .. } => None,
        }
    }

    pub fn advance(&mut self, now: Time) {
        if self.next_change().is_none_or(|at| at > now) {
            return;
        }
        self.state = match self.state {
            State::Closed => State::Checking { since: now, canary: None },
            // A canary that hangs may yet succeed when the downstream returns, which must not convict the others.
            State::Checking { canary, .. } => {
                self.outages.begin();
                State::HalfOpen { probe: canary }
            }
            State::Open { .. } | State::HalfOpen { .. } => State::HalfOpen { probe: None },
        };
    }

    /// When a failure that has no verdict may be put down to its message; `None` while an outage is suspected.
    /// A voter that runs, or waits for the slot of a call that hangs, is given time to bring a verdict.
    pub fn grace_ends(&self, failed: Time, voters_wait: bool) -> Option<Time> {
        let undecided_calls =
            if voters_wait || self.streak.has_running() { self.timeout * 2 + PATIENCE } else { Duration::ZERO };
        (self.state == State::Closed && !self.suspects_outage())
            .then(|| failed.max(self.last_vote) + GRACE + undecided_calls)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use BreakerState::{Closed, HalfOpen, Open};
    use Signal::{Failure as F, Neutral as N, Success as S, Unavailable as U};

    struct Bench {
        circuit: Circuit,
        now: Time,
    }

    impl Bench {
        fn new() -> Self {
            Self { circuit: Circuit::new(crate::Breaker::default(), Duration::from_secs(30)), now: Time(1) }
        }

        fn start(&mut self) -> Time {
            self.now.0 += 1;
            self.circuit.start(self.now, true);
            self.now
        }

        fn calls(&mut self, signals: &[Signal]) -> Admits {
            for &signal in signals {
                let call = self.start();
                self.circuit.finish(self.now, call, signal);
            }
            self.circuit.admits()
        }

        fn wait(&mut self, millis: u64) -> Admits {
            self.now = self.now + Duration::from_millis(millis);
            self.circuit.advance(self.now);
            self.circuit.admits()
        }
    }

    #[test]
    fn a_long_run_opens_it_only_if_the_canary_fails_too() {
        let mut bench = Bench::new();
        bench.calls(&vec![S; 100_000]);
        assert_eq!(bench.calls(&[F; 24]), Admits::Any);
        assert_eq!(bench.calls(&[F]), Admits::Canary);
        assert_eq!(bench.calls(&[S; 26]), Admits::Any);
        bench.calls(&[F; 26]);
        assert_eq!(bench.circuit.state(), Open);
    }

    #[test]
    fn good_canaries_allow_longer_runs_of_errors_but_not_of_unavailability() {
        let mut bench = Bench::new();
        for run in [25, 200, 1600, 1600] {
            assert_eq!(bench.calls(&vec![F; run - 1]), Admits::Any);
            assert_eq!(bench.calls(&[F]), Admits::Canary);
            bench.calls(&[S]);
        }
        assert_eq!(bench.calls(&[U; 25]), Admits::Canary);
    }

    #[test]
    fn a_short_run_needs_a_quiet_second() {
        for (run, then) in [(&[F; 4][..], Admits::Any), (&[F; 5], Admits::Canary), (&[U], Admits::Canary)] {
            let mut bench = Bench::new();
            bench.calls(run);
            assert_eq!(bench.wait(999), Admits::Any);
            assert_eq!(bench.wait(2), then);
        }
    }

    #[test]
    fn calls_still_running_break_a_run() {
        let mut bench = Bench::new();
        for _ in 0..10 {
            assert_eq!(bench.calls(&[F; 20]), Admits::Any);
            bench.start();
        }
    }

    #[test]
    fn the_wait_doubles_to_its_cap_and_starts_over_after_closing() {
        let mut bench = Bench::new();
        for _ in 0..2 {
            bench.calls(&[F; 25]);
            for seconds in [1, 2, 4, 8, 10, 10] {
                bench.calls(&[F]);
                assert_eq!(bench.wait(seconds * 1000 - 1), Admits::Nothing);
                assert_eq!(bench.wait(1), Admits::Probe);
            }
            bench.calls(&[S; 26]);
            assert_eq!(bench.circuit.state(), Closed);
        }
    }

    #[test]
    fn only_the_probe_decides_and_a_neutral_one_is_replaced() {
        let mut bench = Bench::new();
        let slow = bench.start();
        bench.calls(&[F; 26]);
        bench.wait(1000);
        assert_eq!(bench.calls(&[N]), Admits::Probe);
        let probe = bench.start();
        bench.circuit.finish(bench.now, slow, S);
        assert_eq!((bench.circuit.state(), bench.circuit.admits()), (HalfOpen, Admits::Nothing));
        bench.circuit.finish(bench.now, probe, S);
        assert_eq!(bench.circuit.state(), Closed);
    }
}
