//! Random settings, traffic and mishaps, all from a seed.
//!
//! `STEADFAST_SIM_SEEDS` sets how many seeds run. `STEADFAST_SIM_SEED` replays one, and prints its calls.

mod check;
mod plan;
mod run;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use plan::Plan;
use run::Run;

const SEEDS: u64 = 400;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

fn transcript(run: &Run) -> Vec<String> {
    let calls = run.evidence.calls.iter().map(|call| {
        let (started, ended) = (call.started - run.began, call.ended.map(|ended| ended - run.began));
        let (name, result) = (call.message.payload.escape_ascii(), if call.succeeded { "ok" } else { "failed" });
        format!("{started:?} to {ended:?}: message {name} attempt {} {result}", call.attempt)
    });
    let dead = run.evidence.dead_letters.iter();
    calls
        .chain(dead.map(|dead| format!("message {} dead: {}", dead.message.payload.escape_ascii(), dead.error)))
        .collect()
}

#[test]
fn the_guarantees_hold_for_every_seed() {
    let replay = setting("STEADFAST_SIM_SEED");
    let seeds =
        replay.map_or_else(|| (0..setting("STEADFAST_SIM_SEEDS").unwrap_or(SEEDS)).collect(), |seed| vec![seed]);
    let fails = |&seed: &u64| {
        let plan = Arc::new(Plan::new(seed));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let run = run::play(seed, &plan);
            if replay.is_some() {
                println!("{}", transcript(&run).join("\n"));
            }
            check::check(&plan, run).unwrap();
        }));
        outcome.inspect_err(|_| println!("seed {seed} failed with {:?}", plan.settings)).is_err()
    };
    let failed: Vec<u64> = seeds.into_iter().filter(fails).take(20).collect();
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed; replay one with: STEADFAST_SIM_SEED={} cargo test -p steadfast --test engine every_seed",
        failed[0]
    );
}

#[test]
fn a_seed_replays_identically() {
    for seed in 0..40 {
        let [first, second] = [(); 2].map(|()| transcript(&run::play(seed, &Arc::new(Plan::new(seed)))));
        assert!(first == second, "seed {seed} ran differently the second time");
    }
}
