//! What a consumer has yet to tell its store. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::{Action, Key, MAX_BATCH, Request};
use crate::time::Time;

/// Results beyond this many bytes go in the next batch.
const MAX_BATCH_BYTES: usize = 4 << 20;

/// `W` is whoever waits for an answer.
pub(super) struct Ledger<W> {
    queue: VecDeque<(Request, Option<W>)>,
    /// The claims in progress, by token, and when the lease of each was last asked for.
    held: BTreeMap<u64, (Key, Time)>,
    /// Completions that the store has not answered, in the queue or on their way.
    unmarked: usize,
}

impl<W> Default for Ledger<W> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), held: BTreeMap::new(), unmarked: 0 }
    }
}

impl<W> Ledger<W> {
    pub fn hold(&mut self, now: Time, key: Key, token: u64) {
        self.held.insert(token, (key, now));
    }

    /// Says whether the claim was still held.
    pub fn let_go(&mut self, token: u64) -> bool {
        self.held.remove(&token).is_some()
    }

    pub fn push(&mut self, request: Request, waiter: Option<W>) {
        self.unmarked += usize::from(matches!(request.action, Action::Complete { .. }));
        self.queue.push_back((request, waiter));
    }

    /// Queues a renewal for each lease that is a quarter gone.
    pub fn renew(&mut self, now: Time, lease: Duration) {
        for (&token, (key, renewed)) in self.held.iter_mut().filter(|(_, (_, renewed))| *renewed + lease / 4 <= now) {
            *renewed = now;
            self.queue.push_back((Request { key: *key, token, action: Action::Hold(lease) }, None));
        }
    }

    /// The oldest request of each key, sorted by key so that replicas lock records in the same order.
    pub fn take_batch(&mut self) -> (Vec<Request>, Vec<Option<W>>) {
        let (mut count, mut bytes) = (0, 0);
        while count < self.queue.len().min(MAX_BATCH) && bytes < MAX_BATCH_BYTES {
            if let Action::Complete { result: Some(result), .. } = &self.queue[count].0.action {
                bytes += result.len();
            }
            count += 1;
        }
        let mut batch: Vec<_> = self.queue.drain(..count).collect();
        batch.sort_by_key(|(request, _)| request.key);
        let mut last = None;
        let later: Vec<_> =
            batch.extract_if(.., |(request, _)| last.replace(request.key) == Some(request.key)).collect();
        later.into_iter().rev().for_each(|entry| self.queue.push_front(entry));
        batch.into_iter().unzip()
    }

    pub fn count_answered(&mut self, batch: &[Request]) {
        self.unmarked -= batch.iter().filter(|request| matches!(request.action, Action::Complete { .. })).count();
    }

    /// Takes back a batch that may or may not have been applied, and gives up on every claim that awaits an answer.
    /// Completions are kept, first in line. So are the oldest releases; the other leases end by themselves.
    pub fn fail(&mut self, batch: Vec<Request>, waiters: Vec<Option<W>>) {
        for (request, waiter) in batch.into_iter().zip(waiters) {
            let action = if waiter.is_some() { Action::Release } else { request.action };
            self.queue.push_front((Request { action, ..request }, None));
        }
        let mut releases = 0..MAX_BATCH;
        self.queue.retain(|(request, _)| match request.action {
            Action::Hold(_) => false,
            Action::Complete { .. } => true,
            Action::Release => releases.next().is_some(),
        });
        self.held.values_mut().for_each(|(_, renewed)| *renewed = Time(0));
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn unmarked(&self) -> usize {
        self.unmarked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tokens(ledger: &mut Ledger<()>) -> Vec<u64> {
        ledger.take_batch().0.iter().map(|request| request.token).collect()
    }

    #[test]
    fn a_key_keeps_its_order_across_batches_and_a_failure() {
        let (mut ledger, complete) = (Ledger::default(), Action::Complete { ttl: Duration::MAX, result: None });
        let actions = [(9, complete), (9, Action::Release), (1, Action::Release), (9, Action::Release)];
        let requests = (1..).zip(actions).map(|(token, (key, action))| Request { key: Key([key; 16]), token, action });
        requests.clone().for_each(|request| ledger.push(request, None));
        assert_eq!([(); 3].map(|()| tokens(&mut ledger)), [vec![3, 1], vec![2], vec![4]]);
        requests.for_each(|request| ledger.push(request, None));
        let claim = |token| Request { key: Key([5; 16]), token, action: Action::Hold(Duration::MAX) };
        [5, 6].into_iter().for_each(|token| ledger.push(claim(token), Some(())));
        let (batch, waiters) = ledger.take_batch();
        ledger.fail(batch, waiters);
        let (again, _) = ledger.take_batch();
        assert_eq!((again.len(), &again[1]), (3, &Request { action: Action::Release, ..claim(5) }));
        assert_eq!([(); 3].map(|()| tokens(&mut ledger)), [vec![2], vec![4], vec![]]);
    }
}
