//! Lays out a consumer's handlers, fallbacks and hook as the engine's routes.

use std::time::Duration;

use super::router::Router;
use crate::consumer::Rest;
use crate::engine::{Role, RouteId};
use crate::failure::Kind;
use crate::route::Policies;
use crate::settings::{Hook, TenantLimits};
use crate::{Downstream, Failure, Fallback, Handler, Retry, Route, Unrouted};

const HOOK: &str = "dead-letter hook";
const HOOK_TIMEOUT: Duration = Duration::from_secs(10);

/// A handler, and what its calls go through.
pub(super) struct Station {
    pub name: String,
    pub role: Role,
    pub handler: Handler,
    pub downstream: Downstream,
    pub retry: Retry,
    pub tenants: Option<TenantLimits>,
    pub next: Option<RouteId>,
}

impl Station {
    fn new(name: String, role: Role, handler: Handler) -> Self {
        let downstream = Downstream::new(&name);
        Self { name, role, handler, downstream, retry: Retry::default(), tenants: None, next: None }
    }

    fn unrouted(kind: fn() -> Kind) -> Self {
        Self::new("unrouted".to_owned(), Role::Unrouted, Handler::raw(async move |_| Err(Failure(kind()))))
    }

    /// How many messages it may have in calls at once.
    pub fn width(&self) -> usize {
        let calls = self.downstream.concurrency.min(self.handler.threads.unwrap_or(usize::MAX));
        calls * self.handler.batch.map_or(1, |batch| batch.size)
    }
}

/// The main routes come first, then those for unrouted messages, and then the fallbacks and hook of each.
pub(super) fn lay_out(
    consumer: &str,
    mut own: Policies,
    mut routes: Vec<Route>,
    rest: Rest,
    hook: Option<Hook>,
) -> (Vec<Station>, Router) {
    let rule = match rest {
        Rest::Handler(handler) => {
            let policies = Policies { fallbacks: std::mem::take(&mut own.fallbacks), ..Policies::default() };
            routes.push(Route { policies, ..Route::new(consumer, handler) });
            None
        }
        Rest::Unrouted(rule) => Some(rule),
    };
    let (mut stations, mut chains) = (Vec::new(), Vec::new());
    let mut router = Router { routes: Vec::new(), unrouted: routes.len(), panicked: routes.len() };
    for Route { name, conditions, handler, policies } in routes {
        let tenants = policies.tenants.or_else(|| own.tenants.clone());
        let mut station = Station::new(name, Role::Main, handler);
        station.retry = policies.retry.or_else(|| own.retry.clone()).unwrap_or_default();
        station.downstream = policies.downstream.or_else(|| own.downstream.clone()).unwrap_or(station.downstream);
        station.tenants = tenants.as_ref().map(crate::Tenants::limits);
        stations.push(station);
        chains.push(policies.fallbacks);
        router.routes.push((conditions, tenants));
    }
    match rule {
        Some(Unrouted::Skip) => stations.push(Station::unrouted(|| Kind::Skipped)),
        Some(Unrouted::DeadLetter) => stations.push(Station::unrouted(|| Kind::Unrouted("no route takes it"))),
        None => {}
    }
    if router.reads_messages() {
        router.panicked = stations.len();
        stations.push(Station::unrouted(|| Kind::Unrouted("a route's condition or the tenants' function panicked")));
    }
    let hook = hook.map(|hook| (hook, Downstream::new(HOOK).timeout(HOOK_TIMEOUT).without_breaker()));
    chains.resize_with(stations.len(), Vec::new);
    for (route, chain) in chains.into_iter().enumerate() {
        let last = add_chain(&mut stations, route, chain);
        if let Some((Hook(handler), downstream)) = &hook {
            stations[last].next = Some(stations.len());
            stations.push(Station {
                downstream: downstream.clone(),
                ..Station::new(HOOK.to_owned(), Role::Hook, handler())
            });
        }
    }
    (stations, router)
}

/// Returns the last stop.
fn add_chain(stations: &mut Vec<Station>, route: RouteId, chain: Vec<Fallback>) -> RouteId {
    let mut last = route;
    for (number, Fallback { handler, while_open, downstream }) in (1..).zip(chain) {
        let name = format!("{} fallback {number}", stations[route].name);
        let downstream = downstream.unwrap_or_else(|| stations[route].downstream.for_fallback(name.clone()));
        let position = stations.len();
        stations.push(Station { downstream, ..Station::new(name, Role::Fallback { while_open }, handler) });
        stations[std::mem::replace(&mut last, position)].next = Some(position);
    }
    last
}
