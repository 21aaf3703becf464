use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::queue::Queue;
use crate::adapter::Record;
use crate::engine::{Id, Job, Outcome};
use crate::handler::{Guard, Handler, Watch, call_once};
use crate::{Dedup, Message};

/// A call that keeps its thread for this long is worth sharing the queue for.
const HEAVY: Duration = Duration::from_micros(100);
/// The longest that a worker runs quick calls before other tasks get its thread.
const TIME_SLICE: Duration = Duration::from_millis(1);

/// Lets a worker that has run out of quick calls fetch more itself. A hot key yields one call per turn, and two task
/// switches for each would cost more than the call.
pub(super) trait Refill: Send + Sync {
    /// Takes the driver's turn, unless it is being taken.
    fn refill(&self);
}

/// Long-lived tasks that run calls. One works through the queue for as long as its calls finish at once, and wakes
/// another when a call waits or is heavy. So a quick call costs no task, timer or wake-up of its own.
pub(super) struct Workers<R, H> {
    shared: Arc<Shared<R>>,
    handler: H,
    tasks: JoinSet<()>,
    outstanding: usize,
}

struct Shared<R> {
    consumer: String,
    timeout: Duration,
    dedup: Option<Dedup>,
    driver: Weak<dyn Refill>,
    queue: Mutex<Queue<Arc<R>>>,
    /// Whether `cancelled` has anything in it, readable without the lock.
    cancelling: AtomicBool,
}

impl<R: Record, H: Handler> Workers<R, H> {
    pub fn new(consumer: &str, handler: H, timeout: Duration, dedup: Option<Dedup>, driver: Weak<dyn Refill>) -> Self {
        let (queue, cancelling) = (Mutex::new(Queue::new()), AtomicBool::new(false));
        let shared = Shared { consumer: consumer.to_owned(), timeout, dedup, driver, queue, cancelling };
        Self { shared: Arc::new(shared), handler, tasks: JoinSet::new(), outstanding: 0 }
    }

    /// Swaps finished calls into `results`, which must be empty. `waker` is woken when there are more.
    pub fn collect(&mut self, waker: &Waker, results: &mut Vec<(Id, Outcome)>) {
        let mut queue = self.shared.queue.lock();
        std::mem::swap(&mut queue.results, results);
        queue.driver.get_or_insert_with(|| waker.clone());
        self.outstanding -= results.len();
        if !queue.cancelled.is_empty() {
            for (id, _) in results {
                queue.cancelled.remove(id);
            }
            self.shared.cancelling.store(!queue.cancelled.is_empty(), Ordering::Release);
        }
    }

    /// Queues calls. Some worker must then look at the queue; see [`Self::summon`].
    pub fn submit(&mut self, jobs: &mut Vec<Job<Arc<R>>>) {
        self.outstanding += jobs.len();
        self.shared.queue.lock().jobs.extend(jobs.drain(..));
        while self.tasks.len() < self.outstanding {
            self.tasks.spawn(work(Arc::clone(&self.shared), self.handler.clone()));
        }
    }

    pub fn summon(&self) {
        self.shared.queue.lock().summon();
    }

    pub fn cancel(&self, ids: &mut Vec<Id>) {
        if !ids.is_empty() {
            let mut queue = self.shared.queue.lock();
            queue.cancelled.extend(ids.drain(..));
            self.shared.cancelling.store(true, Ordering::Release);
            queue.wake_all();
        }
    }
}

impl<R> Shared<R> {
    /// Leaves the results so far to the driver, and the queue to another worker.
    fn step_aside(&self) {
        let mut queue = self.queue.lock();
        queue.report();
        queue.summon();
    }

    /// Hands in a quick call's result and takes the next job, waking nobody.
    fn carry_on(&self, result: (Id, Outcome)) -> Option<Job<Arc<R>>> {
        let mut queue = self.queue.lock();
        queue.results.push(result);
        queue.jobs.pop_front().or_else(move || {
            drop(queue);
            self.driver.upgrade()?.refill();
            self.queue.lock().jobs.pop_front()
        })
    }
}

struct Call<'a, R> {
    shared: &'a Shared<R>,
    id: Id,
    waited: bool,
}

impl<R> Call<'_, R> {
    fn is_cancelled(&self) -> bool {
        self.shared.cancelling.load(Ordering::Acquire) && self.shared.queue.lock().cancelled.contains(&self.id)
    }
}

impl<R: Record> Watch for Call<'_, R> {
    fn may_wait(&mut self) -> bool {
        if !std::mem::replace(&mut self.waited, true) {
            self.shared.step_aside();
        }
        !self.is_cancelled()
    }
}

async fn work<R: Record>(shared: Arc<Shared<R>>, handler: impl Handler) {
    let index = poll_fn(|cx| Poll::Ready(shared.queue.lock().enlist(cx.waker().clone()))).await;
    let mut guard = Guard::new(shared.timeout);
    loop {
        let mut next = Some(poll_fn(|_| shared.queue.lock().next_job(index)).await);
        let mut started = Instant::now();
        let slice_ends = started + TIME_SLICE;
        while let Some(job) = next.take() {
            let mut call = Call { shared: &shared, id: job.id, waited: false };
            guard.timeout = job.timeout;
            let (handler, message) = (handler.clone(), Message::new(job.record, job.attempt));
            let ended = match &shared.dedup {
                _ if call.is_cancelled() => Err(Outcome::Cancelled),
                Some(dedup) => call_once(dedup, &shared.consumer, &mut guard, &mut call, handler, message).await,
                None => guard.run(&mut call, async { handler.call(message).await }).await,
            };
            let result = (job.id, ended.err().unwrap_or(Outcome::Succeeded));
            match (!call.waited).then(Instant::now) {
                Some(now) if now < slice_ends && now - started < HEAVY => {
                    (next, started) = (shared.carry_on(result), now);
                }
                Some(_) => {
                    shared.queue.lock().results.push(result);
                    shared.step_aside();
                    tokio::task::yield_now().await;
                }
                None => shared.queue.lock().results.push(result),
            }
        }
    }
}
