//! Pushing back must not fetch the same records over and over.

use steadfast::{Buffer, Downstream, Failure, Message};
use tokio::time::sleep;

use super::wire::metered;
use super::*;
use crate::scene::{ms, numbered};

/// Messages that do not compress.
fn padded(count: u32, keys: u32, size: usize) -> Vec<TestMessage> {
    let noise: Vec<u8> = (0..2 << 20).map(|_| fastrand::u8(..)).collect();
    let pad = |message: TestMessage| {
        let start = fastrand::usize(..noise.len() - size);
        message.header("padding", &noise[start..start + size])
    };
    numbered(0..count, keys).into_iter().map(pad).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_is_fetched_about_once_through_a_small_buffer_and_calls_that_stall() {
    const BACKLOG: usize = 10_000 * 10_000;
    let scene = Scene::new().await;
    scene.spread(padded(10_000, 10_000, 10_000)).await;
    let (_proxy, source, fetched) = metered(&scene.broker).await;
    let consumer = consumer(source, &[]).buffer(Buffer::default().messages(100));
    let turn = Arc::new(tokio::sync::RwLock::new(()));
    let running =
        scene.start(consumer.downstream(Downstream::new("d").concurrency(32)), |message: Message| async move {
            if number(message.payload()) % 2000 == 1000 {
                let _all_wait = turn.write().await;
                sleep(ms(1500)).await;
            }
            let _turn = turn.read().await;
            sleep(ms(5)).await;
            Ok(())
        });
    scene.until_successes(10_000).await;
    running.stop().await;
    assert!((BACKLOG..BACKLOG * 5 / 4).contains(&fetched.load(SeqCst)), "{fetched:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn large_parked_records_that_fall_due_in_any_order_are_not_read_through() {
    const PARKED: usize = 300 * 300_000;
    let scene = Scene::new().await;
    scene.spread(padded(300, 300, 300_000)).await;
    let (_proxy, source, fetched) = metered(&scene.broker).await;
    let consumer = consumer(source, &[]);
    let waited = Arc::new(parking_lot::Mutex::new(std::collections::HashSet::new()));
    let running = scene.start(consumer, |message: Message| async move {
        let is_first = waited.lock().insert(number(message.payload()));
        if is_first { Err(Failure::retry_after(ms(fastrand::u64(8000..18_000)))) } else { Ok(()) }
    });
    scene.until_successes(300).await;
    running.stop().await;
    assert!(fetched.load(SeqCst) < PARKED * 5, "{fetched:?}");
}
