//! The circuit breaker's states. `run` and `rates` say when to open, and `round` when to close.

mod doubt;
mod modes;
mod rates;
#[cfg(test)]
mod reference;
mod round;
mod run;
mod signal;
mod streak;
#[cfg(test)]
mod tests;
mod tolerance;

use std::time::Duration;

pub(crate) use doubt::PATIENCE;
use rates::Rates;
use round::{Finding, Round};
use run::Run;
pub(crate) use signal::{Admits, Signal};

use super::outages::Outages;
use crate::time::Time;
use crate::{Breaker, BreakerMode, BreakerState};

/// How long a short run of failures must stand, with no success, to be an outage.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Debug)]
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
    /// No message is risked until the health check passes.
    Examining {
        since: Time,
    },
    HalfOpen(Round),
    Forced,
    /// Disabled, or only measuring.
    Bypassed,
}

/// The circuit breaker. A call is named by its start time, which is unique.
#[derive(Debug)]
pub(crate) struct Circuit {
    settings: Breaker,
    /// The longest that a call may take.
    pub timeout: Duration,
    pub has_health_check: bool,
    pub outages: Outages,
    state: State,
    run: Run,
    rates: Option<Rates>,
    /// A chosen trigger opened it, perhaps on fewer failures than make a run.
    tripped: bool,
    wait: Duration,
    /// How long the slowest of the recent successes took.
    slowest_success: Option<Duration>,
    /// When a success last ended a run of several failing messages.
    recovered: Time,
}

impl Circuit {
    pub fn new(settings: Breaker, timeout: Duration) -> Self {
        let mut circuit = Self {
            settings,
            timeout,
            has_health_check: false,
            outages: Outages::default(),
            state: State::Closed,
            run: Run::default(),
            rates: None,
            tripped: false,
            wait: Duration::ZERO,
            slowest_success: None,
            recovered: Time(0),
        };
        circuit.enter_mode();
        circuit
    }

    pub fn state(&self) -> BreakerState {
        match self.state {
            State::Closed | State::Checking { .. } | State::Bypassed => BreakerState::Closed,
            State::Open { .. } | State::Examining { .. } | State::Forced => BreakerState::Open,
            State::HalfOpen(_) => BreakerState::HalfOpen,
        }
    }

    pub fn admits(&self) -> Admits {
        match &self.state {
            State::Closed | State::Bypassed => Admits::Any,
            State::Checking { canary: None, .. } => Admits::Canary,
            State::HalfOpen(round) => round.admits(),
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
            State::Closed if votes => self.run.streak.start(call),
            State::Bypassed if votes => {}
            State::Checking { canary, .. } => return *canary = Some(call),
            State::HalfOpen(round) => {
                if self.tripped && votes && !round.takes_any_message() && self.run.has_few_errors() {
                    self.run.streak.start(call);
                }
                return round.start(call);
            }
            _ => return,
        }
        if let Some(rates) = &mut self.rates {
            rates.start_voter(call);
        }
    }

    pub fn finish(&mut self, now: Time, call: Time, signal: Signal) {
        let succeeded = signal == Signal::Success;
        if succeeded {
            let fading = self.slowest_success.map_or(0, |slowest| slowest.as_nanos() as u64 / 32 * 31);
            self.slowest_success = Some(now.since(call).max(Duration::from_nanos(fading)));
        }
        if self.tripped && self.run.streak.contains(call) {
            // The run is counted on, since its length tells an outage from a few bad messages. One good probe does
            // not end it: that is for the round to say.
            let probe = matches!(&self.state, State::HalfOpen(round) if round.has(call));
            self.run.count(now, call, if succeeded && probe { Signal::Neutral } else { signal });
        }
        // After a trip, a retry probes only when no untried message is left to lengthen the run.
        let alone = signal == Signal::LoneFailure || (self.tripped && signal == Signal::Failure);
        let may_be_poison = alone && self.run.has_few_errors();
        match &mut self.state {
            State::Closed => self.count(now, call, signal),
            State::Bypassed => {
                self.measure(now, call, signal);
            }
            State::Checking { canary, .. } if *canary == Some(call) => match signal {
                Signal::Success => self.close(now, call),
                _ if may_be_poison => self.stand_down(now),
                _ if signal.is_failure() => self.back_off(now),
                _ => *canary = None,
            },
            State::HalfOpen(round) if round.has(call) => {
                if may_be_poison && round.takes_any_message() {
                    self.stand_down(now);
                } else if let Some(finding) = round.finish(now, call, signal) {
                    self.conclude(now, finding);
                }
            }
            State::Forced => {}
            _ if succeeded && !self.tripped && call > self.run.end => self.close(now, call),
            // The result of a call that began before the trouble is no probe.
            _ => {}
        }
    }

    /// Says whether the call took a rate to its threshold.
    fn measure(&mut self, now: Time, call: Time, signal: Signal) -> bool {
        if signal == Signal::Success {
            self.outages.succeed(call);
        }
        self.rates.as_mut().is_some_and(|rates| rates.count(now, call, signal) && rates.are_too_high(now))
    }

