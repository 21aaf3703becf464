//! The rate-based breaker gives the answers that Resilience4j gives for the same settings and distinct messages.

use super::*;
use BreakerState::{Closed, HalfOpen, Open};
use Signal::{Failure as F, Neutral as Ignored, Success as S};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn settings() -> Breaker {
    let rates = Breaker::default().failure_rate(0.5).slow_call_rate(0.5, ms(4000));
    rates.window_time(ms(20_000)).min_calls(5).open_for(ms(5000)).open_multiplier(1.0).probes(4)
}

struct Bench {
    circuit: Circuit,
    now: Time,
}

impl Bench {
    fn new(settings: Breaker) -> Self {
        settings.validate().unwrap();
        Self { circuit: Circuit::new(settings, ms(30_000)), now: Time(1) }
    }

    fn half_open() -> Self {
        let mut bench = Self::new(settings());
        bench.calls(&[F; 5]);
        bench.wait(5000);
        bench
    }

    fn start(&mut self, votes: bool) -> Option<Time> {
        self.now.0 += 1;
        (self.circuit.admits() != Admits::Nothing).then(|| self.circuit.start(self.now, votes)).map(|()| self.now)
    }

    fn timed(&mut self, calls: &[(Signal, u64)]) -> BreakerState {
        for &(signal, millis) in calls {
            let call = self.start(true).unwrap();
            self.now = self.now + ms(millis);
            self.circuit.finish(self.now, call, signal);
        }
        self.circuit.state()
    }

    fn calls(&mut self, signals: &[Signal]) -> BreakerState {
        self.timed(&signals.iter().map(|&signal| (signal, 0)).collect::<Vec<_>>())
    }

    fn wait(&mut self, millis: u64) -> BreakerState {
        self.now = self.now + ms(millis);
        self.circuit.advance(self.now);
        self.circuit.state()
    }

    fn rates(&mut self) -> Option<(f64, f64)> {
        self.circuit.tally(self.now).map(|tally| (tally.failure_rate(), tally.slow_rate()))
    }
}

#[test]
fn a_success_can_trip_it() {
    let mut bench = Bench::new(settings());
    assert_eq!((bench.calls(&[F, F, F, S]), bench.rates()), (Closed, None));
    assert_eq!((bench.calls(&[S]), bench.rates()), (Open, Some((0.6, 0.0))));
}

#[test]
fn the_threshold_is_inclusive() {
    let mut bench = Bench::new(settings());
    assert_eq!((bench.calls(&[S, S, S, F, F]), bench.rates()), (Closed, Some((0.4, 0.0))));
    assert_eq!(bench.calls(&[F]), Open);
}

#[test]
fn slow_calls_trip_it_and_one_at_the_limit_is_not_slow() {
    for (millis, state, slow) in [(5000, Open, 0.6), (4000, Closed, 0.0)] {
        let mut bench = Bench::new(settings());
        assert_eq!(bench.timed(&[(F, millis), (S, millis), (F, 0), (S, 0), (S, millis)]), state);
        assert_eq!(bench.rates(), Some((0.4, slow)));
    }
}

#[test]
fn it_refuses_while_open_and_then_counts_afresh() {
    let mut bench = Bench::new(settings());
    bench.calls(&[F; 5]);
    assert_eq!((bench.wait(3000), bench.start(true)), (Open, None));
    assert_eq!(bench.wait(3000), HalfOpen);
    assert_eq!((bench.calls(&[S; 3]), bench.calls(&[S])), (HalfOpen, Closed));
}

#[test]
fn half_open_admits_its_permits_and_one_more_for_each_released() {
    let mut bench = Bench::half_open();
    let probes = [(); 4].map(|()| bench.start(true).unwrap());
    assert_eq!(bench.start(true), None);
    bench.circuit.finish(bench.now, probes[1], Ignored);
    assert_eq!([(); 2].map(|()| bench.start(true).is_some()), [true, false]);
}

#[test]
fn the_rate_of_the_probes_decides() {
    let rounds =
        [(&[F, F, S, F][..], Open), (&[F, F, S, S], Open), (&[F, S, S, S], Closed), (&[S, S, S, Ignored, F], Closed)];
    for (probes, state) in rounds {
        let (mut bench, (last, first)) = (Bench::half_open(), probes.split_last().unwrap());
        assert_eq!((bench.calls(first), bench.calls(&[*last])), (HalfOpen, state), "{probes:?}");
        if state == Closed {
            assert_eq!((bench.calls(&[F; 4]), bench.rates()), (Closed, None), "the window was not empty");
        }
    }
}

#[test]
fn slow_probes_open_it_again() {
    assert_eq!(Bench::half_open().timed(&[(S, 5000), (S, 5000), (S, 0), (S, 0)]), Open);
}

#[test]
fn the_minimum_is_clamped_to_a_count_window() {
    let mut bench = Bench::new(Breaker::default().failure_rate(0.5).window_calls(5).min_calls(100));
    assert_eq!((bench.calls(&[F; 4]), bench.calls(&[F])), (Closed, Open));
}

#[test]
fn the_modes_refuse_ignore_and_measure() {
    let mut forced = Bench::new(settings().mode(BreakerMode::ForcedOpen));
    assert_eq!((forced.wait(1_000_000), forced.start(true)), (Open, None));
    for (mode, rates) in [(BreakerMode::Disabled, None), (BreakerMode::MetricsOnly, Some((1.0, 0.0)))] {
        let mut bench = Bench::new(settings().mode(mode));
        assert_eq!((bench.calls(&[F; 100]), bench.wait(5000), bench.rates()), (Closed, Closed, rates));
        assert_eq!(bench.circuit.would_open(bench.now), rates.is_some());
    }
}

#[test]
fn the_wait_grows_by_its_multiplier_and_starts_over_after_closing() {
    let mut bench = Bench::new(settings().open_multiplier(1.5).max_open_for(ms(60_000)));
    for _ in 0..2 {
        bench.calls(&[F]);
        for millis in [5000, 7500, 11_250] {
            bench.calls(&[F; 4]);
            assert_eq!((bench.wait(millis - 1), bench.wait(1)), (Open, HalfOpen));
        }
        assert_eq!(bench.calls(&[S; 4]), Closed);
    }
}

#[test]
fn a_late_result_is_no_probe() {
    let mut bench = Bench::new(settings());
    let early = [(); 5].map(|()| bench.start(true).unwrap());
    let late = bench.start(true).unwrap();
    early.into_iter().for_each(|call| bench.circuit.finish(bench.now, call, F));
    bench.wait(5000);
    bench.calls(&[S; 3]);
    bench.circuit.finish(bench.now, late, S);
    assert_eq!(bench.circuit.state(), HalfOpen);
}

#[test]
fn retries_count_toward_no_trigger() {
    let mut bench = Bench::new(settings().consecutive_failures(2));
    for _ in 0..100 {
        let retry = bench.start(false).unwrap();
        bench.circuit.finish(bench.now, retry, F);
    }
    assert_eq!((bench.calls(&[F, S, F]), bench.rates()), (Closed, None));
    assert_eq!(bench.calls(&[F]), Open);
}
