use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::broadcast;

use super::events::CAPACITY;
use super::{Event, Events, Phase, Status};

/// Reads a consumer's status and events from anywhere.
#[derive(Clone, Debug, Default)]
pub struct Monitor(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    status: Mutex<Status>,
    events: Mutex<Option<broadcast::Sender<Event>>>,
    /// Whether there is a sender, readable without the lock.
    has_listeners: AtomicBool,
}

impl Monitor {
    /// The status now.
    pub fn status(&self) -> Status {
        self.lock().clone()
    }

    /// Listens for calls, breaker transitions and dead letters. Events cost nothing while nobody listens.
    pub fn events(&self) -> Events {
        let mut sender = self.0.events.lock();
        if self.lock().phase == Phase::Stopped {
            return Events(broadcast::channel(1).1);
        }
        self.0.has_listeners.store(true, Ordering::Relaxed);
        Events(sender.get_or_insert_with(|| broadcast::Sender::new(CAPACITY)).subscribe())
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Status> {
        self.0.status.lock()
    }

    pub(super) fn has_listeners(&self) -> bool {
        self.0.has_listeners.load(Ordering::Relaxed)
    }

    pub(super) fn emit(&self, event: impl FnOnce() -> Event) {
        if self.has_listeners() {
            let mut sender = self.0.events.lock();
            sender.take_if(|sender| sender.send(event()).is_err());
            self.0.has_listeners.store(sender.is_some(), Ordering::Relaxed);
        }
    }

    /// Moves on to a later phase, and says whether it did.
    pub(crate) fn enter(&self, phase: Phase) -> bool {
        let mut sender = self.0.events.lock();
        sender.take_if(|_| phase == Phase::Stopped);
        let mut status = self.lock();
        let later = phase > status.phase;
        status.phase = status.phase.max(phase);
        later
    }
}
