//! Many rebalances in a row, and calls that outlive one.

use std::sync::atomic::AtomicUsize;

use steadfast::{Buffer, Downstream, Message, Order};
use tokio::sync::Barrier;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};

use super::*;
use crate::scene::{fail_if, ms, numbered};

/// Keeps its thread, so that it cannot be cancelled.
async fn block_while(switch: &Switch) {
    // A call that has waited once no longer holds up those queued behind it.
    sleep(ms(1)).await;
    let give_up = Instant::now() + Duration::from_secs(60);
    block_in_place(|| {
        while switch.is_on() && Instant::now() < give_up {
            std::thread::sleep(ms(5));
        }
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_under_load_never_cost_a_cooperative_member_its_partitions() {
    let scene = Scene::new().await;
    let (group, churning) = (scene.broker.watch(), Switch::on());
    let start = || {
        scene.start(scene.member(&[COOPERATIVE]), async |message: Message| {
            sleep(ms(u64::from(number(message.payload()) % 20))).await;
            fail_if(number(message.payload()) % 37 == 1 && message.attempt() == 1)
        })
    };
    let resident = start();
    let churn = async {
        for _ in 0..20 {
            let visitor = start();
            visitor.until("it has work", |status| status.stats.received > 0).await;
            visitor.stop().await;
        }
        churning.turn_off();
    };
    let load = async {
        let mut before = group.commits().await;
        for next in (0..).step_by(4).take_while(|_| churning.is_on()) {
            scene.spread(numbered(next..next + 4, 400)).await;
            let now = group.commits().await;
            assert!(now.iter().zip(&before).all(|(now, before)| now >= before), "{before:?} went back to {now:?}");
            before = now;
            sleep(ms(20)).await;
        }
    };
    tokio::join!(churn, load);
    group.settled(1).await;
    scene.broker.until_drained().await;
    assert_eq!(resident.stop().await.cut_off, 0);
    assert_flawless(&scene.evidence().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn regaining_partitions_with_a_full_buffer_leaks_no_slot_and_skips_no_record() {
    let scene = Scene::new().await;
    let (slow, together) = (Switch::on(), Arc::new(Barrier::new(4)));
    let is_slow = slow.clone();
    scene.spread(numbered(0..300, 300)).await;
    let consumer = scene.member(&[EAGER]).grace(ms(30)).buffer(Buffer::default().messages(16));
    let running = scene.start(consumer.downstream(Downstream::new("d").concurrency(4)), |message| async move {
        if number(message.payload()) >= 300 {
            together.wait().await;
        } else if is_slow.is_on() {
            sleep(ms(1000)).await;
        }
        Ok(())
    });
    // Each shake is two rebalances.
    for _ in 0..15 {
        let calls = scene.history.calls().len();
        eventually("calls start again", async || scene.history.calls().len() > calls).await;
        scene.broker.shake().await;
    }
    slow.turn_off();
    scene.broker.until_drained().await;
    scene.spread(numbered(300..304, 4)).await;
    scene.broker.until_drained().await;
    running.until("it holds nothing", |status| status.stats.running + status.stats.buffered == 0).await;
    assert!(running.stop().await.cut_off > 0);
    assert_flawless(&scene.evidence().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_comes_straight_back_waits_for_its_old_call() {
    let scene = Scene::new().await;
    let blocked = Switch::on();
    let is_blocked = blocked.clone();
    scene.publish_to(0, vec![TestMessage::new("0").key("x"), TestMessage::new("1").key("x")]).await;
    let running = scene.start(scene.member(&[EAGER]).grace(ms(50)), |message| async move {
        if message.key() == Some(b"x") {
            block_while(&is_blocked).await;
        }
        Ok(())
    });
    running.until("the call has started", |status| status.stats.running == 1).await;
    scene.broker.shake().await;
    scene.publish_to(0, vec![TestMessage::new("2").key("y")]).await;
    scene.until_successes(1).await;
    let calls = scene.history.calls().len();
    blocked.turn_off();
    assert_eq!(calls, 2, "only the other key may start");
    scene.broker.until_drained().await;
    running.stop().await;
    guarantees::key_order(&scene.evidence().await).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_ends_after_its_partition_has_moved_on_does_not_rewind_the_group() {
    let scene = Scene::new().await;
    let (group, blocked) = (scene.broker.watch(), Switch::on());
    let is_blocked = blocked.clone();
    scene.publish_to(0, numbered(0..100, 1)).await;
    let late = scene.start(scene.member(&[EAGER]).grace(ms(50)), |message| async move {
        if number(message.payload()) == 5 {
            block_while(&is_blocked).await;
        }
        Ok(())
    });
    eventually("the sixth call has started", async || scene.history.calls().len() == 6).await;
    let successor = scene.start(scene.member(&[EAGER, FIRST_IN_LINE]), async |_| Ok(()));
    scene.broker.until_drained().await;

    let watching = Switch::on();
    let comeback = async {
        blocked.turn_off();
        late.until("the old call has ended", |status| status.stats.running == 0).await;
        successor.stop().await;
        scene.publish_to(0, numbered(100..101, 1)).await;
        scene.broker.until_drained().await;
        assert_eq!(late.stop().await.succeeded, 5 + 1);
        watching.turn_off();
    };
    let watch = async {
        while watching.is_on() {
            assert!(group.commits().await[0] >= 100);
            sleep(ms(10)).await;
        }
    };
    tokio::join!(comeback, watch);
    assert_eq!(group.commits().await[0], 101);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_commit_passes_only_what_is_finished_or_stored_while_completions_race_rebalances() {
    const FINISHING_ORDER: [u32; 10] = [3, 1, 7, 0, 5, 9, 2, 8, 6, 4];
    let scene = Scene::new().await;
    let (group, released) = (scene.broker.watch(), Arc::new(AtomicUsize::new(0)));
    let may_finish = Arc::clone(&released);
    scene.publish_to(0, numbered(0..10, 10)).await;
    let running = scene.start(scene.member(&[EAGER]).order(Order::None).grace(ms(100)), |message| async move {
        while !FINISHING_ORDER[..may_finish.load(SeqCst)].contains(&number(message.payload())) {
            sleep(ms(5)).await;
        }
        Ok(())
    });
    for round in 0..10 {
        running.until("the rest are running", |status| status.stats.running == 10 - round).await;
        let release = async {
            sleep(ms(30) * u32::try_from(round).unwrap()).await;
            released.fetch_add(1, SeqCst);
        };
        tokio::join!(scene.broker.shake(), release);
        let (commit, stored) = (group.commits().await[0], scene.broker.live_entries().await);
        let calls = scene.history.calls();
        let finished = |offset| calls.iter().any(|it| it.succeeded && i64::from(number(&it.message.payload)) == offset);
        assert!((0..commit).all(|offset| finished(offset) || stored.contains(&offset)), "{commit} with {stored:?}");
    }
    scene.broker.until_drained().await;
    running.stop().await;
    assert_eq!(group.commits().await, [10, 0, 0, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn single_records_wake_an_idle_member_amid_statistics_and_rebalances() {
    let scene = Scene::new().await;
    scene.grow(&scene.broker.topic, 8).await;
    let running = scene.start(scene.member(&[EAGER, &[("statistics.interval.ms", "10")]]), async |_| Ok(()));
    scene.broker.watch().settled(1).await;
    for n in 0..24 {
        if n % 6 == 5 {
            scene.broker.shake().await;
        }
        sleep(ms(150)).await;
        scene.publish_to(n.try_into().map(|n: i32| n % 8).unwrap(), numbered(n..n + 1, 24)).await;
        let published = Instant::now();
        scene.until_successes(n as usize + 1).await;
        assert!(published.elapsed() < ms(8000), "record {n} took {:?}", published.elapsed());
    }
    running.stop().await;
    assert_flawless(&scene.evidence().await);
}
