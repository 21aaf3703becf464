use std::time::Duration;

use super::{Guard, Handler, Watch};
use crate::adapter::Reason;
use crate::dedup::{Claim, Key};
use crate::engine::Outcome;
use crate::{Dedup, Failure, Message};

/// How long a duplicate waits before it asks again about an original that is in progress.
const BUSY_WAIT: Duration = Duration::from_millis(250);
/// A claim outlives the handler's timeout by this much, to leave time for marking it.
const LEASE_MARGIN: Duration = Duration::from_secs(5);
const COMPLETE_RETRY: Duration = Duration::from_secs(1);

/// Calls the handler unless the message's id has succeeded before.
pub(crate) async fn call_once(
    dedup: &Dedup,
    consumer: &str,
    guard: &mut Guard,
    watch: &mut impl Watch,
    handler: impl Handler,
    message: Message,
) -> Result<(), Outcome> {
    let Some(id) = guard.run(watch, async { Ok((dedup.identify)(&message)) }).await?.filter(|id| !id.is_empty()) else {
        return guard.run(watch, async { handler.call(message).await }).await;
    };
    let (key, store) = (Key { consumer, id: &id }, &dedup.store);
    let lease = guard.timeout + LEASE_MARGIN;
    let claim = guard.run(watch, async { store.claim(key, lease).await.map_err(store_down) }).await;
    let token = match claim.map_err(blame_store)? {
        Claim::Granted(token) => token,
        Claim::Done => return Err(Outcome::Duplicate),
        Claim::Busy => return Err(Outcome::Deferred(BUSY_WAIT)),
    };
    if let Err(outcome) = guard.run(watch, async { handler.call(message).await }).await {
        // A claim that cannot be released ends with its lease.
        let _ = guard.run(watch, async { store.release(key, token).await.map_err(store_down) }).await;
        return Err(outcome);
    }
    let mark = async {
        while store.complete(key, token, dedup.ttl).await.is_err() {
            tokio::time::sleep(COMPLETE_RETRY).await;
        }
        Ok(())
    };
    // The effect has happened, so a retry would only make the duplicate that the mark is there to prevent.
    if guard.run(watch, mark).await.is_err() {
        tracing::warn!(consumer, "the dedup store did not record a success, so a duplicate of it would run");
    }
    Ok(())
}

/// A store that does not answer is as unavailable as one that refuses.
fn blame_store(outcome: Outcome) -> Outcome {
    match outcome {
        Outcome::Failed { reason: reason @ Reason::Timeout, error, .. } => {
            Outcome::Failed { reason, error: format!("the dedup store failed: {error}"), unavailable: true }
        }
        outcome => outcome,
    }
}

fn store_down(error: crate::dedup::StoreError) -> Failure {
    Failure::unavailable(format!("the dedup store failed: {error}"))
}
