use std::panic::resume_unwind;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::Failure;

/// Half of what Tokio allows by default, which leaves room for the calls that have timed out.
pub(super) const MOST_THREADS: usize = 256;

/// A bounded share of Tokio's blocking threads. The engine keeps the live calls to half of it.
#[derive(Clone)]
pub(super) struct Threads(Arc<Semaphore>);

impl Threads {
    pub fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads.min(MOST_THREADS) * 2)))
    }

    pub async fn run(self, call: impl FnOnce() -> Result<(), Failure> + Send + 'static) -> Result<(), Failure> {
        let thread = self.0.try_acquire_owned().map_err(|_| {
            Failure::unavailable("calls that timed out still hold every thread; give what they wait for a timeout")
        })?;
        // Dropping the set keeps a call that has not begun from beginning late.
        let mut task = JoinSet::new();
        task.spawn_blocking(move || (call(), thread).0);
        match task.join_next().await {
            Some(Ok(result)) => result,
            Some(Err(error)) if error.is_panic() => resume_unwind(error.into_panic()),
            _ => Err(Failure::unavailable("the runtime is shutting down")),
        }
    }
}
