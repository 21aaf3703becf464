//! Where dead letters go, who hears of them, and the keys that they hold.

use std::sync::Arc;

use parking_lot::Mutex;
use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::poison_is_contained;
use steadfast::{Breaker, Buffer, DeadLetters, Downstream, Failure, Message, Reason, Release};
use tokio::time::Instant;

use crate::rig::*;

async fn reject_or_fail(message: Message) -> Handled {
    if named("rejected")(&message) { Err(Failure::reject("no")) } else { fail_bad(message).await }
}

#[tokio::test(start_paused = true)]
async fn each_goes_where_its_reason_says_after_a_hook_that_cannot_stop_it() {
    for mode in MODES {
        let rig = Rig::new(mode);
        ["rejected", "bad", "rejected hang", "ok"].into_iter().for_each(|name| rig.publish(TestMessage::new(name)));
        let heard = Arc::new(Mutex::new(Vec::new()));
        let hears = Arc::clone(&heard);
        let dead_letters =
            DeadLetters::default().by_reason(Reason::Rejected, "invalid").hook(|message, cause| async move {
                hears.lock().push(cause.reason);
                if named("rejected hang")(&message) { std::future::pending().await } else { panic_quietly() }
            });
        let running = rig.start(rig.consumer().retry(hasty()).dead_letters(dead_letters), reject_or_fail);
        let dead = rig.finish(running, secs(11)).await.dead_letters;
        assert_eq!(
            Vec::from_iter(dead.iter().map(|it| it.destination.as_deref())),
            [Some("invalid"), None, Some("invalid")]
        );
        assert_eq!(*heard.lock(), [Reason::Rejected, Reason::Rejected, Reason::Exhausted]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_key_waits_through_restarts_until_it_is_released() {
    for (release, charges) in [(Release::Skip, 1), (Release::Retry, 2)] {
        let rig = Rig::new(Mode::Keyed);
        rig.publish(TestMessage::new("rejected charge").key("a"));
        (0..500).for_each(|serial| rig.publish(TestMessage::new(format!("refund {serial}")).key("a")));
        rig.publish(TestMessage::new("rejected without a key"));
        rig.publish(TestMessage::new("other").key("b"));
        let consumer =
            || rig.consumer().dead_letters(DeadLetters::default().hold_keys()).buffer(Buffer::default().messages(100));
        let first = rig.start(consumer(), reject_or_fail);
        rig.until(secs(10)).await;
        rig.broker.rebalance();
        rig.until(secs(20)).await;
        first.crash().await;
        // The handler is mended, and the setting is gone, but the hold stands.
        let second = rig.start(rig.consumer(), fail_bad);
        rig.until(secs(86_400)).await;
        assert_eq!((rig.history.calls().len(), rig.history.successes(), second.stats().held_keys), (3, 1, 1));
        assert_eq!(second.control.held_keys()[0].origin, "memory/0@0");
        assert_eq!(["b", "a", "a"].map(|key| second.control.release(key, release)), [0, 1, 0]);
        let evidence = rig.finish(second, secs(10)).await;
        assert_eq!((evidence.dead_letters.len(), rig.starts_of("rejected charge").len()), (2, charges));
    }
}

#[tokio::test(start_paused = true)]
async fn holding_keys_without_an_order_is_refused() {
    let consumer = Rig::new(Mode::Queue).consumer().dead_letters(DeadLetters::default().hold_keys());
    assert!(consumer.raw(fail_bad).validate().unwrap_err().to_string().contains("needs an order"));
}

#[tokio::test(start_paused = true)]
async fn counting_rejects_keeps_a_bad_deploy_from_emptying_the_source() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst_over_keys("ok", 1000, 200);
        rig.burst("bad", 3);
        rig.burst("ok", 100);
        let mended = rig.began + secs(600);
        let downstream = Downstream::new("payments").breaker(Breaker::default().count_rejects(true));
        let running = rig.start(rig.consumer().downstream(downstream), move |message| async move {
            succeed_after(ms(10)).await?;
            if Instant::now() < mended || named("bad")(&message) { Err(Failure::reject("no")) } else { Ok(()) }
        });
        let evidence = rig.finish(running, secs(640)).await;
        poison_is_contained(&evidence, is_bad).unwrap();
        assert!(evidence.dead_letters.iter().all(|letter| (letter.reason, letter.attempts) == (Reason::Rejected, 1)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_is_told_to_slow_down_changes_nothing() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst_over_keys("bad", 2, 1);
    rig.burst_over_keys("ok", 1, 1);
    let hook = DeadLetters::default().hook(async |_, _| Err(Failure::slow_down(secs(3600))));
    let running = rig.start(rig.consumer().dead_letters(hook), async |message| {
        if named("bad")(&message) { Err(Failure::reject("no")) } else { Ok(()) }
    });
    rig.finish(running, secs(60)).await;
}
