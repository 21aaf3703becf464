//! A broker or a network that fails, and comes back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Connection};
use steadfast::testing::guarantees;
use steadfast::{Failure, Message, Retry};
use steadfast_amqp::Amqp;
use steadfast_tests::{AmqpFixture, Broker, eventually, rabbitmqctl, restart_rabbitmq};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::relay::Relay;
use super::{
    Scene, consumer, fails_once, numbers_in, ready, until_consuming, until_health_says, until_nothing_is_lost,
    until_ready,
};
use crate::proxy::Proxy;
use crate::scene::{fail_if, ms, number, numbered};

async fn every_tenth_fails_once(message: Message) -> Result<(), Failure> {
    fail_if(number(message.payload()).is_multiple_of(10) && message.attempt() == 1)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_source_is_reported_and_consumed_again_when_it_returns() {
    let scene = Scene::new().await;
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    scene.publish(numbered(0..1, 1)).await;
    scene.until_successes(1).await;
    scene.broker.delete(&scene.broker.queue).await;
    until_health_says(&running, "does not exist").await;
    scene.broker.declare_source("classic").await;
    scene.publish(numbered(1..500, 1)).await;
    scene.until_successes(500).await;
    running.until("health is good", |status| status.problems.is_empty()).await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn deleted_retry_queues_are_declared_again() {
    let scene = Scene::new().await;
    let running = scene.start(scene.consumer(), fails_once);
    until_consuming(&running).await;
    for (n, suffix) in [(0, "retry.100ms"), (1, "retry.due")] {
        let queue = scene.broker.own_queue(suffix);
        scene.broker.delete(&queue).await;
        if suffix == "retry.due" {
            eventually("it is back", async || scene.broker.inspect(&queue).await.is_some()).await;
        }
        scene.publish(numbered(n..n + 1, 1)).await;
        until_nothing_is_lost(&scene).await;
        assert!(scene.broker.inspect(&queue).await.is_some());
    }
    until_consuming(&running).await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_channel_that_the_broker_closes_is_replaced() {
    let scene = Scene::new().await;
    let relay = Relay::to(&scene).await;
    relay.spoil_an_ack();
    scene.publish(numbered(0..1, 1)).await;
    let running = scene.start(consumer(relay.source()), async |_| Ok(()));
    scene.until_successes(2).await;
    until_consuming(&running).await;
    relay.until_open(2).await;
    running.stop().await;
    assert_eq!(ready(&scene, &scene.broker.queue).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_from_before_a_reconnect_settle_nothing_after_it() {
    let scene = Scene::new().await;
    let relay = Relay::to(&scene).await;
    let (calls, (release, released)) = (Arc::new(AtomicUsize::new(0)), watch::channel(false));
    scene.publish(numbered(0..10, 1)).await;
    let running = scene.start(consumer(relay.source()).grace(ms(100)), move |_| async move {
        let (mut released, is_old) = (released, calls.fetch_add(1, SeqCst) < 10);
        Ok(released.wait_for(|&released| released && is_old).await.map(drop)?)
    });
    running.until("all ten are running", |status| status.stats.running == 10).await;
    relay.cut(true);
    eventually("all ten are running again", async || scene.history.calls().len() == 20).await;
    let connections = relay.accepted();
    release.send_replace(true);
    sleep(ms(500)).await;
    running.stop().await;
    assert_eq!(relay.accepted(), connections);

    let successes = scene.history.successes();
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    scene.until_successes(successes + 10).await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_consumer_moves_from_node_to_node() {
    let scene = Scene::new().await;
    let nodes = [Relay::to(&scene).await, Relay::to(&scene).await.impatient(), Relay::to(&scene).await];
    nodes[0].cut(false);
    nodes[1].silence();
    let cluster = Amqp::cluster(nodes.iter().map(|node| node.uri.to_string())).queue(&scene.broker.queue);
    let running = scene.start(consumer(cluster), every_tenth_fails_once);
    scene.publish(numbered(0..50, 1)).await;
    until_nothing_is_lost(&scene).await;
    nodes[2].until_open(2).await;

    nodes[2].cut(false);
    until_health_says(&running, &format!("127.0.0.1:{}: no answer", nodes[1].uri.authority.port)).await;
    nodes[0].mend();
    scene.publish(numbered(50..100, 1)).await;
    until_nothing_is_lost(&scene).await;
    until_consuming(&running).await;
    nodes[0].until_open(2).await;
    running.stop().await;
    for node in &nodes {
        node.until_open(0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_network_is_reported_and_leaves_no_connection_behind() {
    let scene = Scene::new().await;
    let relay = Relay::to(&scene).await.impatient();
    let running = scene.start(consumer(relay.source()), every_tenth_fails_once);
    until_consuming(&running).await;
    relay.silence();
    scene.publish(numbered(0..50, 1)).await;
    until_health_says(&running, "no answer").await;
    relay.mend();
    until_nothing_is_lost(&scene).await;
    until_consuming(&running).await;
    relay.until_open(2).await;
    running.stop().await;
    relay.until_open(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn silence_on_the_publishing_connection_holds_up_only_failed_messages() {
    let scene = Scene::new().await;
    let mut relay = Relay::to(&scene).await;
    relay.uri.query.heartbeat = Some(4);
    let running = scene.start(consumer(relay.source()), every_tenth_fails_once);
    scene.publish(numbered(1..2, 1)).await;
    scene.until_successes(1).await;
    relay.silence_copies();
    scene.publish(numbered(10..60, 1)).await;
    until_health_says(&running, "publishing is blocked").await;
    assert_eq!(scene.history.successes(), 46);
    scene.until_successes(51).await;
    until_consuming(&running).await;
    relay.until_open(2).await;
    running.stop().await;
    guarantees::clean_handover(&scene.evidence().await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_alarm_holds_up_only_failed_messages_and_does_not_block_a_stop() {
    let scene = Scene::alone().await;
    let relay = Relay::to(&scene).await;
    let alarms = [("set_vm_memory_high_watermark", "0", "0.6"), ("set_disk_free_limit", "1000000GB", "50MB")];
    for (first, (command, alarming, normal)) in [0, 100].into_iter().zip(alarms) {
        scene.publish(numbered(first..first + 100, 1)).await;
        let (open, gate) = watch::channel(false);
        let gated = move |message| async move {
            let mut gate = gate;
            gate.wait_for(|&open| open).await.map(drop)?;
            every_tenth_fails_once(message).await
        };
        let mut running = scene.start(consumer(relay.source()).grace(ms(100)), gated);
        running.until("calls are running", |status| status.stats.running > 0).await;
        scene.broker.when_dropped(&[command, normal]);
        rabbitmqctl(&[command, alarming]).await;
        open.send_replace(true);
        running.until("the others have succeeded", |status| status.stats.succeeded >= 90).await;
        until_health_says(&running, "publishing is blocked").await;

        // The first alarm outlasts the consumer, and the second does not.
        if first == 0 {
            let stopping = Instant::now();
            running.stop().await;
            assert!(stopping.elapsed() < Duration::from_secs(8));
            relay.until_open(0).await;
            until_ready(&scene, &scene.broker.queue, 10).await;
            assert_eq!(numbers_in(&scene, &scene.broker.queue).await, (0..100).step_by(10).collect::<Vec<_>>());
            // With no healthy message beside them, their failures would be an outage.
            running = scene.start(scene.consumer(), async |_| Ok(()));
        }
        rabbitmqctl(&[command, normal]).await;
        until_nothing_is_lost(&scene).await;
        until_consuming(&running).await;
        running.stop().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_broker_that_is_killed_loses_no_waiting_retry_and_is_consumed_from_again() {
    let (scene, busy) = (Scene::alone().await, AmqpFixture::create().await);
    let stopped = scene.start(scene.consumer().retry(Retry::exponential(ms(2500)).jitter(0.0)), fails_once);
    for n in 0..2 {
        scene.publish(numbered(n..n + 1, 1)).await;
        stopped.until("the retry is stored", |status| status.stats.retried > n.into()).await;
        sleep(ms(1500 * u64::from(1 - n))).await;
    }
    stopped.stop().await;

    let running = scene.start(consumer(busy.source()).retry(Retry::exponential(ms(4000))), every_tenth_fails_once);
    let mut published = numbered(100..300, 1);
    busy.publish(&published).await;
    running.until("its retries are stored", |status| status.stats.retried == 20).await;
    tokio::join!(restart_rabbitmq(), until_health_says(&running, "cannot consume"));
    until_consuming(&running).await;
    busy.publish(&numbered(301..310, 1)).await;
    published.extend(numbered(301..310, 1));

    let resumed = scene.start(scene.consumer(), fails_once);
    eventually("every message has succeeded", async || {
        let mut evidence = scene.evidence().await;
        evidence.published.extend(published.clone());
        guarantees::no_loss(&evidence).is_ok()
    })
    .await;
    tokio::join!(running.stop(), resumed.stop());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_the_client_cannot_parse_halts_consumption_and_is_not_redelivered_to_death() {
    let scene = Scene::new().await;
    let mut uri: AMQPUri = scene.broker.url.parse().unwrap();
    let spoil = |bytes: &mut [u8]| {
        if let Some(at) = bytes.windows(8).position(|window| window == b"SPOIL-ME") {
            bytes[at] = 0xff;
        }
    };
    let proxy = Proxy::rewriting(format!("{}:{}", uri.authority.host, uri.authority.port), spoil).await;
    (uri.authority.host, uri.authority.port) = ("127.0.0.1".into(), proxy.port);
    let producer = Connection::connect_uri(uri, Default::default()).await.unwrap();
    let (channel, queue) = (producer.create_channel().await.unwrap(), scene.broker.queue.as_str());
    let properties = BasicProperties::default().with_correlation_id("SPOIL-ME".into());
    channel.basic_publish("".into(), queue.into(), Default::default(), b"0", properties).await.unwrap();
    eventually("it is in the queue", async || ready(&scene, queue).await == 1).await;
    scene.publish(numbered(1..10, 1)).await;

    let running = scene.start(scene.consumer(), async |_| Ok(()));
    running.until("health says why", |status| status.problems.values().any(|it| it.contains("not UTF-8"))).await;
    eventually("all are back in the queue", async || ready(&scene, queue).await == 10).await;
    running.stop().await;
}
