//! One checker for each of Steadfast's guarantees. Messages are told apart by their payloads, which must differ.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::{Call, DeadLetter, TestMessage};
use crate::{Buffer, Retry, Stats};

/// A guarantee that did not hold.
#[derive(Debug, thiserror::Error)]
#[error("{guarantee}: {detail}")]
pub struct Violation {
    /// The guarantee's name.
    pub guarantee: &'static str,
    /// What happened.
    pub detail: String,
}

/// All that happened in a test, once the source has drained.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// What was published, in order.
    pub published: Vec<TestMessage>,
    /// Every call, in the order in which they started.
    pub calls: Vec<Call>,
    /// The dead letters.
    pub dead_letters: Vec<DeadLetter>,
}

impl Evidence {
    fn calls_by_message(&self) -> HashMap<&[u8], Vec<&Call>> {
        let mut calls = HashMap::<_, Vec<_>>::new();
        for call in &self.calls {
            calls.entry(&call.message.payload[..]).or_default().push(call);
        }
        calls
    }

    fn dead(&self) -> HashSet<&[u8]> {
        self.dead_letters.iter().map(|letter| &letter.message.payload[..]).collect()
    }
}

fn name(message: &TestMessage) -> String {
    message.payload.iter().take(80).copied().collect::<Vec<_>>().escape_ascii().to_string()
}

macro_rules! ensure {
    ($holds:expr, $guarantee:literal, $($detail:tt)+) => {
        if !$holds {
            return Err(Violation { guarantee: $guarantee, detail: format!($($detail)+) });
        }
    };
}

/// Every message succeeded or was dead-lettered.
pub fn no_loss(evidence: &Evidence) -> Result<(), Violation> {
    let mut settled = evidence.dead();
    settled.extend(evidence.calls.iter().filter(|call| call.succeeded).map(|call| &call.message.payload[..]));
    for message in &evidence.published {
        let kept = settled.contains(&message.payload[..]);
        ensure!(kept, "no loss", "{} neither succeeded nor was dead-lettered", name(message));
    }
    Ok(())
}

/// Each key ran one message at a time, in order, and moved on only from a success or a dead letter. A key may go
/// back, as after a crash, if it then replays all that follows.
pub fn key_order(evidence: &Evidence) -> Result<(), Violation> {
    let dead = evidence.dead();
    let mut keys = HashMap::<&[u8], Vec<&[u8]>>::new();
    let mut places = HashMap::new();
    for message in &evidence.published {
        let Some(key) = &message.key else { continue };
        let messages = keys.entry(key).or_default();
        places.insert(&message.payload[..], (&key[..], messages.len()));
        messages.push(&message.payload);
    }
    // For each key: its last call, and the place of the first message that is not done.
    let mut progress = HashMap::<&[u8], (Option<&Call>, usize)>::new();
    for call in &evidence.calls {
        let Some(&(key, place)) = places.get(&call.message.payload[..]) else { continue };
        let (last, next) = progress.entry(key).or_default();
        let alone = last.is_none_or(|last| last.ended.is_some_and(|ended| ended <= call.started));
        ensure!(alone, "key order", "{} started while its key was running", name(&call.message));
        let in_turn = (*next..place).all(|skipped| dead.contains(keys[key][skipped]));
        ensure!(in_turn, "key order", "{} ran before an earlier message of its key was done", name(&call.message));
        (*last, *next) = (Some(call), place + usize::from(call.succeeded));
    }
    for (key, (_, next)) in progress {
        let finished = keys[key][next..].iter().all(|payload| dead.contains(payload));
        ensure!(finished, "key order", "key {} did not end on its last message", key.escape_ascii());
    }
    Ok(())
}

/// An outage among healthy messages dead-lettered nothing, spent no attempt, and drew at most `max_calls` calls.
pub fn outages_are_free(evidence: &Evidence, outage: Range<Instant>, max_calls: usize) -> Result<(), Violation> {
    let dead = evidence.dead_letters.len();
    ensure!(dead == 0, "outages are free", "{dead} messages were dead-lettered");
    let calls = evidence.calls.iter().filter(|call| outage.contains(&call.started)).count();
    ensure!(calls <= max_calls, "outages are free", "{calls} calls reached the downstream, over {max_calls}");
    for call in evidence.calls.iter().filter(|call| call.started >= outage.end) {
        let (message, attempt) = (&call.message, call.attempt);
        ensure!(attempt == 1, "outages are free", "{} came back on attempt {attempt}", name(message));
    }
    Ok(())
}

