//! All that outlives a process. Each write and commit is checked as it is stored.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use parking_lot::Mutex;
use steadfast::adapter::RetryState;
use steadfast::testing::{DeadLetter, TestMessage};
use steadfast::{Order, Reason};
use tokio::time::Instant;

use super::audit::{Audit, Fate, index_of};
use super::fleet::Fleet;
use super::group::Group;
use super::log::{LiveEntry, Log, LogRecord};
use super::plan::{Arrival, Behaviour, LENGTH, Network, Plan, Target};
use super::rare::Rare;
use super::{pick, secs};
use crate::record::{Content, RawHeader};
use crate::state::entry::Key;
use crate::state::notes::Notes;
use crate::state::partition::{Commit, Mode};
use crate::state::scan;

pub const TOPIC: &str = "orders";
pub const RETRY_TOPIC: &str = "orders.billing.retry";
pub const GROUP: &str = "billing";

pub type Shared = Arc<Mutex<Cluster>>;

pub struct Cluster {
    pub plan: Arc<Plan>,
    pub network: Network,
    pub rng: Rng,
    pub source: Vec<Vec<Content>>,
    pub log: Log,
    pub group: Group,
    pub fleet: Fleet,
    pub audit: Audit,
    /// The targets that take no writes, or refuse them, and until when.
    pub stalls: Vec<(Target, Instant)>,
    pub refusals: Vec<(Target, Instant)>,
}

/// A write on the wire.
pub struct Request {
    pub message: usize,
    /// That of the partition when its writer took it over.
    pub tenure: u32,
    pub body: Body,
}

pub enum Body {
    Entry { log_partition: i32, key: Vec<u8>, value: Option<(Vec<u8>, RetryState)> },
    DeadLetter { letter: DeadLetter, holds_key: bool },
}

pub fn test_message(content: &Content) -> TestMessage {
    let header = |it: &RawHeader| (String::from_utf8(it.name.to_vec()).unwrap(), it.value.clone().unwrap());
    let headers = content.headers.iter().map(header).collect();
    TestMessage { key: content.key.clone(), payload: content.payload.clone().unwrap(), headers, is_tombstone: false }
}

impl Cluster {
    pub fn new(seed: u64, transcribes: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let plan = Arc::new(Plan::new(&mut rng));
        let (partitions, network) = (plan.settings.partitions, plan.settings.network);
        Self {
            network,
            rng,
            source: vec![Vec::new(); partitions as usize],
            log: Log::default(),
            group: Group::new(partitions, network.eager),
            fleet: Fleet::new(&plan.settings.seats),
            audit: Audit::new(transcribes),
            stalls: Vec::new(),
            refusals: Vec::new(),
            plan,
        }
    }

    pub fn wall_clock(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + secs(1_800_000_000) + self.audit.began.elapsed()
    }

    pub fn has_healed(&self) -> bool {
        self.audit.began.elapsed() >= LENGTH
    }

    pub fn goes_wrong(&mut self) -> bool {
        !self.has_healed() && self.rng.f64() < self.network.errors
    }

    pub fn latency(&mut self) -> Duration {
        Duration::from_millis(self.rng.u64(1..=self.network.latency_ms))
    }

    /// Says whether it did.
    pub fn maybe_compact(&mut self) -> bool {
        let compacts = self.rng.f64() < self.network.compaction;
        if compacts {
            self.log.compact(&mut self.rng);
        }
        compacts
    }

    pub fn source_end(&self, partition: i32) -> i64 {
        self.source[partition as usize].last().map_or(0, |last| last.offset + 1)
    }

    pub fn publish(&mut self, arrival: Arrival) {
        let (index, Arrival { partition, key, behaviour, .. }) = (self.audit.fates.len(), arrival);
        let content = Content {
            // Transaction markers leave gaps.
            offset: self.source_end(partition) + pick(&mut self.rng, &[0, 0, 0, 2]),
            timestamp: Some(index as i64),
            key: key.map(|key| key.to_string().into()),
            payload: Some(index.to_string().into()),
            headers: vec![RawHeader { name: b"padding".into(), value: Some(vec![0; arrival.padding]) }],
        };
        let predecessor = self.audit.fates.iter().rposition(|earlier| match self.plan.settings.order {
            Order::Key => key.is_some() && earlier.arrival.key == key,
            Order::Partition => earlier.arrival.partition == partition,
            _ => false,
        });
        let lane = predecessor.map_or(index, |predecessor| self.audit.fates[predecessor].lane);
        let (offset, message, failures) = (content.offset, test_message(&content), Vec::new());
        self.audit.note(format_args!("m{index} is {partition}@{offset}, lane {lane}, {behaviour:?}"));
        let fate = Fate {
            arrival,
            offset,
            message,
            lane,
            predecessor,
            finished: false,
            skipped: false,
            marked_kills: 0,
            failures,
        };
        self.audit.fates.push(fate);
        self.source[partition as usize].push(content);
    }

