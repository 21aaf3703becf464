use std::time::Duration;

use crate::BreakerState;
use crate::adapter::{Flow, Intake, Limits};
use crate::policy::breaker::{Admits, Circuit};
use crate::time::Time;

/// Runnable messages to keep in hand, at least.
const READ_AHEAD: usize = 2048;
/// How many messages further to look before each probe, in case all those in hand are bad.
const LOOK_AHEAD: usize = 1024;
/// How long before a probe the looking starts.
const LOOK_FOR: Duration = Duration::from_millis(500);

/// What the engine holds.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub messages: usize,
    pub bytes: usize,
    pub ready: usize,
}

/// Decides how much more to take from the source.
pub(super) struct Valve {
    limits: Limits,
    /// The probe that was last looked for, and how many more messages that look may take.
    look: (Time, usize),
}

impl Valve {
    pub fn new(limits: Limits) -> Self {
        Self { limits, look: (Time(0), 0) }
    }

    pub fn count_fresh_arrival(&mut self) {
        self.look.1 = self.look.1.saturating_sub(1);
    }

    pub fn flow(&mut self, now: Time, circuit: &Circuit, load: Load) -> Flow {
        let (intake, wanted) = match (circuit.state(), look_ahead(circuit)) {
            (BreakerState::Closed, _) => {
                (Intake::Open, READ_AHEAD.max(self.limits.concurrency * 2).saturating_sub(load.ready))
            }
            (_, Some(start)) if start <= now => {
                if self.look.0 != start {
                    self.look = (start, LOOK_AHEAD);
                }
                (Intake::Looking, self.look.1)
            }
            _ if circuit.admits() == Admits::Probe && load.ready == 0 => (Intake::Looking, LOOK_AHEAD),
            _ => (Intake::Paused, 0),
        };
        let flow = Flow {
            intake,
            messages: wanted.min(self.limits.messages.saturating_sub(load.messages)),
            bytes: self.limits.bytes.saturating_sub(load.bytes),
        };
        if intake == Intake::Open || flow.has_room() { flow } else { Flow::default() }
    }
}

/// While the breaker is open: when to start looking for the next probe.
pub(super) fn look_ahead(circuit: &Circuit) -> Option<Time> {
    circuit.next_probe().map(|(due, wait)| due - LOOK_FOR.min(wait / 2))
}
