//! One suite for all three brokers, with a test for each guarantee and each protection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use steadfast::adapter::Reason;
use steadfast::testing::{TestMessage, guarantees};
use steadfast::{Breaker, BreakerState, Buffer, Dedup, Downstream, Failure, Message, Order, Retry};
use steadfast_tests::{Broker, eventually};
use tokio::time::{Instant, sleep};

use crate::scene::{Running, Scene, fail_if, ms, number, numbered, quick_retry};
use crate::suite::{on_every_broker, on_real_brokers_with_and_without_order};

on_every_broker!(
    no_loss_through_crashes,
    key_order_through_retries_and_a_restart,
    outages_are_free,
    poison_is_contained,
    on_time_beside_longer_delays,
    clean_handover_under_load,
    a_stop_cuts_off_hung_calls_free_of_charge,
    bounded_under_a_backlog,
    faithful_copies,
    duplicates_are_dropped_only_after_a_success,
    consumers_share_a_bulkhead,
);

on_real_brokers_with_and_without_order!(
    a_run_of_poison_does_not_hold_the_breaker_open,
    a_flapping_downstream_dead_letters_nothing,
);

async fn flaky(message: Message) -> Result<(), Failure> {
    sleep(ms(u64::from(number(message.payload()) % 7) * 3)).await;
    fail_if(number(message.payload()).is_multiple_of(13) && message.attempt() == 1)
}

async fn no_loss_through_crashes<B: Broker>() {
    let scene = Scene::<B>::new().await;
    scene.publish(numbered(0..3000, 300)).await;
    for _ in 0..3 {
        let running = scene.start(scene.consumer().downstream(Downstream::new("d").concurrency(8)), flaky);
        running.until("some work is done", |status| status.stats.succeeded >= 500).await;
        running.crash().await;
    }
    let running = scene.start(scene.consumer(), flaky);
    let all_done = async || {
        let evidence = scene.evidence().await;
        guarantees::no_loss(&evidence).is_ok() && (!B::KEEPS_ORDER || guarantees::key_order(&evidence).is_ok())
    };
    eventually("every message has succeeded, and each key has ended on its last", all_done).await;
    running.stop().await;
    assert_eq!(scene.broker.dead_letters().await, []);
}

