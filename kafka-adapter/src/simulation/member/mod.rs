//! The simulated adapter. It stands in for [`driver`](crate::driver), and takes the same steps in the same order.

mod assignment;
mod intake;
mod log;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use assignment::Handover;
use steadfast::adapter::{Command, Epoch, Link, Profile, Source, WaitsIn};
use steadfast::{BreakerState, Error};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::cluster::{Cluster, Shared};
use super::ms;
use super::producer::Producer;
use super::rare::Rare;
use super::readers::{Loader, Restore};
use crate::record::KafkaRecord;
use crate::state::outbox::Outbox;
use crate::state::partition::{Mode, Partition};
use crate::state::partitions::{LetGo, Partitions};
use steadfast::adapter::Lease;

const TICK: Duration = ms(100);
const CLOSE_WITHIN: Duration = ms(3500);

pub struct Simulated {
    pub cluster: Shared,
    pub process: usize,
    pub mode: Mode,
    pub seed: u64,
}

struct Member {
    cluster: Shared,
    process: usize,
    mode: Mode,
    link: Link<KafkaRecord>,
    partitions: Partitions,
    outbox: Outbox,
    lease: Lease,
    producer: Producer,
    restore: Option<Restore>,
    loader: Loader,
    /// The tenure in which each epoch began.
    tenures: BTreeMap<Epoch, u32>,
    /// The next offset to fetch from each source partition.
    positions: BTreeMap<i32, i64>,
    paused: BTreeSet<Epoch>,
    handover: Option<Handover>,
    /// When it will learn that it is not in the group.
    joins_at: Option<Instant>,
    close_by: Option<Instant>,
    last_poll: Instant,
    next_fetch: Instant,
    next_commit: Instant,
}

#[derive(Default)]
struct Bell(Notify);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Source for Simulated {
    type Record = KafkaRecord;

    fn profile(&self, _consumer: &str) -> Result<Profile, Error> {
        Ok(Profile { waiting: WaitsIn::Engine, wake_on_ack: false, seed: Some(self.seed) })
    }

    async fn run(self, link: Link<KafkaRecord>) -> Result<(), Error> {
        let (Self { cluster, process, mode, seed }, now) = (self, Instant::now());
        let bell = Arc::new(Bell::default());
        let waker = Waker::from(Arc::clone(&bell));
        let mut member = Member {
            cluster: Arc::clone(&cluster),
            process,
            mode,
            link,
            partitions: Partitions::new(mode, seed),
            outbox: Outbox::default(),
            lease: Lease::new(now.into_std()),
            producer: Producer::new(process),
            restore: None,
            loader: Loader::default(),
            tenures: BTreeMap::new(),
            positions: BTreeMap::new(),
            paused: BTreeSet::new(),
            handover: None,
            joins_at: Some(now),
            close_by: None,
            last_poll: now,
            next_fetch: now,
            next_commit: now,
        };
        loop {
            // Only the adapter freezes. The engine carries on while its lease lasts, which is the worse case.
            let frozen_until = cluster.lock().fleet.processes[process].frozen_until;
            if let Some(thaw) = frozen_until.filter(|&thaw| thaw > Instant::now()) {
                sleep_until(thaw).await;
            } else if !member.turn(&mut cluster.lock(), &waker) {
                return Ok(());
            } else if member.partitions.output.events.is_empty() {
                let _ = timeout_at(member.next_wake(), bell.0.notified()).await;
            }
        }
    }
}

impl Member {
    /// Says whether to go on.
    fn turn(&mut self, cluster: &mut Cluster, waker: &Waker) -> bool {
        let now = Instant::now();
        self.producer.deliver(cluster, now);
        if !cluster.fleet.processes[self.process].alive {
            return false;
        }
        let mut commands = Vec::new();
        let flow = self.link.exchange(waker, &mut self.partitions.output.events, &mut commands);
        let sure = self.lease.renew(now.into_std(), |lease| self.link.vouch(lease));
        commands.into_iter().for_each(|command| self.obey(cluster, command));
        self.write(cluster, sure);
        self.read_log(cluster);
        self.advance_handover(cluster);
        self.heartbeat(cluster);
        let process = &mut cluster.fleet.processes[self.process];
        process.is_drained = self.partitions.iter().all(Partition::is_drained);
        cluster.audit.reach_if(process.monitor.status().breaker != BreakerState::Closed, Rare::BreakerOpened);
        if let Some(deadline) = self.close_by {
            if deadline <= now || self.partitions.iter().all(Partition::is_flushed) {
                self.close(cluster);
                return false;
            }
        } else if self.has_drained_all(cluster) {
            self.close(cluster);
            cluster.end_drain(self.process);
            return false;
        } else {
            self.take_records(cluster, flow);
            self.commit(cluster);
        }
        true
    }

    fn obey(&mut self, cluster: &mut Cluster, command: Command<Arc<KafkaRecord>>) {
        cluster.audit.reach_if(matches!(command, Command::Parked(_)), Rare::Parked);
        match self.partitions.obey(command, cluster.wall_clock()) {
            Some(LetGo::Of(epochs)) => self.released(&epochs),
            Some(LetGo::OfAll) => self.close_by = Some(Instant::now() + CLOSE_WITHIN),
            None => {}
        }
    }

    fn has_drained_all(&self, cluster: &Cluster) -> bool {
        self.mode == Mode::Drain
            && self.handover.is_none()
            && self.partitions.iter().len() == cluster.source.len()
            && self.partitions.iter().all(Partition::is_drained)
            && self.partitions.output.events.is_empty()
    }

    fn commit(&mut self, cluster: &mut Cluster) {
        if Instant::now() >= self.next_commit {
            self.next_commit = Instant::now() + cluster.network.commit_interval;
            for partition in self.partitions.iter() {
                if !cluster.goes_wrong() {
                    cluster.commit(self.process, partition.number, partition.commit());
                }
            }
        }
    }

    fn next_wake(&self) -> Instant {
        let fetch = (self.restore.is_some() || !self.loader.is_idle()).then_some(self.next_fetch);
        fetch.into_iter().chain(self.producer.next_wake()).fold(Instant::now() + TICK, Instant::min)
    }
}

/// Some of what a process had sent is still stored after it has gone.
impl Drop for Member {
    fn drop(&mut self) {
        let cluster = &mut *self.cluster.lock();
        if cluster.rng.bool() {
            let until = Instant::now() + cluster.latency();
            self.producer.deliver(cluster, until);
        }
    }
}
