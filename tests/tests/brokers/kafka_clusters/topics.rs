use std::collections::BTreeMap;

use rdkafka::admin::{AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use steadfast::{DeadLetters, Failure, Phase, Reason};
use steadfast_tests::{Broker, eventually};

use super::{Scene, consumer, refusal, refusal_of, send, until_problem, use_every_client};
use crate::scene::ms;

/// The lines under a heading of the error, each split at its colon.
fn section<'a>(error: &'a str, heading: &str) -> Vec<(&'a str, &'a str)> {
    let lines = error.lines().skip_while(|line| !line.contains(heading)).skip(1);
    lines.map_while(|line| line.strip_prefix("  ")?.split_once(": ")).collect()
}

async fn create_as_listed(scene: &Scene, error: &str) {
    for (topic, settings) in section(error, "must exist") {
        let mut settings: BTreeMap<_, _> = settings.split(' ').map(|it| it.split_once('=').unwrap()).collect();
        assert_eq!(settings.remove("replication.factor"), Some("1"));
        let partitions = settings.remove("partitions").unwrap().parse().unwrap();
        scene.broker.create_topic(topic, partitions, &Vec::from_iter(settings)).await;
    }
}

async fn settings(scene: &Scene, topic: &str, names: &[&str]) -> Vec<String> {
    let described = scene.broker.admin.describe_configs([&ResourceSpecifier::Topic(topic)], &AdminOptions::new()).await;
    let settings = described.unwrap().remove(0).unwrap();
    names.iter().map(|name| settings.get(name).unwrap().value.clone().unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_account_with_exactly_the_listed_topics_and_acls_works() {
    let scene = Scene::new().await;
    let source = scene.broker.limited_source().create_topics(false);
    let (for_admin, with_no_acls) =
        tokio::join!(refusal(scene.broker.source().create_topics(false)), refusal(source.clone()));
    assert_eq!(scene.broker.topics().await, [""], "something was created");
    assert_eq!(section(&with_no_acls, "must exist").len(), 2, "{with_no_acls}");
    assert_eq!(section(&with_no_acls, "ACLs"), section(&for_admin, "ACLs"));

    create_as_listed(&scene, &for_admin).await;
    for (resource, operations) in section(&with_no_acls, "ACLs") {
        let (kind, name) = resource.split_once(' ').unwrap();
        operations.split(", ").for_each(|operation| scene.broker.allow(kind, name, operation));
    }
    use_every_client(&scene, source).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_account_that_may_not_create_or_read_settings_gets_one_whole_list() {
    let scene = Scene::new().await;
    let (retry, dlq) = (scene.broker.retry_topic(), scene.broker.dlq_topic());
    scene.broker.create_topic(&retry, 1, &[("cleanup.policy", "compact")]).await;
    for topic in [&scene.broker.topic, &retry, &dlq] {
        scene.broker.allow("topic", topic, "Read");
    }
    let error = refusal(scene.broker.limited_source()).await;
    for part in [
        format!("topic {retry} has settings that this account cannot read"),
        format!("topic {dlq} cannot be created"),
        format!("{dlq}: partitions=4 replication.factor=1 cleanup.policy=delete retention.ms=-1"),
        format!("group {}: Read", scene.broker.group),
    ] {
        assert!(error.contains(&part), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_way_to_lose_a_copy_is_named_at_once() {
    let scene = Scene::new().await;
    let lossy = [("cleanup.policy", "compact,delete"), ("unclean.leader.election.enable", "true")];
    scene.broker.create_topic(&scene.broker.retry_topic(), 1, &lossy).await;
    scene.broker.create_topic(&scene.broker.dlq_topic(), 1, &[("cleanup.policy", "compact")]).await;
    let error = refusal(scene.broker.source()).await;
    for remedy in ["set it to compact", "set it to false", "set it to delete"] {
        assert!(error.contains(remedy), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retrying_in_place_needs_no_retry_topic() {
    let scene = Scene::new().await;
    let source = scene.broker.source().in_place();
    let error = refusal(source.clone().create_topics(false)).await;
    assert!(error.contains(&scene.broker.dlq_topic()) && !error.contains(".retry"), "{error}");
    let running = scene.start(consumer(source), async |_| Ok(()));
    running.until("it has started", |status| status.phase == Phase::Running).await;
    running.stop().await;
    assert_eq!(scene.broker.topics().await, [String::new(), format!(".{}.dlq", scene.broker.group)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn sources_can_share_their_retry_and_dead_letter_topics() {
    let scene = Scene::new().await;
    let [other, retry, dlq] = ["other", "waiting", "dead"].map(|name| format!("{}-{name}", scene.broker.topic));
    scene.broker.create_topic(&other, 6, &[("max.message.bytes", "5000000"), ("retention.ms", "3600000")]).await;
    send(&scene, &other, "1").await;
    send(&scene, &scene.broker.topic, "2").await;
    let source = scene.broker.source().topic(&other).retry_topic(&retry).dlq_topic(&dlq);
    let running = scene.start(consumer(source.clone()), async |_| Err(Failure::retry_after(ms(300))));
    running.until("both have been tried", |status| status.stats.received == 2).await;
    eventually("both are in the retry log", async || scene.broker.records(&retry).await.len() >= 2).await;
    running.stop().await;
    let running = scene.start(consumer(source), async |_| Err(Failure::reject("bad")));
    running.until("both are dead letters", |status| status.stats.dead_lettered == 2).await;
    running.stop().await;

    assert_eq!(scene.broker.records(&dlq).await.len(), 2);
    assert_eq!(settings(&scene, &retry, &["cleanup.policy", "max.message.bytes"]).await, ["compact", "10262144"]);
    assert_eq!(settings(&scene, &dlq, &["retention.ms", "retention.bytes"]).await, ["-1", "-1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_named_topics_are_set_up_together() {
    let scene = Scene::new().await;
    let names: Vec<_> = (0..30).map(|n| format!("{}-{n}", scene.broker.topic)).collect();
    let topics: Vec<_> = names.iter().map(|name| NewTopic::new(name, 1, TopicReplication::Fixed(1))).collect();
    scene.broker.admin.create_topics(&topics, &AdminOptions::new()).await.unwrap();
    let source = names.iter().fold(scene.broker.source(), |source, name| source.topic(name));
    let error = refusal(source.clone().create_topics(false)).await;
    assert_eq!((section(&error, "must exist").len(), section(&error, "ACLs").len()), (31 * 2, 31 * 3 + 1));

    let running = scene.start(consumer(source), async |_| Ok(()));
    send(&scene, &names[29], "1").await;
    scene.until_successes(1).await;
    running.stop().await;
    assert_eq!(scene.broker.topics().await.len(), 31 * 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_source_has_its_destination_listed_and_one_that_is_forbidden_keeps_its_messages() {
    let scene = Scene::new().await;
    let (topic, other) = (&scene.broker.topic, format!("{}-other", scene.broker.topic));
    scene.broker.create_topic(&other, 1, &[]).await;
    let consumer = |source: steadfast_kafka::Kafka| {
        let dead_letters = DeadLetters::default().by_reason(Reason::Rejected, "{topic}-refused");
        consumer(source.topic(&other).create_topics(false)).dead_letters(dead_letters)
    };
    let error = refusal_of(consumer(scene.broker.source())).await;
    let refused = [topic, &other].map(|source| format!("{source}-refused"));
    create_as_listed(&scene, &error).await;
    for (resource, operations) in section(&error, "ACLs") {
        let (kind, name) = resource.split_once(' ').unwrap();
        let operations = if name == refused[0] { "Describe" } else { operations };
        operations.split(", ").for_each(|operation| scene.broker.allow(kind, name, operation));
    }
    send(&scene, topic, "1").await;
    send(&scene, &other, "2").await;

    let running = scene.start(consumer(scene.broker.limited_source()), async |_| Err(Failure::reject("bad")));
    until_problem(&running, &format!("cannot write to {}", refused[0])).await;
    running.until("the other is stored", |status| status.stats.dead_lettered == 1).await;
    assert_eq!(scene.broker.committed().await, 0);
    scene.broker.allow("topic", &refused[0], "Write");
    running.until("both are stored", |status| status.stats.dead_lettered == 2).await;
    running.stop().await;
    for topic in refused {
        assert_eq!(scene.broker.records(&topic).await.len(), 1, "{topic}");
    }
}
