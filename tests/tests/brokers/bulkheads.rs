//! A route or tenant that is behind, beside others on the same partition or queue.

use std::ops::Range;
use std::time::Duration;

use steadfast::testing::{TestMessage, guarantees};
use steadfast::{Buffer, Downstream, Order, Route, Tenants};
use steadfast_tests::{RealBroker, eventually};
use tokio::sync::watch;

use crate::scene::{Scene, ms, number, numbered};
use crate::suite::{on_real_brokers, on_real_brokers_with_and_without_order};

on_real_brokers_with_and_without_order!(a_hung_route_holds_up_no_other_and_loses_nothing_over_a_restart);
on_real_brokers!(a_tenant_with_a_backlog_at_its_rate_limit_holds_up_no_other);

/// Nine refunds for each payment. No key has both, and there are more keys than are read ahead.
fn mostly_refunds(numbers: Range<u32>) -> Vec<TestMessage> {
    let kind = |message: &TestMessage| if number(&message.payload) % 10 == 9 { "payment" } else { "refund" };
    numbered(numbers, 3500).into_iter().map(|message| message.clone().header("kind", kind(&message))).collect()
}

async fn a_hung_route_holds_up_no_other_and_loses_nothing_over_a_restart<B: RealBroker>(order: Order) {
    let scene = Scene::<B>::undivided().await;
    // With an order, RabbitMQ keeps all that waits in memory.
    let buffer = Buffer::default().messages(if order == Order::Key && !B::KEEPS_ORDER { 10_000 } else { 2000 });
    let (recover, is_up) = watch::channel(false);
    let start = || {
        let mut is_up = is_up.clone();
        let hung = scene.recorded(move |_| async move { Ok(is_up.wait_for(|up| *up).await.map(drop)?) });
        let downstream = Downstream::new("refunds").timeout(Duration::from_secs(600));
        let refunds = Route::new("refunds", hung).header("kind", "refund").downstream(downstream);
        scene.start(scene.consumer().order(order).buffer(buffer).grace(ms(500)).route(refunds), async |_| Ok(()))
    };
    let mut samples = Vec::new();
    for (numbers, payments) in [(0..7000, 700), (7000..8000, 800)] {
        scene.publish(mostly_refunds(numbers)).await;
        let running = start();
        eventually(&format!("{payments} payments have passed the refunds"), async || {
            samples.push(running.monitor.status().stats);
            scene.history.successes() >= payments
        })
        .await;
        if payments == 800 {
            recover.send_replace(true);
            scene.until_successes(8000).await;
        }
        running.stop().await;
    }
    scene.flush().await;

    let evidence = scene.evidence().await;
    assert_eq!(evidence.dead_letters, []);
    guarantees::no_loss(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
    guarantees::faithful_copies(&evidence).unwrap();
    guarantees::bounded(&samples, buffer, 100).unwrap();
    if order == Order::Key {
        guarantees::key_order(&evidence).unwrap();
    }
}

async fn a_tenant_with_a_backlog_at_its_rate_limit_holds_up_no_other<B: RealBroker>() {
    let scene = Scene::<B>::undivided().await;
    let (big, small) = (numbered(0..5000, 4000), (5000..5010).map(|n| TestMessage::new(n.to_string()).key("small")));
    let big = big.into_iter().map(|message| message.header("tenant", "big"));
    scene.publish(big.chain(small.map(|message| message.header("tenant", "small"))).collect()).await;
    // At this rate the backlog outlasts the test's patience four times over.
    let running = scene.start(scene.consumer().tenants(Tenants::header("tenant").rate(20.0)), async |_| Ok(()));
    let of_small = || scene.history.calls().iter().filter(|call| number(&call.message.payload) >= 5000).count();
    eventually("the small tenant is served", async || of_small() == 10).await;
    assert!(running.stop().await.succeeded < 2000, "the big tenant was not limited");

    let running = scene.start(scene.consumer().tenants(Tenants::header("tenant")), async |_| Ok(()));
    scene.until_successes(5010).await;
    running.stop().await;
    let evidence = scene.evidence().await;
    guarantees::no_loss(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
    if B::KEEPS_ORDER {
        guarantees::key_order(&evidence).unwrap();
    }
}
