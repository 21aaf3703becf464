use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use slab::Slab;

use super::{Downstream, Gate, Member};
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

    pub fn join(self: &Arc<Self>) -> Seat {
        let member = self.state.lock().1.insert(Waker::noop().clone());
        Seat { shared: Arc::clone(self), member }
    }
}

impl Seat {
    /// Runs one consumer's turn at the gate, then wakes the others that it concerns.
    pub fn turn<T>(&self, now: Time, waker: &Waker, turn: impl FnOnce(&mut Gate) -> T) -> T {
        let mut state = self.shared.state.lock();
        let (gate, wakers) = &mut *state;
        wakers[self.member].clone_from(waker);
        let before = gate.circuit.state();
        let result = turn(gate);
        let after = gate.circuit.state();
        if let Some(next) = gate.next_in_line(now) {
            wakers[next].wake_by_ref();
        }
        if before != after {
            wakers.iter().for_each(|(_, waker)| waker.wake_by_ref());
            drop(state);
            log::breaker(&self.shared.name, before, after);
        }
        result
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
