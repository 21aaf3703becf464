//! Messages that wait give up their bodies, and get them back in time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use steadfast::testing::{TestMessage, guarantees};
use steadfast::{Buffer, Downstream, Failure, Retry};
use tokio::time::sleep;

use crate::rig::*;

fn small() -> Buffer {
    Buffer::default().messages(200)
}

#[tokio::test(start_paused = true)]
async fn ten_buffers_of_retries_wait_and_each_runs_on_time_with_its_attempts() {
    let rig = Rig::new(Mode::Keyed);
    let retry = Retry::exponential(secs(300)).max_delay(secs(600));
    let running = rig.start(rig.consumer().buffer(small()).retry(retry.clone()), |message| async move {
        if message.payload().starts_with(b"bad") && message.attempt() == 1 { error() } else { Ok(()) }
    });
    for _ in 0..2000 {
        rig.burst("bad", 1);
        rig.burst("ok", 1);
        sleep(ms(5)).await;
    }
    rig.until(secs(20)).await;
    let stats = running.stats();
    assert_eq!((stats.succeeded, stats.waiting), (2000, 2000));
    assert!(stats.buffered <= 100 && stats.parked >= 1900, "{stats:?}");
    let evidence = rig.finish(running, secs(400)).await;
    assert_eq!(evidence.calls.len(), 6000);
    guarantees::on_time(&evidence, |call| guarantees::backoff(&retry, call)).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_key_that_waits_or_hangs_does_not_stall_the_keys_behind_its_backlog() {
    for hangs in [false, true] {
        let rig = Rig::new(Mode::Keyed);
        (0..3000).for_each(|n| rig.publish(TestMessage::new(format!("hot {n}")).key("hot")));
        rig.burst("other", 100);
        let (began, patient) = (rig.began, Downstream::new("d").timeout(secs(600)));
        let running = rig.start(rig.consumer().buffer(small()).downstream(patient), move |message| async move {
            match message.payload() == b"hot 0" && began.elapsed() < secs(60) {
                true if hangs => sleep(secs(60)).await,
                true => return Err(Failure::retry_after(secs(60))),
                false => {}
            }
            Ok(())
        });
        rig.until(secs(12)).await;
        assert_eq!(running.stats().succeeded, 100);
        guarantees::clean_handover(&rig.finish(running, secs(50)).await).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_parked_backlog_that_is_due_leaves_room_for_new_messages() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("old", 50_000);
    let running = rig.start(rig.consumer(), async |_| Err(Failure::retry_after(secs(10))));
    rig.until(secs(5)).await;
    assert_eq!(running.stop().await.unwrap().deferred, 50_000);
    rig.until(secs(20)).await;
    rig.burst("new", 100);
    let new = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&new);
    let running = rig.start(rig.consumer(), move |message| async move {
        sleep(ms(10)).await;
        counted.fetch_add(usize::from(message.payload().starts_with(b"new")), SeqCst);
        Ok(())
    });
    rig.until(secs(21)).await;
    assert_eq!(new.load(SeqCst), 100);
    rig.finish(running, secs(10)).await;
}

#[tokio::test(start_paused = true)]
async fn poison_that_fills_the_buffer_steps_aside_for_a_healthy_probe() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("bad", 24);
    rig.burst("ok", 50);
    let running = rig.start(rig.consumer().buffer(Buffer::default().messages(20)).retry(hasty()), fail_bad);
    rig.until(secs(120)).await;
    assert_eq!(running.stats().succeeded, 50);
}

#[tokio::test(start_paused = true)]
async fn reading_back_what_cannot_be_parked_again_keeps_to_the_bound_in_bytes() {
    let rig = Rig::new(Mode::Keyed);
    (0..20).for_each(|n| rig.publish(TestMessage::new(n.to_string()).header("padding", [0; 600])));
    let running = rig.start(rig.consumer(), async |_| Err(Failure::retry_after(secs(1))));
    sleep(ms(500)).await;
    running.stop().await.unwrap();
    let (buffer, began) = (Buffer::default().bytes(1024), rig.began);
    let running = rig.start(rig.consumer().buffer(buffer), move |_| async move {
        if began.elapsed() < secs(10) { Err(Failure::retry_after(secs(1))) } else { Ok(()) }
    });
    rig.until(secs(9)).await;
    guarantees::bounded(&[running.stats()], buffer, 2 * 610).unwrap();
    rig.finish(running, secs(10)).await;
}
