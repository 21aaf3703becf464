use std::collections::BTreeMap;

/// An offset, and a serial number that tells it from an earlier read of the same offset.
type Place = (i64, u64);

/// Which offsets of one partition may be committed.
///
/// Offsets go back when a log is truncated or a topic recreated. What was read before is still seen through, and the
/// commit passes neither it nor the new reading.
pub(super) struct Ledger<T> {
    /// Read, but neither finished nor stored.
    open: BTreeMap<Place, T>,
    /// One past the last offset read.
    next: i64,
    highest_finished: i64,
    /// Positions that the commit may not pass yet, by the order in which they were set.
    barriers: BTreeMap<u64, i64>,
    barriers_set: u64,
}

impl<T> Ledger<T> {
    pub fn new(start: i64) -> Self {
        Self { open: BTreeMap::new(), next: start, highest_finished: -1, barriers: BTreeMap::new(), barriers_set: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn read(&mut self, place: Place, record: T) {
        self.open.insert(place, record);
        self.pass(place.0);
    }

    /// The source has come to a record that is already stored.
    pub fn pass(&mut self, offset: i64) {
        self.next = offset.saturating_add(1);
    }

    pub fn store(&mut self, place: Place) {
        self.open.remove(&place);
    }

    pub fn finish(&mut self, place: Place) {
        self.open.remove(&place);
        self.highest_finished = self.highest_finished.max(place.0);
    }

    /// Holds the commit where it is now, until the barrier is lifted.
    pub fn set_barrier(&mut self) -> u64 {
        self.barriers_set += 1;
        self.barriers.insert(self.barriers_set, self.first_open());
        self.barriers_set
    }

    pub fn lift_barrier(&mut self, barrier: u64) {
        self.barriers.remove(&barrier);
    }

    /// The offset to commit.
    pub fn position(&self) -> i64 {
        self.barriers.values().next().map_or(self.first_open(), |&barrier| barrier.min(self.first_open()))
    }

    fn first_open(&self) -> i64 {
        self.open.keys().next().map_or(self.next, |&(offset, _)| offset.min(self.next))
    }

    /// The open records that keep the commit from passing a finished one.
    pub fn stragglers(&self) -> impl Iterator<Item = &T> {
        self.open_below(self.highest_finished)
    }

    pub fn open_below(&self, offset: i64) -> impl Iterator<Item = &T> {
        self.open.range(..(offset, 0)).map(|(_, record)| record)
    }

    /// Whether the commit passes an offset, or else all that has been read.
    pub fn passes(&self, offset: i64) -> bool {
        self.position() >= self.next.min(offset.saturating_add(1))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_barrier_holds_the_commit_until_it_is_lifted() {
        let mut ledger = Ledger::new(5);
        let before_any_read = ledger.set_barrier();
        ledger.read((5, 0), ());
        ledger.read((9, 0), ());
        ledger.finish((5, 0));
        let second = ledger.set_barrier();
        ledger.finish((9, 0));
        assert_eq!(ledger.position(), 5);
        ledger.lift_barrier(before_any_read);
        assert_eq!(ledger.position(), 9);
        ledger.lift_barrier(second);
        assert_eq!(ledger.position(), 10);
    }

    #[test]
    fn offsets_that_go_back_let_the_commit_pass_nothing_unfinished() {
        let mut ledger = Ledger::new(0);
        [(7, 1), (8, 2), (9, 3), (8, 4)].into_iter().for_each(|place| ledger.read(place, ()));
        ledger.finish((8, 4));
        assert_eq!(ledger.position(), 7);
        ledger.finish((7, 1));
        assert_eq!(ledger.position(), 8);
        ledger.read((0, 5), ());
        ledger.finish((0, 5));
        assert_eq!(ledger.position(), 1);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_commit_is_the_first_unfinished_offset(
            order in Just((0..40_i64).map(|n| n * 3).collect::<Vec<_>>()).prop_shuffle(),
        ) {
            let mut ledger = Ledger::new(0);
            (0..40).for_each(|n| ledger.read((n * 3, 0), n * 3));
            for (done, &offset) in order.iter().enumerate() {
                ledger.finish((offset, 0));
                let (finished, open) = order.split_at(done + 1);
                prop_assert_eq!(ledger.position(), open.iter().copied().min().unwrap_or(118));
                let pinning = open.iter().filter(|&offset| finished.iter().any(|later| later > offset)).count();
                prop_assert_eq!(ledger.stragglers().count(), pinning);
            }
        }
    }
}
