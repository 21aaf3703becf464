//! Dropping messages that have already succeeded.
//!
//! A message's id is *claimed* before its handler runs, and then *completed* on success or *released* otherwise. A
//! duplicate of a message in progress waits for it.

mod memory;

use std::borrow::Cow;
use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

pub use memory::MemoryStore;

use crate::settings::check_duration;
use crate::{Error, Message};

type Identify = dyn Fn(&Message) -> Option<Vec<u8>> + Send + Sync;

/// What identifies a message, and where successes are remembered. A message with no id, or an empty one, always runs.
///
/// By default ids are kept for 24 hours in a [`MemoryStore`], which one process sees and a restart empties.
#[derive(Clone)]
pub struct Dedup {
    pub(crate) identify: Arc<Identify>,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) ttl: Duration,
}

impl Dedup {
    /// The id is the value of this header.
    pub fn header(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::by(move |message| message.header(&name).map(Cow::into_owned))
    }

    /// The id is what this function returns.
    pub fn by(identify: impl Fn(&Message) -> Option<Vec<u8>> + Send + Sync + 'static) -> Self {
        let ttl = Duration::from_secs(24 * 60 * 60);
        Self { identify: Arc::new(identify), store: Arc::new(MemoryStore::default()), ttl }
    }

    /// Where ids are kept. Consumers can share a store; each sees only its own ids.
    #[must_use]
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Arc::new(store), ..self }
    }

    /// How long a success is remembered. Make it longer than a duplicate can take to arrive.
    #[must_use]
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_duration("dedup.ttl", self.ttl)
    }
}

impl fmt::Debug for Dedup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dedup").field("ttl", &self.ttl).finish_non_exhaustive()
    }
}

/// A message's id, within one consumer.
#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    /// The consumer's name.
    pub consumer: &'a str,
    /// The id: any bytes, of any length.
    pub id: &'a [u8],
}

/// The answer to a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The caller holds the id, under this token, until its lease ends.
    Granted(u64),
    /// Another caller holds it.
    Busy,
    /// It has succeeded.
    Done,
}

/// A store's failure. It counts as the downstream being unavailable.
pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

/// What a store's methods return.
pub type StoreFuture<'a, T> = Pin<Box<dyn Future<Output = Result<T, StoreError>> + Send + 'a>>;

/// Remembers which ids are in progress and which have succeeded.
pub trait Store: Send + Sync + 'static {
    /// Takes the id for `lease`, atomically, unless it is held or done.
    fn claim<'a>(&'a self, key: Key<'a>, lease: Duration) -> StoreFuture<'a, Claim>;

    /// Marks the id as done for `ttl`, unless a later claim holds it.
    fn complete<'a>(&'a self, key: Key<'a>, token: u64, ttl: Duration) -> StoreFuture<'a, ()>;

    /// Frees the id, if this token still holds it.
    fn release<'a>(&'a self, key: Key<'a>, token: u64) -> StoreFuture<'a, ()>;
}
