//! Fallbacks, the hook and dead letters.

use steadfast::testing::TestMessage;

use crate::rig::{Call, Rig, status};

fn cause(call: &Call) -> [Option<&str>; 3] {
    ["steadfast-reason", "steadfast-attempts", "steadfast-error"].map(|name| call.header(name))
}

#[tokio::test]
async fn fallbacks_are_tried_in_order_and_told_the_cause() {
    let config = r#"
        http.url = "MOCK/main"
        retry = { attempts = 2, delay = "1ms" }
        downstream = "payments"
        fallbacks = [{ http.url = "MOCK/first" }, { http.url = "MOCK/second" }, { http.url = "MOCK/third" }]
        [downstreams.payments]
        concurrency = 3
        timeout = "47s"
        breaker.mode = "disabled""#;
    let answer = |call: &Call| if call.line == "POST /second" { status(204) } else { (500, "é\r\nx: 5%".into()) };
    let rig = Rig::start(config, [TestMessage::new("a")], answer).await;
    rig.drained().await;
    let calls = ["main", "first", "second", "third"].map(|to| rig.calls(&format!("POST /{to}")));
    assert_eq!(calls.each_ref().map(Vec::len), [2, 1, 1, 0]);
    let error = "HTTP 500 Internal Server Error: %C3%A9 x: 5%25";
    assert_eq!(cause(&calls[2][0]), ["exhausted", "2", error].map(Some));
    rig.status_becomes("/consumers/billing/stats/degraded", 1).await;
    let own = rig.status("/downstreams/billing.fallback-2").await;
    assert_eq!((&own["concurrency"], &own["timeout"]), (&3.into(), &"47s".into()));
}

#[tokio::test]
async fn an_open_breaker_is_ready_only_while_a_fallback_carries_on() {
    let config = r#"
        http.url = "MOCK/main"
        fallbacks = [{ http.url = "MOCK/last-resort" }, { http.url = "MOCK/spare", while_open = true }]"#;
    let rig = Rig::start(config, [], |_| status(204)).await;
    let force_open = async |name| rig.json(&format!("PATCH /downstreams/{name}"), r#"{"mode": "forced_open"}"#).await;
    force_open("billing").await;
    rig.broker.publish(TestMessage::new("a"));
    rig.drained().await;
    assert_eq!(cause(&rig.calls("POST /spare")[0]), [Some("breaker_open"), None, None]);
    let why = "because the breaker of downstream billing is open";
    rig.readiness_becomes(200, &format!("ready\nbilling: degraded, {why}; a fallback carries on\n")).await;
    force_open("billing.fallback-2").await;
    rig.readiness_becomes(503, &format!("billing: paused, {why}\n")).await;
    rig.json("PATCH /downstreams/billing", r#"{"mode": "normal"}"#).await;
    rig.readiness_becomes(200, "ready\n").await;
}

#[tokio::test]
async fn the_hook_hears_of_a_dead_letter_and_cannot_keep_it_from_its_destination() {
    let config = r#"
        http.url = "MOCK/main"
        dead_letters = { by_reason = { rejected = "refused" }, hook = "MOCK/hook" }"#;
    let answer = |call: &Call| if call.line == "POST /hook" { status(429) } else { (422, "no such sku".into()) };
    let rig = Rig::start(config, [TestMessage::new("a").key("k")], answer).await;
    rig.drained().await;
    let (heard, letters) = (rig.calls("POST /hook"), rig.broker.dead_letters());
    assert_eq!((heard.len(), &*heard[0].body, heard[0].header("steadfast-key")), (1, "a", Some("k")));
    assert_eq!(cause(&heard[0]), ["rejected", "1", &letters[0].error].map(Some));
    assert_eq!(letters[0].destination.as_deref(), Some("refused"));
}
