//! A timeout that follows the downstream's latency.

use steadfast::{AdaptiveTimeout, Downstream};
use tokio::time::sleep;

use crate::rig::*;

/// A consumer whose timeout has come down from 5 s. Messages named "slow" take 2 s, and the bad ones hang.
async fn settled(rig: &Rig, concurrency: usize) -> (Downstream, Running) {
    let adaptive = AdaptiveTimeout::default().floor(ms(10));
    let downstream = Downstream::new("payments").concurrency(concurrency).timeout(secs(5)).adaptive_timeout(adaptive);
    rig.burst("ok", 1200);
    let running = rig.start(rig.consumer().retry(hasty()).downstream(downstream.clone()), |message| async move {
        match message.payload() {
            name if name.starts_with(b"bad") => std::future::pending().await,
            name => sleep(ms(if name.starts_with(b"slow") { 2000 } else { 10 })).await,
        }
        Ok(())
    });
    assert!(rig.drains_within(secs(20)).await);
    assert_eq!(downstream.status().timeout.as_millis().div_ceil(10), 3);
    (downstream, running)
}

#[tokio::test(start_paused = true)]
async fn a_call_that_hangs_is_cut_off_early() {
    let rig = Rig::new(Mode::Keyed);
    let (_, running) = settled(&rig, 64).await;
    rig.burst("bad", 1);
    let calls = rig.finish(running, secs(30)).await.calls;
    let hung = calls.iter().find(|call| is_bad(&call.message)).unwrap();
    assert!(hung.ended.unwrap() - hung.started <= ms(31));
}

#[tokio::test(start_paused = true)]
async fn it_grows_again_when_every_call_outlasts_it() {
    for mode in MODES {
        for (concurrency, backlog) in [(1, 40), (64, 6), (64, 500)] {
            let rig = Rig::new(mode);
            let (downstream, running) = settled(&rig, concurrency).await;
            rig.burst("slow", backlog);
            assert_eq!(rig.finish(running, secs(100)).await.dead_letters, [], "{backlog} at {concurrency}");
            assert_eq!(downstream.status().timeout, secs(5));
        }
    }
}
