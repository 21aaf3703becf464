//! The order in which parked entries are read back from one partition of the retry topic.

use std::collections::BTreeMap;

use steadfast::adapter::Epoch;

use super::output::Load;

/// Reading through this many bytes costs about as much as a seek.
const NEAR: usize = 1 << 20;
/// What a small record costs to read.
const SMALLEST: usize = 512;

/// Reads toward the end, skipping long gaps, and then starts over for what was asked for meanwhile.
#[derive(Default)]
pub(crate) struct Sweep {
    wanted: BTreeMap<(i64, Epoch), Load>,
    /// The offset that the reader is at.
    position: Option<i64>,
    /// A moving average.
    record_size: usize,
}

/// What the reader must do before it reads on.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Start(i64),
    Seek(i64),
    Stop,
}

impl Sweep {
    pub fn want(&mut self, load: Load) {
        self.wanted.insert((load.at.offset, load.epoch), load);
    }

    pub fn step(&mut self) -> Option<Step> {
        let ahead = self.position.and_then(|position| self.wanted.range((position, 0)..).next());
        let next = ahead.or(self.wanted.first_key_value()).map(|(&(offset, _), _)| offset);
        let near = (NEAR / self.record_size.max(SMALLEST)).max(1) as i64;
        let step = match (self.position, next) {
            (None, None) => return None,
            (Some(position), Some(next)) if (position..position.saturating_add(near)).contains(&next) => return None,
            (None, Some(next)) => Step::Start(next),
            (Some(_), Some(next)) => Step::Seek(next),
            (Some(_), None) => Step::Stop,
        };
        self.position = next;
        Some(step)
    }

    /// The reader has come to a record of this size at `offset`. Returns what was wanted from there, and from offsets that it passed over.
    pub fn reach(&mut self, offset: i64, size: usize) -> impl Iterator<Item = Load> {
        self.record_size = self.record_size / 8 * 7 + size / 8;
        // A reader that is sent back to the start had asked for an offset that the log no longer has.
        let (first, last) = match self.position.map(|position| (position, offset)) {
            Some((position, offset)) => (position, offset.max(position)),
            None => (-1, -1),
        };
        self.position = self.position.map(|_| offset.saturating_add(1));
        self.wanted.extract_if((first, 0)..=(last, Epoch::MAX), |_, _| true).map(|(_, load)| load)
    }

    /// The reader is gone. Returns what was wanted from `end` on, which the log does not have.
    pub fn restart(&mut self, end: i64) -> impl Iterator<Item = Load> + use<> {
        self.position = None;
        self.wanted.split_off(&(end, 0)).into_values()
    }

    pub fn is_done(&self) -> bool {
        self.wanted.is_empty() && self.position.is_none()
    }
}
