//! Stops, rebalances and lost connections.

use steadfast::adapter::{CLOSE_TIMEOUT, Link, Profile, Source};
use steadfast::testing::guarantees::clean_handover;
use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{Consumer, Error, Phase, Retry};
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn stops_and_rebalances_under_load_repeat_nothing() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst_over_keys("ok", 2000, 20);
        for _ in 0..5 {
            let running = rig.start(rig.consumer(), fail_bad);
            sleep(ms(15)).await;
            rig.broker.rebalance();
            sleep(ms(20)).await;
            assert_eq!(running.stop().await.unwrap().cut_off, 0);
        }
        let evidence = rig.finish(rig.start(rig.consumer(), fail_bad), secs(5)).await;
        clean_handover(&evidence).unwrap();
        assert_eq!(evidence.calls.len(), 2000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_cuts_off_a_last_attempt_at_its_deadline_and_charges_nothing() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("ok", 10);
        let consumer = || rig.consumer().retry(hasty().attempts(1)).grace(secs(1));
        let slow = |_| async {
            sleep(secs(10)).await;
            Ok(())
        };
        let running = rig.start(consumer(), slow);
        rig.until(secs(1)).await;
        let monitor = running.monitor.clone();
        assert_eq!(running.stop().await.unwrap().cut_off, 10);
        assert_eq!((rig.began.elapsed(), monitor.status().phase), (secs(2), Phase::Stopped));
        let evidence = rig.finish(rig.start(consumer(), slow), secs(11)).await;
        clean_handover(&evidence).unwrap();
        assert_eq!((evidence.dead_letters.len(), rig.history.successes()), (0, 10));
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_its_place_attempt_and_due_time_across_a_restart() {
    let rig = Rig::new(Mode::Keyed);
    for (payload, key) in [("x1", "x"), ("x2", "x"), ("y1", "y")] {
        rig.publish(TestMessage::new(payload).key(key));
    }
    let consumer = || rig.consumer().retry(Retry::exponential(secs(10)).jitter(0.0));
    let first =
        rig.start(consumer(), |message| async move { if message.payload() == b"x1" { error() } else { Ok(()) } });
    rig.until(secs(4)).await;
    first.stop().await.unwrap();
    let calls = rig.finish(rig.start(consumer(), |_| async { Ok(()) }), secs(7)).await.calls;
    let seen: Vec<_> = calls
        .iter()
        .map(|call| (&call.message.payload[..], call.attempt, (call.started - rig.began).as_secs()))
        .collect();
    assert_eq!(seen, [(&b"x1"[..], 1, 0), (b"y1", 1, 0), (b"x1", 2, 10), (b"x2", 1, 10)]);
}

/// A broker that has stopped answering.
struct Silent;

impl Source for Silent {
    type Record = <MemoryBroker as Source>::Record;

    fn profile(&self, consumer: &str) -> Result<Profile, Error> {
        MemoryBroker::log().profile(consumer)
    }

    async fn run(self, _link: Link<Self::Record>) -> Result<(), Error> {
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_gives_up_on_a_broker_that_does_not_answer() {
    let began = tokio::time::Instant::now();
    let ended = Consumer::new("billing", Silent).raw(fail_bad).run_until(sleep(secs(1))).await;
    assert!(matches!(ended, Err(Error::Unconfirmed(_))), "{ended:?}");
    assert_eq!(began.elapsed(), secs(1) + CLOSE_TIMEOUT);
}
