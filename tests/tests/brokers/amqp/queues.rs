//! What the start creates, accepts and refuses.

use lapin::ExchangeKind;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use steadfast::{DeadLetters, Failure, Reason, Tenants};
use steadfast_amqp::Amqp;
use steadfast_tests::{AmqpFixture, Broker, RealBroker};

use super::{
    Scene, consumer, fails_once, ready, refusal, refusal_of, retried_then_rejected, retry_and_dead_letter, table, text,
    until_consuming, until_health_says,
};
use crate::scene::numbered;

fn durable() -> QueueDeclareOptions {
    QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() }
}

/// The indented lines under a heading of the start's error.
fn section<'a>(error: &'a str, heading: &str) -> impl Iterator<Item = &'a str> {
    let (_, rest) = error.split_once(heading).unwrap_or_else(|| panic!("no {heading} in {error}"));
    rest.lines().skip(1).map_while(|line| line.strip_prefix("  "))
}

fn listed_permissions<'a>(error: &'a str, heading: &str) -> [&'a str; 3] {
    section(error, heading).map(|line| line.split_once(": ").unwrap().1).collect::<Vec<_>>().try_into().unwrap()
}

async fn create_listed_queues(scene: &Scene, error: &str) {
    let channel = scene.broker.channel().await;
    for (name, listed) in section(error, "These must exist").filter_map(|line| line.split_once(": durable ")) {
        let mut arguments = FieldTable::default();
        for (name, value) in listed.split(' ').map(|argument| argument.split_once('=').unwrap()) {
            let typed = value.parse().map(AMQPValue::LongLongInt).ok().or(value.parse().map(AMQPValue::Boolean).ok());
            arguments.insert(name.into(), typed.unwrap_or(text(value.trim_matches('"'))));
        }
        channel.queue_declare(name.strip_prefix("queue ").unwrap().into(), durable(), arguments).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_source_is_refused_unless_it_is_to_be_declared_and_bound() {
    let scene = Scene::new().await;
    let (queue, channel) = (&scene.broker.queue, scene.broker.channel().await);
    scene.broker.delete(queue).await;
    let error = refusal(scene.broker.source()).await;
    assert!(error.contains(&format!("queue {queue} does not exist; declare the queue")), "{error}");
    assert!(scene.broker.inspect(&scene.broker.own_queue("retry.due")).await.is_none());

    let declaring = scene.broker.source().declare_source(true);
    let error = refusal(declaring.clone().bind("no-such-exchange", "#")).await;
    assert!(error.contains("cannot be bound to exchange no-such-exchange"), "{error}");
    retry_and_dead_letter(&scene, declaring.bind(queue, "")).await;
    let as_classic =
        channel.queue_declare(queue.as_str().into(), durable(), table([("x-queue-type", text("classic"))]));
    assert!(as_classic.await.unwrap_err().to_string().contains("inequivalent"));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_the_start_lists_is_enough_when_someone_else_creates_the_queues() {
    let scene = Scene::new().await;
    let account = &scene.broker.queue;
    let limited = Amqp::new(scene.broker.add_account(account).await.to_string()).queue(&scene.broker.queue);
    let error = refusal(scene.broker.source().create_queues(false)).await;
    assert_eq!(section(&error, "Found").count(), AmqpFixture::DELAY_QUEUES.len() + 3, "{error}");
    assert!(scene.broker.inspect(&scene.broker.own_queue("retry.due")).await.is_none());

    let permissions = listed_permissions(&error, "This account needs");
    assert_eq!(permissions[0], "^$");
    scene.broker.permit(account, permissions).await;
    let forbidden = refusal(limited.clone()).await;
    assert!(forbidden.contains("cannot be created: ACCESS_REFUSED"), "{forbidden}");
    assert!(section(&forbidden, "These must exist").eq(section(&error, "These must exist")));

    create_listed_queues(&scene, &error).await;
    // The last may declare them, and so finds any argument that the list got wrong.
    for source in [limited.clone(), limited.create_queues(false), scene.broker.source()] {
        retry_and_dead_letter(&scene, source).await;
    }
    assert_eq!(scene.broker.dead_letters().await.len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_listed_permissions_are_enough_to_create_everything() {
    let scene = Scene::new().await;
    let (account, queue) = (&scene.broker.queue, &scene.broker.queue);
    let url = scene.broker.add_account(account).await.to_string();
    let source = Amqp::new(url).queue(queue).declare_source(true).bind(queue, "");
    scene.broker.delete(queue).await;
    scene.broker.permit(account, ["^$", "^$", ".*"]).await;
    let error = refusal(source.clone()).await;
    scene.broker.permit(account, listed_permissions(&error, "To create the queues")).await;
    retry_and_dead_letter(&scene, source).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delay_queue_that_would_drop_its_messages_is_refused() {
    let scene = Scene::new().await;
    let name = scene.broker.own_queue("retry.2s");
    let leaky = table([("x-queue-type", text("quorum")), ("x-message-ttl", AMQPValue::LongLongInt(2000))]);
    scene.broker.channel().await.queue_declare(name.as_str().into(), durable(), leaky).await.unwrap();
    for create in [true, false] {
        let error = refusal(scene.broker.source().create_queues(create)).await;
        assert!(error.contains(&format!("queue {name} has other arguments")), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_auto_delete_source_is_refused_with_its_messages_untouched() {
    let scene = Scene::new().await;
    let (queue, channel) = (scene.broker.queue.as_str(), scene.broker.channel().await);
    for durable in [true, false] {
        scene.broker.delete(queue).await;
        let fleeting = QueueDeclareOptions { durable, auto_delete: true, ..QueueDeclareOptions::default() };
        channel.queue_declare(queue.into(), fleeting, FieldTable::default()).await.unwrap();
        let publish = channel.basic_publish("".into(), queue.into(), Default::default(), b"0", Default::default());
        publish.await.unwrap().await.unwrap();
        let error = refusal(scene.broker.source()).await;
        assert!(error.contains("is auto-delete"), "{error}");
        assert_eq!(ready(&scene, queue).await, 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn consumers_of_one_exchange_in_one_process_get_only_their_own_copies() {
    let (scene, audit) = (Scene::new().await, AmqpFixture::create().await);
    let billing = scene.start(scene.consumer(), retried_then_rejected);
    let source = audit.source().declare_source(true).bind(&scene.broker.queue, "");
    let auditor = scene.start(consumer(source), fails_once);
    until_consuming(&auditor).await;
    scene.publish(numbered(0..3, 1)).await;
    billing.until("its messages are dead letters", |status| status.stats.dead_lettered == 3).await;
    auditor.until("its messages have succeeded", |status| status.stats.succeeded == 3).await;
    tokio::join!(billing.stop(), auditor.stop());
    assert_eq!(scene.history.calls().len(), 12);
    assert_eq!((scene.broker.dead_letters().await.len(), audit.dead_letters().await.len()), (3, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn destinations_and_side_queues_are_listed_and_a_missing_destination_keeps_its_messages() {
    let scene = Scene::new().await;
    let (account, refused) = (&scene.broker.queue, scene.broker.destination());
    scene.broker.declare_team_dlx(ExchangeKind::Fanout, "", FieldTable::default()).await;
    let url = scene.broker.add_account(account).await.to_string();
    let consumer = |url: &str| {
        let source = Amqp::new(url).queue(&scene.broker.queue).dead_letter_exchange(scene.broker.team_dlx());
        let dead_letters = DeadLetters::default().by_reason(Reason::Rejected, &refused);
        consumer(source.create_queues(false)).tenants(Tenants::key()).dead_letters(dead_letters)
    };
    let error = refusal_of(consumer(&scene.broker.url)).await;
    for queue in [&refused, &scene.broker.own_queue("retry.aside.0")] {
        assert!(section(&error, "Found").any(|line| line.contains(queue)), "{error}");
    }
    scene.broker.permit(account, listed_permissions(&error, "This account needs")).await;
    create_listed_queues(&scene, &error).await;

    let running = scene.start(consumer(&url), async |_| Err(Failure::reject("bad")));
    until_consuming(&running).await;
    scene.broker.delete(&refused).await;
    scene.publish(numbered(0..3, 3)).await;
    until_health_says(&running, &format!("queue {refused} does not exist")).await;
    assert_eq!(running.monitor.status().stats.dead_lettered, 0);
    create_listed_queues(&scene, &error).await;
    running.until("they are stored", |status| status.stats.dead_lettered == 3 && status.problems.is_empty()).await;
    running.stop().await;
    assert_eq!((ready(&scene, &refused).await, ready(&scene, &scene.broker.team_dlx()).await), (3, 0));
}
