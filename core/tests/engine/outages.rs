//! An outage costs no attempt and no dead letter.

use std::time::Duration;

use steadfast::testing::guarantees::{outages_are_free, poison_is_contained};
use steadfast::{Downstream, Retry};
use tokio::time::{Instant, sleep};

use crate::rig::*;

const CONCURRENCY: usize = 64;

/// Two rounds of calls, and then a probe every 10 s once the wait has grown to that.
fn two_rounds_and_probes(length: Duration) -> usize {
    2 * CONCURRENCY + 4 + length.as_secs() as usize / 10
}

async fn busy_queue_rides_out(length: Duration) {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst_over_keys("ok", 8_000, 500);
        let outage = rig.began + ms(100)..rig.began + ms(100) + length;
        let down = outage.clone();
        let running = rig.start(rig.consumer(), move |_| down_during(down, error));
        let evidence = rig.finish(running, length + secs(15)).await;
        outages_are_free(&evidence, outage.clone(), two_rounds_and_probes(length)).unwrap();
        let late = outage.start + ms(100)..outage.end;
        assert_eq!(peak(evidence.calls.iter().filter(|call| late.contains(&call.started))), 1);
        println!("{} calls", evidence.calls.iter().filter(|call| outage.contains(&call.started)).count());
    }
}

#[tokio::test(start_paused = true)]
async fn ten_minutes_draw_two_rounds_of_calls_and_then_only_probes() {
    busy_queue_rides_out(secs(600)).await;
}

#[tokio::test(start_paused = true)]
async fn a_whole_day_dead_letters_nothing() {
    busy_queue_rides_out(secs(24 * 3600)).await;
}

#[tokio::test(start_paused = true)]
async fn full_rate_returns_within_two_seconds_of_the_first_good_probe() {
    for (mode, keys) in [(Mode::Keyed, 64), (Mode::Keyed, 1000), (Mode::Unordered, 64), (Mode::Queue, 64)] {
        let rig = Rig::new(mode);
        rig.burst_over_keys("ok", 3_000, keys);
        let outage = rig.began..rig.began + secs(60);
        let running = rig.start(rig.consumer(), move |_| async move {
            sleep(ms(90)).await;
            down_during(outage, error).await
        });
        let calls = rig.finish(running, secs(100)).await.calls;
        let probe = calls.iter().find(|call| call.succeeded).unwrap().ended.unwrap();
        let running_at = |at| calls.iter().filter(|call| call.started <= at && call.ended > Some(at)).count();
        assert!(running_at(probe + ms(50)) <= 4, "the recovering downstream was stampeded");
        assert_eq!(running_at(probe + secs(2)), CONCURRENCY);
        println!("full after {:?}", (0..).map(|n| ms(n * 50)).find(|&after| running_at(probe + after) == CONCURRENCY));
    }
}