    /// Stores a write, and returns its offset.
    pub fn store(&mut self, process: usize, Request { message, tenure, body }: Request) -> i64 {
        let Fate { arrival, finished, offset, .. } = self.audit.fates[message];
        let late = self.group.share(arrival.partition).tenure != tenure;
        self.spend_fuse(process);
        let (log_partition, key, value) = match body {
            Body::Entry { log_partition, key, value } => (log_partition, key, value),
            Body::DeadLetter { letter, holds_key } => {
                return self.store_dead_letter(process, message, letter, holds_key);
            }
        };
        if self.rng.u8(..20) == 0 {
            let key = Key { partition: arrival.partition, offset, unique: 0 }.text(TOPIC, "another group").into();
            self.log.append(log_partition, 0, LogRecord { key, value: Some(b"junk".into()), message: None });
        }
        let ((value, state), gap) = (value.unzip(), self.rng.i64(0..=self.network.log_gap));
        let at = self.log.append(log_partition, gap, LogRecord { key: key.clone(), value, message: Some(message) });
        let (name, verb) = (key.escape_ascii(), if state.is_some() { "puts" } else { "ends" });
        self.audit.note(format_args!("p{process} {verb} m{message} at {log_partition}@{} as {name}", at.offset));
        if late {
            self.audit.excuse(message, if state.is_some() { Rare::LatePut } else { Rare::LateTombstone });
        }
        let old = self.log.live.remove(&(message, key.clone()));
        let in_place = self.fleet.processes[process].mode == Mode::InPlace;
        if let Some(state) = state {
            let allowed = !in_place || old.is_some() || self.audit.is_excused(message);
            self.audit.ensure(allowed, format_args!("m{message} got an entry from a member that retries in place"));
            let mut entry = LiveEntry { at, state, late, writer: process, is_mark: false };
            entry.is_mark = entry.deaths() > old.map_or(0, |old| old.deaths());
            self.log.live.insert((message, key), entry);
        } else {
            self.audit.reach_if(in_place, Rare::EntryFinishedInPlace);
            self.audit.ensure(finished, format_args!("no loss: m{message} got a tombstone before it was finished"));
            self.check_replay(arrival.partition);
        }
        at.offset
    }

    fn store_dead_letter(&mut self, process: usize, message: usize, letter: DeadLetter, holds_key: bool) -> i64 {
        let audit = &mut self.audit;
        audit.note(format_args!("p{process} dead-letters m{message}: {}", letter.reason));
        if letter.reason == Reason::Crash {
            let guilty = audit.fates[message].arrival.behaviour == Behaviour::Kills;
            audit.reach_if(guilty, Rare::KillerFound);
            // Nothing tells a killer from a message that was running alone at two crashes with another cause.
            let fair = guilty || audit.interruptions >= 2;
            audit.ensure(fair, format_args!("m{message} was dead-lettered for crashes that it did not cause"));
        }
        audit.reach_if(holds_key && letter.reason == Reason::Crash, Rare::KillerHoldsKey);
        audit.fates[message].finished |= !holds_key;
        audit.dead_letters.push(letter);
        audit.dead_letters.len() as i64
    }

    pub fn commit(&mut self, process: usize, partition: i32, Commit { offset, notes }: Commit) {
        if !self.fleet.processes[process].alive {
            return;
        }
        if !self.group.has(process) {
            return self.audit.reach(Rare::CommitFenced);
        }
        // Kafka would take it from any member of the generation.
        let share = self.group.share(partition);
        self.audit.ensure(share.owner == Some(process), format_args!("p{process} committed for another's partition"));
        let committed = Some((offset, notes.encode(RETRY_TOPIC, partition).into_bytes()));
        if share.committed != committed {
            share.committed = committed;
            self.audit.note(format_args!("p{process} commits {partition}@{offset} with {notes:?}"));
            self.check_commit(partition);
            self.check_replay(partition);
            self.spend_fuse(process);
        }
    }

    /// The committed offset and notes, as a new owner reads them.
    pub fn committed(&mut self, partition: i32) -> Commit {
        let (offset, metadata) = self.group.share(partition).committed.clone().unwrap_or_default();
        let notes = Notes::decode(&metadata, RETRY_TOPIC, partition);
        self.audit.reach_if(notes.is_none() && !metadata.is_empty(), Rare::NotesIgnored);
        Commit { offset, notes: notes.unwrap_or_default() }
    }

    /// Checks that a crash now would replay a suffix of each lane.
    fn check_replay(&mut self, partition: i32) {
        let committed = self.group.share(partition).committed.as_ref().map_or(0, |&(offset, _)| offset);
        let fates = &self.audit.fates;
        let replays = |message: usize| fates[message].offset >= committed || self.log.entries_of(message).count() > 0;
        let left_out = (0..fates.len()).find(|&message| {
            fates[message].arrival.partition == partition
                && !self.audit.is_excused(message)
                && fates[message].predecessor.is_some_and(replays)
                && !replays(message)
        });
        let fault = format_args!("key order: a crash now would replay the message before {left_out:?}, but not that");
        self.audit.ensure(left_out.is_none(), fault);
    }

    /// Checks that an owner who started from the commit would find all that is unfinished, and every entry.
    pub fn check_commit(&mut self, partition: i32) {
        let Commit { offset, notes } = self.committed(partition);
        let (log, home) = (&self.log, scan::home(partition, self.log.partitions()));
        let starts = (log.partitions() > 0).then(|| scan::starts(partition, home, &notes.starts, |it| log.held(it)));
        let starts = starts.unwrap_or_default();
        let is_found = |it: &LiveEntry| starts.get(&it.at.log_partition).is_some_and(|&start| start <= it.at.offset);
        for content in &self.source[partition as usize] {
            let message = index_of(content.payload.as_ref().unwrap());
            let kept = content.offset >= offset || self.audit.fates[message].finished;
            let kept = kept || log.entries_of(message).any(is_found);
            self.audit.ensure(kept, format_args!("no loss: the commit of {partition}@{offset} passes m{message}"));
            let found = log.entries_of(message).all(|entry| entry.late || is_found(entry));
            self.audit.ensure(found, format_args!("the notes of {partition}@{offset} hide an entry of m{message}"));
        }
    }
}
