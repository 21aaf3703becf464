//! Which queues this consumer may read, and how deeply.

use std::time::Duration;

use steadfast::adapter::{Health, Intake};
use tokio::time::Instant;

use super::deliveries::MOST_HELD;
use super::{Queue, Session, WATCH_INTERVAL};
use crate::connection::{Fault, FaultKind};
use crate::publisher::{Form, Job};
use crate::record::{AmqpRecord, Content};

const SUBJECT: &str = "order";
/// A quorum queue keeps the order of returned messages only if its next consumer takes all of them at once. So every
/// replica uses this prefetch.
const ORDERED_PREFETCH: usize = 256;
/// How often a standby asks whether it has become the active consumer.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// The source may learn a moment later than the held queue that the last consumer is gone.
const TAKEOVER_PAUSE: Duration = Duration::from_millis(300);
/// How long the source may have other consumers before that is a fault.
const RIVALS_PATIENCE: Duration = Duration::from_secs(5);
const RIVALS_INTERVAL: Duration = Duration::from_secs(2);
/// A stored copy that has not come back by now has gone to another consumer.
const COPY_RETURNS_WITHIN: Duration = Duration::from_secs(20);

/// This consumer's standing among the replicas.
pub(super) struct Standing {
    next_probe: Instant,
    next_count: Instant,
    next_renewal: Instant,
    /// Since when it has been the held queue's active consumer.
    active_since: Option<Instant>,
    /// The source was last seen with no other consumer.
    is_alone: bool,
    /// Deliveries from the source have grown old, and must move to the held queue.
    must_unload: bool,
    last_heard: Instant,
    pub has_read: bool,
    pub awaits_publishing: bool,
    /// Some message was in the held queue when acks were last sent, or has been since.
    pub has_stored: bool,
}

impl Standing {
    pub fn new(now: Instant) -> Self {
        Self {
            next_probe: now,
            next_count: now,
            next_renewal: now,
            active_since: None,
            is_alone: false,
            must_unload: false,
            last_heard: now,
            has_read: false,
            awaits_publishing: false,
            has_stored: false,
        }
    }

    pub fn heard_from_held_queue(&mut self, now: Instant) {
        (self.last_heard, self.has_stored) = (now, true);
    }
}

/// Says whether `next` has come, and if so moves it on.
fn is_time(now: Instant, next: &mut Instant, interval: Duration) -> bool {
    let is_time = now >= *next;
    if is_time {
        *next = now + interval;
    }
    is_time
}

impl Session {
    pub(super) async fn review_standing(&mut self, health: &Health) -> Result<(), Fault> {
        let (now, standing) = (Instant::now(), &mut self.standing);
        if !self.held.is_active() {
            if self.held.len() >= usize::from(u16::MAX) {
                let (queue, most) = (&self.plan.held, u16::MAX);
                health.problem(
                    SUBJECT,
                    format!("queue {queue} has over {most} messages, too many to read; move its newest aside"),
                );
            }
            let wants_to_know = self.ordered || self.held.len() > 0;
            if wants_to_know && self.outbox.is_empty() && is_time(now, &mut standing.next_probe, PROBE_INTERVAL) {
                self.send_probe();
            }
            return Ok(());
        }
        if standing.active_since.is_none() && self.ordered {
            tracing::info!(queue = self.plan.source.as_str(), "is the active consumer");
            // An alarm lets a connection's first message through.
            self.await_publishing();
        }
        let standing = &mut self.standing;
        let active_for = now - *standing.active_since.get_or_insert(now);
        if self.held.is_settled() || !self.outbox.is_empty() {
            standing.last_heard = now;
        } else if now > standing.last_heard + COPY_RETURNS_WITHIN {
            return Err(Fault::passing(format!("another consumer has taken over queue {}", self.plan.held)));
        }
        let interval = self.plan.max_hold / 4;
        if is_time(now, &mut standing.next_renewal, interval)
            && let Some(limit) = now.checked_sub(interval * 3)
            && self.held.renew(limit)
        {
            // Each one that is stored lets the source send another.
            if self.is_flowing() || self.source.prefetch().is_none() {
                self.held.store_all();
            } else {
                self.standing.must_unload = true;
            }
        }
        let standing = &mut self.standing;
        let interval = if standing.is_alone { RIVALS_INTERVAL } else { WATCH_INTERVAL / 2 };
        if self.ordered
            && !self.closing
            && active_for >= TAKEOVER_PAUSE
            && is_time(now, &mut standing.next_count, interval)
        {
            self.count_rivals(health, active_for).await?;
        }
        Ok(())
    }

    pub(super) fn send_probe(&mut self) {
        let record = AmqpRecord::new(&self.plan, self.epoch, 0, Content::default());
        self.outbox.push(Job { record, form: Form::Retry(self.held.probe()), id: None });
    }

    async fn count_rivals(&mut self, health: &Health, active_for: Duration) -> Result<(), Fault> {
        let consumers = self.source.count_consumers(&self.channel).await?;
        // A quorum queue counts a cancelled consumer until its deliveries are acknowledged.
        let is_counted = self.source.prefetch().is_some() || self.held.has_unstored();
        self.standing.is_alone = consumers <= u32::from(is_counted);
        if self.standing.is_alone {
            health.resolved(SUBJECT);
            if !self.has_room_to_hold() {
                self.probation.begin();
            }
        } else if active_for >= RIVALS_PATIENCE {
            let problem = format!(
                "queue {} has other consumers, so its order cannot be kept; stop them, or set `order` to \"none\"",
                self.plan.source
            );
            if self.epoch == 1 && !self.standing.has_read {
                return Err(Fault { text: problem, kind: FaultKind::Rivals });
            }
            health.problem(SUBJECT, problem);
        }
        Ok(())
    }

    /// A subscription to change, and its new prefetch, or `None` to cancel it.
    pub(super) fn next_change(&self) -> Option<(Queue, Option<usize>)> {
        let paused = self.closing || self.standing.awaits_publishing || self.flow.intake == Intake::Paused;
        let change = |queue, current: Option<usize>, wanted: usize, paused: bool| {
            // What an old consumer delivered does not count against a new one's prefetch, so both must fit.
            let fits = self.flow.has_room() && self.prefetch.fits(wanted, self.acks.unacknowledged());
            match current {
                Some(current) if paused || wanted * 4 <= current || !self.prefetch.fits(current, 0) => {
                    Some((queue, None))
                }
                Some(current) if wanted < current * 2 => None,
                _ => (fits && !paused).then_some((queue, Some(wanted))),
            }
        };
        let (deep, source_is_off) = (self.prefetch.deep(), self.ordered && self.source.prefetch().is_none());
        let due = change(Queue::Due, self.due.prefetch(), deep, paused || source_is_off);
        due.filter(|_| self.probation.is_over()).or_else(|| {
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
        let is_clear = !self.held.has_unstored() && !self.source.is_ending();
        (is_wanted && may_begin && is_clear).then_some((Queue::Source, Some(ORDERED_PREFETCH)))
    }

    fn has_room_to_hold(&self) -> bool {
        self.held.len() < MOST_HELD && self.prefetch.fits(1, self.held.len())
    }

    fn is_flowing(&self) -> bool {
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
        let subscription = if queue == Queue::Due { &mut self.due } else { &mut self.source };
        subscription.change(&self.channel, prefetch).await?;
        self.standing.has_read = true;
        self.probation.begin();
        if unloads {
            (self.standing.must_unload, self.standing.next_count) = (false, Instant::now() + RIVALS_INTERVAL);
            self.held.store_all();
        }
        Ok(())
    }
}
