//! What outlives the consumer's process, and how its handlers behave.

use std::collections::HashSet;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::testing::MemoryBroker;
use steadfast::{Cause, Dedup, Failure, Message, Monitor};
use tokio::time::{Instant, sleep};

use super::features::Feature;
use super::journal::{Journal, Station, Visit};
use super::layout::{Reports, Temper};
use super::plan::{Behaviour, Plan, Symptom};
use super::process::{Downstreams, Process};
use crate::rig::*;

pub struct World {
    pub plan: Arc<Plan>,
    pub rig: Rig,
    pub neighbour: Rig,
    pub dedup: Dedup,
    /// The downstreams, if a neighbour makes them outlive the consumer.
    pub shared: Mutex<Option<Downstreams>>,
    pub process: Mutex<Process>,
    /// Of every process so far.
    pub monitors: Mutex<Vec<Monitor>>,
    pub journal: Mutex<Journal>,
    /// The poison that the operator has put right.
    pub mended: Mutex<HashSet<usize>>,
    called: Mutex<HashSet<usize>>,
}

/// How a call goes for one message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Succeeds,
    Errs,
    Unavailable,
    Rejected,
    Deferred(Duration),
    SlowsDown(Duration),
    Hangs,
    Panics,
    Kills,
}

impl World {
    pub fn new(seed: u64, plan: &Arc<Plan>) -> Arc<Self> {
        let mut rig = Rig::seeded(plan.settings.mode, seed);
        if plan.settings.features.has(Feature::OrderedQueue) {
            rig.broker = MemoryBroker::queue().seed(seed);
        }
        Arc::new(Self {
            plan: Arc::clone(plan),
            rig,
            neighbour: Rig::seeded(Mode::Queue, seed),
            dedup: Dedup::header("id"),
            shared: Mutex::default(),
            process: Mutex::default(),
            monitors: Mutex::default(),
            journal: Mutex::default(),
            mended: Mutex::default(),
            called: Mutex::default(),
        })
    }

    pub fn outage_of(&self, downstream: usize) -> Option<Symptom> {
        self.plan.settings.outage_at(self.rig.began.elapsed()).filter(|_| downstream == 0)
    }

    /// One call of a route or fallback, with one message or a batch.
    pub async fn handle(&self, station: Station, reports: Reports, batch: &[Message]) -> Result<Vec<Handled>, Failure> {
        let calls: Vec<_> = batch.iter().map(|message| self.rig.history.begin(message)).collect();
        self.record(station, batch);
        let fates: Vec<Fate> = batch.iter().map(|message| self.fate(station, message)).collect();
        let latencies = batch.iter().filter_map(|message| Some(self.plan.arrival(message.payload())?.1.latency));
        self.wait_out(latencies.max().unwrap_or_default(), &fates).await?;
        let downstream = match station {
            Station::Route(route) | Station::Fallback(route, _) => self.plan.layout.routes[route].downstream,
        };
        match (fates.iter().find(|&&fate| fate != Fate::Succeeds), reports) {
            (Some(Fate::Errs), Reports::TooFewResults) => Ok(batch[1..].iter().map(|_| Ok(())).collect()),
            (Some(&fate), Reports::WholeFailure) => self.result(downstream, fate).map(|()| Vec::new()),
            _ => Ok(calls.into_iter().zip(fates).map(|(call, fate)| call.end(self.result(downstream, fate))).collect()),
        }
    }

    pub async fn handle_for_neighbour(&self) -> Handled {
        let fate = self.outage_of(0).map_or(Fate::Succeeds, Fate::in_outage);
        self.wait_out(Duration::ZERO, &[fate]).await?;
        self.result(0, fate)
    }

    pub async fn hook(&self, temper: Temper, message: Message, cause: Cause) -> Handled {
        self.journal.lock().hook_calls.push((message.payload().to_vec(), cause.reason));
        let fate = self.fate_by_temper(temper, &message);
        self.wait_out(ms(40), &[fate]).await?;
        self.result(0, fate)
    }

