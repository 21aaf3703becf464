//! The worker pool on real threads. The time limits only end a test that is stuck.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use steadfast::Downstream;
use tokio::time::Instant;

use crate::rig::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_wake_up_is_lost() {
    for (mode, concurrency) in [(Mode::Keyed, 3), (Mode::Queue, 64)] {
        let rig = Rig::new(mode);
        let consumer = rig.consumer().downstream(Downstream::new("payments").concurrency(concurrency));
        let running = rig.start(consumer, |message| async move {
            match message.origin().offset.unwrap() % 3 {
                0 => tokio::task::yield_now().await,
                1 => tokio::spawn(async {}).await?,
                _ => {}
            }
            Ok(())
        });
        // The driver's own alarm would cover for a lost wake-up, but takes a quarter of a second to.
        let mut slow_rounds = 0;
        for round in 0..1000 {
            let began = Instant::now();
            rig.burst_over_keys("ok", 1 + round % 13, 5);
            assert!(rig.drains_within(secs(60)).await, "stuck in round {round}");
            slow_rounds += usize::from(began.elapsed() > ms(200));
        }
        assert!(slow_rounds < 50);
        let evidence = rig.finish(running, secs(60)).await;
        assert_eq!(evidence.calls.len(), evidence.published.len());
        assert!(peak(&evidence.calls) <= concurrency);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn handlers_that_keep_their_thread_busy_spread_over_several() {
    let (rig, threads) = (Rig::new(Mode::Unordered), Arc::new(Mutex::new(HashSet::new())));
    let seen = Arc::clone(&threads);
    let running = rig.start(rig.consumer(), move |message| async move {
        if message.payload().starts_with(b"heavy") {
            seen.lock().insert(std::thread::current().id());
            std::thread::sleep(ms(5));
        }
        Ok(())
    });
    // Quick calls first, so that the pool has gone idle and must be woken.
    rig.burst("quick", 200);
    assert!(rig.drains_within(secs(60)).await);
    rig.burst("heavy", 200);
    let calls = rig.finish(running, secs(60)).await.calls;
    assert!(threads.lock().len() > 1 && peak(&calls[200..]) > 1);
}

#[test]
fn a_log_subscriber_may_read_a_downstreams_status() {
    struct Reader(Downstream);
    impl tracing::Subscriber for Reader {
        fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
            true
        }
        fn new_span(&self, _: &tracing::span::Attributes<'_>) -> tracing::Id {
            tracing::Id::from_u64(1)
        }
        fn record(&self, _: &tracing::Id, _: &tracing::span::Record<'_>) {}
        fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
        fn event(&self, _: &tracing::Event<'_>) {
            self.0.status();
        }
        fn enter(&self, _: &tracing::Id) {}
        fn exit(&self, _: &tracing::Id) {}
    }
    let (done, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let api = Downstream::new("api");
        let _default = tracing::subscriber::set_default(Reader(api.clone()));
        api.set_breaker_mode(steadfast::BreakerMode::ForcedOpen);
        done.send(()).unwrap();
    });
    ended.recv_timeout(secs(2)).expect("deadlock");
}
