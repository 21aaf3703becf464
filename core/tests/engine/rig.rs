//! A broker, a consumer and a record of what happened.

use std::future::Future;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::adapter::Record;
use steadfast::testing::guarantees::{self, Evidence};
use steadfast::testing::{Call, History, MemoryBroker, TestMessage};
use steadfast::{
    BreakerState, Consumer, Control, Error, Failure, Handler, Header, Message, Monitor, Order, Origin, Retry, Runner,
    Stats,
};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};

pub type Handled = Result<(), Failure>;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// All three attempts are gone within a second, so only the breaker can save a message from an outage.
pub fn hasty() -> Retry {
    Retry::exponential(ms(200)).attempts(3)
}

pub fn error() -> Handled {
    Err(Failure::retry("500"))
}

pub fn unavailable() -> Handled {
    Err(Failure::unavailable("503"))
}

/// Unwinds without the panic hook, which would flood the output.
pub fn panic_quietly() -> Handled {
    std::panic::resume_unwind(Box::new("boom"))
}

pub fn is_bad(message: &TestMessage) -> bool {
    message.payload.starts_with(b"bad")
}

/// Whether a message's name starts so.
pub fn named(name: &'static str) -> impl Fn(&Message) -> bool + Clone + Send + Sync {
    move |message| message.payload().starts_with(name.as_bytes())
}

pub async fn succeed_after(latency: Duration) -> Handled {
    sleep(latency).await;
    Ok(())
}

/// Takes 10 ms, and fails the messages whose names start with "bad".
pub async fn fail_bad(message: Message) -> Handled {
    sleep(ms(10)).await;
    if message.payload().starts_with(b"bad") { error() } else { Ok(()) }
}

/// Takes 10 ms, and fails in an outage.
pub async fn down_during(outage: Range<Instant>, failure: fn() -> Handled) -> Handled {
    let down = outage.contains(&Instant::now());
    sleep(ms(10)).await;
    if down { failure() } else { Ok(()) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Keyed,
    Partitioned,
    Unordered,
    Queue,
}

pub const MODES: [Mode; 3] = [Mode::Keyed, Mode::Unordered, Mode::Queue];

#[derive(Clone)]
pub struct Rig {
    pub mode: Mode,
    pub broker: MemoryBroker,
    pub history: History,
    pub began: Instant,
    published: Arc<Mutex<Vec<TestMessage>>>,
}

impl Rig {
    pub fn new(mode: Mode) -> Self {
        // Shown only if the test fails.
        println!("in mode {mode:?}");
        Self::seeded(mode, 0)
    }

    pub fn seeded(mode: Mode, seed: u64) -> Self {
        let broker = if mode == Mode::Queue { MemoryBroker::queue() } else { MemoryBroker::log() }.seed(seed);
        Self { mode, broker, history: History::default(), began: Instant::now(), published: Arc::default() }
    }

    pub fn consumer(&self) -> Consumer<MemoryBroker> {
        self.consumer_named("billing")
    }

    pub fn consumer_named(&self, name: &str) -> Consumer<MemoryBroker> {
        Consumer::new(name, self.broker.clone()).order(match self.mode {
            Mode::Keyed => Order::Key,
            Mode::Partitioned => Order::Partition,
            Mode::Unordered | Mode::Queue => Order::None,
        })
    }

    pub fn publish(&self, message: TestMessage) {
        self.published.lock().push(message.clone());
        self.broker.publish(message);
    }

    /// Publishes messages with a key each.
    pub fn burst(&self, name: &str, count: usize) {
        self.burst_over_keys(name, count, usize::MAX);
    }

    pub fn burst_over_keys(&self, name: &str, count: usize, keys: usize) {
        for _ in 0..count {
            let serial = self.published.lock().len();
            self.publish(TestMessage::new(format!("{name} {serial}")).key((serial % keys).to_string()));
        }
    }

    /// Publishes healthy messages in the background.
    pub fn trickle(&self, every: Duration, length: Duration, keys: usize) -> JoinHandle<()> {
        let (rig, end) = (self.clone(), Instant::now() + length);
        tokio::spawn(async move {
            while Instant::now() < end {
                rig.burst_over_keys("ok", 1, keys);
                sleep(every).await;
            }
        })
    }

    /// Starts the consumer, and records each call of the handler.
    pub fn start<F, Fut>(&self, consumer: Consumer<MemoryBroker>, handler: F) -> Running
    where
        F: FnOnce(Message) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Handled> + Send,
    {
        Running::new(consumer.handler(self.recorded(handler)))
    }

    /// A handler whose calls are recorded.
    pub fn recorded<F, Fut>(&self, handler: F) -> Handler
    where
        F: FnOnce(Message) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Handled> + Send,
    {
        let history = self.history.clone();
        Handler::raw(|message| async move {
            let call = history.begin(&message);
            call.end(handler(message).await)
        })
    }

    /// When each call of the messages whose names start so began, from the start of the test.
    pub fn starts_of(&self, name: &str) -> Vec<Duration> {
        let calls = self.history.calls().into_iter().filter(|call| call.message.payload.starts_with(name.as_bytes()));
        calls.map(|call| call.started - self.began).collect()
    }

    pub async fn until(&self, offset: Duration) {
        sleep_until(self.began + offset).await;
    }

    pub async fn drains_within(&self, limit: Duration) -> bool {
        timeout(limit, self.broker.drained()).await.is_ok()
    }

    /// Waits for the broker to drain, stops the consumer, and checks what must hold in every run.
    pub async fn finish(&self, running: Running, limit: Duration) -> Evidence {
        let drained = self.drains_within(limit).await;
        assert!(drained, "not drained within {limit:?}: {:?}", running.monitor.status());
        running.stop().await.unwrap();
        let evidence = self.evidence();
        guarantees::no_loss(&evidence).unwrap();
        guarantees::faithful_copies(&evidence).unwrap();
        if matches!(self.mode, Mode::Keyed | Mode::Partitioned) {
            guarantees::key_order(&evidence).unwrap();
        }
        evidence
    }

    pub fn evidence(&self) -> Evidence {
        let published = self.published.lock().clone();
        Evidence { published, calls: self.history.calls(), dead_letters: self.broker.dead_letters() }
    }
}

/// A message with nothing in it, for a source that a test writes itself.
pub struct Blank;

impl Record for Blank {
    fn payload(&self) -> Option<&[u8]> {
        None
    }

    fn key(&self) -> Option<&[u8]> {
        None
    }

    fn headers(&self) -> Vec<Header<'_>> {
        Vec::new()
    }

    fn origin(&self) -> Origin<'_> {
        Origin { source: "blank", partition: None, offset: None }
    }

    fn size(&self) -> usize {
        0
    }
}

