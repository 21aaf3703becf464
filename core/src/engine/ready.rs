use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::Id;

/// The messages that could start now, and which goes first.
#[derive(Default)]
pub(super) struct Ready {
    /// Never called, in order of arrival.
    fresh: VecDeque<Id>,
    /// Never called, and older than some in `fresh` because they waited for their lane.
    unblocked: BinaryHeap<Reverse<Id>>,
    retries: VecDeque<Id>,
    last_was_retry: bool,
}

impl Ready {
    pub fn push(&mut self, id: Id, retry: bool) {
        if retry {
            self.retries.push_back(id);
        } else if self.fresh.back().is_none_or(|&newest| newest < id) {
            self.fresh.push_back(id);
        } else {
            self.unblocked.push(Reverse(id));
        }
    }

    /// Retries go first, but take at most half of the slots while fresh work waits.
    pub fn pop(&mut self, running_retries: usize, concurrency: usize) -> Option<(Id, bool)> {
        let within_share = if concurrency == 1 { !self.last_was_retry } else { running_retries < concurrency / 2 };
        self.last_was_retry = !self.retries.is_empty() && (within_share || !self.has_fresh());
        let id = if self.last_was_retry { self.retries.pop_front() } else { self.pop_oldest_fresh() };
        Some((id?, self.last_was_retry))
    }

    fn pop_oldest_fresh(&mut self) -> Option<Id> {
        match (self.unblocked.peek(), self.fresh.front()) {
            (Some(Reverse(unblocked)), Some(fresh)) if fresh < unblocked => self.fresh.pop_front(),
            (Some(_), _) => self.unblocked.pop().map(|Reverse(id)| id),
            (None, _) => self.fresh.pop_front(),
        }
    }

    /// The newest message that never failed is the least like those that did. Failing that, retries take turns.
    pub fn pop_probe(&mut self) -> Option<(Id, bool)> {
        let fresh = self.fresh.pop_back().or_else(|| self.pop_oldest_fresh());
        fresh.map(|id| (id, false)).or_else(|| self.retries.pop_front().map(|id| (id, true)))
    }

    pub fn has_fresh(&self) -> bool {
        !self.fresh.is_empty() || !self.unblocked.is_empty()
    }

    pub fn len(&self) -> usize {
        self.fresh.len() + self.unblocked.len() + self.retries.len()
    }

    pub fn retain(&mut self, mut keep: impl FnMut(Id) -> bool) {
        self.fresh.retain(|&id| keep(id));
        self.unblocked.retain(|&Reverse(id)| keep(id));
        self.retries.retain(|&id| keep(id));
    }
}
