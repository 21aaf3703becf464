//! The adapter's thread: one loop that reads records, carries out commands and commits.

mod assignment;
mod drain;
mod intake;
mod log;
mod pauses;
mod takeover;
mod watch;

use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use assignment::Change;
use foldhash::HashMap;
use pauses::Pauses;
use rdkafka::consumer::CommitMode;
use steadfast::Error;
use steadfast::adapter::{Epoch, Link};
use watch::Watch;

use crate::group::Group;
use crate::reader::loader::Loader;
use crate::reader::restore::Restore;
use crate::record::KafkaRecord;
use crate::settings::Plan;
use crate::state::partition::{Commit, Mode, Partition};
use crate::state::partitions::{LetGo, Partitions};
use crate::writer::Writer;
use steadfast::adapter::Lease;

/// Acks do not wake the thread; they are collected at least this often.
const TICK: Duration = Duration::from_millis(100);
const COMMIT_INTERVAL: Duration = Duration::from_millis(200);
/// A commit in the background fails silently, so it is repeated this often.
const RECOMMIT_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Driver {
    plan: Arc<Plan>,
    link: Link<KafkaRecord>,
    waker: Waker,
    partitions: Partitions,
    pauses: Pauses,
    restore: Option<Restore>,
    loader: Option<Loader>,
    change: Option<Change>,
    has_joined: bool,
    /// Its partitions were taken away, and it has not rejoined.
    evicted: bool,
    /// When to give up on the last writes, once the engine has closed.
    close_by: Option<Instant>,
    /// Asks the cluster whether it is back.
    ping: Option<JoinHandle<()>>,
    lease: Lease,
    watch: Watch,
    is_cut_off: bool,
    /// It was evicted, which the partitions that it gets next have counted as a crash.
    owes_a_crash: bool,
    committed: HashMap<Epoch, Commit>,
    last_poll: Instant,
    next_commit: Instant,
    next_recommit: Instant,
    next_drain_check: Instant,
    // Dropped before the writer, so that leaving the group does not wait for it.
    group: Arc<Group>,
    writer: Writer,
}

impl Driver {
    pub fn new(
        plan: Arc<Plan>,
        link: Link<KafkaRecord>,
        waker: Waker,
        group: Arc<Group>,
        writer: Writer,
    ) -> Result<Self, Error> {
        let mode = match (plan.drain, plan.in_place) {
            (true, _) => Mode::Drain,
            (false, true) => Mode::InPlace,
            (false, false) => Mode::Log,
        };
        let now = Instant::now();
        let lease = Lease::new(now).within(plan.tolerated_silence());
        Ok(Self {
            watch: Watch::start(Arc::clone(&plan), Arc::downgrade(&group))?,
            is_cut_off: false,
            owes_a_crash: false,
            plan,
            link,
            waker,
            partitions: Partitions::new(mode, fastrand::u64(..)),
            pauses: Pauses::default(),
            restore: None,
            loader: None,
            change: None,
            has_joined: false,
            evicted: false,
            close_by: None,
            ping: None,
            lease,
            committed: HashMap::default(),
            last_poll: now,
            next_commit: now,
            next_recommit: now,
            next_drain_check: now,
            group,
            writer,
        })
    }

    pub fn run(&mut self) -> Result<(), Error> {
        let mut commands = Vec::new();
        while !self.link.is_abandoned() {
            let flow = self.link.exchange(&self.waker, &mut self.partitions.output.events, &mut commands);
            let (now, wall) = (Instant::now(), SystemTime::now());
            let sure = self.heed_watch(now)? && self.lease.renew(now, |lease| self.link.vouch(lease));
            for command in commands.drain(..) {
                match self.partitions.obey(command, wall) {
                    Some(LetGo::Of(epochs)) => self.released(now, &epochs),
                    Some(LetGo::OfAll) => self.begin_close(now),
                    None => {}
                }
            }
            self.write(now, sure)?;
            self.load()?;
            self.advance_change(now)?;
            self.advance_restore()?;
            if let Some(deadline) = self.close_by {
                if deadline <= now || self.partitions.iter().all(Partition::is_flushed) {
                    return self.close().and_then(|()| self.unfinished_drain());
                }
            } else if self.is_drained(now) {
                return self
                    .close()
                    .inspect(|()| tracing::info!(consumer = self.link.consumer, "nothing waits any more"));
            } else {
                self.take_records(now, wall, flow)?;
                self.commit(now);
            }
            if self.partitions.output.events.is_empty() {
                thread::park_timeout(TICK);
            }
        }
        Ok(())
    }

    fn commit(&mut self, now: Instant) {
        if now < self.next_commit {
            return;
        }
        self.next_commit = now + COMMIT_INTERVAL;
        if now >= self.next_recommit {
            self.next_recommit = now + RECOMMIT_INTERVAL;
            self.committed.clear();
        }
        let moved = self.partitions.iter().filter(|partition| {
            self.committed.insert(partition.epoch, partition.commit()).as_ref() != self.committed.get(&partition.epoch)
        });
        try_commit(&self.group, &self.link, moved, CommitMode::Async);
    }
}

/// A commit of a running owner. If it fails, the next one makes up for it.
fn try_commit<'a>(
    group: &Group,
    link: &Link<KafkaRecord>,
    of: impl IntoIterator<Item = &'a Partition>,
    mode: CommitMode,
) {
    let commits = of.into_iter().map(|partition| (&*partition.route, partition.number, partition.commit()));
    if let Err(error) = group.commit(commits, mode) {
        tracing::debug!(consumer = link.consumer, %error, "skipped a commit");
    }
}
