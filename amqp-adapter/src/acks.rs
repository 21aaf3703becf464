use std::collections::{BTreeSet, VecDeque};

/// One `basic.ack`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ack {
    pub tag: u64,
    pub multiple: bool,
}

/// Gathers the finished deliveries of one channel into few acks, none of which covers an unfinished one.
#[derive(Default)]
pub(crate) struct Acks {
    /// The tags not yet acknowledged, rising, and whether each is finished.
    tags: VecDeque<(u64, bool)>,
    /// The last tag that the channel has shown with none missing before it.
    contiguous: u64,
    beyond_gap: BTreeSet<u64>,
    /// In the order in which they finished.
    finished: Vec<u64>,
}

impl Acks {
    /// Several consumers share the channel, so tags can be seen out of order.
    pub fn deliver(&mut self, tag: u64) {
        let index = self.tags.iter().rposition(|&(earlier, _)| earlier < tag).map_or(0, |index| index + 1);
        self.tags.insert(index, (tag, false));
        self.seen(tag);
    }

    pub fn finish(&mut self, tag: u64) {
        if let Ok(index) = self.tags.binary_search_by_key(&tag, |&(tag, _)| tag)
            && !std::mem::replace(&mut self.tags[index].1, true)
        {
            self.finished.push(tag);
        }
    }

    pub fn unacknowledged(&self) -> usize {
        self.tags.len()
    }

    pub fn finished(&self) -> usize {
        self.finished.len()
    }

    /// Acking a settled tag closes the channel, so each is given out once.
    pub fn take(&mut self) -> Vec<Ack> {
        let mut acks = Vec::new();
        let run = self.tags.iter().take_while(|&&(tag, finished)| finished && tag <= self.contiguous).count();
        acks.extend(self.tags.drain(..run).next_back().map(|(tag, _)| Ack { tag, multiple: true }));
        if self.finished.drain(..).count() > run {
            acks.extend(
                self.tags.iter().filter(|(_, finished)| *finished).map(|&(tag, _)| Ack { tag, multiple: false }),
            );
            self.tags.retain(|(_, finished)| !finished);
        }
        acks
    }

    /// One ack for each, in the order in which they finished.
    pub fn take_in_order(&mut self) -> Vec<Ack> {
        if !self.finished.is_empty() {
            self.tags.retain(|(_, finished)| !finished);
        }
        self.finished.drain(..).map(|tag| Ack { tag, multiple: false }).collect()
    }

    fn seen(&mut self, tag: u64) {
        if tag != self.contiguous + 1 {
            self.beyond_gap.insert(tag);
            return;
        }
        self.contiguous = tag;
        while self.beyond_gap.remove(&(self.contiguous + 1)) {
            self.contiguous += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_finished_run_is_one_ack() {
        let mut acks = Acks::default();
        (1..=5).for_each(|tag| acks.deliver(tag));
        [2, 1, 3, 5].into_iter().for_each(|tag| acks.finish(tag));
        assert_eq!(acks.take(), [Ack { tag: 3, multiple: true }, Ack { tag: 5, multiple: false }]);
        assert_eq!(acks.take(), []);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// A tag's first step delivers it and its second finishes it; 0 sends the acks.
        #[test]
        fn the_broker_settles_the_finished_tags_and_no_others(
            steps in Just((1..=20_u64).chain(1..=20).chain([0; 10]).collect::<Vec<_>>()).prop_shuffle(),
        ) {
            let mut acks = Acks::default();
            let (mut seen, mut finished, mut settled) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
            for step in steps.into_iter().chain([0]) {
                if step == 0 {
                    for Ack { tag, multiple } in acks.take() {
                        prop_assert!(!settled.contains(&tag));
                        settled.extend(if multiple { 1..=tag } else { tag..=tag });
                    }
                    prop_assert_eq!(&settled, &finished);
                } else if seen.insert(step) {
                    acks.deliver(step);
                } else {
                    finished.insert(step);
                    acks.finish(step);
                }
            }
        }
    }
}
