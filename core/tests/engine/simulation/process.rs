//! Builds and starts the consumer that a plan describes.

use std::sync::Arc;

use steadfast::{
    AdaptiveConcurrency, AdaptiveTimeout, Batch, CallResult, Control, DeadLetters, Downstream, Event, Events, Fallback,
    Handler, Message, Reason, Route, Runner, Tenants, decode,
};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::features::Feature;
use super::journal::{Limited, Station};
use super::layout::{BatchPlan, Limits, Reports, RoutePlan};
use super::plan::LENGTH;
use super::world::World;
use crate::rig::*;

/// With the destinations feature, the dead letters of these reasons go to a topic named after the reason.
pub const SENT_ELSEWHERE: [Reason; 4] = [Reason::Rejected, Reason::Timeout, Reason::Expired, Reason::Unrouted];

pub type Downstreams = Vec<Downstream>;

/// The handles of the consumer that was last started.
#[derive(Clone, Default)]
pub struct Process {
    pub control: Control,
    pub downstreams: Downstreams,
    pub died: Arc<Notify>,
}

impl World {
    pub fn start(self: &Arc<Self>) -> Running {
        let shared = self.shared.lock().clone();
        let downstreams = shared.unwrap_or_else(|| self.downstreams());
        let runner = self.runner(&downstreams);
        *self.process.lock() = Process { control: runner.control(), downstreams, died: Arc::default() };
        self.monitors.lock().push(runner.monitor());
        self.journal.lock().starts.push(Instant::now());
        for (number, route) in self.plan.layout.routes.iter().enumerate() {
            route.tenants.into_iter().for_each(|limits| self.note_limits(Limited::TenantsOf(number), limits));
        }
        if self.plan.settings.features.has(Feature::Events) {
            tokio::spawn(Arc::clone(self).listen(runner.monitor().events()));
        }
        Running::new(runner)
    }

    pub fn start_neighbour(self: &Arc<Self>) -> Running {
        let (downstreams, world) = (self.downstreams(), Arc::clone(self));
        let consumer = self.neighbour.consumer().downstream(downstreams[0].clone());
        *self.shared.lock() = Some(downstreams);
        self.neighbour.trickle(ms(300), LENGTH, 10);
        self.neighbour.start(consumer, move |_| async move { world.handle_for_neighbour().await })
    }

    pub fn note_limits(&self, of: Limited, limits: Limits) {
        self.journal.lock().limits.push((Instant::now(), of, limits));
    }

    fn downstreams(self: &Arc<Self>) -> Downstreams {
        (0..self.plan.layout.downstreams.len()).map(|number| self.downstream(number)).collect()
    }

    fn downstream(self: &Arc<Self>, number: usize) -> Downstream {
        let (settings, plan) = (&self.plan.settings, &self.plan.layout.downstreams[number]);
        self.note_limits(Limited::Downstream(number), Limits { concurrency: Some(plan.concurrency), rate: plan.rate });
        let mut downstream = Downstream::new(format!("downstream {number}")).breaker(plan.breaker.clone());
        downstream = downstream.concurrency(plan.concurrency).timeout(settings.timeout);
        if settings.features.has(Feature::AdaptiveTimeout) {
            // Above the slowest healthy call.
            downstream = downstream.adaptive_timeout(AdaptiveTimeout::default().floor(ms(400)));
        }
        if settings.features.has(Feature::AdaptiveConcurrency) {
            downstream = downstream.adaptive_concurrency(AdaptiveConcurrency::default());
        }
        if settings.features.has(Feature::HealthCheck) {
            // Weak, since the world holds the downstream.
            let (world, lies) = (Arc::downgrade(self), plan.health_check_lies);
            downstream = downstream.health_check(move || {
                let is_down = world.upgrade().is_some_and(|world| world.outage_of(number).is_some());
                async move { if is_down && !lies { error() } else { Ok(()) } }
            });
        }
        plan.rate.into_iter().fold(downstream, Downstream::rate)
    }

