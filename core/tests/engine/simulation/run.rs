//! Plays a plan against a consumer.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use steadfast::Stats;
use steadfast::testing::TestMessage;
use tokio::time::{Instant, sleep};

use super::journal::Run;
use super::plan::{Arrival, LENGTH, Mishap, Plan};
use super::world::World;
use crate::rig::*;

/// Real time in which virtual time must have moved.
const SPIN_LIMIT: Duration = secs(5);
const MOST_PROCESSES: usize = 1000;

pub fn play(seed: u64, plan: &Arc<Plan>, watch: impl FnOnce(&World)) -> Run {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let world = World::new(seed, plan);
        let ended = tokio::select! {
            biased;
            ended = world.live() => ended,
            () = time_stands_still() => Err("it spins"),
        };
        watch(&world);
        let status = world.monitors.lock().last().unwrap().status();
        ended.unwrap_or_else(|problem| panic!("{problem} at {:?}: {status:?}", world.rig.began.elapsed()));
        Run {
            began: world.rig.began,
            length: world.rig.began.elapsed(),
            evidence: world.rig.evidence(),
            neighbour: world.neighbour.evidence(),
            journal: std::mem::take(&mut world.journal.lock()),
            totals: world.monitors.lock().iter().map(|monitor| monitor.status().stats).collect(),
            wakes: runtime.metrics().worker_park_count(0),
        }
    })
}

/// Virtual time moves only when every task is idle, so only another thread can notice one that never is.
async fn time_stands_still() {
    let (_watching, watched) = mpsc::channel::<()>();
    let (tick, mut ticks) = tokio::sync::mpsc::unbounded_channel();
    std::thread::spawn(move || {
        while watched.recv_timeout(SPIN_LIMIT) == Err(mpsc::RecvTimeoutError::Timeout) && tick.send(()).is_ok() {}
    });
    let mut last_seen = None;
    while ticks.recv().await.is_some() && last_seen.replace(Instant::now()) != Some(Instant::now()) {}
}

impl World {
    async fn live(self: &Arc<Self>) -> Result<(), &'static str> {
        let neighbour = self.plan.settings.neighbour.then(|| self.start_neighbour());
        if let Some(every) = self.plan.layout.releases_every {
            let world = Arc::clone(self);
            tokio::spawn(async move { world.release_keys(every).await });
        }
        let mut running = self.start();
        let consume = async {
            for &(at, mishap) in &self.plan.settings.mishaps {
                running = self.supervise(running, self.rig.until(at)).await?.0;
                running = self.suffer(running, mishap).await;
            }
            self.heal(running).await
        };
        let ((), (), drained) = tokio::join!(self.publish(), self.make_changes(), consume);
        drained?;
        if let Some(running) = neighbour {
            self.neighbour.finish(running, secs(120)).await;
        }
        Ok(())
    }

    async fn publish(&self) {
        for (index, &Arrival { at, key, padding, id, route, tenant, .. }) in self.plan.arrivals.iter().enumerate() {
            if self.rig.began.elapsed() < at {
                self.rig.until(at).await;
            }
            let message =
                TestMessage { key: key.map(|key| key.to_string().into()), ..TestMessage::new(index.to_string()) };
            let message = message.header("id", id.to_string()).header("padding", vec![0; padding]);
            let route = route.map(|route| route.to_string()).unwrap_or_default();
            self.rig.publish(message.header("route", route).header("tenant", tenant.to_string()));
        }
    }

    /// Restarts the consumer whenever a message kills it, until `wait` ends.
    async fn supervise<T>(
        self: &Arc<Self>,
        mut running: Running,
        wait: impl Future<Output = T>,
    ) -> Result<(Running, T), &'static str> {
        let mut wait = std::pin::pin!(wait);
        while self.monitors.lock().len() < MOST_PROCESSES {
            let died = Arc::clone(&self.process.lock().died);
            tokio::select! {
                biased;
                () = died.notified() => running = self.suffer(running, Mishap::Crash { down_for: ms(100) }).await,
                ended = &mut wait => return Ok((running, ended)),
            }
        }
        Err("it never stopped dying")
    }

    async fn suffer(self: &Arc<Self>, running: Running, mishap: Mishap) -> Running {
        let is_graceful = matches!(mishap, Mishap::Rebalance | Mishap::Stop { .. });
        self.journal.lock().handovers.push((Instant::now(), is_graceful));
        match mishap {
            Mishap::Rebalance => self.rig.broker.rebalance(),
            Mishap::Disconnect => self.rig.broker.disconnect(),
            Mishap::Stop { down_for } => {
                let asked = Instant::now();
                running.stop().await.unwrap();
                assert!(asked.elapsed() <= self.plan.settings.grace + ms(5), "the stop passed its deadline");
                sleep(down_for + ms(1)).await;
                return self.start();
            }
            Mishap::Crash { down_for } => {
                running.crash().await;
                sleep(down_for).await;
                return self.start();
            }
        }
        running
    }

    fn rescued_poison(&self) -> usize {
        let calls = self.rig.history.calls();
        calls.iter().filter(|call| call.succeeded && self.plan.behaviour(&call.message.payload).is_poison()).count()
    }

    /// Poison is known only by contrast, so each route gets a healthy message now and then until all has drained.
    async fn heal(self: &Arc<Self>, mut running: Running) -> Result<(), &'static str> {
        let Plan { settings, layout, arrivals } = &*self.plan;
        let ends = settings.outages.iter().map(|(span, _)| span.end).chain(layout.changes.iter().map(|&(at, _)| at));
        let end = ends.chain(arrivals.last().map(|last| last.at + ms(1))).fold(LENGTH, Ord::max);
        running = self.supervise(running, self.rig.until(end)).await?.0;
        // Poison in one lane is worked through a message at a time, so the limit is on the wait for the next.
        let (mut progress, mut drained) = ((0, 0), false);
        for round in 0.. {
            // Uneven, or it could always meet a cycle of retries at the same point.
            let gap = secs(15) + ms(round * 1370 % 10_000);
            (running, drained) = self.supervise(running, self.rig.drains_within(gap)).await?;
            let dead = self.rig.broker.dead_letters().len() + self.rescued_poison();
            if dead > progress.1 {
                progress = (round, dead);
            }
            if drained || round == progress.0 + 100 {
                break;
            }
            for route in 0..layout.routes.len() {
                self.rig
                    .publish(TestMessage::new(format!("witness {round} {route}")).header("route", route.to_string()));
            }
        }
        if !drained {
            return Err("it never drained");
        }
        sleep(ms(1)).await;
        // Read before the stop, which forgets all that is at rest.
        let status = running.monitor.status();
        let Stats { running: calls, waiting, buffered, buffered_bytes, parked, set_aside, held_keys, .. } =
            status.stats;
        let of_routes = status.routes.iter().map(|route| route.running + route.set_aside).sum();
        if [calls, waiting, buffered, buffered_bytes, parked, set_aside, held_keys, of_routes] != [0; 8] {
            return Err("something leaked");
        }
        running.stop().await.unwrap();
        let holds_slots = self.process.lock().downstreams.iter().any(|downstream| downstream.status().running > 0);
        if holds_slots && !settings.neighbour { Err("a downstream's slot leaked") } else { Ok(()) }
    }
}
