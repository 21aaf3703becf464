use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};

use super::{BreakerState, Stats, Status};

type Count = fn(&Stats) -> u64;
type Level = fn(&Status) -> usize;

const COUNTERS: [(&str, &str, Count); 8] = [
    ("steadfast_received_total", "Deliveries from the broker", |stats| stats.received),
    ("steadfast_succeeded_total", "Messages whose handler succeeded", |stats| stats.succeeded),
    ("steadfast_duplicates_total", "Messages dropped as duplicates", |stats| stats.duplicates),
    ("steadfast_dead_letters_total", "Dead letters stored", |stats| stats.dead_lettered),
    ("steadfast_failures_total", "Calls that failed, timed out or panicked", |stats| stats.failed),
    ("steadfast_retries_total", "Retries scheduled after a failure", |stats| stats.retried),
    ("steadfast_deferred_total", "Calls put off without spending an attempt", |stats| stats.deferred),
    ("steadfast_cut_off_total", "Calls and copies abandoned at a handover", |stats| stats.cut_off),
];

const GAUGES: [(&str, &str, Level); 7] = [
    ("steadfast_running_calls", "Calls running now", |status| status.stats.running),
    ("steadfast_waiting_messages", "Messages that wait for their retry", |status| status.stats.waiting),
    ("steadfast_buffered_messages", "Messages in memory", |status| status.stats.buffered),
    ("steadfast_buffered_bytes", "Size of the messages in memory", |status| status.stats.buffered_bytes),
    ("steadfast_parked_messages", "Messages whose body is only in the retry topic", |status| status.stats.parked),
    ("steadfast_breaker_open", "1 while the breaker is open or half-open", |status| {
        usize::from(status.breaker != BreakerState::Closed)
    }),
    ("steadfast_broker_problems", "Things wrong on the broker's side", |status| status.problems.len()),
];

/// Publishes snapshots to the `metrics` recorder, so that a message costs it nothing.
pub(crate) struct Metrics {
    counters: [(Counter, Count); COUNTERS.len()],
    gauges: [(Gauge, Level); GAUGES.len()],
    published: Stats,
}

impl Metrics {
    pub fn new(consumer: &str, downstream: &str) -> Self {
        let labels = [("consumer", consumer.to_owned()), ("downstream", downstream.to_owned())];
        Self {
            counters: COUNTERS.map(|(name, help, read)| {
                describe_counter!(name, help);
                (counter!(name, &labels), read)
            }),
            gauges: GAUGES.map(|(name, help, read)| {
                describe_gauge!(name, help);
                (gauge!(name, &labels), read)
            }),
            published: Stats::default(),
        }
    }

    pub fn publish(&mut self, status: &Status) {
        for (counter, read) in &self.counters {
            counter.increment(read(&status.stats) - read(&self.published));
        }
        for (gauge, read) in &self.gauges {
            gauge.set(read(status) as f64);
        }
        self.published = status.stats;
    }
}
