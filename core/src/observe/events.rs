use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast::{self, error::RecvError};

use super::BreakerState;
use crate::adapter::{Cause, Record};

/// How many events a listener may fall behind by.
pub(super) const CAPACITY: usize = 16_384;

/// Something that happened in a consumer; see [`Monitor::events`](super::Monitor::events).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A call ended. A batch gives one of these for each of its messages.
    #[non_exhaustive]
    Call {
        /// Which message it was for.
        message: MessageRef,
        /// The name of the route or fallback, or the consumer's for its own handler.
        route: Arc<str>,
        /// Which attempt it was.
        attempt: u32,
        /// How long it took.
        took: Duration,
        /// How it ended.
        result: CallResult,
    },
    /// A breaker changed its state.
    #[non_exhaustive]
    Breaker {
        /// Whose breaker it is.
        downstream: Arc<str>,
        /// The state that it left.
        from: BreakerState,
        /// The state that it is in.
        to: BreakerState,
    },
    /// The broker confirmed a dead letter.
    #[non_exhaustive]
    DeadLetter {
        /// Which message it is.
        message: MessageRef,
        /// Why it ended there.
        cause: Cause,
    },
    /// The listener fell behind, and this many events are gone. The consumer never waits for a listener.
    Missed(u64),
}

/// How a call ended for a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallResult {
    /// The handler succeeded.
    Succeeded,
    /// A fallback succeeded.
    Degraded,
    /// Its id had already succeeded, so the handler did not run.
    Duplicate,
    /// No route takes it, and it was let go.
    Skipped,
    /// It was put off for this long.
    Deferred(Duration),
    /// An error, a timeout or a panic.
    Failed(String),
    /// It can never succeed.
    Rejected(String),
    /// Its batch failed as a whole, and will be halved.
    BatchFailed(String),
    /// A handover ended the call.
    CutOff,
}

/// Names a message, without its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MessageRef {
    /// Its [origin](crate::Origin), as in `orders/3@1042`.
    pub origin: String,
    /// Its key.
    pub key: Option<Vec<u8>>,
}

impl MessageRef {
    pub(crate) fn of(record: &impl Record) -> Self {
        Self { origin: record.origin().to_string(), key: record.key().map(<[u8]>::to_vec) }
    }
}

/// A consumer's events, from the moment at which this was made.
#[derive(Debug)]
pub struct Events(pub(super) broadcast::Receiver<Event>);

impl Events {
    /// The next event, or `None` once the consumer has stopped. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Event> {
        match self.0.recv().await {
            Ok(event) => Some(event),
            Err(RecvError::Lagged(missed)) => Some(Event::Missed(missed)),
            Err(RecvError::Closed) => None,
        }
    }
}
