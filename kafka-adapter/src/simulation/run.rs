//! Plays a plan: the producers, the supervisor, the operator and bad luck.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::{Release, Stats};
use tokio::time::{Instant, sleep};

use super::audit::{Fate, index_of};
use super::cluster::{Cluster, RETRY_TOPIC, Shared, TOPIC};
use super::fleet::Process;
use super::plan::{Arrival, LENGTH, Mishap, Restart};
use super::rare::Rare;
use super::{ms, secs};
use crate::state::notes::Notes;
use crate::state::partition::Mode;

const STEP: Duration = ms(100);
const DRAINS_WITHIN: Duration = secs(1500);
/// Poison is known only by contrast, so healthy messages come this often until all has drained.
const WITNESS_INTERVAL: Duration = secs(20);
const RELEASE_INTERVAL: Duration = secs(7);

/// What the operator is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Procedure {
    Supervising,
    StoppingToDrain,
    /// Until more drains than this have ended.
    Draining(u32),
    StoppingToReset,
}

pub fn play(seed: u64, transcribes: bool) -> Shared {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let shared = Arc::new(Mutex::new(Cluster::new(seed, transcribes)));
        let (plan, began) = (Arc::clone(&shared.lock().plan), Instant::now());
        let (mut arrivals, mut mishaps) = (plan.arrivals.iter().peekable(), plan.settings.mishaps.iter().peekable());
        let (mut procedure, mut next_witness) = (Procedure::Supervising, LENGTH + WITNESS_INTERVAL);
        let mut next_release = RELEASE_INTERVAL;
        loop {
            {
                let (cluster, now) = (&mut *shared.lock(), began.elapsed());
                while let Some(&arrival) = arrivals.next_if(|arrival| arrival.at <= now) {
                    cluster.publish(arrival);
                }
                while let Some(&(_, mishap)) = mishaps.next_if(|(at, _)| *at <= now) {
                    cluster.suffer(mishap, &mut procedure);
                }
                if now >= next_release {
                    next_release += RELEASE_INTERVAL;
                    cluster.release_keys();
                }
                cluster.evict_the_silent();
                cluster.maybe_compact();
                procedure = cluster.operate(&shared, procedure);
                if now >= LENGTH + DRAINS_WITHIN {
                    cluster.report_stuck();
                }
                if cluster.audit.fault.is_some() || (procedure == Procedure::Supervising && cluster.is_at_rest()) {
                    break;
                }
                if now >= next_witness {
                    next_witness += WITNESS_INTERVAL;
                    let witness = |partition| Arrival { partition, ..Arrival::default() };
                    (0..plan.settings.partitions).for_each(|partition| cluster.publish(witness(partition)));
                }
            }
            sleep(STEP).await;
        }
        shared
    })
}

impl Cluster {
    fn suffer(&mut self, mishap: Mishap, procedure: &mut Procedure) {
        self.audit.note(format_args!("mishap: {mishap:?}"));
        let now = Instant::now();
        if let Mishap::Stop(restart) | Mishap::Crash(restart, _) = mishap {
            let seat = &mut self.fleet.seats[restart.seat];
            (seat.next_mode, seat.restart_after) = (restart.mode, restart.after);
        }
        match mishap {
            Mishap::Rebalance => self.group.rebalance(&mut self.rng),
            Mishap::GrowLog if self.log.partitions() > 0 => {
                self.log.grow_to(self.plan.settings.partitions);
                // Only a new owner notices.
                self.group.rebalance(&mut self.rng);
            }
            Mishap::Drain if *procedure == Procedure::Supervising => *procedure = Procedure::StoppingToDrain,
            Mishap::Reset if *procedure == Procedure::Supervising => *procedure = Procedure::StoppingToReset,
            Mishap::GrowLog | Mishap::Drain | Mishap::Reset => {}
            Mishap::Stop(Restart { seat, .. }) => self.fleet.in_seat(seat).into_iter().for_each(|it| it.stop = None),
            Mishap::Crash(Restart { seat, .. }, 0) => {
                self.fleet.seats[seat].process.into_iter().for_each(|process| self.crash(process));
            }
            Mishap::Crash(Restart { seat, .. }, writes) => {
                self.fleet.in_seat(seat).into_iter().for_each(|process| process.fuse = Some(writes));
            }
            Mishap::Freeze(seat, length) => {
                self.fleet.in_seat(seat).into_iter().for_each(|process| process.frozen_until = Some(now + length));
            }
            Mishap::Stall(target, length) => self.stalls.push((target, now + length)),
            Mishap::Refuse(target, length) => self.refusals.push((target, now + length)),
            Mishap::SpoilNotes => {
                self.spoil_notes();
                // The owners would soon write them again.
                let owners: Vec<_> = self.fleet.seats.iter().filter_map(|seat| seat.process).collect();
                owners.into_iter().for_each(|process| self.crash(process));
            }
        }
    }

    fn release_keys(&mut self) {
        for process in self.fleet.processes.iter().filter(|process| process.alive) {
            for held in process.control.held_keys() {
                let is_it = |fate: &Fate| held.origin == format!("{TOPIC}/{}@{}", fate.arrival.partition, fate.offset);
                let message = self.audit.fates.iter().position(is_it).unwrap();
                self.audit.note(format_args!("the key of m{message} is released"));
                self.audit.reach(Rare::KeyReleased);
                self.audit.fates[message].finished = true;
                process.control.release(held.key.unwrap_or_default(), Release::Skip);
            }
        }
    }

