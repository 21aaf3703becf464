//! Which route a message takes, what a route inherits, and how its outage shows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use steadfast::testing::TestMessage;

use crate::rig::{Rig, eventually, sorted, status};

const REFUNDS: &str = r#"
    [[consumers.billing.routes]]
    name = "refunds"
    when = { headers = { type = "refund" } }
    http = { url = "MOCK/refunds" }
"#;

fn refund(payload: &str) -> TestMessage {
    TestMessage::new(payload).header("type", "refund")
}

#[tokio::test]
async fn a_message_takes_the_first_route_whose_conditions_all_hold() {
    let config = r#"
        http = { url = "MOCK/rest" }
        routes = [
          { name = "elsewhere", when = { topic = "other" }, http = { url = "MOCK/elsewhere" } },
          { name = "gone", when = { tombstone = true }, http = { url = "MOCK/gone" } },
          { name = "both", when = { headers = { type = ["x", "refund"], v = "2" } }, http = { url = "MOCK/both" } },
          { name = "vip", when = { topic = ["other", "memory"], key = "eu.vip" }, http = { url = "MOCK/vip" } },
          { name = "eu", when = { key_prefix = "eu.", tombstone = false }, http = { url = "MOCK/eu" } },
        ]"#;
    let messages = [
        TestMessage::tombstone("eu.vip"),
        refund("a").header("v", "2").key("eu.1"),
        refund("b"),
        TestMessage::new("c").key("eu.vip"),
        TestMessage::new("d").key("eu.vip2"),
        TestMessage::new("").key("us.eu."),
    ];
    let rig = Rig::start(config, messages, |_| status(204)).await;
    rig.drained().await;
    let got = ["elsewhere", "gone", "both", "vip", "eu", "rest"].map(|to| sorted(rig.bodies(&format!("POST /{to}"))));
    assert_eq!(got, [&[][..], &[""], &["a"], &["c"], &["d"], &["", "b"]]);
    assert_eq!(rig.calls("POST /gone")[0].header("steadfast-tombstone"), Some("true"));
    assert!(rig.calls("POST /rest").iter().all(|call| call.header("steadfast-tombstone").is_none()));
}

#[tokio::test]
async fn what_no_route_takes_is_dead_lettered_unless_it_is_to_be_skipped() {
    for (rule, letters) in [("", &["stray unrouted 1"][..]), (r#"unrouted = "skip""#, &[])] {
        let rig =
            Rig::start(&format!("{rule}{REFUNDS}"), [TestMessage::new("stray"), refund("a")], |_| status(204)).await;
        rig.drained().await;
        assert_eq!(rig.dead_letters(), letters);
        assert_eq!(rig.bodies("POST /refunds"), ["a"]);
    }
}

#[tokio::test]
async fn a_route_inherits_the_consumers_retry_and_downstream_unless_it_has_its_own() {
    let config = r#"
        downstream = "payments"
        retry = { delays = ["1ms", "2ms"] }
        routes = [
          { name = "heir", when.key = "heir", http.url = "MOCK/" },
          { name = "own", when.key = "own", http.url = "MOCK/", downstream = "bank", retry = { attempts = 1 } },
        ]
        [downstreams]
        payments.breaker.mode = "disabled"
        bank.breaker.mode = "disabled""#;
    let rig = Rig::start(config, ["heir", "own"].map(|it| TestMessage::new(it).key(it)), |_| status(500)).await;
    rig.drained().await;
    assert_eq!(rig.dead_letters(), ["heir exhausted 3", "own exhausted 1"]);
    assert_eq!(rig.status("/consumers/billing/routes/0/downstream").await, "payments");
    assert_eq!(rig.status("/consumers/billing/routes/1/downstream").await, "bank");
}

#[tokio::test]
async fn an_outage_pauses_one_route_which_readiness_names() {
    let answer = |call: &crate::rig::Call| status(if call.line == "POST /refunds" { 503 } else { 204 });
    let rig = Rig::start(&format!("http.url = \"MOCK/rest\"{REFUNDS}"), [refund("a")], answer).await;
    let paused = "billing: route refunds is paused, because the breaker of downstream billing.refunds is open\n";
    rig.readiness_becomes(503, paused).await;
    rig.broker.publish(TestMessage::new("b"));
    rig.status_becomes("/consumers/billing/stats/succeeded", 1).await;
    assert_eq!(rig.status("/downstreams/billing/breaker").await, "closed");
}

#[tokio::test]
async fn a_breaker_that_waits_for_a_message_to_probe_with_is_ready() {
    let config = r#"
        http.url = "MOCK/rest"
        dead_letters.hold_keys = true
        [[consumers.billing.routes]]
        name = "refunds"
        when.headers.type = "refund"
        http.url = "MOCK/refunds"
        retry = { delay = "10s", max_age = "1ms" }"#;
    let rig = Rig::start(config, [refund("a").key("k")], |_| status(503)).await;
    rig.status_becomes("/consumers/billing/routes/0/breaker", "half_open").await;
    assert_eq!(rig.status("/consumers/billing/stats/held_keys").await, 1);
    assert_eq!(rig.ask("GET /readyz", "").await, (200, "ready\n".to_owned()));
}

#[tokio::test]
async fn no_message_probes_until_the_health_check_passes() {
    let config = r#"
        http.url = "MOCK/orders"
        downstream = "payments"
        retry.delay = "10ms"
        [downstreams.payments]
        health_check = "MOCK/health"
        breaker = { open_for = "10ms", max_open_for = "10ms" }"#;
    let is_up = Arc::new(AtomicBool::new(false));
    let seen_up = is_up.clone();
    let rig =
        Rig::start(config, [TestMessage::new("a")], move |_| status(if seen_up.load(SeqCst) { 204 } else { 503 }));
    let rig = rig.await;
    eventually("the breaker opens", async || !rig.calls("GET /health").is_empty()).await;
    let (posts, checks) = (rig.calls("POST /orders").len(), rig.calls("GET /health").len());
    eventually("more checks fail", async || rig.calls("GET /health").len() > checks + 10).await;
    assert_eq!(rig.calls("POST /orders").len(), posts);
    is_up.store(true, SeqCst);
    rig.status_becomes("/consumers/billing/stats/succeeded", 1).await;
}
