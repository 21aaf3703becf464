//! A few keys through a source, a held queue and a consumer that may crash at any step.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const KEYS: usize = 3;
const EACH_KEY: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Step {
    Crash,
    Read,
    /// Stores this many of a key's unfinished messages, from its first on. Other keys stay where they are.
    Store(usize, usize),
    CopyReturns,
    AckArrives,
    Finish(usize),
}

/// Messages are numbered in the source's order, and take turns at the keys.
struct Model {
    /// What the queues hold, each with the tag under which it is unacknowledged.
    source: Vec<(usize, Option<Tag>)>,
    held_queue: Vec<(usize, Trail, Tag)>,
    held: Held<(usize, Tag)>,
    tags: Tag,
    /// For each key, the place after its last finished message.
    next: [usize; KEYS],
    /// For each key, how many of its messages have ever finished.
    reached: [usize; KEYS],
    /// An earlier crash left a message in two places, so its key runs it twice.
    is_replaying: bool,
    /// A crash has cut into such a replay. What was left of its first pass may come between those of the second.
    replay_was_cut: bool,
}

impl Model {
    fn new() -> Self {
        Self {
            source: (0..KEYS * EACH_KEY).map(|number| (number, None)).collect(),
            held_queue: Vec::new(),
            held: Held::new((0, 0)),
            tags: 0,
            next: [0; KEYS],
            reached: [0; KEYS],
            is_replaying: false,
            replay_was_cut: false,
        }
    }

    fn tag(&mut self) -> Tag {
        self.tags += 1;
        self.tags
    }

    fn take_over(&mut self) {
        self.replay_was_cut |= self.is_replaying;
        self.is_replaying |= self.held_queue.iter().any(|held| self.source.iter().any(|source| source.0 == held.0));
        let (now, writer) = (Instant::now(), self.tag().cast_signed());
        self.held = Held::new((writer, writer));
        for index in 0..self.held_queue.len() {
            let ((number, trail, _), tag) = (self.held_queue[index], self.tag());
            self.held_queue[index].2 = tag;
            self.held.receive(now, tag, (number, tag), trail);
        }
        let (probe, tag) = (self.held.probe(), self.tag());
        self.held.receive(now, tag, (0, tag), probe);
        self.source.iter_mut().for_each(|(_, tag)| *tag = None);
    }

    fn step(&mut self, step: Step) {
        let (now, new_tag) = (Instant::now(), self.tag());
        let out = &mut self.held.out;
        match step {
            Step::Crash => self.take_over(),
            Step::Read => {
                let Some((number, tag)) = self.source.iter_mut().find(|(_, tag)| tag.is_none()) else { return };
                *tag = Some(new_tag);
                self.held.track(now, new_tag, (*number, new_tag), Trail::default());
            }
            Step::Store(key, count) => {
                let of_key = out.deliveries.iter().filter(|((number, _), _)| number % KEYS == key);
                let tags = Vec::from_iter(of_key.take(count).map(|((_, tag), _)| *tag));
                tags.into_iter().for_each(|tag| self.held.store(tag));
            }
            Step::CopyReturns if !out.copies.is_empty() => {
                let ((number, _), trail) = out.copies.remove(0);
                self.held_queue.push((number, trail, new_tag));
                self.held.receive(now, new_tag, (number, new_tag), trail);
            }
            Step::AckArrives if !out.acks.is_empty() => {
                let acked = out.acks.remove(0);
                self.source.retain(|&(_, tag)| tag != Some(acked));
                self.held_queue.retain(|&(.., tag)| tag != acked);
            }
            Step::Finish(key) => {
                let first = out.deliveries.iter().position(|((number, _), _)| number % KEYS == key);
                let Some(((number, tag), _)) = first.and_then(|index| out.deliveries.remove(index)) else { return };
                let in_turn = if self.replay_was_cut { self.reached[key] } else { self.next[key] };
                assert!(number / KEYS <= in_turn, "{number} overtook an earlier message of its key");
                self.next[key] = number / KEYS + 1;
                self.reached[key] = self.reached[key].max(self.next[key]);
                self.held.finish(tag);
            }
            Step::CopyReturns | Step::AckArrives => {}
        }
        self.held.make_copies();
    }
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        1 => Just(Step::Crash),
        8 => Just(Step::Read),
        5 => (0..KEYS, 1..=EACH_KEY).prop_map(|(key, count)| Step::Store(key, count)),
        6 => Just(Step::CopyReturns),
        6 => Just(Step::AckArrives),
        4 => (0..KEYS).prop_map(Step::Finish),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn a_crash_at_any_step_loses_nothing_and_each_key_replays_a_suffix(steps in prop::collection::vec(any_step(), 0..150)) {
        let mut model = Model::new();
        let round = [Step::Read, Step::CopyReturns, Step::AckArrives].into_iter().chain((0..KEYS).map(Step::Finish));
        [Step::Crash].into_iter().chain(steps).chain(round.cycle().take(600)).for_each(|step| model.step(step));
        prop_assert_eq!(model.next, [EACH_KEY; KEYS]);
        prop_assert_eq!((model.source.len(), model.held_queue.len(), model.held.len()), (0, 0, 0));
        prop_assert!(model.held.is_settled() && model.held.unstored() == 0 && !model.held.has_stored());
    }
}
