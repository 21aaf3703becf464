//! Reads the simulated log a fetch at a time, so that writes and compaction get in between.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use steadfast::Order;
use steadfast::adapter::Epoch;

use super::cluster::{Cluster, GROUP, TOPIC};
use super::plan::Weather;
use super::rare::Rare;
use crate::state::entry::{Entry, Location};
use crate::state::notes::Starts;
use crate::state::output::Load;
use crate::state::partition::Start;
use crate::state::reading::{Held, Reading};
use crate::state::scan::Restored;
use crate::state::sweep::{Step, Sweep};

pub struct Restore {
    reading: Reading<'static>,
    partitions: Vec<i32>,
    /// Of the log partitions that have yet to be read to their end.
    positions: Starts,
    live_at_start: BTreeSet<(usize, Vec<u8>)>,
    /// The entries that it has read and seen no tombstone for, by their message and key.
    seen: BTreeSet<(usize, Vec<u8>)>,
}

impl Restore {
    pub fn start(cluster: &mut Cluster, order: Order, wanted: &[(Epoch, Start)]) -> Self {
        let log = &cluster.log;
        let Ok(reading) = Reading::new((TOPIC, GROUP), order, wanted, log.partitions(), |partitions| {
            Ok::<Held, Infallible>(partitions.into_iter().map(|partition| (partition, log.held(partition))).collect())
        });
        let positions: Starts =
            reading.positions().into_iter().map(|(partition, range)| (partition, range.start)).collect();
        let skips = positions.iter().any(|(&partition, &start)| start > log.held(partition).start);
        cluster.audit.reach_if(skips, Rare::RestoreSkipsByNotes);
        let partitions = wanted.iter().map(|(_, start)| start.number).collect();
        let live_at_start = log.live.iter().filter(|(_, entry)| !entry.late).map(|(name, _)| name.clone()).collect();
        Self { reading, partitions, positions, live_at_start, seen: BTreeSet::new() }
    }

    /// Says whether it has come to the end.
    pub fn fetch(&mut self, cluster: &mut Cluster) -> bool {
        if cluster.plan.settings.weather == Weather::Storm && cluster.goes_wrong() {
            self.repeat_a_put(cluster);
        }
        let compacted = cluster.maybe_compact();
        cluster.audit.reach_if(compacted && !self.seen.is_empty(), Rare::CompactedUnderARestore);
        self.positions.retain(|&log_partition, position| {
            (0..cluster.network.fetch).all(|_| {
                let Some((offset, record)) = cluster.log.fetch(log_partition, *position) else { return false };
                self.reading.read(Location { log_partition, offset }, &record.key, record.value.as_deref());
                *position = offset + 1;
                let is_wanted = |&it: &usize| self.partitions.contains(&cluster.audit.fates[it].arrival.partition);
                match (record.message.filter(is_wanted), &record.value) {
                    (Some(message), Some(_)) => drop(self.seen.insert((message, record.key.clone()))),
                    (Some(message), None) => drop(self.seen.remove(&(message, record.key.clone()))),
                    (None, _) => {}
                }
                true
            })
        });
        self.positions.is_empty()
    }

    /// A former owner's resend arrives, and lets compaction remove the record that this reading was coming to.
    fn repeat_a_put(&self, cluster: &mut Cluster) {
        let unread = cluster.log.live.iter().filter(|((message, _), entry)| {
            self.partitions.contains(&cluster.audit.fates[*message].arrival.partition)
                && self.positions.get(&entry.at.log_partition).is_some_and(|&position| position <= entry.at.offset)
        });
        for name in unread.map(|(name, _)| name.clone()).take(2).collect::<Vec<_>>() {
            cluster.log.rewrite(&name);
            cluster.audit.excuse(name.0, Rare::RewrittenUnderARestore);
        }
    }

    pub fn finish(self, cluster: &mut Cluster) -> Vec<(Epoch, Restored)> {
        // Kafka promises a reader the tombstones only if it reaches the end within `delete.retention.ms`.
        for (message, _) in self.seen.iter().filter(|entry| !cluster.log.live.contains_key(entry)) {
            cluster.audit.excuse(*message, Rare::TombstoneMissedByARestore);
        }
        for name in self.live_at_start.iter().filter(|name| cluster.log.live.contains_key(name)) {
            let is_wanted = self.partitions.contains(&cluster.audit.fates[name.0].arrival.partition);
            let found = !is_wanted || self.seen.contains(name);
            cluster.audit.ensure(found, format_args!("a restore missed the entry of m{}", name.0));
        }
        let source = self.reading.with_entries().map(|number| (number, 0..cluster.source_end(number))).collect();
        let restored: Vec<_> = self.reading.finish(&source).map(Result::unwrap).collect();
        for (_, Restored { passed, ahead, .. }) in &restored {
            let is_in = |bit| passed.iter().chain(ahead).any(|stub| stub.ticket & 1 == bit);
            cluster.audit.reach_if(is_in(0) && is_in(1), Rare::EntriesInTwoLogPartitions);
            cluster.audit.reach_if(!ahead.is_empty(), Rare::EntryAheadOfTheCommit);
        }
        restored
    }
}

/// For each log partition: its sweep, and where its reader is.
#[derive(Default)]
pub struct Loader(BTreeMap<i32, (Sweep, Option<i64>)>);

impl Loader {
    pub fn request(&mut self, load: Load) {
        self.0.entry(load.at.log_partition).or_default().0.want(load);
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    pub fn fetch(&mut self, cluster: &mut Cluster) -> Vec<(Load, Option<Entry>)> {
        let mut found = Vec::new();
        for (&partition, (sweep, position)) in &mut self.0 {
            cluster.maybe_compact();
            if cluster.goes_wrong() {
                *position = None;
                found.extend(sweep.restart(cluster.log.held(partition).end).map(|load| (load, None)));
                continue;
            }
            for _ in 0..cluster.network.fetch {
                let step = sweep.step();
                cluster.audit.reach_if(matches!(step, Some(Step::Seek(_))), Rare::LoadSeeks);
                match step {
                    Some(Step::Start(offset) | Step::Seek(offset)) => *position = Some(offset),
                    Some(Step::Stop) => *position = None,
                    None => {}
                }
                let Some((offset, record)) = position.and_then(|from| cluster.log.fetch(partition, from)) else {
                    break;
                };
                *position = Some(offset + 1);
                for load in sweep.reach(offset, 100_000) {
                    let entry = load.entry_in(offset, Some(&record.key), record.value.as_deref(), GROUP);
                    found.push((load, entry));
                }
            }
        }
        self.0.retain(|_, (sweep, _)| !sweep.is_done());
        found
    }
}
