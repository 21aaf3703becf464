//! Bad messages reach the dead letters, and do not stop the others.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::adapter::Reason;
use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::{Evidence, poison_is_contained};
use steadfast::{Buffer, Downstream, Failure};
use tokio::time::{Instant, sleep};

use crate::rig::*;

/// Ten attempts at the default delays, with room to spare.
const ALL_ATTEMPTS: Duration = secs(900);

/// The longest that a healthy message waited, given that they were published `every` so often from `began`.
fn longest_wait(evidence: &Evidence, began: Instant, every: Duration) -> Duration {
    let healthy = evidence.published.iter().filter(|message| !is_bad(message));
    let sent: HashMap<_, _> = healthy.zip(0..).map(|(message, n)| (&message.payload, began + every * n)).collect();
    let successes = evidence.calls.iter().filter(|call| call.succeeded);
    successes.map(|call| call.started - sent[&call.message.payload]).max().unwrap()
}

#[tokio::test(start_paused = true)]
async fn one_bad_message_on_a_quiet_queue_gets_exactly_its_attempts() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("bad", 1);
        let evidence = rig.finish(rig.start(rig.consumer(), fail_bad), ALL_ATTEMPTS).await;
        assert_eq!(evidence.calls.iter().map(|call| call.attempt).collect::<Vec<_>>(), Vec::from_iter(1..=10));
        assert_eq!((evidence.dead_letters[0].attempts, evidence.dead_letters[0].reason), (10, Reason::Exhausted));
    }
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_poison_is_dead_lettered_with_its_reason() {
    let kinds = [
        ("bad error", Reason::Exhausted, 3),
        ("bad unavailable", Reason::Exhausted, 3),
        ("bad hang", Reason::Timeout, 3),
        ("bad panic", Reason::Panic, 3),
        ("bad reject", Reason::Rejected, 1),
    ];
    for mode in MODES {
        let rig = Rig::new(mode);
        kinds.iter().for_each(|(name, ..)| rig.publish(TestMessage::new(*name)));
        let running = rig.start(rig.consumer().retry(hasty()), |message| async move {
            match message.payload() {
                b"bad error" => error(),
                b"bad unavailable" => unavailable(),
                b"bad hang" => std::future::pending().await,
                b"bad panic" => panic_quietly(),
                b"bad reject" => Err(Failure::reject("no")),
                _ => Ok(()),
            }
        });
        rig.trickle(ms(100), secs(100), 10).await.unwrap();
        let evidence = rig.finish(running, secs(1)).await;
        poison_is_contained(&evidence, is_bad).unwrap();
        for (name, reason, attempts) in kinds {
            let letter = evidence.dead_letters.iter().find(|dead| dead.message.payload == name.as_bytes()).unwrap();
            let calls = evidence.calls.iter().filter(|call| call.message == letter.message).count();
            assert_eq!((letter.reason, letter.attempts, calls), (reason, attempts, attempts as usize), "{name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn poison_is_convicted_by_successes_that_take_longer_than_its_delays() {
    for mode in MODES {
        for failure in [error, unavailable] {
            let rig = Rig::new(mode);
            let running = rig.start(rig.consumer().retry(hasty()), move |message| async move {
                if message.payload().starts_with(b"bad") {
                    return failure();
                }
                sleep(secs(2)).await;
                Ok(())
            });
            rig.trickle(ms(100), secs(60), usize::MAX);
            rig.until(secs(5)).await;
            rig.burst("bad", 1);
            assert_eq!(running.time_paused(secs(20)).await, Duration::ZERO);
            assert_eq!(rig.broker.dead_letters().len(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_in_a_row_delay_healthy_traffic_by_seconds_at_most() {
    for mode in MODES {
        for every in [ms(100), secs(1)] {
            let rig = Rig::new(mode);
            let running = rig.start(rig.consumer(), |message| async {
                sleep(ms(40)).await;
                fail_bad(message).await
            });
            let traffic = rig.trickle(every, secs(60), usize::MAX);
            rig.until(ms(5050)).await;
            rig.burst("bad", 1000);
            traffic.await.unwrap();
            let evidence = rig.finish(running, ALL_ATTEMPTS).await;
            poison_is_contained(&evidence, is_bad).unwrap();
            let waited = longest_wait(&evidence, rig.began, every);
            println!("healthy traffic every {every:?} waited up to {waited:?}");
            assert!(waited <= secs(5));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_thousand_in_a_row_in_a_finite_backlog_all_reach_the_dead_letters() {
    for mode in MODES {
        for (concurrency, healthy) in [(64, 5), (64, 100), (8, 10), (1, 10)] {
            println!("concurrency {concurrency}, with {healthy} healthy messages on each side");
            let rig = Rig::new(mode);
            rig.burst("ok", healthy);
            rig.burst("bad", 1000);
            rig.burst("ok", healthy);
            let downstream = Downstream::new("payments").concurrency(concurrency);
            let running = rig.start(rig.consumer().retry(hasty()).downstream(downstream), fail_bad);
            poison_is_contained(&rig.finish(running, secs(60)).await, is_bad).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn slow_successes_behind_quick_failures_are_not_overlooked() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("bad", 40);
        rig.burst("ok", 3);
        let running = rig.start(rig.consumer().retry(hasty()), |message| async move {
            sleep(ms(if message.payload().starts_with(b"ok") { 100 } else { 0 })).await;
            fail_bad(message).await
        });
        assert_eq!(running.time_paused(secs(10)).await, Duration::ZERO);
        poison_is_contained(&rig.finish(running, secs(1)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_longer_than_the_read_ahead_is_looked_past() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("bad", 4000);
        rig.burst("ok", 100);
        let running = rig.start(rig.consumer().retry(hasty()), fail_bad);
        poison_is_contained(&rig.finish(running, secs(60)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn on_a_queue_a_run_longer_than_the_buffer_is_looked_past() {
    let rig = Rig::new(Mode::Queue);
    rig.burst("bad", 60);
    rig.burst("ok", 100);
    let running = rig.start(rig.consumer().retry(hasty()).buffer(Buffer::default().messages(10)), fail_bad);
    poison_is_contained(&rig.finish(running, secs(600)).await, is_bad).unwrap();
}

#[tokio::test(start_paused = true)]
async fn poison_that_met_an_outage_does_not_hold_the_breaker_open() {
    for mode in [Mode::Partitioned, Mode::Keyed, Mode::Queue] {
        let rig = Rig::new(mode);
        rig.burst("bad", 1);
        rig.burst_over_keys("ok", if mode == Mode::Queue { 0 } else { 20 }, 1);
        let outage = rig.began..rig.began + secs(60);
        let running = rig.start(rig.consumer().retry(hasty()), move |message| async move {
            down_during(outage, unavailable).await?;
            fail_bad(message).await
        });
        poison_is_contained(&rig.finish(running, secs(120)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn poison_at_the_head_of_the_only_key_lets_its_backlog_go() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("bad", 1);
    rig.burst_over_keys("ok", 100, 1);
    let running = rig.start(rig.consumer().retry(hasty()), fail_bad);
    poison_is_contained(&rig.finish(running, secs(40)).await, is_bad).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_few_bad_messages_alone_wait_for_other_traffic_to_convict_them() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("bad", 5);
        let running = rig.start(rig.consumer().retry(hasty()), fail_bad);
        rig.until(secs(600)).await;
        assert!(running.is_paused() && rig.broker.dead_letters().is_empty());
        rig.burst("ok", 1);
        poison_is_contained(&rig.finish(running, secs(20)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn random_failures_cause_no_pause() {
    for mode in MODES {
        for (share, backlog) in [(0.1, 0), (0.4, 0), (0.1, 5000), (0.4, 5000)] {
            let rig = Rig::new(mode);
            let rng = Arc::new(Mutex::new(fastrand::Rng::with_seed(1)));
            let running = rig.start(rig.consumer(), move |_| async move {
                let fails = rng.lock().f64() < share;
                // Failures return sooner than successes, so they finish in runs.
                let latency = if fails { 1 } else { rng.lock().u64(20..200) };
                sleep(ms(latency)).await;
                if fails { error() } else { Ok(()) }
            });
            rig.burst_over_keys("ok", backlog, 2000);
            let traffic = rig.trickle(ms(20), secs(60), 2000);
            assert_eq!(running.time_paused(secs(60)).await, Duration::ZERO, "{share} fail, backlog of {backlog}");
            traffic.await.unwrap();
            rig.finish(running, ALL_ATTEMPTS).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn random_failures_cause_no_pause_when_successes_take_seconds() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("ok", 1000);
        let rng = Arc::new(Mutex::new(fastrand::Rng::with_seed(1)));
        let consumer = rig.consumer().downstream(Downstream::new("payments").concurrency(8));
        let running = rig.start(consumer, move |_| async move {
            if rng.lock().f64() < 0.4 {
                return error();
            }
            let latency = ms(rng.lock().u64(2000..8000));
            sleep(latency).await;
            Ok(())
        });
        assert_eq!(running.time_paused(secs(300)).await, Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_tenant_with_most_of_the_traffic_does_not_slow_the_others() {
    for mode in MODES {
        let rig = Rig::new(mode);
        let running = rig.start(rig.consumer(), fail_bad);
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            rig.burst("ok", 1);
            rig.burst("bad", rng.usize(0..=3));
            sleep(ms(50)).await;
        }
        rig.burst("ok", 1);
        let evidence = rig.finish(running, ALL_ATTEMPTS).await;
        poison_is_contained(&evidence, is_bad).unwrap();
        assert!(longest_wait(&evidence, rig.began, ms(50)) <= ms(20));
    }
}

#[tokio::test(start_paused = true)]
async fn one_bad_message_gets_exactly_its_attempts_with_its_key_waiting_or_traffic_slower_than_its_retries() {
    for mode in MODES {
        for slow_traffic in [false, true] {
            let rig = Rig::new(mode);
            rig.burst_over_keys("bad", 1, 1);
            rig.burst_over_keys("ok", 20, 1);
            let running = rig.start(rig.consumer().retry(hasty()), fail_bad);
            if slow_traffic {
                rig.until(secs(2)).await;
                rig.burst("ok", 1);
            }
            let evidence = rig.finish(running, secs(5)).await;
            assert_eq!(evidence.calls.iter().filter(|call| is_bad(&call.message)).count(), 3);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_message_that_always_asks_to_slow_down_does_not_stop_the_rest() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("bad", 1);
    rig.burst("ok", 1000);
    let _running = rig.start(rig.consumer(), async |message| {
        if named("bad")(&message) { Err(Failure::slow_down(secs(60))) } else { succeed_after(ms(100)).await }
    });
    rig.until(secs(3600)).await;
    assert_eq!(rig.history.successes(), 1000);
}

#[tokio::test(start_paused = true)]
async fn probes_find_the_few_healthy_keys_when_every_new_key_is_bad() {
    let rig = Rig::new(Mode::Keyed);
    let outage = rig.began + secs(5)..rig.began + secs(25);
    let _running = rig.start(rig.consumer(), move |message| async move {
        down_during(outage, error).await?;
        fail_bad(message).await
    });
    for serial in 0..2400 {
        rig.publish(TestMessage::new(format!("ok {serial}")).key(format!("healthy {}", serial % 20)));
        rig.burst("bad", 3 * (serial % 2));
        sleep(ms(250)).await;
    }
    assert!(rig.history.successes() > 2300, "{}", rig.history.successes());
}
