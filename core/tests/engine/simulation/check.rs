//! Applies every checker that should hold for a run.

use std::collections::HashSet;

use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::{self, Violation};

use super::plan::{Arrival, Behaviour, Mishap, Plan, Settings, Weather};
use super::run::{Run, index_of};
use crate::rig::{Mode, peak};

const LARGEST_MESSAGE: usize = 1600;

pub fn check(plan: &Plan, mut run: Run) -> Result<(), Violation> {
    let settings = &plan.settings;
    let behaviour = |message: &TestMessage| arrival(plan, message).map_or(Behaviour::Healthy, |sent| sent.behaviour);
    guarantees::faithful_copies(&run.evidence)?;
    let read_back = if settings.mode == Mode::Queue { 0 } else { LARGEST_MESSAGE };
    guarantees::bounded(&run.samples, settings.buffer, LARGEST_MESSAGE + read_back)?;
    let calls = run.evidence.calls.iter().chain(&run.neighbour.calls);
    assert!(peak(calls) <= settings.concurrency, "the bulkhead was passed");
    guarantees::poison_is_contained(&run.neighbour, |_| false)?;
    if settings.dedup {
        excuse_duplicates(plan, &mut run);
    }
    let evidence = &run.evidence;
    guarantees::no_loss(evidence)?;
    if matches!(settings.mode, Mode::Keyed | Mode::Partitioned) {
        guarantees::key_order(evidence)?;
    }
    if settings.mode == Mode::Partitioned {
        assert!(peak(&evidence.calls) <= 1, "a partition ran two messages at once");
    }
    if settings.mishaps.iter().all(|(_, mishap)| matches!(mishap, Mishap::Rebalance | Mishap::Stop { .. })) {
        guarantees::clean_handover(evidence)?;
    }
    if outages_can_be_told_from_poison(settings) {
        guarantees::poison_is_contained(evidence, |message| behaviour(message).is_poison())?;
    }
    match settings.weather {
        Weather::Calm => {
            let mut timed = evidence.clone();
            // A call past the last attempt follows a verdict, not a delay.
            let mut spent = HashSet::new();
            timed.calls.retain(|call| call.attempt < settings.attempts || spent.insert(call.message.payload.clone()));
            guarantees::on_time(&timed, |call| match behaviour(&call.message) {
                Behaviour::DefersOnce(delay) => delay..delay,
                _ => guarantees::backoff(&settings.retry, call),
            })
        }
        Weather::Outage => {
            let span = &settings.outages[0].0;
            // Until the breaker opens, each of a run of 25 may use all its attempts.
            let before_opening = (2 * settings.concurrency + 25) * settings.attempts as usize;
            let probes = 4 + (span.end - span.start).as_secs() as usize / 10;
            guarantees::outages_are_free(
                evidence,
                run.began + span.start..run.began + span.end,
                before_opening + probes,
            )
        }
        Weather::Storm => Ok(()),
    }
}

fn arrival<'a>(plan: &'a Plan, message: &TestMessage) -> Option<&'a Arrival> {
    index_of(&message.payload).map(|index| &plan.arrivals[index])
}

/// Plain errors look like poison where too few messages get tried. An outage too short to open the breaker may cost
/// an attempt, as a flaky call does, so there must be one to spare for each.
fn outages_can_be_told_from_poison(settings: &Settings) -> bool {
    let attempts_to_spare = settings.attempts as usize > settings.outages.len() + 1;
    let evident = settings.outages_say_so() || (settings.busy && !settings.cramped);
    settings.outages.is_empty() || (evident && attempts_to_spare)
}

/// Checks that no id succeeded twice, and takes the copies that dedup dropped out of the evidence.
fn excuse_duplicates(plan: &Plan, run: &mut Run) {
    let evidence = &mut run.evidence;
    let (mut ids, mut settled) = (HashSet::new(), HashSet::new());
    for call in evidence.calls.iter().filter(|call| call.succeeded) {
        settled.insert(call.message.payload.clone());
        let id = arrival(plan, &call.message).map(|sent| sent.id);
        assert!(id.is_none_or(|id| ids.insert(id)), "id {id:?} succeeded twice");
    }
    settled.extend(evidence.dead_letters.iter().map(|letter| letter.message.payload.clone()));
    evidence.published.retain(|message| {
        settled.contains(&message.payload) || arrival(plan, message).is_none_or(|sent| !ids.contains(&sent.id))
    });
}
