//! Applies every checker that should hold for a run that has ended.

use std::error::Error;
use std::time::Duration;

use steadfast::Reason;
use steadfast::testing::guarantees::{self, Evidence};
use steadfast::testing::{Call, TestMessage};

use super::audit::{Audit, Fate, index_of};
use super::cluster::Cluster;
use super::plan::{Behaviour, MOST_PADDING, Settings, Weather};
use super::rare::Rare;

const LARGEST_MESSAGE: usize = MOST_PADDING + 20;

pub fn check(cluster: &mut Cluster) -> Result<(), Box<dyn Error>> {
    let (audit, settings) = (&mut cluster.audit, &cluster.plan.settings);
    if let Some(fault) = audit.fault.take() {
        return Err(fault.into());
    }
    let mut evidence = Evidence {
        published: audit.fates.iter().map(|fate| fate.message.clone()).collect(),
        calls: audit.history.calls(),
        dead_letters: audit.dead_letters.clone(),
    };
    guarantees::faithful_copies(&evidence)?;
    guarantees::bounded(&audit.samples, settings.buffer, 2 * LARGEST_MESSAGE)?;
    evidence.published.retain(|message| !fate(audit, message).skipped);
    guarantees::no_loss(&evidence)?;
    if settings.outage.is_empty() {
        check_poison(audit, evidence.clone())?;
    }
    // In place, a handover repeats work and forgets attempts.
    if settings.weather == Weather::Graceful && audit.interruptions == 0 && !audit.ran_in_place {
        audit.reach(Rare::CleanHandoverChecked);
        guarantees::clean_handover(&evidence)?;
        check_retries(audit, settings, &evidence)?;
    }
    evidence.published.retain(|message| !audit.is_excused(index_of(&message.payload)));
    for message in &mut evidence.published {
        message.key = Some(fate(audit, message).lane.to_string().into());
    }
    Ok(guarantees::key_order(&evidence)?)
}

fn fate<'a>(audit: &'a Audit, message: &TestMessage) -> &'a Fate {
    &audit.fates[index_of(&message.payload)]
}

/// Who may be blamed for a crash was checked when the dead letter was stored.
fn check_poison(audit: &Audit, mut evidence: Evidence) -> Result<(), Box<dyn Error>> {
    let is_blamed = |message: &TestMessage| {
        audit.dead_letters.iter().any(|letter| letter.reason == Reason::Crash && letter.message == *message)
    };
    evidence.published.retain(|message| !is_blamed(message));
    Ok(guarantees::poison_is_contained(&evidence, |message| {
        matches!(fate(audit, message).arrival.behaviour, Behaviour::Errs | Behaviour::Hangs | Behaviour::Rejected)
    })?)
}

/// Checks that attempts and due times survived each handover. A retry may be late, as members come and go.
fn check_retries(audit: &Audit, settings: &Settings, evidence: &Evidence) -> Result<(), Box<dyn Error>> {
    let failures = |call: &Call| fate(audit, &call.message).failures.iter();
    guarantees::on_time(evidence, |call| {
        let earliest = match failures(call).find(|(started, _)| *started == call.started) {
            Some(&(_, Some(asked))) => asked,
            Some((_, None)) if !settings.breaker => guarantees::backoff(&settings.retry, call).start,
            _ => Duration::ZERO,
        };
        earliest..Duration::MAX
    })?;
    for call in evidence.calls.iter().filter(|_| !settings.breaker) {
        let errors = failures(call).filter(|(started, asked)| *started < call.started && asked.is_none()).count();
        if (call.attempt as usize) <= errors && call.attempt < settings.attempts {
            let message = index_of(&call.message.payload);
            return Err(format!("m{message} came back on attempt {} after {errors} errors", call.attempt).into());
        }
    }
    Ok(())
}
