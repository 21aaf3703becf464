use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use super::{Downstream, DownstreamStatus};
use crate::policy::breaker::{Admits, Circuit, Signal};
use crate::policy::capacity::Capacity;
use crate::policy::pace::Pace;
use crate::policy::rate::Rate;
use crate::policy::timeout::Timeout;
use crate::time::Time;
use crate::{BreakerMode, BreakerState};

/// One of the consumers that share a gate.
pub(crate) type Member = usize;

/// Decides which calls reach a downstream: breaker, bulkhead, ramp-up and rate, with consumers taking turns.
#[derive(Debug)]
pub(crate) struct Gate {
    /// Tells this gate's failures from those seen by another process.
    pub id: u32,
    pub circuit: Circuit,
    max_concurrency: usize,
    capacity: Option<Capacity>,
    adaptive_timeout: Option<Timeout>,
    pace: Pace,
    running: usize,
    per_second: Option<f64>,
    rate: Option<Rate>,
    /// When the rate allows the next call.
    rate_allows: Time,
    line: VecDeque<Member>,
    last_to_fail: Option<Member>,
    last_stamp: Time,
}

impl Gate {
    pub fn new(settings: &Downstream, id: u32, now: Time) -> Self {
        let mut circuit = Circuit::new(settings.breaker.clone(), settings.timeout);
        circuit.has_health_check = settings.health_check.is_some();
        Self {
            id,
            circuit,
            max_concurrency: settings.concurrency,
            capacity: settings.adaptive_concurrency.map(|adaptive| Capacity::new(adaptive.floor, settings.concurrency)),
            adaptive_timeout: settings.adaptive_timeout.map(|adaptive| Timeout::new(adaptive, settings.timeout)),
            pace: Pace::new(&settings.breaker),
            per_second: settings.rate,
            running: 0,
            rate: settings.rate.and_then(|rate| Rate::new(rate, now)),
            rate_allows: Time(0),
            line: VecDeque::new(),
            last_to_fail: None,
            last_stamp: Time(0),
        }
    }

    /// The most calls that may run at once now, ramp-up aside.
    pub fn concurrency(&self) -> usize {
        self.capacity.as_ref().map_or(self.max_concurrency, Capacity::limit)
    }

    /// How long a call that starts now may take.
    pub fn timeout(&self) -> Duration {
        match &self.adaptive_timeout {
            Some(adaptive) if self.circuit.admits() == Admits::Any => adaptive.current(),
            _ => self.longest_timeout(),
        }
    }

    /// The timeout, or its ceiling if it adapts.
    pub fn longest_timeout(&self) -> Duration {
        self.circuit.timeout
    }

    /// Whether a rejected message is to be signalled as a failure.
    pub fn counts_rejects(&self) -> bool {
        self.circuit.counts_rejects()
    }

    /// How many calls a member with work may start now. With none, it keeps its place in the line.
    pub fn share(&mut self, member: Member) -> usize {
        self.join_line(member);
        let admits = self.circuit.admits();
        // Another consumer's message is the least like those that failed.
        if admits != Admits::Any && self.line.front().copied() == self.last_to_fail {
            self.line.rotate_left(1);
        }
        match admits {
            _ if self.line.front() != Some(&member) => 0,
            Admits::Any => self.free().div_ceil(self.line.len()),
            Admits::Canary | Admits::Probe => self.free().min(1),
            Admits::Nothing => 0,
        }
    }

    pub fn join_line(&mut self, member: Member) {
        if !self.line.contains(&member) {
            self.line.push_back(member);
        }
    }

    pub fn leave_line(&mut self, member: Member) {
        self.line.retain(|&waiting| waiting != member);
    }

    /// Whether no call runs, and no member waits to start one.
    pub fn is_idle(&self) -> bool {
        self.running == 0 && self.line.is_empty()
    }

    pub fn others_wait(&self, member: Member) -> bool {
        self.line.iter().any(|&waiting| waiting != member)
    }

    /// The member that could start a call now.
    pub fn next_in_line(&self, now: Time) -> Option<Member> {
        let open = self.free() > 0 && self.circuit.admits() != Admits::Nothing && self.held_until() <= now;
        self.line.front().copied().filter(|_| open)
    }

    fn free(&self) -> usize {
        let ramp = if self.circuit.admits() == Admits::Any { self.pace.allowed } else { usize::MAX };
        self.concurrency().min(ramp).saturating_sub(self.running)
    }

    /// Whether the downstream has asked that no call start now.
    pub fn is_paused(&self, now: Time) -> bool {
        now < self.pace.paused_until
    }

