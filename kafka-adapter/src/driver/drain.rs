//! Knowing when a drain has ended.

use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use steadfast::Error;

use super::Driver;
use crate::state::partition::Partition;
use crate::topology;

const SUBJECT: &str = "drain";
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

impl Driver {
    pub(super) fn is_drained(&mut self, now: Instant) -> bool {
        if !self.plan.drain || now < self.next_drain_check || self.change.is_some() || !self.has_joined {
            return false;
        }
        self.next_drain_check = now + CHECK_INTERVAL;
        let holds_all = self.plan.routes().iter().all(|route| {
            let held = self.partitions.iter().filter(|partition| partition.route.source == route.source).count();
            let shape = topology::shape(self.group.consumer.client(), &route.source);
            matches!(shape, Ok(Some(shape)) if usize::try_from(shape.partitions) == Ok(held))
        });
        if holds_all {
            self.link.health.resolved(SUBJECT);
        } else {
            self.link
                .health
                .problem(SUBJECT, "cannot end while other members hold partitions; stop the rest of the group");
        }
        holds_all && self.partitions.iter().all(Partition::is_drained) && self.partitions.output.events.is_empty()
    }

    /// A drain that was stopped must not look like one that ended.
    pub(super) fn unfinished_drain(&self) -> Result<(), Error> {
        if self.plan.drain {
            return Err(Error::Broker("the drain was stopped, and retries may still wait; run it again".into()));
        }
        Ok(())
    }
}
