//! What becomes of a message that cannot succeed: destinations, held keys and fallbacks.

use std::collections::BTreeSet;

use steadfast::testing::{DeadLetter, guarantees};
use steadfast::{Batch, DeadLetters, Failure, Fallback, Handler, Message, Order, Reason, Release, decode};
use steadfast_tests::RealBroker;

use crate::scene::{Running, Scene, fail_if, ms, number, numbered};
use crate::suite::on_real_brokers;

on_real_brokers!(
    dead_letters_go_to_their_destinations_by_reason,
    a_held_key_stays_held_across_restarts_until_it_is_released,
    a_batch_is_split_until_its_poison_goes_to_the_fallback_alone,
);

fn reasons(letters: Vec<DeadLetter>) -> BTreeSet<(u32, Reason)> {
    letters.iter().map(|letter| (number(&letter.message.payload), letter.reason)).collect()
}

async fn dead_letters_go_to_their_destinations_by_reason<B: RealBroker>() {
    let scene = Scene::<B>::new().await;
    let refused = scene.broker.destination();
    let dead_letters = DeadLetters::default().by_reason(Reason::Rejected, &refused).by_reason(Reason::Panic, &refused);
    scene.publish(numbered(0..20, 5)).await;
    let running = scene.start(scene.consumer().dead_letters(dead_letters), async |message: Message| {
        match number(message.payload()) {
            3 => Err(Failure::reject("bad")),
            4 => panic!("boom"),
            n => fail_if(n == 5),
        }
    });
    running.until("all is settled", |status| (status.stats.succeeded, status.stats.dead_lettered) == (17, 3)).await;
    running.stop().await;

    let (mut evidence, elsewhere) = (scene.evidence().await, scene.broker.dead_letters_at(&refused).await);
    assert_eq!(reasons(evidence.dead_letters.clone()), [(5, Reason::Exhausted)].into());
    assert_eq!(reasons(elsewhere.clone()), [(3, Reason::Rejected), (4, Reason::Panic)].into());
    evidence.dead_letters.extend(elsewhere);
    guarantees::faithful_copies(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
}

async fn a_held_key_stays_held_across_restarts_until_it_is_released<B: RealBroker>() {
    let scene = Scene::<B>::new().await;
    let consumer =
        || scene.consumer().order(Order::Key).dead_letters(DeadLetters::default().hold_keys()).grace(ms(500));
    let calls_of = |key: u32| -> Vec<u32> {
        scene.history.calls().iter().map(|call| number(&call.message.payload)).filter(|n| n % 10 == key).collect()
    };
    scene.publish(numbered(0..50, 10)).await;
    let running = scene.start(consumer(), async |message: Message| match number(message.payload()) {
        11 | 12 => Err(Failure::reject("bad")),
        _ => Ok(()),
    });
    running.until("two keys are held", |status| (status.stats.succeeded, status.stats.dead_lettered) == (42, 2)).await;
    running.stop().await;

    scene.publish(numbered(50..70, 10)).await;
    let running = scene.start(consumer(), async |message: Message| match number(message.payload()) {
        12 => std::future::pending().await,
        _ => Ok(()),
    });
    running.until("the other keys flow", |status| status.stats.succeeded >= 16 && status.stats.held_keys == 2).await;
    assert_eq!((calls_of(1), calls_of(2)), (vec![1, 11], vec![2, 12]));
    running.control.release("key-1", Release::Skip);
    running.control.release("key-2", Release::Retry);
    running.until("both are released", |status| (status.stats.succeeded, status.stats.running) == (21, 1)).await;
    running.stop().await;

    // The stop cut the new call off, and its release must not be forgotten.
    let running = scene.start(consumer(), async |_| Ok(()));
    scene.until_successes(69).await;
    running.stop().await;
    scene.flush().await;
    assert_eq!(calls_of(1)[..7], [1, 11, 21, 31, 41, 51, 61]);
    assert_eq!(calls_of(2)[..9], [2, 12, 12, 12, 22, 32, 42, 52, 62]);
    let evidence = scene.evidence().await;
    guarantees::clean_handover(&evidence).unwrap();
    assert_eq!(evidence.calls.len(), 72 + 32);
    assert_eq!(reasons(evidence.dead_letters), [(11, Reason::Rejected), (12, Reason::Rejected)].into());
}

async fn a_batch_is_split_until_its_poison_goes_to_the_fallback_alone<B: RealBroker>() {
    let scene = Scene::<B>::new().await;
    scene.publish(numbered(0..300, 100)).await;
    let history = scene.history.clone();
    let batches =
        Handler::batch(decode::json::<u32>, Batch::new(20, ms(50)), move |batch: Vec<Message<u32>>| async move {
            let fails = batch.iter().any(|message| **message == 42);
            batch.iter().for_each(|message| drop(history.begin(message).end(fail_if(fails))));
            fail_if(fails)
        });
    let fallback = Fallback::new(scene.recorded(async |_| Ok(())));
    let running = Running::start(scene.consumer().fallback(fallback).handler(batches));
    running.until("all is settled", |status| (status.stats.succeeded, status.stats.degraded) == (299, 1)).await;
    running.stop().await;
    scene.flush().await;

    let evidence = scene.evidence().await;
    assert_eq!(evidence.dead_letters, []);
    assert!(evidence.calls.iter().any(|call| !call.succeeded && call.message.payload != b"42"), "it had no neighbours");
    guarantees::no_loss(&evidence).unwrap();
    guarantees::clean_handover(&evidence).unwrap();
    if B::KEEPS_ORDER {
        guarantees::key_order(&evidence).unwrap();
    }
}
