//! A message that really aborts its process.

use lapin::options::QueueBindOptions;
use lapin::types::FieldTable;
use serde_json::json;
use steadfast::Reason;
use steadfast::testing::{TestMessage, guarantees};
use steadfast_tests::eventually;

use super::side_queues::leave_side_queue;
use super::{Scene, assert_drained, member_settings};
use crate::fleet::Fleet;
use crate::scene::numbered;

const KILLER: &[u8] = b"10";
const MOST_DEATHS: usize = 5;

async fn only_the_killer_is_dead_lettered(kind: &str, order: &str, replicas: usize) {
    let scene = Scene::new().await;
    scene.broker.delete(&scene.broker.queue).await;
    scene.broker.declare_source(kind).await;
    find_the_killer(&scene, order, replicas).await;
}

async fn find_the_killer(scene: &Scene, order: &str, replicas: usize) {
    let fleet = Fleet::new();
    let scripted = |message: TestMessage| match &message.payload[..] {
        KILLER => message.header("takes", "20").header("aborts", ""),
        _ => message.header("takes", "60"),
    };
    scene.publish(numbered(0..80, 8).into_iter().map(scripted).collect()).await;
    let mut settings = member_settings(&scene.broker);
    settings["order"] = json!(order);

    let (mut members, mut deaths) = (Vec::from_iter((0..replicas).map(|_| fleet.start(&[&settings]))), 0);
    eventually("every message is settled", async || {
        for member in &mut members {
            if member.has_exited() {
                deaths += 1;
                assert!(deaths <= MOST_DEATHS, "it is still dying");
                *member = fleet.start(&[&settings]);
            }
        }
        let dead = scene.broker.inspect(&scene.broker.own_queue("dlq")).await.map_or(0, |dlq| dlq.message_count());
        let evidence = if dead > 0 { fleet.evidence(scene).await } else { return false };
        guarantees::no_loss(&evidence).is_ok() && (order == "none" || guarantees::key_order(&evidence).is_ok())
    })
    .await;
    for member in members {
        member.stop().await;
    }
    assert_drained(&scene.broker).await;
    let evidence = fleet.evidence(scene).await;
    guarantees::poison_is_contained(&evidence, |message| message.payload == KILLER).unwrap();
    assert_eq!(evidence.dead_letters.iter().map(|letter| letter.reason).collect::<Vec<_>>(), [Reason::Crash]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_aborts_the_process_is_dead_lettered_and_those_prefetched_beside_it_are_not() {
    only_the_killer_is_dead_lettered("quorum", "none", 1).await;
    only_the_killer_is_dead_lettered("classic", "none", 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killer_is_found_as_it_goes_from_replica_to_replica() {
    only_the_killer_is_dead_lettered("quorum", "none", 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killer_is_found_in_key_order() {
    only_the_killer_is_dead_lettered("quorum", "key", 2).await;
    only_the_killer_is_dead_lettered("classic", "key", 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killer_is_found_in_a_side_queue() {
    let scene = Scene::new().await;
    let (aside, channel) = (leave_side_queue(&scene, &[]).await, scene.broker.channel().await);
    let name = || scene.broker.queue.as_str().into();
    channel.queue_unbind(name(), name(), "".into(), FieldTable::default()).await.unwrap();
    channel
        .queue_bind(aside.into(), name(), "".into(), QueueBindOptions::default(), FieldTable::default())
        .await
        .unwrap();
    find_the_killer(&scene, "none", 1).await;
}
