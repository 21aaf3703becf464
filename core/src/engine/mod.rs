//! Decides what happens to each message. It does no I/O and reads no clock, and a message is an opaque `T` to it.

mod admission;
mod attempts;
mod blame;
mod crowding;
mod flow;
mod handover;
mod lanes;
mod outcome;
mod parking;
mod ready;
mod slot;
mod slots;
mod suspects;
mod weight;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

pub use attempts::Attempts;
use crowding::Crowding;
use flow::Valve;
use handover::Handover;
pub use lanes::Id;
pub(crate) use outcome::{Notice, Outcome};
use parking::{LONG_WAIT, Parking};
use ready::Ready;
use slot::Stage;
use slots::Slots;
use suspects::Suspects;
pub(crate) use suspects::{Claim, Turn};

use crate::adapter::{Command, Delivery, Flow, Lane, Limits, MAX_DELAY, Waiting, WaitsIn};
use crate::downstream::{Gate, Member};
use crate::time::Time;
use crate::{Order, Retry, Stats};

pub(crate) struct Rules {
    pub retry: Retry,
    pub limits: Limits,
    /// The most messages to park.
    pub parked: usize,
    pub order: Order,
    pub timeout: Duration,
    pub waits_in: WaitsIn,
    /// How long running calls get when their epoch ends.
    pub grace: Duration,
    pub member: Member,
    pub seed: u64,
}

/// A call to start.
pub(crate) struct Job<T> {
    pub id: Id,
    pub record: T,
    pub attempt: u32,
    pub timeout: Duration,
}

/// What the engine wants done. The driver empties it after each turn.
pub(crate) struct Actions<T> {
    pub jobs: Vec<Job<T>>,
    pub cancels: Vec<Id>,
    pub commands: Vec<Command<T>>,
    pub notices: Vec<Notice<T>>,
}

pub(crate) struct Engine<T> {
    rules: Rules,
    slots: Slots<T>,
    ready: Ready,
    timers: BTreeSet<(Time, Id)>,
    parking: Parking,
    crowding: Crowding,
    suspects: Suspects,
    /// Messages whose last attempt failed, oldest first.
    accused: VecDeque<Id>,
    handovers: Vec<Handover>,
    valve: Valve,
    running_retries: usize,
    next_hold_check: Time,
    saw_open: bool,
    stopping: bool,
    random: fastrand::Rng,
    stats: Stats,
    pub actions: Actions<T>,
}

impl<T: Clone> Engine<T> {
    pub fn new(rules: Rules) -> Self {
        Self {
            slots: Slots::new(),
            ready: Ready::default(),
            timers: BTreeSet::new(),
            parking: Parking::default(),
            crowding: Crowding::default(),
            suspects: Suspects::default(),
            accused: VecDeque::new(),
            handovers: Vec::new(),
            valve: Valve::new(rules.limits.concurrency),
            running_retries: 0,
            next_hold_check: Time(0),
            saw_open: false,
            stopping: false,
            random: fastrand::Rng::with_seed(rules.seed),
            stats: Stats::default(),
            actions: Actions { jobs: Vec::new(), cancels: Vec::new(), commands: Vec::new(), notices: Vec::new() },
            rules,
        }
    }

    pub fn accept(&mut self, now: Time, delivery: Delivery<T>, lane: Option<Lane>, size: usize) {
        if self.stopping {
            return;
        }
        self.stats.received += 1;
        let Waiting { attempts, delay } = delivery.waiting.unwrap_or_default();
        if attempts.last_failure().is_none() {
            self.valve.count_fresh_arrival();
        }
        let (id, before) = self.slots.push(now, lane, delivery.epoch, delivery.record, size);
        if delivery.waiting.is_some() {
            let slot = &mut self.slots[id];
            slot.due = if delay > MAX_DELAY { now } else { now + delay };
            slot.attempts = attempts.seen_at(now);
        }
        let Some(before) = before else { return self.schedule(now, id) };
        self.slots.set_stage(id, Stage::Blocked);
        if *self.slots.stalled(before) {
            self.store_blocked(id);
        }
    }

    /// Acts on all that is due, starts what may start, and returns how much more the source may deliver.
    pub fn advance(&mut self, now: Time, gate: &mut Gate, ask: impl FnOnce(Claim) -> Turn) -> Flow {
        gate.circuit.advance(now);
        self.judge_accused(now, gate);
        while let Some(&(due, id)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            self.make_ready(id, true);
        }
        match ask(self.claim(gate)) {
            Turn::Shared => self.admit(now, gate),
            Turn::Alone => self.admit_suspect(now, gate),
            Turn::Wait => gate.leave_line(self.rules.member),
        }
        self.review_probation(now, gate);
        self.store_refunds(now, gate);
        self.make_room_to_look_further(now, gate);
        self.review_long_held(now, gate);
        self.advance_handovers(now);
        if self.stopping {
            return Flow::default();
        }
        self.park_idle(now, gate);
        self.recall(now);
        self.flow(now, gate)
    }

    /// When `advance` next has something to do, if no event comes first.
    pub fn next_wake(&self, now: Time, gate: &Gate) -> Option<Time> {
        [
            self.timers.first().map(|&(due, _)| due),
            self.next_judgement(now, gate),
            self.next_handover_deadline(),
            self.may_hold_too_long().then_some(self.next_hold_check),
            self.parking.next_wake(now),
            self.crowding.next_wake().filter(|_| !self.stopping),
            self.suspects.next_wake(now),
            flow::look_ahead(&gate.circuit).filter(|&start| start > now),
            gate.next_wake(now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn stats(&self) -> Stats {
        let (parked, held) = (self.slots.parked(), self.slots.usage().held);
        Stats {
            buffered: self.slots.len() - parked,
            buffered_bytes: held.bytes,
            waiting: self.timers.len() + self.parking.heads(),
            parked,
            ..self.stats
        }
    }

    /// Whether a free slot would find nothing to run.
    pub fn is_hungry(&self) -> bool {
        self.ready.len() == 0 && self.stats.running == 0
    }

    /// Queues the head of a lane, for now or for its due time.
    fn schedule(&mut self, now: Time, id: Id) {
        let Some(slot) = self.slots.get(id) else { return self.schedule_parked(id) };
        let due = slot.due;
        if due <= now {
            // A backlog that is read back is older than any new message, and would keep them all waiting.
            let in_backlog = slot.recalled && self.slots.usage().recalled.messages > flow::READ_AHEAD;
            return self.make_ready(id, in_backlog || slot.attempts.last_failure().is_some());
        }
        let long = due > now + LONG_WAIT;
        self.slots.set_stage(id, Stage::Waiting { long });
        self.timers.insert((due, id));
        self.stall(id);
        if long {
            self.end_recall(id);
        }
    }

    fn make_ready(&mut self, id: Id, retry: bool) {
        self.slots.set_stage(id, Stage::Ready);
        if self.slots[id].attempts.deaths() > 0 { self.suspect(id) } else { self.ready.push(id, retry) }
    }

    /// Forgets the head of a lane, and lets the next message in it go.
    fn release(&mut self, now: Time, id: Id) -> T {
        let (record, next) = self.slots.pop(id);
        next.into_iter().for_each(|next| self.schedule(now, next));
        record
    }
}