pub struct Running {
    pub monitor: Monitor,
    pub control: Control,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<Stats, Error>>,
}

impl Running {
    pub fn new(runner: Runner) -> Self {
        let (stop, stopped) = oneshot::channel();
        Self {
            monitor: runner.monitor(),
            control: runner.control(),
            stop,
            task: tokio::spawn(runner.run_until(stopped)),
        }
    }

    pub fn stats(&self) -> Stats {
        self.monitor.status().stats
    }

    pub fn is_paused(&self) -> bool {
        self.monitor.status().breaker != BreakerState::Closed
    }

    /// Watches for this long, and says for how much of it the breaker was not closed.
    pub async fn time_paused(&self, length: Duration) -> Duration {
        let (end, mut paused) = (Instant::now() + length, Duration::ZERO);
        while Instant::now() < end {
            sleep(ms(10)).await;
            paused += ms(10) * u32::from(self.is_paused());
        }
        paused
    }

    pub async fn stop(self) -> Result<Stats, Error> {
        drop(self.stop);
        self.task.await.unwrap()
    }

    pub async fn crash(self) {
        self.task.abort();
        // Its tasks are dropped one after another.
        sleep(ms(1)).await;
    }
}

/// The most calls that ran at once.
pub fn peak<'a>(calls: impl IntoIterator<Item = &'a Call>) -> usize {
    let mut edges = Vec::new();
    for call in calls {
        edges.push((call.started, 1));
        edges.extend(call.ended.map(|ended| (ended, -1)));
    }
    edges.sort_unstable();
    let levels = edges.iter().scan(0_isize, |running, (_, step)| {
        *running += step;
        Some(*running)
    });
    levels.max().map_or(0, isize::unsigned_abs)
}