async fn key_order_through_retries_and_a_restart<B: Broker>() {
    let scene = Scene::<B>::new().await;
    let consumer = || scene.consumer().order(Order::Key).retry(Retry::exponential(ms(5000)).jitter(0.0));
    let third_fails_once = async |message: Message| fail_if(number(message.payload()) == 20 && message.attempt() == 1);
    scene.publish(numbered(0..100, 10)).await;
    let running = scene.start(consumer(), third_fails_once);
    scene.until_successes(92).await;
    running.stop().await;
    assert_eq!(scene.history.successes(), 92, "the other keys flow on, and the failed one waits");

    scene.publish(numbered(100..200, 10)).await;
    let running = scene.start(consumer(), third_fails_once);
    scene.until_successes(200).await;
    running.stop().await;
    scene.flush().await;

    let evidence = scene.evidence().await;
    guarantees::key_order(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
    guarantees::on_time(&evidence, |_| ms(5000)..Duration::MAX).unwrap();
    assert_eq!(evidence.calls.len(), 233, "the attempt count survives the restart");
}

async fn outages_are_free<B: Broker>() {
    let scene = Scene::<B>::new().await;
    let down = Arc::new(AtomicBool::new(false));
    let is_down = Arc::clone(&down);
    let running = scene.start(scene.consumer(), move |_| async move {
        let fails = is_down.load(SeqCst);
        sleep(ms(5)).await;
        fail_if(fails)
    });
    scene.publish(numbered(0..200, 200)).await;
    scene.until_successes(200).await;

    let began = Instant::now();
    down.store(true, SeqCst);
    scene.publish(numbered(200..3000, 200)).await;
    running.until("the breaker is open", |status| status.breaker == BreakerState::Open).await;
    tokio::time::sleep_until(began + Duration::from_secs(12)).await;
    down.store(false, SeqCst);
    let outage = began..Instant::now();
    scene.until_successes(3000).await;
    running.stop().await;

    let evidence = scene.evidence().await;
    guarantees::outages_are_free(&evidence, outage, 2 * 64 + 6).unwrap();
    guarantees::no_loss(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
    if B::KEEPS_ORDER {
        guarantees::key_order(&evidence).unwrap();
    }
}

async fn poison_is_contained<B: Broker>() {
    let scene = Scene::<B>::new().await;
    let mut messages = numbered(0..400, 20);
    messages.insert(50, TestMessage::new("{not json").key("key-1"));
    scene.publish(messages).await;
    let history = scene.history.clone();
    let consumer = scene.consumer().downstream(Downstream::new("d").timeout(ms(1000)));
    let running = Running::start(consumer.json(move |message: Message<u32>| async move {
        let call = history.begin(&message);
        call.end(match *message {
            101 => Err(std::io::Error::other("always\nfails").into()),
            102 => panic!("boom"),
            103 => std::future::pending().await,
            104 => Err(Failure::reject("negative total")),
            _ => Ok(()),
        })
    }));
    running.until("all is settled", |status| status.stats.succeeded + status.stats.dead_lettered == 401).await;
    running.stop().await;
    scene.flush().await;

    let evidence = scene.evidence().await;
    let expected = [
        ("101", Reason::Exhausted, 3, "always fails"),
        ("102", Reason::Panic, 3, "panicked: boom"),
        ("103", Reason::Timeout, 3, "no result within the timeout of 1s"),
        ("104", Reason::Rejected, 1, "negative total"),
        ("{not json", Reason::Malformed, 1, "expected u32"),
    ];
    let is_poison = |message: &TestMessage| expected.iter().any(|poison| poison.0.as_bytes() == message.payload);
    guarantees::poison_is_contained(&evidence, is_poison).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
    for (payload, reason, attempts, error) in expected {
        let letter = evidence.dead_letters.iter().find(|letter| letter.message.payload == payload.as_bytes()).unwrap();
        assert_eq!((letter.reason, letter.attempts), (reason, attempts), "{payload}");
        assert!(letter.error.contains(error), "{}", letter.error);
        let calls = evidence.calls.iter().filter(|call| call.message.payload == payload.as_bytes()).count();
        assert_eq!(calls, if reason == Reason::Malformed { 0 } else { attempts as usize }, "{payload}");
    }
}

async fn a_run_of_poison_does_not_hold_the_breaker_open<B: Broker>(order: Order) {
    let scene = Scene::<B>::new().await;
    let is_poison = |payload: &[u8]| (500..1500).contains(&number(payload));
    scene.publish(numbered(0..3000, 2000)).await;
    let running =
        scene.start(scene.consumer().order(order), move |message| async move { fail_if(is_poison(message.payload())) });
    let mut next = 3000;
    eventually("the poison is dead-lettered", async || {
        scene.publish(numbered(next..next + 1, 3000)).await;
        next += 1;
        running.monitor.status().stats.dead_lettered == 1000
    })
    .await;
    scene.until_successes(next as usize - 1000).await;
    running.stop().await;
    let evidence = scene.evidence().await;
    guarantees::poison_is_contained(&evidence, |message| is_poison(&message.payload)).unwrap();
    guarantees::no_loss(&evidence).unwrap();
    if order == Order::Key {
        guarantees::key_order(&evidence).unwrap();
    }
}

async fn a_flapping_downstream_dead_letters_nothing<B: Broker>(order: Order) {
    let scene = Scene::<B>::new().await;
    let down = Arc::new(AtomicBool::new(false));
    let is_down = Arc::clone(&down);
    let breaker = Breaker::default().open_for(ms(200)).max_open_for(ms(400));
    let downstream = Downstream::new("d").concurrency(8).breaker(breaker);
    let consumer = scene.consumer().order(order).downstream(downstream).retry(Retry::exponential(ms(50)).attempts(2));
    let running = scene.start(consumer, move |_| async move {
        let fails = is_down.load(SeqCst);
        sleep(ms(10)).await;
        fail_if(fails)
    });
    for first in (0..1500).step_by(300) {
        // Each outage begins among calls, soon after the last.
        scene.publish(numbered(first..first + 200, 60)).await;
        scene.until_successes(first as usize + 100).await;
        down.store(true, SeqCst);
        scene.publish(numbered(first + 200..first + 300, 60)).await;
        running.until("the breaker is open", |status| status.breaker == BreakerState::Open).await;
        sleep(ms(700)).await;
        down.store(false, SeqCst);
    }
    running.until("all is settled", |status| status.stats.succeeded + status.stats.dead_lettered == 1500).await;
    running.stop().await;

    let evidence = scene.evidence().await;
    assert_eq!(evidence.dead_letters, []);
    // A call that starts as an outage does may fail just before a later one succeeds.
    let charged = evidence.calls.iter().filter(|call| call.succeeded && call.attempt > 1).count();
    assert!(charged < 10, "{charged} messages were charged for the outages");
    guarantees::no_loss(&evidence).unwrap();
    if order == Order::Key {
        guarantees::key_order(&evidence).unwrap();
    }
}

async fn on_time_beside_longer_delays<B: Broker>() {
    let scene = Scene::<B>::alone().await;
    let retry = Retry::exponential(ms(3000));
    let handler = async |message: Message| match number(message.payload()) {
        0..10 => Err(Failure::retry_after(Duration::from_secs(3600))),
        n => fail_if(n % 5 == 0 && message.attempt() == 1),
    };
    let running = scene.start(scene.consumer().order(Order::None).retry(retry.clone()), handler);
    scene.publish(numbered(0..10, 1)).await;
    running.until("the long delays have begun", |status| status.stats.deferred == 10).await;
    scene.publish(numbered(10..110, 1)).await;
    scene.until_successes(100).await;
    running.stop().await;

    let evidence = scene.evidence().await;
    assert_eq!(evidence.calls.len(), 130);
    guarantees::on_time(&evidence, |call| guarantees::backoff(&retry, call)).unwrap();
}

async fn clean_handover_under_load<B: Broker>() {
    let scene = Scene::<B>::new().await;
    scene.publish(numbered(0..3000, 100)).await;
    for _ in 0..3 {
        let running = scene.start(scene.consumer(), flaky);
        running.until("some work is done", |status| status.stats.succeeded >= 400).await;
        assert_eq!(running.stop().await.cut_off, 0);
    }
    let running = scene.start(scene.consumer(), flaky);
    scene.until_successes(3000).await;
    running.stop().await;
    scene.flush().await;

    let evidence = scene.evidence().await;
    guarantees::clean_handover(&evidence).unwrap();
    guarantees::no_loss(&evidence).unwrap();
    guarantees::on_time(&evidence, |call| guarantees::backoff(&quick_retry(), call).start..Duration::MAX).unwrap();
    if B::KEEPS_ORDER {
        guarantees::key_order(&evidence).unwrap();
    }
}

async fn a_stop_cuts_off_hung_calls_free_of_charge<B: Broker>() {
    let scene = Scene::<B>::new().await;
    let consumer = || scene.consumer().retry(quick_retry().attempts(1)).grace(ms(200));
    scene.publish(numbered(0..10, 10)).await;
    let running = scene.start(consumer(), async |_| std::future::pending().await);
    running.until("every call has started", |status| status.stats.running == 10).await;
    assert_eq!(running.stop().await.cut_off, 10);

    let running = scene.start(consumer().retry(quick_retry()), async |_| Ok(()));
    scene.until_successes(10).await;
    running.stop().await;
    let evidence = scene.evidence().await;
    assert!(evidence.dead_letters.is_empty() && evidence.calls.iter().all(|call| call.attempt == 1));
}

async fn bounded_under_a_backlog<B: Broker>() {
    for (buffer, padding) in [(Buffer::default().messages(100), 0), (Buffer::default().bytes(400_000), 10_000)] {
        let scene = Scene::<B>::new().await;
        scene
            .publish(
                numbered(0..1000, 3).into_iter().map(|message| message.header("pad", vec![b'x'; padding])).collect(),
            )
            .await;
        let running = scene.start(scene.consumer().buffer(buffer), async |_| {
            sleep(ms(2)).await;
            Ok(())
        });
        let mut samples = Vec::new();
        eventually("the backlog is drained", async || {
            samples.push(running.monitor.status().stats);
            scene.history.successes() == 1000
        })
        .await;
        running.stop().await;
        guarantees::bounded(&samples, buffer, padding + 16).unwrap();
    }
}

async fn faithful_copies<B: Broker>() {
    let scene = Scene::<B>::new().await;
    let payloads = [vec![], vec![0, 159, 146, 150, 255], (0..900_000).map(|_| fastrand::u8(..)).collect()];
    let dressed = |payload| TestMessage::new(payload).key("clé").header("binary", [0, 255]).header("empty", "");
    scene.publish(payloads.map(dressed).into()).await;
    let running = scene.start(scene.consumer().order(Order::None), async |_| Err(Failure::retry("é".repeat(100_000))));
    running.until("all three are dead letters", |status| status.stats.dead_lettered == 3).await;
    running.stop().await;

    let evidence = scene.evidence().await;
    guarantees::faithful_copies(&evidence).unwrap();
    assert_eq!(evidence.calls.len(), 9);
    assert_eq!(evidence.dead_letters.iter().map(|letter| letter.error.len()).collect::<Vec<_>>(), [1024; 3]);
}

async fn duplicates_are_dropped_only_after_a_success<B: Broker>() {
    let scene = Scene::<B>::new().await;
    let with_id = |message: TestMessage| {
        let id = number(&message.payload) / 3;
        message.header("event-id", id.to_string())
    };
    scene.publish(numbered(0..90, 90).into_iter().map(with_id).chain(numbered(90..100, 1)).collect()).await;
    let running = scene.start(scene.consumer().dedup(Dedup::header("event-id")), async |message: Message| {
        sleep(ms(20)).await;
        fail_if(number(message.payload()) < 3 && message.attempt() == 1)
    });
    running.until("all is settled", |status| status.stats.succeeded + status.stats.duplicates == 100).await;
    let stats = running.stop().await;

    assert_eq!((stats.succeeded, stats.duplicates), (40, 60));
    let successes = scene.history.calls().into_iter().filter(|call| call.succeeded);
    let mut ids: Vec<_> =
        successes.map(|call| number(&call.message.payload)).filter(|&n| n < 90).map(|n| n / 3).collect();
    ids.sort_unstable();
    assert_eq!(ids, (0..30).collect::<Vec<_>>());
}

async fn consumers_share_a_bulkhead<B: Broker>() {
    let (scene, other) = (Scene::<B>::new().await, B::create().await);
    scene.publish(numbered(0..200, 200)).await;
    other.publish(&numbered(200..400, 200)).await;
    let (now, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let seen = Arc::clone(&most);
    let handler = move |_| async move {
        seen.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
        sleep(ms(50)).await;
        now.fetch_sub(1, SeqCst);
        Ok(())
    };
    let payments = Downstream::new("payments").concurrency(5);
    let first = scene.start(scene.consumer().downstream(payments.clone()), handler.clone());
    let second = scene.start(steadfast::Consumer::new("audit", other.source()).downstream(payments), handler);
    scene.until_successes(400).await;
    tokio::join!(first.stop(), second.stop());
    assert_eq!(most.load(SeqCst), 5);
}
