use std::collections::VecDeque;
use std::task::{Poll, Waker};

use foldhash::HashSet;

use crate::engine::{Id, Job, Outcome};

/// What passes between the driver and its workers, and who to wake for it.
pub(super) struct Queue<T> {
    pub jobs: VecDeque<Job<T>>,
    pub results: Vec<(Id, Outcome)>,
    pub cancelled: HashSet<Id>,
    pub driver: Option<Waker>,
    workers: Vec<Worker>,
    idle: Vec<usize>,
    /// The worker that has been woken for the queue and has yet to look at it.
    summoned: Option<usize>,
}

struct Worker {
    waker: Waker,
    idle: bool,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self {
            jobs: VecDeque::new(),
            results: Vec::new(),
            cancelled: HashSet::default(),
            driver: None,
            workers: Vec::new(),
            idle: Vec::new(),
            summoned: None,
        }
    }

    pub fn enlist(&mut self, waker: Waker) -> usize {
        self.workers.push(Worker { waker, idle: false });
        self.workers.len() - 1
    }

    /// Takes the next job, or leaves the worker idle until it is summoned.
    pub fn next_job(&mut self, worker: usize) -> Poll<Job<T>> {
        if self.workers[worker].idle {
            return Poll::Pending;
        }
        self.summoned.take_if(|summoned| *summoned == worker);
        self.report();
        self.jobs.pop_front().map(Poll::Ready).unwrap_or_else(|| {
            self.workers[worker].idle = true;
            self.idle.push(worker);
            Poll::Pending
        })
    }

    /// The same, with the jobs that share its call.
    pub fn next_batch(&mut self, worker: usize) -> Poll<Vec<Job<T>>> {
        self.next_job(worker).map(|first| {
            let more = self.jobs.drain(..first.more as usize);
            std::iter::once(first).chain(more).collect()
        })
    }

    /// Wakes the driver if there are results.
    pub fn report(&mut self) {
        self.driver.take_if(|_| !self.results.is_empty()).into_iter().for_each(Waker::wake);
    }

    /// Wakes a worker if there are jobs, and none is on its way.
    pub fn summon(&mut self) {
        if self.summoned.is_none()
            && !self.jobs.is_empty()
            && let Some(index) = self.idle.pop()
        {
            self.summoned = Some(index);
            self.workers[index].idle = false;
            self.workers[index].waker.wake_by_ref();
        }
    }

    pub fn wake_all(&self) {
        self.workers.iter().for_each(|worker| worker.waker.wake_by_ref());
    }
}
