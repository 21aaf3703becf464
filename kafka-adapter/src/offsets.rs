//! Asking the cluster for offsets, many partitions at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{Offset, TopicPartitionList};

use crate::topology::TIMEOUT;

pub(crate) fn list<'a>(partitions: impl IntoIterator<Item = (&'a str, i32)>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (topic, partition) in partitions {
        list.add_partition(topic, partition);
    }
    list
}

/// The offsets that each of these partitions holds. One without a leader is left out.
pub(crate) fn held(
    consumer: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    partitions: impl IntoIterator<Item = i32>,
) -> KafkaResult<BTreeMap<i32, Range<i64>>> {
    let mut partitions: BTreeSet<i32> = partitions.into_iter().collect();
    if !partitions.is_empty() {
        // It would fail the question for all of them.
        let metadata = consumer.fetch_metadata(Some(topic), TIMEOUT)?;
        let all = metadata.topics().iter().flat_map(|topic| topic.partitions());
        let led: BTreeSet<i32> =
            all.filter(|partition| partition.leader() >= 0).map(|partition| partition.id()).collect();
        partitions = &partitions & &led;
    }
    if partitions.is_empty() {
        return Ok(BTreeMap::new());
    }
    let edge = |which| {
        let mut list = list(partitions.iter().map(|&partition| (topic, partition)));
        // Kafka reads these two as timestamps that mean the start and the end.
        list.set_all_offsets(which)?;
        let found = consumer.offsets_for_times(list, TIMEOUT)?;
        let offset = |element: &TopicPartitionListElem<'_>| match element.offset() {
            Offset::Offset(offset) => element.error().map(|()| (element.partition(), offset)),
            _ => element.error().and(Err(KafkaError::OffsetFetch(RDKafkaErrorCode::OffsetNotAvailable))),
        };
        found.elements().iter().map(offset).collect::<KafkaResult<BTreeMap<_, _>>>()
    };
    let (lows, highs) = (edge(Offset::Beginning)?, edge(Offset::End)?);
    Ok(lows.into_iter().zip(highs.into_values()).map(|((partition, low), high)| (partition, low..high)).collect())
}

/// The group's offset and metadata for each of these partitions that has one.
pub(crate) fn committed(
    consumer: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    partitions: impl IntoIterator<Item = i32>,
) -> KafkaResult<BTreeMap<i32, (i64, Vec<u8>)>> {
    let list = consumer.committed_offsets(list(partitions.into_iter().map(|partition| (topic, partition))), TIMEOUT)?;
    let mut found = BTreeMap::new();
    for (element, metadata) in list.elements().iter().zip(metadata(&list)) {
        element.error()?;
        if let Offset::Offset(offset) = element.offset() {
            found.insert(element.partition(), (offset, metadata));
        }
    }
    Ok(found)
}

/// rdkafka's safe accessor panics on metadata that is not UTF-8.
#[allow(unsafe_code)]
fn metadata(list: &TopicPartitionList) -> impl Iterator<Item = Vec<u8>> {
    (0..list.count()).map(|index| {
        // SAFETY: the list owns `count` elements, and each owns its metadata, which is null or `metadata_size` bytes.
        unsafe {
            let element = &*(*list.ptr()).elems.add(index);
            if element.metadata.is_null() {
                return Vec::new();
            }
            std::slice::from_raw_parts(element.metadata.cast::<u8>(), element.metadata_size).to_vec()
        }
    })
}
