//! Poison, and only poison, is given up on.

use std::collections::HashSet;

use steadfast::Reason;
use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::{self, Evidence, Violation};

use crate::simulation::features::Feature;
use crate::simulation::journal::Run;
use crate::simulation::plan::{LENGTH, Plan, Settings, Symptom, Weather};

pub fn check(plan: &Plan, run: &Run, evidence: &Evidence) -> Result<(), Violation> {
    let settings = &plan.settings;
    if !spends_attempts_in_outages(settings) {
        guarantees::poison_is_contained(&run.neighbour, |_| false)?;
    }
    let route_of = |message: &TestMessage| plan.arrival(&message.payload).map(|(_, sent)| sent.route);
    let can_tell = outages_can_be_told_from_poison(settings) && !restarts_on_a_quiet_queue(plan, run);
    let meets_outages = |message: &TestMessage| {
        route_of(message).is_none_or(|route| route.is_some_and(|route| plan.layout.routes[route].downstream == 0))
    };
    let is_poison =
        |message: &TestMessage| plan.behaviour(&message.payload).is_poison() || route_of(message) == Some(None);
    let (mut rescued, mut expired) = (HashSet::new(), HashSet::new());
    for (call, visit) in run.calls() {
        let payload = &call.message.payload;
        let is_excused = meets_outages(&call.message) && !can_tell;
        let is_blamed = visit.cause.is_some_and(|reason| reason != Reason::Expired);
        assert!(
            !is_blamed || is_excused || is_poison(&call.message),
            "{} was healthy but given up on",
            payload.escape_ascii()
        );
        rescued.extend((call.succeeded && is_poison(&call.message)).then_some(payload));
    }
    expired
        .extend(evidence.dead_letters.iter().filter(|it| it.reason == Reason::Expired).map(|it| &it.message.payload));
    let mut judged = evidence.clone();
    judged.published.retain(|message| {
        let is_excused = meets_outages(message) && !can_tell;
        !is_excused && !rescued.contains(&message.payload) && !expired.contains(&message.payload)
    });
    guarantees::poison_is_contained(&judged, is_poison)?;
    if settings.weather == Weather::Outage && !spends_attempts_in_outages(settings) && !is_a_blip_to_batches(settings) {
        the_outage_is_free(plan, run)?;
    }
    Ok(())
}

/// A breaker that is disabled or only measures refunds nothing.
fn spends_attempts_in_outages(settings: &Settings) -> bool {
    settings.features.has(Feature::LiveModes) && !settings.outages.is_empty()
}

/// Each halving of a batch that hangs takes a timeout, so with few slots a short outage ends before it makes a run.
fn is_a_blip_to_batches(settings: &Settings) -> bool {
    let (span, symptom) = &settings.outages[0];
    let has_few_slots = settings.concurrency <= 2 || settings.features.has(Feature::AdaptiveConcurrency);
    let is_short = span.end - span.start <= 10 * settings.timeout;
    settings.features.has(Feature::Batches) && *symptom == Symptom::Hanging && has_few_slots && is_short
}

/// Plain errors look like poison where too few messages get tried. An outage too short to open the breaker may cost
/// an attempt, as a flaky call does, so there must be one to spare for each.
fn outages_can_be_told_from_poison(settings: &Settings) -> bool {
    let attempts_to_spare = settings.attempts as usize > settings.outages.len() + 1;
    let evident = settings.outages_say_so() || (settings.busy && !settings.cramped);
    settings.outages.is_empty() || (evident && attempts_to_spare && !spends_attempts_in_outages(settings))
}

/// A fallback that takes an outage's messages leaves too few to show it to a process that starts after the traffic ends.
fn restarts_on_a_quiet_queue(plan: &Plan, run: &Run) -> bool {
    let diverts = plan.layout.routes.iter().flat_map(|route| &route.fallbacks).any(|fallback| fallback.while_open);
    let mut starts = run.journal.starts.iter().map(|&at| at - run.began);
    diverts && !plan.settings.outages_say_so() && starts.any(|at| at > LENGTH && plan.settings.outage_at(at).is_some())
}

fn the_outage_is_free(plan: &Plan, run: &Run) -> Result<(), Violation> {
    let (settings, layout) = (&plan.settings, &plan.layout);
    let span = &settings.outages[0].0;
    let routes = || layout.routes.iter().enumerate().filter(|(_, route)| route.downstream == 0);
    let calls = routes().flat_map(|(number, _)| run.calls_of(number));
    // A batch is one call to the downstream.
    let calls = calls.filter(|(call, visit)| visit.place == 0 || call.started >= run.began + span.end);
    // `max_age` is a deadline, which an outage counts toward.
    let dead = run.evidence.dead_letters.iter().filter(|it| !matches!(it.reason, Reason::Expired | Reason::Unrouted));
    let evidence = Evidence {
        calls: calls.map(|(call, _)| call.clone()).collect(),
        dead_letters: dead.cloned().collect(),
        published: Vec::new(),
    };
    let concurrency = if settings.features.has(Feature::LiveLimits) { 64 } else { settings.concurrency };
    // Until the breaker opens, each of a run of 25 may use all its attempts.
    let before_opening = (2 * concurrency + 25) * settings.attempts as usize;
    // `unavailable` spends none, so short delays repeat until a quiet second has passed or a chosen trigger trips.
    let may_repeat = settings.features.has_any(&[Feature::Schedules, Feature::Triggers]);
    let before_opening = before_opening + if may_repeat { 200 } else { 0 };
    let probes = (4 + (span.end - span.start).as_secs() as usize / 10) * layout.downstreams[0].probes as usize;
    guarantees::outages_are_free(&evidence, run.began + span.start..run.began + span.end, before_opening + probes)
}
