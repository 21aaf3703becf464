//! Random settings, policies, traffic and mishaps, all from a seed.
//!
//! `STEADFAST_SIM_SEEDS` sets how many seeds run, from `STEADFAST_SIM_FIRST`. `STEADFAST_SIM_SEED` replays one, and
//! prints its calls.

mod check;
mod features;
mod journal;
mod layout;
mod operator;
mod plan;
mod process;
mod run;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use plan::Plan;
use world::World;

const SEEDS: u64 = 400;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn transcript(world: &World) -> Vec<String> {
    let (evidence, journal, began) = (world.rig.evidence(), world.journal.lock(), world.rig.began);
    let calls = evidence.calls.iter().zip(&journal.visits).map(|(call, visit)| {
        let (started, ended) = (call.started - began, call.ended.map(|ended| ended - began));
        let (name, result) = (call.message.payload.escape_ascii(), if call.succeeded { "ok" } else { "failed" });
        let (behaviour, station) = (world.plan.behaviour(&call.message.payload), visit.station);
        let batch = format!("{} of {}", visit.place + 1, visit.of);
        format!(
            "{started:?} to {ended:?}: message {name} ({behaviour:?}) {station:?} {batch} attempt {} {result}",
            call.attempt
        )
    });
    let dead = evidence.dead_letters.iter();
    let dead = dead.map(|dead| format!("message {} dead: {}", dead.message.payload.escape_ascii(), dead.error));
    let releases =
        journal.releases.iter().map(|&(at, offset, how)| format!("{:?}: message {offset} {how:?}", at - began));
    calls.chain(dead).chain(releases).collect()
}

#[test]
fn the_guarantees_hold_for_every_seed() {
    let (replay, first) = (setting("STEADFAST_SIM_SEED"), setting("STEADFAST_SIM_FIRST").unwrap_or(0));
    let seeds = replay.map_or(first..first + setting("STEADFAST_SIM_SEEDS").unwrap_or(SEEDS), |seed| seed..seed + 1);
    let fails = |&seed: &u64| {
        let plan = Arc::new(Plan::new(seed));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let run = run::play(seed, &plan, |world| {
                replay.into_iter().for_each(|_| println!("{}", transcript(world).join("\n")));
            });
            check::check(&plan, &run).unwrap();
        }));
        outcome.inspect_err(|_| println!("seed {seed} failed with {:?}\n{:?}", plan.settings, plan.layout)).is_err()
    };
    let failed: Vec<u64> = std::thread::scope(|scope| {
        let shares = [0, 1].map(|first| seeds.clone().skip(first).step_by(2));
        let threads = shares.map(|share| scope.spawn(move || Vec::from_iter(share.filter(fails).take(10))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed; replay one with: STEADFAST_SIM_SEED={} cargo test -p steadfast --test engine every_seed",
        failed[0]
    );
}

#[test]
fn a_seed_replays_identically() {
    for seed in 0..setting("STEADFAST_SIM_SEEDS").unwrap_or(SEEDS) / 10 {
        let [first, second] = [(); 2].map(|()| {
            let mut lines = Vec::new();
            run::play(seed, &Arc::new(Plan::new(seed)), |world| lines = transcript(world));
            lines
        });
        assert!(first == second, "seed {seed} ran differently the second time");
    }
}
