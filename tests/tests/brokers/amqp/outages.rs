//! Waits that outlast the broker's patience.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use steadfast::testing::guarantees;
use steadfast::{Breaker, BreakerState, Consumer, Downstream, Failure, Message, Order};
use steadfast_tests::{Broker, CONSUMER, eventually, rabbitmqctl};
use tokio::time::sleep;

use super::{Scene, assert_drained};
use crate::scene::{ms, number, numbered, quick_retry};

/// A source that discards a message when it comes back a second time, and a `consumer_timeout` of 4 s on every queue.
async fn impatient() -> Scene {
    let scene = Scene::new().await;
    // Each channel looks for overdue deliveries once a minute, unless it is told otherwise.
    rabbitmqctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 500)."]).await;
    scene.broker.set_policy(r#"{"consumer-timeout": 4000, "delivery-limit": 1}"#).await;
    scene.broker.set_policy_on(&scene.broker.own_queue("retry"), r#"{"consumer-timeout": 4000}"#).await;
    scene
}

async fn a_long_wait_costs_nothing(order: Order, blocked: fn(&Message) -> Option<Failure>, flowing: usize) {
    let scene = impatient().await;
    scene.publish(numbered(0..600, 10)).await;
    let waiting = Arc::new(AtomicBool::new(true));
    let is_waiting = Arc::clone(&waiting);
    let consumer = Consumer::new(CONSUMER, scene.broker.source().max_hold(ms(2000))).order(order).retry(quick_retry());
    let running = scene.start(consumer, move |message: Message| async move {
        blocked(&message).filter(|_| is_waiting.load(SeqCst)).map_or(Ok(()), Err)
    });
    running.until("it has begun", |status| status.stats.received > 0).await;
    // Long enough for three timeouts.
    for _ in 0..150 {
        sleep(ms(100)).await;
        assert!(!running.monitor.status().problems.contains_key("connection"), "{:?}", running.monitor.status());
    }
    assert_eq!(scene.history.successes(), flowing);
    waiting.store(false, SeqCst);
    scene.until_successes(600).await;
    running.stop().await;
    assert_drained(&scene.broker).await;

    let evidence = scene.evidence().await;
    guarantees::clean_handover(&evidence).unwrap();
    assert!(evidence.calls.iter().all(|call| !call.succeeded || call.attempt == 1));
    if order == Order::Key {
        guarantees::key_order(&evidence).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_breaker_that_stays_open_past_the_consumer_timeout_costs_nothing() {
    let down = |_: &Message| Some(Failure::retry("500"));
    tokio::join!(a_long_wait_costs_nothing(Order::None, down, 0), a_long_wait_costs_nothing(Order::Key, down, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_is_blocked_past_the_consumer_timeout_costs_nothing() {
    let blocked = |message: &Message| (number(message.payload()) == 0).then(|| Failure::retry_after(ms(16_000)));
    a_long_wait_costs_nothing(Order::Key, blocked, 540).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_breaker_that_cycles_hundreds_of_times_loses_nothing_to_the_delivery_limit() {
    for order in [Order::None, Order::Key] {
        let scene = impatient().await;
        scene.publish(numbered(0..1500, 1500)).await;
        let down = Arc::new(AtomicBool::new(true));
        let is_down = Arc::clone(&down);
        let breaker = Breaker::default().open_for(ms(20)).max_open_for(ms(20));
        let consumer =
            Consumer::new(CONSUMER, scene.broker.source().max_hold(ms(2000))).order(order).retry(quick_retry());
        let running = scene.start(consumer.downstream(Downstream::new("d").breaker(breaker)), move |_| async move {
            if is_down.load(SeqCst) { Err(Failure::unavailable("503")) } else { Ok(()) }
        });
        running.until("the breaker is open", |status| status.breaker != BreakerState::Closed).await;
        let before = scene.history.calls().len();
        eventually("it has probed 300 times", async || scene.history.calls().len() > before + 300).await;
        down.store(false, SeqCst);
        scene.until_successes(1500).await;
        running.stop().await;
        let evidence = scene.evidence().await;
        guarantees::clean_handover(&evidence).unwrap();
        assert!(evidence.calls.iter().all(|call| !call.succeeded || call.attempt == 1));
    }
}
