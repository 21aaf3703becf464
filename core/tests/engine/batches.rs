//! Batches fill by size and time, and blame only the message that is at fault.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::testing::TestMessage;
use steadfast::testing::guarantees::{outages_are_free, poison_is_contained};
use steadfast::{Batch, Dedup, Downstream, Failure, Handler, Message, Reason, Retry, decode};
use tokio::time::{Instant, sleep};

use crate::rig::*;

type Results = Result<Vec<Handled>, Failure>;
/// When each batch began, and its size.
type Sizes = Arc<Mutex<Vec<(Duration, usize)>>>;

/// Takes up to 50 messages or 100 ms to gather, and 10 ms to run.
fn batched(rig: &Rig, judge: impl Fn(&[Message]) -> Results + Clone + Send + 'static) -> (Handler, Sizes) {
    let (rig, sizes) = (rig.clone(), Sizes::default());
    let seen = Arc::clone(&sizes);
    let handler = move |messages: Vec<Message>| async move {
        seen.lock().push((rig.began.elapsed(), messages.len()));
        let calls = Vec::from_iter(messages.iter().map(|message| rig.history.begin(message)));
        sleep(ms(10)).await;
        let results = judge(&messages)?;
        Ok(if results.len() == calls.len() {
            calls.into_iter().zip(results).map(|(call, it)| call.end(it)).collect()
        } else {
            results
        })
    };
    (Handler::batch(decode::raw, Batch::new(50, ms(100)), handler), sizes)
}

fn all_succeed(messages: &[Message]) -> Results {
    Ok(messages.iter().map(|_| Ok(())).collect())
}

#[tokio::test(start_paused = true)]
async fn a_batch_goes_when_it_is_full_or_has_waited_and_takes_one_slot() {
    for mode in MODES {
        let rig = Rig::new(mode);
        rig.burst("ok", 120);
        let (handler, sizes) = batched(&rig, all_succeed);
        let consumer = rig.consumer().downstream(Downstream::new("db").concurrency(1));
        rig.finish(Running::new(consumer.handler(handler)), secs(1)).await;
        let sizes = Vec::from_iter(sizes.lock().iter().map(|(at, size)| (at.as_millis() / 10, *size)));
        assert_eq!(sizes, [(0, 50), (1, 50), (10, 20)]);
    }
}

#[tokio::test(start_paused = true)]
async fn few_keys_keep_their_order_and_wait_only_once() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst_over_keys("ok", 300, 3);
    let (handler, sizes) = batched(&rig, all_succeed);
    rig.finish(Running::new(rig.consumer().handler(handler)), ms(1300)).await;
    assert!(sizes.lock().iter().all(|&(_, size)| size == 3));
}

