//! The default breaker, as sequences of outcomes.

use super::*;
use BreakerState::{Closed, HalfOpen, Open};
use Signal::{Failure as F, Neutral as N, Success as S, Unavailable as U};

struct Bench {
    circuit: Circuit,
    now: Time,
}

impl Bench {
    fn new() -> Self {
        Self { circuit: Circuit::new(crate::Breaker::default(), Duration::from_secs(30)), now: Time(1) }
    }

    fn start(&mut self) -> Time {
        self.now.0 += 1;
        self.circuit.start(self.now, true);
        self.now
    }

    fn calls(&mut self, signals: &[Signal]) -> Admits {
        for &signal in signals {
            let call = self.start();
            self.circuit.finish(self.now, call, signal);
        }
        self.circuit.admits()
    }

    fn wait(&mut self, millis: u64) -> Admits {
        self.now = self.now + Duration::from_millis(millis);
        self.circuit.advance(self.now);
        self.circuit.admits()
    }
}

#[test]
fn a_long_run_opens_it_only_if_the_canary_fails_too() {
    let mut bench = Bench::new();
    bench.calls(&vec![S; 100_000]);
    assert_eq!(bench.calls(&[F; 24]), Admits::Any);
    assert_eq!(bench.calls(&[F]), Admits::Canary);
    assert_eq!(bench.calls(&[S; 26]), Admits::Any);
    bench.calls(&[F; 26]);
    assert_eq!(bench.circuit.state(), Open);
}

#[test]
fn good_canaries_allow_longer_runs_of_errors_but_not_of_unavailability() {
    let mut bench = Bench::new();
    for run in [25, 200, 1600, 1600] {
        assert_eq!(bench.calls(&vec![F; run - 1]), Admits::Any);
        assert_eq!(bench.calls(&[F]), Admits::Canary);
        bench.calls(&[S]);
    }
    assert_eq!(bench.calls(&[U; 25]), Admits::Canary);
}

#[test]
fn a_short_run_needs_a_quiet_second() {
    for (run, then) in [(&[F; 4][..], Admits::Any), (&[F; 5], Admits::Canary), (&[U], Admits::Canary)] {
        let mut bench = Bench::new();
        bench.calls(run);
        assert_eq!(bench.wait(999), Admits::Any);
        assert_eq!(bench.wait(2), then);
    }
}

#[test]
fn calls_still_running_break_a_run() {
    let mut bench = Bench::new();
    for _ in 0..10 {
        assert_eq!(bench.calls(&[F; 20]), Admits::Any);
        bench.start();
    }
}

#[test]
fn the_wait_doubles_to_its_cap_and_starts_over_after_closing() {
    let mut bench = Bench::new();
    for _ in 0..2 {
        bench.calls(&[F; 25]);
        for seconds in [1, 2, 4, 8, 10, 10] {
            bench.calls(&[F]);
            assert_eq!(bench.wait(seconds * 1000 - 1), Admits::Nothing);
            assert_eq!(bench.wait(1), Admits::Probe);
        }
        bench.calls(&[S; 26]);
        assert_eq!(bench.circuit.state(), Closed);
    }
}

#[test]
fn only_the_probe_decides_and_a_neutral_one_is_replaced() {
    let mut bench = Bench::new();
    let slow = bench.start();
    bench.calls(&[F; 26]);
    bench.wait(1000);
    assert_eq!(bench.calls(&[N]), Admits::Probe);
    let probe = bench.start();
    bench.circuit.finish(bench.now, slow, S);
    assert_eq!((bench.circuit.state(), bench.circuit.admits()), (HalfOpen, Admits::Nothing));
    bench.circuit.finish(bench.now, probe, S);
    assert_eq!(bench.circuit.state(), Closed);
}
