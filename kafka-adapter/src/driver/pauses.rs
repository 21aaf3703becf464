use foldhash::HashSet;
use rdkafka::error::KafkaResult;
use steadfast::adapter::Epoch;

use crate::group::Group;
use crate::state::partition::{Partition, Start};
use crate::state::partitions::Partitions;

/// The partitions that librdkafka has been told not to fetch.
#[derive(Default)]
pub(super) struct Pauses(HashSet<Epoch>);

impl Pauses {
    pub fn pause<'a>(&mut self, group: &Group, partitions: impl IntoIterator<Item = &'a Partition>) -> KafkaResult<()> {
        let fetching = partitions.into_iter().filter(|partition| !partition.revoked && self.0.insert(partition.epoch));
        group.pause(&fetching.collect::<Vec<_>>())
    }

    pub fn resume(&mut self, group: &Group, of: &Partitions, wanted: impl Fn(&Partition) -> bool) -> KafkaResult<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        group.resume(
            &of.iter().filter(|partition| wanted(partition) && self.0.remove(&partition.epoch)).collect::<Vec<_>>(),
        )
    }

    /// librdkafka would remember a pause until the partition came back.
    pub fn end(&mut self, group: &Group, of: &Partitions, epochs: &[Epoch]) -> KafkaResult<()> {
        self.resume(group, of, |partition| epochs.contains(&partition.epoch))
    }

    /// Reads a partition again from `start`, now that its old epoch has ended.
    pub fn restart(&mut self, group: &Group, ended: Epoch, start: &Start) -> KafkaResult<()> {
        self.0.remove(&ended);
        group.rewind(start)
    }
}
