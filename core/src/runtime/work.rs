//! What a worker task does.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;

use super::Pool;
use crate::Message;
use crate::engine::{Id, Outcome};
use crate::handler::{Call, CallBatch, Watch};

/// A call that keeps its thread for this long is worth sharing the queue for.
const HEAVY: Duration = Duration::from_micros(100);
/// The longest that a worker runs quick calls before other tasks get its thread.
const TIME_SLICE: Duration = Duration::from_millis(1);

struct Watcher<'a> {
    pool: &'a Pool,
    ids: &'a [Id],
    timeout: Duration,
    waited: bool,
}

impl Watch for Watcher<'_> {
    fn may_wait(&mut self) -> bool {
        if !std::mem::replace(&mut self.waited, true) {
            self.pool.step_aside();
        }
        !self.pool.is_any_cancelled(self.ids)
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }
}

async fn enlist(pool: &Pool) -> usize {
    poll_fn(|cx| Poll::Ready(pool.queue.lock().enlist(cx.waker().clone()))).await
}

/// Works through the queue for as long as calls finish at once, and wakes another worker when one waits or is heavy.
/// So a quick call costs no task, timer or wake-up of its own.
pub(crate) async fn work(pool: Arc<Pool>, handler: impl Call) {
    let (index, mut caller) = (enlist(&pool).await, pool.caller());
    loop {
        let mut next = Some(poll_fn(|_| pool.queue.lock().next_job(index)).await);
        let mut started = Instant::now();
        let slice_ends = started + TIME_SLICE;
        while let Some(job) = next.take() {
            let mut watcher = Watcher { pool: &pool, ids: &[job.id], timeout: job.timeout, waited: false };
            let message = Message::new(job.record, job.attempt, started + job.timeout, job.cause);
            let ended = if pool.is_any_cancelled(watcher.ids) {
                Err(Outcome::Cancelled)
            } else {
                caller.call(&mut watcher, handler.clone(), message).await
            };
            let result = (job.id, ended.err().unwrap_or(Outcome::Succeeded));
            match (!watcher.waited).then(Instant::now) {
                Some(now) if now < slice_ends && now - started < HEAVY => {
                    (next, started) = (pool.carry_on(result), now);
                }
                Some(_) => {
                    pool.queue.lock().results.push(result);
                    pool.step_aside();
                    tokio::task::yield_now().await;
                }
                None => pool.queue.lock().results.push(result),
            }
        }
    }
}

/// A batch is always worth sharing the queue for.
pub(crate) async fn work_batches(pool: Arc<Pool>, handler: impl CallBatch) {
    let (index, mut caller) = (enlist(&pool).await, pool.caller());
    loop {
        let jobs = poll_fn(|_| pool.queue.lock().next_batch(index)).await;
        pool.step_aside();
        let (timeout, now, jobs) = (jobs[0].timeout, Instant::now(), jobs.into_iter());
        let (ids, messages): (Vec<_>, Vec<_>) =
            jobs.map(|job| (job.id, Message::new(job.record, job.attempt, now + timeout, job.cause))).unzip();
        let mut watcher = Watcher { pool: &pool, ids: &ids, timeout, waited: true };
        let outcomes = if pool.is_any_cancelled(&ids) {
            vec![Outcome::Cancelled; ids.len()]
        } else {
            handler.clone().call(&mut caller, &mut watcher, messages).await
        };
        pool.queue.lock().results.extend(ids.into_iter().zip(outcomes));
        pool.step_aside();
        tokio::task::yield_now().await;
    }
}
