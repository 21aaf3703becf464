//! A message that kills the process is found, and no other is blamed.

use std::sync::Arc;
use std::task::Waker;

use steadfast::adapter::{Attempts, Command, Delivery, Event, Link, Profile, Source, WaitsIn};
use steadfast::testing::guarantees;
use steadfast::{Consumer, Downstream, Error, Failure, Reason};
use tokio::sync::{Notify, oneshot};
use tokio::time::sleep;

use crate::rig::*;

/// Restarts the consumer whenever a bad message has run for 30 ms. Returns how often it died.
async fn supervise(rig: &Rig) -> usize {
    for deaths in 0..50 {
        let died = Arc::new(Notify::new());
        let dies = Arc::clone(&died);
        let running = rig.start(rig.consumer(), move |message| async move {
            sleep(ms(30)).await;
            if message.payload().starts_with(b"bad") {
                dies.notify_one();
                std::future::pending::<()>().await;
            }
            // Its neighbours are running when it strikes.
            sleep(ms(30)).await;
            Ok(())
        });
        tokio::select! {
            () = died.notified() => running.crash().await,
            () = rig.broker.drained() => {
                running.stop().await.unwrap();
                return deaths;
            }
        }
    }
    panic!("it is still dying");
}

#[tokio::test(start_paused = true)]
async fn a_killer_is_dead_lettered_after_five_deaths_and_each_further_one_after_three() {
    for mode in [Mode::Keyed, Mode::Partitioned, Mode::Unordered] {
        for (killers, most_deaths) in [(1, 5), (3, 11)] {
            let rig = Rig::new(mode);
            for _ in 0..killers {
                rig.burst_over_keys("ok", 100, 50);
                rig.burst_over_keys("bad", 1, 50);
            }
            rig.burst_over_keys("ok", 100, 50);
            let deaths = supervise(&rig).await;
            assert!(deaths <= most_deaths, "{deaths}");
            let evidence = rig.evidence();
            guarantees::no_loss(&evidence).unwrap();
            guarantees::poison_is_contained(&evidence, is_bad).unwrap();
            assert!(evidence.dead_letters.iter().all(|letter| letter.reason == Reason::Crash));
            if mode != Mode::Unordered {
                guarantees::key_order(&evidence).unwrap();
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_graceful_stops_cut_off_are_not_suspects() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("slow", 3);
    let start = || {
        let consumer = rig.consumer().grace(ms(100)).downstream(Downstream::new("d"));
        rig.start(consumer, async |_| {
            sleep(secs(5)).await;
            Ok(())
        })
    };
    for round in 0..12 {
        let running = start();
        sleep(secs(1)).await;
        if round < 3 { running.crash().await } else { drop(running.stop().await) }
    }
    assert_eq!(rig.finish(start(), secs(20)).await.dead_letters, []);
}

/// Delivers one message after two crashes, and reports the state last stored for it when its dead letter is asked for.
struct AfterCrashes(oneshot::Sender<Attempts>);

impl Source for AfterCrashes {
    type Record = Blank;

    fn profile(&self, _: &str) -> Result<Profile, Error> {
        Ok(Profile { waiting: WaitsIn::Engine, wake_on_ack: false, seed: Some(0) })
    }

    async fn run(self, link: Link<Blank>) -> Result<(), Error> {
        let delivery = Delivery { record: Arc::new(Blank), epoch: 1, waiting: None };
        let (mut events, mut commands) = (vec![Event::Crashes(2), Event::Delivered(delivery)], Vec::new());
        let mut stored = None;
        loop {
            link.exchange(Waker::noop(), &mut events, &mut commands);
            for command in commands.drain(..) {
                if let Command::Checkpoint(receipt, _, waiting) = command {
                    stored = Some(waiting.attempts);
                    events.push(Event::Checkpointed(receipt, 0));
                } else if let Command::DeadLetter(..) = command {
                    self.0.send(stored.unwrap()).unwrap();
                    return Ok(());
                }
            }
            sleep(ms(1)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejected_message_loses_its_mark_without_waiting_for_its_dead_letter() {
    let (report, stored) = oneshot::channel();
    let _running = Running::new(Consumer::new("c", AfterCrashes(report)).raw(async |_| Err(Failure::reject("no"))));
    assert_eq!(stored.await.unwrap(), Attempts::default());
}
