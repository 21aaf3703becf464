//! Retry schedules, deadlines, classes of error and the budget.

use std::io::{Error as IoError, ErrorKind};
use std::time::Duration;

use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::poison_is_contained;
use steadfast::{Buffer, ErrorClass, Failure, Jitter, Reason, Retry};

use crate::rig::*;

/// The waits between the calls of one message that always fails.
async fn waits(mode: Mode, retry: Retry) -> Vec<Duration> {
    let rig = Rig::new(mode);
    rig.burst("bad", 1);
    rig.finish(rig.start(rig.consumer().retry(retry), |_| async { error() }), secs(9000)).await;
    rig.starts_of("bad").windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[tokio::test(start_paused = true)]
async fn each_schedule_is_followed() {
    for mode in MODES {
        for (retry, expected) in [
            (Retry::fixed(secs(2)).attempts(4), &[2, 2, 2][..]),
            (Retry::fibonacci(secs(1)).attempts(8).max_delay(secs(10)), &[1, 1, 2, 3, 5, 8, 10]),
            (Retry::delays([secs(5), secs(3600), secs(1)]), &[5, 3600, 1]),
            (Retry::delays([secs(1), secs(7)]).attempts(5), &[1, 7, 7, 7]),
        ] {
            assert_eq!(Vec::from_iter(waits(mode, retry.jitter(0.0)).await.iter().map(Duration::as_secs)), expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn full_and_decorrelated_jitter_spread_within_their_ranges() {
    for mode in MODES {
        let full = waits(mode, Retry::fixed(secs(10)).attempts(50).jitter(Jitter::Full)).await;
        assert!(full.iter().min() < Some(&secs(2)) && (secs(8)..secs(10) + ms(5)).contains(full.iter().max().unwrap()));
        let retry = Retry::exponential(secs(1)).max_delay(secs(60)).attempts(50).jitter(Jitter::Decorrelated);
        let waits = waits(mode, retry).await;
        assert!(waits.windows(2).all(|pair| (secs(1)..=pair[0] * 3 + ms(5)).contains(&pair[1])), "{waits:?}");
        assert!((secs(20)..secs(61)).contains(waits.iter().max().unwrap()), "{waits:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_call_starts_past_the_max_age_whatever_holds_it_up() {
    let defers = || Err(Failure::retry_after(secs(7)));
    for mode in MODES {
        for failure in [error, unavailable, defers] {
            let rig = Rig::new(mode);
            rig.burst("bad", 1);
            let consumer = || rig.consumer().retry(Retry::fixed(secs(2)).attempts(1000).max_age(secs(60)));
            let first = rig.start(consumer(), move |_| async move { failure() });
            rig.until(secs(30)).await;
            first.stop().await.unwrap();
            let evidence = rig.finish(rig.start(consumer(), move |_| async move { failure() }), secs(36)).await;
            assert!((secs(45)..=secs(60)).contains(rig.starts_of("bad").last().unwrap()));
            assert_eq!(evidence.dead_letters[0].reason, Reason::Expired);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_predicate_says_what_each_error_means() {
    let rig = Rig::new(Mode::Queue);
    let retry = hasty().classify(|error| match error.downcast_ref().map(IoError::kind) {
        Some(ErrorKind::NotFound) => ErrorClass::Reject,
        Some(ErrorKind::ConnectionRefused) => ErrorClass::Unavailable,
        _ => ErrorClass::Retry,
    });
    let running = rig.start(rig.consumer().retry(retry), |message| async move {
        let kinds = [("missing", ErrorKind::NotFound), ("down", ErrorKind::ConnectionRefused), ("", ErrorKind::Other)];
        Err(IoError::from(kinds.into_iter().find(|&(name, _)| named(name)(&message)).unwrap().1))?
    });
    for name in ["missing", "odd", "down"] {
        rig.publish(TestMessage::new(name));
        tokio::time::sleep(secs(30)).await;
    }
    let dead = Vec::from_iter(rig.broker.dead_letters().iter().map(|letter| (letter.reason, letter.attempts)));
    assert_eq!((dead, running.is_paused()), (vec![(Reason::Rejected, 1), (Reason::Exhausted, 3)], true));
}

#[tokio::test(start_paused = true)]
async fn the_budget_postpones_retries_drops_none_and_lets_new_messages_by() {
    for mode in MODES {
        let rig = Rig::new(mode);
        for _ in 0..2000 {
            rig.burst("flaky", 1);
            rig.burst("ok", 1);
        }
        let consumer = rig.consumer().retry(hasty().budget(0.1, 5.0)).buffer(Buffer::default().messages(800));
        let running = rig.start(consumer, |message| async move {
            succeed_after(ms(100)).await?;
            if named("flaky")(&message) && message.attempt() == 1 { error() } else { Ok(()) }
        });
        rig.until(secs(8)).await;
        let retries = rig.history.calls().iter().filter(|call| call.attempt > 1).count();
        assert_eq!(rig.starts_of("ok").len(), 2000);
        assert!((380..=442).contains(&retries), "{retries} retries");
        poison_is_contained(&rig.finish(running, secs(330)).await, |_| false).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn settings_that_would_be_ignored_or_cannot_work_are_refused() {
    for (retry, key) in [
        (Retry::delays([]), "retry.delays"),
        (Retry::delays([secs(9)]).max_delay(secs(1)), "retry.max_delay"),
        (Retry::fixed(secs(1)).multiplier(3.0), "retry.multiplier"),
        (Retry::fibonacci(secs(1)).jitter(Jitter::Decorrelated), "retry.jitter"),
        (hasty().jitter(f64::NAN), "retry.jitter"),
        (hasty().budget(0.1, 0.0), "retry.budget.floor"),
    ] {
        let error = Rig::new(Mode::Queue).consumer().retry(retry).raw(fail_bad).validate().unwrap_err();
        assert!(error.to_string().starts_with(&format!("`{key}`")), "{error}");
    }
}
