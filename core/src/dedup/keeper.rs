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
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::ledger::Ledger;
use super::{Action, Answer, Dedup, Key, Request, Store, StoreError};
use crate::adapter::Health;
use crate::time::Time;
use crate::{Error, Message};

const MOST_LANES: usize = 16;
const SUBJECT: &str = "dedup";
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a store that is down is tried.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Keeper {
    pub dedup: Dedup,
    consumer: String,
    health: Health,
    lanes: Vec<Lane>,
    tokens: AtomicU64,
    warned_of_no_id: AtomicBool,
}

/// A share of the keys, with one batch on its way at a time.
#[derive(Default)]
struct Lane {
    ledger: Mutex<Ledger<oneshot::Sender<Answer>>>,
    has_work: Notify,
    is_idle: Notify,
    is_down: AtomicBool,
}

impl Lane {
    fn send(&self, request: Request, waiter: Option<oneshot::Sender<Answer>>) {
        let mut ledger = self.ledger.lock();
        let was_empty = ledger.is_empty();
        ledger.push(request, waiter);
        drop(ledger);
        if was_empty {
            self.has_work.notify_one();
        }
    }

    async fn flushed(&self) {
        loop {
            let idle = self.is_idle.notified();
            if Some(self.ledger.lock()).is_some_and(|ledger| ledger.is_empty() && ledger.unmarked() == 0) {
                break;
            }
            idle.await;
        }
    }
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
            lanes: (0..dedup.store.lanes().clamp(1, MOST_LANES)).map(|_| Lane::default()).collect(),
            dedup,
            consumer: consumer.to_owned(),
            health,
            tokens: AtomicU64::new(fastrand::u64(..)),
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
        self.lane(key).ledger.lock().hold(Time::now(), key, token);
        if self.dedup.store.is_instant() {
            return Claim { keeper: self, key, token, answer: Ok(self.apply_at_once(request)) };
        }
        let (sender, answer) = oneshot::channel();
        self.lane(key).send(request, Some(sender));
        Claim { keeper: self, key, token, answer: Err(answer) }
    }

    fn apply_at_once(&self, request: Request) -> Option<Answer> {
        self.dedup.store.apply(&[request]).now_or_never()?.ok()?.pop()
    }

    fn lane(&self, key: Key) -> &Lane {
        &self.lanes[usize::from(key.0[0]) % self.lanes.len()]
    }

    /// Shows an inbox's problem in the consumer's status until the store answers again.
    pub fn report(&self, error: &StoreError) {
        self.report_on(&self.lanes[0], error);
    }

    fn report_on(&self, lane: &Lane, error: &StoreError) {
        let error = error.to_string().replace(char::is_control, " ");
        self.health.problem(SUBJECT, format!("the dedup store failed: {error}"));
        lane.is_down.store(true, Relaxed);
        lane.has_work.notify_one();
    }

    /// The tasks serve the store until they are dropped.
    pub fn start(self: &Arc<Self>, tasks: &mut JoinSet<()>) {
        for lane in 0..self.lanes.len() {
            let keeper = Arc::clone(self);
            tasks.spawn(async move { keeper.serve(&keeper.lanes[lane]).await });
        }
    }

    /// The first batch may be empty, which shows a wrong address before any message needs the store.
    async fn serve(&self, lane: &Lane) {
        let (lease, mut next_renewal) = (self.dedup.lease, Instant::now());
        let renew = |next_renewal: &mut Instant| {
            *next_renewal = Instant::now() + lease / 4;
            lane.ledger.lock().renew(Time::now(), lease);
        };
        loop {
            if let Err(error) = self.exchange(lane).await {
                self.report_on(lane, &error);
                sleep(RETRY_INTERVAL).await;
                renew(&mut next_renewal);
                continue;
            }
            if lane.is_down.swap(false, Relaxed) && !self.lanes.iter().any(|other| other.is_down.load(Relaxed)) {
                self.health.resolved(SUBJECT);
            }
            if Instant::now() >= next_renewal {
                renew(&mut next_renewal);
            }
            while lane.ledger.lock().is_empty() && !lane.is_down.load(Relaxed) {
                lane.is_idle.notify_waiters();
                tokio::select! {
                    biased;
                    () = lane.has_work.notified() => {}
                    () = sleep_until(next_renewal) => renew(&mut next_renewal),
                }
            }
            // The calls that were just answered will soon have more to say.
            tokio::task::yield_now().await;
        }
    }

    async fn exchange(&self, lane: &Lane) -> Result<(), StoreError> {
        let (batch, waiters) = lane.ledger.lock().take_batch();
        let answers = ask(async {
            let answers = self.dedup.store.apply(&batch).await?;
            if answers.len() == batch.len() { Ok(answers) } else { Err("it did not answer each request".into()) }
        });
        let answers = match answers.await {
            Ok(answers) => answers,
            Err(error) => {
                lane.ledger.lock().fail(batch, waiters);
                return Err(error);
            }
        };
        lane.ledger.lock().count_answered(&batch);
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
    pub async fn flush(&self, limit: Duration) -> Result<(), Error> {
        let _late = timeout(limit, join_all(self.lanes.iter().map(Lane::flushed))).await;
        match self.lanes.iter().map(|lane| lane.ledger.lock().unmarked()).sum::<usize>() {
            0 => Ok(()),
            unmarked => Err(Error::Unmarked(unmarked)),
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
            self.keeper.lane(self.key).ledger.lock().let_go(self.token);
        }
        answer
    }

    pub fn complete(self, result: Option<Vec<u8>>) {
        self.end(Action::Complete { ttl: self.keeper.dedup.ttl, result });
    }

    fn end(&self, action: Action) {
        let (keeper, request) = (self.keeper, Request { key: self.key, token: self.token, action });
        if !keeper.lane(self.key).ledger.lock().let_go(self.token) {
            return;
        }
        if keeper.dedup.store.is_instant() {
            drop(keeper.apply_at_once(request))
        } else {
            keeper.lane(self.key).send(request, None)
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.end(Action::Release);
    }
}
