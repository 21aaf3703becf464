//! Applies every checker that should hold for a run.

mod blame;
mod endings;
mod limits;
mod timing;

use std::collections::HashSet;

use steadfast::Unrouted;
use steadfast::testing::Call;
use steadfast::testing::guarantees::{self, Evidence, Violation};

use super::journal::Run;
use super::plan::Plan;
use crate::rig::{Mode, peak};

const LARGEST_MESSAGE: usize = 1600;

pub fn check(plan: &Plan, run: &Run) -> Result<(), Violation> {
    let settings = &plan.settings;
    guarantees::faithful_copies(&run.evidence)?;
    let read_back = if settings.mode == Mode::Queue { 0 } else { LARGEST_MESSAGE };
    guarantees::bounded(&run.journal.samples, settings.buffer, LARGEST_MESSAGE + read_back)?;
    let evidence = &without_those_let_go(plan, run);
    guarantees::no_loss(evidence)?;
    if matches!(settings.mode, Mode::Keyed | Mode::Partitioned) {
        guarantees::key_order(evidence)?;
    }
    if settings.mode == Mode::Partitioned {
        assert!(peak(&evidence.calls) <= 1, "a partition ran two messages at once");
    }
    if run.journal.handovers.iter().all(|&(_, is_graceful)| is_graceful) {
        guarantees::clean_handover(&without_released_letters(evidence, run))?;
    }
    limits::check(plan, run);
    endings::check(plan, run);
    blame::check(plan, run, evidence)?;
    timing::check(plan, run)
}

/// Checks that no id succeeded twice, and takes out of the evidence the copies that dedup dropped, and the messages
/// that were to be skipped.
fn without_those_let_go(plan: &Plan, run: &Run) -> Evidence {
    let mut evidence = run.evidence.clone();
    let (mut ids, mut settled) = (HashSet::new(), HashSet::new());
    for Call { message, .. } in run.evidence.calls.iter().filter(|call| call.succeeded && plan.settings.dedup) {
        settled.insert(&message.payload);
        let id = plan.arrival(&message.payload).map(|(_, sent)| sent.id);
        assert!(id.is_none_or(|id| ids.insert(id)), "id {id:?} succeeded twice");
    }
    settled.extend(run.evidence.dead_letters.iter().map(|letter| &letter.message.payload));
    evidence.published.retain(|message| {
        let Some((_, sent)) = plan.arrival(&message.payload) else { return true };
        let is_skipped = sent.route.is_none() && plan.layout.unrouted == Some(Unrouted::Skip);
        settled.contains(&message.payload) || !(is_skipped || ids.contains(&sent.id))
    });
    evidence
}

/// A message that the operator has retried may be dead-lettered once more.
fn without_released_letters(evidence: &Evidence, run: &Run) -> Evidence {
    let mut evidence = evidence.clone();
    for &(_, offset, _) in run.journal.releases.iter().filter(|(.., release)| *release == steadfast::Release::Retry) {
        let retried = &run.evidence.published[offset];
        let first = evidence.dead_letters.iter().position(|letter| letter.message == *retried);
        evidence.dead_letters.remove(first.expect("a key was held with no dead letter"));
    }
    evidence
}
