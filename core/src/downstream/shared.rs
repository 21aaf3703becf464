use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Waker;

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use super::{Downstream, Gate, Member};
use crate::BreakerState;
use crate::observe::log;
use crate::time::Time;

/// A gate behind its lock, with the means to wake the consumers that wait at it.
#[derive(Debug)]
pub(super) struct Shared {
    name: String,
    state: Mutex<(Gate, Slab<Waker>)>,
}

/// One consumer's access to a shared gate.
pub(crate) struct Seat {
    shared: Arc<Shared>,
    pub member: Member,
}

impl Shared {
    pub fn new(settings: &Downstream) -> Self {
        let gate = Gate::new(settings, fastrand::u32(1..), Time::now());
        Self { name: settings.name.clone(), state: Mutex::new((gate, Slab::new())) }
    }

    pub fn join(self: &Arc<Self>, waker: Waker) -> Seat {
        let member = self.state.lock().1.insert(waker);
        Seat { shared: Arc::clone(self), member }
    }
}

impl Seat {
    /// Consumers with several gates lock them in this order.
    pub fn rank(&self) -> usize {
        Arc::as_ptr(&self.shared).addr()
    }

    /// Begins one consumer's turn at the gate.
    pub fn visit(&self, now: Time) -> Visit<'_> {
        let state = self.shared.state.lock();
        Visit { name: &self.shared.name, now, before: state.0.circuit.state(), state }
    }
}

/// A gate while it is locked. Dropping it wakes the members that the turn concerns.
pub(crate) struct Visit<'a> {
    name: &'a str,
    now: Time,
    before: BreakerState,
    state: MutexGuard<'a, (Gate, Slab<Waker>)>,
}

impl Deref for Visit<'_> {
    type Target = Gate;

    fn deref(&self) -> &Gate {
        &self.state.0
    }
}

impl DerefMut for Visit<'_> {
    fn deref_mut(&mut self) -> &mut Gate {
        &mut self.state.0
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let (gate, wakers) = &*self.state;
        let after = gate.circuit.state();
        if let Some(next) = gate.next_in_line(self.now) {
            wakers[next].wake_by_ref();
        }
        if self.before != after {
            wakers.iter().for_each(|(_, waker)| waker.wake_by_ref());
            log::breaker(self.name, self.before, after);
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let (gate, wakers) = &mut *self.shared.state.lock();
        gate.leave_line(self.member);
        wakers.remove(self.member);
        wakers.iter().for_each(|(_, waker)| waker.wake_by_ref());
    }
}
