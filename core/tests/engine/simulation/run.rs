//! Plays a plan against a consumer.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::Evidence;
use steadfast::{Dedup, Downstream, Failure, Message, Monitor, Stats};
use tokio::time::{Instant, sleep};

use super::plan::{Arrival, Behaviour, LENGTH, Mishap, Plan, Settings, Symptom};
use crate::rig::*;

pub struct Run {
    pub began: Instant,
    pub evidence: Evidence,
    pub neighbour: Evidence,
    /// The consumer's stats at the start of each call.
    pub samples: Vec<Stats>,
}

struct World {
    plan: Arc<Plan>,
    rig: Rig,
    neighbour: Rig,
    /// The downstream that outlives the consumer, when it is shared.
    shared: Option<Downstream>,
    dedup: Dedup,
    called: Mutex<HashSet<usize>>,
    monitor: Mutex<Monitor>,
    samples: Mutex<Vec<Stats>>,
}

/// The index of the arrival behind a payload, if it was planned.
pub fn index_of(payload: &[u8]) -> Option<usize> {
    std::str::from_utf8(payload).ok()?.parse().ok()
}

pub fn play(seed: u64, plan: &Arc<Plan>) -> Run {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let world = Arc::new(World {
            plan: Arc::clone(plan),
            rig: Rig::seeded(plan.settings.mode, seed),
            neighbour: Rig::seeded(Mode::Queue, seed),
            shared: plan.settings.neighbour.then(|| downstream(&plan.settings)),
            dedup: Dedup::header("id"),
            called: Mutex::default(),
            monitor: Mutex::default(),
            samples: Mutex::default(),
        });
        let neighbour = world.start_neighbour();
        let ((), running) = tokio::join!(world.publish(), world.suffer_mishaps());
        world.heal(running).await;
        if let Some(running) = neighbour {
            world.neighbour.finish(running, secs(120)).await;
        }
        let (evidence, neighbour) = (world.rig.evidence(), world.neighbour.evidence());
        Run { began: world.rig.began, evidence, neighbour, samples: world.samples.lock().clone() }
    })
}

fn downstream(settings: &Settings) -> Downstream {
    let downstream = Downstream::new("payments").concurrency(settings.concurrency).timeout(settings.timeout);
    settings.rate.into_iter().fold(downstream, Downstream::rate)
}

impl World {
    fn start(self: &Arc<Self>) -> Running {
        let settings = &self.plan.settings;
        let downstream = self.shared.clone().unwrap_or_else(|| downstream(settings));
        let mut consumer = self.rig.consumer().retry(settings.retry.clone()).downstream(downstream);
        consumer = consumer.buffer(settings.buffer).grace(settings.grace);
        if settings.dedup {
            consumer = consumer.dedup(self.dedup.clone());
        }
        let world = Arc::clone(self);
        let running = self.rig.start(consumer, move |message| async move { world.handle(message).await });
        *self.monitor.lock() = running.monitor.clone();
        running
    }

    fn start_neighbour(self: &Arc<Self>) -> Option<Running> {
        let (consumer, world) = (self.neighbour.consumer().downstream(self.shared.clone()?), Arc::clone(self));
        self.neighbour.trickle(ms(300), LENGTH, 10);
        Some(self.neighbour.start(consumer, move |message| async move { world.handle(message).await }))
    }

    async fn publish(&self) {
        for (index, &Arrival { at, key, padding, id, .. }) in self.plan.arrivals.iter().enumerate() {
            if self.rig.began.elapsed() < at {
                self.rig.until(at).await;
            }
            let message =
                TestMessage { key: key.map(|key| key.to_string().into()), ..TestMessage::new(index.to_string()) };
            self.rig.publish(message.header("id", id.to_string()).header("padding", vec![0; padding]));
        }
    }

    async fn suffer_mishaps(self: &Arc<Self>) -> Running {
        let mut running = self.start();
        for &(at, mishap) in &self.plan.settings.mishaps {
            self.rig.until(at).await;
            match mishap {
                Mishap::Rebalance => self.rig.broker.rebalance(),
                Mishap::Disconnect => self.rig.broker.disconnect(),
                Mishap::Stop { down_for } => {
                    let asked = Instant::now();
                    running.stop().await.unwrap();
                    assert!(asked.elapsed() <= self.plan.settings.grace + ms(5), "the stop passed its deadline");
                    sleep(down_for + ms(1)).await;
                    running = self.start();
                }
                Mishap::Crash { down_for } => {
                    running.crash().await;
                    sleep(down_for).await;
                    running = self.start();
                }
            }
        }
        running
    }

    /// Poison is known only by contrast, so a healthy message comes now and then until all has drained.
    async fn heal(&self, running: Running) {
        let outages = self.plan.settings.outages.iter();
        self.rig.until(outages.map(|(span, _)| span.end).fold(LENGTH, Ord::max)).await;
        // Poison in one lane is worked through a message at a time, so the limit is on the wait for the next.
        let mut progress = (0, 0);
        for round in 0.. {
            if self.rig.drains_within(secs(20)).await {
                break;
            }
            let dead = self.rig.broker.dead_letters().len();
            if dead > progress.1 {
                progress = (round, dead);
            }
            if round == progress.0 + 100 {
                let calls = self.rig.history.calls();
                let last = calls.iter().rev().take(12).rev().map(|call| {
                    let behaviour =
                        index_of(&call.message.payload).map(|index| (index, self.plan.arrivals[index].behaviour));
                    (call.started - self.rig.began, behaviour, call.attempt)
                });
                panic!("it never drained: {:?}\nlast calls: {:?}", running.monitor.status(), Vec::from_iter(last));
            }
            self.rig.publish(TestMessage::new(format!("witness {round}")));
        }
        sleep(ms(1)).await;
        let Stats { running, waiting, buffered, buffered_bytes, parked, .. } = running.stop().await.unwrap();
        assert_eq!([running, waiting, buffered, buffered_bytes, parked], [0; 5], "something leaked");
    }

    async fn handle(&self, message: Message) -> Handled {
        self.samples.lock().push(self.monitor.lock().status().stats);
        let index = index_of(message.payload());
        let first = index.is_some_and(|index| self.called.lock().insert(index));
        let arrival = index.map(|index| &self.plan.arrivals[index]);
        let now = self.rig.began.elapsed();
        let outage = self.plan.settings.outages.iter().find(|(span, _)| span.contains(&now));
        if let Some(arrival) = arrival.filter(|arrival| !arrival.latency.is_zero()) {
            sleep(arrival.latency).await;
        }
        match (outage.map(|(_, symptom)| symptom), arrival.map(|arrival| arrival.behaviour)) {
            (Some(Symptom::Unavailable), _) | (None, Some(Behaviour::ClaimsAnOutage)) => unavailable(),
            (Some(Symptom::Errors), _) | (None, Some(Behaviour::Errs)) => error(),
            (Some(Symptom::Hanging), _) | (None, Some(Behaviour::Hangs)) => std::future::pending().await,
            (None, Some(Behaviour::Panics)) => panic_quietly(),
            (None, Some(Behaviour::Rejected)) => Err(Failure::reject("no")),
            (None, Some(Behaviour::FailsOnce)) if first => error(),
            (None, Some(Behaviour::DefersOnce(delay))) if first => Err(Failure::retry_after(delay)),
            (None, _) => Ok(()),
        }
    }
}
