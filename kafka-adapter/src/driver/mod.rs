//! The adapter's thread: one loop that reads records, carries out commands and commits.

mod assignment;
mod intake;

use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use assignment::{Handover, Owned};
use rdkafka::consumer::CommitMode;
use steadfast::Error;
use steadfast::adapter::{Command, Epoch, Event, Link, RetryState};

use crate::group::Group;
use crate::partition::{Output, Partition, Purpose};
use crate::record::KafkaRecord;
use crate::restore::Restore;
use crate::settings::Plan;
use crate::writer::Writer;

/// Acks do not wake the thread; they are collected at least this often.
const TICK: Duration = Duration::from_millis(100);
const COMMIT_INTERVAL: Duration = Duration::from_millis(200);
/// A commit in the background fails silently, so it is repeated this often.
const RECOMMIT_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Driver {
    plan: Arc<Plan>,
    link: Link<KafkaRecord>,
    waker: Waker,
    /// In the order of their epochs.
    owned: Vec<Owned>,
    epochs: Epoch,
    output: Output,
    events: Vec<Event<Arc<KafkaRecord>>>,
    restore: Option<Restore>,
    handover: Option<Handover>,
    /// Its partitions were taken away, and it has not rejoined.
    evicted: bool,
    /// When to give up on the last writes, once the engine has closed.
    close_by: Option<Instant>,
    /// Since when records could not be taken.
    blocked_since: Option<Instant>,
    /// Asks the cluster whether it is back.
    ping: Option<JoinHandle<()>>,
    next_commit: Instant,
    next_recommit: Instant,
    // Dropped before the writer, so that leaving the group does not wait for it.
    group: Arc<Group>,
    writer: Writer,
}

fn find(owned: &mut [Owned], epoch: Epoch) -> Option<&mut Partition> {
    let index = owned.binary_search_by_key(&epoch, |owned| owned.partition.epoch).ok()?;
    Some(&mut owned[index].partition)
}

impl Driver {
    pub fn new(plan: Arc<Plan>, link: Link<KafkaRecord>, waker: Waker, group: Arc<Group>, writer: Writer) -> Self {
        Self {
            plan,
            link,
            waker,
            owned: Vec::new(),
            epochs: 0,
            output: Output::default(),
            events: Vec::new(),
            restore: None,
            handover: None,
            evicted: false,
            close_by: None,
            blocked_since: None,
            ping: None,
            next_commit: Instant::now(),
            next_recommit: Instant::now(),
            group,
            writer,
        }
    }

    pub fn run(&mut self) -> Result<(), Error> {
        let mut commands = Vec::new();
        while !self.link.is_abandoned() {
            let flow = self.link.exchange(&self.waker, &mut self.events, &mut commands);
            let now = Instant::now();
            commands.drain(..).for_each(|command| self.obey(now, command));
            self.write(now)?;
            self.advance_restore()?;
            self.advance_handover(now)?;
            if let Some(deadline) = self.close_by {
                if deadline <= now || self.owned.iter().all(|owned| owned.partition.is_flushed()) {
                    return self.close();
                }
            } else {
                self.take_records(now, flow)?;
                self.commit(now);
            }
            if self.events.is_empty() {
                thread::park_timeout(TICK);
            }
        }
        Ok(())
    }

    fn obey(&mut self, now: Instant, command: Command<Arc<KafkaRecord>>) {
        let (owned, output) = (&mut self.owned, &mut self.output);
        match command {
            Command::Ack(record) => {
                if let Some(partition) = find(owned, record.epoch) {
                    partition.finish(record, output);
                }
            }
            Command::Checkpoint(record, waiting) | Command::Requeue(_, record, waiting) => {
                if let Some(partition) = find(owned, record.epoch) {
                    partition.checkpoint(record, RetryState::new(waiting, SystemTime::now()), output);
                }
            }
            Command::DeadLetter(id, record, cause) => {
                if let Some(partition) = find(owned, record.epoch) {
                    partition.dead_letter(id, record, cause, output);
                }
            }
            Command::Released(epochs) => self.released(now, &epochs),
            Command::Close => self.begin_close(now),
        }
    }

    fn write(&mut self, now: Instant) -> Result<(), Error> {
        for write in self.writer.confirmed(now)? {
            let stored = find(&mut self.owned, write.record.epoch).and_then(|it| it.confirm(write, &mut self.output));
            self.events.extend(stored.map(Event::Stored));
        }
        self.writer.send(now, &mut self.output.writes, |write| {
            // A tombstone is true whoever owns the partition, and a gap in them would break a key's order.
            let is_tombstone = matches!(write.purpose, Purpose::Tombstone { .. });
            find(&mut self.owned, write.record.epoch).map_or(is_tombstone, |partition| partition.still_wants(write))
        });
        Ok(())
    }

    fn commit(&mut self, now: Instant) {
        if now < self.next_commit {
            return;
        }
        self.next_commit = now + COMMIT_INTERVAL;
        let mut moved = now >= self.next_recommit;
        for owned in &mut self.owned {
            moved |= std::mem::replace(&mut owned.committed, owned.partition.position()) != owned.committed;
        }
        if moved {
            self.next_recommit = now + RECOMMIT_INTERVAL;
            if let Err(error) = self.group.commit(self.owned.iter().map(|owned| &owned.partition), CommitMode::Async) {
                tracing::debug!(consumer = self.link.consumer, %error, "skipped a commit");
            }
        }
    }
}
