//! Where each delivery goes: to the engine, or first to another queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use lapin::message::Delivery as Delivered;
use lapin::types::AMQPValue;
use steadfast::adapter::{Delivery, Event, MAX_DELAY, Record};
use tokio::time::Instant;

use super::{Queue, Session};
use crate::connection::Fault;
use crate::copy::{self, DELIVERY_COUNT};
use crate::probation::Probation;
use crate::publisher::{Form, Job};
use crate::record::{AmqpRecord, Content};
use crate::topology::LONGEST_REMAINDER;
use crate::trail::{Stamp, Trail};

/// All of the held queue must fit one consumer's prefetch, with room for copies on their way.
pub(super) const MOST_HELD: usize = 60_000;
/// How long messages wait to be moved to safety while no copy is stored.
const RESCUE_PATIENCE: Duration = Duration::from_secs(1);

/// Redelivered messages on their way from the source to the consumer's own queues.
#[derive(Default)]
pub(super) struct Rescues {
    waiting: BTreeMap<u64, Arc<AmqpRecord>>,
    /// Since when one has waited with no copy stored.
    stuck_since: Option<Instant>,
}

impl Rescues {
    pub fn stored(&mut self, tag: u64) {
        self.waiting.remove(&tag);
        self.stuck_since = (!self.waiting.is_empty()).then(Instant::now);
    }

    fn are_stuck(&self) -> bool {
        self.stuck_since.is_some_and(|since| since.elapsed() >= RESCUE_PATIENCE)
    }
}

impl Session {
    pub(super) fn poll_deliveries(&mut self, cx: &mut Context<'_>) -> Result<(), Fault> {
        while let Poll::Ready(delivery) = self.held_queue.poll_next(cx) {
            self.receive(delivery?, Queue::Held);
        }
        while let Poll::Ready(delivery) = self.due.poll_next(cx) {
            self.receive(delivery?, Queue::Due);
        }
        for place in 0..self.side_queues.len() {
            while let Poll::Ready(delivery) = self.side_queues.poll_next(place, cx) {
                self.receive(delivery?, Queue::Side(place));
            }
        }
        while let Poll::Ready(delivery) = self.source.poll_next(cx) {
            self.receive(delivery?, Queue::Source);
        }
        self.events.extend(self.held.out.receipts.drain(..).map(|receipt| Event::Checkpointed(receipt, 0)));
        Ok(())
    }

    fn receive(&mut self, delivery: Delivered, queue: Queue) {
        let Delivered { delivery_tag: tag, exchange, routing_key, redelivered, properties, data: payload, .. } =
            delivery;
        self.acks.deliver(tag);
        let content = Content { exchange, routing_key, properties, payload };
        // Only quorum queues count. A count on a first delivery was copied from somewhere else.
        let count = || content.header(DELIVERY_COUNT).and_then(AMQPValue::as_long_long_int)?.try_into().ok();
        let returns: u32 = if redelivered { count().unwrap_or(0).max(1) } else { 0 };
        let (content, mut trail) =
            if queue == Queue::Source { (content, Trail::default()) } else { copy::restore(content) };
        trail.returns = trail.returns.saturating_add(returns);
        let record = AmqpRecord::new(&self.plan, self.epoch, tag, content);
        match queue {
            Queue::Side(place) => self.side_queues.count_delivery(place, tag, record.size()),
            // A probe is empty.
            _ if record.size() == 0 => {}
            _ => self.prefetch.count_delivery(record.size()),
        }
        if queue == Queue::Held {
            let now = Instant::now();
            self.standing.heard_from_held_queue(now);
            return self.held.receive(now, tag, record, trail);
        }
        trail.stamp = None;
        let waiting = (queue != Queue::Source).then(|| trail.state.waiting(SystemTime::now()));
        let hops = waiting.is_some_and(|waiting| waiting.delay > LONGEST_REMAINDER && waiting.delay <= MAX_DELAY);
        // Each return counts toward the source's delivery limit, at which it discards the message.
        let needs_rescue = queue == Queue::Source && redelivered;
        if self.ordered && !hops {
            self.held.track(Instant::now(), tag, record, trail);
            if needs_rescue || self.source.prefetch().is_none() {
                self.held.store(tag);
            }
        } else if needs_rescue && self.rescues.are_stuck() {
            self.events.push(Event::Delivered(Delivery { record, epoch: self.epoch, waiting }));
        } else if hops || needs_rescue || trail.is_suspect() {
            if needs_rescue {
                self.rescues.waiting.insert(tag, Arc::clone(&record));
                self.rescues.stuck_since.get_or_insert_with(Instant::now);
            }
            trail.stamp = (!hops && trail.is_suspect()).then(Stamp::unowned);
            self.outbox.push(Job { record, form: Form::Retry(trail), id: None });
        } else {
            let event = if matches!(queue, Queue::Side(_)) { Event::Returned } else { Event::Delivered };
            self.events.push(event(Delivery { record, epoch: self.epoch, waiting }));
        }
    }

    /// While nothing can be stored, finishing a message is the only way to save it. Its copy may yet be stored too.
    pub(super) fn review_rescues(&mut self) {
        if self.rescues.are_stuck() {
            self.probation = Probation::Over;
            let (epoch, waiting) = (self.epoch, std::mem::take(&mut self.rescues.waiting));
            self.events.extend(
                waiting.into_values().map(|record| Event::Delivered(Delivery { record, epoch, waiting: None })),
            );
        }
    }

    /// Passes on held messages as far as the engine has room, and says whether it did.
    pub(super) fn deliver_held(&mut self) -> bool {
        let before = self.events.len();
        while self.flow.has_room()
            && self.probation.is_over()
            && self.held.len() - self.held.out.deliveries.len() < MOST_HELD
            && let Some((record, trail)) = self.held.out.deliveries.pop_front()
        {
            self.flow.spend(record.size());
            let mut waiting = (trail != Trail::default()).then(|| trail.state.waiting(SystemTime::now()));
            if let Some(waiting) = waiting.as_mut().filter(|_| trail.is_suspect()) {
                waiting.attempts = waiting.attempts.watched();
            }
            self.events.push(Event::Delivered(Delivery { record, epoch: self.epoch, waiting }));
        }
        self.events.len() > before
    }
}
