//! Reading the source, and pausing it.

use std::time::Duration;

use steadfast::adapter::{Flow, Intake};
use tokio::time::Instant;

use super::Member;
use crate::simulation::cluster::{Cluster, TOPIC};
use crate::simulation::ms;
use crate::simulation::rare::Rare;
use crate::state::partition::Partition;

/// Without room, one record is taken this often, until this many have gathered.
const TRICKLE: Duration = ms(250);
const MOST_HELD: usize = 8;

impl Member {
    pub(super) fn take_records(&mut self, cluster: &mut Cluster, mut flow: Flow) {
        let (now, wall, is_wanted) = (Instant::now(), cluster.wall_clock(), self.partitions.wanted());
        if self.is_congested() {
            flow.messages = 0;
        }
        self.partitions.output.deliver(&mut flow, wall);
        let has_room = flow.has_room() && !self.partitions.iter().all(Partition::is_restoring);
        if has_room {
            self.paused.retain(|&epoch| !self.partitions.iter().any(|it| it.epoch == epoch && is_wanted(it)));
        } else if now < self.last_poll + TRICKLE {
            return;
        } else if flow.intake == Intake::Paused || self.partitions.output.backlog().0 >= MOST_HELD {
            self.paused.extend(self.partitions.iter().map(|partition| partition.epoch));
        }
        self.last_poll = now;
        self.follow_the_group(cluster);
        while let Some(number) = self.choose_partition(cluster) {
            let source = &cluster.source[number as usize];
            let content = source[source.partition_point(|it| it.offset < self.positions[&number])].clone();
            // librdkafka can repeat a record.
            self.positions.insert(number, content.offset + i64::from(!cluster.goes_wrong()));
            if let Some(partition) = self.partitions.read(TOPIC, number, content).filter(|it| !is_wanted(it)) {
                cluster.audit.reach_if(partition.crowded, Rare::PartitionPaused);
                self.paused.insert(partition.epoch);
            }
            self.partitions.output.deliver(&mut flow, wall);
            if !has_room || !flow.has_room() {
                return;
            }
        }
    }

    fn choose_partition(&self, cluster: &mut Cluster) -> Option<i32> {
        let fetching = self.partitions.iter().filter(|it| !self.paused.contains(&it.epoch)).map(|it| it.number);
        let behind: Vec<_> = fetching.filter(|&number| self.positions[&number] < cluster.source_end(number)).collect();
        cluster.rng.choice(behind)
    }
}
