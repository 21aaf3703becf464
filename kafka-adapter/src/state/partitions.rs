//! The partitions that a member owns, and the engine's commands for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use steadfast::adapter::{Command, Epoch, Event, RetryState};

use super::entry::{Entry, Location};
use super::output::{Load, Output, Purpose, Write};
use super::partition::{Mode, Partition, Start};
use super::scan::Restored;
use crate::record::{Content, KafkaRecord};

pub(crate) struct Partitions {
    pub output: Output,
    /// In the order of their epochs.
    owned: Vec<Partition>,
    /// Where the last record's partition was found. Records come in runs from one.
    last_read: usize,
    epochs: Epoch,
    mode: Mode,
    flush_wanted: bool,
    seeds: fastrand::Rng,
}

/// The engine has let go, and the last writes are queued. Commit once they are flushed.
pub(crate) enum LetGo {
    Of(Vec<Epoch>),
    OfAll,
}

fn find(owned: &mut [Partition], epoch: Epoch) -> Option<&mut Partition> {
    let index = owned.binary_search_by_key(&epoch, |partition| partition.epoch).ok()?;
    owned.get_mut(index)
}

impl Partitions {
    pub fn new(mode: Mode, seed: u64) -> Self {
        let (output, seeds) = (Output::default(), fastrand::Rng::with_seed(seed));
        Self { output, owned: Vec::new(), last_read: 0, epochs: 0, mode, flush_wanted: false, seeds }
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Partition> {
        self.owned.iter()
    }

    /// Says of a partition whether to fetch its records.
    pub fn wanted(&self) -> impl Fn(&Partition) -> bool + Copy + use<> {
        // A pause would be for nothing if there were no other partition to read.
        let shares = self.owned.len() > 1;
        move |partition| partition.wants_records() && !(shares && partition.crowded)
    }

    pub(super) fn held_tombstones(&self) -> usize {
        self.owned.iter().map(Partition::held_tombstones).sum()
    }

    /// Nothing of it runs until it is restored.
    pub fn own(&mut self, start: Start) -> Epoch {
        self.epochs += 1;
        self.owned.push(Partition::new(start, self.epochs, self.mode));
        self.epochs
    }

    pub fn restore(&mut self, epoch: Epoch, restored: Restored) {
        if let Some(partition) = find(&mut self.owned, epoch).filter(|partition| partition.is_restoring()) {
            partition.restore(restored, self.seeds.u64(..), &mut self.output);
        }
    }

    /// Takes a source record, and returns its partition.
    pub fn read(&mut self, topic: &str, number: i32, content: Content) -> Option<&Partition> {
        let matches = |partition: &Partition| partition.number == number && partition.route.source == topic;
        if !self.owned.get(self.last_read).is_some_and(matches) {
            self.last_read = self.owned.iter().position(matches)?;
        }
        let partition = &mut self.owned[self.last_read];
        partition.read(content, &mut self.output);
        Some(partition)
    }

    /// Asks the engine to let go of these epochs.
    pub fn revoke(&mut self, epochs: Vec<Epoch>) {
        self.owned.iter_mut().filter(|it| epochs.contains(&it.epoch)).for_each(|partition| partition.revoked = true);
        self.output.discard(&epochs);
        self.output.events.push(Event::Revoked(epochs));
    }

    /// Drops the partitions that have been handed over.
    pub fn remove_revoked(&mut self) {
        self.owned.retain(|partition| !partition.revoked);
    }

    /// Drops these epochs, whatever they have in progress.
    pub fn lose(&mut self, epochs: Vec<Epoch>) {
        self.owned.retain(|partition| !epochs.contains(&partition.epoch));
        self.output.discard(&epochs);
        self.output.events.push(Event::Lost(epochs));
    }

    pub fn obey(&mut self, command: Command<Arc<KafkaRecord>>, now: SystemTime) -> Option<LetGo> {
        let (owned, output) = (&mut self.owned, &mut self.output);
        match command {
            Command::Ack(record) => find(owned, record.epoch)?.finish(record, output),
            Command::Checkpoint(receipt, record, waiting) => {
                find(owned, record.epoch)?.put(record, RetryState::new(waiting, now), Some(receipt), output);
            }
            Command::DeadLetter(id, record, letter) => {
                find(owned, record.epoch)?.dead_letter(id, record, letter, output)
            }
            Command::Parked(record) => find(owned, record.epoch)?.parked(record, output),
            Command::Load(id, epoch, ticket) => {
                let Partition { route, number, .. } = find(owned, epoch)?;
                let at = Location::of_ticket(ticket, *number);
                output.loads.push(Load { id, epoch, route: Arc::clone(route), at });
            }
            Command::Flush => self.flush_wanted = true,
            Command::Pause(epoch) => find(owned, epoch)?.crowded = true,
            Command::Resume(epoch) => find(owned, epoch)?.crowded = false,
            Command::Survived => owned.iter_mut().for_each(Partition::forget_crashes),
            Command::Released(epochs) => {
                owned.iter_mut().filter(|it| epochs.contains(&it.epoch)).for_each(|it| it.hand_over(output));
                return Some(LetGo::Of(epochs));
            }
            Command::Close => {
                owned.iter_mut().for_each(|partition| partition.hand_over(output));
                return Some(LetGo::OfAll);
            }
            // Messages wait in the engine.
            Command::Requeue(..) | Command::SetAside(..) => {}
        }
        None
    }

    /// Whether a write that has not been stored still matters. If not, it is written off.
    pub(super) fn still_wants(&mut self, write: &Write) -> bool {
        // A tombstone is true whoever owns the partition, and a gap in them would break a key's order.
        let is_tombstone = matches!(write.purpose, Purpose::Tombstone { .. });
        find(&mut self.owned, write.record.epoch).map_or(is_tombstone, |partition| partition.still_wants(write))
    }

    /// The broker has stored a write at this offset.
    pub(super) fn confirm(&mut self, write: Write, offset: i64) {
        if let Some(partition) = find(&mut self.owned, write.record.epoch) {
            partition.confirm(write, offset, &mut self.output);
        }
    }

    /// `commit` must wait for the broker's answer. If it fails, a killer may cost a few more crashes.
    pub fn commit_past_killers(&mut self, mut commit: impl FnMut(&Partition)) {
        self.owned.iter_mut().for_each(|partition| partition.commit_past_killers(&mut commit, &mut self.output));
    }

    /// Owns anew the partitions of topics that were recreated. Returns their old epochs, and where to read from.
    pub fn follow_topic_ids(&mut self, ids: &BTreeMap<String, u64>) -> Vec<(Epoch, Start)> {
        let mut recreated = Vec::new();
        for partition in self.owned.iter_mut().filter(|partition| !partition.revoked) {
            if ids.get(&partition.route.source).is_some_and(|&id| partition.follow_topic_id(id)) {
                recreated.push((partition.epoch, Start { offset: 0, ..partition.start() }));
            }
        }
        if !recreated.is_empty() {
            self.lose(recreated.iter().map(|&(epoch, _)| epoch).collect());
        }
        for (_, start) in &recreated {
            self.own(start.clone());
        }
        recreated
    }

    pub fn answer_flush(&mut self) {
        if self.flush_wanted && self.owned.iter().all(Partition::is_log_flushed) {
            self.flush_wanted = false;
            self.output.events.push(Event::Flushed);
        }
    }

    /// Takes what a load found. If that is not its entry, a former owner's late write has moved it, and only a new
    /// reading of the log can tell where. The partition is then owned anew, and must be read again from the start
    /// that this returns.
    pub fn loaded(&mut self, load: Load, entry: Option<Entry>) -> Option<Start> {
        let partition = find(&mut self.owned, load.epoch).filter(|partition| !partition.revoked)?;
        if let Some(entry) = entry.filter(|entry| entry.key.partition == partition.number) {
            partition.loaded(load.id, load.at, entry, &mut self.output);
            return None;
        }
        let start = partition.start();
        self.lose(vec![load.epoch]);
        self.own(start.clone());
        Some(start)
    }
}