    fn record(&self, station: Station, batch: &[Message]) {
        let journal = &mut *self.journal.lock();
        journal.samples.extend(self.monitors.lock().last().map(|monitor| monitor.status().stats));
        journal.visits.extend(batch.iter().enumerate().map(|(place, message)| Visit {
            station,
            place,
            of: batch.len(),
            cause: message.cause().map(|cause| cause.reason),
        }));
    }

    fn fate(&self, station: Station, message: &Message) -> Fate {
        let routes = &self.plan.layout.routes;
        let route = match station {
            Station::Route(route) => &routes[route],
            Station::Fallback(route, place) => {
                return self.fate_by_temper(routes[route].fallbacks[place].temper, message);
            }
        };
        let arrival = self.plan.arrival(message.payload()).filter(|(index, _)| !self.mended.lock().contains(index));
        let first = arrival.is_some_and(|(index, _)| self.called.lock().insert(index));
        let own = match arrival.map(|(_, arrival)| arrival.behaviour) {
            Some(Behaviour::ClaimsAnOutage) => Fate::Unavailable,
            Some(Behaviour::Errs) => Fate::Errs,
            Some(Behaviour::Hangs) => Fate::Hangs,
            Some(Behaviour::Panics) => Fate::Panics,
            Some(Behaviour::Rejected) => Fate::Rejected,
            Some(Behaviour::Kills) => Fate::Kills,
            Some(Behaviour::FailsOnce) if first => Fate::Errs,
            Some(Behaviour::DefersOnce(delay)) if first => Fate::Deferred(delay),
            Some(Behaviour::SlowsDownOnce(pause)) if first => Fate::SlowsDown(pause),
            _ => Fate::Succeeds,
        };
        self.outage_of(route.downstream).map_or(own, Fate::in_outage)
    }

    fn fate_by_temper(&self, temper: Temper, message: &Message) -> Fate {
        let is_odd = self.plan.arrival(message.payload()).is_some_and(|(index, _)| index % 2 == 1);
        match temper {
            Temper::FailsHalf if is_odd => Fate::Errs,
            Temper::DiesOfPoison if self.plan.behaviour(message.payload()).is_poison() => Fate::Kills,
            Temper::Works | Temper::FailsHalf | Temper::DiesOfPoison => Fate::Succeeds,
            Temper::Fails => Fate::Errs,
            Temper::Unavailable => Fate::Unavailable,
            Temper::Hangs => Fate::Hangs,
        }
    }

    /// Takes the call's time, and meets the fates that no result can tell of.
    async fn wait_out(&self, latency: Duration, fates: &[Fate]) -> Handled {
        if !latency.is_zero() {
            sleep(latency).await;
        }
        if fates.contains(&Fate::Kills) {
            self.process.lock().died.notify_one();
        }
        if fates.contains(&Fate::Kills) || fates.contains(&Fate::Hangs) {
            pending::<()>().await;
        }
        if fates.contains(&Fate::Panics) { panic_quietly() } else { Ok(()) }
    }

    fn result(&self, downstream: usize, fate: Fate) -> Handled {
        match fate {
            Fate::Succeeds => Ok(()),
            Fate::Unavailable => unavailable(),
            Fate::Rejected => Err(Failure::reject("no")),
            Fate::Deferred(delay) => Err(Failure::retry_after(delay)),
            Fate::SlowsDown(pause) => {
                self.journal.lock().slow_downs.push((downstream, Instant::now()..Instant::now() + pause));
                Err(Failure::slow_down(pause))
            }
            Fate::Errs | Fate::Hangs | Fate::Panics | Fate::Kills => error(),
        }
    }
}

impl Fate {
    fn in_outage(symptom: Symptom) -> Self {
        match symptom {
            Symptom::Errors => Self::Errs,
            Symptom::Unavailable => Self::Unavailable,
            Symptom::Hanging => Self::Hangs,
        }
    }
}
