//! Stopping while the group is unsettled.

use rdkafka::consumer::{BaseConsumer, Consumer as _};
use steadfast::Consumer;
use steadfast::testing::guarantees;
use steadfast_tests::{Broker, CONSUMER, eventually};
use tokio::time::sleep;

use super::Scene;
use crate::scene::{ms, numbered};

/// The group's state, and how many members it has.
async fn group(scene: &Scene) -> (String, usize) {
    let look = |reader: &BaseConsumer, name: &str| {
        let list = reader.fetch_group_list(Some(name), ms(30_000)).unwrap();
        list.groups().first().map(|group| (group.state().to_owned(), group.members().len())).unwrap_or_default()
    };
    scene.broker.inspect(&scene.broker.group, look).await
}

async fn until_group(scene: &Scene, state: &str, members: usize) {
    eventually(&format!("the group is {state} with {members}"), async || group(scene).await == (state.into(), members))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_without_partitions_leaves_the_group_when_it_stops() {
    let scene = Scene::new().await;
    let start = || {
        let source = scene.broker.source().property("session.timeout.ms", "120000");
        scene.start(Consumer::new(CONSUMER, source), async |_| Ok(()))
    };
    let mut members = Vec::new();
    for count in 1..=5 {
        members.push(start());
        until_group(&scene, "Stable", count).await;
    }
    while let Some(member) = members.pop() {
        sleep(ms(1500)).await;
        until_group(&scene, "Stable", members.len() + 1).await;
        member.stop().await;
    }
    until_group(&scene, "Empty", 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stop_waits_for_its_commit_while_a_slow_member_holds_up_the_group() {
    let scene = Scene::new().await;
    // It hears of each rebalance only at its next heartbeat.
    let slow_source = scene.broker.source().property("session.timeout.ms", "60000");
    let slow_source = slow_source.property("heartbeat.interval.ms", "12000");
    let stopping = scene.start(scene.consumer(), async |_| Ok(()));
    until_group(&scene, "Stable", 1).await;
    scene.publish(numbered(0..40, 40)).await;
    scene.until_successes(40).await;
    let slow = scene.start(Consumer::new(CONSUMER, slow_source), async |_| Ok(()));
    // The first round has taken partitions from `stopping`, and the second waits for `slow`.
    until_group(&scene, "PreparingRebalance", 2).await;
    sleep(ms(2500)).await;
    scene.publish(numbered(40..80, 40)).await;
    stopping.until("it has done more", |status| status.stats.succeeded > 40).await;
    assert_eq!(group(&scene).await.0, "PreparingRebalance");
    stopping.stop().await;
    scene.until_successes(80).await;
    slow.stop().await;
    guarantees::clean_handover(&scene.evidence().await).unwrap();
}
