//! Limits on a downstream, alone and shared.

use std::time::Duration;

use steadfast::testing::guarantees::{outages_are_free, poison_is_contained};
use steadfast::{Downstream, Message};
use tokio::time::sleep;

use crate::rig::*;

async fn take(length: Duration) -> Handled {
    sleep(length).await;
    Ok(())
}

fn pair() -> [Rig; 2] {
    [Rig::new(Mode::Keyed), Rig::new(Mode::Queue)]
}

#[tokio::test(start_paused = true)]
async fn two_consumers_share_the_limit_and_neither_starves() {
    for concurrency in [1, 2, 7] {
        let downstream = Downstream::new("payments").concurrency(concurrency);
        let [greedy, modest] = pair();
        greedy.burst("ok", 2000);
        let first = greedy.start(greedy.consumer().downstream(downstream.clone()), |_| take(ms(10)));
        sleep(ms(105)).await;
        modest.burst("ok", 20 * concurrency);
        let second = modest.start(modest.consumer().downstream(downstream), |_| take(ms(10)));
        let before = first.stats().succeeded;
        let mut calls = modest.finish(second, ms(450)).await.calls;
        assert!(first.stats().succeeded - before >= 15 * concurrency as u64);
        calls.extend(greedy.finish(first, secs(30)).await.calls);
        assert_eq!(peak(&calls), concurrency);
    }
}

#[tokio::test(start_paused = true)]
async fn consumers_of_one_downstream_pause_and_resume_together() {
    let downstream = Downstream::new("payments");
    let [early, late] = pair();
    let outage = early.began..early.began + secs(60);
    let down = outage.clone();
    let handler = move |_| down_during(down, error);
    let first = early.start(early.consumer().retry(hasty()).downstream(downstream.clone()), handler.clone());
    let second = late.start(late.consumer().retry(hasty()).downstream(downstream), handler);
    early.burst("ok", 500);
    sleep(ms(100)).await;
    assert!(first.is_paused() && second.is_paused());
    late.burst("ok", 500);
    outages_are_free(&late.finish(second, secs(72)).await, outage.clone(), 8).unwrap();
    outages_are_free(&early.finish(first, secs(1)).await, outage, 128 + 8).unwrap();
}

#[tokio::test(start_paused = true)]
async fn one_consumer_of_nothing_but_poison_does_not_stop_the_other() {
    let downstream = Downstream::new("payments").concurrency(8);
    let [broken, healthy] = pair();
    broken.burst("bad", 300);
    let first = broken.start(broken.consumer().retry(hasty()).downstream(downstream.clone()), fail_bad);
    let second = healthy.start(healthy.consumer().downstream(downstream), fail_bad);
    healthy.trickle(ms(100), secs(20), 10).await.unwrap();
    poison_is_contained(&healthy.finish(second, ms(100)).await, is_bad).unwrap();
    poison_is_contained(&broken.finish(first, secs(1)).await, is_bad).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_consumer_dropped_in_mid_call_frees_its_slots() {
    let downstream = Downstream::new("payments").concurrency(4);
    let [doomed, survivor] = pair();
    doomed.burst("ok", 10);
    let first = doomed.start(doomed.consumer().downstream(downstream.clone()), |_| std::future::pending());
    sleep(ms(10)).await;
    survivor.burst("ok", 8);
    let second = survivor.start(survivor.consumer().downstream(downstream), |_| take(ms(10)));
    sleep(secs(1)).await;
    assert_eq!(second.stats().running, 0);
    first.crash().await;
    let mut calls = survivor.finish(second, ms(25)).await.calls;
    calls.extend(doomed.history.calls());
    assert_eq!(peak(&calls), 4);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_dropped_in_mid_probe_leaves_the_probing_to_the_other() {
    let downstream = Downstream::new("payments");
    let [doomed, survivor] = pair();
    doomed.burst("ok", 100);
    let began = doomed.began;
    let first = doomed.start(doomed.consumer().downstream(downstream.clone()), move |_| async move {
        if began.elapsed() < ms(500) { error() } else { std::future::pending().await }
    });
    sleep(secs(2)).await;
    survivor.burst("ok", 8);
    let second = survivor.start(survivor.consumer().downstream(downstream), |_| take(ms(10)));
    sleep(secs(1)).await;
    assert!(second.is_paused());
    first.crash().await;
    survivor.finish(second, ms(100)).await;
}

#[tokio::test(start_paused = true)]
async fn cancelled_timed_out_and_panicking_calls_leak_no_slot() {
    for mode in MODES {
        let rig = Rig::new(mode);
        for _ in 0..50 {
            ["bad hang", "ok", "bad panic", "ok"].into_iter().for_each(|name| rig.burst(name, 1));
        }
        let downstream = Downstream::new("payments").concurrency(2).timeout(ms(100));
        let consumer = rig.consumer().retry(hasty().attempts(1)).downstream(downstream);
        let running = rig.start(consumer, |message: Message| async move {
            match message.payload() {
                name if name.starts_with(b"bad hang") => std::future::pending().await,
                name if name.starts_with(b"bad panic") => panic_quietly(),
                _ => take(ms(10)).await,
            }
        });
        for _ in 0..30 {
            assert_eq!(running.time_paused(ms(150)).await, Duration::ZERO);
            rig.broker.disconnect();
        }
        assert!(rig.drains_within(secs(60)).await && running.stats().cut_off > 0);
        rig.burst("last", 10);
        let evidence = rig.finish(running, ms(55)).await;
        assert_eq!(peak(&evidence.calls), 2);
        poison_is_contained(&evidence, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_rate_is_reached_and_never_passed() {
    for rate in [2, 100, 2000] {
        let downstream = Downstream::new("payments").rate(rate as f64);
        let rigs = pair();
        let running = rigs.each_ref().map(|rig| {
            rig.burst("ok", 2 * rate);
            rig.start(rig.consumer().downstream(downstream.clone()), |_| take(ms(5)))
        });
        sleep(secs(2)).await;
        assert!(running.iter().all(|running| running.stats().succeeded as usize >= rate * 8 / 10), "at {rate}/s");
        let mut starts = Vec::new();
        for (rig, running) in rigs.iter().zip(running) {
            starts.extend(rig.finish(running, ms(2100)).await.calls.iter().map(|call| call.started));
        }
        starts.sort_unstable();
        assert!(starts[starts.len() - 1] - starts[0] <= secs(4));
        // It may run 20 ms ahead.
        let most = rate + rate / 50 + 1;
        assert!(starts.windows(most + 1).all(|calls| calls[most] - calls[0] >= secs(1)), "at {rate}/s");
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_slot_is_not_a_timeout() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("ok", 100);
        let downstream = Downstream::new("payments").concurrency(1).timeout(secs(11));
        let running = rig.start(rig.consumer().downstream(downstream), |_| take(secs(10)));
        assert_eq!(rig.finish(running, secs(1001)).await.calls.len(), 100);
    }
}
