use std::future::Future;
use std::time::Duration;

use super::{Answer, Key, Store, StoreError};

/// A database that marks an id in the same transaction as the handler's own writes, so that both commit or neither
/// does; see [`Handler::inbox`](crate::Handler::inbox). Its marks are the done records of its [`Store`].
///
/// Each future but that of `connect` is dropped after 10 s.
pub trait Inbox: Store + Clone {
    /// A connection taken from the pool. Dropping it in a transaction must end that, and any statement in progress.
    type Connection: Send;
    /// What the handler is given. Once the transaction has ended, it must reach no other.
    type Transaction: Send + 'static;

    /// The size of the pool. A route starts no more calls than this at once.
    fn connections(&self) -> usize;

    /// Waits for a connection for as long as the pool is busy, and fails if the database cannot be reached.
    fn connect(&self) -> impl Future<Output = Result<Self::Connection, StoreError>> + Send;

    /// Begins a transaction, and in it marks each key as done for `ttl`, unless it is done or in progress elsewhere.
    /// The keys differ and are sorted, and there may be none. The handler will have at most `timeout`.
    fn begin(
        &self,
        connection: &mut Self::Connection,
        keys: &[Key],
        ttl: Duration,
        timeout: Duration,
    ) -> impl Future<Output = Result<(Self::Transaction, Vec<Answer>), StoreError>> + Send;

    /// Adds `results` to their marks, takes back the marks of `unhandled`, and commits. It must fail if the
    /// transaction did not commit, as when the handler ignored an error that aborted it.
    fn commit(
        &self,
        connection: Self::Connection,
        results: &[(Key, Vec<u8>)],
        unhandled: &[Key],
    ) -> impl Future<Output = Result<(), CommitError>> + Send;

    /// Fails only if the connection is lost, which then explains the handler's failure.
    fn roll_back(&self, connection: Self::Connection) -> impl Future<Output = Result<(), StoreError>> + Send;
}

/// Why a commit is not known to have happened.
#[derive(Debug)]
pub enum CommitError {
    /// It did not, because of what the handler did. This spends an attempt.
    Refused(StoreError),
    /// The database is down, and it may have. The next claim will tell.
    Unknown(StoreError),
}
