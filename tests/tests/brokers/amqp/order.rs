//! Key order, among replicas of which one is active.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use lapin::BasicProperties;
use lapin::options::BasicConsumeOptions;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::json;
use steadfast::testing::{TestMessage, guarantees};
use steadfast::{Consumer, Downstream, Failure, Message, Order, Retry, Route};
use steadfast_tests::{Broker, CONSUMER, eventually};
use tokio::time::sleep;

use super::{Scene, assert_drained, member_settings};
use crate::fleet::Fleet;
use crate::scene::{fail_if, ms, number, numbered};

async fn on(kind: &str, single_active: bool) -> Scene {
    let scene = Scene::new().await;
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
    arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(single_active));
    scene.broker.delete(&scene.broker.queue).await;
    scene.broker.declare_source_with(arguments).await;
    scene
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_takes_over_in_order_with_attempts_and_due_times_and_repeats_nothing() {
    for (kind, single_active) in [("quorum", true), ("quorum", false), ("classic", true), ("classic", false)] {
        let scene = on(kind, single_active).await;
        let retry = Retry::exponential(ms(3000)).jitter(0.0);
        let start = || {
            scene.start(scene.consumer().order(Order::Key).retry(retry.clone()), async |message: Message| {
                sleep(ms(10)).await;
                fail_if([41, 42, 43].contains(&number(message.payload())) && message.attempt() == 1)
            })
        };
        scene.publish(numbered(0..2000, 20)).await;
        let active = start();
        active.until("three keys wait", |status| status.stats.retried == 3).await;
        let standby = start();
        scene.until_successes(600).await;
        assert_eq!(standby.monitor.status().stats.received, 0, "{kind}");
        active.stop().await;
        scene.until_successes(2000).await;
        standby.stop().await;
        scene.flush().await;

        let evidence = scene.evidence().await;
        guarantees::key_order(&evidence).unwrap();
        guarantees::clean_handover(&evidence).unwrap();
        guarantees::faithful_copies(&evidence).unwrap();
        guarantees::on_time(&evidence, |_| ms(3000)..ms(60_000)).unwrap();
        assert_eq!(evidence.calls.iter().filter(|call| !call.succeeded).count(), 3, "a forgotten attempt fails again");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn key_order_survives_killing_the_active_consumer_again_and_again() {
    for kind in ["quorum", "classic"] {
        let (scene, fleet) = (on(kind, false).await, Fleet::new());
        let scripted = |message: TestMessage| match number(&message.payload) % 97 {
            5 => message.header("takes", "5").header("fails", "2"),
            _ => message.header("takes", "5"),
        };
        scene.publish(numbered(0..3000, 30).into_iter().map(scripted).collect()).await;
        let mut settings = member_settings(&scene.broker);
        settings["order"] = json!("key");
        let mut active = fleet.start(&[&settings]);
        for _ in 0..4 {
            eventually("it is the active one", async || active.successes() > 0).await;
            let standby = fleet.start(&[&settings]);
            eventually("it has done a share", async || active.successes() > 400).await;
            std::mem::replace(&mut active, standby).kill();
        }
        let done = async || guarantees::no_loss(&fleet.evidence(&scene).await).is_ok();
        eventually("all have succeeded", done).await;
        eventually("each key has ended", async || guarantees::key_order(&fleet.evidence(&scene).await).is_ok()).await;
        active.stop().await;
        assert_drained(&scene.broker).await;
        let evidence = fleet.evidence(&scene).await;
        guarantees::key_order(&evidence).unwrap();
        assert_eq!(evidence.dead_letters, []);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blocked_key_with_a_long_backlog_does_not_stall_the_others() {
    let scene = Scene::new().await;
    let hot = |message: TestMessage| if number(&message.payload) < 3000 { message.key("hot") } else { message };
    scene.publish(numbered(0..3100, 100).into_iter().map(hot).collect()).await;
    let blocked = Arc::new(AtomicBool::new(true));
    let start = || {
        let blocked = Arc::clone(&blocked);
        scene.start(scene.consumer().order(Order::Key), move |message: Message| async move {
            if message.payload() == b"0" && blocked.load(SeqCst) { Err(Failure::retry_after(ms(500))) } else { Ok(()) }
        })
    };
    let running = start();
    scene.until_successes(100).await;
    running.stop().await;
    blocked.store(false, SeqCst);
    let running = start();
    scene.until_successes(3100).await;
    running.stop().await;
    let evidence = scene.evidence().await;
    guarantees::key_order(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_key_can_come_from_a_header_that_is_text_or_a_number() {
    let scene = Scene::new().await;
    let with = |value: Option<AMQPValue>| {
        let mut headers = FieldTable::default();
        if let Some(value) = value {
            headers.insert("account".into(), value);
        }
        BasicProperties::default().with_headers(headers)
    };
    let sent = [
        ("a", &b"0"[..], with(Some(AMQPValue::LongLongInt(7)))),
        ("b", b"1", with(Some(AMQPValue::LongString("7".into())))),
        ("a", b"2", with(Some(AMQPValue::LongInt(8)))),
        ("a", b"3", with(None)),
    ];
    scene.broker.publish_raw(sent).await;
    let consumer = Consumer::new(CONSUMER, scene.broker.source().key_header("account")).order(Order::Key);
    let running =
        scene.start(consumer, async |message: Message| fail_if(message.payload() == b"0" && message.attempt() == 1));
    scene.until_successes(4).await;
    running.stop().await;
    let done = scene.history.calls().into_iter().filter(|call| call.succeeded);
    let done: Vec<_> = done.map(|call| (number(&call.message.payload), call.message.key)).collect();
    assert_eq!(BTreeSet::from_iter(done[..2].to_vec()), [(2, Some(b"8".to_vec())), (3, None)].into());
    assert_eq!(done[2..], [(0, Some(b"7".to_vec())), (1, Some(b"7".to_vec()))]);
}

#[tokio::test(flavor = "multi_thread")]
async fn order_is_refused_beside_a_consumer_that_does_not_keep_it() {
    let scene = Scene::new().await;
    let (channel, queue) = (scene.broker.channel().await, scene.broker.queue.as_str());
    let _rival =
        channel.basic_consume(queue.into(), "".into(), BasicConsumeOptions::default(), FieldTable::default()).await;
    scene.publish(numbered(0..10, 1)).await;
    let runner = scene.consumer().order(Order::Key).raw(async |_| panic!("it must not run"));
    let error = runner.run_until(sleep(ms(60_000))).await.unwrap_err().to_string();
    assert!(error.contains("has other consumers, so its order cannot be kept"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_retries_still_run_after_order_is_turned_on_or_off() {
    for (before, after) in [(Order::None, Order::Key), (Order::Key, Order::None), (Order::Key, Order::Partition)] {
        let scene = Scene::new().await;
        scene.publish(numbered(0..20, 20)).await;
        let consumer = |order| scene.consumer().order(order).downstream(Downstream::new("d"));
        let running = scene.start(consumer(before), async |_| Err(Failure::retry_after(ms(2500))));
        running.until("all wait", |status| status.stats.deferred == 20).await;
        running.stop().await;
        let running = scene.start(consumer(after), async |_| Ok(()));
        scene.until_successes(20).await;
        running.stop().await;
        assert_drained(&scene.broker).await;
        let evidence = scene.evidence().await;
        guarantees::clean_handover(&evidence).unwrap();
        guarantees::on_time(&evidence, |_| ms(2500)..ms(60_000)).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stop_after_stop_under_load_keeps_the_order_and_repeats_nothing() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..9000, 20)).await;
    for round in 1..=8 {
        let running = scene.start(scene.consumer().order(Order::Key), async |_| {
            sleep(ms(2)).await;
            Ok(())
        });
        scene.until_successes(if round < 8 { (scene.history.successes() + 600).min(9000) } else { 9000 }).await;
        running.stop().await;
    }
    let evidence = scene.evidence().await;
    guarantees::key_order(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn restarts_with_a_full_buffer_do_not_grow_the_held_queue() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..3000, 2)).await;
    for _ in 0..5 {
        let consumer = scene.consumer().order(Order::Key).buffer(steadfast::Buffer::default().messages(300));
        let running = scene.start(consumer, async |_| Err(Failure::retry_after(ms(3_600_000))));
        running.until("the buffer is full", |status| status.stats.buffered == 300).await;
        running.stop().await;
    }
    let queue = &scene.broker.queue;
    eventually("most are left in the source", async || super::ready(&scene, queue).await >= 3000 - 300 - 256).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn key_order_survives_a_crash_while_a_slow_routes_keys_are_stored_and_others_are_not() {
    let scene = Scene::new().await;
    // A third of the keys are all slow, a third all quick, and the rest go back and forth.
    let is_slow = |n: u32| n.is_multiple_of(3) || (n % 3 == 1 && (n / 600) % 2 == 1);
    let start = |pause| {
        let handler = scene.recorded(move |_| async move {
            sleep(pause).await;
            Ok(())
        });
        let slow = Route::new("slow", handler).when(move |message| is_slow(number(message.payload())));
        let slow = slow.downstream(Downstream::new("slow").concurrency(4));
        scene.start(scene.consumer().order(Order::Key).route(slow), async |_| Ok(()))
    };
    scene.publish(numbered(0..3000, 600)).await;
    let running = start(ms(200));
    running.until("the quick keys have passed the slow ones", |status| status.stats.succeeded >= 900).await;
    running.crash().await;

    let running = start(ms(1));
    eventually("each key has ended on its last", async || guarantees::key_order(&scene.evidence().await).is_ok()).await;
    running.stop().await;
    guarantees::no_loss(&scene.evidence().await).unwrap();
}
