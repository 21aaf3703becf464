//! Storing retries and dead letters in the consumer's own queues.

use std::time::Duration;

use lapin::BasicProperties;
use lapin::options::{QueueDeclareOptions, QueuePurgeOptions};
use lapin::types::parsing::parse_field_table;
use lapin::types::{AMQPValue, FieldArray, FieldTable};
use lapin::uri::AMQPUri;
use steadfast::testing::{TestMessage, guarantees};
use steadfast::{Downstream, Failure, Message, Phase};
use steadfast_tests::{Broker, eventually};
use tokio::time::sleep;

use super::relay::Relay;
use super::{Scene, consumer, numbers_in, ready, text, until_consuming, until_health_says, until_ready};
use crate::scene::{fail_if, ms, number, numbered, quick_retry};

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
async fn precisely_the_messages_without_a_stored_copy_stay_unacknowledged() {
    let scene = Scene::new().await;
    let (gone, healthy) = (scene.broker.own_queue("retry.1h"), scene.broker.own_queue("retry.10m"));
    let handler = async |message: Message| {
        let minutes = if number(message.payload()).is_multiple_of(10) { 120 } else { 20 };
        Err(Failure::retry_after(Duration::from_secs(minutes * 60)))
    };
    let creator = scene.start(scene.consumer(), handler);
    until_consuming(&creator).await;
    creator.stop().await;
    let unable_to_mend = consumer(scene.broker.source().create_queues(false));
    let running = scene.start(unable_to_mend.downstream(Downstream::new("d").concurrency(500)).grace(ms(100)), handler);
    until_consuming(&running).await;
    scene.broker.delete(&gone).await;
    scene.publish(numbered(0..1000, 1)).await;
    until_ready(&scene, &healthy, 900).await;
    until_health_says(&running, &format!("queue {gone} does not exist")).await;
    running.stop().await;
    // A delivery that was on its way when the prefetch changed is redelivered, and so moves to the due queue.
    let (source, due) = (&scene.broker.queue, &scene.broker.own_queue("retry.due"));
    eventually("they are back", async || ready(&scene, source).await + ready(&scene, due).await >= 100).await;
    let mut left = [numbers_in(&scene, source).await, numbers_in(&scene, due).await].concat();
    left.sort_unstable();
    assert_eq!(left, (0..1000).step_by(10).collect::<Vec<_>>());

    let running = scene.start(scene.consumer(), handler);
    until_consuming(&running).await;
    until_ready(&scene, &gone, 100).await;
    running.stop().await;
    assert_eq!(ready(&scene, &healthy).await, 900);
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_fit_a_small_frame_however_full_of_headers_it_is() {
    let scene = Scene::new().await;
    let mut relay = Relay::to(&scene).await;
    relay.uri.query.frame_max = Some(8192);
    // Room for everything; for some diagnostics; for none; and from a producer with larger frames.
    let sizes = [100, 7400, 8150, 130_900];
    scene.publish(sizes.map(|size| TestMessage::new(size.to_string()).header("pad", vec![b'x'; size])).into()).await;
    let running = scene.start(consumer(relay.source()), async |_| Err(Failure::retry("é".repeat(500_000))));
    until_consuming(&running).await;
    let connections = relay.accepted();
    running.until("all are dead letters", |status| status.stats.dead_lettered == 4).await;
    running.stop().await;
    assert_eq!(relay.accepted(), connections);

    let calls = scene.history.calls();
    assert_eq!(calls.len(), 12);
    for call in calls {
        assert_eq!(call.message.headers, [("pad".into(), vec![b'x'; number(&call.message.payload) as usize])]);
    }
    let mut found = Vec::new();
    for letter in scene.broker.peek(&scene.broker.own_queue("dlq")).await {
        let headers = letter.properties.headers().clone().unwrap();
        let error = headers.inner().get("steadfast-error").map(|it| it.as_long_string().unwrap().as_bytes().len());
        let (has_reason, is_packed) =
            (headers.contains_key("steadfast-reason"), headers.contains_key("steadfast-packed"));
        let (body, original) =
            if is_packed { parse_field_table(&letter.data[..]).unwrap() } else { (&letter.data[..], headers) };
        assert_eq!(original.inner()["pad"], text(&"x".repeat(number(body) as usize)));
        found.push((number(body), has_reason, error.map(|length| length == 1024), is_packed));
    }
    found.sort_unstable();
    let expected = [
        (100, true, Some(true), false),
        (7400, true, Some(false), false),
        (8150, false, None, false),
        (130_900, true, Some(true), true),
    ];
    assert_eq!(found, expected);
}
