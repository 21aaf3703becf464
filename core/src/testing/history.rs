use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::TestMessage;
use crate::{Failure, Message};

/// A record of handler calls, kept outside the consumer for the [checkers](super::guarantees). Clones share it.
#[derive(Clone, Debug, Default)]
pub struct History(Arc<Mutex<Vec<Call>>>);

/// One call of a handler.
#[derive(Clone, Debug)]
pub struct Call {
    /// What the handler saw.
    pub message: TestMessage,
    /// The attempt number that it saw.
    pub attempt: u32,
    /// When it started.
    pub started: Instant,
    /// When it returned, panicked or was dropped.
    pub ended: Option<Instant>,
    /// Whether it returned `Ok`.
    pub succeeded: bool,
}

/// A call that has started. Dropping it records a call that did not succeed.
#[derive(Debug)]
pub struct CallInProgress {
    history: History,
    index: usize,
}

impl History {
    /// Call this first in a handler.
    pub fn begin<T>(&self, message: &Message<T>) -> CallInProgress {
        let (attempt, message) = (message.attempt(), message.into());
        let mut calls = self.0.lock();
        calls.push(Call { message, attempt, started: Instant::now(), ended: None, succeeded: false });
        CallInProgress { history: self.clone(), index: calls.len() - 1 }
    }

    /// Every call so far, in the order in which they started.
    pub fn calls(&self) -> Vec<Call> {
        self.0.lock().clone()
    }

    /// How many calls have succeeded.
    pub fn successes(&self) -> usize {
        self.0.lock().iter().filter(|call| call.succeeded).count()
    }
}

impl CallInProgress {
    /// Records the handler's result, and passes it on.
    pub fn end(self, result: Result<(), Failure>) -> Result<(), Failure> {
        self.history.0.lock()[self.index].succeeded = result.is_ok();
        result
    }
}

impl Drop for CallInProgress {
    fn drop(&mut self) {
        self.history.0.lock()[self.index].ended = Some(Instant::now());
    }
}
