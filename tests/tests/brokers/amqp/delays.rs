//! Retries that wait in the broker.

use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldArray};
use steadfast::testing::guarantees;
use steadfast::{Failure, Message, Retry};
use steadfast_tests::{AmqpFixture, Broker, rabbitmqctl};
use tokio::time::sleep;

use super::{
    Scene, consumer, fails_once, ready, table, text, until_consuming, until_health_says, until_nothing_is_lost,
    until_ready,
};
use crate::scene::{fail_if, ms, number, numbered};

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_waits_in_the_broker_and_survives_a_restart_with_another_schedule() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..1, 1)).await;
    let running = scene.start(scene.consumer().retry(Retry::exponential(ms(7000)).jitter(0.0)), fails_once);
    running.until("it has left memory", |status| status.stats.retried == 1 && status.stats.buffered == 0).await;
    running.stop().await;
    assert_eq!(ready(&scene, &scene.broker.queue).await, 0);

    let running = scene.start(scene.consumer().retry(Retry::exponential(ms(50)).attempts(2)), fails_once);
    scene.until_successes(1).await;
    running.stop().await;
    let evidence = scene.evidence().await;
    assert_eq!(evidence.calls.len(), 2);
    guarantees::on_time(&evidence, |_| ms(7000)..Duration::MAX).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_delay_does_not_wait_behind_longer_ones() {
    let scene = Scene::new().await;
    let delay = |payload: &[u8]| Duration::from_secs([3 * 86_400, 30, 1][number(payload) as usize]);
    let history = scene.history.clone();
    let running = scene.start(scene.consumer(), move |message: Message| async move {
        let is_first = history.calls().iter().filter(|call| call.message.payload == message.payload()).count() == 1;
        if is_first { Err(Failure::retry_after(delay(message.payload()))) } else { Ok(()) }
    });
    scene.publish(numbered(0..2, 1)).await;
    until_consuming(&running).await;
    until_ready(&scene, &scene.broker.own_queue("retry.1h"), 1).await;
    running.until("the long delays have begun", |status| status.stats.deferred == 2).await;
    scene.publish(numbered(2..3, 1)).await;
    scene.until_successes(1).await;
    running.stop().await;

    let evidence = scene.evidence().await;
    assert_eq!(evidence.calls.iter().map(|call| number(&call.message.payload)).collect::<Vec<_>>()[2..], [2, 2]);
    // The conformance suite measures lateness, with the machine to itself.
    guarantees::on_time(&evidence, |_| ms(1000)..ms(6000)).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn one_delay_queue_can_be_passed_again_and_again() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..1, 1)).await;
    let retry = Retry::exponential(ms(400)).multiplier(1.0).jitter(0.0);
    let running = scene.start(scene.consumer().retry(retry), async |message: Message| fail_if(message.attempt() < 6));
    scene.until_successes(1).await;
    running.stop().await;
    assert_eq!(scene.history.calls().iter().map(|call| call.attempt).collect::<Vec<_>>(), [1, 2, 3, 4, 5, 6]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_inherited_x_death_neither_counts_as_attempts_nor_looks_like_a_cycle() {
    let scene = Scene::new().await;
    let death = table([
        ("count", AMQPValue::LongLongInt(50)),
        ("queue", text(&scene.broker.own_queue("retry.due"))),
        ("reason", text("expired")),
        ("exchange", text("")),
        ("time", AMQPValue::Timestamp(1)),
        ("routing-keys", FieldArray::from(vec![text("old")]).into()),
    ]);
    let deaths = AMQPValue::from(FieldArray::from(vec![death.into()]));
    let much_died = BasicProperties::default().with_headers(table([("x-death", deaths.clone())]));
    scene.broker.publish_raw([("", &b"0"[..], much_died), ("", b"1", BasicProperties::default())]).await;
    let running = scene.start(scene.consumer(), async |_| fail_if(true));
    running.until("both are dead letters", |status| status.stats.dead_lettered == 2).await;
    running.stop().await;

    let calls = scene.history.calls();
    for letter in scene.broker.peek(&scene.broker.own_queue("dlq")).await {
        assert_eq!(calls.iter().filter(|call| call.message.payload == letter.data).count(), 3);
        let kept = letter.properties.headers().as_ref().unwrap().inner().get("x-death");
        assert_eq!(kept, (letter.data == b"0").then_some(&deaths));
    }
    assert_eq!(calls.len(), 6);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_source_delays_only_its_own_retries() {
    let (scene, other) = (Scene::new().await, AmqpFixture::create().await);
    let slow = Retry::exponential(ms(3000)).jitter(0.0);
    let every_other =
        async |message: Message| fail_if(number(message.payload()).is_multiple_of(2) && message.attempt() == 1);
    let first = scene.start(scene.consumer().retry(slow.clone()), every_other);
    let second = scene.start(consumer(other.source()).retry(slow), every_other);
    scene.publish(numbered(0..100, 1)).await;
    other.publish(&numbered(100..200, 1)).await;
    for running in [&first, &second] {
        running
            .until("the retries are stored", |status| status.stats.retried == 50 && status.stats.buffered == 0)
            .await;
    }
    scene.broker.delete(&scene.broker.queue).await;
    until_health_says(&first, "does not exist").await;
    second.until("its retries have run", |status| status.stats.succeeded == 100).await;
    assert!(second.monitor.status().problems.is_empty());

    scene.broker.declare_source("quorum").await;
    until_nothing_is_lost(&scene).await;
    tokio::join!(first.stop(), second.stop());
    let mut evidence = scene.evidence().await;
    evidence.calls.retain(|call| number(&call.message.payload) >= 100);
    guarantees::on_time(&evidence, |_| ms(3000)..ms(8000)).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_that_expire_while_the_due_queue_is_gone_arrive_when_it_is_back() {
    let scene = Scene::alone().await;
    // A delay queue tries again after three minutes, by the value that this had when the queue was made.
    let resend_after = |ms| format!("application:set_env(rabbit, dead_letter_worker_publisher_confirm_timeout, {ms}).");
    scene.broker.when_dropped(&["eval", &resend_after(180_000)]);
    rabbitmqctl(&["eval", &resend_after(1000)]).await;
    scene.publish(numbered(0..5, 1)).await;
    let running = scene.start(scene.consumer().retry(Retry::exponential(ms(3000)).jitter(0.0)), fails_once);
    running.until("the retries are stored", |status| status.stats.retried == 5).await;
    running.stop().await;
    scene.broker.delete(&scene.broker.own_queue("retry.due")).await;
    until_ready(&scene, &scene.broker.own_queue("retry.2s"), 0).await;
    sleep(ms(300)).await;

    let running = scene.start(scene.consumer(), fails_once);
    until_nothing_is_lost(&scene).await;
    running.stop().await;
}
