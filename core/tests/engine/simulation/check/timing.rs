//! Nothing runs too early or too late, and nothing is woken for no reason.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use steadfast::testing::Call;
use steadfast::testing::guarantees::{self, Evidence, Violation};

use crate::rig::{Mode, secs};
use crate::simulation::features::Feature;
use crate::simulation::journal::{Run, Visit};
use crate::simulation::plan::{Behaviour, Plan, Weather};

/// These may hold a retry back, or start a message afresh.
const UNPUNCTUAL: [Feature; 10] = [
    Feature::Tenants,
    Feature::Budget,
    Feature::Triggers,
    Feature::CountRejects,
    Feature::LiveLimits,
    Feature::LiveModes,
    Feature::AdaptiveConcurrency,
    Feature::SlowDown,
    Feature::HeldKeys,
    Feature::Batches,
];

pub fn check(plan: &Plan, run: &Run) -> Result<(), Violation> {
    for (number, route) in plan.layout.routes.iter().enumerate() {
        route.max_age.into_iter().for_each(|max_age| no_call_is_past_its_age(plan, run, number, max_age));
        if plan.settings.weather == Weather::Calm && !plan.settings.features.has_any(&UNPUNCTUAL) {
            retries_are_on_time(plan, run, number)?;
        }
    }
    if plan.settings.weather == Weather::Outage {
        other_routes_outrun_the_outage(plan, run);
    }
    let work = run.evidence.published.len() + run.evidence.calls.len() + run.neighbour.calls.len();
    // A wait for a dedup claim is a call that no handler sees.
    let deferred: u64 = run.totals.iter().map(|stats| stats.deferred).sum();
    let most = 4 * (work as u64 + deferred) + 30 * run.length.as_secs();
    assert!(run.wakes <= most, "it woke {} times in {:?}, over {most}", run.wakes, run.length);
    Ok(())
}

fn retries_are_on_time(plan: &Plan, run: &Run, route: usize) -> Result<(), Violation> {
    // A call past the last attempt follows a verdict, not a delay.
    let mut spent = HashSet::new();
    let calls = run.calls_of(route).map(|(call, _)| call);
    let calls = calls.filter(|call| call.attempt < plan.settings.attempts || spent.insert(&call.message.payload));
    let timed = Evidence { calls: calls.cloned().collect(), ..Evidence::default() };
    guarantees::on_time(&timed, |call| match plan.behaviour(&call.message.payload) {
        Behaviour::DefersOnce(delay) => delay..delay,
        _ => guarantees::backoff(&plan.layout.routes[route].retry, call),
    })
}

/// Age counts from the first call whose result was the message's own, which a batch's may not be. That time is stored
/// with the first retry, so a handover before then starts the count again. So does an operator's release.
fn no_call_is_past_its_age(plan: &Plan, run: &Run, route: usize, max_age: Duration) {
    // Dedup may have hidden the rest of a batch from its handler.
    let hides_batches = plan.settings.dedup && plan.layout.routes[route].batch.is_some();
    let mut by_message = HashMap::<_, Vec<(&Call, &Visit)>>::new();
    run.calls_of(route).for_each(|it| by_message.entry(&it.0.message.payload).or_default().push(it));
    for (payload, calls) in by_message {
        let mut first = None;
        for pair in calls.windows(2) {
            let [(last, visit), (call, _)] = *pair else { continue };
            let is_between = |at| last.started <= at + plan.settings.grace && at <= call.started;
            let handed_over = run.journal.handovers.iter().any(|&(at, _)| is_between(at));
            let mut releases =
                run.journal.releases.iter().filter(|(at, ..)| (last.started..=call.started).contains(at));
            let released = releases.any(|&(_, offset, _)| run.evidence.published[offset].payload == *payload);
            let was_its_own = call.attempt > last.attempt || (visit.of == 1 && !hides_batches);
            first = first.or((was_its_own && !handed_over).then_some(last.started)).filter(|_| !released);
            let age = first.map_or(Duration::ZERO, |first| call.started - first);
            assert!(age <= max_age, "{} was called at the age of {age:?}", payload.escape_ascii());
        }
    }
}

/// Messages with no key, on routes whose downstream is up, do not wait for the end of a long outage.
fn other_routes_outrun_the_outage(plan: &Plan, run: &Run) {
    let (settings, outage) = (&plan.settings, &plan.settings.outages[0].0);
    if outage.end - outage.start < secs(200) || settings.mode == Mode::Partitioned || !settings.can_set_aside {
        return;
    }
    for (number, _) in plan.layout.routes.iter().enumerate().filter(|(_, route)| route.downstream != 0) {
        let late = run.calls_of(number).map(|(call, _)| call).find(|call| {
            call.message.key.is_none()
                && plan.arrival(&call.message.payload).is_some()
                && call.started >= run.began + outage.end
        });
        assert!(
            late.is_none(),
            "{:?} waited for another route",
            late.map(|call| call.message.payload.escape_ascii().to_string())
        );
    }
}
