use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use steadfast::adapter::Health;
use tokio::time::{Instant, Sleep};

use crate::connection::retry_wait;
use crate::publisher::{Job, Published, Publisher, SUBJECT};

const BATCH: usize = 512;

/// Copies on their way to the broker, one batch at a time. Each is an unacknowledged delivery, which bounds them.
pub(crate) struct Outbox {
    idle: Option<Publisher>,
    publishing: Option<BoxFuture<'static, Published>>,
    queued: Vec<Job>,
    /// Kept apart, so that one full queue does not hold up copies for the others.
    failed: Vec<Job>,
    failures: u32,
    retry_at: Pin<Box<Sleep>>,
    health: Health,
}

impl Outbox {
    pub fn new(publisher: Publisher, health: Health) -> Self {
        let retry_at = Box::pin(tokio::time::sleep_until(Instant::now()));
        Self {
            idle: Some(publisher),
            publishing: None,
            queued: Vec::new(),
            failed: Vec::new(),
            failures: 0,
            retry_at,
            health,
        }
    }

    pub fn push(&mut self, job: Job) {
        // The held queue must never have a message without those before it.
        let waits = job.is_held() && self.failed.iter().rev().any(Job::is_held);
        if waits { self.failed.push(job) } else { self.queued.push(job) }
    }

    pub fn is_empty(&self) -> bool {
        !self.is_busy() && self.failed.is_empty()
    }

    /// Whether a batch is on its way, or about to be.
    pub fn is_busy(&self) -> bool {
        self.publishing.is_some() || !self.queued.is_empty()
    }

    /// Drives publishing, and gives the copies that were stored.
    pub fn poll_stored(&mut self, cx: &mut Context<'_>) -> Poll<Vec<Job>> {
        if !self.failed.is_empty() && self.retry_at.as_mut().poll(cx).is_ready() {
            self.queued.append(&mut self.failed);
        }
        if let Some(publisher) = self.idle.take_if(|_| !self.queued.is_empty()) {
            self.publishing =
                Some(publisher.publish(self.queued.drain(..self.queued.len().min(BATCH)).collect()).boxed());
        }
        let Some(publishing) = &mut self.publishing else { return Poll::Pending };
        let Published { publisher, stored, mut failed } = ready!(publishing.poll_unpin(cx));
        (self.idle, self.publishing) = (Some(publisher), None);
        if self.failed.is_empty() && failed.is_empty() {
            self.failures = 0;
            self.health.resolved(SUBJECT);
        } else if self.failed.is_empty() {
            self.retry_at.as_mut().reset(Instant::now() + retry_wait(self.failures));
            self.failures = self.failures.saturating_add(1);
        }
        if failed.iter().any(Job::is_held) {
            failed.extend(self.queued.extract_if(.., |job| job.is_held()));
        }
        self.failed.append(&mut failed);
        Poll::Ready(stored)
    }
}
