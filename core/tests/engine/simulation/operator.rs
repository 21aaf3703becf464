//! Changes limits and releases keys while the consumer runs.

use std::time::Duration;

use steadfast::{BreakerMode, Release};
use tokio::time::{Instant, sleep};

use super::journal::Limited;
use super::layout::{Change, Limits};
use super::world::World;

impl World {
    pub async fn make_changes(&self) {
        for &(at, change) in &self.plan.layout.changes {
            self.rig.until(at).await;
            self.change(change);
        }
    }

    fn change(&self, change: Change) {
        let process = self.process.lock().clone();
        match change {
            Change::Concurrency(number, most) => process.downstreams[number].set_concurrency(most).unwrap(),
            Change::Rate(number, rate) => process.downstreams[number].set_rate(rate).unwrap(),
            Change::Timeout(number, timeout) => process.downstreams[number].set_timeout(timeout).unwrap(),
            Change::Mode(number, mode) => process.downstreams[number].set_breaker_mode(mode),
            // It fails between two processes.
            Change::Tenants(limits) if process.control.set_tenant_limits(limits.concurrency, limits.rate).is_ok() => {
                (0..self.plan.layout.routes.len())
                    .for_each(|route| self.note_limits(Limited::TenantsOf(route), limits));
            }
            Change::Tenants(_) => {}
        }
        if let Change::Concurrency(number, _) | Change::Rate(number, _) | Change::Mode(number, _) = change {
            let status = process.downstreams[number].status();
            let concurrency = if status.mode == BreakerMode::ForcedOpen { 0 } else { status.concurrency };
            self.note_limits(Limited::Downstream(number), Limits { concurrency: Some(concurrency), rate: status.rate });
        }
    }

    /// Of three messages that hold their keys, one is skipped, one is mended and retried, and one is retried as it is
    /// and then skipped.
    pub async fn release_keys(&self, every: Duration) {
        loop {
            sleep(every).await;
            let control = self.process.lock().control.clone();
            for held in control.held_keys() {
                let offset: usize = held.origin.rsplit('@').next().unwrap().parse().unwrap();
                let is_first = self.journal.lock().releases.iter().all(|&(_, earlier, _)| earlier != offset);
                let release = if is_first && !offset.is_multiple_of(3) { Release::Retry } else { Release::Skip };
                self.mended.lock().extend((offset % 3 == 1).then_some(offset));
                self.journal.lock().releases.push((Instant::now(), offset, release));
                assert_eq!(control.release(held.key.unwrap_or_default(), release), 1);
            }
        }
    }
}
