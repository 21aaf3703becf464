//! Changes of which librdkafka says nothing, or says the wrong thing.

use steadfast::{Breaker, BreakerState, Downstream, Failure};
use tokio::time::sleep;

use super::wire::{Verdict, tap};
use super::*;
use crate::fleet::Fleet;
use crate::scene::{ms, numbered};

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_is_recreated_during_a_pause_is_read_from_its_start() {
    for restarts in [false, true] {
        let (scene, down) = (Scene::new().await, Switch::on());
        let start = || {
            let (down, breaker) = (down.clone(), Breaker::default().open_for(ms(8000)));
            scene.start(scene.member(&[]).downstream(Downstream::new("d").breaker(breaker)), move |_| async move {
                if down.is_on() { Err(Failure::unavailable("503")) } else { Ok(()) }
            })
        };
        scene.publish_to(0, numbered(0..60, 60)).await;
        let running = start();
        running.until("the breaker is open", |status| status.breaker == BreakerState::Open).await;
        eventually("all wait in the log", async || scene.broker.committed().await == 60).await;
        let (stale_offset, stale_notes) = scene.broker.inspect(&scene.broker.topic, last_commit).await;
        let mut running = Some(running);
        if let Some(running) = running.take_if(|_| restarts) {
            running.stop().await;
        }
        scene.delete(&scene.broker.topic).await;
        scene.broker.create_topic(&scene.broker.topic, KafkaFixture::PARTITIONS, &[]).await;
        scene.publish_to(0, numbered(60..260, 200)).await;
        down.turn_off();
        if restarts {
            // As its last owner would have, had it stopped before it noticed.
            scene.broker.watch().commit(0, stale_offset, stale_notes.as_bytes()).await;
        }
        let running = running.unwrap_or_else(start);
        eventually("all have run", async || guarantees::no_loss(&scene.evidence().await).is_ok()).await;
        running.stop().await;
    }
}

fn last_commit(reader: &rdkafka::consumer::BaseConsumer, topic: &str) -> (i64, String) {
    let mut first = rdkafka::TopicPartitionList::new();
    first.add_partition(topic, 0);
    let found = rdkafka::consumer::Consumer::committed_offsets(reader, first, ms(30_000)).unwrap();
    (found.elements()[0].offset().to_raw().unwrap(), found.elements()[0].metadata().to_owned())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_topic_is_named_and_does_not_spoil_a_stop() {
    let scene = Scene::new().await;
    let other = format!("{}-other", scene.broker.topic);
    scene.broker.create_topic(&other, 1, &[]).await;
    scene.spread(numbered(0..8, 4)).await;
    let running = scene.start(consumer(scene.broker.source().topic(&other), &[]), async |_| Ok(()));
    scene.until_successes(8).await;
    scene.delete(&other).await;
    let gone = format!("topic {other} is gone");
    running.until("health names it", |status| status.problems.values().any(|problem| problem.contains(&gone))).await;
    running.stop().await;
    assert_eq!(scene.broker.committed().await, 8);
}

#[tokio::test(flavor = "multi_thread")]
async fn evictions_do_not_make_a_slow_message_look_like_a_killer() {
    let (scene, fleet) = (Scene::new().await, Fleet::new());
    scene.publish_to(0, vec![TestMessage::new("0").header("takes", "25000")]).await;
    let member = fleet.start(&[&settings(&scene.broker, &[COOPERATIVE, SHORT_SESSION])]);
    for evictions in 0..3 {
        eventually("its call runs", async || member.calls().len() > evictions).await;
        member.freeze();
        sleep(ms(4000)).await;
        member.thaw();
    }
    eventually("its call runs again", async || member.calls().len() > 3).await;
    assert!(member.log().contains("lost its place"), "it was never evicted");
    assert_eq!(scene.broker.records(&scene.broker.retry_topic()).await.len(), 0, "a call was marked");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_on_the_newer_protocol_starts_no_call_while_it_is_cut_off() {
    let (scene, connected) = (Scene::new().await, Switch::on());
    let is_connected = connected.clone();
    let (proxy, source) =
        tap(&scene.broker, move |_, _| if is_connected.is_on() { Verdict::Pass } else { Verdict::Swallow }).await;
    scene.spread(numbered(0..2000, 4)).await;
    let running = scene.start(consumer(source, &[CONSUMER_PROTOCOL]), async |_| {
        sleep(ms(100)).await;
        Ok(())
    });
    running.until("it has them all", |status| status.stats.received == 2000).await;
    connected.turn_off();
    running.until("health says so", |status| status.problems.contains_key("coordinator")).await;
    sleep(ms(500)).await;
    let calls = scene.history.calls().len();
    sleep(ms(2000)).await;
    assert!(calls < 2000 && scene.history.calls().len() == calls);

    connected.0.store(true, SeqCst);
    proxy.cut(true);
    eventually("it carries on", async || scene.history.calls().len() > calls).await;
    running.crash().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn starting_at_the_latest_offset_skips_the_past_of_partitions_that_the_old_group_never_committed() {
    let scene = Scene::new().await;
    scene.spread(numbered(0..8, 4)).await;
    scene.broker.watch().commit(0, 1, b"").await;
    let running = scene.start(scene.member(&[&[("auto.offset.reset", "latest")]]), async |_| Ok(()));
    scene.broker.until_drained().await;
    running.stop().await;
    assert_eq!(Vec::from_iter(scene.history.calls().iter().map(|call| number(&call.message.payload))), [4]);
}
