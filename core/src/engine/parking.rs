//! Keeping only an index entry for messages that will not run soon, and reading them back in time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use super::slot::{Stage, Stub, Tenure};
use super::{Attempts, Engine, Gates, Id, Placement};
use crate::adapter::{Command, MAX_DELAY, Parked, Receipt, Ticket, Waiting};
use crate::policy::backoff;
use crate::policy::outages::Verdict;
use crate::time::Time;
use crate::{Jitter, Order};

/// Reading back begins this long before a message is due, and takes those due within twice as long.
const LEAD: Duration = Duration::from_millis(1500);
/// A message that is due sooner stays in memory.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(4);
/// How long a failure without a verdict stays in memory, where its refund can be stored if the breaker opens.
const VERDICT_WAIT: Duration = Duration::from_secs(3);
/// With this many parked, failures share their jitter in runs of `JITTER_RUN`. Neighbours in storage then fall due
/// together, and are read back together.
const MANY_PARKED: usize = 10_000;
const JITTER_RUN: u32 = 2048;

/// Which messages to park next, and which to read back.
#[derive(Default)]
pub(super) struct Parking {
    /// Stored, oldest first. Some may have moved on since.
    candidates: VecDeque<Id>,
    /// Candidates that were passed over to await their verdict, and until when.
    undecided: VecDeque<(Time, Id)>,
    /// Parked heads of lanes, by their index, which is smaller than an id.
    heads: BinaryHeap<Reverse<(Time, u32)>>,
    /// Parked messages behind one that is being read back. The order of arrival is their order in storage.
    followers: BinaryHeap<Reverse<Id>>,
    /// The head that was last read back past the buffer's bound.
    overdraft: Option<Id>,
    /// The shared jitter, and how many more failures it serves.
    roll: (f64, u32),
}

impl Parking {
    pub fn heads(&self) -> usize {
        self.heads.len()
    }

    pub fn next_wake(&self, now: Time) -> Option<Time> {
        let recall = self.heads.peek().map(|&Reverse((due, _))| due - LEAD);
        recall.into_iter().chain(self.undecided.front().map(|&(until, _)| until)).filter(|&at| at > now).min()
    }
}

impl<T: Clone> Engine<T> {
    /// Takes a message that an earlier owner stored.
    pub fn accept_parked(&mut self, now: Time, Parked { epoch, lane, size, ticket, delay }: Parked) {
        if self.stopping {
            return;
        }
        self.stats.received += 1;
        let due = if delay > MAX_DELAY { now } else { now + delay };
        let (id, before) = self.slots.push_parked(lane, epoch, Stub::new(ticket, due, size));
        // The few stragglers of a handover are soon done, and what follows them need not be stored.
        let slow = due > now || self.slots.parked() > self.rules.limits.messages;
        *self.slots.stalled(id) =
            self.rules.order == Order::Key && (slow || before.is_some_and(|before| *self.slots.stalled(before)));
        if before.is_none() {
            self.schedule(now, id);
        }
    }

    /// Stores a message's state, and stays its owner.
    pub(super) fn checkpoint(&mut self, id: Id, waiting: Waiting) {
        let slot = &mut self.slots[id];
        (slot.stored, slot.ticket, slot.version) = (true, None, slot.version.wrapping_add(1));
        let receipt = Receipt { id, version: slot.version };
        self.actions.commands.push(Command::Checkpoint(receipt, slot.record.clone(), waiting));
    }

    pub fn checkpointed(&mut self, Receipt { id, version }: Receipt, ticket: Ticket) {
        if self.slots.get(id).is_some_and(|slot| slot.version == version) {
            self.slots[id].ticket = Some(ticket);
            self.begin_marked_call(id);
            self.offer_for_parking(id);
        }
    }

    pub fn loaded(&mut self, now: Time, id: Id, record: T, attempts: Attempts, placement: Placement) {
        let Some(is_head) = self.slots.end_load(now, id, record, placement) else { return };
        self.slots[id].attempts = attempts.seen_at(now);
        if let Some(passed) = self.end_draw(id) {
            self.make_ready(now, id, attempts.last_failure().is_some(), Some(passed));
        } else if is_head {
            self.schedule(now, id);
        } else {
            self.slots.set_stage(id, Stage::Blocked);
            self.offer_for_parking(id);
        }
    }