    fn spoil_notes(&mut self) {
        for (partition, share) in (0..).zip(&mut self.group.shares) {
            let Some((_, metadata)) = share.committed.as_mut().filter(|(_, it)| !it.is_empty()) else { continue };
            // Were they believed, these would hide entries.
            let starts = [(partition, (self.log.partitions() > partition).then(|| self.log.held(partition).end))];
            let misleading =
                Notes { starts: starts.map(|(at, end)| (at, end.unwrap_or_default())).into(), ..Notes::default() };
            match self.rng.u8(..5) {
                0 => metadata.clear(),
                1 => *metadata = b"{\"written by\": \"another\xff program\"}".into(),
                2 => *metadata = misleading.encode("another.retry", partition).into(),
                3 => *metadata = misleading.encode(RETRY_TOPIC, partition + 1).into(),
                _ => *self.rng.choice(metadata).unwrap() = b'9',
            }
        }
    }

    fn operate(&mut self, shared: &Shared, procedure: Procedure) -> Procedure {
        match procedure {
            Procedure::Supervising => {
                for seat in 0..self.fleet.seats.len() {
                    // A drain that shares the group never ends, and in place no killer is found.
                    let mode = if self.has_healed() { Mode::Log } else { self.fleet.seats[seat].next_mode };
                    if let Some(process) =
                        self.fleet.in_seat(seat).filter(|it| it.mode == Mode::Drain && mode == Mode::Log)
                    {
                        process.stop = None;
                    }
                    self.fill(shared, seat, mode);
                }
            }
            Procedure::Draining(ended) if self.fleet.drains_ended > ended => return Procedure::Supervising,
            Procedure::Draining(_) => self.fill(shared, 0, Mode::Drain),
            _ if !self.fleet.is_empty() || !self.group.is_empty() => self.fleet.stop_all(),
            Procedure::StoppingToDrain => return Procedure::Draining(self.fleet.drains_ended),
            Procedure::StoppingToReset => {
                (0..self.plan.settings.partitions).for_each(|partition| self.reset_offset(partition));
                return Procedure::Supervising;
            }
        }
        procedure
    }

    fn reset_offset(&mut self, partition: i32) {
        let (old, mut metadata) = self.group.share(partition).committed.take().unwrap_or_default();
        let new = self.rng.i64(0..=self.source_end(partition));
        self.audit.note(format_args!("partition {partition} is reset from {old} to {new}"));
        self.audit.reach_if(new < old, Rare::ResetBack);
        for content in self.source[partition as usize].iter().filter(|it| (old..new).contains(&it.offset)) {
            let message = index_of(content.payload.as_ref().unwrap());
            if self.log.entries_of(message).all(|entry| entry.late) {
                let fate = &mut self.audit.fates[message];
                (fate.skipped, fate.finished) = (true, true);
                self.audit.excuse(message, Rare::ResetForward);
            }
        }
        // Some tools keep it.
        if self.rng.bool() {
            metadata.clear();
        }
        self.group.share(partition).committed = Some((new, metadata));
    }

    pub fn end_drain(&mut self, process: usize) {
        self.fleet.drains_ended += 1;
        if self.fleet.processes[process].alive && !self.fleet.processes[process].was_evicted {
            self.audit.reach_if(!self.audit.history.calls().is_empty(), Rare::DrainEnded);
            let stranded = self.live_entries();
            self.audit.ensure(stranded.is_empty(), format_args!("a drain ended with entries of {stranded:?} left"));
        }
    }

    /// No owner looks for a late write, so that may stay.
    fn live_entries(&self) -> Vec<usize> {
        self.log.live.iter().filter(|(_, entry)| !entry.late).map(|(&(message, _), _)| message).collect()
    }

    /// Whether all is finished and committed, and neither the log nor any member holds anything.
    fn is_at_rest(&self) -> bool {
        let is_idle = |process: &Process| {
            let Stats { running, waiting, buffered, buffered_bytes, parked, .. } = process.monitor.status().stats;
            process.is_drained && [running, waiting, buffered, buffered_bytes, parked] == [0; 5]
        };
        let mut shares = (0..).zip(&self.group.shares);
        self.has_healed()
            && self.audit.fates.iter().all(|fate| fate.finished)
            && shares.all(|(number, it)| it.committed.as_ref().is_some_and(|it| it.0 == self.source_end(number)))
            && self.live_entries().is_empty()
            && self.fleet.processes.iter().filter(|process| process.alive).all(is_idle)
    }

    fn report_stuck(&mut self) {
        let unfinished = (0..self.audit.fates.len()).filter(|&message| !self.audit.fates[message].finished);
        let (unfinished, live): (Vec<_>, _) = (unfinished.take(5).collect(), self.live_entries());
        let alive = self.fleet.processes.iter().filter(|process| process.alive);
        let members: Vec<_> = alive.map(|it| (it.mode, it.is_drained, it.monitor.status())).collect();
        let fault =
            format_args!("it never came to rest: unfinished {unfinished:?}, live {live:?}, members {members:?}");
        self.audit.ensure(false, fault);
    }
}
