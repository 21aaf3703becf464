//! When retries run, and what they hold while they wait.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::adapter::{Attempts, Command, Delivery, Event, Link, MAX_DELAY, Profile, Source, Waiting, WaitsIn};
use steadfast::testing::guarantees::{backoff, on_time};
use steadfast::testing::{History, TestMessage};
use steadfast::{Consumer, Downstream, Error, Failure, Retry};
use tokio::time::{Instant, sleep};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn backoff_follows_its_schedule() {
    for mode in MODES {
        let rig = Rig::new(mode);
        let retry = Retry::exponential(ms(100)).attempts(12).max_delay(secs(20));
        let running = rig.start(rig.consumer().retry(retry.clone()), fail_bad);
        let traffic = rig.trickle(ms(30), secs(10), usize::MAX);
        for _ in 0..20 {
            rig.burst("bad", 1);
            sleep(ms(170)).await;
        }
        traffic.await.unwrap();
        let evidence = rig.finish(running, secs(200)).await;
        on_time(&evidence, |call| backoff(&retry, call)).unwrap();
        assert_eq!(evidence.calls.iter().filter(|call| is_bad(&call.message)).count(), 20 * 12);
    }
}

#[tokio::test(start_paused = true)]
async fn short_delays_do_not_wait_behind_long_ones_and_deferrals_are_free() {
    fn delay(payload: &[u8]) -> Duration {
        ms(std::str::from_utf8(payload).unwrap().parse().unwrap())
    }
    for mode in MODES {
        let rig = Rig::new(mode);
        for millis in [3_600_000, 60_000, 1000, 10, 30_000, 250] {
            rig.publish(TestMessage::new(millis.to_string()));
        }
        let history = rig.history.clone();
        let running = rig.start(rig.consumer().retry(hasty().attempts(1)), move |message| async move {
            let calls = history.calls().iter().filter(|call| call.message.payload == message.payload()).count();
            if calls <= 3 { Err(Failure::retry_after(delay(message.payload()))) } else { Ok(()) }
        });
        let evidence = rig.finish(running, secs(3 * 3600 + 1)).await;
        on_time(&evidence, |call| delay(&call.message.payload)..delay(&call.message.payload)).unwrap();
        assert_eq!(evidence.calls.iter().map(|call| call.attempt).collect::<Vec<_>>(), [1; 24]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_retry_holds_no_slot() {
    for mode in MODES {
        let rig = Rig::new(mode);
        for _ in 0..50 {
            rig.burst("bad", 1);
            rig.burst("ok", 1);
        }
        let consumer = rig.consumer().retry(Retry::exponential(secs(60)));
        let running = rig.start(consumer.downstream(Downstream::new("payments").concurrency(1)), fail_bad);
        rig.until(ms(1010)).await;
        assert_eq!((running.stats().succeeded, running.stats().running), (50, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn retries_leave_half_of_the_slots_to_fresh_messages() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("deferred", 200);
        let seen = Arc::new(Mutex::new(HashSet::new()));
        let consumer = rig.consumer().downstream(Downstream::new("payments").concurrency(8));
        let running = rig.start(consumer, move |message| async move {
            if message.payload().starts_with(b"deferred") && seen.lock().insert(message.payload().to_vec()) {
                return Err(Failure::retry_after(secs(1)));
            }
            sleep(ms(100)).await;
            Ok(())
        });
        rig.until(ms(950)).await;
        rig.burst("ok", 40);
        let calls = rig.finish(running, secs(10)).await.calls;
        let last_fresh = calls.iter().rfind(|call| call.message.payload.starts_with(b"ok")).unwrap();
        assert!(last_fresh.started - rig.began <= secs(2));
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_has_a_deadline_of_its_own() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("slow", 1);
        let consumer = rig.consumer().retry(hasty()).downstream(Downstream::new("payments").timeout(ms(100)));
        let running = rig.start(consumer, |_| async {
            sleep(ms(101)).await;
            Ok(())
        });
        let evidence = rig.finish(running, secs(5)).await;
        let lengths: Vec<_> = evidence.calls.iter().map(|call| call.ended.unwrap() - call.started).collect();
        assert_eq!(lengths, [ms(100); 3]);
        assert_eq!(evidence.dead_letters[0].error, "no result within the timeout of 100ms");
    }
}

/// Delivers one message with this stored state, and ends when it is dead-lettered.
struct Restored(Waiting);

impl Source for Restored {
    type Record = Blank;

    fn profile(&self, _consumer: &str) -> Result<Profile, Error> {
        Ok(Profile { waiting: WaitsIn::Engine, wake_on_ack: false, seed: Some(0) })
    }

    async fn run(self, link: Link<Blank>) -> Result<(), Error> {
        let mut events = vec![Event::Delivered(Delivery { record: Arc::new(Blank), epoch: 1, waiting: Some(self.0) })];
        let mut commands = Vec::new();
        std::future::poll_fn(|cx| {
            link.exchange(cx.waker(), &mut events, &mut commands);
            let dead = commands.iter().any(|command| matches!(command, Command::DeadLetter(..)));
            if dead { std::task::Poll::Ready(Ok(())) } else { std::task::Poll::Pending }
        })
        .await
    }
}

#[tokio::test(start_paused = true)]
async fn absurd_stored_state_neither_panics_nor_parks_a_message() {
    let cap = secs(2);
    for count in [0, 64, 128, 1025, u32::MAX] {
        for (failed, delay) in [(0, Duration::MAX), (1, MAX_DELAY + secs(1)), (u64::MAX, Duration::ZERO)] {
            let attempts = Attempts::parse(&format!("{count},{count},{count},7,0,{failed},0")).unwrap();
            let (history, began) = (History::default(), Instant::now());
            let recorded = history.clone();
            let runner = Consumer::new("billing", Restored(Waiting { attempts, delay }))
                .retry(Retry::default().attempts(200).max_delay(cap))
                .raw(move |message| async move { recorded.begin(&message).end(error()) });
            runner.run_until(std::future::pending::<()>()).await.unwrap();
            let calls = history.calls();
            assert_eq!(calls[0].started, began);
            assert!(
                calls.len() <= 200 && calls.windows(2).all(|pair| pair[1].started - pair[0].started <= cap + ms(1))
            );
        }
    }
}
