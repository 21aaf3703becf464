//! One owned partition: merges its source records with its retry log, and knows what may be committed.

use std::collections::VecDeque;
use std::sync::Arc;

use steadfast::adapter::{Attempts, Epoch, Event, Id, Letter, Reason, Receipt, RetryState};

use super::entry::{Entry, Location};
use super::ledger::Ledger;
use super::notes::Notes;
use super::output::{Output, Pending, Purpose, Write};
use super::retry_log::RetryLog;
use super::scan::{Restored, Stub};
use crate::record::{Content, KafkaRecord};
use crate::settings::Route;

/// A partition as its new owner finds it.
#[derive(Clone)]
pub(crate) struct Start {
    pub route: Arc<Route>,
    pub number: i32,
    pub offset: i64,
    pub notes: Notes,
}

/// What to commit for a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Commit {
    pub offset: i64,
    pub notes: Notes,
}

/// How the retry log is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Log,
    /// Entries are finished, and none is added.
    InPlace,
    /// The source is read only as far as entries need, to keep their order.
    Drain,
}

pub(crate) struct Partition {
    pub route: Arc<Route>,
    pub number: i32,
    pub epoch: Epoch,
    /// It is being handed over, and delivers nothing more.
    pub revoked: bool,
    /// The engine has too many of its messages.
    pub crowded: bool,
    mode: Mode,
    ledger: Ledger<Arc<KafkaRecord>>,
    inherited: Notes,
    /// Source records that came before the log was read. `None` once it has been.
    early: Option<Vec<Content>>,
    log: Option<RetryLog>,
    ahead: VecDeque<Stub>,
    /// The offset, timestamp and payload length of the last source record.
    last_read: Option<(i64, Option<i64>, Option<usize>)>,
    /// The source has gone back to an earlier offset since its topic's id was last checked.
    went_back: bool,
    serials: u64,
    dead_letters: usize,
    /// The dead letters of records that kill the process, which wait for a commit to pass them. Otherwise the next
    /// killer's crash would bring them back from the source with a clean record.
    killers: Vec<Write>,
}

impl Partition {
    pub(super) fn new(Start { route, number, offset, notes }: Start, epoch: Epoch, mode: Mode) -> Self {
        Self {
            route,
            number,
            epoch,
            revoked: false,
            crowded: false,
            mode,
            ledger: Ledger::new(offset),
            inherited: notes,
            early: Some(Vec::new()),
            log: None,
            ahead: VecDeque::new(),
            last_read: None,
            went_back: false,
            serials: 0,
            dead_letters: 0,
            killers: Vec::new(),
        }
    }

    /// Where another owner would begin if this one let go now.
    pub fn start(&self) -> Start {
        let Commit { offset, notes } = self.last_commit();
        Start { route: Arc::clone(&self.route), number: self.number, offset, notes }
    }

    /// The commit of an owner that may yet die.
    pub fn commit(&self) -> Commit {
        let mut commit = self.last_commit();
        commit.notes.crashes = commit.notes.crashes.saturating_add(1);
        commit
    }

    /// The commit of one that lets go.
    pub fn last_commit(&self) -> Commit {
        let starts = self.log.as_ref().map_or_else(|| self.inherited.starts.clone(), RetryLog::starts);
        Commit { offset: self.ledger.position(), notes: Notes { starts, ..self.inherited } }
    }

    pub fn is_restoring(&self) -> bool {
        self.early.is_some() && !self.revoked
    }

    pub fn wants_records(&self) -> bool {
        self.early.is_none() && !self.revoked && (self.mode != Mode::Drain || !self.ahead.is_empty())
    }

    pub fn next_offset(&self) -> Option<i64> {
        self.last_read.map(|(offset, ..)| offset.saturating_add(1))
    }

    pub fn is_log_flushed(&self) -> bool {
        self.log.as_ref().is_none_or(RetryLog::is_flushed)
    }

    pub fn is_flushed(&self) -> bool {
        self.is_log_flushed() && self.dead_letters == 0
    }

    /// Whether nothing of it is unfinished, here or in the log.
    pub fn is_drained(&self) -> bool {
        self.early.is_none() && self.ledger.is_empty() && self.log.as_ref().is_none_or(RetryLog::is_empty)
    }

    pub(super) fn held_tombstones(&self) -> usize {
        self.log.as_ref().map_or(0, RetryLog::held_tombstones)
    }

    pub(super) fn restore(&mut self, Restored { home, passed, ahead }: Restored, seed: u64, output: &mut Output) {
        let live = passed.iter().chain(&ahead).map(|stub| Location::of_ticket(stub.ticket, self.number));
        self.log = home.map(|(home, end)| RetryLog::new(home, end, live, seed));
        if self.mode == Mode::InPlace || self.log.is_none() {
            // No call can be marked.
            self.inherited.crashes = 0;
        } else if self.inherited.crashes > 0 {
            output.events.push(Event::Crashes(self.inherited.crashes));
        }
        output.pending.push_back(Pending::Entries(self.epoch, passed));
        self.ahead = ahead;
        self.early.take().into_iter().flatten().for_each(|content| self.merge(content, output));
    }

    pub(super) fn forget_crashes(&mut self) {
        if self.early.is_none() {
            self.inherited.crashes = 0;
        }
    }

    /// Takes the id that its topic has now. Says whether that is a new topic, which has not been read from its start.
    pub(super) fn follow_topic_id(&mut self, id: u64) -> bool {
        let known = std::mem::replace(&mut self.inherited.topic_id, id);
        !std::mem::take(&mut self.went_back) && known != 0 && known != id
    }

