//! Messages that come back to a queue with a delivery limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use steadfast::testing::guarantees;
use steadfast::{BreakerState, Consumer, Downstream};
use steadfast_tests::{Broker, CONSUMER, eventually};

use super::relay::Relay;
use super::{Scene, ready};
use crate::scene::{fail_if, ms, numbered, quick_retry};

#[tokio::test(flavor = "multi_thread")]
async fn an_open_breaker_cancels_the_consumer_and_long_held_messages_move_to_our_own_queue() {
    let scene = Scene::new().await;
    let down = Arc::new(AtomicBool::new(true));
    let is_down = Arc::clone(&down);
    scene.publish(numbered(0..300, 1)).await;
    let consumer = Consumer::new(CONSUMER, scene.broker.source().max_hold(ms(2000))).retry(quick_retry());
    let running = scene.start(consumer, move |_| async move { fail_if(is_down.load(SeqCst)) });
    running.until("the breaker is open", |status| status.breaker == BreakerState::Open).await;
    let consumers = async || scene.broker.inspect(&scene.broker.queue).await.unwrap().consumer_count();
    eventually("the consumer is cancelled", async || consumers().await == 0).await;
    let due = scene.broker.own_queue("retry.due");
    eventually("they have all moved", async || ready(&scene, &due).await == 300).await;

    down.store(false, SeqCst);
    scene.until_successes(300).await;
    running.stop().await;
    assert!(scene.history.calls().iter().all(|call| !call.succeeded || call.attempt == 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn more_cut_connections_than_the_delivery_limit_lose_nothing() {
    let scene = Scene::new().await;
    let relay = Relay::to(&scene).await;
    let hang = Arc::new(AtomicBool::new(true));
    let start = || {
        let hang = Arc::clone(&hang);
        let consumer = Consumer::new(CONSUMER, relay.source()).downstream(Downstream::new("d").timeout(ms(600_000)));
        scene.start(
            consumer,
            move |_| async move { if hang.load(SeqCst) { std::future::pending().await } else { Ok(()) } },
        )
    };
    scene.publish(numbered(0..10, 1)).await;
    // A new consumer every few cuts keeps the reconnect backoff short.
    for _ in 0..8 {
        let running = start();
        for cuts in 0..3 {
            running.until("all ten are running", |it| it.stats.running == 10 && it.stats.cut_off == cuts * 10).await;
            relay.cut(true);
        }
        running.crash().await;
    }
    hang.store(false, SeqCst);
    let running = start();
    eventually("all have succeeded", async || guarantees::no_loss(&scene.evidence().await).is_ok()).await;
    running.stop().await;
    assert!(scene.history.calls().iter().all(|call| call.attempt == 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn often_redelivered_messages_are_safe_before_any_handler_runs() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..100, 1)).await;
    for _ in 0..2 {
        scene.broker.peek(&scene.broker.queue).await;
    }
    let running = scene.start(scene.consumer(), async |_| std::future::pending().await);
    running.until("a handler runs", |status| status.stats.running > 0).await;
    running.crash().await;
    let held = scene.broker.own_queue("retry.held");
    eventually("all are in the held queue", async || ready(&scene, &held).await >= 100).await;
    assert_eq!(ready(&scene, &scene.broker.queue).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_that_stop_one_by_one_spend_no_delivery_of_a_message_that_none_of_them_took() {
    let scene = Scene::new().await;
    let (release, released) = tokio::sync::watch::channel(0);
    let mut stopping = Vec::new();
    for replica in 1..=3 {
        scene.publish(numbered(replica..replica + 1, 1)).await;
        let mut released = released.clone();
        let running = scene.start(scene.consumer(), move |_| async move {
            released.wait_for(|&released| released >= replica).await.unwrap();
            Ok(())
        });
        running.until("its call runs", |status| status.stats.running == 1).await;
        let monitor = running.monitor.clone();
        stopping.push(tokio::spawn(running.stop()));
        eventually("it is stopping", async || monitor.status().phase == steadfast::Phase::Stopping).await;
        // The broker counts a cancelled consumer until its call is acknowledged, so the cancel cannot be seen.
        tokio::time::sleep(ms(1500)).await;
    }
    scene.publish(numbered(9..10, 1)).await;
    for stopped in stopping {
        release.send_modify(|released| *released += 1);
        stopped.await.unwrap();
    }
    let left = scene.broker.peek(&scene.broker.queue).await;
    assert_eq!(Vec::from_iter(left.iter().map(|it| (&it.data[..], it.redelivered))), [(&b"9"[..], false)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn redelivered_messages_that_cannot_be_moved_are_run_where_they_are() {
    let scene = Scene::new().await;
    let creates_the_queues = scene.start(scene.consumer(), async |_| Ok(()));
    super::until_consuming(&creates_the_queues).await;
    creates_the_queues.stop().await;
    scene.publish(numbered(0..200, 1)).await;
    scene.broker.peek(&scene.broker.queue).await;
    let account = scene.broker.add_account(&scene.broker.queue).await;
    scene.broker.permit(&scene.broker.queue, ["^$", "^$", ".*"]).await;
    let cannot_write = steadfast_amqp::Amqp::new(account.to_string()).queue(&scene.broker.queue);
    let running = scene.start(Consumer::new(CONSUMER, cannot_write), async |_| Ok(()));
    scene.until_successes(200).await;
    running.stop().await;
    assert_eq!(ready(&scene, &scene.broker.queue).await, 0);
}
