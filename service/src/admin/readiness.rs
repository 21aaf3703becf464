//! `/readyz`: whether messages flow, and what holds them back.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use steadfast::{BreakerState, Phase, RouteStatus, Status};

use super::{Fleet, Handles};
use crate::text::printable;

enum Finding {
    NotReady(String),
    /// Messages flow, so to call it unready would only stall a rollout that may be the cure.
    Degraded(String),
}

pub(super) async fn show(State(fleet): State<Arc<Fleet>>) -> (StatusCode, String) {
    let (mut is_ready, mut lines) = (true, String::new());
    for consumer in &fleet.consumers {
        for finding in findings(&fleet, consumer) {
            is_ready &= matches!(finding, Finding::Degraded(_));
            let (Finding::NotReady(text) | Finding::Degraded(text)) = finding;
            lines += &printable(&format!("{}: {text}", consumer.name));
            lines.push('\n');
        }
    }
    if is_ready { (StatusCode::OK, format!("ready\n{lines}")) } else { (StatusCode::SERVICE_UNAVAILABLE, lines) }
}

fn findings(fleet: &Fleet, consumer: &Handles) -> Vec<Finding> {
    let status = consumer.monitor.status();
    let phase = match status.phase {
        Phase::Starting => Some("starting"),
        Phase::Running => None,
        Phase::Stopping => Some("stopping"),
        Phase::Stopped => Some("stopped"),
    };
    let mut findings: Vec<_> = phase.map(|phase| Finding::NotReady(phase.to_owned())).into_iter().collect();
    for route in status.routes.iter().filter(|route| !route.is_fallback && is_held_back(fleet, &status, route)) {
        let subject = if route.name == consumer.name { String::new() } else { format!("route {} is ", route.name) };
        let cause = format!("because the breaker of downstream {} is open", route.downstream);
        findings.push(if route.is_paused {
            Finding::NotReady(format!("{subject}paused, {cause}"))
        } else {
            Finding::Degraded(format!("{subject}degraded, {cause}; a fallback carries on"))
        });
    }
    let problems = status.problems.iter().map(|(subject, problem)| Finding::NotReady(format!("{subject}: {problem}")));
    findings.extend(problems);
    findings
}

fn is_held_back(fleet: &Fleet, status: &Status, route: &RouteStatus) -> bool {
    if route.breaker != BreakerState::HalfOpen {
        return route.breaker != BreakerState::Closed;
    }
    // With nothing to probe with it is waiting for a message, perhaps long after the outage has ended. What is in the
    // buffer then belongs to other routes, or to held keys.
    let probes = fleet.downstreams.get(&route.downstream).map_or(route.running, |shared| shared.status().running);
    status.stats.buffered > 0 && probes + route.set_aside + status.stats.waiting > 0
}
