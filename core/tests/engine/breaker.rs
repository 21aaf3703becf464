//! Opening, probing and closing.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::outages_are_free;
use steadfast::{Breaker, BreakerState, Dedup, Downstream, Failure};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn however_a_probe_ends_another_follows() {
    for mode in MODES {
        for ending in ["reject", "panic", "hang", "defer", "rebalance", "disconnect", "duplicate"] {
            println!("the probe ends in: {ending}");
            let rig = Rig::new(mode);
            let (outage, probes) = (rig.began + secs(1)..rig.began + secs(5), Arc::new(AtomicUsize::new(0)));
            let (broker, counted) = (rig.broker.clone(), Arc::clone(&probes));
            let consumer = rig.consumer().dedup(Dedup::header("id")).grace(secs(1));
            let running = rig.start(consumer, move |_| async move {
                if Instant::now() < outage.end || counted.fetch_add(1, Ordering::Relaxed) > 0 {
                    return down_during(outage, error).await;
                }
                match ending {
                    "reject" => return Err(Failure::reject("no")),
                    "panic" => return panic_quietly(),
                    "defer" => return Err(Failure::retry_after(secs(1))),
                    "duplicate" => return Ok(()),
                    "rebalance" => broker.rebalance(),
                    "disconnect" => broker.disconnect(),
                    _ => {}
                }
                std::future::pending().await
            });
            rig.publish(TestMessage::new("original").header("id", "1"));
            rig.until(secs(1)).await;
            rig.burst("ok", 100);
            rig.until(secs(5)).await;
            assert!(running.is_paused());
            if ending == "duplicate" {
                rig.broker.publish(TestMessage::new("duplicate").header("id", "1"));
            }
            let monitor = running.monitor.clone();
            let evidence = rig.finish(running, secs(60)).await;
            let status = monitor.status();
            assert_eq!(status.breaker, BreakerState::Closed);
            assert_eq!(evidence.dead_letters.len(), usize::from(ending == "reject"));
            assert_eq!(status.stats.duplicates, u64::from(ending == "duplicate"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_from_before_the_outage_is_no_probe_and_nothing_stampedes() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("slow", 1);
        rig.burst("ok", 1000);
        let outage = rig.began..rig.began + secs(10);
        let down = outage.clone();
        let began = rig.began;
        let running = rig.start(rig.consumer(), move |message| async move {
            if message.payload().starts_with(b"slow") {
                sleep(ms(1500)).await;
                return Ok(());
            }
            // The first probe is still running when the slow call ends.
            sleep(ms(if (ms(900)..ms(1500)).contains(&began.elapsed()) { 1000 } else { 0 })).await;
            down_during(down, error).await
        });
        rig.until(ms(500)).await;
        let before = rig.history.calls().len();
        rig.until(ms(1800)).await;
        assert_eq!((running.stats().succeeded, running.monitor.status().breaker), (1, BreakerState::HalfOpen));
        assert_eq!(rig.history.calls().len(), before + 1);
        outages_are_free(&rig.finish(running, secs(30)).await, outage, before + 3).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn it_opens_after_as_many_failures_when_warm_as_when_cold() {
    for (successes, failures, calls) in [(0, 5, 26), (100_000, 5, 26), (0, 2, 11)] {
        let rig = Rig::new(Mode::Unordered);
        let downstream = Downstream::new("payments").concurrency(1).breaker(Breaker::default().failures(failures));
        let running = Running::new(
            rig.consumer()
                .downstream(downstream)
                .raw(|message| async move { if message.payload().is_empty() { Ok(()) } else { error() } }),
        );
        (0..successes).for_each(|_| rig.broker.publish(TestMessage::default()));
        rig.until(secs(60)).await;
        rig.burst("bad", 100);
        sleep(ms(500)).await;
        assert!(running.is_paused());
        assert_eq!((running.stats().succeeded, running.stats().failed), (successes, calls));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_bulkhead_or_rate_does_not_pass_for_a_quiet_queue() {
    let narrow = || Downstream::new("payments").concurrency(1);
    for mode in MODES {
        for (downstream, hangs) in [(narrow(), true), (narrow().rate(0.2), false)] {
            let rig = Rig::new(mode);
            rig.burst("ok", 20);
            let end = rig.began + secs(600);
            let consumer = rig.consumer().retry(hasty().attempts(2)).downstream(downstream);
            let running = rig.start(consumer, move |_| async move {
                match Instant::now() < end {
                    true if hangs => std::future::pending().await,
                    true => error(),
                    false => Ok(()),
                }
            });
            assert_eq!(rig.finish(running, secs(900)).await.dead_letters, []);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn slow_failures_that_overlap_open_it_before_they_make_a_long_run() {
    for mode in MODES {
        let rig = Rig::new(mode);
        let outage = rig.began + secs(3)..rig.began + secs(15);
        let down = outage.clone();
        let running = rig.start(rig.consumer().retry(hasty()), move |_| async move {
            if !down.contains(&Instant::now()) {
                return Ok(());
            }
            sleep(ms(1500)).await;
            error()
        });
        rig.trickle(secs(1), secs(20), 1000).await.unwrap();
        outages_are_free(&rig.finish(running, secs(20)).await, outage, 20).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_that_changes_its_symptom_is_still_an_outage() {
    for mode in MODES {
        for backlog in [8, 500] {
            let rig = Rig::new(mode);
            rig.burst("ok", backlog);
            let began = rig.began;
            let running = rig.start(rig.consumer().retry(hasty()), move |_| async move {
                match began.elapsed().as_secs() {
                    ..200 => unavailable(),
                    200..400 => error(),
                    _ => Ok(()),
                }
            });
            outages_are_free(&rig.finish(running, secs(420)).await, began..began + secs(400), 170).unwrap();
        }
    }
}
