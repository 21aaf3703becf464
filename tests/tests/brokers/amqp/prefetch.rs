//! How deeply the source is read.

use steadfast::Downstream;

use super::Scene;
use crate::scene::{ms, numbered};

#[tokio::test(flavor = "multi_thread")]
async fn the_prefetch_follows_a_concurrency_that_is_raised_while_running() {
    let scene = Scene::new().await;
    let downstream = Downstream::new("d").concurrency(2).timeout(ms(600_000));
    scene.publish(numbered(0..1000, 1)).await;
    let consumer = scene.consumer().downstream(downstream.clone()).grace(ms(100));
    let running = scene.start(consumer, async |_| std::future::pending().await);
    running.until("two calls run", |status| status.stats.running == 2).await;
    assert!(running.monitor.status().stats.received < 20);
    downstream.set_concurrency(200).unwrap();
    running.until("the new slots are filled", |status| status.stats.running == 200).await;
    running.stop().await;
}
