use std::future::{Future, ready};
use std::pin::Pin;
use std::time::Duration;

use super::Key;

/// The most requests that a store is given at once.
pub const MAX_BATCH: usize = 1024;
/// The largest result that a handler can leave.
pub const MAX_RESULT_BYTES: usize = 64 * 1024;

/// Something to do to an id's record, **unless the record is done, or is held under another token**. A record that
/// has expired counts as absent. Making a request again changes nothing more, so one whose answer was lost is repeated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// Whose record.
    pub key: Key,
    /// Names the claim. Each claim has a random one of its own.
    pub token: u64,
    /// What to do.
    pub action: Action,
}

/// What a [`Request`] does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Hold it under the token for this long from now. This both claims and renews.
    Hold(Duration),
    /// Mark it as done.
    Complete {
        /// For how long from now.
        ttl: Duration,
        /// What to tell duplicates. An empty result is not the same as none.
        result: Option<Vec<u8>>,
    },
    /// Remove it.
    Release,
}

/// What a [`Request`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The record was absent or the token's own, and the action was carried out.
    Granted,
    /// Another token holds it.
    Busy,
    /// It is done, with this result.
    Done(Option<Vec<u8>>),
}

/// A store's failure, whose text names the cause and the remedy, and no secret. It pauses consumption.
pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// What a store's methods return.
pub type StoreFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, StoreError>> + Send + 'a>>;

/// Remembers which ids are in progress and which have succeeded. Test yours with `testing::store_contract`.
pub trait Store: Send + Sync + 'static {
    /// Answers each request, in order. Each is atomic across replicas; the batch need not be. Its keys differ, and are
    /// sorted. A store that can lose writes must not answer before its completions are as safe as it can make them.
    ///
    /// An empty batch asks only that the store connect and set itself up. The future is dropped after 10 s.
    fn apply<'a>(&'a self, requests: &'a [Request]) -> StoreFuture<'a, Vec<Answer>>;

    /// Removes some expired records, briefly enough to stall nothing, and says whether there may be more. It is called
    /// every few seconds, beside `apply`.
    fn sweep(&self) -> StoreFuture<'_, bool> {
        Box::pin(ready(Ok(false)))
    }

    /// How many batches it should be given at once, up to 16. With two, it works on one while the other is answered.
    /// A key's requests still come one after another.
    fn lanes(&self) -> usize {
        1
    }

    /// Whether `apply` always answers at once and never fails, so that gathering a batch would only cost time.
    fn is_instant(&self) -> bool {
        false
    }
}
