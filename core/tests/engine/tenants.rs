//! Tenants keep to their limits, and take turns.

use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::poison_is_contained;
use steadfast::{Buffer, Downstream, Tenants};
use tokio::time::sleep;

use crate::rig::*;

fn send(rig: &Rig, tenant: &str, serials: std::ops::Range<usize>) {
    for serial in serials {
        let name = format!("{tenant} {serial}");
        rig.publish(TestMessage::new(name.clone()).key(name).header("tenant", tenant));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_with_more_than_the_buffer_keeps_to_its_limits_and_holds_up_no_other() {
    let by_header = || Tenants::header("tenant");
    for mode in MODES {
        for (tenants, most_at_once) in [(by_header().concurrency(5), 5), (by_header().rate(50.0), 7)] {
            let rig = Rig::new(mode);
            send(&rig, "big", 0..5000);
            send(&rig, "small", 0..10);
            let consumer = rig.consumer().tenants(tenants).buffer(Buffer::default().messages(1000));
            let evidence = rig.finish(rig.start(consumer, |_| succeed_after(ms(100))), secs(110)).await;
            assert!(rig.starts_of("small")[9] < secs(2), "{:?}", rig.starts_of("small"));
            assert!(rig.starts_of("big")[4999] > secs(99));
            assert!(
                peak(evidence.calls.iter().filter(|call| call.message.payload.starts_with(b"big"))) <= most_at_once
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn tenants_with_backlogs_share_the_downstream_evenly() {
    for mode in [Mode::Keyed, Mode::Unordered] {
        let rig = Rig::new(mode);
        ["a", "b", "c"].into_iter().for_each(|tenant| send(&rig, tenant, 0..3000));
        let consumer =
            rig.consumer().tenants(Tenants::header("tenant")).downstream(Downstream::new("api").concurrency(9));
        let running = rig.start(consumer, |_| succeed_after(ms(100)));
        rig.until(secs(30)).await;
        let served = ["a", "b", "c"].map(|tenant| rig.starts_of(tenant).len());
        assert!(served.iter().all(|served| (850..=1000).contains(served)), "{served:?}");
        rig.finish(running, secs(80)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_holds_for_a_tenant_whose_messages_come_one_at_a_time() {
    let rig = Rig::new(Mode::Queue);
    let running = rig.start(rig.consumer().tenants(Tenants::header("tenant").rate(0.5)), |_| async { Ok(()) });
    for serial in 0..5 {
        send(&rig, "a", serial..serial + 1);
        sleep(secs(1)).await;
    }
    rig.finish(running, secs(10)).await;
    assert!(rig.starts_of("a").windows(2).all(|pair| pair[1] - pair[0] >= secs(2)), "{:?}", rig.starts_of("a"));
}

#[tokio::test(start_paused = true)]
async fn limits_change_while_running() {
    let rig = Rig::new(Mode::Keyed);
    send(&rig, "a", 0..500);
    let running = rig.start(rig.consumer().tenants(Tenants::header("tenant").rate(1.0)), |_| succeed_after(ms(100)));
    rig.until(ms(4500)).await;
    assert_eq!(rig.history.successes(), 5);
    assert!(running.control.set_tenant_limits(Some(0), None).is_err());
    running.control.set_tenant_limits(Some(20), None).unwrap();
    assert_eq!(peak(&rig.finish(running, secs(4)).await.calls), 20);
}

#[tokio::test(start_paused = true)]
async fn an_outage_costs_tenants_nothing() {
    for mode in MODES {
        let rig = Rig::new(mode);
        (0..30).for_each(|tenant| send(&rig, &format!("t{tenant}"), 0..100));
        let outage = rig.began + ms(50)..rig.began + secs(120);
        let consumer = rig.consumer().retry(hasty()).tenants(Tenants::header("tenant").concurrency(2));
        let running = rig.start(consumer, move |_| down_during(outage, error));
        poison_is_contained(&rig.finish(running, secs(140)).await, |_| false).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn many_throttled_tenants_hold_up_no_other() {
    let mut waits = Vec::new();
    for mode in MODES {
        let rig = Rig::new(mode);
        (0..30_000).for_each(|n| send(&rig, &format!("bulk{}", n % 500), n..n + 1));
        send(&rig, "quiet", 0..1);
        let running = rig.start(rig.consumer().tenants(Tenants::header("tenant").rate(0.1)), fail_bad);
        rig.finish(running, secs(1000)).await;
        waits.push(rig.starts_of("quiet")[0]);
    }
    assert!(waits.iter().all(|&wait| wait < secs(10)), "{waits:?}");
}
