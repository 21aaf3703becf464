//! The shapes that a handler can take.

use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use steadfast::adapter::Reason;
use steadfast::testing::{DeadLetter, MemoryBroker, TestMessage};
use steadfast::{Consumer, Failure, Message, Runner};

use crate::rig::*;

async fn dead_letter(payload: &str, handle: impl FnOnce(Consumer<MemoryBroker>) -> Runner) -> DeadLetter {
    let rig = Rig::new(Mode::Keyed);
    rig.publish(TestMessage::new(payload));
    handle(rig.consumer().retry(hasty())).run_until(rig.broker.drained()).await.unwrap();
    rig.broker.dead_letters().remove(0)
}

#[tokio::test(start_paused = true)]
async fn the_question_mark_retries_a_std_error() {
    async fn parse(message: Message) -> Handled {
        std::str::from_utf8(message.payload())?.parse::<u32>()?;
        Ok(())
    }
    let letter = dead_letter("x", |consumer| consumer.raw(parse)).await;
    assert_eq!((letter.attempts, letter.error.as_str()), (3, "invalid digit found in string"));
}

#[tokio::test(start_paused = true)]
async fn the_question_mark_retries_an_anyhow_error_and_keeps_its_causes() {
    async fn parse(message: Message<String>) -> Handled {
        message.parse::<u32>().context("reading the total")?;
        Ok(())
    }
    let letter = dead_letter(r#""x""#, |consumer| consumer.json(parse)).await;
    assert_eq!((letter.attempts, letter.error.as_str()), (3, "reading the total: invalid digit found in string"));
}

#[tokio::test(start_paused = true)]
async fn a_payload_that_does_not_decode_is_dead_lettered_without_a_call() {
    let letter = dead_letter("{", |consumer| consumer.json(|_: Message<u32>| async { panic_quietly() })).await;
    assert_eq!((letter.reason, letter.attempts), (Reason::Malformed, 1));
}

#[tokio::test(start_paused = true)]
async fn error_text_is_cut_to_one_short_line() {
    let handler = |_| async { Err(Failure::reject("é\n".repeat(100_000))) };
    let letter = dead_letter("x", |consumer| consumer.raw(handler)).await;
    assert!((1000..=1024).contains(&letter.error.len()) && !letter.error.contains('\n'));
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_panics_before_it_returns_its_future_is_contained() {
    let letter = dead_letter("x", |consumer| consumer.raw(|_| std::future::ready(panic_quietly()))).await;
    assert_eq!((letter.reason, letter.error.as_str()), (Reason::Panic, "panicked: boom"));
}

#[tokio::test(start_paused = true)]
async fn async_move_closures_keep_their_state() {
    let (rig, totals) = (Rig::new(Mode::Partitioned), Arc::new(Mutex::new(Vec::new())));
    let state = Arc::clone(&totals);
    rig.publish(TestMessage::new("1"));
    let runner = rig.consumer().json(move |total: Message<u32>| async move {
        state.lock().push(*total);
        Ok(())
    });
    runner.run_until(rig.broker.drained()).await.unwrap();

    let state = Arc::clone(&totals);
    ["2", "3"].into_iter().for_each(|total| rig.publish(TestMessage::new(total)));
    let runner = rig.consumer().json(async move |total: Message<u32>| {
        state.lock().push(*total);
        Ok(())
    });
    runner.run_until(rig.broker.drained()).await.unwrap();
    assert_eq!(*totals.lock(), [1, 2, 3]);
}