    pub(super) fn offer_for_parking(&mut self, id: Id) {
        if !self.slots[id].is_idle() {
            return;
        }
        let (candidates, slots) = (&mut self.parking.candidates, &self.slots);
        candidates.push_back(id);
        if candidates.len() > 4 * slots.usage().held.messages + 1024 {
            *candidates =
                slots.iter().filter(|(_, slot)| slot.is_idle() && slot.ticket.is_some()).map(|(id, _)| id).collect();
        }
    }

    /// Queues a parked message that has become the head of its lane.
    pub(super) fn schedule_parked(&mut self, id: Id) {
        let Some(stub) = self.slots.stub(id) else { return };
        stub.is_head = true;
        if !stub.loading {
            self.parking.heads.push(Reverse((stub.due, id.index)));
        }
    }

    /// Stores all that follows a message which will hold up its lane, so that they pin neither the source's position
    /// nor memory. The rest of a whole partition is as well off in the source.
    pub(super) fn stall(&mut self, head: Id) {
        if self.rules.order != Order::Key {
            return;
        }
        self.slots[head].stalled = true;
        let mut next = self.slots.next(head);
        while let Some(id) = next.filter(|&id| !*self.slots.stalled(id)) {
            self.store_blocked(id);
            next = self.slots.next(id);
        }
    }

    /// Stores a runnable or running message and all that follows it. The head comes first, because a broker may
    /// give back what is stored before what is not.
    pub(super) fn store_with_followers(&mut self, head: Id) {
        let slot = &self.slots[head];
        if slot.tenure == Tenure::Orphaned {
            return;
        }
        if !slot.stored {
            self.checkpoint(head, Waiting { attempts: slot.attempts, delay: Duration::ZERO });
        }
        self.stall(head);
    }

    pub(super) fn store_blocked(&mut self, id: Id) {
        *self.slots.stalled(id) = true;
        if self.slots.get(id).is_some_and(|slot| !slot.stored) {
            self.checkpoint(id, Waiting::default());
        }
    }

    /// Frees the room of those that were read back to follow a message which now has long to wait.
    pub(super) fn end_recall(&mut self, head: Id) {
        self.slots.end_recall(head);
        let mut next = self.slots.next(head);
        while let Some(id) = next {
            if self.slots.get(id).is_some_and(|slot| slot.recalled) {
                self.slots.end_recall(id);
                self.offer_for_parking(id);
            } else if !self.slots.stub(id).is_some_and(|stub| std::mem::take(&mut stub.wanted)) {
                break;
            }
            next = self.slots.next(id);
        }
    }

    /// Parks all that can be parked, once messages that cannot run are in the way.
    pub(super) fn park_idle(&mut self, now: Time, gates: &Gates<'_>) {
        if self.parking.candidates.is_empty() && self.parking.undecided.is_empty() {
            return;
        }
        // No verdict can come while those that await one keep every other message out.
        let may_await =
            !(self.is_hungry() && self.is_full()) || gates.iter().any(|gate| gate.circuit.suspects_outage());
        while let Some((_, id)) = self.parking.undecided.pop_front_if(|&mut (until, _)| until <= now || !may_await) {
            self.parking.candidates.push_back(id);
        }
        let in_the_way = || self.slots.usage().idle.reaches(self.buffer().part(8)) || self.is_full();
        if self.parking.candidates.is_empty() || !in_the_way() {
            return;
        }
        while self.may_park()
            && let Some(id) = self.parking.candidates.pop_front()
        {
            let Some(slot) = self.slots.get(id).filter(|slot| slot.is_idle()) else { continue };
            let is_head = matches!(slot.stage, Stage::Waiting { .. });
            let gate = &*gates[self.routes[slot.route].rules.gate];
            let undecided = slot.attempts.pending() > 0 && self.verdict(gate, id) == Verdict::Pending;
            match slot.attempts.last_failure().map(|failed| failed + VERDICT_WAIT) {
                Some(until) if undecided && may_await && until > now => self.parking.undecided.push_back((until, id)),
                _ if is_head && slot.due < now + LONG_WAIT => {}
                _ => drop(self.park(id)),
            }
        }
    }

    fn may_park(&self) -> bool {
        self.slots.parked() < self.rules.parked
    }

