use metrics::{Counter, Gauge, counter, describe_counter, describe_gauge, gauge};

use super::{BreakerState, RouteStatus, Status};

/// A name, its help text, and how to read it.
type Count<T> = (&'static str, &'static str, fn(&T) -> u64);
type Level<T> = (&'static str, &'static str, fn(&T) -> usize);

const COUNTERS: [Count<Status>; 10] = [
    ("steadfast_received_total", "Deliveries from the broker", |status| status.stats.received),
    ("steadfast_succeeded_total", "Messages whose handler succeeded", |status| status.stats.succeeded),
    ("steadfast_degraded_total", "Messages that a fallback finished", |status| status.stats.degraded),
    ("steadfast_skipped_total", "Messages let go because no route takes them", |status| status.stats.skipped),
    ("steadfast_duplicates_total", "Messages dropped as duplicates", |status| status.stats.duplicates),
    ("steadfast_dead_letters_total", "Dead letters stored", |status| status.stats.dead_lettered),
    ("steadfast_failures_total", "Calls that failed, timed out or panicked", |status| status.stats.failed),
    ("steadfast_retries_total", "Retries scheduled after a failure", |status| status.stats.retried),
    ("steadfast_deferred_total", "Calls put off without spending an attempt", |status| status.stats.deferred),
    ("steadfast_cut_off_total", "Calls and copies abandoned at a handover", |status| status.stats.cut_off),
];

const GAUGES: [Level<Status>; 9] = [
    ("steadfast_running_calls", "Calls running now", |status| status.stats.running),
    ("steadfast_waiting_messages", "Messages that wait for their retry", |status| status.stats.waiting),
    ("steadfast_buffered_messages", "Messages in memory", |status| status.stats.buffered),
    ("steadfast_buffered_bytes", "Size of the messages in memory", |status| status.stats.buffered_bytes),
    ("steadfast_parked_messages", "Messages whose body is only in the retry topic", |status| status.stats.parked),
    ("steadfast_set_aside_messages", "Runnable messages that are set aside", |status| status.stats.set_aside),
    ("steadfast_held_keys", "Dead letters that hold their keys", |status| status.stats.held_keys),
    ("steadfast_breaker_open", "1 while the breaker is open or half-open", |status| {
        usize::from(status.breaker != BreakerState::Closed)
    }),
    ("steadfast_broker_problems", "Things wrong on the broker's side", |status| status.problems.len()),
];

const ROUTE_COUNTERS: [Count<RouteStatus>; 3] = [
    ("steadfast_route_succeeded_total", "Messages that a route finished", |route| route.succeeded),
    ("steadfast_route_degraded_total", "Messages that a fallback finished", |route| route.degraded),
    ("steadfast_route_failures_total", "Calls of a route or fallback that failed", |route| route.failed),
];

const ROUTE_GAUGES: [Level<RouteStatus>; 3] = [
    ("steadfast_route_running_calls", "Calls of a route or fallback running now", |route| route.running),
    ("steadfast_route_set_aside_messages", "Runnable messages of a route that are set aside", |route| route.set_aside),
    ("steadfast_route_breaker_open", "1 while a route's breaker is open or half-open", |route| {
        usize::from(route.breaker != BreakerState::Closed)
    }),
];

/// Publishes snapshots to the `metrics` recorder, so that a message costs it nothing.
pub(super) struct Metrics {
    consumer: Series<Status>,
    routes: Vec<Series<RouteStatus>>,
}

impl Metrics {
    pub fn new(consumer: &str, routes: &[RouteStatus]) -> Self {
        let of_consumer = [("consumer", consumer.to_owned())];
        let of_route = |RouteStatus { name, downstream, .. }: &RouteStatus| {
            let labels = [of_consumer[0].clone(), ("route", name.clone()), ("downstream", downstream.clone())];
            Series::new(&ROUTE_COUNTERS, &ROUTE_GAUGES, &labels)
        };
        Self { consumer: Series::new(&COUNTERS, &GAUGES, &of_consumer), routes: routes.iter().map(of_route).collect() }
    }

    pub fn publish(&mut self, status: &Status) {
        self.consumer.publish(status);
        self.routes.iter_mut().zip(&status.routes).for_each(|(series, route)| series.publish(route));
    }
}

/// The metrics that have one set of labels.
struct Series<T> {
    /// Each with the count that was last published.
    counters: Vec<(Counter, Count<T>, u64)>,
    gauges: Vec<(Gauge, Level<T>)>,
}

impl<T> Series<T> {
    fn new(counters: &[Count<T>], gauges: &[Level<T>], labels: &[(&'static str, String)]) -> Self {
        let counters = counters.iter().map(|&count @ (name, help, _)| {
            describe_counter!(name, help);
            (counter!(name, labels), count, 0)
        });
        let gauges = gauges.iter().map(|&level @ (name, help, _)| {
            describe_gauge!(name, help);
            (gauge!(name, labels), level)
        });
        Self { counters: counters.collect(), gauges: gauges.collect() }
    }

    fn publish(&mut self, snapshot: &T) {
        for (counter, (.., read), published) in &mut self.counters {
            counter.increment(read(snapshot) - std::mem::replace(published, read(snapshot)));
        }
        for (gauge, (.., read)) in &self.gauges {
            gauge.set(read(snapshot) as f64);
        }
    }
}