    fn held_until(&self) -> Time {
        self.rate_allows.max(self.pace.paused_until)
    }

    /// Whether the rate limit and any slow-down allow one more call, which must then be started.
    pub fn pass_rate(&mut self, now: Time) -> bool {
        if self.is_paused(now) {
            return false;
        }
        let passed = self.rate.as_mut().map_or(Ok(()), |rate| rate.take(now));
        passed.map_err(|at| self.rate_allows = at).is_ok()
    }

    /// Takes a slot, and returns the name of the call.
    pub fn start(&mut self, now: Time, votes: bool) -> Time {
        let call = self.stamp(now);
        self.running += 1;
        self.circuit.start(call, votes);
        if let Some(capacity) = &mut self.capacity {
            capacity.start(self.running);
        }
        call
    }

    /// Frees the call's slot, and returns the time by which to judge it if it failed.
    pub fn finish(&mut self, now: Time, member: Member, call: Time, signal: Signal) -> Time {
        self.running -= 1;
        if signal.is_failure() {
            self.last_to_fail = Some(member);
        }
        self.adapt(now, call, signal);
        match signal {
            Signal::SlowDown(pause) => self.pace.pause(now, pause),
            _ if self.circuit.state() == BreakerState::Closed => self.pace.finish(call),
            _ => self.pace.note_outage(),
        }
        self.circuit.finish(now, call, signal);
        let ended = self.stamp(now);
        self.circuit.outages.date_failure(call, ended)
    }

    fn adapt(&mut self, now: Time, call: Time, signal: Signal) {
        let flowing = || self.circuit.admits() == Admits::Any;
        match &mut self.adaptive_timeout {
            Some(timeout) if flowing() => timeout.record(now.since(call), signal),
            Some(timeout) => timeout.record_probe(now.since(call), signal),
            None => {}
        }
        let Some(capacity) = &mut self.capacity else { return };
        match signal {
            Signal::SlowDown(pause) => capacity.slow_down(now, call, pause),
            _ if flowing() && self.pace.allowed >= capacity.limit() => capacity.finish(now, now.since(call), signal),
            _ => capacity.interrupt(),
        }
    }

    /// The time, nudged so that no two events share one and their order is kept.
    fn stamp(&mut self, now: Time) -> Time {
        self.last_stamp = now.max(self.last_stamp + Duration::from_nanos(1));
        self.last_stamp
    }

    pub fn next_wake(&self, now: Time) -> Option<Time> {
        let throttled = Some(self.held_until()).filter(|&until| until > now);
        throttled.into_iter().chain(self.circuit.next_change()).min()
    }
}

/// Changes and readings from outside.
impl Gate {
    pub(super) fn set_concurrency(&mut self, concurrency: usize) {
        if std::mem::replace(&mut self.max_concurrency, concurrency) != concurrency {
            self.capacity.iter_mut().for_each(|capacity| capacity.set_ceiling(concurrency));
        }
    }

    pub(super) fn set_timeout(&mut self, timeout: Duration) {
        self.circuit.timeout = timeout;
        self.adaptive_timeout.iter_mut().for_each(|adaptive| adaptive.set_ceiling(timeout));
    }

    pub(super) fn set_rate(&mut self, now: Time, per_second: Option<f64>) {
        // A new limiter starts with an allowance, which setting the same rate again must not earn.
        if std::mem::replace(&mut self.per_second, per_second) != per_second {
            (self.rate, self.rate_allows) = (per_second.and_then(|rate| Rate::new(rate, now)), Time(0));
        }
    }

    pub(super) fn set_mode(&mut self, now: Time, mode: BreakerMode) {
        if self.circuit.state() != BreakerState::Closed {
            self.pace.note_outage();
        }
        let now = self.stamp(now);
        self.circuit.set_mode(now, mode);
    }

    pub(super) fn status(&mut self, now: Time) -> DownstreamStatus {
        let tally = self.circuit.tally(now);
        DownstreamStatus {
            breaker: self.circuit.state(),
            mode: self.circuit.mode(),
            would_open: self.circuit.would_open(now),
            failure_rate: tally.map(|tally| tally.failure_rate()),
            slow_call_rate: tally.map(|tally| tally.slow_rate()),
            concurrency: self.max_concurrency,
            limit: self.concurrency(),
            running: self.running,
            timeout: self.timeout(),
            rate: self.per_second,
            throttled_until: (now < self.pace.paused_until)
                .then(|| SystemTime::UNIX_EPOCH + self.pace.paused_until.since(Time(0))),
        }
    }
}
