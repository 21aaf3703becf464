//! Stopping while the cluster does not answer. Each test has one thread, which a blocking call would take.

use steadfast::adapter::CLOSE_TIMEOUT;
use steadfast::{Buffer, Error};
use tokio::time::{Instant, sleep};

use super::wire::{Verdict, tap};
use super::*;
use crate::proxy::Proxy;
use crate::scene::{Running, ms, numbered};

const GRACE: Duration = ms(500);
/// For a loaded machine. librdkafka would block for the session's whole length.
const SLACK: Duration = ms(2500);
const LONG_SESSION: Properties = &[("session.timeout.ms", "30000")];

/// Starts a member with a full buffer, whose calls wait while `held` is on and whose requests vanish once `network`
/// is off.
async fn start_busy(scene: &Scene, held: &Switch, network: &Switch) -> (Proxy, Running) {
    let (held, network) = (held.clone(), network.clone());
    let (proxy, source) =
        tap(&scene.broker, move |_, _| if network.is_on() { Verdict::Pass } else { Verdict::Swallow }).await;
    scene.spread(numbered(0..200, 200)).await;
    let consumer = consumer(source, &[COOPERATIVE, LONG_SESSION]).buffer(Buffer::default().messages(16)).grace(GRACE);
    let running = scene.start(consumer, |_| async move {
        while held.is_on() {
            sleep(ms(5)).await;
        }
        Ok(())
    });
    running.until("calls are running", |status| status.stats.running > 0).await;
    (proxy, running)
}

async fn stops_by_the_deadline_and_says_what_is_unsettled(running: Running) {
    let (deadline, mut stop) = (Instant::now() + GRACE + CLOSE_TIMEOUT + SLACK, Box::pin(running.try_stop()));
    let result: Result<_, Error> = loop {
        let tick = Instant::now();
        let ended = tokio::time::timeout(ms(20), &mut stop).await;
        assert!(tick.elapsed() < SLACK, "the runtime's thread was blocked for {:?}", tick.elapsed());
        assert!(Instant::now() < deadline, "the stop missed its deadline");
        if let Ok(result) = ended {
            break result;
        }
    };
    let error = result.unwrap_err().to_string();
    assert!(error.contains("may run again"), "{error}");
}

#[tokio::test]
async fn a_stop_with_commits_pending_and_the_broker_gone_meets_its_deadline() {
    let (scene, held) = (Scene::new().await, Switch::on());
    let (proxy, running) = start_busy(&scene, &held, &Switch::on()).await;
    proxy.cut(false);
    held.turn_off();
    scene.until_successes(1).await;
    stops_by_the_deadline_and_says_what_is_unsettled(running).await;
    assert_eq!(scene.broker.committed().await, 0);
}

#[tokio::test]
async fn a_stop_with_a_full_buffer_and_a_silent_broker_meets_its_deadline() {
    let (scene, network) = (Scene::new().await, Switch::on());
    let (_proxy, running) = start_busy(&scene, &Switch::on(), &network).await;
    network.turn_off();
    stops_by_the_deadline_and_says_what_is_unsettled(running).await;
}

#[tokio::test]
async fn a_stop_in_a_rebalance_that_never_ends_meets_its_deadline() {
    let (scene, network) = (Scene::new().await, Switch::on());
    let (is_up, rejoins) = (network.clone(), Switch::default());
    let may_rejoin = rejoins.clone();
    // The network fails as the member asks to rejoin.
    let (_proxy, source) = tap(&scene.broker, move |api, _| {
        if api == super::wire::JOIN_GROUP && may_rejoin.is_on() {
            is_up.turn_off();
        }
        if is_up.is_on() { Verdict::Pass } else { Verdict::Swallow }
    })
    .await;
    scene.spread(numbered(0..4, 4)).await;
    let running = scene
        .start(consumer(source, &[COOPERATIVE, LONG_SESSION]).grace(GRACE), async |_| std::future::pending().await);
    running.until("calls are running", |status| status.stats.running == 4).await;
    rejoins.0.store(true, SeqCst);
    let newcomer = scene.start(scene.member(&[COOPERATIVE]), async |_| Ok(()));
    eventually("the rebalance has begun", async || !network.is_on()).await;
    stops_by_the_deadline_and_says_what_is_unsettled(running).await;
    newcomer.crash().await;
}

#[tokio::test]
async fn an_unreachable_cluster_is_reported_and_does_not_block_a_stop() {
    let scene = Scene::new().await;
    let proxy = Proxy::to(scene.broker.brokers.clone()).await;
    proxy.cut(false);
    let source = Kafka::new(format!("127.0.0.1:{}", proxy.port)).topic(&scene.broker.topic);
    let running = scene.start(Consumer::new(CONSUMER, source), async |_| Ok(()));
    running.until("health says why", |status| status.problems.contains_key("connection")).await;
    assert_eq!(running.stop().await.received, 0);
}
