//! One route's outage or slowness leaves the others running.

use std::time::Duration;

use steadfast::testing::guarantees::{clean_handover, poison_is_contained};
use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{
    BreakerState, Buffer, Consumer, DeadLetters, Downstream, Failure, Fallback, Handler, Message, Reason, Retry, Route,
    Unrouted,
};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    None,
    Hung,
    Down,
    Slow,
}

/// Mail has its trouble for a minute. Payments take 100 ms, 64 at once.
fn start(rig: &Rig, consumer: Consumer<MemoryBroker>, trouble: Trouble) -> Running {
    let ends = rig.began + secs(60);
    let mail = rig.recorded(move |_| async move {
        match trouble {
            _ if Instant::now() >= ends => Ok(()),
            Trouble::None => succeed_after(ms(10)).await,
            Trouble::Hung => std::future::pending().await,
            Trouble::Down => error(),
            Trouble::Slow => succeed_after(secs(2)).await,
        }
    });
    rig.start(consumer.route(Route::new("mail", mail).when(named("mail"))), |_| succeed_after(ms(100)))
}

fn interleave(rig: &Rig, pairs: usize, keys: usize) {
    for serial in 0..pairs {
        for name in ["mail", "pay"] {
            rig.publish(TestMessage::new(format!("{name} {serial}")).key(format!("{name} {}", serial % keys)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_keeps_its_rate_beside_one_that_is_hung_down_or_slow() {
    for (mode, keys) in [(Mode::Keyed, 128), (Mode::Keyed, usize::MAX), (Mode::Unordered, 1), (Mode::Queue, 1)] {
        let mut usual = 0;
        for trouble in [Trouble::None, Trouble::Hung, Trouble::Down, Trouble::Slow] {
            let rig = Rig::new(mode);
            interleave(&rig, 7000, keys);
            let running = start(&rig, rig.consumer().buffer(Buffer::default().messages(4000)), trouble);
            rig.until(secs(10)).await;
            let done = rig.starts_of("pay").len();
            usual = if trouble == Trouble::None { done } else { usual };
            println!("{trouble:?}, {keys} keys: {done} of {usual}");
            assert!(usual > 6000 && done * 10 >= usual * 9);
            poison_is_contained(&rig.finish(running, secs(120)).await, |_| false).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_was_set_aside_survives_handovers_and_crashes() {
    for mode in MODES {
        for crash in [false, true] {
            let rig = Rig::new(mode);
            interleave(&rig, 3000, 500);
            let consumer = || rig.consumer().buffer(Buffer::default().messages(1000));
            let first = start(&rig, consumer(), Trouble::Down);
            rig.until(secs(2)).await;
            rig.broker.rebalance();
            rig.until(secs(4)).await;
            assert_eq!(first.monitor.status().routes[0].breaker, BreakerState::Open);
            if crash {
                first.crash().await;
            } else {
                first.stop().await.unwrap();
            }
            let second = start(&rig, consumer(), Trouble::Down);
            rig.until(secs(20)).await;
            assert!(rig.history.successes() >= 3000, "the payments waited for the mail");
            let evidence = rig.finish(second, secs(120)).await;
            poison_is_contained(&evidence, |_| false).unwrap();
            assert!(crash || clean_handover(&evidence).is_ok());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_keeps_its_order_across_routes() {
    let rig = Rig::new(Mode::Keyed);
    for (name, key) in [("mail 1", "a"), ("pay 1", "a"), ("pay 2", "b")] {
        rig.publish(TestMessage::new(name).key(key));
    }
    rig.finish(start(&rig, rig.consumer(), Trouble::Hung), secs(120)).await;
    assert!(rig.starts_of("pay 1")[0] >= secs(60) && rig.starts_of("pay 2")[0] < ms(10));
}

#[tokio::test(start_paused = true)]
async fn a_route_looks_past_poison_that_it_has_set_aside() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("bad", 1000);
        rig.burst("ok", 20);
        let outage = rig.began..rig.began + secs(20);
        let handler = rig.recorded(move |message| async move {
            down_during(outage, unavailable).await?;
            fail_bad(message).await
        });
        let route = Route::new("orders", handler).when(|_| true).retry(hasty());
        let running = rig.start(rig.consumer().route(route), fail_bad);
        poison_is_contained(&rig.finish(running, secs(90)).await, is_bad).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_that_is_in_no_ones_way_stays_in_the_source() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("pay", 20_000);
    let only = Route::new("pay", rig.recorded(|_| succeed_after(ms(100)))).when(named("pay"));
    let running = Running::new(rig.consumer().route(only).unrouted(Unrouted::DeadLetter));
    rig.until(secs(5)).await;
    assert!(running.stats().received < 6000 && running.stats().set_aside == 0, "{:?}", running.stats());
}

#[tokio::test(start_paused = true)]
async fn each_route_has_its_own_retries_and_the_first_that_matches_wins() {
    let rig = Rig::new(Mode::Queue);
    rig.publish(TestMessage::new("bad refund").header("type", "refund"));
    rig.publish(TestMessage::new("bad other").header("type", "other"));
    let route = |name| Route::new(name, rig.recorded(fail_bad));
    let consumer = rig.consumer().retry(hasty());
    let consumer = consumer
        .route(route("elsewhere").topic("orders").retry(hasty().attempts(7)))
        .route(route("refunds").topic("memory").header("type", "refund").retry(Retry::fixed(ms(50)).attempts(2)))
        .route(route("all").topic("memory"));
    rig.finish(Running::new(consumer.unrouted(Unrouted::Skip)), secs(20)).await;
    assert_eq!([rig.starts_of("bad refund").len(), rig.starts_of("bad other").len()], [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn routes_share_the_downstream_that_the_consumer_was_given() {
    let rig = Rig::new(Mode::Queue);
    interleave(&rig, 100, 1);
    let consumer = rig.consumer().downstream(Downstream::new("api").concurrency(4));
    assert_eq!(peak(&rig.finish(start(&rig, consumer, Trouble::None), secs(20)).await.calls), 4);
}

#[tokio::test(start_paused = true)]
async fn unknown_messages_follow_the_rule_and_a_condition_that_panics_loses_none() {
    for (rule, dead, skipped) in [(Unrouted::DeadLetter, 2, 0), (Unrouted::Skip, 1, 1)] {
        let rig = Rig::new(Mode::Keyed);
        ["ok", "unknown", "odd"].into_iter().for_each(|name| rig.publish(TestMessage::new(name).key("a")));
        let known = |message: &_| if named("odd")(message) { panic_quietly().is_ok() } else { named("ok")(message) };
        let route = Route::new("known", rig.recorded(fail_bad)).when(known);
        let running = Running::new(rig.consumer().route(route).unrouted(rule));
        assert!(rig.drains_within(secs(1)).await);
        sleep(Duration::from_millis(1)).await;
        let stats = running.stop().await.unwrap();
        assert_eq!((stats.succeeded, stats.dead_lettered, stats.skipped), (1, dead, skipped));
        assert!(rig.broker.dead_letters().iter().all(|letter| letter.reason == Reason::Unrouted));
    }
}

#[tokio::test(start_paused = true)]
async fn routes_that_cannot_work_are_refused() {
    let rig = Rig::new(Mode::Keyed);
    let route = |name| Route::new(name, rig.recorded(fail_bad));
    for (consumer, start) in [
        (rig.consumer(), "`routes` is empty"),
        (rig.consumer().route(route("a")), "`routes.a.when` is missing"),
        (rig.consumer().route(route("a").topic("x")).route(route("a").topic("y")), "`routes.name` repeats"),
        (rig.consumer().route(route("a").topic("x").retry(hasty().attempts(0))), "`routes.a.retry.attempts`"),
    ] {
        let error = consumer.unrouted(Unrouted::Skip).validate().unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}

/// How many payments start in 10 s beside this route. Over 6,000 would alone.
async fn payments_beside(mode: Mode, dead_letters: DeadLetters, mail: Route, buffer: Buffer) -> usize {
    let rig = Rig::new(mode);
    for _ in 0..7000 {
        rig.burst("mail", 1);
        rig.burst("pay", 1);
    }
    let consumer = rig.consumer().route(mail.when(named("mail"))).dead_letters(dead_letters).buffer(buffer);
    let running = rig.start(consumer, |_| succeed_after(ms(100)));
    rig.until(secs(10)).await;
    running.crash().await;
    rig.starts_of("pay").len()
}

#[tokio::test(start_paused = true)]
async fn a_routes_slow_fallback_leaves_the_other_routes_running() {
    let mut paid = Vec::new();
    for mode in MODES {
        let half_fail = Handler::raw(
            async |message: Message| {
                if message.origin().offset.unwrap() % 20 == 0 { Ok(()) } else { error() }
            },
        );
        let fallback = Fallback::new(Handler::raw(|_| succeed_after(secs(5))));
        let mail = Route::new("mail", half_fail).retry(Retry::default().attempts(1)).fallback(fallback);
        paid.push(payments_beside(mode, DeadLetters::default(), mail, Buffer::default()).await);
    }
    assert!(paid.iter().all(|&paid| paid > 5700), "{paid:?}");
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_hangs_leaves_healthy_messages_running() {
    let mut paid = Vec::new();
    for mode in MODES {
        let mail = Route::new("mail", Handler::raw(async |_| Err(Failure::reject("no"))));
        let hook = DeadLetters::default().hook(|_, _| std::future::pending());
        paid.push(payments_beside(mode, hook, mail, Buffer::default()).await);
    }
    assert!(paid.iter().all(|&paid| paid > 5700), "{paid:?}");
}

#[tokio::test(start_paused = true)]
async fn a_route_that_defers_leaves_the_other_routes_running() {
    let mut paid = Vec::new();
    for mode in MODES {
        let mail = Route::new("mail", Handler::raw(async |_| Err(Failure::retry_after(secs(2)))));
        paid.push(payments_beside(mode, DeadLetters::default(), mail, Buffer::default().messages(4000)).await);
    }
    assert!(paid.iter().all(|&paid| paid > 5700), "{paid:?}");
}
