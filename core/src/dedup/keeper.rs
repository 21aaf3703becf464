//! Carries a consumer's claims, renewals and completions to its store, in batches.
//!
//! A call waits for its claim, but not for its completion. That is sent with the next batch, ahead of any later claim
//! of the same id, and again until the store takes it. So a store that fails never makes a handler run twice.

use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::ledger::Ledger;
use super::{Action, Answer, Dedup, Key, Request, Store, StoreError};
use crate::Message;
use crate::adapter::Health;
use crate::time::Time;

const SUBJECT: &str = "dedup";
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a store that is down is tried.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Keeper {
    pub dedup: Dedup,
    consumer: String,
    health: Health,
    ledger: Mutex<Ledger<oneshot::Sender<Answer>>>,
    tokens: AtomicU64,
    has_work: Notify,
    is_idle: Notify,
    is_down: AtomicBool,
    warned_of_no_id: AtomicBool,
}

/// An id that has been asked for. Dropping it releases the id, if that was granted.
pub(crate) struct Claim<'a> {
    keeper: &'a Keeper,
    key: Key,
    token: u64,
    answer: Result<Option<Answer>, oneshot::Receiver<Answer>>,
}

/// A store that does not answer, or panics, is as down as one that refuses.
pub(crate) async fn ask<T, E: From<StoreError>>(request: impl Future<Output = Result<T, E>>) -> Result<T, E> {
    let problem = match timeout(STORE_TIMEOUT, AssertUnwindSafe(request).catch_unwind()).await {
        Ok(Ok(answer)) => return answer,
        Ok(Err(_)) => "it panicked".to_owned(),
        Err(_) => format!("no answer within {STORE_TIMEOUT:?}; check that it is reachable, and not overloaded"),
    };
    Err(StoreError::from(problem).into())
}

/// Removes expired records for as long as it is polled.
pub(crate) async fn sweep(store: Arc<dyn Store>) {
    let mut was_failing = false;
    loop {
        let began = Instant::now();
        let swept = ask(async { store.sweep().await }).await;
        if let Some(error) = swept.as_ref().err().filter(|_| !was_failing) {
            tracing::warn!(%error, "the dedup store could not remove its expired records");
        }
        was_failing = swept.is_err();
        // A backlog of them gets half of the store's time.
        sleep(if swept.is_ok_and(|more| more) { began.elapsed() } else { SWEEP_INTERVAL }).await;
    }
}

impl Keeper {
    pub fn new(dedup: Dedup, consumer: &str, health: Health) -> Self {
        Self {
            dedup,
            consumer: consumer.to_owned(),
            health,
            ledger: Mutex::new(Ledger::new()),
            tokens: AtomicU64::new(fastrand::u64(..)),
            has_work: Notify::new(),
            is_idle: Notify::new(),
            is_down: AtomicBool::new(false),
            warned_of_no_id: AtomicBool::new(false),
        }
    }

    /// This runs the user's code.
    pub fn key_of(&self, message: &Message) -> Option<Key> {
        let key = self.dedup.key_of(&self.consumer, message);
        if key.is_none() && !self.warned_of_no_id.swap(true, Relaxed) {
            let (consumer, origin) = (&self.consumer, message.origin());
            tracing::warn!(consumer, %origin, "a message has no dedup id, so its duplicates will run; this is said once");
        }
        key
    }

