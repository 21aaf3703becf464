//! What only RabbitMQ can get wrong.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use lapin::options::{QueueDeclareOptions, QueuePurgeOptions};
use lapin::types::{AMQPValue, FieldArray, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Connection};
use steadfast::testing::{TestMessage, guarantees};
use steadfast::{BreakerState, Consumer, Downstream, Failure, Message, Phase, Retry};
use steadfast_amqp::Amqp;
use steadfast_tests::{AmqpFixture, Broker, CONSUMER, eventually};
use tokio::time::sleep;

use crate::proxy::Proxy;
use crate::scene::{fail_if, ms, number, numbered, quick_retry};

type Scene = crate::scene::Scene<AmqpFixture>;

async fn ready(scene: &Scene, queue: &str) -> u32 {
    scene.broker.inspect(queue).await.unwrap().message_count()
}

/// The fixture's source, through a proxy or with another password.
async fn proxied(scene: &Scene, password: Option<&str>) -> (Proxy, Amqp) {
    let AMQPUri { authority, vhost, .. } = scene.broker.url.parse().unwrap();
    let proxy = Proxy::to(format!("{}:{}", authority.host, authority.port)).await;
    let (user, password) = (&authority.userinfo.username, password.unwrap_or(&authority.userinfo.password));
    let url = format!("amqp://{user}:{password}@127.0.0.1:{}/{}", proxy.port, vhost.replace('/', "%2f"));
    (proxy, Amqp::new(url).queue(&scene.broker.queue))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_waits_in_the_broker_and_survives_a_restart() {
    let scene = Scene::new().await;
    let consumer = || scene.consumer().retry(Retry::exponential(ms(7000)).jitter(0.0));
    let fails_once = async |message: Message| fail_if(message.attempt() == 1);
    scene.publish(numbered(0..1, 1)).await;
    let running = scene.start(consumer(), fails_once);
    running.until("it has left memory", |status| status.stats.retried == 1 && status.stats.buffered == 0).await;
    running.stop().await;
    assert_eq!(ready(&scene, &scene.broker.queue).await, 0);

    let running = scene.start(consumer(), fails_once);
    scene.until_successes(1).await;
    running.stop().await;
    let evidence = scene.evidence().await;
    assert_eq!(evidence.calls.len(), 2);
    guarantees::on_time(&evidence, |_| ms(7000)..Duration::MAX).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_breaker_cancels_the_consumer_and_long_held_messages_move_to_our_own_queue() {
    let scene = Scene::new().await;
    let down = Arc::new(AtomicBool::new(true));
    let is_down = Arc::clone(&down);
    scene.publish(numbered(0..300, 1)).await;
    let consumer = Consumer::new(CONSUMER, scene.broker.source().max_hold(ms(2000))).retry(quick_retry());
    let running = scene.start(consumer, move |_| async move { fail_if(is_down.load(SeqCst)) });
    running.until("the breaker is open", |status| status.breaker == BreakerState::Open).await;
    let consumers = async || scene.broker.inspect(&scene.broker.queue).await.unwrap().consumer_count();
    eventually("the consumer is cancelled", async || consumers().await == 0).await;
    let due = scene.broker.own_queue("retry.due");
    eventually("they have all moved", async || ready(&scene, &due).await == 300).await;

    down.store(false, SeqCst);
    scene.until_successes(300).await;
    running.stop().await;
    assert!(scene.history.calls().iter().all(|call| !call.succeeded || call.attempt == 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_inherited_expires_refuses_or_reroutes_a_copy() {
    let scene = Scene::new().await;
    let bystander = scene.broker.channel().await;
    let exclusive = QueueDeclareOptions { exclusive: true, ..QueueDeclareOptions::default() };
    let audit = bystander.queue_declare("".into(), exclusive, FieldTable::default()).await.unwrap().name().to_string();
    let mut headers = FieldTable::default();
    headers.insert("CC".into(), FieldArray::from(vec![AMQPValue::LongString(audit.as_str().into())]).into());
    headers.insert("count".into(), AMQPValue::LongInt(7));
    headers.insert("steadfast-retry".into(), AMQPValue::LongString("another consumer's".into()));
    let user = scene.broker.url.parse::<AMQPUri>().unwrap().authority.userinfo.username;
    let properties = BasicProperties::default().with_headers(headers).with_message_id("m-1".into());
    let properties = properties.with_expiration("1500".into()).with_user_id(user.as_str().into());

    let running =
        scene.start(scene.consumer().retry(quick_retry().attempts(6).multiplier(1.0)), async |_| fail_if(true));
    running.until("it is consuming", |status| status.phase == Phase::Running).await;
    scene.broker.publish_raw([("order.paid", &b"1"[..], properties)]).await;
    running.until("it is a dead letter", |status| status.stats.dead_lettered == 1).await;
    running.stop().await;
    sleep(ms(2000)).await;

    let calls = scene.history.calls();
    assert_eq!(calls.iter().map(|call| call.attempt).collect::<Vec<_>>(), [1, 2, 3, 4, 5, 6]);
    assert!(calls.iter().all(|call| call.message == calls[0].message), "{calls:?}");
    assert!(calls[0].message.headers.contains(&("count".into(), "7".into())));
    assert_eq!(ready(&scene, &audit).await, 0);
    let letter = scene.broker.peek(&scene.broker.own_queue("dlq")).await.remove(0).properties;
    assert_eq!((letter.expiration(), letter.user_id(), letter.message_id()), (&None, &None, &Some("m-1".into())));
    let header = |name: &str| letter.headers().as_ref().unwrap().inner()[name].as_long_string().unwrap().to_string();
    let origin =
        ["", "-exchange", "-routing-key", "-user-id", "-expiration"].map(|it| header(&format!("steadfast-origin{it}")));
    assert_eq!(origin, [&scene.broker.queue, &scene.broker.queue, "order.paid", &user, "1500"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_for_a_deleted_queue_are_not_taken_as_stored() {
    let scene = Scene::new().await;
    let running = scene.start(scene.consumer(), async |message: Message| match number(message.payload()) % 4 {
        0 => Err(Failure::reject("bad")),
        n => fail_if(n == 1 && message.attempt() == 1),
    });
    running.until("it is consuming", |status| status.phase == Phase::Running).await;
    scene.broker.delete(&scene.broker.own_queue("dlq")).await;
    scene.publish(numbered(0..800, 1)).await;
    running.until("all is settled", |status| status.stats.succeeded + status.stats.dead_lettered == 800).await;
    running.stop().await;
    guarantees::no_loss(&scene.evidence().await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_dlq_leaves_the_message_unacknowledged_and_others_flowing() {
    let scene = Scene::new().await;
    let (channel, dlq) = (scene.broker.channel().await, scene.broker.own_queue("dlq"));
    let mut limit = FieldTable::default();
    limit.insert("x-max-length".into(), AMQPValue::LongInt(1));
    limit.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
    let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
    channel.queue_declare(dlq.as_str().into(), durable, limit).await.unwrap();
    let handler = async |message: Message| match number(message.payload()) {
        0 | 1 => Err(Failure::reject("bad")),
        n => fail_if(n % 10 == 0 && message.attempt() == 1),
    };
    scene.publish(numbered(0..100, 1)).await;
    let running = scene.start(scene.consumer().grace(ms(100)), handler);
    scene.until_successes(98).await;
    running.until("health says why", |status| status.problems.values().any(|it| it.contains("length limit"))).await;
    assert_eq!(running.stop().await.dead_lettered, 1);
    eventually("the other is back in its queue", async || ready(&scene, &scene.broker.queue).await == 1).await;

    let running = scene.start(scene.consumer(), handler);
    running.until("it is refused again", |status| !status.problems.is_empty()).await;
    channel.queue_purge(dlq.as_str().into(), QueuePurgeOptions::default()).await.unwrap();
    running.until("it is stored", |status| status.stats.dead_lettered == 1 && status.problems.is_empty()).await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn more_cut_connections_than_the_delivery_limit_lose_nothing() {
    let scene = Scene::new().await;
    let (proxy, source) = proxied(&scene, None).await;
    let hang = Arc::new(AtomicBool::new(true));
    let start = || {
        let hang = Arc::clone(&hang);
        let consumer = Consumer::new(CONSUMER, source.clone()).downstream(Downstream::new("d").timeout(ms(600_000)));
        scene.start(
            consumer,
            move |_| async move { if hang.load(SeqCst) { std::future::pending().await } else { Ok(()) } },
        )
    };
    scene.publish(numbered(0..10, 1)).await;
    // A new consumer every few cuts keeps the reconnect backoff short.
    for _ in 0..8 {
        let running = start();
        for cuts in 0..3 {
            running.until("all ten are running", |it| it.stats.running == 10 && it.stats.cut_off == cuts * 10).await;
            proxy.cut(true);
        }
        running.crash().await;
    }
    hang.store(false, SeqCst);
    let running = start();
    eventually("all have succeeded", async || guarantees::no_loss(&scene.evidence().await).is_ok()).await;
    running.stop().await;
    assert!(scene.history.calls().iter().all(|call| call.attempt == 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deleted_source_is_reported_and_consumed_again_when_it_returns() {
    let scene = Scene::new().await;
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    scene.publish(numbered(0..1, 1)).await;
    scene.until_successes(1).await;
    scene.broker.delete(&scene.broker.queue).await;
    running.until("health says why", |status| status.problems.values().any(|it| it.contains("NOT_FOUND"))).await;
    scene.broker.declare_source("classic").await;
    scene.publish(numbered(1..500, 1)).await;
    scene.until_successes(500).await;
    running.until("health is good", |status| status.problems.is_empty()).await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_start_is_refused_for_a_missing_queue_or_a_wrong_password() {
    let scene = Scene::new().await;
    let (_proxy, wrong_password) = proxied(&scene, Some("hunter2")).await;
    for (source, cause) in
        [(scene.broker.source().queue("no-such-queue"), "declare the queue"), (wrong_password, "password")]
    {
        let runner = Consumer::new(CONSUMER, source).raw(async |_| Ok(()));
        let error = runner.run_until(sleep(Duration::from_secs(30))).await.unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn an_unreachable_broker_is_reported_and_does_not_block_a_stop() {
    let scene = Scene::new().await;
    let (proxy, source) = proxied(&scene, None).await;
    proxy.cut(false);
    let running = scene.start(Consumer::new(CONSUMER, source), async |_| Ok(()));
    running.until("health says why", |status| status.problems.contains_key("connection")).await;
    assert_eq!(running.stop().await.received, 0);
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

#[tokio::test(flavor = "multi_thread")]
async fn often_redelivered_messages_are_safe_before_any_handler_runs() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..100, 1)).await;
    for _ in 0..2 {
        scene.broker.peek(&scene.broker.queue).await;
    }
    let running = scene.start(scene.consumer(), async |_| std::future::pending().await);
    running.until("a handler runs", |status| status.stats.running > 0).await;
    running.crash().await;
    let due = scene.broker.own_queue("retry.due");
    eventually("all are in the due queue", async || ready(&scene, &due).await == 100).await;
    assert_eq!(ready(&scene, &scene.broker.queue).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn headers_that_fill_the_frame_hold_up_only_their_own_message() {
    let scene = Scene::new().await;
    scene.publish(vec![TestMessage::new("0").header("large", vec![b'x'; 130_900])]).await;
    scene.publish(numbered(1..20, 1)).await;
    let running = scene.start(scene.consumer().grace(ms(100)), async |_| Err(Failure::reject("bad")));
    running.until("the others are stored", |status| status.stats.dead_lettered == 19).await;
    running.until("health says why", |status| status.problems.values().any(|it| it.contains("frame_max"))).await;
    running.stop().await;
    assert_eq!(scene.broker.dead_letters().await.len(), 19);
    eventually("it is back in its queue", async || ready(&scene, &scene.broker.queue).await == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn acks_sent_just_before_a_stop_are_not_overtaken_by_the_close() {
    let scene = Scene::new().await;
    for round in 0..4 {
        let first = round * 1000;
        let (finish, finishing) = tokio::sync::watch::channel(false);
        scene.publish(numbered(first..first + 600, 1)).await;
        let consumer = scene.consumer().downstream(Downstream::new("d").concurrency(600)).grace(ms(300));
        // One call that hangs makes each of the others take an ack of its own.
        let running = scene.start(consumer, move |message: Message| async move {
            let mut finishing = finishing;
            finishing.wait_for(|&finish| finish && !number(message.payload()).is_multiple_of(1000)).await.map(drop)?;
            sleep(ms(280)).await;
            Ok(())
        });
        running.until("all are running", |status| status.stats.running == 600).await;
        finish.send_replace(true);
        running.stop().await;
    }
    scene.flush().await;
    guarantees::clean_handover(&scene.evidence().await).unwrap();
}
