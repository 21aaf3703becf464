//! Members that are really killed or frozen.

use std::fs;
use std::time::Duration;

use serde_json::json;
use steadfast::testing::guarantees::{self, Evidence};
use steadfast::testing::{Call, TestMessage};
use steadfast_tests::eventually;
use tokio::time::Instant;

use super::*;
use crate::fleet::{Fleet, Member};
use crate::scene::{ms, numbered};

/// Publishes messages of uneven length, some of which fail, until a member has finished a hundred more.
async fn keep_busy(scene: &Scene, member: &Member<'_>) {
    let scripted = |message: TestMessage| {
        let n = number(&message.payload);
        let fails = if n.is_multiple_of(29) { 1 + n % 2 } else { 0 };
        message.header("takes", (n % 13).to_string()).header("fails", fails.to_string())
    };
    let target = member.successes() + 100;
    eventually("the member has done some work", async || {
        let next = u32::try_from(scene.published.lock().len()).unwrap();
        scene.spread(numbered(next..next + 4, 40).into_iter().map(scripted).collect()).await;
        member.successes() >= target
    })
    .await;
}

/// Kills a member in a call that has run for long enough to be passed by a wrong commit.
async fn kill_mid_call(scene: &Scene, member: Member<'_>) {
    let next = u32::try_from(scene.published.lock().len()).unwrap();
    let long = numbered(next..next + 4, 40).into_iter().map(|message| message.header("takes", "1000"));
    scene.spread(long.chain(numbered(next + 4..next + 48, 40)).collect()).await;
    let has_begun = || member.calls().iter().any(|call| (next..next + 4).contains(&number(&call.message.payload)));
    eventually("a long call has begun", async || has_begun()).await;
    tokio::time::sleep(ms(500)).await;
    member.kill();
}

