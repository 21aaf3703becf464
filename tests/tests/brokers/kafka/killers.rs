//! A record that really aborts its process.

use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use steadfast::Reason;

use super::*;
use crate::fleet::Fleet;
use crate::scene::numbered;

const KILLER: &[u8] = b"10";
const MOST_DEATHS: usize = 5;
/// Its successor need not wait for the session to end.
const STATIC: Properties = &[("group.instance.id", "pod")];

/// Neighbours that are running when the killer strikes, some of them with its key.
fn among_neighbours(numbers: std::ops::Range<u32>, fuse: &str) -> Vec<TestMessage> {
    let scripted = |message: TestMessage| match &message.payload[..] {
        KILLER => message.header("takes", fuse).header("aborts", ""),
        _ => message.header("takes", "60"),
    };
    numbered(numbers, 8).into_iter().map(scripted).collect()
}

/// Restarts the process each time that it aborts, until the sources are drained.
async fn supervise(fleet: &Fleet, consumers: &[&Value], sources: &[&KafkaFixture]) {
    for deaths in 0..=MOST_DEATHS {
        let mut member = fleet.start(consumers);
        tokio::select! {
            status = member.exit() => assert_eq!(status.signal(), Some(Signal::SIGABRT as i32)),
            _ = join_all(sources.iter().map(|source| source.until_drained())) => {
                println!("the killer was found after {deaths} deaths");
                return member.stop().await;
            }
        }
    }
    panic!("it is still dying after {MOST_DEATHS} restarts");
}

#[track_caller]
fn assert_only_the_killer_is_dead(evidence: &Evidence) {
    guarantees::no_loss(evidence).unwrap();
    guarantees::poison_is_contained(evidence, |message| message.payload == KILLER).unwrap();
    assert_eq!(evidence.dead_letters.iter().map(|letter| letter.reason).collect::<Vec<_>>(), [Reason::Crash]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_aborts_the_process_is_dead_lettered_and_no_neighbour_is() {
    let (scene, fleet) = (Scene::new().await, Fleet::new());
    scene.spread(among_neighbours(0..41, "20")).await;
    supervise(&fleet, &[&settings(&scene.broker, &[COOPERATIVE, SHORT_SESSION])], &[&scene.broker]).await;
    let evidence = fleet.evidence(&scene).await;
    assert_only_the_killer_is_dead(&evidence);
    guarantees::key_order(&evidence).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killer_that_strikes_at_once_is_found_whatever_the_order() {
    for order in ["partition", "none"] {
        let (scene, fleet) = (Scene::new().await, Fleet::new());
        scene.spread(among_neighbours(0..21, "0")).await;
        let mut settings = settings(&scene.broker, &[STATIC]);
        settings["order"] = json!(order);
        supervise(&fleet, &[&settings], &[&scene.broker]).await;
        let evidence = fleet.evidence(&scene).await;
        assert_only_the_killer_is_dead(&evidence);
        if order == "partition" {
            guarantees::key_order(&keyed_by_partition(evidence)).unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_consumer_in_the_killers_process_is_not_blamed() {
    let (scene, other, fleet) = (Scene::new().await, KafkaFixture::create().await, Fleet::new());
    scene.spread(among_neighbours(0..21, "300")).await;
    // Slow enough to be running at every death, unless it is kept apart from the killer.
    let bystanders: Vec<_> = (100..103).map(|n| TestMessage::new(n.to_string()).header("takes", "2000")).collect();
    other.publish(&bystanders).await;
    let consumers = [&settings(&scene.broker, &[STATIC]), &settings(&other, &[STATIC])];
    supervise(&fleet, &consumers, &[&scene.broker, &other]).await;

    let mut evidence = fleet.evidence(&scene).await;
    evidence.published.extend(bystanders);
    evidence.dead_letters.extend(other.dead_letters().await);
    assert_only_the_killer_is_dead(&evidence);
    guarantees::key_order(&evidence).unwrap();
}
