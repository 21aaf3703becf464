//! Whether this replica is the active one, and what it must do to stay so.

use std::time::Duration;

use steadfast::adapter::Health;
use tokio::time::Instant;

use super::{Session, WATCH_INTERVAL};
use crate::connection::{Fault, FaultKind};
use crate::publisher::{Form, Job};
use crate::record::{AmqpRecord, Content};

const SUBJECT: &str = "order";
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
    pub is_alone: bool,
    /// Deliveries from the source have grown old, and must move to the held queue.
    pub must_unload: bool,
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

    /// A cancelled consumer is counted until its deliveries are stored, so the next count waits.
    pub fn unloaded(&mut self, now: Instant) {
        (self.must_unload, self.next_count) = (false, now + RIVALS_INTERVAL);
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
        let now = Instant::now();
        if !self.held.is_active() {
            self.stand_by(now, health);
            return Ok(());
        }
        if self.standing.active_since.is_none() && self.ordered {
            tracing::info!(queue = self.plan.source.as_str(), "is the active consumer");
            // An alarm lets a connection's first message through.
            self.await_publishing();
        }
        let active_for = now - *self.standing.active_since.get_or_insert(now);
        self.check_still_active(now)?;
        self.renew_old_deliveries(now);
        let interval = if self.standing.is_alone { RIVALS_INTERVAL } else { WATCH_INTERVAL / 2 };
        if self.ordered
            && !self.closing
            && active_for >= TAKEOVER_PAUSE
            && is_time(now, &mut self.standing.next_count, interval)
        {
            self.count_rivals(health, active_for).await?;
        }
        Ok(())
    }

    fn stand_by(&mut self, now: Instant, health: &Health) {
        if self.held.len() >= usize::from(u16::MAX) {
            let (queue, most) = (&self.plan.held, u16::MAX);
            health.problem(
                SUBJECT,
                format!("queue {queue} has over {most} messages, too many to read; move its newest aside"),
            );
        }
        let wants_to_know = self.ordered || self.held.len() > 0;
        if wants_to_know && self.outbox.is_empty() && is_time(now, &mut self.standing.next_probe, PROBE_INTERVAL) {
            self.send_probe();
        }
    }

    fn check_still_active(&mut self, now: Instant) -> Result<(), Fault> {
        if self.held.is_settled() || !self.outbox.is_empty() {
            self.standing.last_heard = now;
        } else if now > self.standing.last_heard + COPY_RETURNS_WITHIN {
            return Err(Fault::passing(format!("another consumer has taken over queue {}", self.plan.held)));
        }
        Ok(())
    }

    fn renew_old_deliveries(&mut self, now: Instant) {
        let interval = self.plan.max_hold / 4;
        if is_time(now, &mut self.standing.next_renewal, interval)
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
    }

    pub(super) fn send_probe(&mut self) {
        let record = AmqpRecord::new(&self.plan, self.epoch, 0, Content::default());
        self.outbox.push(Job { record, form: Form::Retry(self.held.probe()), id: None });
    }

    async fn count_rivals(&mut self, health: &Health, active_for: Duration) -> Result<(), Fault> {
        let consumers = self.source.count_consumers(&self.channel).await?;
        // A quorum queue counts a cancelled consumer until its deliveries are acknowledged.
        let is_counted = self.source.prefetch().is_some() || self.held.unstored() > 0;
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
}
