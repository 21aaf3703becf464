//! The user's handler. Each call is checked as it starts.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use steadfast::{Failure, Message};
use tokio::time::{Instant, sleep};

use super::audit::index_of;
use super::cluster::{Cluster, Shared};
use super::plan::{Arrival, Behaviour};
use super::rare::Rare;

struct Running(Shared, (usize, usize));

impl Drop for Running {
    fn drop(&mut self) {
        self.0.lock().audit.running.remove(&self.1);
    }
}

pub async fn handle(cluster: Shared, process: usize, message: Message) -> Result<(), Failure> {
    let (index, started) = (index_of(message.payload()), Instant::now());
    if !cluster.lock().fleet.processes[process].alive {
        return pending().await;
    }
    let Arrival { latency, .. } = cluster.lock().begin_call(process, index, message.attempt());
    let _running = Running(Arc::clone(&cluster), (process, index));
    let call = cluster.lock().audit.history.begin(&message);
    if !latency.is_zero() {
        sleep(latency).await;
    }
    let result = cluster.lock().end_call(process, index, started);
    match result {
        Some(result) => call.end(result),
        None => pending().await,
    }
}

impl Cluster {
    fn begin_call(&mut self, process: usize, message: usize, attempt: u32) -> Arrival {
        let (now, settings) = (self.wall_clock(), &self.plan.settings);
        let (audit, caller) = (&mut self.audit, &self.fleet.processes[process]);
        let (arrival, predecessor) = (audit.fates[message].arrival, audit.fates[message].predecessor);
        audit.note(format_args!("p{process} calls m{message}, attempt {attempt}"));
        audit.running.insert((process, message));
        audit.samples.push(caller.monitor.status().stats);
        if self.group.share(arrival.partition).owner != Some(process) {
            audit.ensure(caller.was_evicted, format_args!("p{process} ran m{message} after it had handed it over"));
            audit.excuse(message, Rare::LateCall);
        }
        // No duplicate excuses this.
        let mut earlier = std::iter::successors(predecessor, |&earlier| audit.fates[earlier].predecessor);
        let overtaken = earlier.find(|&earlier| !audit.fates[earlier].finished);
        audit.ensure(overtaken.is_none(), format_args!("key order: m{message} overtook {overtaken:?}"));
        if !audit.is_excused(message) {
            for entry in self.log.entries_of(message) {
                // An adapter that was frozen dates the wait from its waking, and only its own engine knows better.
                let knows_better = entry.writer == process && caller.frozen_until.is_some();
                let early = if knows_better { Duration::ZERO } else { entry.state.waiting(now).delay };
                audit.ensure(
                    early.is_zero(),
                    format_args!("on time: m{message} ran {early:?} before its entry was due"),
                );
                let counted = settings.breaker || attempt > entry.state.attempts.spent().min(settings.attempts - 1);
                audit.ensure(counted, format_args!("m{message} ran without the attempts in its entry"));
            }
        }
        arrival
    }

    /// `None` if the call never returns.
    fn end_call(&mut self, process: usize, message: usize, started: Instant) -> Option<Result<(), Failure>> {
        if !self.fleet.processes[process].alive {
            return None;
        }
        if self.plan.settings.outage.contains(&self.audit.began.elapsed()) {
            return Some(Err(Failure::unavailable("down")));
        }
        let fate = &mut self.audit.fates[message];
        let (failure, delay) = match fate.arrival.behaviour {
            Behaviour::Kills => {
                self.strike(process, message);
                return None;
            }
            Behaviour::Hangs => return None,
            Behaviour::Rejected => return Some(Err(Failure::reject("no"))),
            Behaviour::Errs => ("broken".into(), None),
            Behaviour::FailsOnce if fate.failures.is_empty() => ("flaky".into(), None),
            Behaviour::DefersTwice(delay) if fate.failures.len() < 2 => (Failure::retry_after(delay), Some(delay)),
            _ => {
                fate.finished = true;
                self.audit.note(format_args!("p{process} succeeds with m{message}"));
                return Some(Ok(()));
            }
        };
        fate.failures.push((started, delay));
        Some(Err(failure))
    }

    /// A neighbour may be suspected once. After that it runs alone, so no killer's death can count against it.
    fn strike(&mut self, process: usize, killer: usize) {
        self.audit.note(format_args!("m{killer} kills p{process}"));
        for (&(message, _), entry) in &self.log.live {
            let blamed = message != killer && entry.is_mark && entry.writer == process && entry.deaths() > 1;
            let fair = !blamed || self.fleet.processes[process].was_interrupted || self.audit.is_excused(message);
            self.audit.ensure(fair, format_args!("m{message} is blamed again, for a crash that m{killer} caused"));
        }
        let audit = &mut self.audit;
        audit.fates[killer].marked_kills += u32::from(self.log.entries_of(killer).any(|entry| entry.is_mark));
        let may_start_over = audit.ran_in_place
            || audit.is_excused(killer)
            || audit.reached.contains(&Rare::ResetBack)
            || !self.plan.settings.outage.is_empty();
        let found_in_time = may_start_over || audit.fates[killer].marked_kills <= 3;
        audit.ensure(found_in_time, format_args!("m{killer} still kills after three marked calls"));
        self.kill(process);
    }
}
