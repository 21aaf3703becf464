//! Waiting and pausing, across rebalances and past the poll interval.

use steadfast::{Breaker, BreakerState, Buffer, Downstream, Failure, Message, Retry};
use tokio::time::{Instant, sleep};

use super::*;
use crate::scene::{Running, fail_if, ms, numbered};

const OPEN_FOR: Duration = ms(5000);

/// A member whose downstream is unavailable while the switch is on.
fn start_fragile(scene: &Scene, properties: Properties, down: &Switch) -> Running {
    let downstream = Downstream::new("d").breaker(Breaker::default().open_for(OPEN_FOR).max_open_for(OPEN_FOR));
    let down = down.clone();
    scene.start(scene.member(&[properties]).downstream(downstream), |message: Message| async move {
        if down.is_on() && number(message.payload()) >= 10 { Err(Failure::unavailable("down")) } else { Ok(()) }
    })
}

async fn until_paused(running: &Running) {
    running.until("the breaker is open", |status| status.breaker == BreakerState::Open).await;
    // Nothing shows from outside that the partitions have been paused, which follows within a poll or two.
    sleep(ms(600)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_runs_on_time_whether_its_partition_comes_back_before_or_after_it_is_due() {
    const DELAY: Duration = ms(4000);
    for stays_until_due in [false, true] {
        let scene = Scene::new().await;
        let start = || {
            let consumer = scene.member(&[COOPERATIVE]).retry(Retry::exponential(DELAY).jitter(0.0));
            scene.start(consumer, async |message| fail_if(number(message.payload()) < 4 && message.attempt() == 1))
        };
        scene.spread(numbered(0..8, 4)).await;
        let resident = start();
        scene.broker.until_committed().await;
        let visitor = start();
        scene.broker.watch().settled(2).await;
        if stays_until_due {
            scene.until_successes(8).await;
        }
        visitor.stop().await;
        scene.spread(numbered(8..16, 4)).await;
        scene.broker.until_drained().await;
        resident.stop().await;

        let evidence = scene.evidence().await;
        assert_flawless(&evidence);
        guarantees::on_time(&evidence, |_| DELAY..DELAY * 4).unwrap();
        assert_eq!(evidence.calls.len(), 16 + 4);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_that_left_paused_is_read_when_it_returns_after_the_outage() {
    let (scene, down) = (Scene::new().await, Switch::on());
    scene.spread(numbered(10..14, 4)).await;
    let fragile = start_fragile(&scene, COOPERATIVE, &down);
    until_paused(&fragile).await;
    let visitor = scene.start(scene.member(&[COOPERATIVE]), async |_| Ok(()));
    scene.broker.watch().settled(2).await;
    down.turn_off();
    fragile.until("the breaker is closed", |status| status.breaker == BreakerState::Closed).await;
    visitor.stop().await;
    scene.spread(numbered(14..54, 4)).await;
    scene.broker.until_drained().await;
    fragile.stop().await;
    assert_flawless(&scene.evidence().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_gained_in_an_outage_wait_for_the_probe_and_then_deliver_their_whole_backlog() {
    let (scene, down) = (Scene::new().await, Switch::on());
    let fragile = start_fragile(&scene, COOPERATIVE, &down);
    let leaver = scene.start(scene.member(&[COOPERATIVE]), async |_| Ok(()));
    scene.broker.watch().settled(2).await;
    let first_probe = Instant::now() + OPEN_FOR;
    scene.spread(numbered(10..14, 4)).await;
    until_paused(&fragile).await;
    leaver.stop().await;
    let outage = Instant::now()..first_probe;
    down.turn_off();
    scene.spread(numbered(14..414, 4)).await;
    scene.broker.until_drained().await;
    fragile.stop().await;

    let evidence = scene.evidence().await;
    guarantees::outages_are_free(&evidence, outage, 0).unwrap();
    assert_flawless(&evidence);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_member_resumes_where_the_last_owner_stopped() {
    let (scene, down) = (Scene::new().await, Switch::on());
    scene.publish_to(0, numbered(0..11, 1)).await;
    let fragile = start_fragile(&scene, EAGER, &down);
    until_paused(&fragile).await;
    let visitor = scene.start(scene.member(&[EAGER, FIRST_IN_LINE]), async |_| Ok(()));
    scene.publish_to(0, numbered(11..50, 1)).await;
    scene.broker.until_drained().await;
    visitor.stop().await;
    let before = scene.history.calls().len();
    down.turn_off();
    scene.publish_to(0, numbered(50..60, 1)).await;
    scene.broker.until_drained().await;
    fragile.stop().await;
    let after: Vec<_> = scene.history.calls()[before..].iter().map(|call| number(&call.message.payload)).collect();
    assert_eq!(after, Vec::from_iter(50..60));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_pause_keeps_the_membership_and_does_not_outlive_a_rebalance() {
    let scene = Scene::new().await;
    let down = Switch::on();
    let is_down = down.clone();
    scene.publish(numbered(0..200, 200)).await;
    let paused = scene.start(scene.member(&[COOPERATIVE, SHORT_LEASH]).retry(Retry::default()), move |_| async move {
        fail_if(is_down.is_on())
    });
    paused.until("the breaker is open", |status| status.breaker == BreakerState::Open).await;
    sleep(LEASH * 2).await;
    assert_eq!(paused.monitor.status().stats.received, 200, "a rebalance would have delivered them again");

    let visitor = scene.start(scene.consumer(), async |_| Ok(()));
    visitor.until("it has taken some over", |status| status.stats.succeeded > 0).await;
    visitor.stop().await;
    down.turn_off();
    scene.publish(numbered(200..400, 200)).await;
    scene.until_successes(400).await;
    paused.stop().await;
    guarantees::clean_handover(&scene.evidence().await).unwrap();
}

/// The first calls of two messages outlast the poll interval in the way that `stall` says.
async fn keeps_the_membership<F>(stall: fn() -> F)
where
    F: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let scene = Scene::new().await;
    scene.publish_to(0, numbered(0..200, 200)).await;
    let consumer = scene.member(&[COOPERATIVE, SHORT_LEASH]).buffer(Buffer::default().messages(16));
    let consumer = consumer.downstream(Downstream::new("d").concurrency(2).timeout(LEASH * 2));
    let history = scene.history.clone();
    let running = scene.start(consumer, move |message| async move {
        let calls = history.calls().into_iter().filter(|call| call.message.payload == message.payload()).count();
        if number(message.payload()) < 2 && calls == 1 { stall().await } else { Ok(()) }
    });
    let group = scene.broker.watch();
    let member = group.settled(1).await;
    scene.until_successes(200).await;
    assert_eq!(group.settled(1).await, member);
    let stats = running.stop().await;
    assert_eq!((stats.received, stats.failed + stats.deferred), (200, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn hung_calls_and_a_full_buffer_keep_the_membership_until_the_calls_time_out() {
    keeps_the_membership(std::future::pending).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_delay_keeps_the_membership() {
    keeps_the_membership(|| async { Err(Failure::retry_after(LEASH * 2)) }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn fetching_goes_on_at_once_after_the_prefetch_was_full() {
    let scene = Scene::new().await;
    for n in 0..100 {
        scene.publish_to(0, numbered(n..n + 1, 1)).await;
    }
    // Each fetch brings one record and fills the prefetch, after which librdkafka would rest for a second.
    let tiny_prefetch = &[("queued.min.messages", "1"), ("max.partition.fetch.bytes", "1")];
    let running = scene.start(scene.member(&[tiny_prefetch]), async |_| Ok(()));
    scene.until_successes(100).await;
    running.stop().await;
    let calls = scene.history.calls();
    assert!(calls[99].started - calls[0].started < Duration::from_secs(20));
}
