//! The in-memory queue's side queues.

use std::collections::{BTreeMap, HashMap};

use super::broker::State;
use crate::adapter::{Limits, Record};

/// The most messages of one side queue that are unsettled at once.
const PREFETCH: usize = 2048;

pub(super) struct SideQueues {
    limits: Limits,
    queues: BTreeMap<usize, Queue>,
    /// The queue and size of each unsettled message, by offset.
    unsettled: HashMap<i64, (usize, usize)>,
}

#[derive(Default)]
struct Queue {
    /// Offsets, by their place.
    waiting: BTreeMap<u64, i64>,
    unsettled: (usize, usize),
}

impl SideQueues {
    pub fn new(limits: Limits) -> Self {
        Self { limits, queues: BTreeMap::new(), unsettled: HashMap::new() }
    }

    /// Takes back all that is unsettled.
    pub fn begin_epoch(&mut self, state: &State) {
        *self = Self::new(self.limits);
        for (&offset, stored) in &state.messages {
            stored.aside.into_iter().for_each(|aside| self.push(aside, offset));
        }
    }

    pub fn push(&mut self, (queue, place): (usize, u64), offset: i64) {
        self.queues.entry(queue).or_default().waiting.insert(place, offset);
    }

    pub fn settle(&mut self, offset: i64) {
        if let Some((queue, size)) = self.unsettled.remove(&offset) {
            let (messages, bytes) = &mut self.queues.entry(queue).or_default().unsettled;
            (*messages, *bytes) = (*messages - 1, *bytes - size);
        }
    }

    /// The offset to deliver next. Together, the queues get a quarter of the buffer.
    pub fn next(&mut self, state: &State) -> Option<i64> {
        let parts = 4 * self.queues.len().max(1);
        let most = (self.limits.messages.div_ceil(parts).min(PREFETCH), self.limits.bytes.div_ceil(parts));
        let has_room = |queue: &Queue| queue.unsettled.0 < most.0 && queue.unsettled.1 < most.1;
        let (&number, queue) =
            self.queues.iter_mut().find(|(_, queue)| !queue.waiting.is_empty() && has_room(queue))?;
        let (_, offset) = queue.waiting.pop_first()?;
        let size = state.messages.get(&offset).map_or(0, |stored| stored.record.size());
        queue.unsettled = (queue.unsettled.0 + 1, queue.unsettled.1 + size);
        self.unsettled.insert(offset, (number, size));
        Some(offset)
    }
}