#[tokio::test(start_paused = true)]
async fn one_unavailable_message_waits_for_as_long_as_it_takes() {
    for mode in MODES {
        for retry in [Retry::default(), hasty(), hasty().attempts(1)] {
            let rig = Rig::new(mode);
            rig.burst("ok", 1);
            let outage = rig.began..rig.began + secs(3600);
            let down = outage.clone();
            let running = rig.start(rig.consumer().retry(retry), move |_| down_during(down, unavailable));
            outages_are_free(&rig.finish(running, secs(3615)).await, outage, 370).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_outlasts_its_attempts() {
    for mode in MODES {
        for (backlog, keys) in [10, 200, 5000].into_iter().flat_map(|backlog| [(backlog, 8), (backlog, backlog)]) {
            println!("{backlog} messages over {keys} keys");
            let rig = Rig::new(mode);
            rig.burst_over_keys("ok", backlog, keys);
            let outage = rig.began..rig.began + secs(12);
            let down = outage.clone();
            let running = rig.start(rig.consumer().retry(hasty()), move |_| down_during(down, error));
            outages_are_free(&rig.finish(running, secs(30)).await, outage, two_rounds_and_probes(secs(12))).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_behind_too_few_keys_to_open_the_breaker_outlasts_its_attempts() {
    for (backlog, keys) in [10, 200, 5000].into_iter().flat_map(|backlog| [2, 4].map(|keys| (backlog, keys))) {
        let rig = Rig::new(Mode::Keyed);
        rig.burst_over_keys("ok", backlog, keys);
        let outage = rig.began..rig.began + secs(12);
        let running = rig.start(rig.consumer().retry(hasty()), move |_| down_during(outage, error));
        assert_eq!(rig.finish(running, secs(90)).await.dead_letters, [], "{backlog} messages over {keys} keys");
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_behind_too_few_keys_costs_fewer_dead_letters_than_make_a_run() {
    for keys in [1, 2, 4] {
        let rig = Rig::new(Mode::Keyed);
        rig.burst_over_keys("ok", 200, keys);
        let outage = rig.began..rig.began + secs(3600);
        let running = rig.start(rig.consumer().retry(hasty()), move |_| down_during(outage, error));
        assert!(rig.finish(running, secs(3620)).await.dead_letters.len() < 5);
    }
}

#[tokio::test(start_paused = true)]
async fn steady_traffic_outlasts_its_attempts() {
    for mode in MODES {
        for (every, keys) in [5, 100, 1000].into_iter().flat_map(|every| [3, 8, 1000].map(|keys| (ms(every), keys))) {
            let rig = Rig::new(mode);
            let outage = rig.began + secs(2)..rig.began + secs(14);
            let running = rig.start(rig.consumer().retry(hasty()), move |_| down_during(outage, error));
            rig.trickle(every, secs(16), keys).await.unwrap();
            assert_eq!(rig.finish(running, secs(30)).await.dead_letters, [], "every {every:?} over {keys} keys");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_too_short_to_open_the_breaker_dead_letters_nothing() {
    for mode in MODES {
        for length in (1..=20).map(|tenths| ms(tenths * 100)) {
            let rig = Rig::new(mode);
            let outage = rig.began + secs(1)..rig.began + secs(1) + length;
            let running = rig.start(rig.consumer().retry(hasty()), move |_| down_during(outage, error));
            rig.trickle(ms(50), secs(4), 1000).await.unwrap();
            assert_eq!(rig.finish(running, secs(30)).await.dead_letters, [], "down for {length:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_last_attempt_that_hangs_past_the_recovery_is_not_the_last() {
    for mode in MODES {
        let rig = Rig::new(mode);
        let outage = rig.began + secs(1)..rig.began + secs(4);
        let consumer = rig.consumer().retry(hasty()).downstream(Downstream::new("payments").timeout(secs(1)));
        let running = rig.start(consumer, move |_| async move {
            if outage.contains(&Instant::now()) { std::future::pending().await } else { Ok(()) }
        });
        rig.trickle(ms(250), secs(8), 1000).await.unwrap();
        assert_eq!(rig.finish(running, secs(5)).await.dead_letters, []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_in_the_middle_dead_letters_nothing() {
    for mode in MODES {
        for (backlog, keys) in [(10, 3), (10, 10), (200, 8), (200, 200), (5000, 5000)] {
            for (at, crash) in [(ms(700), false), (ms(700), true), (secs(6), false), (secs(6), true)] {
                let rig = Rig::new(mode);
                rig.burst_over_keys("ok", backlog, keys);
                let outage = rig.began..rig.began + secs(12);
                let handler = move |_| down_during(outage, error);
                let first = rig.start(rig.consumer().retry(hasty()), handler.clone());
                rig.until(at).await;
                if crash {
                    first.crash().await;
                } else {
                    first.stop().await.unwrap();
                }
                let second = rig.start(rig.consumer().retry(hasty()), handler);
                let dead = rig.finish(second, secs(40)).await.dead_letters;
                assert_eq!(dead, [], "{backlog} messages over {keys} keys, restarted at {at:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn refunds_survive_a_crash_that_outlasts_the_outage() {
    for mode in [Mode::Keyed, Mode::Unordered] {
        let rig = Rig::new(mode);
        rig.burst("ok", 20);
        let outage = rig.began..rig.began + secs(12);
        let consumer = || rig.consumer().retry(hasty()).downstream(Downstream::new("payments").concurrency(8));
        let first = rig.start(consumer(), |_| async { error() });
        rig.until(secs(12)).await;
        first.crash().await;
        let second = rig.start(consumer(), |_| async { Ok(()) });
        outages_are_free(&rig.finish(second, secs(10)).await, outage, 70).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_downstream_that_hangs_is_an_outage_too() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("ok", 1000);
        let outage = rig.began..rig.began + secs(600);
        let running = rig.start(rig.consumer().retry(hasty()), move |_| async move {
            if Instant::now() < outage.end { std::future::pending().await } else { Ok(()) }
        });
        outages_are_free(&rig.finish(running, secs(700)).await, outage, two_rounds_and_probes(secs(600))).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_flapping_downstream_dead_letters_nothing() {
    for mode in MODES {
        for (down, period) in [(5, 10), (20, 25)] {
            for (retry, keys) in [(Retry::default(), 1000), (hasty(), 1000), (hasty(), 8), (hasty(), 3)] {
                println!("down {down} s of {period}, {keys} keys, {retry:?}");
                let rig = Rig::new(mode);
                let began = rig.began;
                let running = rig.start(rig.consumer().retry(retry), move |_| async move {
                    sleep(ms(10)).await;
                    if began.elapsed().as_secs() % period < down { error() } else { Ok(()) }
                });
                rig.trickle(ms(100), secs(200), keys).await.unwrap();
                poison_is_contained(&rig.finish(running, secs(120)).await, |_| false).unwrap();
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_fills_a_queues_buffer_steps_aside_so_that_the_outage_is_seen() {
    let rig = Rig::new(Mode::Queue);
    rig.burst("ok", 50);
    let outage = rig.began..rig.began + secs(200);
    let consumer = rig.consumer().retry(hasty().attempts(1)).buffer(steadfast::Buffer::default().messages(1));
    let running = rig.start(consumer, move |_| down_during(outage, error));
    assert_eq!(rig.finish(running, secs(300)).await.dead_letters, []);
}

#[tokio::test(start_paused = true)]
async fn a_last_attempt_that_hangs_on_past_a_short_outage_gets_one_more_call() {
    let rig = Rig::new(Mode::Keyed);
    let outage = rig.began + ms(3188)..rig.began + ms(6188);
    let consumer = rig.consumer().retry(Retry::exponential(ms(10)).attempts(3));
    let consumer = consumer.downstream(Downstream::new("d").timeout(secs(1)));
    let running = rig.start(consumer, move |_| async move {
        if outage.contains(&Instant::now()) {
            std::future::pending::<()>().await;
        }
        Ok(())
    });
    sleep(ms(3250)).await;
    rig.trickle(ms(250), secs(10), usize::MAX).await.unwrap();
    assert_eq!(rig.finish(running, secs(10)).await.dead_letters, []);
}
