//! Lets one consumer have the process to itself, to see whether a message kills it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::task::Waker;

use parking_lot::Mutex;
use slab::Slab;

use crate::engine::{Claim, Turn};

static PROCESS: LazyLock<Arc<Room>> = LazyLock::new(Arc::default);

#[derive(Default)]
pub(super) struct Room {
    /// Whether anyone is in the line, readable without the lock.
    claimed: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    members: Slab<Member>,
    line: VecDeque<usize>,
}

struct Member {
    waker: Waker,
    /// It runs no call, and starts none without asking.
    quiet: bool,
}

/// One consumer's place in a room.
pub(super) struct Pass {
    room: Arc<Room>,
    member: usize,
    must_ask: bool,
}

impl Room {
    pub fn of_process() -> Arc<Self> {
        Arc::clone(&PROCESS)
    }

    pub fn enter(self: Arc<Self>, waker: Waker) -> Pass {
        let member = self.state.lock().members.insert(Member { waker, quiet: false });
        Pass { room: self, member, must_ask: false }
    }
}

impl Pass {
    pub fn turn(&mut self, Claim { wants_to_run_alone, is_quiet }: Claim) -> Turn {
        if !wants_to_run_alone && !self.must_ask && !self.room.claimed.load(Ordering::Acquire) {
            return Turn::Shared;
        }
        let State { members, line } = &mut *self.room.state.lock();
        let moves = wants_to_run_alone != line.contains(&self.member);
        if moves {
            line.retain(|&member| member != self.member);
            line.extend(wants_to_run_alone.then_some(self.member));
        }
        self.must_ask = !line.is_empty();
        self.room.claimed.store(self.must_ask, Ordering::Release);
        let quiet = is_quiet && self.must_ask;
        let was_quiet = std::mem::replace(&mut members[self.member].quiet, quiet);
        let mut others = members.iter().filter(|&(member, _)| member != self.member).map(|(_, other)| other);
        if moves || (quiet && !was_quiet) {
            others.clone().for_each(|other| other.waker.wake_by_ref());
        }
        match line.front() {
            None => Turn::Shared,
            Some(&first) if first == self.member && others.all(|other| other.quiet) => Turn::Alone,
            Some(_) => Turn::Wait,
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let State { members, line } = &mut *self.room.state.lock();
        members.remove(self.member);
        line.retain(|&member| member != self.member);
        if self.room.claimed.swap(!line.is_empty(), Ordering::AcqRel) {
            members.iter().for_each(|(_, other)| other.waker.wake_by_ref());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turn(pass: &mut Pass, wants_to_run_alone: bool, is_quiet: bool) -> Turn {
        pass.turn(Claim { wants_to_run_alone, is_quiet })
    }

    #[test]
    fn one_runs_alone_only_once_every_other_is_quiet() {
        let room = Arc::new(Room::default());
        let [mut a, mut b, mut c] = [(); 3].map(|()| Arc::clone(&room).enter(Waker::noop().clone()));
        assert_eq!(turn(&mut b, false, true), Turn::Shared);
        assert_eq!(turn(&mut a, true, true), Turn::Wait, "b may have started a call since");
        assert_eq!([turn(&mut b, true, true), turn(&mut c, false, false)], [Turn::Wait; 2]);
        assert_eq!(turn(&mut a, true, true), Turn::Wait);
        turn(&mut c, false, true);
        assert_eq!([turn(&mut a, true, true), turn(&mut b, true, true)], [Turn::Alone, Turn::Wait]);
        drop(a);
        assert_eq!([turn(&mut b, true, true), turn(&mut c, false, true)], [Turn::Alone, Turn::Wait]);
        assert_eq!([turn(&mut b, false, true), turn(&mut c, false, true)], [Turn::Shared; 2]);
    }
}