#[tokio::test(start_paused = true)]
async fn each_message_can_have_its_own_result() {
    for mode in MODES {
        let rig = Rig::new(mode);
        ["ok", "bad", "ok"]
            .into_iter()
            .for_each(|name| rig.burst_over_keys(name, if name == "bad" { 3 } else { 100 }, 40));
        let each = |messages: &[Message]| {
            Ok(messages.iter().map(|it| if named("bad")(it) { error() } else { Ok(()) }).collect())
        };
        let running = Running::new(rig.consumer().retry(hasty()).handler(batched(&rig, each).0));
        poison_is_contained(&rig.finish(running, secs(60)).await, is_bad).unwrap();
        assert_eq!(rig.starts_of("ok").len(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_fails_whole_is_split_and_its_other_messages_spend_nothing() {
    type Whole = fn() -> Results;
    let wholes: [(Whole, Reason); 4] = [
        (|| Err(Failure::retry("500")), Reason::Exhausted),
        (|| Err(Failure::reject("no")), Reason::Rejected),
        (|| panic_quietly().map(|()| Vec::new()), Reason::Panic),
        (|| Ok(Vec::new()), Reason::Exhausted),
    ];
    for mode in MODES {
        for (whole, reason) in wholes {
            let rig = Rig::new(mode);
            rig.burst_over_keys("ok", 130, 100);
            rig.burst_over_keys("bad", 1, 100);
            rig.burst_over_keys("ok", 369, 100);
            let (handler, sizes) =
                batched(&rig, move |all| if all.iter().any(named("bad")) { whole() } else { all_succeed(all) });
            let evidence = rig.finish(Running::new(rig.consumer().retry(hasty()).handler(handler)), secs(10)).await;
            poison_is_contained(&evidence, is_bad).unwrap();
            assert_eq!(evidence.dead_letters[0].reason, reason);
            assert!(evidence.calls.iter().all(|call| call.attempt == 1 || is_bad(&call.message)));
            assert!(sizes.lock().len() <= 32, "{:?}", sizes.lock());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_costs_batches_nothing_and_is_probed_with_one_message() {
    for mode in MODES {
        for backlog in [10, 10_000] {
            let rig = Rig::new(mode);
            rig.burst("ok", backlog);
            let ends = rig.began + secs(300);
            let (handler, sizes) = batched(&rig, move |all| {
                if Instant::now() <= ends + ms(10) { Err(Failure::retry("500")) } else { all_succeed(all) }
            });
            let evidence = rig.finish(Running::new(rig.consumer().retry(hasty()).handler(handler)), secs(330)).await;
            outages_are_free(&evidence, rig.began..ends + ms(1), 2 * 64 * 50).unwrap();
            assert!(sizes.lock().iter().all(|&(at, size)| size == 1 || !(secs(2)..secs(300)).contains(&at)));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn duplicates_and_malformed_payloads_are_left_out_of_the_batch() {
    let rig = Rig::new(Mode::Queue);
    for (payload, id) in [("1", "a"), ("x", "b"), ("2", "a"), ("3", "c")] {
        rig.publish(TestMessage::new(payload).header("id", id));
    }
    let seen = Arc::new(Mutex::new(Vec::new()));
    let sees = Arc::clone(&seen);
    let handler = Handler::batch(decode::json, Batch::default(), async move |numbers: Vec<Message<u8>>| {
        sees.lock().push(Vec::from_iter(numbers.into_iter().map(Message::into_body)));
        Ok(())
    });
    let stats =
        rig.consumer().dedup(Dedup::header("id")).handler(handler).run_until(rig.broker.drained()).await.unwrap();
    assert_eq!((seen.lock().clone(), stats.duplicates), (vec![vec![1, 3]], 1));
    assert_eq!(rig.broker.dead_letters()[0].reason, Reason::Malformed);
}

/// Gives each message of a batch its own result.
fn each_of_a_batch<F, Fut>(rig: &Rig, judge: F) -> Handler
where
    F: FnOnce(Message) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Handled> + Send,
{
    let history = rig.history.clone();
    Handler::batch(decode::raw, Batch::default(), move |messages: Vec<Message>| async move {
        let calls = messages.into_iter().map(|message| {
            let (call, judge) = (history.begin(&message), judge.clone());
            async move { call.end(judge(message).await) }
        });
        Ok(futures_util::future::join_all(calls).await)
    })
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_free_for_batches_with_a_result_for_each_message() {
    let mut dead = Vec::new();
    for (mode, count, keys) in [(Mode::Keyed, 10_000, 100), (Mode::Unordered, 400, 400), (Mode::Queue, 400, 400)] {
        let rig = Rig::new(mode);
        rig.burst_over_keys("ok", count, keys);
        let outage = rig.began..rig.began + secs(3600);
        let handler = each_of_a_batch(&rig, move |_| down_during(outage, error));
        dead.push(rig.finish(Running::new(rig.consumer().handler(handler)), secs(4000)).await.dead_letters.len());
    }
    assert_eq!(dead, [0; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_message_that_hangs_its_batch_does_not_expire_the_others() {
    let rig = Rig::new(Mode::Keyed);
    rig.burst("bad", 1);
    rig.burst("ok", 99);
    let handler = Handler::batch(decode::raw, Batch::default(), async |messages: Vec<Message>| {
        if messages.iter().any(named("bad")) { std::future::pending().await } else { succeed_after(ms(10)).await }
    });
    let _running = Running::new(rig.consumer().retry(Retry::default().max_age(secs(60))).handler(handler));
    assert!(rig.drains_within(secs(600)).await);
    assert_eq!(rig.broker.dead_letters().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn batches_too_small_to_vote_still_show_an_outage() {
    let rig = Rig::new(Mode::Unordered);
    rig.burst("ok", 30);
    let history = rig.history.clone();
    let ends = rig.began + secs(600);
    let handler = Handler::batch(decode::raw, Batch::new(3, ms(10)), async move |messages: Vec<Message>| {
        let result = || if Instant::now() < ends { error() } else { Ok(()) };
        Ok(Vec::from_iter(messages.iter().map(|message| history.begin(message).end(result()))))
    });
    let running = Running::new(rig.consumer().retry(hasty().attempts(1)).handler(handler));
    assert_eq!(rig.finish(running, secs(620)).await.dead_letters, []);
}
