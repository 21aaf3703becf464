//! Taking partitions over, handing them on, and losing them.

use std::sync::Arc;
use std::time::Duration;

use steadfast::adapter::Epoch;
use tokio::time::Instant;

use super::Member;
use crate::settings::Route;
use crate::simulation::cluster::{Cluster, RETRY_TOPIC, TOPIC};
use crate::simulation::rare::Rare;
use crate::simulation::{ms, pick, secs};
use crate::state::partition::{Commit, Partition, Start};

const FLUSH_TIMEOUT: Duration = secs(10);

pub(super) struct Handover {
    epochs: Vec<Epoch>,
    /// Set once the engine has let go.
    flush_by: Option<Instant>,
}

impl Member {
    /// The news of an eviction can take longer than the lease's doubt lasts.
    pub(super) fn heartbeat(&mut self, cluster: &mut Cluster) {
        if !cluster.group.heartbeat(self.process) && self.joins_at.is_none() {
            self.joins_at = Some(Instant::now() + ms(pick(&mut cluster.rng, &[0, 500, 4000])));
        }
    }

    pub(super) fn follow_the_group(&mut self, cluster: &mut Cluster) {
        if self.handover.is_some() {
            return;
        }
        let (process, epoch) = (self.process, |partition: &Partition| partition.epoch);
        if self.joins_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.partitions.lose(self.partitions.iter().map(epoch).collect());
            return cluster.group.join(process, &mut cluster.rng);
        }
        let recalled = self.partitions.iter().filter(|partition| cluster.group.recalls(process, partition.number));
        let epochs: Vec<Epoch> = recalled.map(epoch).collect();
        if epochs.is_empty() {
            return cluster.group.assign(process).into_iter().for_each(|number| self.take_over(cluster, number));
        }
        self.partitions.revoke(epochs.clone());
        self.handover = Some(Handover { epochs, flush_by: None });
    }

    fn take_over(&mut self, cluster: &mut Cluster, number: i32) {
        cluster.audit.note(format_args!("p{} takes partition {number} over", self.process));
        cluster.check_commit(number);
        let Commit { offset, notes } = cluster.committed(number);
        let route = Arc::new(Route { source: TOPIC.into(), retry: RETRY_TOPIC.into(), ..Route::default() });
        let epoch = self.partitions.own(Start { route, number, offset, notes });
        self.tenures.insert(epoch, cluster.group.share(number).tenure);
        self.positions.insert(number, offset);
        cluster.commit(self.process, number, self.partitions.iter().next_back().unwrap().commit());
    }

    pub(super) fn released(&mut self, epochs: &[Epoch]) {
        if let Some(handover) = self.handover.as_mut().filter(|handover| handover.epochs == epochs) {
            handover.flush_by = Some(Instant::now() + FLUSH_TIMEOUT);
        }
    }

    pub(super) fn advance_handover(&mut self, cluster: &mut Cluster) {
        let Some(Handover { flush_by: Some(deadline), .. }) = self.handover else { return };
        let revoked = || self.partitions.iter().filter(|partition| partition.revoked);
        if deadline <= Instant::now() || revoked().all(Partition::is_flushed) {
            revoked().for_each(|partition| self.let_go(cluster, partition));
            self.partitions.remove_revoked();
            self.handover = None;
        }
    }

    pub(super) fn close(&mut self, cluster: &mut Cluster) {
        self.partitions.iter().for_each(|partition| self.let_go(cluster, partition));
        if cluster.fleet.processes[self.process].alive {
            cluster.group.leave(self.process, &mut cluster.rng);
        }
    }

    fn let_go(&self, cluster: &mut Cluster, partition: &Partition) {
        cluster.audit.note(format_args!("p{} lets partition {} go", self.process, partition.number));
        if !partition.is_flushed() {
            cluster.audit.reach(Rare::HandoverUnflushed);
            cluster.interrupt(self.process);
        }
        cluster.commit(self.process, partition.number, partition.last_commit());
        if cluster.fleet.processes[self.process].alive {
            cluster.group.share(partition.number).owner.take_if(|owner| *owner == self.process);
        }
    }
}
