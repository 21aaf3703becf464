use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;

use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::queue::Queue;
use crate::Handler;
use crate::adapter::Record;
use crate::dedup::keeper::Keeper;
use crate::engine::{Id, Job, Outcome, RouteId};
use crate::handler::Caller;
use crate::settings::Classifier;

/// Lets a worker that has run out of quick calls fetch more itself. A hot key yields one call per turn, and two task
/// switches for each would cost more than the call.
pub(super) trait Refill: Send + Sync {
    /// Takes the driver's turn for a worker of this route, unless it is being taken.
    fn refill(&self, route: RouteId);
}

/// The long-lived tasks that run one route's calls.
pub(super) struct Workers {
    pool: Arc<Pool>,
    handler: Handler,
    tasks: JoinSet<()>,
}

/// What a route's workers share.
pub(crate) struct Pool {
    pub(super) duties: Duties,
    pub(super) queue: Mutex<Queue<Arc<dyn Record>>>,
    /// Whether `cancelled` has anything in it, readable without the lock.
    cancelling: AtomicBool,
}

pub(super) struct Duties {
    pub route: RouteId,
    pub keeper: Option<Arc<Keeper>>,
    pub classifier: Option<Classifier>,
    pub driver: Weak<dyn Refill>,
}

impl Workers {
    pub fn new(handler: Handler, duties: Duties) -> Self {
        let pool = Pool { duties, queue: Mutex::new(Queue::new()), cancelling: AtomicBool::new(false) };
        Self { pool: Arc::new(pool), handler, tasks: JoinSet::new() }
    }

    /// Moves finished calls to `results`. `waker` is woken when there are more.
    pub fn collect(&mut self, waker: &Waker, results: &mut Vec<(Id, Outcome)>) {
        let queue = &mut *self.pool.queue.lock();
        queue.driver.get_or_insert_with(|| waker.clone());
        if !queue.cancelled.is_empty() {
            for (id, _) in &queue.results {
                queue.cancelled.remove(id);
            }
            self.pool.cancelling.store(!queue.cancelled.is_empty(), Ordering::Release);
        }
        results.append(&mut queue.results);
    }

    /// Queues calls, which makes `running` in all. Some worker must then look at the queue; see [`Self::summon`].
    pub fn submit(&mut self, jobs: &mut Vec<Job<Arc<impl Record>>>, running: usize) {
        if jobs.is_empty() {
            return;
        }
        self.pool.queue.lock().jobs.extend(jobs.drain(..).map(|job| job.map(|record| record as Arc<dyn Record>)));
        while self.tasks.len() < running {
            self.tasks.spawn((self.handler.worker)(Arc::clone(&self.pool)));
        }
    }

    pub fn summon(&self) {
        self.pool.queue.lock().summon();
    }

    pub fn cancel(&self, ids: impl Iterator<Item = Id>) {
        let mut queue = self.pool.queue.lock();
        queue.cancelled.extend(ids);
        self.pool.cancelling.store(!queue.cancelled.is_empty(), Ordering::Release);
        queue.wake_all();
    }
}

impl Pool {
    pub(super) fn caller(&self) -> Caller {
        let Duties { keeper, classifier, .. } = &self.duties;
        Caller::new(keeper.clone(), classifier.clone())
    }

    #[inline]
    pub(super) fn is_any_cancelled(&self, ids: &[Id]) -> bool {
        self.cancelling.load(Ordering::Acquire) && {
            let queue = self.queue.lock();
            ids.iter().any(|id| queue.cancelled.contains(id))
        }
    }

    /// Leaves the results so far to the driver, and the queue to another worker.
    pub(super) fn step_aside(&self) {
        let mut queue = self.queue.lock();
        queue.report();
        queue.summon();
    }

    /// Hands in a quick call's result and takes the next job, waking nobody.
    pub(super) fn carry_on(&self, result: (Id, Outcome)) -> Option<Job<Arc<dyn Record>>> {
        let mut queue = self.queue.lock();
        queue.results.push(result);
        queue.jobs.pop_front().or_else(move || {
            drop(queue);
            self.duties.driver.upgrade()?.refill(self.duties.route);
            self.queue.lock().jobs.pop_front()
        })
    }
}
