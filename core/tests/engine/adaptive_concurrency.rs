//! Finding a capacity that changes. Run with `--nocapture` for the ratios.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::testing::TestMessage;
use steadfast::{AdaptiveConcurrency, Downstream, Failure, Retry, Stats};
use tokio::time::sleep;

use crate::rig::*;

const CEILING: usize = 256;
/// How many calls at once the downstream can serve, in turn.
const CAPACITIES: [usize; 3] = [24, 8, 40];
const PHASE: Duration = secs(60);
const FIXED_LIMITS: [usize; 5] = [8, 24, 40, 44, CEILING];

/// What the downstream does with more calls than its capacity.
#[derive(Clone, Copy, Debug)]
enum Overload {
    Queues,
    /// Its throughput falls as the load rises.
    Collapses,
    Errs,
    SlowsDown,
    /// It has no limit, but three calls in ten fail at any load.
    IsOnlyFlaky,
}

struct Server {
    overload: Overload,
    began: tokio::time::Instant,
    random: Mutex<fastrand::Rng>,
    /// Each call in progress holds a clone.
    load: Arc<()>,
}

impl Server {
    async fn call(self: Arc<Self>) -> Handled {
        let phase = (self.began.elapsed().as_secs() / PHASE.as_secs()) as usize;
        let excess = Arc::strong_count(&self.load) as f64 / CAPACITIES[phase % CAPACITIES.len()] as f64;
        let (work, unlucky) = {
            let mut random = self.random.lock();
            (ms(random.u64(50..=150)), random.u8(..10) < 3)
        };
        let slowdown = match self.overload {
            Overload::Errs | Overload::SlowsDown if excess > 1.0 => {
                sleep(ms(20)).await;
                return if matches!(self.overload, Overload::Errs) {
                    error()
                } else {
                    Err(Failure::slow_down(secs(1)))
                };
            }
            Overload::Queues => excess.max(1.0),
            Overload::Collapses => excess.max(1.0).powi(2),
            _ => 1.0,
        };
        let _in_progress = Arc::clone(&self.load);
        sleep(work.mul_f64(slowdown)).await;
        if unlucky && matches!(self.overload, Overload::IsOnlyFlaky) { error() } else { Ok(()) }
    }
}

/// Returns the successes, and the limit at the end of each phase.
async fn play(overload: Overload, downstream: Downstream, seed: u64) -> (u64, Vec<usize>) {
    let rig = Rig::seeded(Mode::Unordered, seed);
    let random = Mutex::new(fastrand::Rng::with_seed(seed));
    let server = Arc::new(Server { overload, began: rig.began, random, load: Arc::default() });
    let consumer = rig.consumer().retry(Retry::default().attempts(100)).downstream(downstream.clone());
    let running = Running::new(consumer.raw(move |_| server.call()));
    let (mut published, mut limits) = (0, Vec::new());
    for _ in CAPACITIES {
        for _ in 0..PHASE.as_secs() {
            let Stats { succeeded, waiting, .. } = running.stats();
            while published < succeeded as usize + waiting + 1000 {
                rig.broker.publish(TestMessage::default());
                published += 1;
            }
            sleep(secs(1)).await;
        }
        limits.push(downstream.status().limit);
    }
    let succeeded = running.stats().succeeded;
    running.crash().await;
    (succeeded, limits)
}

fn limited_to(concurrency: usize) -> Downstream {
    Downstream::new("payments").concurrency(concurrency).timeout(secs(2))
}

fn adaptive(ceiling: usize) -> Downstream {
    limited_to(ceiling).adaptive_concurrency(AdaptiveConcurrency::default())
}

async fn keeps_up_with_the_best_fixed_limit(overload: Overload) {
    let mut best = (0, 0);
    for limit in FIXED_LIMITS {
        best = best.max((play(overload, limited_to(limit), 0).await.0, limit));
    }
    for seed in 0..2 {
        let (goodput, limits) = play(overload, adaptive(CEILING), seed).await;
        let ratio = goodput as f64 / best.0 as f64;
        println!("{overload:?}: {ratio:.2} of the best fixed limit, {}; limits {limits:?}", best.1);
        assert!(ratio >= 0.8);
        assert!(limits.iter().zip(CAPACITIES).all(|(limit, capacity)| (capacity / 2..=capacity * 2).contains(limit)));
    }
}

#[tokio::test(start_paused = true)]
async fn against_a_downstream_that_queues() {
    keeps_up_with_the_best_fixed_limit(Overload::Queues).await;
}

#[tokio::test(start_paused = true)]
async fn against_a_downstream_that_collapses() {
    keeps_up_with_the_best_fixed_limit(Overload::Collapses).await;
}

#[tokio::test(start_paused = true)]
async fn against_a_downstream_that_sheds_with_errors() {
    keeps_up_with_the_best_fixed_limit(Overload::Errs).await;
}

#[tokio::test(start_paused = true)]
async fn against_a_downstream_that_sheds_with_slow_downs() {
    keeps_up_with_the_best_fixed_limit(Overload::SlowsDown).await;
}

#[tokio::test(start_paused = true)]
async fn errors_that_load_does_not_cause_do_not_lower_it() {
    let (fixed, _) = play(Overload::IsOnlyFlaky, limited_to(20), 0).await;
    let (goodput, limits) = play(Overload::IsOnlyFlaky, adaptive(20), 0).await;
    let ratio = goodput as f64 / fixed as f64;
    println!("flaky: {ratio:.2} of the ceiling; limits {limits:?}");
    assert!(ratio >= 0.8 && limits.iter().all(|&limit| limit <= 20));
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_free_and_the_limit_comes_back() {
    for mode in MODES {
        let (rig, downstream) = (Rig::new(mode), adaptive(32));
        rig.burst("ok", 4000);
        let outage = rig.began + ms(500)..rig.began + secs(60);
        let consumer = rig.consumer().retry(hasty()).downstream(downstream.clone());
        let running = rig.start(consumer, move |_| down_during(outage, error));
        assert_eq!(rig.finish(running, secs(75)).await.dead_letters, []);
        assert!(downstream.status().limit >= 24, "{:?}", downstream.status());
    }
}
