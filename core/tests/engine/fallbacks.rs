//! Fallbacks finish what the handler cannot, and never pass for it.

use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::poison_is_contained;
use steadfast::{Breaker, Dedup, Downstream, Failure, Fallback, Handler, Message, Reason};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn the_chain_is_tried_in_order_once_attempts_run_out() {
    for mode in MODES {
        let rig = Rig::new(mode);
        for name in ["bad 1", "bad 2", "bad never", "rejected", "ok"] {
            rig.publish(TestMessage::new(name).key("a"));
        }
        let first = rig.recorded(|message| async move {
            assert_eq!(message.cause().map(|cause| (&*cause.error, cause.attempts)), Some(("500", 3)));
            if named("bad 1")(&message) { Ok(()) } else { std::future::pending().await }
        });
        let second =
            rig.recorded(|message| async move { if named("bad 2")(&message) { Ok(()) } else { panic_quietly() } });
        let consumer = rig.consumer().retry(hasty()).fallback(Fallback::new(first)).fallback(Fallback::new(second));
        let running = rig.start(consumer, |message| async move {
            if named("rejected")(&message) { Err(Failure::reject("no")) } else { fail_bad(message).await }
        });
        let monitor = running.monitor.clone();
        let mut dead = rig.finish(running, secs(200)).await.dead_letters;
        dead.sort_by_key(|letter| letter.reason);
        let dead = Vec::from_iter(dead.iter().map(|letter| (letter.reason, &*letter.error)));
        assert_eq!(dead, [(Reason::Exhausted, "500"), (Reason::Rejected, "no")]);
        assert_eq!(["bad 1", "bad 2", "bad never", "rejected"].map(|name| rig.starts_of(name).len()), [4, 5, 5, 1]);
        assert_eq!((monitor.status().stats.succeeded, monitor.status().stats.degraded), (1, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_fallback_that_asks_for_it_runs_while_the_breaker_is_open() {
    for mode in MODES {
        for while_open in [false, true] {
            let rig = Rig::new(mode);
            let fallback = Fallback::new(rig.recorded(|message| async move {
                assert!(message.cause().is_none());
                Ok(())
            }));
            let consumer = rig.consumer().fallback(if while_open { fallback.while_open() } else { fallback });
            let outage = rig.began..rig.began + secs(60);
            let running = rig.start(consumer, move |_| down_during(outage, unavailable));
            rig.burst_over_keys("ok", 5000, 500);
            rig.trickle(ms(100), secs(90), 500);
            rig.until(secs(59)).await;
            let degraded = running.stats().degraded;
            assert!(if while_open { degraded > 5500 } else { degraded == 0 }, "{degraded}");
            rig.until(secs(91)).await;
            assert!(running.stats().succeeded >= 190, "the handler did not take over again");
            poison_is_contained(&rig.finish(running, secs(1)).await, |_| false).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn with_the_fallback_down_too_the_next_takes_over_or_consumption_pauses() {
    for mode in MODES {
        for has_second in [false, true] {
            let rig = Rig::new(mode);
            rig.burst("ok", 10_000);
            let outage = rig.began..rig.began + secs(300);
            let handler = move |_| down_during(outage, error);
            let first = Fallback::new(rig.recorded(handler.clone())).while_open();
            let second = has_second.then(|| Fallback::new(rig.recorded(|_| async { Ok(()) })).while_open());
            let consumer = second
                .into_iter()
                .fold(rig.consumer().retry(hasty()).fallback(first), |it, second| it.fallback(second));
            let running = rig.start(consumer, handler);
            rig.until(secs(299)).await;
            assert_eq!(running.stats().degraded, if has_second { 10_000 } else { 0 });
            let failures = rig.history.calls().len() - rig.history.successes();
            assert!(failures < 400, "{failures} calls reached downstreams that were down");
            poison_is_contained(&rig.finish(running, secs(30)).await, |_| false).unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_of_a_degraded_message_does_not_run() {
    let rig = Rig::new(Mode::Keyed);
    ["bad 1", "bad 2"].into_iter().for_each(|name| rig.publish(TestMessage::new(name).key("a").header("id", "7")));
    let consumer = rig.consumer().retry(hasty()).dedup(Dedup::header("id"));
    let running = rig.start(consumer.fallback(Fallback::new(Handler::raw(async |_: Message| Ok(())))), fail_bad);
    assert!(rig.drains_within(secs(10)).await);
    let stats = running.stop().await.unwrap();
    assert_eq!((stats.degraded, stats.duplicates, rig.starts_of("bad 2").len()), (1, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_rejected_message_gets_no_fallback_when_rejects_are_counted() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("bad", 6);
    let consumer = rig.consumer().downstream(Downstream::new("api").breaker(Breaker::default().count_rejects(true)));
    let consumer = consumer.fallback(Fallback::new(Handler::raw(async |_| Ok(()))).while_open());
    let running = rig.start(consumer, async |_| Err(Failure::reject("fraud")));
    rig.until(secs(60)).await;
    assert_eq!(running.stats().degraded, 0);
}

#[tokio::test(start_paused = true)]
async fn messages_leave_a_throttled_fallback_once_the_handler_is_back() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("ok", 1000);
    let outage = rig.began..rig.began + secs(10);
    let fallback = Fallback::new(Handler::raw(async |_| Err(Failure::slow_down(secs(600))))).while_open();
    let running = rig.start(rig.consumer().fallback(fallback), move |_| down_during(outage, unavailable));
    rig.finish(running, secs(300)).await;
}

#[tokio::test(start_paused = true)]
async fn a_fallback_that_asks_for_a_pause_is_waited_for() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("bad", 1);
        let busy = rig.began..rig.began + secs(100);
        let fallback = Fallback::new(rig.recorded(|_| down_during(busy, || Err(Failure::slow_down(secs(60))))));
        let running = rig.start(rig.consumer().retry(hasty()).fallback(fallback), fail_bad);
        assert_eq!(rig.finish(running, secs(200)).await.dead_letters, []);
    }
}
