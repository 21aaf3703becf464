//! The consumer's processes: starting, stopping, killing and evicting them.

use std::sync::Arc;
use std::time::Duration;

use steadfast::{Breaker, Consumer, Control, DeadLetters, Downstream, Error, Monitor, Order};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::cluster::{Cluster, GROUP, Shared};
use super::member::Simulated;
use super::rare::Rare;
use super::{handler, ms};
use crate::state::partition::Mode;

pub struct Fleet {
    pub seats: Vec<Seat>,
    /// All that ever ran.
    pub processes: Vec<Process>,
    pub drains_ended: u32,
}

/// A place that a supervisor keeps filled.
pub struct Seat {
    pub process: Option<usize>,
    pub next_mode: Mode,
    pub restart_after: Duration,
    vacated: Option<Instant>,
}

pub struct Process {
    pub mode: Mode,
    pub alive: bool,
    /// The writes and commits that it has left to live.
    pub fuse: Option<u32>,
    pub frozen_until: Option<Instant>,
    pub was_evicted: bool,
    /// It gave a partition up with writes unstored, so it may have left a mark behind.
    pub was_interrupted: bool,
    /// Nothing of its partitions is unfinished.
    pub is_drained: bool,
    pub monitor: Monitor,
    pub control: Control,
    pub stop: Option<oneshot::Sender<()>>,
    task: AbortHandle,
}

impl Fleet {
    pub fn new(modes: &[Mode]) -> Self {
        let seat = |&next_mode| Seat { process: None, next_mode, restart_after: ms(100), vacated: None };
        Self { seats: modes.iter().map(seat).collect(), processes: Vec::new(), drains_ended: 0 }
    }

    pub fn in_seat(&mut self, seat: usize) -> Option<&mut Process> {
        self.seats[seat].process.map(|process| &mut self.processes[process])
    }

    pub fn is_empty(&self) -> bool {
        self.seats.iter().all(|seat| seat.process.is_none())
    }

    pub fn stop_all(&mut self) {
        self.processes.iter_mut().for_each(|process| process.stop = None);
    }
}

impl Cluster {
    /// Starts a process, if the seat has been empty for long enough.
    pub fn fill(&mut self, shared: &Shared, seat: usize, mode: Mode) {
        let (settings, process) = (&self.plan.settings, self.fleet.processes.len());
        let seat = &mut self.fleet.seats[seat];
        if seat.process.is_some() || seat.vacated.is_some_and(|at| at.elapsed() < seat.restart_after) {
            return;
        }
        (seat.process, seat.restart_after) = (Some(process), ms(100));
        self.audit.note(format_args!("p{process} starts in mode {mode:?}"));
        match mode {
            Mode::InPlace => self.audit.ran_in_place = true,
            _ => self.log.grow_to(settings.log_partitions),
        }
        let breaker = if settings.breaker { Breaker::default() } else { Breaker::default().failures(1000) };
        let downstream = Downstream::new("payments").concurrency(settings.concurrency).timeout(settings.timeout);
        let source = Simulated { cluster: Arc::clone(shared), process, mode, seed: self.rng.u64(..) };
        let consumer = Consumer::new(GROUP, source).order(settings.order).retry(settings.retry.clone());
        let consumer = consumer.downstream(downstream.breaker(breaker)).buffer(settings.buffer).grace(settings.grace);
        let holds_keys = settings.holds_keys && settings.order != Order::None;
        let consumer = if holds_keys { consumer.dead_letters(DeadLetters::default().hold_keys()) } else { consumer };
        let (for_calls, shared) = (Arc::clone(shared), Arc::clone(shared));
        let runner = consumer.raw(move |message| handler::handle(for_calls, process, message));
        let (monitor, control, (stop, stopped)) = (runner.monitor(), runner.control(), oneshot::channel());
        let task = tokio::spawn(async move {
            let ended = runner.run_until(stopped).await;
            shared.lock().exit(process, ended.err());
        });
        self.fleet.processes.push(Process {
            mode,
            alive: true,
            fuse: None,
            frozen_until: None,
            was_evicted: false,
            was_interrupted: false,
            is_drained: false,
            monitor,
            control,
            stop: Some(stop),
            task: task.abort_handle(),
        });
    }

    fn exit(&mut self, process: usize, error: Option<Error>) {
        // A frozen member cannot meet the deadline of a stop.
        let was_frozen = matches!(error, Some(Error::Unconfirmed(_)));
        self.audit.ensure(error.is_none() || was_frozen, format_args!("p{process} ended with {error:?}"));
        if was_frozen {
            self.interrupt(process);
        }
        self.kill(process);
    }

    pub fn kill(&mut self, process: usize) {
        self.audit.note(format_args!("p{process} is gone"));
        self.fleet.processes[process].alive = false;
        self.fleet.processes[process].task.abort();
        for seat in self.fleet.seats.iter_mut().filter(|seat| seat.process == Some(process)) {
            (seat.process, seat.vacated) = (None, Some(Instant::now()));
        }
    }

    pub fn interrupt(&mut self, process: usize) {
        self.audit.interruptions += 1;
        self.fleet.processes[process].was_interrupted = true;
    }

    pub fn crash(&mut self, process: usize) {
        self.interrupt(process);
        self.kill(process);
    }

    pub fn spend_fuse(&mut self, process: usize) {
        let Process { fuse: Some(left), alive: true, .. } = &mut self.fleet.processes[process] else { return };
        *left -= 1;
        if *left == 0 {
            self.audit.reach(Rare::CrashBetweenWrites);
            self.crash(process);
        }
    }

    pub fn evict_the_silent(&mut self) {
        while let Some(process) = self.group.silent_member(self.network.session) {
            self.audit.note(format_args!("p{process} is evicted"));
            self.group.leave(process, &mut self.rng);
            self.fleet.processes[process].was_evicted = true;
            if self.fleet.processes[process].alive {
                self.interrupt(process);
            }
            let running: Vec<_> = self.audit.running.iter().filter(|call| call.0 == process).copied().collect();
            running.into_iter().for_each(|(_, message)| self.audit.excuse(message, Rare::LateCall));
        }
    }
}
