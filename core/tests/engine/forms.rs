//! Decoders, tombstones, blocking functions and Tower services.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use steadfast::testing::TestMessage;
use steadfast::{Downstream, Failure, Handler, Message, Reason, decode};
use tokio::time::{Instant, sleep};
use tower::ServiceBuilder;

use crate::rig::*;

fn reasons(rig: &Rig) -> Vec<Reason> {
    rig.broker.dead_letters().iter().map(|letter| letter.reason).collect()
}

#[tokio::test(start_paused = true)]
async fn a_decoder_can_wait_be_unavailable_or_find_a_payload_malformed() {
    let rig = Rig::new(Mode::Keyed);
    ["7", "x"].into_iter().for_each(|payload| rig.publish(TestMessage::new(payload).key("a")));
    let registry_returns = rig.began + secs(600);
    let decoder = async move |message: Message| {
        sleep(ms(5)).await;
        if Instant::now() < registry_returns {
            return Err(Failure::unavailable("the registry is down"));
        }
        String::from_utf8_lossy(message.payload()).parse::<u8>().map_err(Failure::malformed)
    };
    let handler = Handler::decoded(decoder, async |number: Message<u8>| if *number == 7 { Ok(()) } else { error() });
    let stats = rig.consumer().retry(hasty()).handler(handler).run_until(rig.broker.drained()).await.unwrap();
    assert_eq!((stats.succeeded, reasons(&rig)), (1, vec![Reason::Malformed]));
}

#[tokio::test(start_paused = true)]
async fn a_tombstone_is_none_or_a_dead_letter_that_says_what_to_do() {
    let rig = Rig::new(Mode::Keyed);
    [TestMessage::tombstone("a"), TestMessage::new("")].into_iter().for_each(|message| rig.publish(message));
    let optional = rig.consumer().json(async |it: Message<Option<u8>>| if it.is_none() { Ok(()) } else { error() });
    let stats = optional.run_until(rig.broker.drained()).await.unwrap();
    assert_eq!((stats.succeeded, reasons(&rig)), (1, vec![Reason::Malformed]));
    rig.publish(TestMessage::tombstone("a"));
    rig.consumer().json(async |_: Message<u8>| Ok(())).run_until(rig.broker.drained()).await.unwrap();
    let letter = &rig.broker.dead_letters()[1];
    assert!(letter.message.is_tombstone && letter.error.contains("Message<Option<T>>"), "{letter:?}");
}

#[tokio::test(start_paused = true)]
async fn the_handler_sees_the_deadline_at_which_it_is_dropped() {
    let rig = Rig::new(Mode::Queue);
    rig.burst("slow", 2);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let sees = Arc::clone(&seen);
    let consumer =
        rig.consumer().retry(hasty().attempts(1)).downstream(Downstream::new("d").concurrency(1).timeout(secs(3)));
    let running = rig.start(consumer, async move |message| {
        sleep(secs(1)).await;
        sees.lock().push((message.time_left(), Instant::from_std(message.deadline())));
        std::future::pending().await
    });
    let calls = rig.finish(running, secs(60)).await.calls;
    assert_eq!(*seen.lock(), Vec::from_iter(calls.iter().map(|call| (secs(2), call.ended.unwrap()))));
}

#[tokio::test(start_paused = true)]
async fn a_tower_stack_keeps_its_limits_and_the_meaning_of_failures() {
    let rig = Rig::new(Mode::Queue);
    rig.burst("ok", 20);
    ["rejected", "slow"].into_iter().for_each(|name| rig.publish(TestMessage::new(name)));
    let history = rig.history.clone();
    let service = ServiceBuilder::new().concurrency_limit(3).timeout(secs(1)).service_fn(move |message: Message| {
        let call = history.begin(&message);
        async move {
            sleep(if named("slow")(&message) { secs(2) } else { ms(10) }).await;
            call.end(if named("rejected")(&message) { Err(Failure::reject("no")) } else { Ok(()) })
                .map_err(Failure::into_error)
        }
    });
    let running = Running::new(rig.consumer().retry(hasty()).handler(Handler::service(decode::raw, service)));
    assert_eq!(peak(&rig.finish(running, secs(20)).await.calls), 3);
    assert_eq!(reasons(&rig), [Reason::Rejected, Reason::Exhausted]);
}

#[tokio::test(start_paused = true)]
async fn blocking_calls_keep_to_their_threads_and_wait_for_one_free_of_charge() {
    let rig = Rig::new(Mode::Queue);
    rig.burst("ok", 30);
    rig.burst("bad", 1);
    let counts = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let (counted, runtime) = (Arc::clone(&counts), std::thread::current().id());
    let handler = Handler::blocking(decode::raw, 3, move |message: Message| {
        assert_ne!(std::thread::current().id(), runtime);
        let [now, most] = &*counted;
        most.fetch_max(now.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        std::thread::sleep(ms(5));
        now.fetch_sub(1, Ordering::SeqCst);
        if named("bad")(&message) { panic_quietly() } else { Ok(()) }
    });
    let stats = rig.consumer().retry(hasty()).handler(handler).run_until(rig.broker.drained()).await.unwrap();
    assert_eq!((stats.succeeded, stats.failed, reasons(&rig)), (30, 3, vec![Reason::Panic]));
    assert!((2..=3).contains(&counts[1].load(Ordering::SeqCst)));
}

#[tokio::test]
async fn threads_that_outlive_their_timeouts_are_bounded_and_pause_the_consumer() {
    let rig = Rig::new(Mode::Queue);
    rig.burst("ok", 40);
    let (lock, entered) = (Arc::new(tokio::sync::RwLock::new(())), Arc::new(AtomicUsize::new(0)));
    let (stuck, counted) = (Arc::clone(&lock).write_owned().await, Arc::clone(&entered));
    let handler = Handler::blocking(decode::raw, 2, move |_: Message| {
        counted.fetch_add(1, Ordering::SeqCst);
        drop(lock.blocking_read());
        Ok(())
    });
    let breaker = steadfast::Breaker::default().open_for(ms(20)).max_open_for(ms(20));
    let downstream = Downstream::new("disk").timeout(ms(200)).breaker(breaker);
    let running = Running::new(rig.consumer().retry(hasty()).downstream(downstream).handler(handler));
    while !running.is_paused() {
        sleep(ms(5)).await;
    }
    assert_eq!(entered.load(Ordering::SeqCst), 4);
    drop(stuck);
    assert!(rig.drains_within(secs(30)).await && reasons(&rig).is_empty());
}

#[tokio::test]
async fn one_message_that_blocks_for_ever_does_not_take_every_thread() {
    let rig = Rig::new(Mode::Queue);
    rig.burst("bad", 1);
    let lock = Arc::new(tokio::sync::RwLock::new(()));
    let _stuck = Arc::clone(&lock).write_owned().await;
    let handler = Handler::blocking(decode::raw, 1, move |message: Message| {
        drop(named("bad")(&message).then(|| lock.blocking_read()));
        Ok(())
    });
    let consumer = rig.consumer().downstream(Downstream::new("disk").timeout(ms(300)));
    let running = Running::new(consumer.retry(steadfast::Retry::fixed(ms(10)).attempts(4)).handler(handler));
    while running.stats().failed < 3 {
        sleep(ms(5)).await;
    }
    rig.burst("ok", 10);
    assert!(rig.drains_within(secs(30)).await, "{:?}", running.monitor.status());
    assert_eq!(reasons(&rig), [Reason::Timeout]);
}
