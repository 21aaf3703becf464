//! Whatever opens the breaker, outages are free and poison is contained.

use steadfast::testing::guarantees::{outages_are_free, poison_is_contained};
use steadfast::{Breaker, Consumer, Downstream, testing::MemoryBroker};
use tokio::time::sleep;

use crate::rig::*;

fn breakers() -> [Breaker; 8] {
    let plain = Breaker::default;
    [
        plain().probes(4),
        plain().consecutive_failures(1),
        plain().consecutive_failures(3).probes(10),
        plain().consecutive_failures(200),
        plain().failure_rate(0.5).window_calls(10).min_calls(2),
        plain().failure_rate(0.5).window_time(secs(20)).min_calls(5).probes(4),
        plain().failure_rate(0.9).window_calls(1000).min_calls(1000).probes(50),
        plain().slow_call_rate(0.5, secs(1)).ramp(false),
    ]
}

fn each_case() -> impl Iterator<Item = (Rig, Consumer<MemoryBroker>)> {
    let cases = breakers().into_iter().flat_map(|breaker| [1, 64].map(|concurrency| (breaker.clone(), concurrency)));
    cases.flat_map(|case| MODES.map(|mode| (mode, case.clone()))).map(|(mode, (breaker, concurrency))| {
        println!("{concurrency} at once, {breaker:?}");
        let rig = Rig::new(mode);
        let downstream = Downstream::new("payments").concurrency(concurrency).breaker(breaker);
        let consumer = rig.consumer().retry(hasty()).downstream(downstream);
        (rig, consumer)
    })
}

#[tokio::test(start_paused = true)]
async fn an_outage_dead_letters_nothing_however_few_messages_it_meets() {
    for backlog in [5, 6, 30, 300] {
        for (rig, consumer) in each_case() {
            let outage = rig.began + secs(1)..rig.began + secs(120);
            let running = rig.start(consumer, move |_| down_during(outage, error));
            rig.burst("ok", 30);
            rig.until(secs(2)).await;
            rig.burst("ok", backlog);
            rig.until(secs(60)).await;
            let calls = rig.history.calls().len();
            rig.until(secs(119)).await;
            assert!(running.is_paused() && rig.history.calls().len() - calls <= 6 * 50, "{backlog} messages");
            assert_eq!(rig.finish(running, secs(20)).await.dead_letters, [], "{backlog} messages");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_amid_steady_traffic_spends_no_attempt() {
    for every in [50, 1000] {
        for (rig, consumer) in each_case() {
            let outage = rig.began + secs(3)..rig.began + secs(20);
            let down = outage.clone();
            let running = rig.start(consumer, move |_| down_during(down, error));
            rig.trickle(ms(every), secs(25), 1000).await.unwrap();
            // A second of calls before it opens, and four rounds of up to 50 probes.
            outages_are_free(&rig.finish(running, secs(30)).await, outage, 60 + 4 * 50).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_bad_messages_alone_cannot_hold_it_open() {
    for bad in [1, 4] {
        for (rig, consumer) in each_case() {
            rig.burst("bad", bad);
            let running = rig.start(consumer, fail_bad);
            poison_is_contained(&rig.finish(running, secs(60)).await, is_bad).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn many_bad_messages_cannot_outvote_fewer_healthy_ones_than_there_are_probes() {
    for (rig, consumer) in each_case() {
        rig.burst("bad", 12);
        let running = rig.start(consumer, fail_bad);
        sleep(secs(60)).await;
        rig.trickle(secs(30), secs(90), 1000).await.unwrap();
        poison_is_contained(&rig.finish(running, secs(30)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn poison_that_is_left_over_from_a_healthy_backlog_cannot_hold_it_open() {
    for (rig, consumer) in each_case() {
        (0..10).for_each(|_| [("bad", 1), ("ok", 4)].into_iter().for_each(|(name, count)| rig.burst(name, count)));
        let running = rig.start(consumer, fail_bad);
        poison_is_contained(&rig.finish(running, secs(120)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn poison_scattered_around_an_outage_is_told_from_it() {
    for (seed, (rig, consumer)) in (0..).zip(each_case()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let outage = rig.began + ms(random.u64(..5000))..rig.began + secs(random.u64(15..30));
        let running = rig.start(consumer, move |message| async move {
            down_during(outage, error).await?;
            fail_bad(message).await
        });
        for _ in 0..200 {
            rig.burst(if random.u8(..5) == 0 { "bad" } else { "ok" }, 1);
            sleep(ms(random.u64(..300))).await;
        }
        rig.trickle(secs(1), secs(60), 1000).await.unwrap();
        poison_is_contained(&rig.finish(running, secs(60)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn each_trigger_opens_on_what_the_default_lets_pass() {
    let plain = Breaker::default;
    for (breaker, calls) in [
        (plain(), None),
        (plain().consecutive_failures(3), Some(4)),
        (plain().failure_rate(0.7).min_calls(8), Some(8)),
        (plain().failure_rate(0.8).min_calls(8), None),
        (plain().slow_call_rate(1.0, ms(5)).min_calls(6), Some(6)),
    ] {
        let rig = Rig::new(Mode::Unordered);
        (0..10).for_each(|_| [("ok", 1), ("bad", 3)].into_iter().for_each(|(name, count)| rig.burst(name, count)));
        let downstream = Downstream::new("payments").concurrency(1).breaker(breaker);
        let running = rig.start(rig.consumer().downstream(downstream), fail_bad);
        sleep(ms(500)).await;
        assert_eq!(running.is_paused().then(|| rig.history.calls().len()), calls);
    }
}

#[tokio::test(start_paused = true)]
async fn probes_run_together_and_the_ramp_is_as_set() {
    let plain = || Breaker::default().probes(3);
    for (breaker, after_closing) in [(plain(), 4), (plain().ramp_from(10), 10), (plain().ramp(false), 64)] {
        let rig = Rig::new(Mode::Keyed);
        rig.burst("ok", 1000);
        let outage = rig.began..rig.began + ms(500);
        let consumer = rig.consumer().downstream(Downstream::new("payments").breaker(breaker));
        let running = rig.start(consumer, move |_| down_during(outage, error));
        let calls = rig.finish(running, secs(10)).await.calls;
        let first = calls.iter().find(|call| call.succeeded).unwrap().started;
        let started_at = |at| calls.iter().filter(|call| call.started == at).count();
        assert_eq!((started_at(first), started_at(first + ms(10))), (3, after_closing));
    }
}
