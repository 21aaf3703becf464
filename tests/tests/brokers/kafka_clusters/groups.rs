use steadfast_tests::Broker;

use super::{Scene, consumer, refusal, until_problem, use_every_client};
use crate::scene::numbered;

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_does_not_fit_its_group_is_told_how_to() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..1, 1)).await;
    let eager = scene.broker.source().property("partition.assignment.strategy", "range");
    let eager = scene.start(consumer(eager), async |_| Ok(()));
    scene.until_successes(1).await;
    let cooperative = scene.start(scene.consumer(), async |_| Ok(()));
    until_problem(&cooperative, "set `partition.assignment.strategy`").await;
    cooperative.stop().await;
    eager.stop().await;

    let source = scene.broker.source().property("group.protocol", "consumer").property("group.remote.assignor", "none");
    let error = refusal(source).await;
    assert!(error.contains("Set `group.remote.assignor`"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_static_member_takes_its_retries_up_again() {
    let scene = Scene::new().await;
    use_every_client(&scene, scene.broker.source().property("group.instance.id", "pod-1")).await;
}
