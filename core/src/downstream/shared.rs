use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::{Downstream, DownstreamStatus, Gate, HealthCheck, Member};
use crate::observe::log;
use crate::policy::breaker::Admits;
use crate::time::Time;
use crate::{BreakerMode, BreakerState};

/// A gate behind its lock, with the means to wake the consumers that wait at it.
#[derive(Debug)]
pub(super) struct Shared {
    name: String,
    health_check: Option<HealthCheck>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    gate: Gate,
    wakers: Slab<Waker>,
    /// The health check that was last started, and its task.
    check: Option<(Time, AbortHandle)>,
}

impl State {
    fn wake_all(&self) {
        self.wakers.iter().for_each(|(_, waker)| waker.wake_by_ref());
    }

    fn stop_check(&mut self) {
        if let Some((_, task)) = self.check.take() {
            task.abort();
        }
    }
}

/// One consumer's access to a shared gate.
pub(crate) struct Seat {
    shared: Arc<Shared>,
    pub member: Member,
}

impl Shared {
    pub fn new(settings: &Downstream) -> Self {
        let gate = Gate::new(settings, fastrand::u32(1..), Time::now());
        let state = Mutex::new(State { gate, wakers: Slab::new(), check: None });
        Self { name: settings.name.clone(), health_check: settings.health_check.clone(), state }
    }

    pub fn join(self: &Arc<Self>, waker: Waker) -> Seat {
        let member = self.state.lock().wakers.insert(waker);
        Seat { shared: Arc::clone(self), member }
    }

    pub fn status(&self) -> DownstreamStatus {
        self.state.lock().gate.status(Time::now())
    }

    /// Changes the gate from outside any consumer's turn.
    pub fn change(self: &Arc<Self>, change: impl FnOnce(&mut Gate, Time)) {
        let now = Time::now();
        let mut visit = self.visit(now);
        change(&mut visit, now);
        visit.state.wake_all();
    }

    fn visit(self: &Arc<Self>, now: Time) -> Visit<'_> {
        let state = self.state.lock();
        let circuit = &state.gate.circuit;
        Visit { shared: self, now, before: (circuit.state(), circuit.mode(), circuit.admits()), state, news: None }
    }

    /// Keeps a task running for the health check that the breaker wants, and for no other.
    fn tend_check(self: &Arc<Self>, health_check: &HealthCheck, state: &mut State) {
        let wanted = state.gate.circuit.wanted_check().filter(|_| !state.wakers.is_empty());
        if wanted == state.check.as_ref().map(|&(check, _)| check) {
            return;
        }
        state.stop_check();
        let (Some(check), Ok(runtime)) = (wanted, Handle::try_current()) else { return };
        let (shared, result) = (Arc::clone(self), health_check.clone().run(state.gate.longest_timeout()));
        let task = runtime.spawn(async move {
            let result = result.await;
            if let Err(error) = &result {
                tracing::info!(downstream = shared.name, error, "the health check failed; the breaker stays open");
            }
            shared.change(|gate, now| gate.circuit.finish_check(now, check, result.is_ok()));
        });
        state.check = Some((check, task.abort_handle()));
    }
}

impl Seat {
    /// Consumers with several gates lock them in this order.
    pub fn rank(&self) -> usize {
        Arc::as_ptr(&self.shared).addr()
    }

    /// Begins one consumer's turn at the gate.
    pub fn visit(&self, now: Time) -> Visit<'_> {
        self.shared.visit(now)
    }
}

/// A gate while it is locked. Dropping it wakes the members that the turn concerns.
pub(crate) struct Visit<'a> {
    shared: &'a Arc<Shared>,
    now: Time,
    before: (BreakerState, BreakerMode, Admits),
    state: MutexGuard<'a, State>,
    /// Dropped after `state`, since a log's subscriber may be slow, or read the downstream's status.
    news: Option<News<'a>>,
}

enum News<'a> {
    Mode(&'a str, BreakerMode),
    State(&'a str, BreakerState, BreakerState),
}

impl Drop for News<'_> {
    fn drop(&mut self) {
        match *self {
            Self::Mode(downstream, mode) => tracing::warn!(downstream, ?mode, "the breaker's mode was changed"),
            Self::State(downstream, from, to) => log::breaker(downstream, from, to),
        }
    }
}

impl Deref for Visit<'_> {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        &self.state.gate
    }
}

impl DerefMut for Visit<'_> {
    fn deref_mut(&mut self) -> &mut Gate {
        &mut self.state.gate
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let (shared, state) = (self.shared, &mut *self.state);
        let (circuit, (was, old_mode, admitted)) = (&state.gate.circuit, self.before);
        let (is, mode) = (circuit.state(), circuit.mode());
        if let Some(next) = state.gate.next_in_line(self.now) {
            state.wakers[next].wake_by_ref();
        }
        // Members with only retries leave the line while untried messages are wanted.
        if was != is || (admitted != Admits::Probe && circuit.admits() == Admits::Probe) {
            state.wake_all();
        }
        if mode != old_mode {
            self.news = Some(News::Mode(&shared.name, mode));
        } else if was != is {
            self.news = Some(News::State(&shared.name, was, is));
        }
        if let Some(health_check) = &shared.health_check {
            shared.tend_check(health_check, state);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let state = &mut *self.shared.state.lock();
        state.gate.leave_line(self.member);
        state.wakers.remove(self.member);
        state.wake_all();
        if state.wakers.is_empty() {
            state.stop_check();
        }
    }
}
