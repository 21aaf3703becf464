//! Finding where newly assigned partitions start.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaError;

use super::Driver;
use crate::settings::Route;
use crate::state::notes::Notes;
use crate::state::partition::{Commit, Start};
use crate::topology::{self, Problem};
use crate::{offsets, topic_ids};

impl Driver {
    pub(super) fn starts(&self, partitions: &[(String, i32)]) -> Result<Vec<Start>, Problem> {
        let mut by_topic = BTreeMap::<&str, Vec<i32>>::new();
        partitions.iter().for_each(|(topic, number)| by_topic.entry(topic).or_default().push(*number));
        let mut starts = Vec::new();
        for (topic, numbers) in by_topic {
            let Some(route) = &self.plan.route(topic) else { continue };
            match self.starts_in(route, &numbers) {
                // The group is about to take it away again.
                Err(_) if matches!(topology::shape(self.group.consumer.client(), topic), Ok(None)) => {
                    let start =
                        |&number| Start { route: Arc::clone(route), number, offset: 0, notes: Notes::default() };
                    starts.extend(numbers.iter().map(start));
                }
                found => starts.extend(found?),
            }
        }
        Ok(starts)
    }

    fn starts_in(&self, route: &Arc<Route>, numbers: &[i32]) -> Result<Vec<Start>, Problem> {
        let (consumer, topic, log) = (&self.group.consumer, &route.source, self.group.log_name(route));
        let topic_id = topic_ids::look_up(consumer.client(), [&**topic]).remove(topic);
        let mut committed = offsets::committed(consumer, topic, numbers.iter().copied())?;
        if committed.len() < numbers.len() && route.starts_at_end {
            committed = self.start_at_end(route)?;
        }
        let held = offsets::held(consumer, topic, numbers.iter().copied().filter(|it| !committed.contains_key(it)))?;
        let mut ignored = 0;
        let start = |&number: &i32| {
            // Without a leader its start is unknown, and an offset before that leads there.
            let earliest = || (held.get(&number).map_or(0, |held| held.start), Vec::new());
            let (offset, metadata) = committed.remove(&number).unwrap_or_else(earliest);
            let notes = Notes::decode(&metadata, &log, number);
            ignored += usize::from(notes.is_none() && !metadata.is_empty());
            let notes = notes.unwrap_or_default();
            let topic_id = topic_id.unwrap_or(notes.topic_id);
            // The last owner went on committing after the topic was recreated.
            let offset = if [0, topic_id].contains(&notes.topic_id) { offset } else { 0 };
            Start { route: Arc::clone(route), number, offset, notes: Notes { topic_id, ..notes } }
        };
        let starts = numbers.iter().map(start).collect();
        if ignored > 0 {
            tracing::warn!(
                consumer = self.link.consumer,
                topic,
                partitions = ignored,
                "replacing commit metadata that is damaged or not this version's; the offsets are kept"
            );
        }
        Ok(starts)
    }

    /// If Steadfast is new to a topic, commits the end of each partition that has no offset. So neither a restart
    /// before the first record, nor a partition that is added later, skips anything.
    fn start_at_end(&self, route: &Route) -> Result<BTreeMap<i32, (i64, Vec<u8>)>, Problem> {
        let (consumer, topic, log) = (&self.group.consumer, &route.source, self.group.log_name(route));
        let all = 0..topology::shape(consumer.client(), topic)?.ok_or(Problem::Settling)?.partitions;
        let mut committed = offsets::committed(consumer, topic, all.clone())?;
        if committed.iter().any(|(&number, (_, metadata))| Notes::decode(metadata, &log, number).is_some()) {
            return Ok(committed);
        }
        let held = offsets::held(consumer, topic, all.clone().filter(|number| !committed.contains_key(number)))?;
        if held.len() + committed.len() < all.len() {
            return Err(Problem::Passing(format!("a partition of {topic} has no leader")));
        }
        let ends =
            held.iter().map(|(&number, held)| (route, number, Commit { offset: held.end, notes: Notes::default() }));
        match self.group.commit(ends, CommitMode::Sync) {
            // The assignment is void, and must be answered before the member can rejoin.
            Err(KafkaError::ConsumerCommit(code)) if crate::group::is_fenced(code) => {}
            result => result?,
        }
        committed.extend(held.into_iter().map(|(number, held)| (number, (held.end, Vec::new()))));
        Ok(committed)
    }
}
