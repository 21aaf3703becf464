//! Modes, and changes to a downstream that is in use.

use steadfast::testing::guarantees::poison_is_contained;
use steadfast::{Breaker, BreakerMode, BreakerState, Downstream};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn forcing_it_open_stops_calls_and_refunds_those_in_progress() {
    for mode in MODES {
        let (rig, downstream) = (Rig::new(mode), Downstream::new("payments"));
        rig.burst("ok", 3);
        let outage = rig.began..rig.began + secs(600);
        let consumer = rig.consumer().retry(hasty().attempts(1)).downstream(downstream.clone());
        let running = rig.start(consumer, move |_| down_during(outage, error));
        sleep(ms(5)).await;
        downstream.set_breaker_mode(BreakerMode::ForcedOpen);
        rig.burst("ok", 100);
        rig.until(secs(601)).await;
        assert_eq!((running.is_paused(), rig.history.calls().len()), (true, 3));
        downstream.set_breaker_mode(BreakerMode::Normal);
        sleep(ms(5)).await;
        assert_eq!(downstream.status().running, 4);
        assert_eq!(rig.finish(running, ms(100)).await.dead_letters, []);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_outlasts_the_forcing_is_still_free() {
    for mode in MODES {
        let (rig, downstream) = (Rig::new(mode), Downstream::new("payments"));
        rig.burst("ok", 10);
        let outage = rig.began..rig.began + secs(120);
        let consumer = rig.consumer().retry(hasty()).downstream(downstream.clone());
        let running = rig.start(consumer, move |_| down_during(outage, error));
        for breaker in [BreakerMode::ForcedOpen, BreakerMode::Normal] {
            sleep(secs(20)).await;
            downstream.set_breaker_mode(breaker);
        }
        assert_eq!(rig.finish(running, secs(100)).await.dead_letters, []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_breaker_that_may_not_open_still_gives_verdicts() {
    for mode in MODES {
        for (breaker, rate) in [(BreakerMode::Disabled, None), (BreakerMode::MetricsOnly, Some(1.0))] {
            let (rig, downstream) =
                (Rig::new(mode), Downstream::new("payments").breaker(Breaker::default().mode(breaker)));
            rig.burst("bad", 100);
            let running = rig.start(rig.consumer().retry(hasty()).downstream(downstream.clone()), fail_bad);
            assert_eq!(running.time_paused(secs(2)).await, ms(0));
            let evidence = rig.finish(running, secs(3)).await;
            poison_is_contained(&evidence, is_bad).unwrap();
            let status = downstream.status();
            assert_eq!((evidence.calls.len(), status.failure_rate, status.would_open), (300, rate, rate.is_some()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn disabling_an_open_breaker_lets_its_poison_drain() {
    for mode in MODES {
        let (rig, downstream) = (Rig::new(mode), Downstream::new("payments"));
        rig.burst("bad", 50);
        let running = rig.start(rig.consumer().retry(hasty()).downstream(downstream.clone()), fail_bad);
        sleep(secs(60)).await;
        assert!(running.is_paused());
        downstream.set_breaker_mode(BreakerMode::Disabled);
        poison_is_contained(&rig.finish(running, secs(15)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn limits_change_at_once_before_and_after_the_start() {
    let (rig, downstream) = (Rig::new(Mode::Keyed), Downstream::new("payments").concurrency(8));
    downstream.set_concurrency(2).unwrap();
    rig.burst("ok", 500);
    let running = rig.start(rig.consumer().downstream(downstream.clone()), |_| async {
        sleep(secs(10)).await;
        Ok(())
    });
    let running_after = async |millis| {
        sleep(ms(millis)).await;
        running.stats().running
    };
    assert_eq!(running_after(1000).await, 2);
    downstream.set_concurrency(100).unwrap();
    assert_eq!(running_after(1).await, 100);
    downstream.set_concurrency(5).unwrap();
    assert_eq!(running_after(10_500).await, 5);
    downstream.set_rate(Some(0.001)).unwrap();
    assert_eq!(running_after(10_000).await, 1);
    downstream.set_rate(Some(0.001)).unwrap();
    assert_eq!(running_after(10_000).await, 0);
    downstream.set_timeout(ms(50)).unwrap();
    let lifted = Instant::now();
    downstream.set_rate(None).unwrap();
    assert_eq!(running_after(1).await, 5);
    sleep(ms(60)).await;
    let calls = rig.history.calls();
    assert_eq!(calls.iter().filter(|call| call.started == lifted && call.ended == Some(lifted + ms(50))).count(), 5);
}

#[test]
fn the_status_serializes_and_needs_no_runtime() {
    let downstream = Downstream::new("payments");
    downstream.clone().set_breaker_mode(BreakerMode::ForcedOpen);
    downstream.set_rate(Some(5.0)).unwrap();
    assert_eq!(downstream.status().breaker, BreakerState::Open);
    let expected = serde_json::json!({
        "breaker": "open", "mode": "forced_open", "would_open": false, "failure_rate": null, "slow_call_rate": null,
        "concurrency": 64, "limit": 64, "running": 0, "timeout": "30s", "rate": 5.0, "throttled_until": null,
    });
    assert_eq!(serde_json::to_value(downstream.status()).unwrap(), expected);
}