    pub fn claim(&self, key: Key) -> Claim<'_> {
        let token = self.tokens.fetch_add(1, Relaxed);
        let request = Request { key, token, action: Action::Hold(self.dedup.lease) };
        self.ledger.lock().hold(Time::now(), key, token);
        if self.dedup.store.is_instant() {
            return Claim { keeper: self, key, token, answer: Ok(self.apply_at_once(request)) };
        }
        let (sender, answer) = oneshot::channel();
        self.send(request, Some(sender));
        Claim { keeper: self, key, token, answer: Err(answer) }
    }

    fn apply_at_once(&self, request: Request) -> Option<Answer> {
        self.dedup.store.apply(&[request]).now_or_never()?.ok()?.pop()
    }

    fn send(&self, request: Request, waiter: Option<oneshot::Sender<Answer>>) {
        let mut ledger = self.ledger.lock();
        let was_empty = ledger.is_empty();
        ledger.push(request, waiter);
        drop(ledger);
        if was_empty {
            self.has_work.notify_one();
        }
    }

    /// Shows the problem in the consumer's status until the store answers again.
    pub fn report(&self, error: &StoreError) {
        let error = error.to_string().replace(char::is_control, " ");
        self.health.problem(SUBJECT, format!("the dedup store failed: {error}"));
        self.is_down.store(true, Relaxed);
        self.has_work.notify_one();
    }

    /// Serves the store for as long as it is polled.
    pub async fn run(self: Arc<Self>) {
        let (lease, mut next_renewal) = (self.dedup.lease, Instant::now());
        // The first batch may be empty, which shows a wrong address before any message needs the store.
        loop {
            if Instant::now() >= next_renewal {
                next_renewal = Instant::now() + lease / 4;
                self.ledger.lock().renew(Time::now(), lease);
            }
            if let Err(error) = self.exchange().await {
                self.report(&error);
                sleep(RETRY_INTERVAL).await;
                next_renewal = Instant::now();
                continue;
            }
            if self.is_down.swap(false, Relaxed) {
                self.health.resolved(SUBJECT);
            }
            while self.ledger.lock().is_empty() && !self.is_down.load(Relaxed) {
                self.is_idle.notify_waiters();
                tokio::select! {
                    biased;
                    () = self.has_work.notified() => {}
                    () = sleep_until(next_renewal) => {
                        next_renewal = Instant::now() + lease / 4;
                        self.ledger.lock().renew(Time::now(), lease);
                    }
                }
            }
            // The calls that were just answered will soon have more to say.
            tokio::task::yield_now().await;
        }
    }

    async fn exchange(&self) -> Result<(), StoreError> {
        let (batch, waiters) = self.ledger.lock().take_batch();
        let answers = ask(async {
            let answers = self.dedup.store.apply(&batch).await?;
            if answers.len() == batch.len() { Ok(answers) } else { Err("it did not answer each request".into()) }
        });
        let answers = match answers.await {
            Ok(answers) => answers,
            Err(error) => {
                self.ledger.lock().fail(batch, waiters);
                return Err(error);
            }
        };
        self.ledger.lock().count_answered(&batch);
        for ((request, waiter), answer) in batch.iter().zip(waiters).zip(answers) {
            match (waiter, &request.action) {
                (Some(waiter), _) => drop(waiter.send(answer)),
                (None, Action::Complete { .. }) if answer == Answer::Busy => tracing::warn!(
                    consumer = self.consumer,
                    "a call outlived its dedup lease, and a duplicate is running; raise `dedup.lease`"
                ),
                (None, _) => {}
            }
        }
        Ok(())
    }

    /// Waits until the store has heard everything, or the time is up.
    pub async fn flush(&self, limit: Duration) {
        let flushed = async {
            loop {
                let idle = self.is_idle.notified();
                if Some(self.ledger.lock()).is_some_and(|ledger| ledger.is_empty() && ledger.unmarked() == 0) {
                    break;
                }
                idle.await;
            }
        };
        if timeout(limit, flushed).await.is_err()
            && let successes @ 1.. = self.ledger.lock().unmarked()
        {
            let consumer = &self.consumer;
            tracing::warn!(
                consumer,
                successes,
                "the dedup store did not record some successes; their duplicates would run"
            );
        }
    }
}

impl Claim<'_> {
    /// `None` if the store is down.
    pub async fn answer(&mut self) -> Option<Answer> {
        let answer = match &mut self.answer {
            Ok(answer) => answer.take(),
            Err(pending) => pending.await.ok(),
        };
        if answer != Some(Answer::Granted) {
            self.keeper.ledger.lock().let_go(self.token);
        }
        answer
    }

    pub fn complete(self, result: Option<Vec<u8>>) {
        self.end(Action::Complete { ttl: self.keeper.dedup.ttl, result });
    }

    fn end(&self, action: Action) {
        let (keeper, request) = (self.keeper, Request { key: self.key, token: self.token, action });
        if !keeper.ledger.lock().let_go(self.token) {
            return;
        }
        if keeper.dedup.store.is_instant() { drop(keeper.apply_at_once(request)) } else { keeper.send(request, None) }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.end(Action::Release);
    }
}
