//! Each checker accepts a good run, and rejects one that breaks its guarantee.

use steadfast::adapter::Reason;
use steadfast::testing::guarantees::*;
use steadfast::testing::{Call, DeadLetter, TestMessage};
use steadfast::{Buffer, Stats};
use tokio::time::Instant;

use crate::rig::{ms, secs};

fn message(name: &str) -> TestMessage {
    TestMessage::new(name).key("key").header("id", name)
}

/// Messages 1, 2 and 3 of one key. In `calls`, "2" is a success and "2!" a failure; each takes the first half of its
/// second.
fn story(calls: &str, dead: &str) -> Evidence {
    let began = Instant::now();
    let call = |(word, second): (&str, u64)| Call {
        message: message(word.trim_end_matches('!')),
        attempt: 1,
        started: began + secs(second),
        ended: Some(began + secs(second) + ms(500)),
        succeeded: !word.ends_with('!'),
    };
    let letter = |name| DeadLetter {
        destination: None,
        message: message(name),
        reason: Reason::Exhausted,
        attempts: 1,
        error: String::new(),
    };
    Evidence {
        published: ["1", "2", "3"].map(message).into(),
        calls: calls.split_whitespace().zip(0..).map(call).collect(),
        dead_letters: dead.split_whitespace().map(letter).collect(),
    }
}

#[track_caller]
fn rejects(result: Result<(), Violation>, why: &str) {
    let violation = result.unwrap_err().to_string();
    assert!(violation.contains(why), "{violation}");
}

#[test]
fn no_loss_rejects_a_message_that_neither_succeeded_nor_was_kept() {
    no_loss(&story("1 2! 3", "2")).unwrap();
    rejects(no_loss(&story("1 2! 3", "")), "2 neither");
    rejects(no_loss(&story("1 2", "")), "3 neither");
}

#[test]
fn key_order_rejects_overtaking_overlap_and_a_partial_replay() {
    key_order(&story("1 2 3 2 3", "")).unwrap();
    key_order(&story("1! 1 2! 3", "2")).unwrap();
    rejects(key_order(&story("1 3 2", "")), "3 ran before");
    rejects(key_order(&story("1! 2 1 2 3", "")), "2 ran before");
    rejects(key_order(&story("1 2 3 2", "")), "did not end");
    let mut overlap = story("1 2 3", "");
    overlap.calls[0].ended = overlap.calls[1].ended;
    rejects(key_order(&overlap), "while its key was running");
}

#[test]
fn key_order_rejects_a_message_that_was_dead_lettered_only_after_it_was_overtaken() {
    key_order(&story("1! 1! 2 3", "1")).unwrap();
    rejects(key_order(&story("1! 2 3 1!", "1")), "did not end");
}

#[test]
fn outages_are_free_rejects_dead_letters_floods_and_spent_attempts() {
    let mut evidence = story("1! 1! 1 2 3", "");
    let outage = evidence.calls[0].started..evidence.calls[2].started;
    outages_are_free(&evidence, outage.clone(), 2).unwrap();
    rejects(outages_are_free(&evidence, outage.clone(), 1), "2 calls");
    rejects(outages_are_free(&story("1! 2 3", "1"), outage.clone(), 9), "dead-lettered");
    evidence.calls[2].attempt = 2;
    rejects(outages_are_free(&evidence, outage, 2), "attempt 2");
}

#[test]
fn poison_is_contained_rejects_a_survivor_and_a_blamed_neighbour() {
    let is_poison = |message: &TestMessage| message.payload == b"2";
    poison_is_contained(&story("1 2! 3", "2"), is_poison).unwrap();
    rejects(poison_is_contained(&story("1 2! 3", ""), is_poison), "2 never reached");
    rejects(poison_is_contained(&story("1 2! 3!", "2 3"), is_poison), "3 was healthy");
}

#[test]
fn on_time_rejects_an_early_retry_and_a_late_one() {
    let evidence = story("1! 1 2 3", "");
    on_time(&evidence, |_| ms(500)..ms(500)).unwrap();
    on_time(&evidence, |_| ms(450)..ms(450)).unwrap();
    rejects(on_time(&evidence, |_| ms(501)..ms(600)), "before");
    rejects(on_time(&evidence, |_| ms(400)..ms(449)), "past");
}

#[test]
fn clean_handover_rejects_repeats_and_unearned_charges() {
    let mut evidence = story("1! 1 2 3", "");
    evidence.calls[1].attempt = 2;
    clean_handover(&evidence).unwrap();
    evidence.calls[1].attempt = 3;
    rejects(clean_handover(&evidence), "charged");
    rejects(clean_handover(&story("1 2 3 3", "")), "3 ran again");
    rejects(clean_handover(&story("1 2 3! 3!", "3 3")), "twice");
}

#[test]
fn bounded_rejects_too_many_messages_or_bytes() {
    let check = |messages, bytes| {
        let mut stats = Stats::default();
        (stats.buffered, stats.buffered_bytes) = (messages, bytes);
        bounded(&[Stats::default(), stats], Buffer::default().messages(10).bytes(2000), 100)
    };
    check(10, 2100).unwrap();
    rejects(check(11, 0), "11 messages");
    rejects(check(1, 2101), "2101 bytes");
}

#[test]
fn faithful_copies_rejects_any_change_to_a_call_or_a_dead_letter() {
    faithful_copies(&story("1 2! 3", "2")).unwrap();
    let changes: [fn(&mut TestMessage); 4] = [
        |copy| copy.key = None,
        |copy| copy.payload.push(b'x'),
        |copy| copy.headers.clear(),
        |copy| copy.headers.push(("extra".into(), Vec::new())),
    ];
    for change in changes {
        let (mut called, mut dead) = (story("1 2! 3", "2"), story("1 2! 3", "2"));
        change(&mut called.calls[0].message);
        change(&mut dead.dead_letters[0].message);
        rejects(faithful_copies(&called), "differs");
        rejects(faithful_copies(&dead), "differs");
    }
}