    pub(super) fn read(&mut self, content: Content, output: &mut Output) {
        self.went_back |= self.last_read.is_some_and(|(last, ..)| content.offset < last);
        // librdkafka can repeat the record that was being polled as it paused for a rebalance.
        let mark = Some((content.offset, content.timestamp, content.payload.as_ref().map(Vec::len)));
        if self.revoked || (std::mem::replace(&mut self.last_read, mark) == mark && content.timestamp.is_some()) {
            return;
        }
        match &mut self.early {
            Some(early) => early.push(content),
            None => self.merge(content, output),
        }
    }

    /// Delivers a source record, after any entries that come before it. Its own entry takes its place.
    fn merge(&mut self, content: Content, output: &mut Output) {
        if !self.wants_records() {
            return;
        }
        if self.ahead.front().is_some_and(|stub| stub.offset <= content.offset) {
            let count = self.ahead.partition_point(|stub| stub.offset <= content.offset);
            let stubs: VecDeque<Stub> = self.ahead.drain(..count).collect();
            // After a topic is recreated, the same offset is another record.
            let has_twin =
                stubs.iter().any(|stub| stub.offset == content.offset && stub.fingerprint == content.fingerprint());
            output.pending.push_back(Pending::Entries(self.epoch, stubs));
            if has_twin {
                return self.ledger.pass(content.offset);
            }
        }
        let record = self.adopt(content, output);
        self.ledger.read(record.place(), Arc::clone(&record));
        output.pending.push_back(Pending::Record(record));
    }

    fn adopt(&mut self, content: Content, output: &mut Output) -> Arc<KafkaRecord> {
        self.serials += 1;
        let (route, partition, epoch, serial) = (Arc::clone(&self.route), self.number, self.epoch, self.serials);
        output.spares.share(KafkaRecord { route, partition, epoch, serial, content })
    }

    pub(super) fn loaded(&mut self, id: Id, at: Location, Entry { key, state, content }: Entry, output: &mut Output) {
        let record = self.adopt(content, output);
        self.log.iter_mut().for_each(|log| log.loaded(&record, at, key.unique));
        output.events.push(Event::Loaded(id, record, state.attempts));
    }

    pub(super) fn parked(&mut self, record: Arc<KafkaRecord>, output: &mut Output) {
        self.log.iter_mut().for_each(|log| log.parked(&record));
        output.spares.keep(record);
    }

    pub(super) fn finish(&mut self, record: Arc<KafkaRecord>, output: &mut Output) {
        if let Some(log) = self.log.as_mut().filter(|log| log.has(&record)) {
            // Were its successor committed first, a crash would replay this record alone, out of order.
            log.end(&record, self.ledger.set_barrier(), output);
        }
        self.ledger.finish(record.place());
        output.spares.keep(record);
    }

    pub(super) fn put(
        &mut self,
        record: Arc<KafkaRecord>,
        state: RetryState,
        receipt: Option<Receipt>,
        output: &mut Output,
    ) {
        if let Some(log) = self.log.as_mut().filter(|log| self.mode != Mode::InPlace || log.has(&record)) {
            log.put(record, state, receipt, output);
        }
    }

    pub(super) fn dead_letter(&mut self, id: Id, record: Arc<KafkaRecord>, letter: Letter, output: &mut Output) {
        self.dead_letters += 1;
        let (is_killer, offset) = (letter.cause.reason == Reason::Crash, record.content.offset);
        let write = Write { record, purpose: Purpose::DeadLetter { id, letter } };
        match self.log.as_mut().filter(|_| is_killer && self.mode != Mode::InPlace) {
            Some(log) => {
                log.put_missing(self.ledger.open_below(offset), output);
                self.killers.push(write);
            }
            None => output.writes.push_back(write),
        }
    }

    pub(super) fn commit_past_killers(&mut self, commit: impl FnOnce(&Self), output: &mut Output) {
        if !self.killers.is_empty() && self.killers.iter().all(|it| self.ledger.passes(it.record.content.offset)) {
            commit(self);
            output.writes.extend(self.killers.drain(..));
        }
    }

    /// Stores what is unfinished below a finished record, so that a plain offset makes the next owner repeat nothing.
    pub(super) fn hand_over(&mut self, output: &mut Output) {
        if let Some(log) = self.log.as_mut().filter(|_| self.mode != Mode::InPlace) {
            log.put_missing(self.ledger.stragglers(), output);
        }
    }

    /// The broker has stored a write at this offset.
    pub(super) fn confirm(&mut self, Write { record, purpose }: Write, offset: i64, output: &mut Output) {
        match (purpose, &mut self.log) {
            (Purpose::Put { address, receipt, .. }, Some(log)) => {
                let at = Location { log_partition: address.log_partition, offset };
                log.confirm_put(&record, at);
                self.ledger.store(record.place());
                output.events.extend(receipt.map(|receipt| Event::Checkpointed(receipt, at.ticket())));
            }
            (Purpose::Tombstone { address, barrier }, Some(log)) => {
                log.confirm_tombstone(&record, Location { log_partition: address.log_partition, offset }, output);
                self.ledger.lift_barrier(barrier);
            }
            (Purpose::DeadLetter { id, letter }, _) => {
                self.dead_letters -= 1;
                if letter.holds_key {
                    // The engine stores the hold too, unless its grace has run out meanwhile.
                    self.put(record, RetryState { attempts: Attempts::holding_key(), due: 0 }, None, output);
                } else {
                    self.finish(record, output);
                }
                output.events.push(Event::Stored(id));
            }
            (_, None) => {}
        }
    }

    pub(super) fn still_wants(&mut self, write: &Write) -> bool {
        match (&write.purpose, &mut self.log) {
            (&Purpose::Put { version, .. }, Some(log)) => log.still_wants(&write.record, version),
            _ => true,
        }
    }
}