    /// Says whether it could. The caller takes a ready message out of its queue.
    pub(super) fn park(&mut self, id: Id) -> bool {
        let slot = &self.slots[id];
        let Some(ticket) = slot.ticket.filter(|_| self.may_park() && !slot.recalled) else { return false };
        let (is_head, is_aside) = (!matches!(slot.stage, Stage::Blocked), matches!(slot.stage, Stage::Aside));
        if is_head {
            self.stop_timer(slot.due, id);
            self.end_recall(id);
        }
        self.actions.commands.push(Command::Parked(self.slots.park(id, ticket)));
        match self.slots.stub(id) {
            // Its shelf says when it is read back.
            Some(stub) if is_aside => stub.is_head = true,
            _ if is_head => self.schedule_parked(id),
            _ => {}
        }
        true
    }

    /// Reads back what will run soon, into half of the buffer. Those behind a head get half of that.
    pub(super) fn recall(&mut self, now: Time) {
        let due_within = |parking: &Parking, lead| parking.heads.peek().is_some_and(|head| head.0.0 <= now + lead);
        if due_within(&self.parking, LEAD) {
            while self.has_room_for_a_head()
                && due_within(&self.parking, LEAD * 2)
                && let Some(Reverse((_, index))) = self.parking.heads.pop()
            {
                let Some(id) = self.slots.at(index) else { continue };
                self.load_head(now, id);
            }
        }
        while !self.parking.followers.is_empty()
            && self.has_room_to_recall(4)
            && let Some(Reverse(id)) = self.parking.followers.pop()
        {
            if self.slots.stub(id).is_some_and(|stub| stub.wanted && !stub.is_head && !stub.loading) {
                self.load(now, id);
            }
        }
        if self.slots.len() == 0 && self.parking.heads.capacity() > 0 {
            self.parking = Parking::default();
            self.slots.shrink(self.rules.limits.messages * 2);
        }
    }

    pub(super) fn has_room_for_a_head(&self) -> bool {
        self.has_room_to_recall(2) || self.may_overdraw()
    }

    pub(super) fn load_head(&mut self, now: Time, id: Id) {
        self.load(now, id);
        if self.slots.usage().held.reaches(self.buffer()) {
            self.parking.overdraft = Some(id);
        }
    }

    fn has_room_to_recall(&self, parts: usize) -> bool {
        let usage = self.slots.usage();
        !(usage.recalled.reaches(self.buffer().part(parts)) || usage.held.reaches(self.buffer()))
    }

    /// One large message can fill the buffer, and be waiting for the very head that is to be read. So one head at a
    /// time may pass the bound in bytes.
    fn may_overdraw(&self) -> bool {
        let usage = self.slots.usage();
        let is_repaid = self.parking.overdraft.is_none_or(|id| self.slots.get(id).is_none());
        is_repaid && usage.recalled.messages == 0 && usage.held.messages < self.rules.limits.messages
    }

    fn load(&mut self, now: Time, id: Id) {
        let Some(&mut Stub { ticket, due, .. }) = self.slots.stub(id) else { return };
        self.slots.begin_load(id);
        self.actions.commands.push(Command::Load(id, self.slots.epoch(id), ticket));
        if let Some(next) = self.slots.next(id).filter(|_| due <= now)
            && let Some(follower) = self.slots.stub(next).filter(|stub| stub.due <= now && !stub.wanted)
        {
            follower.wanted = true;
            self.parking.followers.push(Reverse(next));
        }
    }

    /// Drops what refers to messages that the slots have just forgotten.
    pub(super) fn forget_parked(&mut self) {
        self.parking.heads.retain(|&Reverse((_, index))| self.slots.at(index).is_some());
        self.parking.followers.retain(|&Reverse(id)| self.slots.stub(id).is_some());
    }

    /// The wait after a message's `step`th failure.
    pub(super) fn backoff(&mut self, id: Id, step: u32) -> Duration {
        let roll = self.jitter();
        let slot = &mut self.slots[id];
        let retry = &self.routes[slot.route].rules.retry;
        let delay = backoff::delay(retry, step, slot.attempts.last_delay(), roll);
        if retry.jitter == Jitter::Decorrelated {
            slot.attempts.remember_delay(delay);
        }
        delay
    }

    /// A number in `0..1` that moves a delay.
    fn jitter(&mut self) -> f64 {
        let (roll, left) = &mut self.parking.roll;
        if *left == 0 || self.slots.parked() < MANY_PARKED {
            (*roll, *left) = (self.random.f64(), JITTER_RUN);
        }
        *left -= 1;
        *roll
    }
}
