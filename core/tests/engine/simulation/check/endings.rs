//! Each message took its own route, and ended as its fallbacks, the hook and held keys say it should.

use std::collections::HashMap;

use steadfast::{Reason, Release, Stats, Unrouted};

use crate::rig::Mode;
use crate::simulation::features::Feature;
use crate::simulation::journal::{Run, Station};
use crate::simulation::layout::Temper;
use crate::simulation::plan::{Behaviour, Plan};
use crate::simulation::process::SENT_ELSEWHERE;

pub fn check(plan: &Plan, run: &Run) {
    calls_go_where_they_belong(plan, run);
    dead_letters_go_where_they_belong(plan, run);
    degraded_results_are_not_successes(plan, run);
    if plan.layout.hook.is_some() {
        each_dead_letter_had_its_hook_call(run);
    }
    if plan.layout.releases_every.is_some() {
        nothing_runs_behind_a_held_key(plan, run);
    }
}

fn is_for_a_fallback(reason: Reason) -> bool {
    matches!(reason, Reason::Exhausted | Reason::Timeout | Reason::Panic | Reason::Expired)
}

fn calls_go_where_they_belong(plan: &Plan, run: &Run) {
    for (call, visit) in run.calls() {
        let (Station::Route(route) | Station::Fallback(route, _)) = visit.station;
        let belongs = plan.arrival(&call.message.payload).is_none_or(|(_, sent)| sent.route == Some(route));
        let is_welcome = match visit.station {
            Station::Route(_) => visit.cause.is_none(),
            Station::Fallback(_, place) => {
                visit.cause.map_or(plan.layout.routes[route].fallbacks[place].while_open, is_for_a_fallback)
            }
        };
        assert!(belongs && is_welcome, "{} came to {visit:?}", call.message.payload.escape_ascii());
    }
}

fn dead_letters_go_where_they_belong(plan: &Plan, run: &Run) {
    for letter in &run.evidence.dead_letters {
        let (name, reason) = (letter.message.payload.escape_ascii(), letter.reason);
        let is_sent_elsewhere = plan.settings.features.has(Feature::Destinations) && SENT_ELSEWHERE.contains(&reason);
        assert_eq!(letter.destination, is_sent_elsewhere.then(|| reason.to_string()), "for {name}");
        let Some((_, sent)) = plan.arrival(&letter.message.payload) else { continue };
        let Some(route) = sent.route.map(|route| &plan.layout.routes[route]) else {
            assert_eq!((reason, plan.layout.unrouted), (Reason::Unrouted, Some(Unrouted::DeadLetter)), "for {name}");
            continue;
        };
        assert!(reason != Reason::Unrouted, "{name} had a route");
        assert!(reason != Reason::Expired || route.max_age.is_some(), "{name} expired with no max_age");
        let has_a_rescuer = route.fallbacks.iter().any(|fallback| fallback.temper == Temper::Works);
        // A reject gets no fallback, even if it expires while it awaits its verdict.
        let was_rejected = sent.behaviour == Behaviour::Rejected && plan.settings.features.has(Feature::CountRejects);
        assert!(
            !has_a_rescuer || !is_for_a_fallback(reason) || was_rejected,
            "{name} never reached the fallback that works"
        );
    }
}

fn degraded_results_are_not_successes(plan: &Plan, run: &Run) {
    let successes = || run.calls().filter(|(call, _)| call.succeeded);
    let succeeded = successes().filter(|(_, visit)| matches!(visit.station, Station::Route(_))).count() as u64;
    let seen = (succeeded, successes().count() as u64 - succeeded);
    let total = |count: fn(&Stats) -> u64| run.totals.iter().map(count).sum::<u64>();
    let counted = (total(|stats| stats.succeeded), total(|stats| stats.degraded));
    let announced = plan.settings.features.has(Feature::Events).then_some(run.journal.announced);
    for told in announced.into_iter().chain([counted]) {
        // A result that comes in the instant of a handover may go uncounted.
        let agrees = if run.journal.handovers.is_empty() { told == seen } else { told.0 <= seen.0 && told.1 <= seen.1 };
        assert!(agrees, "{seen:?} calls succeeded and were degraded, but it told of {told:?}");
    }
}

fn each_dead_letter_had_its_hook_call(run: &Run) {
    let mut calls = run.journal.hook_calls.clone();
    for letter in &run.evidence.dead_letters {
        let call =
            calls.iter().position(|(payload, reason)| (payload, *reason) == (&letter.message.payload, letter.reason));
        calls.swap_remove(call.unwrap_or_else(|| panic!("{} had no hook call", letter.message.payload.escape_ascii())));
    }
    assert!(calls.is_empty() || !run.journal.handovers.is_empty(), "the hook ran for no dead letter: {calls:?}");
}

fn nothing_runs_behind_a_held_key(plan: &Plan, run: &Run) {
    let published = &run.evidence.published;
    let offsets: HashMap<_, _> = published.iter().enumerate().map(|(offset, sent)| (&sent.payload, offset)).collect();
    let is_one_lane = plan.settings.mode == Mode::Partitioned;
    for dead in
        run.evidence.dead_letters.iter().map(|letter| &letter.message).filter(|it| is_one_lane || it.key.is_some())
    {
        let offset = offsets[&dead.payload];
        let id_of = |payload| plan.arrival(payload).map(|(_, sent)| sent.id);
        let is_twin = |payload| id_of(payload).is_some() && id_of(payload) == id_of(&dead.payload);
        let successes = run.evidence.calls.iter().filter(|call| call.succeeded);
        let succeeded = successes.filter(|call| call.message == *dead || is_twin(&call.message.payload));
        let succeeded = succeeded.filter_map(|call| call.ended).min();
        // After a retry, the key is free once the message or a duplicate of it has succeeded.
        let freed = run.journal.releases.iter().filter(|&&(_, released, _)| released == offset);
        let freed = freed.filter_map(
            |&(at, _, release)| if release == Release::Skip { Some(at) } else { succeeded.map(|it| it.max(at)) },
        );
        let freed = freed.min().unwrap_or_else(|| panic!("the key of {offset} was never held"));
        let behind = run.evidence.calls.iter().filter(|call| is_one_lane || call.message.key == dead.key);
        let early = behind.filter(|call| offsets[&call.message.payload] > offset).find(|call| call.started < freed);
        assert!(
            early.is_none(),
            "{:?} ran while {offset} held its key",
            early.map(|call| offsets[&call.message.payload])
        );
    }
}
