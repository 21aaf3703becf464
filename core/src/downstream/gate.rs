use std::collections::VecDeque;
use std::time::Duration;

use super::Downstream;
use crate::BreakerState;
use crate::policy::breaker::{Admits, Circuit, Signal};
use crate::policy::rate::Rate;
use crate::time::Time;

/// Calls allowed at once just after an outage. Each that ends allows one more, so it doubles per round.
const RAMP_START: usize = 4;

/// One of the consumers that share a gate.
pub(crate) type Member = usize;

/// Decides which calls reach a downstream: breaker, bulkhead, ramp-up and rate, with consumers taking turns.
#[derive(Debug)]
pub(crate) struct Gate {
    /// Tells this gate's failures from those seen by another process.
    pub id: u32,
    pub circuit: Circuit,
    concurrency: usize,
    timeout: Duration,
    ramp: usize,
    running: usize,
    rate: Option<Rate>,
    throttled_until: Time,
    line: VecDeque<Member>,
    last_to_fail: Option<Member>,
    last_stamp: Time,
}

impl Gate {
    pub fn new(settings: &Downstream, id: u32, now: Time) -> Self {
        Self {
            id,
            circuit: Circuit::new(settings.breaker.clone(), settings.timeout),
            concurrency: settings.concurrency,
            timeout: settings.timeout,
            ramp: settings.concurrency,
            running: 0,
            rate: settings.rate.and_then(|rate| Rate::new(rate, now)),
            throttled_until: Time(0),
            line: VecDeque::new(),
            last_to_fail: None,
            last_stamp: Time(0),
        }
    }

    /// The most calls that may run at once now, ramp-up aside.
    pub fn concurrency(&self) -> usize {
        self.concurrency
    }

    pub fn counts_rejects(&self) -> bool {
        false
    }

    /// How long a call that starts now may take.
    pub fn timeout(&self) -> Duration {
        self.timeout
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
        let open = self.free() > 0 && self.circuit.admits() != Admits::Nothing && self.throttled_until <= now;
        self.line.front().copied().filter(|_| open)
    }

    fn free(&self) -> usize {
        let limit = if self.circuit.admits() == Admits::Any { self.ramp } else { self.concurrency };
        limit.saturating_sub(self.running)
    }

    /// Whether the rate limit allows one more call, which must then be started.
    pub fn pass_rate(&mut self, now: Time) -> bool {
        let passed = self.rate.as_mut().map_or(Ok(()), |rate| rate.take(now));
        passed.map_err(|at| self.throttled_until = at).is_ok()
    }

    /// Takes a slot, and returns the name of the call.
    pub fn start(&mut self, now: Time, votes: bool) -> Time {
        let call = self.stamp(now);
        self.running += 1;
        self.circuit.start(call, votes);
        call
    }

    /// Frees the call's slot, and returns the time by which to judge it if it failed.
    pub fn finish(&mut self, now: Time, member: Member, call: Time, signal: Signal) -> Time {
        self.running -= 1;
        if !matches!(signal, Signal::Success | Signal::Neutral | Signal::SlowDown(_)) {
            self.last_to_fail = Some(member);
        }
        let was_closed = self.circuit.state() == BreakerState::Closed;
        self.circuit.finish(now, call, signal);
        self.ramp = if was_closed { self.ramp + 1 } else { RAMP_START }.min(self.concurrency);
        let ended = self.stamp(now);
        self.circuit.outages.date_failure(call, ended)
    }

    /// The time, nudged so that no two events share one and their order is kept.
    fn stamp(&mut self, now: Time) -> Time {
        self.last_stamp = now.max(self.last_stamp + Duration::from_nanos(1));
        self.last_stamp
    }

    pub fn next_wake(&self, now: Time) -> Option<Time> {
        let throttled = Some(self.throttled_until).filter(|&until| until > now);
        throttled.into_iter().chain(self.circuit.next_change()).min()
    }
}
