//! What a request says of its call, and what a status does to it.

use std::time::{Duration, SystemTime};

use humantime_serde::re::humantime::parse_rfc3339;
use steadfast::testing::TestMessage;

use crate::rig::{Call, Rig, status};

fn as_its_payload_says(call: &Call) -> (u16, String) {
    status(call.body.parse().unwrap())
}

#[tokio::test]
async fn the_file_gives_statuses_other_meanings() {
    let config = r#"
        http = { url = "MOCK/", success = [410], reject = [404], retry = [409, 202], malformed = [415] }
        retry = { attempts = 2, schedule = "fixed", delay = "1ms", jitter = "full" }
        downstream = "payments"
        [downstreams.payments]
        breaker.mode = "disabled""#;
    let messages = ["200", "202", "404", "409", "410", "415", "422"].map(TestMessage::new);
    let rig = Rig::start(config, messages, as_its_payload_says).await;
    rig.drained().await;
    let expected = ["202 exhausted 2", "404 rejected 1", "409 exhausted 2", "415 malformed 1", "422 rejected 1"];
    assert_eq!(rig.dead_letters(), expected);
    assert!(rig.broker.dead_letters().iter().all(|letter| !letter.error.contains("http.url")));
}

#[tokio::test]
async fn one_answer_that_is_listed_as_unavailable_opens_the_breaker() {
    let config = r#"http = { url = "MOCK/", unavailable = [500] }"#;
    let rig = Rig::start(config, [TestMessage::new("500")], as_its_payload_says).await;
    rig.readiness_becomes(503, "billing: paused, because the breaker of downstream billing is open\n").await;
}

#[tokio::test]
async fn a_429_slows_every_call_unless_it_is_listed_as_retry_after() {
    for (statuses, slows_all) in [("", true), (", slow_down = [503]", true), (", retry_after = [429]", false)] {
        let first = TestMessage::new(if statuses.contains("503") { "503" } else { "429" });
        let rig = Rig::start(&format!("http = {{ url = \"MOCK/\"{statuses} }}"), [first], as_its_payload_says).await;
        // The message is put off again and again, so the downstream is throttled nearly all the time, or never.
        crate::rig::eventually("the message is put off", async || {
            let status = rig.status("").await;
            let is_throttled = !status["downstreams"]["billing"]["throttled_until"].is_null();
            assert!(slows_all || !is_throttled);
            status["consumers"]["billing"]["stats"]["deferred"] != 0 && is_throttled == slows_all
        })
        .await;
        assert_eq!(rig.status("/consumers/billing/stats/failed").await, 0);
    }
}

#[tokio::test]
async fn a_request_tells_its_deadline_in_both_forms() {
    let (timeout, before) = (Duration::from_secs(600), SystemTime::now());
    let config = "http.url = \"MOCK/\"\ndownstream = \"slow\"\n[downstreams.slow]\ntimeout = \"10m\"";
    let rig = Rig::start(config, [TestMessage::new("204")], as_its_payload_says).await;
    rig.drained().await;
    let (call, slack) = (&rig.calls("POST /")[0], before.elapsed().unwrap() + Duration::from_secs(1));
    let left = Duration::from_millis(call.header("steadfast-timeout-ms").unwrap().parse().unwrap());
    let deadline = parse_rfc3339(call.header("steadfast-deadline").unwrap()).unwrap();
    assert!((timeout - slack..=timeout).contains(&left), "{left:?}");
    assert!((before + timeout - slack..before + timeout + slack).contains(&deadline), "{call:?}");
    assert_eq!((call.header("steadfast-attempt"), call.header("steadfast-reason")), (Some("1"), None));
}
