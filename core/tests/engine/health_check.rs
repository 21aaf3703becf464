//! A health check in place of probe messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use steadfast::Downstream;
use steadfast::testing::guarantees::poison_is_contained;
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn no_message_is_risked_while_the_check_fails_panics_or_hangs() {
    for mode in MODES {
        let (rig, checks) = (Rig::new(mode), Arc::new(AtomicUsize::new(0)));
        let (outage, counted) = (rig.began..rig.began + secs(120), Arc::clone(&checks));
        let end = outage.end;
        let downstream = Downstream::new("payments").timeout(secs(2)).health_check(move || {
            let nth = counted.fetch_add(1, Relaxed);
            if nth == 0 {
                panic_quietly().unwrap();
            }
            async move {
                match nth % 3 {
                    _ if Instant::now() >= end => Ok(()),
                    0 => panic_quietly(),
                    1 => std::future::pending().await,
                    _ => error(),
                }
            }
        });
        rig.burst("ok", 500);
        let consumer = rig.consumer().retry(hasty()).downstream(downstream);
        let running = rig.start(consumer, move |_| down_during(outage, error));
        sleep(ms(500)).await;
        let calls = rig.history.calls().len();
        rig.until(secs(119)).await;
        assert_eq!((rig.history.calls().len(), checks.load(Relaxed)), (calls, 13));
        assert_eq!(rig.finish(running, secs(13)).await.dead_letters, []);
    }
}

#[tokio::test(start_paused = true)]
async fn consumers_share_one_check_which_ends_with_the_last_of_them() {
    let alive = Arc::new(());
    let watched = Arc::downgrade(&alive);
    let downstream = Downstream::new("payments").timeout(secs(3600)).health_check(move || {
        let token = watched.upgrade();
        async move {
            let _token = token;
            std::future::pending().await
        }
    });
    let checks_running = async || {
        sleep(secs(10)).await;
        Arc::strong_count(&alive) - 1
    };
    let start = |mode| {
        let rig = Rig::new(mode);
        rig.burst("bad", 100);
        rig.start(rig.consumer().downstream(downstream.clone()), fail_bad)
    };
    let [first, second] = [Mode::Keyed, Mode::Queue].map(start);
    assert_eq!(checks_running().await, 1);
    first.stop().await.unwrap();
    assert_eq!(checks_running().await, 1);
    second.crash().await;
    assert_eq!(checks_running().await, 0);
    let _third = start(Mode::Keyed);
    assert_eq!(checks_running().await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_check_that_always_passes_costs_no_healthy_message_and_shields_no_bad_one() {
    for mode in MODES {
        for (healthy, bad, failure) in [(100, 10, error as fn() -> Handled), (0, 2, unavailable)] {
            let rig = Rig::new(mode);
            rig.burst("bad", bad);
            rig.burst("ok", healthy);
            let outage = rig.began..rig.began + secs(300);
            let downstream = Downstream::new("payments").health_check(|| async { Ok(()) });
            let running = rig.start(rig.consumer().retry(hasty()).downstream(downstream), move |message| async move {
                down_during(outage, failure).await?;
                fail_bad(message).await
            });
            rig.until(secs(299)).await;
            assert_eq!(rig.broker.dead_letters(), []);
            poison_is_contained(&rig.finish(running, secs(200)).await, is_bad).unwrap();
        }
    }
}
