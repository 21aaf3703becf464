//! The contract for batches.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use serde_json::{Value, json};
use steadfast::testing::TestMessage;

use crate::rig::{Call, Rig, sorted, status};

/// Every message is in hand before the first call, and is dead-lettered at its first failure.
fn config(statuses: &str, batch: &str) -> String {
    format!(
        r#"
        http = {{ url = "MOCK/"{statuses} }}
        batch = {{ wait = "20ms"{batch} }}
        retry.attempts = 1
        downstream = "payments"
        [downstreams.payments]
        breaker.mode = "disabled""#
    )
}

fn payloads(call: &Call) -> Vec<String> {
    let decode = |item: &Value| BASE64_STANDARD.decode(item["payload_base64"].as_str().unwrap()).unwrap();
    let items: Vec<Value> = serde_json::from_str(&call.body).unwrap();
    items.iter().map(|item| String::from_utf8(decode(item)).unwrap()).collect()
}

#[tokio::test]
async fn a_batch_carries_any_bytes_with_their_keys_headers_and_origins() {
    let binary = TestMessage::new(*b"\xff\0\"").key(*b"\xfe").header("trace", *b"\x80").header("a\"b", "é\n");
    let rig = Rig::start(&config("", ""), [binary, TestMessage::tombstone("k")], |_| (200, "OK".into())).await;
    rig.drained().await;
    let call = &rig.calls("POST /")[0];
    let headers = json!([
        { "name": "trace", "value": null, "value_base64": "gA==" },
        { "name": "a\"b", "value": "é\n", "value_base64": "w6kK" },
    ]);
    let expected = json!([
        { "payload_base64": "/wAi", "tombstone": false, "key": null, "key_base64": "/g==", "headers": headers,
          "origin": "memory", "partition": 0, "offset": 0, "attempt": 1 },
        { "payload_base64": null, "tombstone": true, "key": "k", "key_base64": "aw==", "headers": [],
          "origin": "memory", "partition": 0, "offset": 1, "attempt": 1 },
    ]);
    assert_eq!(serde_json::from_str::<Value>(&call.body).unwrap(), expected);
    assert_eq!(["content-type", "steadfast-batch-size"].map(|it| call.header(it)), ["application/json", "2"].map(Some));
    assert!(call.header("steadfast-deadline").is_some() && rig.dead_letters().is_empty());
}

#[tokio::test]
async fn each_message_gets_its_own_result_even_if_the_service_forgets_the_207() {
    for whole in [207, 200] {
        let results = r#" [{"status": 204, "id": 7}, {"status": 422, "error": "no\nsku"}, {"status": 500, "error": {}},
                           {"status": 0}, {"status": 409}, {"status": 429, "retry_after": 600}]"#;
        let messages = ["a", "b", "c", "d", "e", "f"].map(TestMessage::new);
        let rig = Rig::start(&config(", success = [409]", ""), messages, move |_| (whole, results.into())).await;
        rig.status_becomes("/consumers/billing/stats/succeeded", 2).await;
        rig.status_becomes("/consumers/billing/stats/dead_lettered", 3).await;
        assert_eq!(rig.dead_letters(), ["b rejected 1", "c exhausted 1", "d exhausted 1"]);
        assert!(rig.broker.dead_letters().iter().any(|letter| letter.error.ends_with(": no sku")));
        let until = rig.status("/downstreams/payments/throttled_until").await;
        let until = humantime_serde::re::humantime::parse_rfc3339(until.as_str().unwrap()).unwrap();
        assert!(until.duration_since(std::time::SystemTime::now()).unwrap().as_secs() > 500);
    }
}

#[tokio::test]
async fn an_answer_that_cannot_be_read_is_never_a_success() {
    let endless = format!(r#"[{{"status": 200, "error": "{}"}}]"#, "x".repeat(2 << 20));
    let cases = [
        (207, ""),
        (207, "null"),
        (207, r#"{"status": 200}"#),
        (207, "[]"),
        (207, "[{}]"),
        (207, r#"[{"status": "200"}]"#),
        (207, r#"[{"status": 200}"#),
        (207, r#"[{"status": 200}, {"status": 200}]"#),
        (200, r#"["ok"]"#),
        (207, &endless),
    ];
    // Side by side, since a last attempt waits some seconds for its verdict.
    join_all(cases.map(async |(whole, body)| {
        let answer = (whole, body.to_owned());
        let rig = Rig::start(&config("", ", size = 1"), [TestMessage::new("a")], move |_| answer.clone()).await;
        rig.drained().await;
        assert_eq!(rig.dead_letters(), ["a exhausted 1"], "{whole} {body:.50}");
        assert!(rig.broker.dead_letters()[0].error.contains("207 with a JSON array"));
    }))
    .await;
}

#[tokio::test]
async fn a_status_that_may_be_about_one_message_halves_the_batch_until_it_is_alone() {
    for (whole, letters) in [(422, &["odd rejected 1"][..]), (500, &["odd exhausted 1"]), (409, &[])] {
        let is_odd = |call: &Call| payloads(call).contains(&"odd".to_owned());
        let messages = ["a", "b", "odd", "c"].map(TestMessage::new);
        let answer = move |call: &Call| status(if is_odd(call) { whole } else { 204 });
        let rig = Rig::start(&config(", success = [409]", ""), messages, answer).await;
        rig.drained().await;
        let calls = rig.calls("POST /");
        assert_eq!(payloads(&calls[0]).len(), 4);
        assert_eq!(sorted(calls.iter().filter(|call| !is_odd(call)).flat_map(payloads)), ["a", "b", "c"], "{whole}");
        assert_eq!(rig.dead_letters(), letters);
    }
}

#[tokio::test]
async fn only_a_message_alone_makes_a_request_over_the_bound() {
    let messages = [400, 400, 400, 400, 400, 400, 400, 5000].map(|size| TestMessage::new("x".repeat(size)));
    let rig = Rig::start(&config("", r#", max_bytes = "2KiB""#), messages, |_| status(204)).await;
    rig.drained().await;
    let sizes: Vec<_> = rig.calls("POST /").iter().map(|call| (payloads(call).len(), call.body.len())).collect();
    assert!(sizes.iter().all(|&(messages, bytes)| messages == 1 || bytes <= 2048), "{sizes:?}");
    assert_eq!((sizes.iter().map(|size| size.0).sum::<usize>(), rig.dead_letters().len()), (8, 0));
}

#[tokio::test]
async fn a_fallback_can_take_batches_with_the_cause_of_each() {
    let fallback = r#"fallbacks = [{ http.url = "MOCK/spare", batch.wait = "1ms" }]"#;
    let answer = |call: &Call| status(if call.line == "POST /spare" { 204 } else { 500 });
    let rig = Rig::start(&format!("{fallback}{}", config("", "")), [TestMessage::new("a")], answer).await;
    rig.drained().await;
    let items: Value = serde_json::from_str(&rig.bodies("POST /spare")[0]).unwrap();
    let cause = ["reason", "attempts", "error"].map(|field| items[0][field].clone());
    assert_eq!(cause, [json!("exhausted"), json!(1), json!("HTTP 500 Internal Server Error")]);
}
