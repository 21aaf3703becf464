//! The queues in which the surplus of a route waits.

use lapin::options::{BasicConsumeOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use steadfast::testing::guarantees;
use steadfast::{Downstream, Order, Route};
use steadfast_tests::eventually;

use super::{Scene, assert_drained, ready, table, text, until_consuming};
use crate::scene::{ms, number, numbered};

/// As a deployment with routes would leave it.
pub async fn leave_side_queue(scene: &Scene, payloads: &[&str]) -> String {
    let (name, channel) = (scene.broker.own_queue("retry.aside.0"), scene.broker.channel().await);
    let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
    channel.queue_declare(name.as_str().into(), durable, table([("x-queue-type", text("quorum"))])).await.unwrap();
    for payload in payloads {
        let (queue, options) = (name.as_str().into(), BasicPublishOptions::default());
        let sent = channel.basic_publish("".into(), queue, options, payload.as_bytes(), Default::default());
        sent.await.unwrap().await.unwrap();
    }
    name
}

#[tokio::test(flavor = "multi_thread")]
async fn side_queues_are_drained_after_their_routes_are_removed() {
    for order in [Order::None, Order::Key] {
        let scene = Scene::new().await;
        let idle = Route::new("idle", scene.recorded(async |_| Ok(()))).when(|_| false);
        let hung = Route::new("hung", scene.recorded(async |_| std::future::pending().await))
            .when(|message| number(message.payload()) < 3000)
            .downstream(Downstream::new("hung"));
        scene.publish(numbered(0..3001, 100)).await;
        let running = scene.start(scene.consumer().grace(ms(500)).route(idle).route(hung), async |_| Ok(()));
        scene.until_successes(1).await;
        running.stop().await;
        let aside = scene.broker.own_queue("retry.aside.1");
        eventually("the surplus is in its side queue", async || ready(&scene, &aside).await > 2048).await;

        let running = scene.start(scene.consumer().order(order), async |_| Ok(()));
        scene.until_successes(3001).await;
        running.stop().await;
        assert_drained(&scene.broker).await;
        assert_eq!(ready(&scene, &aside).await, 0);
        let evidence = scene.evidence().await;
        guarantees::no_loss(&evidence).unwrap();
        guarantees::clean_handover(&evidence).unwrap();
        guarantees::faithful_copies(&evidence).unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_replica_drains_what_another_sets_aside_and_then_lets_go_of_the_queue() {
    let scene = Scene::new().await;
    let running = scene.start(scene.consumer(), async |_| Ok(()));
    until_consuming(&running).await;
    scene.publish(numbered(0..1, 1)).await;
    scene.until_successes(1).await;

    let aside = leave_side_queue(&scene, &["1", "2"]).await;
    let (other_replica, due) = (scene.broker.channel().await, scene.broker.own_queue("retry.due"));
    let joining =
        other_replica.basic_consume(due.into(), "".into(), BasicConsumeOptions::default(), FieldTable::default());
    let _joined = joining.await.unwrap();
    scene.until_successes(3).await;
    eventually("it lets go", async || scene.broker.inspect(&aside).await.unwrap().consumer_count() == 0).await;
    assert_eq!(running.stop().await.received, 3);
}
