//! What the engine knows of one message.

use std::sync::Arc;

use super::tenants::TenantId;
use super::weight::Weight;
use super::{Attempts, Id, Placement, RouteId};
use crate::adapter::{Cause, Reason, Ticket};
use crate::time::Time;

/// A message that is in memory.
pub(super) struct Slot<T> {
    pub record: T,
    pub size: usize,
    pub arrived: Time,
    pub due: Time,
    pub attempts: Attempts,
    /// The route that it belongs to, and the one where it is now.
    pub home: RouteId,
    pub route: RouteId,
    pub tenant: TenantId,
    /// Why its own route has given up on it.
    pub cause: Option<Arc<Cause>>,
    /// The largest batch that it may join, since a larger one failed.
    pub batch_limit: u32,
    /// It comes from a side queue, so there is no point in setting it aside.
    pub returned: bool,
    pub tenure: Tenure,
    /// The adapter has been asked to store it, or read it from storage.
    pub stored: bool,
    /// Its lane has waited for a retry, so all that follows it is stored.
    pub stalled: bool,
    /// Counts its checkpoints, so that the receipt for an old one is ignored.
    pub version: u32,
    /// Where its newest checkpoint is, once that is confirmed.
    pub ticket: Option<Ticket>,
    pub id: Id,
    /// Changed through `Slots`, which keeps count, as is `recalled`.
    pub stage: Stage,
    /// It was read back to be run soon.
    pub recalled: bool,
}

/// A message whose body is only in the adapter's storage.
pub(super) struct Stub {
    pub ticket: Ticket,
    pub due: Time,
    pub size: u32,
    pub stalled: bool,
    pub is_head: bool,
    /// It is in line to be read back, or is being read.
    pub wanted: bool,
    pub loading: bool,
}

pub(super) enum Stage {
    /// Not yet placed, or on its way from one stage to another.
    Moving,
    /// Behind another message in its lane.
    Blocked,
    /// Not yet due.
    Waiting {
        long: bool,
    },
    Ready,
    /// Runnable, but on a shelf.
    Aside,
    /// It is a dead letter that holds its key.
    Holding,
    Running {
        call: Time,
        retry: bool,
        mark: Mark,
        /// How many messages share the call.
        size: u32,
    },
    /// Its last attempt failed, and the verdict is awaited.
    Accused(Box<Accusation>),
    /// The adapter is storing a copy.
    Storing {
        dead: bool,
    },
}

/// A note in storage that a call is in progress, which outlives the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    None,
    /// The call begins when the note is confirmed.
    Pending,
    Stored,
}

pub(super) struct Accusation {
    pub reason: Reason,
    pub error: String,
    pub unavailable: bool,
    /// The handler said that it can never succeed.
    pub refused: bool,
    /// When the call began. One that hangs may fail after the outage that it met has ended.
    pub call: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tenure {
    Owned,
    /// Its epoch is ending: the result still counts, but it will not run here again.
    Leaving,
    /// Its epoch has ended. It holds its lane until its call returns.
    Orphaned,
}

impl<T> Slot<T> {
    /// Whether nothing is in progress for it.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.stage, Stage::Blocked | Stage::Waiting { .. } | Stage::Ready | Stage::Aside | Stage::Holding)
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Blocked | Stage::Waiting { long: true } | Stage::Aside) && !self.recalled
    }

    /// Ends any detour.
    pub fn go_home(&mut self) {
        (self.route, self.cause, self.batch_limit) = (self.home, None, u32::MAX);
    }

    pub fn new(id: Id, record: T, size: usize, now: Time, Placement { route, tenant }: Placement) -> Self {
        let (attempts, tenure, stage) = (Attempts::default(), Tenure::Owned, Stage::Moving);
        let (stored, stalled, recalled) = (false, false, false);
        Self {
            record,
            size,
            arrived: now,
            due: now,
            attempts,
            home: route,
            route,
            tenant,
            cause: None,
            batch_limit: u32::MAX,
            returned: false,
            tenure,
            stored,
            stalled,
            version: 0,
            ticket: None,
            id,
            stage,
            recalled,
        }
    }
}

impl Stub {
    pub fn new(ticket: Ticket, due: Time, size: usize) -> Self {
        let size = size.try_into().unwrap_or(u32::MAX);
        Self { ticket, due, size, stalled: false, is_head: false, wanted: false, loading: false }
    }

    pub fn weight(&self) -> Weight {
        Weight::of_one(self.size as usize)
    }
}
