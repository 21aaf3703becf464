use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::Id;

/// Which message is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pick {
    /// The oldest retry, or failing that the oldest fresh message.
    Retry,
    /// The other way round.
    Fresh,
    /// The newest message that never failed is the least like those that did. Failing that, retries take turns.
    Newest,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    OldestFresh,
    NewestFresh,
    Unblocked,
    Retry,
}

/// Messages that could start now, and which goes first.
#[derive(Default)]
pub(super) struct Ready {
    /// Never called, in order of arrival.
    fresh: VecDeque<Id>,
    /// Never called, and older than some in `fresh` because they waited for their lane.
    unblocked: BinaryHeap<Reverse<Id>>,
    retries: VecDeque<Id>,
}

impl Ready {
    #[inline]
    pub fn push(&mut self, id: Id, retry: bool) {
        if retry {
            self.retries.push_back(id);
        } else if self.fresh.back().is_none_or(|&newest| newest < id) {
            self.fresh.push_back(id);
        } else {
            self.unblocked.push(Reverse(id));
        }
    }

    #[inline]
    fn end(&self, pick: Pick) -> End {
        match (self.unblocked.peek(), self.fresh.front()) {
            _ if pick == Pick::Retry && !self.retries.is_empty() => End::Retry,
            (_, Some(_)) if pick == Pick::Newest => End::NewestFresh,
            (Some(Reverse(unblocked)), Some(fresh)) if fresh < unblocked => End::OldestFresh,
            (Some(_), _) => End::Unblocked,
            (None, Some(_)) => End::OldestFresh,
            (None, None) => End::Retry,
        }
    }

    #[inline]
    pub fn peek(&self, pick: Pick) -> Option<Id> {
        match self.end(pick) {
            End::OldestFresh => self.fresh.front().copied(),
            End::NewestFresh => self.fresh.back().copied(),
            End::Unblocked => self.unblocked.peek().map(|&Reverse(id)| id),
            End::Retry => self.retries.front().copied(),
        }
    }

    /// Also says whether it is a retry.
    #[inline]
    pub fn pop(&mut self, pick: Pick) -> Option<(Id, bool)> {
        let end = self.end(pick);
        let id = match end {
            End::OldestFresh => self.fresh.pop_front(),
            End::NewestFresh => self.fresh.pop_back(),
            End::Unblocked => self.unblocked.pop().map(|Reverse(id)| id),
            End::Retry => self.retries.pop_front(),
        };
        Some((id?, end == End::Retry))
    }

    pub fn fresh(&self) -> usize {
        self.fresh.len() + self.unblocked.len()
    }

    pub fn len(&self) -> usize {
        self.fresh() + self.retries.len()
    }

    /// Moves those that `goes` names to `taken`. It is asked about the most urgent first.
    pub fn extract(&mut self, taken: &mut Vec<Id>, mut goes: impl FnMut(Id) -> bool) {
        let mut stays = |id| {
            let goes = goes(id);
            taken.extend(goes.then_some(id));
            !goes
        };
        self.unblocked.retain(|&Reverse(id)| stays(id));
        self.fresh.retain(|&id| stays(id));
        self.retries.retain(|&id| stays(id));
    }
}
