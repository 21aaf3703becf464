use std::time::Duration;

use super::Engine;
use super::weight::Weight;
use crate::BreakerState;
use crate::adapter::{Flow, Intake, WaitsIn};
use crate::downstream::Gate;
use crate::policy::breaker::{Admits, Circuit};
use crate::time::Time;

/// Runnable messages to keep in hand, at least.
pub(super) const READ_AHEAD: usize = 2048;
/// How many messages further to look before each probe, in case all those in hand are bad.
const LOOK_AHEAD: usize = 1024;
/// How long before a probe the looking starts.
const LOOK_FOR: Duration = Duration::from_millis(500);

/// Decides how much more to take from the source.
pub(super) struct Valve {
    read_ahead: usize,
    /// The probe that was last looked for, and how many more messages that look may take.
    look: (Time, usize),
}

impl Valve {
    pub fn new(concurrency: usize) -> Self {
        Self { read_ahead: READ_AHEAD.max(concurrency * 2), look: (Time(0), 0) }
    }

    pub fn count_fresh_arrival(&mut self) {
        self.look.1 = self.look.1.saturating_sub(1);
    }

    fn flow(&mut self, now: Time, circuit: &Circuit, room: Weight, ready: usize) -> Flow {
        let (intake, wanted) = match (circuit.state(), look_ahead(circuit)) {
            (BreakerState::Closed, _) => (Intake::Open, self.read_ahead.saturating_sub(ready)),
            (_, Some(start)) if start <= now => {
                if self.look.0 != start {
                    self.look = (start, LOOK_AHEAD);
                }
                (Intake::Looking, self.look.1)
            }
            _ if circuit.admits() == Admits::Probe && ready == 0 => (Intake::Looking, LOOK_AHEAD),
            _ => (Intake::Paused, 0),
        };
        let flow = Flow { intake, messages: wanted.min(room.messages), bytes: room.bytes, concurrency: 0 };
        if intake == Intake::Open || flow.has_room() { flow } else { Flow::default() }
    }
}

impl<T: Clone> Engine<T> {
    pub(super) fn flow(&mut self, now: Time, gate: &Gate) -> Flow {
        let (usage, mut room) = (self.slots.usage(), self.room());
        if self.rules.waits_in == WaitsIn::Engine {
            self.crowding.review(now, usage, room, &mut self.actions.commands);
            // In steps, so that a partition is paused before it has taken everything.
            room = if self.crowding.holds_intake { Weight::default() } else { room.part(2) };
        }
        // A backlog of retries must not keep new messages out.
        let recalled = if gate.circuit.state() == BreakerState::Closed { usage.recalled.messages } else { 0 };
        let flow = self.valve.flow(now, &gate.circuit, room, self.ready.len().saturating_sub(recalled));
        Flow { concurrency: gate.concurrency(), ..flow }
    }

    pub(super) fn buffer(&self) -> Weight {
        Weight { messages: self.rules.limits.messages, bytes: self.rules.limits.bytes }
    }

    /// What is free for new messages. While any are parked, half of the buffer is kept for reading those back.
    fn room(&self) -> Weight {
        let (buffer, usage) = (self.buffer(), self.slots.usage());
        let free = buffer - usage.held;
        let half = Weight { messages: buffer.messages / 2, ..buffer.part(2) };
        if self.slots.parked() == 0 { free } else { free.min(half - (usage.held - usage.recalled)) }
    }

    /// Whether the source is kept waiting for lack of room.
    pub(super) fn is_full(&self) -> bool {
        !self.room().has_room() || self.crowding.has_paused()
    }

    /// Whether giving messages back to the broker would let others in.
    pub(super) fn could_make_room(&self) -> bool {
        self.rules.waits_in != WaitsIn::Engine && self.is_full()
    }
}

/// While the breaker is open: when to start looking for the next probe.
pub(super) fn look_ahead(circuit: &Circuit) -> Option<Time> {
    circuit.next_probe().map(|(due, wait)| due - LOOK_FOR.min(wait / 2))
}
