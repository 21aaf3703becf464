//! Offsets that vanish, move, or were never there.

use rdkafka::{Offset, TopicPartitionList};
use steadfast::{Failure, Message, Retry};
use tokio::time::sleep;

use super::wire::{OFFSET_COMMIT, Verdict, tap};
use super::*;
use crate::fleet::Fleet;
use crate::scene::{fail_if, ms, numbered};

const LATEST: Properties = &[("auto.offset.reset", "latest")];

fn succeeded(scene: &Scene) -> Vec<u32> {
    let calls = scene.history.calls().into_iter().filter(|call| call.succeeded);
    let mut numbers: Vec<_> = calls.map(|call| number(&call.message.payload)).collect();
    numbers.sort_unstable();
    numbers
}

async fn finish(scene: &Scene, consumer: Consumer<Kafka>) {
    let running = scene.start(consumer, async |_| Ok(()));
    scene.broker.until_drained().await;
    running.stop().await;
}

/// Leaves offset 5 unfinished, and the rest up to 20 done.
async fn leave_one_waiting(scene: &Scene, consumer: Consumer<Kafka>) {
    scene.publish_to(0, numbered(0..21, 21)).await;
    let running = scene.start(consumer, async |message: Message| match number(message.payload()) {
        5 => Err(Failure::retry_after(ms(1000))),
        _ => Ok(()),
    });
    scene.until_successes(20).await;
    running.stop().await;
}

async fn delete_records_below(scene: &Scene, offset: i64) {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(&scene.broker.topic, 0, Offset::Offset(offset)).unwrap();
    let deleted = scene.broker.admin.delete_records(&list, &AdminOptions::new()).await.unwrap();
    deleted.elements()[0].error().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiting_retry_outlives_its_source_record() {
    let scene = Scene::new().await;
    leave_one_waiting(&scene, scene.consumer()).await;
    delete_records_below(&scene, 6).await;
    finish(&scene, scene.consumer()).await;
    assert_flawless(&scene.evidence().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_commit_passes_an_unfinished_offset_that_was_deleted() {
    let scene = Scene::new().await;
    let in_place = || consumer(scene.broker.source().in_place(), &[]);
    leave_one_waiting(&scene, in_place()).await;
    assert_eq!(scene.broker.committed().await, 5);
    delete_records_below(&scene, 6).await;
    let running = scene.start(in_place(), async |_| Ok(()));
    scene.broker.until_committed().await;
    assert_eq!(running.stop().await.succeeded, 15);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reset_to_the_start_replays_every_record_and_keeps_the_retry() {
    let scene = Scene::new().await;
    leave_one_waiting(&scene, scene.consumer()).await;
    scene.broker.watch().commit(0, 0, b"").await;
    finish(&scene, scene.consumer()).await;
    let twice_but_for_the_retry = (0..21).flat_map(|n| vec![n; if n == 5 { 1 } else { 2 }]);
    assert_eq!(succeeded(&scene), Vec::from_iter(twice_but_for_the_retry));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recreated_topic_is_read_whole_beside_the_old_ones_retry() {
    // The new topic ends before the retry's offset, or has another record there.
    for end in [24, 60] {
        let scene = Scene::new().await;
        leave_one_waiting(&scene, scene.consumer()).await;
        scene.delete(&scene.broker.topic).await;
        scene.broker.create_topic(&scene.broker.topic, KafkaFixture::PARTITIONS, &[]).await;
        scene.publish_to(0, numbered(21..end, 21)).await;
        finish(&scene, scene.consumer()).await;
        assert_eq!(succeeded(&scene), Vec::from_iter(0..end));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn foreign_or_damaged_commit_metadata_costs_only_a_warning() {
    let (scene, fleet) = (Scene::new().await, Fleet::new());
    scene.spread(numbered(0..8, 4)).await;
    let seeds: [&[u8]; 4] = [b"\xff\xfe{}", b"steadfast:1:9:0@", b"steadfast:1:\0:\0", b"steadfast:2:9:0@99:00000000"];
    for (partition, metadata) in (0..).zip(seeds) {
        scene.broker.watch().commit(partition, 1, metadata).await;
    }
    let member = fleet.start(&[&settings(&scene.broker, &[])]);
    scene.broker.until_drained().await;
    let log = member.log();
    member.stop().await;
    assert!(log.lines().any(|line| line.contains("WARN") && line.contains("commit metadata")), "{log}");
    let mut handled: Vec<_> = fleet.calls().iter().map(|call| number(&call.message.payload)).collect();
    handled.sort_unstable();
    assert_eq!(handled, [4, 5, 6, 7]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_failed_silently_is_made_again_though_nothing_moves() {
    let (scene, spoiling) = (Scene::new().await, Switch::on());
    let (spoils, topic) = (spoiling.clone(), scene.broker.topic.clone());
    let (_proxy, source) = tap(&scene.broker, move |api, request| {
        if api == OFFSET_COMMIT && spoils.is_on() {
            // The broker knows no such topic.
            let at = request.windows(topic.len()).rposition(|bytes| bytes == topic.as_bytes()).unwrap();
            request[at] = b'x';
        }
        Verdict::Pass
    })
    .await;
    scene.spread(numbered(0..8, 4)).await;
    let running = scene.start(consumer(source, &[]), async |_| Ok(()));
    scene.until_successes(8).await;
    // Longer than librdkafka's own retries.
    sleep(ms(2000)).await;
    assert_eq!(scene.broker.committed().await, 0);
    spoiling.turn_off();
    scene.broker.until_committed().await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn starting_at_the_latest_offset_skips_only_what_came_before_the_first_start() {
    let scene = Scene::new().await;
    scene.spread(numbered(0..4, 4)).await;
    let idle = scene.start(scene.member(&[LATEST]), async |_| Ok(()));
    scene.broker.until_committed().await;
    idle.crash().await;

    scene.grow(&scene.broker.topic, 5).await;
    scene.spread(numbered(4..8, 4)).await;
    scene.publish_to(4, numbered(8..9, 9)).await;
    finish(&scene, scene.member(&[LATEST])).await;
    assert_eq!(succeeded(&scene), [4, 5, 6, 7, 8]);
}

#[tokio::test(flavor = "multi_thread")]
async fn starting_at_the_latest_offset_skips_no_retry() {
    let scene = Scene::new().await;
    let retry_topic = scene.broker.retry_topic();
    scene.broker.create_topic(&retry_topic, 1, &[("cleanup.policy", "compact")]).await;
    scene.spread(numbered(0..4, 4)).await;
    let latest = || scene.member(&[LATEST]).retry(Retry::exponential(ms(2000)));
    let running = scene.start(latest(), async |_| fail_if(true));
    scene.broker.until_committed().await;
    scene.spread(numbered(4..8, 4)).await;
    scene.broker.until_committed().await;
    running.stop().await;
    scene.grow(&retry_topic, 4).await;
    finish(&scene, latest()).await;
    assert_eq!(succeeded(&scene), [4, 5, 6, 7]);
}
