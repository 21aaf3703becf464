//! Graceful changes of membership repeat nothing.

use steadfast::{Downstream, Message, Order};
use tokio::time::sleep;

use super::*;
use crate::scene::{Running, fail_if, ms, numbered};

async fn scaling_repeats_nothing(properties: Properties<'_>, order: Order, is_static: bool) -> Evidence {
    let scene = Scene::new().await;
    let scaling = Switch::on();
    let start = |pod: usize| {
        let scaling = scaling.clone();
        let name = format!("pod-{pod}");
        let identity = Vec::from_iter(is_static.then_some(("group.instance.id", &*name)));
        scene.start(
            scene.member(&[properties, &identity]).order(order).downstream(Downstream::new("d").concurrency(8)),
            move |message: Message| async move {
                let slow = message.key() == Some(b"hot") && order == Order::Key && scaling.is_on();
                sleep(ms(if slow { 200 } else { u64::from(number(message.payload()) % 10) })).await;
                fail_if(number(message.payload()) % 17 == 1 && message.attempt() == 1)
            },
        )
    };
    let mut published = 0;
    let mut keep_busy_until_working = async |member: &Running| {
        eventually("the new member has done some work", async || {
            // A hot key's backlog leaves unfinished offsets below finished ones.
            let skewed = |message: TestMessage| {
                if number(&message.payload).is_multiple_of(4) { message.key("hot") } else { message }
            };
            scene.spread(numbered(published..published + 12, 48).into_iter().map(skewed).collect()).await;
            published += 12;
            member.monitor.status().stats.succeeded >= 100
        })
        .await;
    };
    let mut older = start(0);
    keep_busy_until_working(&older).await;
    for pod in [1, 0] {
        let newer = start(pod);
        keep_busy_until_working(&newer).await;
        std::mem::replace(&mut older, newer).stop().await;
    }
    scaling.turn_off();
    scene.broker.until_drained().await;
    older.stop().await;

    let evidence = scene.evidence().await;
    guarantees::no_loss(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
    guarantees::on_time(&evidence, |call| guarantees::backoff(&quick_retry(), call).start..NEVER).unwrap();
    evidence
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_a_cooperative_group_repeats_nothing() {
    guarantees::key_order(&scaling_repeats_nothing(&[], Order::Key, false).await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_an_eager_group_repeats_nothing() {
    guarantees::key_order(&scaling_repeats_nothing(EAGER, Order::Key, false).await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_a_group_on_the_consumer_protocol_repeats_nothing() {
    guarantees::key_order(&scaling_repeats_nothing(CONSUMER_PROTOCOL, Order::Key, false).await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_static_members_repeats_nothing() {
    guarantees::key_order(&scaling_repeats_nothing(&[COOPERATIVE, SHORT_SESSION].concat(), Order::Key, true).await)
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_static_members_on_the_consumer_protocol_repeats_nothing() {
    guarantees::key_order(&scaling_repeats_nothing(CONSUMER_PROTOCOL, Order::Key, true).await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_in_partition_order_repeats_nothing() {
    let evidence = scaling_repeats_nothing(COOPERATIVE, Order::Partition, false).await;
    guarantees::key_order(&keyed_by_partition(evidence)).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn scaling_without_order_repeats_nothing() {
    let evidence = scaling_repeats_nothing(COOPERATIVE, Order::None, false).await;
    assert!(guarantees::key_order(&evidence).is_err(), "a retry should not have held up its key");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handover_may_outlast_the_poll_interval() {
    let scene = Scene::new().await;
    scene.spread(numbered(0..4, 4)).await;
    let slow = scene.start(scene.member(&[COOPERATIVE, SHORT_LEASH]), async |_| {
        sleep(LEASH * 2).await;
        Ok(())
    });
    slow.until("every call has started", |status| status.stats.running == 4).await;
    let newcomer = scene.start(scene.member(&[COOPERATIVE]), async |_| Ok(()));
    scene.broker.watch().settled(2).await;
    scene.broker.until_drained().await;
    assert_eq!(slow.stop().await.cut_off, 0);
    assert_eq!(newcomer.stop().await.received, 0);
}
