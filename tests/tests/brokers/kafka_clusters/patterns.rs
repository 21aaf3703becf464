use rdkafka::admin::{AdminOptions, AlterConfig, ResourceSpecifier};
use steadfast::{Failure, Phase};
use steadfast_kafka::Kafka;
use steadfast_tests::eventually;

use super::{Scene, consumer, refusal, send, until_problem};
use crate::scene::ms;

/// Topics that start with the fixture's, and go on like this.
fn matching(scene: &Scene, rest: &str) -> Kafka {
    let kafka = Kafka::new(&scene.broker.brokers).group(&scene.broker.group);
    kafka.pattern(format!("{}{rest}", scene.broker.topic)).property("topic.metadata.refresh.interval.ms", "300")
}

async fn create_with_record(scene: &Scene, suffix: &str) -> String {
    let topic = format!("{}{suffix}", scene.broker.topic);
    scene.broker.create_topic(&topic, 1, &[]).await;
    send(scene, &topic, "1").await;
    topic
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pattern_finds_new_topics_and_never_reads_copies() {
    let scene = Scene::new().await;
    send(&scene, &scene.broker.topic, "1").await;
    create_with_record(&scene, ".audit.dlq").await;
    create_with_record(&scene, "-dead-audit").await;
    let source = matching(&scene, ".*").dlq_topic("{topic}-dead-{group}");
    let running = scene.start(consumer(source), async |_| Err(Failure::reject("bad")));
    running.until("the first is a dead letter", |status| status.stats.dead_lettered >= 1).await;
    // Each look that finds a new topic also sees the copies of the one before.
    for (suffix, count) in [("-eu", 2), ("-us", 3)] {
        create_with_record(&scene, suffix).await;
        running.until("the new topic is read", |status| status.stats.dead_lettered >= count).await;
    }
    assert_eq!(running.stop().await.received, 3);
    assert_eq!(scene.broker.topics().await.len(), 2 + 3 * 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_cannot_be_set_up_waits_alone_until_it_is_repaired() {
    let scene = Scene::new().await;
    let retry = format!("{}-bad.{}.retry", scene.broker.topic, scene.broker.group);
    scene.broker.create_topic(&retry, 1, &[]).await;
    create_with_record(&scene, "-bad").await;
    let running = scene.start(consumer(matching(&scene, "-.*")), async |_| Ok(()));
    until_problem(&running, "set it to compact").await;
    create_with_record(&scene, "-good").await;
    scene.until_successes(1).await;
    // A look or two, after which a topic that was subscribed to anyway would no longer be reported.
    tokio::time::sleep(ms(700)).await;
    let status = running.monitor.status();
    assert!(status.stats.received == 1 && status.problems.contains_key("topics"), "{status:?}");

    let error = refusal(matching(&scene, "-.*").drain()).await;
    assert!(error.contains("set it to compact"), "a drain must not leave the topic out: {error}");

    let repair = AlterConfig::new(ResourceSpecifier::Topic(&retry)).set("cleanup.policy", "compact");
    scene.broker.admin.alter_configs([&repair], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    running.until("it is read", |status| status.stats.succeeded == 2 && status.problems.is_empty()).await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_topic_is_dropped_even_if_it_was_the_last() {
    for protocol in ["classic", "consumer"] {
        let scene = Scene::new().await;
        let source = matching(&scene, "-.*").property("group.protocol", protocol);
        let running = scene.start(consumer(source), async |_| Ok(()));
        running.until("it has started with no topic", |status| status.phase == Phase::Running).await;
        let first = create_with_record(&scene, "-first").await;
        scene.until_successes(1).await;
        scene.broker.admin.delete_topics(&[&first], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        eventually("it is gone", async || !scene.broker.topics().await.contains(&"-first".into())).await;
        // Several looks, in which a member that kept the topic would start to complain.
        tokio::time::sleep(ms(1500)).await;

        create_with_record(&scene, "-second").await;
        running.until("all is well", |status| status.stats.succeeded == 2 && status.problems.is_empty()).await;
        running.stop().await;
    }
}
