use std::fmt;
use std::time::Duration;

use crate::policy::outages::{Outages, Verdict};
use crate::time::Time;

/// It failed again after an outage that nothing else confirmed, so its word no longer opens the breaker.
const DISCREDITED: u8 = 1;
/// It is a dead letter that holds its key.
const HOLDS_KEY: u8 = 2;
/// It was such a dead letter, and has been given fresh attempts.
const RELEASED: u8 = 4;
/// Batches that it joins fail as a whole.
const RUNS_ALONE: u8 = 8;
/// Its deaths were in a fallback.
const DIED_IN_FALLBACK: u8 = 16;
/// Its last failure was a reject, which awaits its verdict.
const REJECTED: u8 = 32;
/// Its last call asked the downstream's other calls to slow down.
const SLOWED_DOWN: u8 = 64;

/// A message's failures, and who is to blame for them. Adapters store it as the text that it displays as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attempts {
    /// Failures that were put down to the message.
    charged: u32,
    /// Failures since then, which await a verdict together.
    pending: u32,
    /// Where it is in the backoff schedule.
    step: u32,
    /// The time of the last failure.
    failed: Time,
    /// The gate that saw the last failure.
    gate: u32,
    flags: u8,
    /// How many times in a row the process has died during its call.
    deaths: u8,
    /// When its first call began, if there is a `max_age`.
    first_call: Time,
    /// Its last delay in milliseconds, if the next depends on it.
    last_delay: u32,
    /// Its next call is marked in storage. This is not stored.
    watched: bool,
}

