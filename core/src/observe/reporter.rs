use std::sync::Arc;
use std::time::Duration;

use super::log::Log;
use super::metrics::Metrics;
use super::{BreakerState, Event, MessageRef, Monitor, Phase, RouteStatus, Stats};
use crate::adapter::Record;
use crate::engine::{Engine, Notice, Role, RouteCounts, RouteId};
use crate::time::Time;

const METRICS_INTERVAL: Duration = Duration::from_millis(250);
/// An adapter's problems do not wake the driver, so it publishes this often even when idle.
const IDLE_METRICS_INTERVAL: Duration = Duration::from_secs(5);

/// Turns what the engine has done into status, events, logs and metrics.
pub(crate) struct Reporter {
    consumer: String,
    monitor: Monitor,
    names: Vec<Arc<str>>,
    /// The routes and fallbacks that the status lists.
    listed: Vec<Listed>,
    metrics: Metrics,
    published: Time,
    log: Log,
}

struct Listed {
    route: RouteId,
    /// The name of its downstream, if it is the first route to use it.
    announces: Option<Arc<str>>,
}

impl Reporter {
    /// `routes` gives the role and name of each, and the name of its downstream.
    pub fn new(consumer: &str, monitor: Monitor, routes: Vec<(Role, String, String)>) -> Self {
        let names = routes.iter().map(|(_, name, _)| name.as_str().into()).collect();
        let (mut listed, mut statuses) = (Vec::new(), Vec::<RouteStatus>::new());
        for (route, (role, name, downstream)) in routes.into_iter().enumerate() {
            if matches!(role, Role::Main | Role::Fallback { .. }) {
                let is_first = statuses.iter().all(|earlier| earlier.downstream != downstream);
                let announces = is_first.then(|| downstream.as_str().into());
                listed.push(Listed { route, announces });
                statuses.push(RouteStatus {
                    name,
                    downstream,
                    is_fallback: role != Role::Main,
                    ..RouteStatus::default()
                });
            }
        }
        let metrics = Metrics::new(consumer, &statuses);
        monitor.lock().routes = statuses;
        Self { consumer: consumer.to_owned(), monitor, names, listed, metrics, published: Time(0), log: Log::default() }
    }

    pub fn has_listeners(&self) -> bool {
        self.monitor.has_listeners()
    }

    /// Takes the engine's notices, and returns by when it must be called again.
    pub fn report(&mut self, now: Time, engine: &mut Engine<Arc<impl Record>>) -> Time {
        for notice in engine.actions.notices.drain(..) {
            match notice {
                Notice::Called { record, route, attempt, took, result } => self.monitor.emit(|| {
                    let (message, route) = (MessageRef::of(&*record), Arc::clone(&self.names[route]));
                    Event::Call { message, route, attempt, took, result }
                }),
                Notice::DeadLettered { record, cause } => self.monitor.emit(|| Event::DeadLetter {
                    message: MessageRef::of(&*record),
                    cause: Arc::unwrap_or_clone(cause),
                }),
                notice => self.log.notice(now, &self.consumer, &self.names, notice),
            }
        }
        self.update_status(engine);
        if now < self.published + METRICS_INTERVAL {
            return self.published + METRICS_INTERVAL;
        }
        self.published = now;
        self.metrics.publish(&self.monitor.status());
        now + IDLE_METRICS_INTERVAL
    }

    fn update_status(&self, engine: &Engine<Arc<impl Record>>) {
        let mut transitions = Vec::new();
        {
            let status = &mut *self.monitor.lock();
            (status.stats, status.breaker) = (engine.stats(), BreakerState::Closed);
            for (listed, route) in self.listed.iter().zip(&mut status.routes) {
                let RouteCounts { breaker, is_paused, succeeded, degraded, failed, running, set_aside } =
                    engine.counts(listed.route);
                let from = std::mem::replace(&mut route.breaker, breaker);
                (route.succeeded, route.degraded, route.failed) = (succeeded, degraded, failed);
                (route.is_paused, route.running, route.set_aside) = (is_paused, running, set_aside);
                if let Some(downstream) = listed.announces.as_ref().filter(|_| from != breaker) {
                    transitions.push(Event::Breaker { downstream: Arc::clone(downstream), from, to: breaker });
                }
                if !route.is_fallback && status.breaker == BreakerState::Closed {
                    status.breaker = breaker;
                }
            }
        }
        transitions.into_iter().for_each(|event| self.monitor.emit(|| event));
    }

    pub fn stopping(&self, stats: Stats) {
        tracing::info!(consumer = self.consumer, running = stats.running, "stopping");
        self.monitor.enter(Phase::Stopping);
    }

    pub fn stopped(&mut self, engine: &Engine<Arc<impl Record>>) {
        self.update_status(engine);
        self.monitor.enter(Phase::Stopped);
        self.metrics.publish(&self.monitor.status());
    }
}
