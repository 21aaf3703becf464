//! Which queues this consumer may read, and how deeply.

use std::task::{Context, Poll};

use futures_util::StreamExt;
use steadfast::adapter::Intake;
use tokio::time::Instant;

use super::deliveries::MOST_HELD;
use super::standing::Standing;
use super::{Queue, Session};

/// A quorum queue keeps the order of returned messages only if its next consumer takes all of them at once. So every
/// replica uses this prefetch.
const ORDERED_PREFETCH: usize = 256;

impl Session {
    pub(super) fn poll_leftovers(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some(with_messages)) = self.leftovers.poll_next_unpin(cx) {
            self.side_queues.drain_leftovers(&with_messages);
            self.prefetch.cut_buffer(self.side_queues.parts_for_source());
        }
    }

    /// A subscription to change, and its new prefetch, or `None` to cancel it.
    pub(super) fn next_change(&self) -> Option<(Queue, Option<usize>)> {
        let paused = self.closing || self.standing.awaits_publishing || self.flow.intake == Intake::Paused;
        let in_hand = self.acks.unacknowledged().saturating_sub(self.side_queues.in_hand());
        let change = |queue, current: Option<usize>, wanted: usize, paused: bool| {
            // What an old consumer delivered does not count against a new one's prefetch, so both must fit.
            let fits = self.flow.has_room() && self.prefetch.fits(wanted, in_hand);
            match current {
                Some(current) if paused || wanted * 4 <= current || self.prefetch.is_too_deep(current) => {
                    Some((queue, None))
                }
                Some(current) if wanted < current * 2 => None,
                _ => (fits && !paused).then_some((queue, Some(wanted))),
            }
        };
        let (deep, source_is_off) = (self.prefetch.deep(), self.ordered && self.source.prefetch().is_none());
        let due = change(Queue::Due, self.due.prefetch(), deep, paused || source_is_off);
        let side = || self.side_queues.next_change(paused || source_is_off).map(|(place, to)| (Queue::Side(place), to));
        due.or_else(side).filter(|_| self.probation.is_over()).or_else(|| {
            if self.ordered {
                return self.next_ordered_change();
            }
            let wanted = if self.flow.intake == Intake::Looking { deep.div_ceil(2) } else { self.prefetch.for_pace() };
            change(Queue::Source, self.source.prefetch(), wanted, paused)
        })
    }

    /// The prefetch alone is the pause. Deliveries to two consumers could come back in either order, so a new one
    /// begins only when the last one's have all been stored.
    fn next_ordered_change(&self) -> Option<(Queue, Option<usize>)> {
        let Standing { is_alone, must_unload, has_read, awaits_publishing, .. } = self.standing;
        if self.source.prefetch().is_some() {
            return (must_unload && !self.closing).then_some((Queue::Source, None));
        }
        // At first, to move what the last consumer returned before any of it runs.
        let is_wanted = (!has_read && self.has_room_to_hold()) || self.is_flowing();
        let may_begin = is_alone && !awaits_publishing && !self.closing;
        let is_clear = self.held.unstored() == 0 && !self.source.is_ending();
        (is_wanted && may_begin && is_clear).then_some((Queue::Source, Some(ORDERED_PREFETCH)))
    }

    /// The ordered prefetch is fixed, so only storing what fills it brings a better probe. Says whether it did that.
    pub(super) fn look_further(&mut self) -> bool {
        let is_stuck = self.flow.intake == Intake::Looking
            && self.held.unstored() >= ORDERED_PREFETCH
            && self.held.is_settled()
            && self.is_flowing();
        if is_stuck {
            self.held.store_all();
        }
        is_stuck
    }

    pub(super) fn has_room_to_hold(&self) -> bool {
        self.held.len() < MOST_HELD && self.prefetch.fits(1, self.held.len())
    }

    pub(super) fn is_flowing(&self) -> bool {
        self.flow.has_room() && self.held.out.deliveries.is_empty() && self.held.len() < MOST_HELD
    }

    pub(super) async fn change_subscription(&mut self) -> lapin::Result<()> {
        let Some((queue, prefetch)) = self.next_change() else { return Ok(()) };
        let unloads = self.ordered && queue == Queue::Source && prefetch.is_none();
        if queue == Queue::Source && self.source.prefetch().is_some() {
            // A delivery that is on its way at a cancel goes back. That counts toward its delivery limit, and some
            // queues put it at the very end. So those that the last acks made room for must have come.
            self.await_acks().await?;
        }
        match queue {
            Queue::Side(place) => self.side_queues.change(place, &self.channel, prefetch).await?,
            Queue::Due => self.due.change(&self.channel, prefetch).await?,
            _ => self.source.change(&self.channel, prefetch).await?,
        }
        self.standing.has_read = true;
        self.probation.begin();
        if unloads {
            self.standing.unloaded(Instant::now());
            self.held.store_all();
        }
        Ok(())
    }
}
