use std::future::Future;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::guard::{Guard, Watch};
use crate::adapter::Reason;
use crate::dedup::{self, Key};
use crate::engine::Outcome;
use crate::failure::Kind;
use crate::{Dedup, Failure, Message};

/// How long a duplicate waits before it asks again about an original that is in progress.
const BUSY_WAIT: Duration = Duration::from_millis(250);
/// A claim outlives the handler's timeout by this much, to leave time for marking it.
const LEASE_MARGIN: Duration = Duration::from_secs(5);
const COMPLETE_RETRY: Duration = Duration::from_secs(1);

/// A message's id, while it is held.
pub(super) struct Claim<'a> {
    dedup: &'a Dedup,
    consumer: &'a str,
    id: Vec<u8>,
    token: u64,
}

impl<'a> Claim<'a> {
    /// Gives `None` for a message that has no id, and fails if the handler must not run now.
    pub async fn take(
        dedup: &'a Dedup,
        consumer: &'a str,
        message: &Message,
        timeout: Duration,
    ) -> Result<Option<Self>, Failure> {
        let Some(id) = (dedup.identify)(message).filter(|id| !id.is_empty()) else { return Ok(None) };
        match dedup.store.claim(Key { consumer, id: &id }, timeout + LEASE_MARGIN).await {
            Ok(dedup::Claim::Granted(token)) => Ok(Some(Self { dedup, consumer, id, token })),
            Ok(dedup::Claim::Done) => Err(Failure(Kind::Duplicate)),
            Ok(dedup::Claim::Busy) => Err(Failure::retry_after(BUSY_WAIT)),
            Err(error) => Err(Failure::unavailable(format!("the dedup store failed: {error}"))),
        }
    }

    pub async fn end(self, succeeded: bool) {
        let Self { dedup: Dedup { store, ttl, .. }, consumer, id, token } = self;
        let key = Key { consumer, id: &id };
        if !succeeded {
            // A claim that cannot be released ends with its lease.
            return drop(store.release(key, token).await);
        }
        while store.complete(key, token, *ttl).await.is_err() {
            tokio::time::sleep(COMPLETE_RETRY).await;
        }
    }
}

/// The outcome stands even if this fails: a retry would only make the duplicate that a mark is there to prevent.
pub(super) async fn end_claims(guard: &mut Guard, watch: &mut impl Watch, consumer: &str, ending: impl Future) {
    let deadline = Instant::now() + watch.timeout();
    let ended = guard.run(watch, deadline, ending.map(Ok)).await;
    if ended.is_err() {
        tracing::warn!(
            consumer,
            "the dedup store did not record a call's end; were it a success, a duplicate would run"
        );
    }
}

/// A store that does not answer is as unavailable as one that refuses.
pub(super) fn blame_store(outcome: Outcome) -> Outcome {
    match outcome {
        Outcome::Failed { reason: reason @ Reason::Timeout, error, .. } => {
            Outcome::Failed { reason, error: format!("the dedup store failed: {error}"), unavailable: true }
        }
        outcome => outcome,
    }
}
