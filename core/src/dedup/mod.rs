//! Dropping messages that have already succeeded.
//!
//! A message's id is *held* under a lease while its handler runs, and then *completed* on success or *released*
//! otherwise. A duplicate of a message in progress waits for it. Durable stores are in `steadfast-stores`.

mod id;
mod inbox;
pub(crate) mod keeper;
mod ledger;
mod memory;
mod store;

use std::fmt;
use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
pub use id::{IdPart, Key};
pub use inbox::{CommitError, Inbox};
pub use memory::MemoryStore;
pub use store::{Action, Answer, MAX_BATCH, MAX_RESULT_BYTES, Request, Store, StoreError, StoreFuture};

use crate::settings::check_range;
use crate::{Error, Failure, Message};

type Identify = dyn Fn(&Message) -> Option<Vec<u8>> + Send + Sync;
type OnDuplicate = dyn Fn(Message, Option<Vec<u8>>) -> BoxFuture<'static, Result<(), Failure>> + Send + Sync;

/// What identifies a message, and where successes are remembered. A message with no id, or an empty one, always runs.
///
/// By default ids are kept for 24 hours in a [`MemoryStore`], which one process sees and a restart empties.
#[derive(Clone)]
pub struct Dedup {
    pub(crate) parts: Vec<IdPart>,
    function: Option<Arc<Identify>>,
    pub(crate) store: Arc<dyn Store>,
    /// Whether the user chose the store.
    pub(crate) has_store: bool,
    pub(crate) ttl: Duration,
    pub(crate) lease: Duration,
    pub(crate) on_duplicate: Option<Arc<OnDuplicate>>,
}

impl Dedup {
    /// The id is these parts together. A message that lacks any of them has none.
    pub fn of(parts: impl IntoIterator<Item = IdPart>) -> Self {
        Self {
            parts: parts.into_iter().collect(),
            function: None,
            store: Arc::new(MemoryStore::default()),
            has_store: false,
            ttl: Duration::from_secs(24 * 60 * 60),
            lease: Duration::from_secs(30),
            on_duplicate: None,
        }
    }

    /// The id is the value of this header.
    pub fn header(name: impl Into<String>) -> Self {
        Self::of([IdPart::Header(name.into())])
    }

    /// The id is this field of a JSON payload, such as `payment.id`.
    pub fn field(path: impl Into<String>) -> Self {
        Self::of([IdPart::Field(path.into())])
    }

    /// The id is what this function returns.
    pub fn by(identify: impl Fn(&Message) -> Option<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self { function: Some(Arc::new(identify)), ..Self::of([]) }
    }

    /// Where ids are kept. Consumers can share a store; each sees only its own ids.
    #[must_use]
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Arc::new(store), has_store: true, ..self }
    }

    /// How long a success is remembered, up to ten years. Make it longer than a duplicate can take to arrive.
    #[must_use]
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    /// How long an id stays held after its process has died or lost the store; 30 s by default. It is renewed for as
    /// long as a call runs.
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Runs in place of the handler for each duplicate, with the [result](Message::set_result) that the original left.
    /// Its failure is treated as the handler's would be.
    #[must_use]
    pub fn on_duplicate<F, Fut>(self, hook: F) -> Self
    where
        F: FnOnce(Message, Option<Vec<u8>>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self { on_duplicate: Some(Arc::new(move |message, result| Box::pin(hook.clone()(message, result)))), ..self }
    }

    fn key_of(&self, consumer: &str, message: &Message) -> Option<Key> {
        match &self.function {
            Some(identify) => identify(message).filter(|id| !id.is_empty()).map(|id| Key::new(consumer, &id)),
            None => Key::of_parts(consumer, &self.parts, message),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        const TEN_YEARS: Duration = Duration::from_secs(3653 * 24 * 60 * 60);
        if self.parts.is_empty() && self.function.is_none() {
            return Err(Error::setting("dedup", "says nothing of what identifies a message; name a header or field"));
        }
        self.parts.iter().try_for_each(IdPart::validate)?;
        if !(Duration::from_millis(1)..=TEN_YEARS).contains(&self.ttl) {
            let ttl = humantime::format_duration(self.ttl);
            return Err(Error::setting("dedup.ttl", format!("is {ttl}; use a duration from 1ms to 10years")));
        }
        check_range("dedup.lease", self.lease, Duration::from_secs(1)..=Duration::from_secs(3600))
    }
}

impl fmt::Debug for Dedup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dedup").field("parts", &self.parts).field("ttl", &self.ttl).finish_non_exhaustive()
    }
}
