//! Steering a running service.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::json;
use steadfast::testing::TestMessage;

use crate::rig::{Call, Rig, eventually, status};

#[tokio::test]
async fn every_downstream_in_use_is_listed_and_can_be_changed() {
    let config = r#"
        http.url = "MOCK/?token=hunter2"
        [[consumers.billing.routes]]
        name = "refunds"
        when.key = "refund"
        http.url = "MOCK/refunds"
        fallbacks = [{ http.url = "MOCK/" }, { http.url = "MOCK/", downstream = "a/b é" }]
        [downstreams]
        unused = {}
        "a/b é" = { health_check = "MOCK/?token=hunter2" }"#;
    let rig = Rig::start(config, [], |_| status(204)).await;
    let listed = rig.status("/downstreams").await;
    let names: Vec<_> = listed.as_object().unwrap().keys().collect();
    assert_eq!(names, ["a/b é", "billing", "billing.refunds", "billing.refunds.fallback-1"]);
    assert!(!rig.status("").await.to_string().contains("hunter2"));

    let limits = async |change| {
        let status = rig.json("PATCH /downstreams/a%2Fb%20%C3%A9", change).await;
        json!(["concurrency", "rate", "timeout"].map(|field| &status[field]))
    };
    assert_eq!(limits(r#"{"concurrency": 2, "rate": 5, "timeout": "3s"}"#).await, json!([2, 5.0, "3s"]));
    assert_eq!(limits(r#"{"concurrency": 4}"#).await, json!([4, 5.0, "3s"]));
    assert_eq!(limits(r#"{"rate": null}"#).await, json!([4, null, "3s"]));

    rig.json("PATCH /downstreams/billing.refunds", r#"{"mode": "forced_open"}"#).await;
    ["refund", "order"].into_iter().for_each(|it| rig.broker.publish(TestMessage::new(it).key(it)));
    rig.status_becomes("/consumers/billing/routes/1/succeeded", 1).await;
    assert_eq!(rig.calls("POST /refunds").len(), 0);
    rig.json("PATCH /downstreams/billing.refunds", r#"{"mode": "normal"}"#).await;
    rig.drained().await;
}

#[tokio::test]
async fn a_bad_request_is_explained_and_changes_nothing() {
    const CHANGE: &str = "PATCH /downstreams/billing";
    const RELEASE: &str = "POST /consumers/billing/held-keys/release";
    let rig = Rig::start(r#"http.url = "MOCK/""#, [], |_| status(204)).await;
    let before = rig.status("/downstreams").await;
    for (line, body, code, remedy) in [
        (CHANGE, r#"{"concurrency": 2, "mode": "forced_open", "timeout": "0s"}"#, 400, "from 1ms"),
        (CHANGE, r#"{"concurrency": 0}"#, 400, "from 1"),
        (CHANGE, r#"{"concurrency": null}"#, 400, "concurrency"),
        (CHANGE, r#"{"rate": -1}"#, 400, "from 0.0001"),
        (CHANGE, r#"{"concurency": 2}"#, 400, "`concurrency`"),
        (CHANGE, r#"{"mode": "open"}"#, 400, "`forced_open`"),
        (CHANGE, r#"{"concurrency": 2} x"#, 400, "trailing"),
        (CHANGE, "[2]", 400, "JSON object"),
        (CHANGE, "{}", 400, "nothing to change"),
        ("PATCH /downstreams/other", r#"{"rate": 1}"#, 404, "/status"),
        ("GET /consumers/other/held-keys", "", 404, "/status"),
        ("PUT /consumers/billing/tenants", r#"{"rate": 1}"#, 400, "give both"),
        ("PUT /consumers/billing/tenants", r#"{"rate": 1, "concurrency": null}"#, 400, "is not set"),
        (RELEASE, r#"{"key": "k"}"#, 400, "`action`"),
        (RELEASE, r#"{"action": "skip"}"#, 400, "either"),
        (RELEASE, r#"{"key": "k", "key_base64": "aw==", "action": "skip"}"#, 400, "either"),
        (RELEASE, r#"{"key_base64": "!", "action": "skip"}"#, 400, "not base64"),
        (RELEASE, r#"{"key": "k", "action": "skip"}"#, 404, "does not hold"),
    ] {
        let (status, answer) = rig.ask(line, body).await;
        assert!(status == code && answer.contains(remedy), "{line} {body}: {status} {answer}");
    }
    assert_eq!(rig.status("/downstreams").await, before);
}

#[tokio::test]
async fn the_tenants_limits_hold_each_apart_and_can_be_lifted() {
    let config = "http.url = \"MOCK/\"\ntenants = { header = \"shop\", rate = 0.001 }";
    let messages = ["a", "a", "a", "b"].map(|shop| TestMessage::new(shop).header("shop", shop));
    let rig = Rig::start(config, messages, |_| status(204)).await;
    eventually("the last tenant has run", async || rig.bodies("POST /").contains(&"b".to_owned())).await;
    assert!(rig.calls("POST /").len() <= 2);
    rig.json("PUT /consumers/billing/tenants", r#"{"concurrency": 1, "rate": null}"#).await;
    rig.drained().await;
}

#[tokio::test]
async fn held_keys_are_listed_as_text_and_released_by_retry_or_skip() {
    const HOSTILE: &str = "é\"\u{1b}[2J\u{9b}\u{202e}";
    let is_mended = Arc::new(AtomicBool::new(false));
    let seen_mended = is_mended.clone();
    let answer =
        move |call: &Call| status(if call.body.starts_with("charge") && !seen_mended.load(SeqCst) { 422 } else { 204 });
    let messages = [("charge 1", &b"\xff\0"[..]), ("charge 2", HOSTILE.as_bytes())].into_iter();
    let messages =
        messages.flat_map(|(it, key)| [it, &it.replace("charge", "refund")].map(|it| TestMessage::new(it).key(key)));
    let config = "http.url = \"MOCK/\"\ndead_letters.hold_keys = true";
    let rig = Rig::start(config, messages, answer).await;
    rig.status_becomes("/consumers/billing/stats/held_keys", 2).await;

    let (_, shown) = rig.ask("GET /consumers/billing/held-keys", "").await;
    assert!(shown.contains('é') && !shown.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{shown:?}");
    let listed = rig.json("GET /consumers/billing/held-keys", "").await;
    let held = listed["held"].as_array().unwrap();
    assert!(held.contains(&json!({ "key": null, "key_base64": "/wA=", "origin": "memory/0@0" })), "{listed}");
    assert!(listed["total"] == 2 && held.iter().any(|it| it["key"] == HOSTILE), "{listed}");

    is_mended.store(true, SeqCst);
    let release = async |body: String| rig.json("POST /consumers/billing/held-keys/release", &body).await;
    assert_eq!(release(json!({ "key_base64": "/wA=", "action": "retry" }).to_string()).await, json!({ "released": 1 }));
    rig.status_becomes("/consumers/billing/stats/succeeded", 2).await;
    release(json!({ "key": HOSTILE, "action": "skip" }).to_string()).await;
    rig.drained().await;
    assert_eq!(rig.bodies("POST /")[2..], ["charge 1", "refund 1", "refund 2"]);
}