    fn runner(self: &Arc<Self>, downstreams: &[Downstream]) -> Runner {
        let (settings, layout) = (&self.plan.settings, &self.plan.layout);
        let mut consumer = self.rig.consumer().buffer(settings.buffer).grace(settings.grace);
        consumer = consumer.dead_letters(self.dead_letters());
        if settings.dedup {
            consumer = consumer.dedup(self.dedup.clone());
        }
        let routes = layout.routes.len() - usize::from(layout.unrouted.is_none());
        for (number, plan) in layout.routes[..routes].iter().enumerate() {
            let route = Route::new(format!("route {number}"), self.handler(Station::Route(number), plan.batch));
            let route = route.header("route", number.to_string()).retry(plan.retry.clone());
            let route =
                self.fallbacks(number).fold(route.downstream(downstreams[plan.downstream].clone()), Route::fallback);
            // A route with no tenants of its own would take the consumer's.
            let inherits = layout.unrouted.is_none() && layout.routes[routes].tenants.is_some();
            let unlimited = inherits.then(|| Tenants::header("tenant"));
            consumer = consumer.route(tenants(plan).or(unlimited).into_iter().fold(route, Route::tenants));
        }
        if let Some(rule) = layout.unrouted {
            return consumer.unrouted(rule);
        }
        let plan = &layout.routes[routes];
        consumer = consumer.retry(plan.retry.clone()).downstream(downstreams[plan.downstream].clone());
        consumer = tenants(plan).into_iter().fold(consumer, |consumer, tenants| consumer.tenants(tenants));
        consumer = self.fallbacks(routes).fold(consumer, |consumer, fallback| consumer.fallback(fallback));
        consumer.handler(self.handler(Station::Route(routes), plan.batch))
    }

    fn handler(self: &Arc<Self>, station: Station, batch: Option<BatchPlan>) -> Handler {
        let world = Arc::clone(self);
        match batch {
            Some(BatchPlan { size, wait, reports }) => {
                Handler::batch(decode::raw, Batch::new(size, wait), move |batch: Vec<Message>| async move {
                    world.handle(station, reports, &batch).await
                })
            }
            None => Handler::raw(move |message| async move {
                world.handle(station, Reports::EachItem, &[message]).await?.remove(0)
            }),
        }
    }

    fn fallbacks(self: &Arc<Self>, route: usize) -> impl Iterator<Item = Fallback> {
        self.plan.layout.routes[route].fallbacks.iter().enumerate().map(move |(place, plan)| {
            let fallback = Fallback::new(self.handler(Station::Fallback(route, place), plan.batch));
            if plan.while_open { fallback.while_open() } else { fallback }
        })
    }

    fn dead_letters(self: &Arc<Self>) -> DeadLetters {
        let (mut dead_letters, world) = (DeadLetters::default(), Arc::clone(self));
        if self.plan.settings.features.has(Feature::Destinations) {
            dead_letters =
                SENT_ELSEWHERE.iter().fold(dead_letters, |it, &reason| it.by_reason(reason, reason.to_string()));
        }
        if let Some(temper) = self.plan.layout.hook {
            dead_letters =
                dead_letters.hook(move |message, cause| async move { world.hook(temper, message, cause).await });
        }
        if self.plan.layout.releases_every.is_some() { dead_letters.hold_keys() } else { dead_letters }
    }

    async fn listen(self: Arc<Self>, mut events: Events) {
        while let Some(event) = events.next().await {
            let Event::Call { result, .. } = event else { continue };
            let (succeeded, degraded) = &mut self.journal.lock().announced;
            *succeeded += u64::from(result == CallResult::Succeeded);
            *degraded += u64::from(result == CallResult::Degraded);
        }
    }
}

fn tenants(route: &RoutePlan) -> Option<Tenants> {
    let Limits { concurrency, rate } = route.tenants?;
    let tenants = concurrency.into_iter().fold(Tenants::header("tenant"), Tenants::concurrency);
    Some(rate.into_iter().fold(tenants, Tenants::rate))
}
