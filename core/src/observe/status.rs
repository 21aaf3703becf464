use std::collections::BTreeMap;

use serde::Serialize;

/// Counts since a consumer started, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Deliveries from the broker, retries that waited there included.
    pub received: u64,
    /// Messages whose handler succeeded.
    pub succeeded: u64,
    /// Messages that a fallback finished. They are not among those that succeeded.
    pub degraded: u64,
    /// Messages let go because no route takes them.
    pub skipped: u64,
    /// Messages dropped because their id had already succeeded.
    pub duplicates: u64,
    /// Dead letters that the broker confirmed.
    pub dead_lettered: u64,
    /// Calls that returned an error, timed out or panicked.
    pub failed: u64,
    /// Retries scheduled after such a failure.
    pub retried: u64,
    /// Calls put off by `retry_after` or `slow_down`, or behind a duplicate in progress.
    pub deferred: u64,
    /// Calls and copies abandoned by a stop, a rebalance or a lost connection. Their messages run again.
    pub cut_off: u64,
    /// Calls running now.
    pub running: usize,
    /// Messages that wait for their retry, in memory or parked.
    pub waiting: usize,
    /// All messages in memory.
    pub buffered: usize,
    /// Their size.
    pub buffered_bytes: usize,
    /// Messages whose body is only in the retry topic.
    pub parked: usize,
    /// Runnable messages that wait for a route or tenant that is behind, or for the retry budget. Those that wait in a
    /// RabbitMQ queue are not counted.
    pub set_aside: usize,
    /// Dead letters that hold their keys.
    pub held_keys: usize,
}

/// The state of a circuit breaker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BreakerState {
    /// Calls flow.
    #[default]
    Closed,
    /// The downstream is down, and consumption is paused.
    Open,
    /// One probe may run.
    HalfOpen,
}

/// Where a consumer is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Connecting, and creating what it needs.
    #[default]
    Starting,
    /// Consuming.
    Running,
    /// Finishing the calls in progress.
    Stopping,
    /// Ended.
    Stopped,
}

/// A snapshot of a consumer.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Where it is in its life.
    pub phase: Phase,
    /// Its downstream's breaker. With routes, the first of theirs that is not closed.
    pub breaker: BreakerState,
    /// What is wrong on the broker's side, by subject. Empty when all is well.
    pub problems: BTreeMap<&'static str, String>,
    /// Its counts.
    pub stats: Stats,
    /// Each of its handlers.
    pub routes: Vec<RouteStatus>,
}

/// A snapshot of one handler: a route, the consumer's own, or a fallback.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RouteStatus {
    /// Its name. The consumer's own handler has the consumer's.
    pub name: String,
    /// The name of its downstream.
    pub downstream: String,
    /// That downstream's breaker.
    pub breaker: BreakerState,
    /// Whether it is a fallback.
    pub is_fallback: bool,
    /// Whether its breaker is not closed, and no fallback is taking its messages.
    pub is_paused: bool,
    /// Messages that it finished, unless it is a fallback.
    pub succeeded: u64,
    /// Messages that it finished, if it is.
    pub degraded: u64,
    /// Messages that it failed, once for each call.
    pub failed: u64,
    /// Calls running now.
    pub running: usize,
    /// Its share of [`Stats::set_aside`].
    pub set_aside: usize,
}
