//! Runs consumers against a broker, and gathers the evidence.

use std::future::Future;
use std::time::Duration;

use steadfast::testing::guarantees::Evidence;
use steadfast::testing::{History, TestMessage};
use steadfast::{Consumer, Control, Error, Failure, Handler, Message, Monitor, Phase, Retry, Runner, Stats};
use steadfast_tests::{Broker, CONSUMER, RealBroker, eventually};
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, oneshot};
use tokio::task::JoinHandle;

/// Tests share the machine, except one that measures lateness.
static MACHINE: RwLock<()> = RwLock::const_new(());

type Turn = Result<RwLockReadGuard<'static, ()>, RwLockWriteGuard<'static, ()>>;

pub struct Scene<B> {
    pub broker: B,
    pub history: History,
    pub published: parking_lot::Mutex<Vec<TestMessage>>,
    _turn: Turn,
}

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn quick_retry() -> Retry {
    Retry::exponential(ms(200)).attempts(3)
}

/// Messages whose payloads are these numbers, spread over `keys` keys.
pub fn numbered(numbers: std::ops::Range<u32>, keys: u32) -> Vec<TestMessage> {
    numbers.map(|n| TestMessage::new(n.to_string()).key(format!("key-{}", n % keys))).collect()
}

pub fn number(payload: &[u8]) -> u32 {
    std::str::from_utf8(payload).unwrap().parse().unwrap()
}

pub fn fail_if(fails: bool) -> Result<(), Failure> {
    if fails { Err(Failure::retry("500 Internal Server Error")) } else { Ok(()) }
}

impl<B: Broker> Scene<B> {
    pub async fn new() -> Self {
        Self::with_turn(Ok(MACHINE.read().await), B::create()).await
    }

    pub async fn alone() -> Self {
        Self::with_turn(Err(MACHINE.write().await), B::create()).await
    }

    /// With a source that is one partition or queue.
    pub async fn undivided() -> Self
    where
        B: RealBroker,
    {
        Self::with_turn(Ok(MACHINE.read().await), B::create_undivided()).await
    }

    async fn with_turn(turn: Turn, broker: impl Future<Output = B>) -> Self {
        let filter = tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or_else(|_| "steadfast=info".into());
        let _ = tracing_subscriber::fmt().with_env_filter(filter).with_test_writer().try_init();
        Self { broker: broker.await, history: History::default(), published: Default::default(), _turn: turn }
    }

    pub async fn publish(&self, messages: Vec<TestMessage>) {
        self.broker.publish(&messages).await;
        self.published.lock().extend(messages);
    }

    pub fn consumer(&self) -> Consumer<B::Source> {
        Consumer::new(CONSUMER, self.broker.source()).retry(quick_retry())
    }

    /// Starts a consumer whose calls are recorded.
    pub fn start<F, Fut>(&self, consumer: Consumer<B::Source>, handler: F) -> Running
    where
        F: FnOnce(Message) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
    {
        Running::start(consumer.handler(self.recorded(handler)))
    }

    /// A handler whose calls are recorded.
    pub fn recorded<F, Fut>(&self, handler: F) -> Handler
    where
        F: FnOnce(Message) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send,
    {
        let history = self.history.clone();
        Handler::raw(move |message| async move {
            let call = history.begin(&message);
            call.end(handler(message).await)
        })
    }

    pub async fn until_successes(&self, count: usize) {
        eventually(&format!("{count} calls have succeeded"), async || self.history.successes() >= count).await;
    }

    pub async fn evidence(&self) -> Evidence {
        let published = self.published.lock().clone();
        Evidence { published, calls: self.history.calls(), dead_letters: self.broker.dead_letters().await }
    }

    /// Shows that the source has nothing left, by running a new consumer until it has handled new messages.
    pub async fn flush(&self) {
        let (successes, marks) = (self.history.successes(), numbered(9_000_000..9_000_032, 32));
        self.publish(marks).await;
        let running = self.start(self.consumer(), async |_| Ok(()));
        self.until_successes(successes + 32).await;
        running.stop().await;
    }
}

pub struct Running {
    pub monitor: Monitor,
    pub control: Control,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<Stats, Error>>,
}

impl Running {
    pub fn start(runner: Runner) -> Self {
        let (stop, stopped) = oneshot::channel();
        Self {
            monitor: runner.monitor(),
            control: runner.control(),
            stop,
            task: tokio::spawn(runner.run_until(stopped)),
        }
    }

    pub async fn until(&self, what: &str, condition: impl Fn(&steadfast::Status) -> bool) {
        eventually(what, async || {
            let status = self.monitor.status();
            assert_ne!(status.phase, Phase::Stopped, "the consumer ended before {what}");
            condition(&status)
        })
        .await;
    }

    pub async fn try_stop(self) -> Result<Stats, Error> {
        drop(self.stop);
        self.task.await.unwrap()
    }

    pub async fn stop(self) -> Stats {
        self.try_stop().await.unwrap()
    }

    /// Ends it with no draining and no last commit.
    pub async fn crash(self) {
        self.task.abort();
        eventually("the consumer is gone", async || self.monitor.status().phase == Phase::Stopped).await;
    }
}
