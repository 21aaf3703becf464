use std::hash::BuildHasher;
use std::panic::resume_unwind;
use std::sync::Arc;

use foldhash::quality::FixedState;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::adapter::Record;
use crate::{Failure, Message};

/// Half of what Tokio allows by default, which leaves room for the calls that have timed out.
pub(super) const MOST_THREADS: usize = 256;

/// Closed when a thread's call returns.
type Returned = watch::Receiver<()>;

/// A bounded share of Tokio's blocking threads. The engine keeps the live calls to half of it.
#[derive(Clone)]
pub(super) struct Threads {
    free: Arc<Semaphore>,
    /// The calls that outlived their timeouts, by a hash of their messages.
    abandoned: Arc<Mutex<Vec<(u64, Returned)>>>,
}

/// Notes the call as abandoned, if it is dropped before its thread returns.
struct Running<'a> {
    threads: &'a Threads,
    record: Arc<dyn Record>,
    returned: Returned,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if self.returned.has_changed().is_ok() {
            self.threads.abandoned.lock().push((fingerprint(&*self.record), self.returned.clone()));
        }
    }
}

/// The same on each delivery of a message.
fn fingerprint(record: &dyn Record) -> u64 {
    FixedState::default().hash_one((record.origin().offset, record.key(), record.payload()))
}

impl Threads {
    pub fn new(threads: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(threads.min(MOST_THREADS) * 2)), abandoned: Arc::default() }
    }

    pub async fn run<T: Send + 'static>(
        self,
        message: Message<T>,
        handler: impl FnOnce(Message<T>) -> Result<(), Failure> + Send + 'static,
    ) -> Result<(), Failure> {
        let record = Arc::clone(message.record());
        // Otherwise the retries of one message that blocks for ever would take every thread.
        if let Some(mut returned) = self.earlier_call(&*record) {
            let _closed = returned.changed().await;
        }
        let thread = Arc::clone(&self.free).try_acquire_owned().map_err(|_| {
            Failure::unavailable("calls that timed out still hold every thread; give what they wait for a timeout")
        })?;
        let (returns, returned) = watch::channel(());
        let _running = Running { threads: &self, record, returned };
        // Dropping the set keeps a call that has not begun from beginning late.
        let mut task = JoinSet::new();
        task.spawn_blocking(move || {
            let _held = (thread, returns);
            handler(message)
        });
        match task.join_next().await {
            Some(Ok(result)) => result,
            Some(Err(error)) if error.is_panic() => resume_unwind(error.into_panic()),
            _ => Err(Failure::unavailable("the runtime is shutting down")),
        }
    }

    fn earlier_call(&self, record: &dyn Record) -> Option<Returned> {
        let mut abandoned = self.abandoned.lock();
        abandoned.retain(|(_, returned)| returned.has_changed().is_ok());
        let wanted = (!abandoned.is_empty()).then(|| fingerprint(record))?;
        abandoned.iter().find(|&&(of, _)| of == wanted).map(|(_, returned)| returned.clone())
    }
}
