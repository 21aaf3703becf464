//! Stopping, with a broker that answers and with one that does not.

use std::time::Duration;

use steadfast::testing::guarantees;
use steadfast::{Buffer, Downstream, Error, Message};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::relay::Relay;
use super::{Scene, consumer, until_ready};
use crate::scene::{ms, number, numbered};

#[tokio::test]
async fn an_unreachable_broker_is_reported_and_does_not_block_a_stop() {
    let scene = Scene::new().await;
    let relay = Relay::to(&scene).await;
    relay.cut(false);
    let running = scene.start(consumer(relay.source()), async |_| Ok(()));
    running.until("health says why", |status| status.problems.contains_key("connection")).await;
    assert_eq!(running.stop().await.received, 0);
}

#[tokio::test]
async fn a_stop_with_acks_that_cannot_be_sent_ends_by_its_deadline_and_says_so() {
    let scene = Scene::new().await;
    let (relay, (finish, finishing)) = (Relay::to(&scene).await, watch::channel(false));
    scene.publish(numbered(0..100, 1)).await;
    let small = consumer(relay.source()).buffer(Buffer::default().messages(20)).grace(ms(200));
    let running = scene.start(small, move |_| async move {
        let mut finishing = finishing;
        Ok(finishing.wait_for(|&finish| finish).await.map(drop)?)
    });
    running.until("it holds all that it may", |status| status.stats.running >= 10).await;
    relay.silence();
    finish.send_replace(true);
    scene.until_successes(10).await;

    let (stopping, mut longest_gap) = (Instant::now(), Duration::ZERO);
    let another_task = async {
        loop {
            let before = Instant::now();
            sleep(ms(10)).await;
            longest_gap = longest_gap.max(before.elapsed());
        }
    };
    let stop = async {
        let result = running.try_stop().await;
        relay.until_open(0).await;
        sleep(ms(50)).await;
        result
    };
    let result = tokio::select! { result = stop => result, never = another_task => never };
    assert!(matches!(result, Err(Error::Unconfirmed(_))), "{result:?}");
    assert!(stopping.elapsed() < Duration::from_secs(15) && longest_gap < Duration::from_secs(2), "{longest_gap:?}");
    until_ready(&scene, &scene.broker.queue, 100).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn acks_sent_just_before_a_stop_are_not_overtaken_by_the_close() {
    let scene = Scene::new().await;
    let relay = Relay::to(&scene).await;
    // Inside the broker it is a race, which an unguarded close loses about every other time.
    for first in [0, 600, 1200, 1800] {
        let (history, (finish, finishing)) = (scene.history.clone(), watch::channel(false));
        scene.publish(numbered(first..first + 600, 1)).await;
        let wide = consumer(relay.source()).downstream(Downstream::new("d").concurrency(600));
        let running = scene.start(wide, move |message: Message| async move {
            let mut finishing = finishing;
            finishing.wait_for(|&finish| finish).await.map(drop)?;
            // The first call ends last, so each of the others takes an ack of its own.
            if number(message.payload()) == first {
                while history.successes() < first as usize + 599 {
                    sleep(ms(10)).await;
                }
                sleep(ms(100)).await;
            }
            Ok(())
        });
        running.until("all are running", |status| status.stats.running == 600).await;
        let acks_arrive_with_the_close = async {
            // The stop begins with a cancel, whose answer must not come between them.
            sleep(ms(500)).await;
            let _held = relay.hold().await;
            finish.send_replace(true);
            scene.until_successes(first as usize + 600).await;
            sleep(ms(200)).await;
        };
        assert_eq!(tokio::join!(running.stop(), acks_arrive_with_the_close).0.cut_off, 0);
    }
    scene.flush().await;
    guarantees::clean_handover(&scene.evidence().await).unwrap();
}