    fn count(&mut self, now: Time, call: Time, signal: Signal) {
        if signal == Signal::Success && self.several_fail() {
            self.recovered = now;
        }
        let in_a_row = self.settings.consecutive_failures;
        let could_trip = in_a_row.filter(|_| signal.is_failure() && self.run.streak.contains(call));
        let voted = self.run.count(now, call, signal);
        if self.measure(now, call, signal)
            || could_trip.is_some_and(|length| self.run.streak.run_around(call) >= length as usize)
        {
            self.tripped = true;
            self.back_off(now);
        } else if voted && in_a_row.is_none() && self.rates.is_none() && self.run.is_long(call) {
            self.state = State::Checking { since: now, canary: None };
        }
    }

    /// A canary was wanted, but no call runs and no consumer has an untried message.
    pub fn open(&mut self, now: Time) {
        match &mut self.state {
            State::HalfOpen(round) => round.run_dry().into_iter().for_each(|finding| self.conclude(now, finding)),
            State::Checking { .. } => self.back_off(now),
            _ => {}
        }
    }

    fn conclude(&mut self, now: Time, finding: Finding) {
        match finding {
            Finding::Up(call) => self.close(now, call),
            Finding::Down => self.back_off(now),
        }
    }

    fn back_off(&mut self, now: Time) {
        let grown = Duration::from_nanos((self.wait.as_nanos() as f64 * self.settings.open_multiplier) as u64);
        self.wait = grown.max(self.settings.open_for).min(self.settings.cap());
        self.state = State::Open { until: now + self.wait };
        self.outages.begin();
    }

    fn close(&mut self, now: Time, call: Time) {
        (self.state, self.wait, self.tripped) = (State::Closed, Duration::ZERO, false);
        self.recovered = now;
        self.run.recover(call);
        self.empty_window();
        self.outages.end(now.max(call), false);
        self.outages.succeed(call);
    }

    /// The downstream no longer says that it is unavailable, and the errors that remain are too few for an outage.
    /// Staying open would let a bad message hold it for as long as no other can be tried.
    fn stand_down(&mut self, now: Time) {
        self.state = State::Closed;
        self.run.forget_unavailable();
        self.empty_window();
        if std::mem::take(&mut self.tripped) {
            // As doubtful, or the same messages would vote again and trip it for ever.
            self.outages.end(now, false);
        } else {
            self.run.streak = Default::default();
            self.outages.end(now, true);
        }
    }

    fn empty_window(&mut self) {
        let kept = match self.settings.mode {
            BreakerMode::Normal => self.settings.has_rates(),
            BreakerMode::MetricsOnly => true,
            BreakerMode::ForcedOpen | BreakerMode::Disabled => false,
        };
        self.rates = kept.then(|| Rates::new(&self.settings));
    }

    fn probe(&mut self) {
        self.state = State::HalfOpen(Round::new(&self.settings, self.settings.probes == 1 && !self.tripped));
    }

    /// The health check that should be running, named by when it came due.
    pub fn wanted_check(&self) -> Option<Time> {
        match self.state {
            State::Examining { since } => Some(since),
            _ => None,
        }
    }

    /// A check that passes only lets the probes through. It may pass while calls fail, and closing on its word would
    /// put the rest of the outage down to the messages.
    pub fn finish_check(&mut self, now: Time, check: Time, passed: bool) {
        if self.wanted_check() == Some(check) {
            if passed { self.probe() } else { self.back_off(now) }
        }
    }

    /// When the passing of time next changes the state.
    pub fn next_change(&self) -> Option<Time> {
        match self.state {
            State::Closed if self.suspects_outage() => {
                let quiet = self.run.stretch(QUIET).min(self.settings.cap().max(QUIET));
                // A voter that still runs may be a slow success, but there is always one when failures are slow.
                let slow_success = self.slowest_success.map_or(self.timeout, |slowest| self.timeout.min(slowest * 2));
                let running = if self.run.streak.has_running() { slow_success } else { Duration::ZERO };
                Some(self.run.first_vote + quiet + running)
            }
            State::Checking { since, .. } => Some(since + QUIET),
            State::Open { until } => Some(until),
            // A check whose runtime has shut down never reports.
            State::Examining { since } => Some(since + self.timeout + QUIET),
            State::Closed | State::HalfOpen(_) | State::Forced | State::Bypassed => None,
        }
    }

    pub fn advance(&mut self, now: Time) {
        if self.next_change().is_none_or(|at| at > now) {
            return;
        }
        match self.state {
            State::Closed => self.state = State::Checking { since: now, canary: None },
            // A canary that hangs may yet succeed when the downstream returns, which must not convict the others.
            State::Checking { canary, .. } => {
                let mut round = Round::new(&self.settings, true);
                canary.into_iter().for_each(|call| round.start(call));
                self.state = State::HalfOpen(round);
                self.outages.begin();
            }
            State::Open { .. } if self.has_health_check => self.state = State::Examining { since: now },
            State::Open { .. } => self.probe(),
            State::Examining { .. } => self.back_off(now),
            State::HalfOpen(_) | State::Forced | State::Bypassed => {}
        }
    }
}