/// The dead letters are the poison messages, all of them and no others.
pub fn poison_is_contained(evidence: &Evidence, is_poison: impl Fn(&TestMessage) -> bool) -> Result<(), Violation> {
    let dead = evidence.dead();
    for message in &evidence.published {
        let (poison, dead) = (is_poison(message), dead.contains(&message.payload[..]));
        ensure!(dead || !poison, "poison is contained", "{} never reached the dead letters", name(message));
        ensure!(poison || !dead, "poison is contained", "{} was healthy but dead-lettered", name(message));
    }
    Ok(())
}

/// No retry ran early, or later than 50 ms or 10% allows. `delay` gives the range that should follow a failed call.
pub fn on_time(evidence: &Evidence, delay: impl Fn(&Call) -> Range<Duration>) -> Result<(), Violation> {
    for calls in evidence.calls_by_message().values() {
        for pair in calls.windows(2).filter(|pair| !pair[0].succeeded) {
            let Range { start: earliest, end } = delay(pair[0]);
            let latest = end.saturating_add((end / 10).max(Duration::from_millis(50)));
            let waited = pair[1].started - pair[0].ended.unwrap_or(pair[1].started);
            let message = &pair[0].message;
            ensure!(waited >= earliest, "on time", "{} ran after {waited:?}, before {earliest:?}", name(message));
            ensure!(waited <= latest, "on time", "{} ran after {waited:?}, past {latest:?}", name(message));
        }
    }
    Ok(())
}

/// The range of delays that `retry` allows after a call, for [`on_time`].
pub fn backoff(retry: &Retry, call: &Call) -> Range<Duration> {
    let delay = |last, roll| crate::policy::backoff::delay(retry, call.attempt, last, roll);
    delay(Duration::ZERO, 0.0)..delay(retry.cap(), 1.0)
}

/// No finished message ran again, and no message was charged for more calls than had failed.
pub fn clean_handover(evidence: &Evidence) -> Result<(), Violation> {
    for calls in evidence.calls_by_message().values() {
        for (earlier, call) in calls.iter().enumerate() {
            let repeated = earlier > 0 && calls[earlier - 1].succeeded;
            ensure!(!repeated, "clean handover", "{} ran again after it succeeded", name(&call.message));
            let fair = call.attempt as usize <= earlier + 1;
            ensure!(fair, "clean handover", "{} was charged for a call that never ran", name(&call.message));
        }
    }
    let repeats = evidence.dead_letters.len() - evidence.dead().len();
    ensure!(repeats == 0, "clean handover", "{repeats} messages were dead-lettered twice");
    Ok(())
}

/// No sample of a consumer's stats passed its buffer by more than one message of `largest` bytes.
pub fn bounded(samples: &[Stats], buffer: Buffer, largest: usize) -> Result<(), Violation> {
    for &Stats { buffered, buffered_bytes, .. } in samples {
        ensure!(buffered <= buffer.messages, "bounded", "{buffered} messages were held, over {}", buffer.messages);
        let limit = buffer.max_bytes().saturating_add(largest);
        ensure!(buffered_bytes <= limit, "bounded", "{buffered_bytes} bytes were held, over {limit}");
    }
    Ok(())
}

/// Every call and dead letter had the key, payload and headers that were published. Header order may differ.
pub fn faithful_copies(evidence: &Evidence) -> Result<(), Violation> {
    let sorted = |message: &TestMessage| {
        let mut message = message.clone();
        message.headers.sort_by(|a, b| a.0.cmp(&b.0));
        message
    };
    let originals: HashMap<_, _> = evidence.published.iter().map(|sent| (&sent.payload, sorted(sent))).collect();
    let calls = evidence.calls.iter().map(|call| &call.message);
    for copy in calls.chain(evidence.dead_letters.iter().map(|letter| &letter.message)) {
        let original = originals.get(&copy.payload);
        ensure!(original == Some(&sorted(copy)), "faithful copies", "{copy:?} differs from {original:?}");
    }
    Ok(())
}
