//! A downstream that asks for a pause.

use std::time::Duration;

use steadfast::{Downstream, Failure};
use tokio::time::sleep;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn it_stops_every_consumer_and_they_come_back_gently() {
    let downstream = Downstream::new("payments");
    let rigs = [Rig::new(Mode::Keyed), Rig::new(Mode::Queue)];
    let began = rigs[0].began;
    let running = rigs.each_ref().map(|rig| {
        rig.burst("ok", 1000);
        let told = rig.mode == Mode::Keyed;
        rig.start(rig.consumer().retry(hasty().attempts(1)).downstream(downstream.clone()), move |_| async move {
            if told && (ms(50)..secs(1)).contains(&began.elapsed()) {
                return Err(Failure::slow_down(secs(60)));
            }
            sleep(ms(10)).await;
            Ok(())
        })
    });
    assert_eq!(running[0].time_paused(secs(59)).await, Duration::ZERO);
    assert!(downstream.status().throttled_until.is_some());
    let mut starts = Vec::new();
    for (rig, running) in rigs.iter().zip(running) {
        let evidence = rig.finish(running, secs(2)).await;
        assert_eq!(evidence.dead_letters, []);
        starts.extend(evidence.calls.iter().map(|call| call.started - began));
    }
    assert!(!starts.iter().any(|start| (ms(51)..ms(60_050)).contains(start)));
    let round = |n: u64| starts.iter().filter(|&&start| start == ms(60_050 + 10 * n)).count();
    assert_eq!([0, 1, 2, 3, 4, 5].map(round), [4, 8, 16, 32, 64, 64]);
    assert_eq!(downstream.status().throttled_until, None);
}

#[tokio::test(start_paused = true)]
async fn an_absurd_pause_lasts_an_hour() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("first", 1);
    let running = rig.start(rig.consumer(), |message| async move {
        if message.payload().starts_with(b"first") { Err(Failure::slow_down(Duration::MAX)) } else { Ok(()) }
    });
    sleep(secs(1)).await;
    rig.burst("ok", 1);
    rig.until(secs(3599)).await;
    assert_eq!(running.stats().succeeded, 0);
    rig.until(secs(3601)).await;
    assert_eq!(running.stats().succeeded, 1);
}
