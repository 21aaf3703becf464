//! The real engine and [`state`](crate::state) against a simulated cluster, on virtual time and from a seed.
//!
//! `STEADFAST_SIM_SEEDS` sets how many seeds run. `STEADFAST_SIM_SEED` replays one, and prints all that happened.

mod audit;
mod check;
mod cluster;
mod fleet;
mod group;
mod handler;
mod log;
mod member;
mod plan;
mod producer;
mod rare;
mod readers;
mod run;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rare::Rare;

const SEEDS: u64 = 300;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn pick<T: Copy>(rng: &mut fastrand::Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn the_guarantees_hold_for_every_seed() {
    let replay = setting("STEADFAST_SIM_SEED");
    let seeds = replay.map_or_else(|| 0..setting("STEADFAST_SIM_SEEDS").unwrap_or(SEEDS), |seed| seed..seed + 1);
    let mut reached = BTreeMap::<Rare, u32>::new();
    let fails = |&seed: &u64| {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let cluster = run::play(seed, replay.is_some());
            let cluster = &mut *cluster.lock();
            if let Some(transcript) = &cluster.audit.transcript {
                println!("{:?}\n{}", cluster.plan.settings, transcript.join("\n"));
            }
            let outcome = check::check(cluster);
            cluster.audit.reached.iter().for_each(|&path| *reached.entry(path).or_default() += 1);
            outcome
        }));
        let outcome = outcome.unwrap_or_else(|_| Err("it panicked".into()));
        outcome.inspect_err(|fault| println!("seed {seed}: {fault}")).is_err()
    };
    let failed: Vec<u64> = seeds.clone().filter(fails).take(20).collect();
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed; replay one with: STEADFAST_SIM_SEED={} cargo test -p steadfast-kafka --lib every_seed",
        failed[0]
    );
    println!("seeds that reached each rare path: {reached:?}");
    let missed: Vec<_> = Rare::ALL.iter().filter(|path| !reached.contains_key(path)).collect();
    assert!(missed.is_empty() || seeds.end - seeds.start < SEEDS, "no seed reached {missed:?}");
}

#[test]
fn a_seed_replays_identically() {
    for seed in 0..12 {
        let [first, second] = [(); 2].map(|()| run::play(seed, true).lock().audit.transcript.take().unwrap());
        let difference = first.iter().zip(&second).find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()), "seed {seed} ran differently the second time");
    }
}
