//! The subscriptions to side queues. They share half of the buffer evenly, so that none can take another's room or
//! the source's.

use std::collections::BTreeSet;
use std::task::{Context, Poll};

use lapin::Channel;
use lapin::message::Delivery;
use lapin::types::ShortString;
use steadfast::adapter::Limits;

use crate::connection::Fault;
use crate::prefetch::Prefetch;
use crate::subscription::Subscription;

pub(crate) struct SideQueues {
    /// First those that the engine fills, then leftover ones for as long as they have messages.
    queues: Vec<SideQueue>,
    filled: usize,
    limits: Limits,
}

struct SideQueue {
    subscription: Subscription,
    /// Its own, because one route's messages may be much larger than another's.
    prefetch: Prefetch,
    /// The tags of its unfinished deliveries, including those to consumers that have been cancelled.
    in_hand: BTreeSet<u64>,
    has_delivered: bool,
    /// It is a leftover, and had nothing ready at the last look.
    is_empty: bool,
}

impl SideQueues {
    pub fn new(filled: &[ShortString], limits: Limits) -> Self {
        let queues = filled.iter().map(|name| SideQueue::new(name, limits)).collect();
        let mut side_queues = Self { queues, filled: filled.len(), limits };
        side_queues.cut_buffer();
        side_queues
    }

    pub fn len(&self) -> usize {
        self.queues.len()
    }

    /// The source and the due queue share the other half.
    pub fn parts_for_source(&self) -> Option<usize> {
        (!self.queues.is_empty()).then_some(4)
    }

    /// Reads these leftover queues. The others are let go, after which they can be deleted unnoticed.
    pub fn drain_leftovers(&mut self, with_messages: &[ShortString]) {
        for queue in self.queues.iter_mut().skip(self.filled) {
            queue.is_empty = !with_messages.contains(queue.subscription.queue());
        }
        self.queues.retain(|queue| !queue.is_empty || queue.is_in_use());
        for name in with_messages {
            if self.queues.iter().all(|queue| queue.subscription.queue() != name) {
                tracing::info!(queue = name.as_str(), "draining a side queue that another deployment filled");
                self.queues.push(SideQueue::new(name, self.limits));
            }
        }
        self.cut_buffer();
    }

    fn cut_buffer(&mut self) {
        let parts = self.queues.len() * 2;
        self.queues.iter_mut().for_each(|queue| queue.prefetch.cut_buffer(Some(parts)));
    }

    pub fn follow(&mut self, concurrency: usize) {
        self.queues.iter_mut().for_each(|queue| queue.prefetch.follow(concurrency));
    }

    pub fn poll_next(&mut self, place: usize, cx: &mut Context<'_>) -> Poll<Result<Delivery, Fault>> {
        self.queues[place].subscription.poll_next(cx)
    }

    pub fn count_delivery(&mut self, place: usize, tag: u64, size: usize) {
        let queue = &mut self.queues[place];
        queue.prefetch.count_delivery(size);
        queue.in_hand.insert(tag);
        queue.has_delivered = true;
    }

    /// Takes any tag of the channel.
    pub fn finish(&mut self, tag: u64) {
        self.queues.iter_mut().any(|queue| queue.in_hand.remove(&tag));
    }

    pub fn in_hand(&self) -> usize {
        self.queues.iter().map(|queue| queue.in_hand.len()).sum()
    }

    pub fn that_delivered(&self) -> impl Iterator<Item = &Subscription> {
        self.queues.iter().filter(|queue| queue.has_delivered).map(|queue| &queue.subscription)
    }

    /// The place of a subscription to change, and its new prefetch, or `None` to cancel it.
    pub fn next_change(&self, paused: bool) -> Option<(usize, Option<usize>)> {
        self.queues.iter().enumerate().find_map(|(place, queue)| Some((place, queue.next_change(paused)?)))
    }

    pub async fn change(&mut self, place: usize, channel: &Channel, prefetch: Option<usize>) -> lapin::Result<()> {
        self.queues[place].subscription.change(channel, prefetch).await
    }
}

impl SideQueue {
    fn new(name: &ShortString, limits: Limits) -> Self {
        let (subscription, prefetch) = (Subscription::new(name), Prefetch::new(limits));
        Self { subscription, prefetch, in_hand: BTreeSet::new(), has_delivered: false, is_empty: false }
    }

    fn is_in_use(&self) -> bool {
        self.subscription.prefetch().is_some() || self.subscription.is_ending() || !self.in_hand.is_empty()
    }

    /// The broker does not count an old consumer's deliveries against a new one. So a change is a cancel, and then a
    /// consumer with the room that is left; otherwise each pause would bring in more of a hung route's messages.
    fn next_change(&self, paused: bool) -> Option<Option<usize>> {
        let (is_off, room) = (paused || self.is_empty, self.prefetch.shallow().saturating_sub(self.in_hand.len()));
        match self.subscription.prefetch() {
            Some(current) => (is_off || self.prefetch.is_too_deep(current) || room >= current * 2).then_some(None),
            None => (!is_off && room > 0 && !self.subscription.is_ending()).then_some(Some(room)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { concurrency: 64, messages: 50_000, bytes: 40 << 20 };

    fn prefetches(side_queues: &SideQueues) -> Vec<Option<usize>> {
        side_queues.queues.iter().map(|queue| queue.next_change(false).flatten()).collect()
    }

    #[test]
    fn each_reads_as_deeply_as_its_own_messages_fit_its_part_of_the_buffer() {
        let mut side_queues = SideQueues::new(&["small".into(), "large".into()], LIMITS);
        side_queues.count_delivery(0, 1, 100);
        side_queues.count_delivery(1, 2, 1 << 18);
        [1, 2].into_iter().for_each(|tag| side_queues.finish(tag));
        assert_eq!(prefetches(&side_queues), [Some(128), Some(32)]);
        side_queues.drain_leftovers(&["left".into(), "over".into()]);
        assert_eq!(prefetches(&side_queues), [Some(128), Some(16), Some(4), Some(4)]);
        side_queues.drain_leftovers(&[]);
        assert_eq!(prefetches(&side_queues), [Some(128), Some(32)]);
    }

    #[test]
    fn after_a_pause_it_takes_only_what_its_earlier_deliveries_leave_room_for() {
        let mut side_queues = SideQueues::new(&["hung".into()], LIMITS);
        (1..=128).for_each(|tag| side_queues.count_delivery(0, tag, 100));
        assert_eq!(side_queues.next_change(false), None);
        [7, 8, 5000].into_iter().for_each(|tag| side_queues.finish(tag));
        assert_eq!((side_queues.next_change(false), side_queues.next_change(true)), (Some((0, Some(2))), None));
    }
}