impl Attempts {
    /// Reads the text that [`Display`](fmt::Display) writes.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(',');
        let mut small = || fields.next()?.parse::<u32>().ok();
        let (charged, pending, step, gate, flags) = (small()?, small()?, small()?, small()?, small()?.try_into().ok()?);
        let (failed, deaths) = (Time(fields.next()?.parse().ok()?), fields.next()?.parse().ok()?);
        let first_call = Time(fields.next().unwrap_or("0").parse().ok()?);
        let last_delay = fields.next().unwrap_or("0").parse().ok()?;
        Some(Self { charged, pending, step, failed, gate, flags, deaths, first_call, last_delay, watched: false })
    }

    /// The attempts spent, counting those that may yet be refunded.
    pub fn spent(&self) -> u32 {
        self.charged.saturating_add(self.pending)
    }

    /// Whether the process died during its last call.
    pub fn is_suspect(&self) -> bool {
        self.deaths > 0
    }

    /// For a message that was among those in hand at several crashes. The engine then stores a
    /// [checkpoint](crate::adapter::Command::Checkpoint) before its next call, which the adapter must answer.
    #[must_use]
    pub fn watched(self) -> Self {
        Self { watched: true, ..self }
    }

    /// For a message whose call is known not to have killed the process.
    #[must_use]
    pub fn acquitted(self) -> Self {
        Self { deaths: 0, watched: false, flags: self.flags & !DIED_IN_FALLBACK, ..self }
    }

    /// For a dead letter that [holds its key](crate::adapter::Letter::holds_key), once it is stored.
    pub fn holding_key() -> Self {
        Self { flags: HOLDS_KEY, ..Self::default() }
    }

    pub(super) fn released() -> Self {
        Self { flags: RELEASED, ..Self::default() }
    }

    pub(super) fn holds_key(&self) -> bool {
        self.flags & HOLDS_KEY != 0
    }

    pub(super) fn isolate(&mut self) {
        self.flags |= RUNS_ALONE;
    }

    pub(super) fn runs_alone(&self) -> bool {
        self.flags & RUNS_ALONE != 0
    }

    pub(super) fn was_rejected(&self) -> bool {
        self.flags & REJECTED != 0
    }

    pub(super) fn has_slowed_down(&self) -> bool {
        self.flags & SLOWED_DOWN != 0
    }

    /// Notes how its handler's last call ended.
    pub(super) fn note_call(&mut self, rejected: bool, slowed_down: bool) {
        self.flags &= !(REJECTED | SLOWED_DOWN);
        self.flags |= (REJECTED * u8::from(rejected)) | (SLOWED_DOWN * u8::from(slowed_down));
    }

    pub(super) fn first_call(&self) -> Option<Time> {
        Some(self.first_call).filter(|&first| first != Time(0))
    }

    pub(super) fn count_age_from(&mut self, call: Time) {
        self.first_call = self.first_call().unwrap_or(call);
    }

    pub(super) fn last_delay(&self) -> Duration {
        Duration::from_millis(self.last_delay.into())
    }

    pub(super) fn remember_delay(&mut self, delay: Duration) {
        self.last_delay = delay.as_millis().try_into().unwrap_or(u32::MAX);
    }

    pub(super) fn is_watched(&self) -> bool {
        self.watched
    }

    /// The number of its next attempt.
    pub(super) fn next(&self, max_attempts: u32) -> u32 {
        self.spent().saturating_add(1).min(max_attempts)
    }

    pub(super) fn charged(&self) -> u32 {
        self.charged
    }

    pub(super) fn pending(&self) -> u32 {
        self.pending
    }

    pub(super) fn step(&self) -> u32 {
        self.step
    }

    pub(super) fn deaths(&self) -> u8 {
        self.deaths
    }

    /// The record as it will stand if the process dies during the next call.
    pub(super) fn if_fatal(self, in_fallback: bool) -> Self {
        let earlier = if self.is_suspect_in(in_fallback) { self.deaths } else { 0 };
        let flags = if in_fallback { self.flags | DIED_IN_FALLBACK } else { self.flags & !DIED_IN_FALLBACK };
        Self { deaths: earlier.saturating_add(1), flags, ..self }
    }

    /// Whether its deaths were in this kind of call: a fallback's, or its own route's.
    pub(super) fn is_suspect_in(&self, fallback: bool) -> bool {
        self.is_suspect() && fallback == (self.flags & DIED_IN_FALLBACK != 0)
    }

    /// Deaths in a fallback stand, since the calls that lead up to that one are survived each time.
    pub(super) fn survive(&mut self) {
        *self = if self.is_suspect_in(true) { Self { watched: false, ..*self } } else { self.acquitted() };
    }

    pub(super) fn last_failure(&self) -> Option<Time> {
        Some(self.failed).filter(|&failed| failed != Time(0))
    }

    /// Another machine's clock may be ahead, and a failure in the future would never get a verdict.
    pub(super) fn seen_at(self, now: Time) -> Self {
        Self { failed: self.failed.min(now), first_call: self.first_call.min(now), ..self }
    }

    /// What has become known about its last failure.
    #[inline]
    pub(super) fn verdict(&self, outages: &Outages) -> Verdict {
        self.last_failure().map_or(Verdict::Pending, |failed| outages.verdict(failed))
    }

    #[inline]
    pub(super) fn apply(&mut self, verdict: Verdict) {
        match verdict {
            Verdict::Pending => return,
            Verdict::Charged => self.charged = self.spent(),
            Verdict::Refunded { .. } if self.charged == 0 => (self.step, self.last_delay) = (0, 0),
            Verdict::Refunded { .. } => self.step = self.charged,
        }
        self.pending = 0;
    }

    /// Whether an error in the next call is news to this gate, given the verdict on the last one.
    #[inline]
    pub(super) fn votes(&self, verdict: Verdict, gate: u32) -> bool {
        let news = match verdict {
            Verdict::Pending => self.gate != gate,
            Verdict::Charged => false,
            Verdict::Refunded { doubtful } => !doubtful,
        };
        news && self.charged == 0 && self.flags & DISCREDITED == 0
    }

    pub(super) fn is_discredited(&self, verdict: Verdict) -> bool {
        self.flags & DISCREDITED != 0 || verdict == Verdict::Refunded { doubtful: true }
    }

    /// Records a failure, given the verdict on the one before.
    pub(super) fn fail(&mut self, previous: Verdict, failed: Time, gate: u32, unavailable: bool) {
        // A success that came after this call began may have been a recovery, so both failures wait for a verdict.
        if previous != Verdict::Charged {
            self.apply(previous);
        }
        if self.is_discredited(previous) {
            self.flags |= DISCREDITED;
        }
        // However often the downstream was unavailable, a later success proves only the last of them wrong.
        self.pending = if unavailable { self.pending.max(1) } else { self.pending.saturating_add(1) };
        self.step = self.step.saturating_add(1);
        self.failed = failed;
        self.gate = gate;
    }
}

impl fmt::Display for Attempts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { charged, pending, step, gate, flags, failed, deaths, first_call, last_delay, .. } = *self;
        write!(f, "{charged},{pending},{step},{gate},{flags},{},{deaths}", failed.0)?;
        if (first_call.0, last_delay) == (0, 0) { Ok(()) } else { write!(f, ",{},{last_delay}", first_call.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_text_reads_back_and_garbage_does_not() {
        for text in ["2,1,3,77,1,1800000000000000000,2", "2,1,3,77,9,1800000000000000000,0,1700000000000000000,2500"] {
            let attempts = Attempts::parse(text).unwrap();
            assert_eq!((attempts.spent(), attempts.to_string().as_str()), (3, text));
        }
        assert!(Attempts::parse("0,0,0,0,2,0,0").unwrap().holds_key());
        for garbage in ["", "3", "-1,0,0,0,0,0,0", "1,1,1,1,1,x,0", "99999999999,0,0,0,0,0,0"] {
            assert_eq!(Attempts::parse(garbage), None, "{garbage}");
        }
    }

    #[test]
    fn counts_saturate() {
        let mut attempts = Attempts::parse("4294967295,4294967295,4294967295,0,0,1,0").unwrap();
        attempts.fail(Verdict::Charged, Time(2), 1, false);
        assert_eq!(attempts.spent(), u32::MAX);
    }
}
