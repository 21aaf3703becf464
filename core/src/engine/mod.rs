//! Decides what happens to each message. It does no I/O and reads no clock, and a message is an opaque `T` to it.

mod admission;
mod attempts;
mod blame;
mod flow;
mod handover;
mod lanes;
mod outcome;
mod ready;
mod slots;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

pub use attempts::Attempts;
use flow::{Load, Valve};
use handover::Handover;
use lanes::{Lanes, Place};
pub(crate) use outcome::{Notice, Outcome};
use ready::Ready;
pub use slots::Id;
use slots::{Slot, Slots, Stage, Tenure};

use crate::adapter::{Command, Delivery, Flow, Limits, MAX_DELAY, Waiting, WaitsIn};
use crate::downstream::{Gate, Member};
use crate::time::Time;
use crate::{Retry, Stats};

pub(crate) struct Rules {
    pub retry: Retry,
    pub limits: Limits,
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
    lanes: Lanes,
    ready: Ready,
    timers: BinaryHeap<Reverse<(Time, Id)>>,
    /// Messages whose last attempt failed, oldest first.
    accused: VecDeque<Id>,
    handovers: Vec<Handover>,
    valve: Valve,
    running_retries: usize,
    next_hold_check: Time,
    saw_open: bool,
    stopping: bool,
    jitter: fastrand::Rng,
    stats: Stats,
    pub actions: Actions<T>,
}

impl<T: Clone> Engine<T> {
    pub fn new(rules: Rules) -> Self {
        Self {
            slots: Slots::new(),
            lanes: Lanes::default(),
            ready: Ready::default(),
            timers: BinaryHeap::new(),
            accused: VecDeque::new(),
            handovers: Vec::new(),
            valve: Valve::new(rules.limits),
            running_retries: 0,
            next_hold_check: Time(0),
            saw_open: false,
            stopping: false,
            jitter: fastrand::Rng::with_seed(rules.seed),
            stats: Stats::default(),
            actions: Actions { jobs: Vec::new(), cancels: Vec::new(), commands: Vec::new(), notices: Vec::new() },
            rules,
        }
    }

    pub fn accept(&mut self, now: Time, delivery: Delivery<T>, lane: Option<u64>, size: usize) {
        if self.stopping {
            return;
        }
        self.stats.received += 1;
        let Waiting { attempts, delay } = delivery.waiting.unwrap_or_default();
        if attempts.last_failure().is_none() {
            self.valve.count_fresh_arrival();
        }
        let id = self.slots.insert(Slot {
            record: delivery.record,
            epoch: delivery.epoch,
            lane,
            size,
            arrived: now,
            due: if delay > MAX_DELAY { now } else { now + delay },
            attempts: attempts.seen_at(now),
            stored: delivery.waiting.is_some(),
            stage: Stage::Blocked,
            tenure: Tenure::Owned,
            next: None,
        });
        match lane.map_or(Place::Head, |lane| self.lanes.join(&mut self.slots, lane, id)) {
            Place::Head => self.schedule(now, id),
            Place::Behind { stalled: true } => self.store_blocked(id),
            Place::Behind { stalled: false } => {}
        }
    }

    /// Acts on all that is due, starts what may start, and returns how much more the source may deliver.
    pub fn advance(&mut self, now: Time, gate: &mut Gate) -> Flow {
        gate.circuit.advance(now);
        self.judge_accused(now, gate);
        while let Some(&Reverse((due, id))) = self.timers.peek()
            && due <= now
        {
            self.timers.pop();
            self.slots[id].stage = Stage::Ready;
            self.ready.push(id, true);
        }
        self.admit(now, gate);
        self.store_refunds(now, gate);
        self.requeue_to_look_further(now, gate);
        self.requeue_long_held(now);
        self.advance_handovers(now);
        if self.stopping {
            return Flow::default();
        }
        let load = Load { messages: self.slots.len(), bytes: self.slots.bytes(), ready: self.ready.len() };
        self.valve.flow(now, &gate.circuit, load)
    }

    /// When `advance` next has something to do, if no event comes first.
    pub fn next_wake(&self, now: Time, gate: &Gate) -> Option<Time> {
        let holds = self.rules.waits_in != WaitsIn::Engine && self.ready.len() > 0;
        [
            self.timers.peek().map(|&Reverse((due, _))| due),
            self.next_judgement(now, gate),
            self.next_handover_deadline(),
            holds.then_some(self.next_hold_check),
            flow::look_ahead(&gate.circuit).filter(|&start| start > now),
            gate.next_wake(now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn stats(&self) -> Stats {
        Stats {
            buffered: self.slots.len(),
            buffered_bytes: self.slots.bytes(),
            waiting: self.timers.len(),
            ..self.stats
        }
    }

    /// Whether a free slot would find nothing to run.
    pub fn is_hungry(&self) -> bool {
        self.ready.len() == 0 && self.stats.running == 0
    }

    fn is_full(&self) -> bool {
        self.slots.len() >= self.rules.limits.messages || self.slots.bytes() >= self.rules.limits.bytes
    }

    /// Whether giving messages back to the broker would let others in.
    fn could_make_room(&self) -> bool {
        self.is_full() && self.rules.waits_in != WaitsIn::Engine
    }

    /// Queues the head of a lane, for now or for its due time.
    fn schedule(&mut self, now: Time, id: Id) {
        let slot = &mut self.slots[id];
        if slot.due <= now {
            slot.stage = Stage::Ready;
            self.ready.push(id, slot.attempts.last_failure().is_some());
            return;
        }
        slot.stage = Stage::Waiting;
        self.timers.push(Reverse((slot.due, id)));
        if slot.lane.is_some_and(|lane| self.lanes.stall(lane)) {
            let mut follower = slot.next;
            while let Some(id) = follower {
                self.store_blocked(id);
                follower = self.slots[id].next;
            }
        }
    }

    /// Stores a message that waits behind a retry, so that it does not pin the source's position.
    fn store_blocked(&mut self, id: Id) {
        let slot = &mut self.slots[id];
        if !std::mem::replace(&mut slot.stored, true) {
            self.actions.commands.push(Command::Checkpoint(slot.record.clone(), Waiting::default()));
        }
    }

    /// Forgets the head of a lane, and lets the next message in it go.
    fn release(&mut self, now: Time, id: Id) -> T {
        let slot = self.slots.remove(id);
        if let Some(lane) = slot.lane {
            self.lanes.advance(lane, slot.next, slot.next.is_some_and(|next| self.slots[next].stored));
        }
        if let Some(next) = slot.next {
            self.schedule(now, next);
        }
        slot.record
    }
}