/// Kills one member of two, then the only one, with work in progress and retries waiting.
async fn scale_and_kill(properties: &[Properties<'_>], order: &str) -> Evidence {
    let (scene, fleet) = (Scene::new().await, Fleet::new());
    let mut settings = settings(&scene.broker, properties);
    settings["order"] = json!(order);
    let first = fleet.start(&[&settings]);
    keep_busy(&scene, &first).await;
    let second = fleet.start(&[&settings]);
    keep_busy(&scene, &second).await;
    kill_mid_call(&scene, first).await;
    keep_busy(&scene, &second).await;
    let third = fleet.start(&[&settings]);
    keep_busy(&scene, &third).await;
    second.stop().await;
    keep_busy(&scene, &third).await;
    third.kill();
    let last = fleet.start(&[&settings]);
    keep_busy(&scene, &last).await;
    scene.broker.until_drained().await;
    last.stop().await;

    let evidence = fleet.evidence(&scene).await;
    assert_eq!(evidence.dead_letters, []);
    guarantees::no_loss(&evidence).unwrap();
    evidence
}

#[tokio::test(flavor = "multi_thread")]
async fn key_order_survives_kills_and_scaling_in_a_cooperative_group() {
    guarantees::key_order(&scale_and_kill(&[COOPERATIVE, SHORT_SESSION], "key").await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn key_order_survives_kills_and_scaling_in_an_eager_group() {
    guarantees::key_order(&scale_and_kill(&[EAGER, SHORT_SESSION], "key").await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn key_order_survives_kills_and_scaling_on_the_consumer_protocol() {
    guarantees::key_order(&scale_and_kill(&[CONSUMER_PROTOCOL], "key").await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn partition_order_survives_kills_and_scaling() {
    let evidence = scale_and_kill(&[COOPERATIVE, SHORT_SESSION], "partition").await;
    guarantees::key_order(&keyed_by_partition(evidence)).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn unordered_work_survives_kills_and_scaling() {
    let evidence = scale_and_kill(&[COOPERATIVE, SHORT_SESSION], "none").await;
    assert!(guarantees::key_order(&evidence).is_err(), "a retry should not have held up its key");
}

/// Kills the process in each of a message's two delays. Returns the calls, as `payload/attempt`.
async fn kill_during_delays(order: &str, stored: &[i64]) -> Vec<String> {
    const DELAY: Duration = ms(4000);
    let (scene, fleet) = (Scene::new().await, Fleet::new());
    // A static member's successor starts at once, well inside the delay.
    let mut settings = settings(&scene.broker, &[&[("group.instance.id", "pod")]]);
    settings["retry"] = json!({ "delay": "4s", "multiplier": 1.0, "jitter": 0.0 });
    (settings["order"], settings["concurrency"]) = (json!(order), json!(1));
    let message = |name: &str| TestMessage::new(name).key(&name[..1]);
    scene.publish_to(0, vec![message("x1").header("fails", "2"), message("x2"), message("y1")]).await;

    let first = fleet.start(&[&settings]);
    let passed = if order == "partition" { 1 } else { 3 };
    eventually("the commit passes what is stored or done", async || scene.broker.committed().await == passed).await;
    assert_eq!(scene.broker.live_entries().await, stored);
    first.kill();
    let writes = async || scene.broker.records(&scene.broker.retry_topic()).await.len();
    let before = writes().await;
    let second = fleet.start(&[&settings]);
    eventually("the second failure is stored", async || writes().await > before).await;
    second.kill();
    let third = fleet.start(&[&settings]);
    scene.broker.until_drained().await;
    third.stop().await;

    let evidence = fleet.evidence(&scene).await;
    guarantees::on_time(&evidence, |_| DELAY..DELAY * 4).unwrap();
    evidence.calls.iter().map(|call| format!("{}/{}", call.message.payload.escape_ascii(), call.attempt)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_keeps_its_attempts_its_due_time_and_its_key_through_kills() {
    assert_eq!(kill_during_delays("key", &[0, 1]).await, ["x1/1", "y1/1", "x1/2", "x1/3", "x2/1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_holds_its_whole_partition_through_kills_when_that_is_the_order() {
    assert_eq!(kill_during_delays("partition", &[0]).await, ["x1/1", "x1/2", "x1/3", "x2/1", "y1/1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unordered_retry_holds_nothing_up_through_kills() {
    assert_eq!(kill_during_delays("none", &[0]).await, ["x1/1", "x2/1", "y1/1", "x1/2", "x1/3"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn by_default_a_survivor_takes_over_within_seconds_of_a_crash() {
    let (scene, fleet) = (Scene::new().await, Fleet::new());
    let settings = settings(&scene.broker, &[]);
    let (doomed, survivor) = (fleet.start(&[&settings]), fleet.start(&[&settings]));
    scene.broker.watch().settled(2).await;
    doomed.kill();
    let killed = Instant::now();
    scene.spread(numbered(0..4, 4)).await;
    eventually("every partition flows", async || survivor.successes() == 4).await;

    let resumed = survivor.calls()[3].started - killed;
    println!("work resumed after {resumed:?}");
    assert!(resumed < Duration::from_secs(25), "{resumed:?}; librdkafka's own default is 45 s");
    survivor.stop().await;
}

/// Freezes a member that has calls running, more queued and a retry about to fall due, and thaws it once another has
/// done all of that.
async fn a_thawed_member_leaves_alone_what_it_lost(properties: &[Properties<'_>]) {
    let (scene, fleet) = (Scene::new().await, Fleet::new());
    let mut settings = settings(&scene.broker, properties);
    settings["retry"] = json!({ "delay": "1500ms" });
    let mut contesting = settings.clone();
    contesting["rejects_after"] = json!(fleet.file("thawed"));
    let frozen = fleet.start(&[&contesting]);
    scene.spread(vec![TestMessage::new("0").header("fails", "1")]).await;
    eventually("the retry waits", async || frozen.calls().iter().any(|call| call.ended.is_some())).await;
    scene.spread(numbered(1..101, 20).into_iter().map(|message| message.header("contested", "")).collect()).await;
    let running = || frozen.calls().iter().filter(|call| call.ended.is_none() && call.message.payload != b"0").count();
    eventually("its slots are full", async || running() == 8).await;
    frozen.freeze();
    let frozen_at = Instant::now();

    let successor = fleet.start(&[&settings]);
    scene.broker.until_drained().await;
    let group = scene.broker.watch();
    let commits = group.commits().await;
    fs::write(fleet.file("thawed"), "").unwrap();
    frozen.thaw();
    let is_new = |call: &Call| number(&call.message.payload) > 100;
    let mut next = 101;
    eventually("the thawed member works again", async || {
        assert!(group.commits().await.iter().zip(&commits).all(|(now, before)| now >= before), "a commit went back");
        scene.spread(numbered(next..next + 4, 20)).await;
        next += 4;
        frozen.calls().iter().any(is_new)
    })
    .await;
    scene.broker.until_drained().await;

    let late: Vec<_> = frozen.calls().into_iter().filter(|call| call.started > frozen_at && !is_new(call)).collect();
    assert!(late.is_empty(), "it started {} calls for what it had lost: {late:?}", late.len());
    frozen.stop().await;
    successor.stop().await;
    let evidence = fleet.evidence(&scene).await;
    assert_eq!(evidence.dead_letters, []);
    assert_flawless(&evidence);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thawed_cooperative_member_leaves_alone_what_it_lost() {
    a_thawed_member_leaves_alone_what_it_lost(&[]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thawed_eager_member_with_the_shortest_session_leaves_alone_what_it_lost() {
    a_thawed_member_leaves_alone_what_it_lost(&[EAGER, &[("session.timeout.ms", "2000")]]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thawed_member_on_the_consumer_protocol_leaves_alone_what_it_lost() {
    a_thawed_member_leaves_alone_what_it_lost(&[CONSUMER_PROTOCOL]).await;
}
