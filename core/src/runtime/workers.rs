use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};
use std::time::Duration;

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::adapter::Record;
use crate::engine::{Id, Job, Outcome};
use crate::handler::{Guard, Handler, Watch, call_once};
use crate::{Dedup, Message};

/// A call that keeps its thread for this long is worth sharing the queue for.
const HEAVY: Duration = Duration::from_micros(100);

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
    queue: Mutex<Queue<R>>,
    /// Whether `cancelled` has anything in it, readable without the lock.
    cancelling: AtomicBool,
}

struct Queue<R> {
    jobs: VecDeque<Job<Arc<R>>>,
    results: Vec<(Id, Outcome)>,
    cancelled: HashSet<Id>,
    driver: Option<Waker>,
    workers: Vec<Worker>,
    idle: Vec<usize>,
    /// The worker that has been woken for the queue and has yet to look at it.
    summoned: Option<usize>,
}

struct Worker {
    waker: Waker,
    idle: bool,
}

impl<R> Queue<R> {
    fn hand_in(&mut self, result: Option<(Id, Outcome)>) {
        if let Some(result) = result {
            self.results.push(result);
            self.driver.take().into_iter().for_each(Waker::wake);
        }
    }

    fn summon(&mut self) {
        if self.summoned.is_none()
            && !self.jobs.is_empty()
            && let Some(index) = self.idle.pop()
        {
            self.summoned = Some(index);
            self.workers[index].idle = false;
            self.workers[index].waker.wake_by_ref();
        }
    }
}

impl<R: Record, H: Handler> Workers<R, H> {
    pub fn new(consumer: &str, handler: H, timeout: Duration, dedup: Option<Dedup>) -> Self {
        let queue = Mutex::new(Queue {
            jobs: VecDeque::new(),
            results: Vec::new(),
            cancelled: HashSet::default(),
            driver: None,
            workers: Vec::new(),
            idle: Vec::new(),
            summoned: None,
        });
        let shared =
            Shared { consumer: consumer.to_owned(), timeout, dedup, queue, cancelling: AtomicBool::new(false) };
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

    pub fn submit(&mut self, jobs: &mut Vec<Job<Arc<R>>>) {
        self.outstanding += jobs.len();
        let mut queue = self.shared.queue.lock();
        queue.jobs.extend(jobs.drain(..));
        queue.summon();
        drop(queue);
        while self.tasks.len() < self.outstanding {
            self.tasks.spawn(work(Arc::clone(&self.shared), self.handler.clone()));
        }
    }

    pub fn cancel(&self, ids: &mut Vec<Id>) {
        if !ids.is_empty() {
            let mut queue = self.shared.queue.lock();
            queue.cancelled.extend(ids.drain(..));
            self.shared.cancelling.store(true, Ordering::Release);
            queue.workers.iter().for_each(|worker| worker.waker.wake_by_ref());
        }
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
            self.shared.queue.lock().summon();
        }
        !self.is_cancelled()
    }
}

async fn work<R: Record>(shared: Arc<Shared<R>>, handler: impl Handler) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let index = {
        let mut queue = shared.queue.lock();
        queue.workers.push(Worker { waker, idle: false });
        queue.workers.len() - 1
    };
    let mut guard = Guard::new(shared.timeout);
    let mut result = None;
    let mut clock = None;
    loop {
        let job = poll_fn(|_| {
            let next = shared.swap(index, result.take());
            clock = clock.filter(|_| next.is_ready());
            next
        })
        .await;
        let started = clock.unwrap_or_else(Instant::now);
        let mut call = Call { shared: &shared, id: job.id, waited: false };
        let (handler, message) = (handler.clone(), Message::new(job.record, job.attempt));
        let ended = match &shared.dedup {
            _ if call.is_cancelled() => Err(Outcome::Cancelled),
            Some(dedup) => call_once(dedup, &shared.consumer, &mut guard, &mut call, handler, message).await,
            None => guard.run(&mut call, async { handler.call(message).await }).await,
        };
        result = Some((job.id, ended.err().unwrap_or(Outcome::Succeeded)));
        clock = (!call.waited).then(Instant::now);
        if clock.is_some_and(|now| now - started > HEAVY) {
            shared.share(result.take());
            tokio::task::yield_now().await;
            clock = None;
        }
    }
}

impl<R> Shared<R> {
    /// Hands in a result, and takes the next job or goes idle until summoned.
    fn swap(&self, worker: usize, result: Option<(Id, Outcome)>) -> Poll<Job<Arc<R>>> {
        let mut queue = self.queue.lock();
        queue.hand_in(result);
        if queue.workers[worker].idle {
            return Poll::Pending;
        }
        queue.summoned.take_if(|summoned| *summoned == worker);
        queue.jobs.pop_front().map_or_else(
            || {
                queue.workers[worker].idle = true;
                queue.idle.push(worker);
                Poll::Pending
            },
            Poll::Ready,
        )
    }

    /// Hands in a result, and calls another worker to the queue.
    fn share(&self, result: Option<(Id, Outcome)>) {
        let mut queue = self.queue.lock();
        queue.hand_in(result);
        queue.summon();
    }
}
