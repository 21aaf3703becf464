//! Dead letters that go to the team's own exchange.

use lapin::ExchangeKind;
use lapin::options::ExchangeDeleteOptions;
use lapin::types::{AMQPValue, FieldTable};
use steadfast::testing::TestMessage;
use steadfast::{Downstream, Failure, Message};
use steadfast_amqp::Amqp;
use steadfast_tests::{Broker, eventually, rabbitmqctl};

use super::relay::Relay;
use super::{
    Scene, consumer, numbers_in, ready, refusal, retried_then_rejected, retry_and_dead_letter, table, text,
    until_consuming, until_health_says, until_ready,
};
use crate::scene::{fail_if, ms, number, numbered};

fn to_team(scene: &Scene, url: &str) -> Amqp {
    Amqp::new(url).queue(&scene.broker.queue).dead_letter_exchange(scene.broker.team_dlx())
}

/// Rejects those under 10, and retries every fifth of the others.
async fn rejects_the_first_ten(message: Message) -> Result<(), Failure> {
    match number(message.payload()) {
        0..10 => Err(Failure::reject("bad")),
        n => fail_if(n % 5 == 0 && message.attempt() == 1),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_letter_keeps_its_routing_key_unless_one_is_set() {
    let scene = Scene::new().await;
    scene.broker.declare_team_dlx(ExchangeKind::Topic, "#", FieldTable::default()).await;
    let source = to_team(&scene, &scene.broker.url);
    for source in [source.clone(), source.dead_letter_routing_key("failed")] {
        scene.publish(numbered(0..1, 1)).await;
        let running = scene.start(consumer(source), retried_then_rejected);
        running.until("it is a dead letter", |status| status.stats.dead_lettered == 1).await;
        running.stop().await;
    }
    let letters = scene.broker.peek(&scene.broker.team_dlx()).await;
    assert_eq!(letters.iter().map(|letter| letter.routing_key.as_str()).collect::<Vec<_>>(), ["key-0", "failed"]);
    assert_eq!(
        letters[1].properties.headers().as_ref().unwrap().inner()["steadfast-origin-routing-key"],
        text("key-0")
    );
    assert!(scene.broker.inspect(&scene.broker.own_queue("dlq")).await.is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn unroutable_dead_letters_stay_unacknowledged_among_routable_ones() {
    let scene = Scene::new().await;
    let dlx = scene.broker.team_dlx();
    let bind =
        async |team| scene.broker.declare_team_dlx(ExchangeKind::Headers, "", table([("team", text(team))])).await;
    bind("known").await;
    let team = |n: u32| if n.is_multiple_of(10) { "unknown" } else { "known" };
    let mut messages: Vec<_> = (0..1000).map(|n| TestMessage::new(n.to_string()).header("team", team(n))).collect();
    // Only a header tells these two apart.
    messages.splice(500..500, ["unknown", "known"].map(|team| TestMessage::new("5000").header("team", team)));
    scene.publish(messages).await;
    let start = || {
        let wide = consumer(to_team(&scene, &scene.broker.url)).downstream(Downstream::new("d").concurrency(500));
        scene.start(wide.grace(ms(100)), async |_| Err(Failure::reject("bad")))
    };
    let running = start();
    running.until("the routable ones are stored", |status| status.stats.dead_lettered >= 901).await;
    until_health_says(&running, "to no queue").await;
    assert_eq!(running.stop().await.dead_lettered, 901);
    until_ready(&scene, &scene.broker.queue, 101).await;
    assert_eq!(numbers_in(&scene, &scene.broker.queue).await, (0..1000).step_by(10).chain([5000]).collect::<Vec<_>>());

    let running = start();
    until_health_says(&running, "to no queue").await;
    bind("unknown").await;
    running.until("all are stored", |status| status.stats.dead_lettered == 101 && status.problems.is_empty()).await;
    running.stop().await;
    let mut stored = numbers_in(&scene, &dlx).await;
    stored.retain(|&n| n != 5000);
    assert_eq!(stored, (0..1000).collect::<Vec<_>>());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_exchange_holds_up_only_dead_letters() {
    let scene = Scene::new().await;
    let (relay, dlx) = (Relay::to(&scene).await, scene.broker.team_dlx());
    let source = to_team(&scene, &relay.uri.to_string());
    assert!(refusal(source.clone()).await.contains(&format!("exchange {dlx} does not exist")));

    scene.broker.declare_team_dlx(ExchangeKind::Fanout, "", FieldTable::default()).await;
    let running = scene.start(consumer(source), rejects_the_first_ten);
    until_consuming(&running).await;
    scene.broker.channel().await.exchange_delete(dlx.as_str().into(), ExchangeDeleteOptions::default()).await.unwrap();
    scene.publish(numbered(0..100, 1)).await;
    scene.until_successes(90).await;
    until_health_says(&running, "no exchange").await;
    relay.cut(true);
    scene.publish(numbered(100..101, 1)).await;
    let has_succeeded = async || scene.history.calls().iter().any(|it| it.succeeded && it.message.payload == b"100");
    eventually("retries work after a reconnect too", has_succeeded).await;
    assert_eq!(running.monitor.status().stats.dead_lettered, 0);

    scene.broker.declare_team_dlx(ExchangeKind::Fanout, "", FieldTable::default()).await;
    running.until("they are stored", |status| status.stats.dead_lettered == 10 && status.problems.is_empty()).await;
    running.stop().await;
    assert_eq!(numbers_in(&scene, &dlx).await, (0..10).collect::<Vec<_>>());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_forbidden_exchange_or_routing_key_holds_up_only_its_own_dead_letters() {
    let scene = Scene::new().await;
    let (account, dlx) = (&scene.broker.queue, scene.broker.team_dlx());
    scene.broker.declare_team_dlx(ExchangeKind::Topic, "#", FieldTable::default()).await;
    let source = to_team(&scene, &scene.broker.add_account(account).await.to_string());
    let start = || scene.start(consumer(source.clone()).grace(ms(100)), rejects_the_first_ten);
    scene.broker.permit(account, [".*", "^amq", ".*"]).await;
    scene.publish(numbered(0..100, 2)).await;
    let running = start();
    scene.until_successes(90).await;
    until_health_says(&running, &format!("access to exchange '{dlx}'")).await;
    assert_eq!(running.stop().await.dead_lettered, 0);
    until_ready(&scene, &scene.broker.queue, 10).await;

    let vhost = scene.broker.uri().vhost;
    rabbitmqctl(&["set_topic_permissions", "-p", &vhost, account, &dlx, "^key-1$", "^$"]).await;
    scene.broker.permit(account, [".*"; 3]).await;
    let running = start();
    running.until("the permitted ones are stored", |status| status.stats.dead_lettered == 5).await;
    until_health_says(&running, "access to topic 'key-0'").await;
    rabbitmqctl(&["clear_topic_permissions", "-p", &vhost, account]).await;
    running.until("all are stored", |status| status.stats.dead_lettered == 10 && status.problems.is_empty()).await;
    running.stop().await;
    let mut stored = numbers_in(&scene, &dlx).await;
    stored.dedup();
    assert_eq!(stored, (0..10).collect::<Vec<_>>());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_letter_is_not_sent_back_the_way_it_came() {
    let scene = Scene::new().await;
    scene.publish(numbered(0..1, 1)).await;
    let looping = consumer(scene.broker.source().dead_letter_exchange(&scene.broker.queue));
    let running = scene.start(looping.grace(ms(100)), rejects_the_first_ten);
    until_health_says(&running, "come back").await;
    running.stop().await;
    assert_eq!(scene.history.calls().len(), 1);
    until_ready(&scene, &scene.broker.queue, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_with_its_own_exchange_and_policy_is_left_as_it_is() {
    let scene = Scene::new().await;
    let (queue, dlx) = (&scene.broker.queue, scene.broker.team_dlx());
    scene.broker.declare_team_dlx(ExchangeKind::Fanout, "", FieldTable::default()).await;
    scene.broker.set_policy(r#"{"message-ttl": 5000, "max-length": 100, "delivery-limit": 5}"#).await;
    for (round, kind) in [(1, "classic"), (2, "quorum")] {
        scene.broker.delete(queue).await;
        let arguments = [
            ("x-queue-type", text(kind)),
            ("x-dead-letter-exchange", text(&dlx)),
            ("x-max-length-bytes", AMQPValue::LongInt(9999)),
        ];
        scene.broker.declare_source_with(table(arguments)).await;
        retry_and_dead_letter(&scene, scene.broker.source().declare_source(true)).await;
        assert_eq!((scene.broker.dead_letters().await.len(), ready(&scene, &dlx).await), (round, 0));
    }
    let policies = rabbitmqctl(&["list_queues", "-p", &scene.broker.uri().vhost, "name", "policy"]).await;
    let governed: Vec<_> = policies.lines().filter(|line| line.ends_with(&format!("\t{queue}"))).collect();
    assert_eq!(governed, [format!("{queue}\t{queue}")]);
    // The team's own rules still work.
    scene.publish(numbered(1..102, 1)).await;
    eventually("the overflow is dead-lettered", async || ready(&scene, &dlx).await > 0).await;
}
