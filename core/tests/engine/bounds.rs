//! Memory has a bound, and waiting costs no work.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use steadfast::testing::guarantees::bounded;
use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{Buffer, Consumer, Downstream, Failure, Monitor, Retry, Stats};
use tokio::time::{Instant, sleep};

use crate::rig::*;

/// Runs to the end, and returns the stats as each call found them.
async fn sample(rig: &Rig, consumer: Consumer<MemoryBroker>, down_until: Instant) -> Vec<Stats> {
    let (monitor, samples) = (Arc::new(Mutex::new(Monitor::default())), Arc::new(Mutex::new(Vec::new())));
    let (watched, taken, began) = (Arc::clone(&monitor), Arc::clone(&samples), rig.began);
    let running = rig.start(consumer, move |_| {
        taken.lock().push(watched.lock().status().stats);
        down_during(began..down_until, unavailable)
    });
    *monitor.lock() = running.monitor.clone();
    assert_eq!(rig.finish(running, secs(200)).await.dead_letters, []);
    samples.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn the_bound_in_messages_holds_through_a_hot_key_and_an_outage() {
    for mode in MODES {
        for (messages, parked) in [1, 2, 10, 100].into_iter().flat_map(|messages| [(messages, 0), (messages, 1000)]) {
            let rig = Rig::new(mode);
            rig.burst_over_keys("ok", 300, 1);
            let buffer = Buffer::default().messages(messages).parked(parked);
            let samples = sample(&rig, rig.consumer().buffer(buffer), rig.began + secs(100)).await;
            bounded(&samples, buffer, 0).unwrap();
            assert!(samples.iter().any(|stats| stats.buffered + stats.parked >= messages));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_bound_in_bytes_holds_and_a_larger_message_still_passes() {
    for mode in MODES {
        for size in [300, 100_000] {
            let rig = Rig::new(mode);
            (0..100).for_each(|n| rig.publish(TestMessage::new(format!("{n:03}")).header("h", vec![0; size - 4])));
            let buffer = Buffer::default().bytes(1024);
            let samples = sample(&rig, rig.consumer().buffer(buffer), rig.began + secs(100)).await;
            bounded(&samples, buffer, size).unwrap();
            assert!(samples.iter().any(|stats| stats.buffered_bytes >= 1024));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_buffer_and_index_of_waiting_retries_pause_the_source_until_they_are_done() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("ok", 100);
    let began = rig.began;
    let running = rig.start(rig.consumer().buffer(Buffer::default().messages(10).parked(20)), move |_| async move {
        if began.elapsed() < secs(60) { Err(Failure::retry_after(secs(60))) } else { Ok(()) }
    });
    rig.until(secs(55)).await;
    let Stats { received, waiting, buffered, parked, .. } = running.stats();
    assert_eq!((received, waiting, buffered, parked), (25, 25, 5, 20));
    rig.finish(running, secs(6)).await;
}

#[tokio::test(start_paused = true)]
async fn a_small_buffer_refills_while_one_call_hangs() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("slow", 1);
        rig.burst("rejected", 100);
        let running = rig.start(rig.consumer().buffer(Buffer::default().messages(2)), |message| async move {
            if message.payload().starts_with(b"slow") {
                sleep(secs(20)).await;
            }
            Err(Failure::reject("no"))
        });
        rig.until(secs(1)).await;
        assert_eq!(running.stats().dead_lettered, 100);
    }
}

/// How often the runtime went to sleep in a minute of virtual time. A task that spun would never let the minute pass.
fn wake_ups(mode: Mode, backlog: usize, downstream: Downstream, retry: Retry, result: fn() -> Handled) -> usize {
    let parks = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&parks);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).on_thread_park(move || {
        counted.fetch_add(1, Ordering::Relaxed);
    });
    builder.build().unwrap().block_on(async {
        let rig = Rig::new(mode);
        rig.burst("any", backlog);
        let _running = rig.start(rig.consumer().downstream(downstream).retry(retry), move |_| async move { result() });
        sleep(secs(60)).await;
        parks.store(0, Ordering::Relaxed);
        sleep(secs(60)).await;
        parks.load(Ordering::Relaxed)
    })
}

#[test]
fn the_driver_sleeps_when_idle_waiting_paused_or_rate_limited() {
    let open = || Downstream::new("payments");
    for mode in MODES {
        let counts = [
            wake_ups(mode, 0, open(), Retry::default(), error),
            wake_ups(mode, 1, open(), Retry::exponential(secs(3600)), error),
            wake_ups(mode, 1, open(), Retry::exponential(secs(3600)), unavailable),
            wake_ups(mode, 1000, open(), Retry::default(), error),
            wake_ups(mode, 1000, open().rate(0.1), Retry::default(), || Ok(())),
        ];
        assert!(counts.iter().all(|count| (1..=150).contains(count)), "{counts:?}");
    }
}
