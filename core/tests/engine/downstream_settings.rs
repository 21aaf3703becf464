//! A downstream's settings, from TOML and from Rust.

use steadfast::{AdaptiveConcurrency, AdaptiveTimeout, Breaker, BreakerMode, Downstream, Error};

use crate::rig::*;

fn refused_key(result: Result<(), Error>) -> String {
    let Err(Error::Setting { key, problem }) = result else { panic!("{result:?}") };
    assert!(["; use ", "; add ", "; keep "].iter().any(|remedy| problem.contains(remedy)), "{problem}");
    key
}

#[test]
fn toml_reaches_every_setting() {
    let read: Downstream = toml::from_str(
        r#"
        adaptive_concurrency = { floor = 2 }
        adaptive_timeout = { factor = 4, floor = "200ms" }
        [breaker]
        consecutive_failures = 7
        failure_rate = 0.5
        slow_call_rate = 0.8
        slower_than = "4s"
        window_time = "20s"
        min_calls = 5
        probes = 4
        open_multiplier = 1.5
        ramp_from = 8
        count_rejects = true
        mode = "metrics_only"
        "#,
    )
    .unwrap();
    read.validate().unwrap();
    let triggers = Breaker::default().consecutive_failures(7).failure_rate(0.5).slow_call_rate(0.8, secs(4));
    let breaker = triggers.window_time(secs(20)).min_calls(5).probes(4).open_multiplier(1.5).ramp_from(8);
    let built = Downstream::default()
        .adaptive_concurrency(AdaptiveConcurrency::default().floor(2))
        .adaptive_timeout(AdaptiveTimeout::default().factor(4.0).floor(ms(200)))
        .breaker(breaker.count_rejects(true).mode(BreakerMode::MetricsOnly));
    assert_eq!(format!("{read:?}"), format!("{built:?}"));
}

#[test]
fn a_mistake_names_its_key_and_a_remedy() {
    for (text, key) in [
        ("breaker.failure_rate = nan", "breaker.failure_rate"),
        ("breaker.failure_rate = 50", "breaker.failure_rate"),
        ("breaker = { slow_call_rate = nan, slower_than = '1s' }", "breaker.slow_call_rate"),
        ("breaker.slow_call_rate = 0.5", "breaker.slower_than"),
        ("breaker.slower_than = '1s'", "breaker.slower_than"),
        ("breaker.open_multiplier = 0.5", "breaker.open_multiplier"),
        ("breaker.open_multiplier = nan", "breaker.open_multiplier"),
        ("breaker.probes = 0", "breaker.probes"),
        ("breaker.consecutive_failures = 0", "breaker.consecutive_failures"),
        ("breaker.min_calls = 5", "breaker.min_calls"),
        ("breaker = { failure_rate = 0.5, window_calls = 0 }", "breaker.window_calls"),
        ("breaker = { failure_rate = 0.5, window_time = '0s' }", "breaker.window_time"),
        ("breaker = { failure_rate = 0.5, window_calls = 5, window_time = '1s' }", "breaker.window_time"),
        ("breaker = { ramp = false, ramp_from = 2 }", "breaker.ramp_from"),
        ("adaptive_timeout.factor = nan", "adaptive_timeout.factor"),
        ("adaptive_timeout.floor = '31s'", "adaptive_timeout.floor"),
        ("adaptive_concurrency.floor = 0", "adaptive_concurrency.floor"),
        ("adaptive_concurrency.floor = 65", "adaptive_concurrency.floor"),
    ] {
        let downstream: Downstream = toml::from_str(text).unwrap();
        assert_eq!(refused_key(downstream.validate()), key, "{text}");
        assert_eq!(downstream.status().running, 0, "even these have a status");
    }
}

#[test]
fn a_refused_change_changes_nothing() {
    let downstream = Downstream::new("payments")
        .adaptive_concurrency(AdaptiveConcurrency::default().floor(4))
        .adaptive_timeout(AdaptiveTimeout::default().floor(secs(2)));
    let before = downstream.status();
    assert_eq!(refused_key(downstream.set_concurrency(0)), "concurrency");
    assert_eq!(refused_key(downstream.set_concurrency(3)), "adaptive_concurrency.floor");
    assert_eq!(refused_key(downstream.set_rate(Some(f64::NAN))), "rate");
    assert_eq!(refused_key(downstream.set_timeout(ms(0))), "timeout");
    assert_eq!(refused_key(downstream.set_timeout(secs(1))), "adaptive_timeout.floor");
    assert_eq!(downstream.status(), before);
}
