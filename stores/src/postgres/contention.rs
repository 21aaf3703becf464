//! Finds the keys of a batch that another transaction has locked, so that they do not hold up the rest.
//!
//! An insert cannot skip a row that is not yet committed; it can only wait, or time out. Advisory locks could tell, but
//! the server has room for only a few thousand of them.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;
use tokio_postgres::error::SqlState;

use super::Error;

/// How long each part of a batch waits for a lock, once the whole has waited in vain.
pub(super) const PART_WAIT: &str = "2ms";
const SEARCH_TIME: Duration = Duration::from_secs(1);

/// Whether another transaction was in the way.
pub(super) fn is_contention(error: &Error) -> bool {
    error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) || error.class() == "40"
}

/// The parts of a batch to try, in order. What is left when the time is up counts as busy.
pub(super) struct Search {
    parts: Vec<Range<usize>>,
    deadline: Instant,
}

impl Search {
    pub fn among(keys: usize) -> Self {
        let halves = [keys / 2..keys, 0..keys / 2].into_iter().filter(|half| !half.is_empty());
        Self { parts: halves.collect(), deadline: Instant::now() + SEARCH_TIME }
    }

    pub fn next_part(&mut self) -> Option<Range<usize>> {
        self.parts.pop().filter(|_| Instant::now() < self.deadline)
    }

    /// This part met a lock.
    pub fn split(&mut self, part: Range<usize>) {
        if part.len() > 1 {
            let middle = part.start.midpoint(part.end);
            self.parts.extend([middle..part.end, part.start..middle]);
        }
    }
}
