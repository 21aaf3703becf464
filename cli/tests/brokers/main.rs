//! The real binary, between a real broker and a mock HTTP service.

#![cfg(test)]

mod mock;
mod process;

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use steadfast::testing::TestMessage;
use steadfast_tests::{AmqpFixture, Broker, KafkaFixture, eventually};
use tokio::net::TcpSocket;

use mock::Mock;
use process::Steadfast;

trait InConfig: Broker {
    /// The config line that reads the fixture's topic or queue, with a suffix on its name.
    fn source_line(&self, suffix: &str) -> String;

    fn config(&self, mock: &Mock) -> String {
        config(&self.source_line(""), mock)
    }
}

impl InConfig for KafkaFixture {
    fn source_line(&self, suffix: &str) -> String {
        let Self { brokers, topic, group, .. } = self;
        format!(r#"kafka = {{ brokers = "{brokers}", topics = ["{topic}{suffix}"], group = "{group}" }}"#)
    }
}

impl InConfig for AmqpFixture {
    fn source_line(&self, suffix: &str) -> String {
        format!(r#"amqp = {{ url = "{}", queue = "{}{suffix}" }}"#, self.url, self.queue)
    }
}

fn config(source_line: &str, mock: &Mock) -> String {
    format!(
        r#"
        [downstreams.payments]
        concurrency = 8
        breaker = {{ open_for = "100ms", max_open_for = "200ms" }}

        [consumers.billing]
        {source_line}
        http = {{ url = "{}" }}
        downstream = "payments"
        retry = {{ attempts = 3, delay = "100ms" }}
        dedup = {{ header = "event-id" }}
        "#,
        mock.url
    )
}

fn metric(name: &str, value: usize) -> String {
    format!("steadfast_{name}{{consumer=\"billing\"}} {value}\n")
}

fn orders(count: usize) -> Vec<TestMessage> {
    (0..count).map(|order| TestMessage::new(format!("{order} 200")).key(format!("customer-{}", order % 50))).collect()
}

async fn each_status_class_has_its_outcome<B: InConfig>() {
    let (broker, mock) = (B::create().await, Mock::start().await);
    let scripts = ["ok 204", "flaky 500 200", "busy 429 429 429 200", "down 503 200", "lost 404 200", "bad 422"];
    let mut messages = scripts.map(|script| TestMessage::new(script).header("event-id", script)).to_vec();
    messages.push(messages[0].clone());
    broker.publish(&messages).await;
    let steadfast = Steadfast::run(&broker.config(&mock));
    steadfast.shows("/metrics", &metric("succeeded_total", 5)).await;
    steadfast.shows("/metrics", &metric("duplicates_total", 1)).await;

    // Alone, so that no other failure can make its own look like an outage.
    broker.publish(&[TestMessage::new("poison 500")]).await;
    steadfast.shows("/metrics", &metric("dead_letters_total", 2)).await;
    steadfast.stop().await;

    let calls_of = |script| mock.calls().payloads.iter().filter(|payload| *payload == script).count();
    assert_eq!((scripts.map(calls_of), calls_of("poison 500")), ([1, 2, 4, 2, 2, 1], 3));
    let letters = broker.dead_letters().await;
    let mut letters: Vec<_> = letters
        .iter()
        .map(|letter| format!("{} {}: {}", letter.message.payload.escape_ascii(), letter.reason, letter.error))
        .collect();
    letters.sort();
    assert!(letters[0].starts_with("bad 422 rejected: HTTP 422 Unprocessable"), "{letters:?}");
    assert_eq!(letters[1..], ["poison 500 exhausted: HTTP 500 Internal Server Error: as scripted"]);
}

async fn an_outage_is_unready_but_healthy_and_costs_nothing<B: InConfig>() {
    let (broker, mock) = (B::create().await, Mock::start().await);
    mock.calls().down = true;
    broker.publish(&orders(40)).await;
    let steadfast = Steadfast::run(&broker.config(&mock));
    assert!(steadfast.shows("/readyz", "billing: paused").await.starts_with("HTTP/1.0 503"));
    steadfast.shows("/healthz", "200 OK").await;

    mock.calls().down = false;
    steadfast.shows("/metrics", &metric("succeeded_total", 40)).await;
    steadfast.shows("/readyz", "200 OK").await;
    steadfast.stop().await;
    assert_eq!(broker.dead_letters().await, []);
}

async fn sigterm_under_load_repeats_nothing<B: InConfig>() {
    const ORDERS: usize = 600;
    const BEFORE_THE_STOP: usize = 200;
    let (broker, mock) = (B::create().await, Mock::start().await);
    broker.publish(&orders(ORDERS)).await;
    mock.calls().hold_after = Some(BEFORE_THE_STOP);
    let mut first = Steadfast::run(&broker.config(&mock));
    eventually("calls are in progress", async || mock.calls().payloads.len() > BEFORE_THE_STOP).await;
    first.signal(Signal::SIGTERM);
    first.shows("/readyz", "billing: stopping").await;
    mock.calls().hold_after = None;
    assert_eq!(first.exit_code().await, Some(0));
    assert!(mock.calls().payloads.len() < ORDERS);

    let second = Steadfast::run(&broker.config(&mock));
    let distinct = || mock.calls().payloads.iter().collect::<BTreeSet<_>>().len();
    eventually("every order has come", async || distinct() == ORDERS).await;
    second.stop().await;
    assert_eq!(mock.calls().payloads.len(), ORDERS);
}

async fn a_route_falls_back_and_a_held_key_is_released<B: InConfig>() {
    let (broker, charges) = (B::create().await, Mock::start().await);
    let (refunds, spare) = (Mock::start().await, Mock::start().await);
    refunds.calls().down = true;
    let (source_line, [to_charges, to_refunds, to_spare]) =
        (broker.source_line(""), [&charges, &refunds, &spare].map(|mock| &mock.url));
    let config = format!(
        r#"
        [consumers.billing]
        {source_line}
        http = {{ url = "{to_charges}" }}
        order = "key"
        dead_letters = {{ hold_keys = true }}

        [[consumers.billing.routes]]
        name = "refunds"
        when = {{ headers = {{ type = "refund" }} }}
        http = {{ url = "{to_refunds}" }}
        fallbacks = [{{ http = {{ url = "{to_spare}" }}, while_open = true }}]
        "#
    );
    let refund = |payload, key| TestMessage::new(payload).key(key).header("type", "refund");
    let charge = TestMessage::new("charge 422 200").key("ann");
    broker.publish(&[charge, refund("ann 200", "ann"), refund("bob 200", "bob")]).await;
    let steadfast = Steadfast::run(&config);
    steadfast.shows("/consumers/billing/held-keys", r#""key": "ann""#).await;
    steadfast.shows("/metrics", &metric("degraded_total", 1)).await;
    assert_eq!(spare.calls().payloads, ["bob 200"]);

    let release = r#"{"key": "ann", "action": "retry"}"#;
    let response = steadfast.ask("POST", "/consumers/billing/held-keys/release", release).await;
    assert!(response.contains(r#""released": 1"#), "{response}");
    let labels = r#"consumer="billing",route="refunds fallback 1",downstream="billing.refunds.fallback-1""#;
    steadfast.shows("/metrics", &format!("steadfast_route_degraded_total{{{labels}}} 2\n")).await;
    steadfast.stop().await;
    assert_eq!(charges.calls().payloads, ["charge 422 200"; 2]);
    assert_eq!(spare.calls().payloads, ["bob 200", "ann 200"]);
    assert_eq!(broker.dead_letters().await.len(), 1);
}

async fn a_missing_source_exits_with_the_cause<B: InConfig>() {
    let (broker, mock) = (B::create().await, Mock::start().await);
    let mut steadfast = Steadfast::run(&config(&broker.source_line("-missing"), &mock));
    assert_eq!(steadfast.exit_code().await, Some(1));
    let log = steadfast.log();
    let (_, error) = log.split_once("error: consumer `billing`: ").unwrap();
    assert!(error.contains("-missing") && error.lines().count() > 1, "{error}");
}

macro_rules! on_both_brokers {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn kafka() {
                super::$test::<super::KafkaFixture>().await;
            }

            #[tokio::test]
            async fn amqp() {
                super::$test::<super::AmqpFixture>().await;
            }
        }
    )+};
}

on_both_brokers!(
    each_status_class_has_its_outcome,
    an_outage_is_unready_but_healthy_and_costs_nothing,
    sigterm_under_load_repeats_nothing,
    a_route_falls_back_and_a_held_key_is_released,
    a_missing_source_exits_with_the_cause,
);

#[tokio::test]
async fn a_file_store_drops_duplicates_after_a_restart_but_not_what_failed() {
    let (broker, mock, folder) = (AmqpFixture::create().await, Mock::start().await, tempfile::tempdir().unwrap());
    let store = format!(r#"header = "event-id", store = '{}'"#, folder.path().join("dedup.db").display());
    let config = broker.config(&mock).replace(r#"header = "event-id""#, &store);
    let messages = ["paid 200", "refused 422 200"].map(|script| TestMessage::new(script).header("event-id", script));
    for other_outcome in ["dead_letters_total", "duplicates_total"] {
        broker.publish(&messages).await;
        let steadfast = Steadfast::run(&config);
        steadfast.shows("/metrics", &metric("succeeded_total", 1)).await;
        steadfast.shows("/metrics", &metric(other_outcome, 1)).await;
        steadfast.stop().await;
    }
    mock.calls().payloads.sort();
    assert_eq!(mock.calls().payloads, ["paid 200", "refused 422 200", "refused 422 200"]);
}

#[tokio::test]
async fn drain_finishes_the_retries_takes_nothing_new_and_exits() {
    let (broker, mock) = (KafkaFixture::create().await, Mock::start().await);
    let config = broker.config(&mock).replace("delay = \"100ms\"", "delay = \"5s\"");
    let fallback = format!(r#"fallbacks = [{{ http.url = "{}", downstream = "spare" }}]"#, mock.url);
    let config = format!("{config}{fallback}\n[downstreams.spare]");
    broker.publish(&[TestMessage::new("flaky 500 200")]).await;
    let steadfast = Steadfast::run(&config);
    steadfast.shows("/metrics", &metric("retries_total", 1)).await;
    steadfast.stop().await;

    broker.publish(&orders(10)).await;
    assert_eq!(Steadfast::start("drain", &config).exit_code().await, Some(0));
    assert_eq!(mock.calls().payloads, ["flaky 500 200"; 2]);
    let queue_only = config.replace(&broker.source_line(""), r#"amqp = { url = "amqp://127.0.0.1:1", queue = "q" }"#);
    assert_eq!(Steadfast::start("drain", &queue_only).exit_code().await, Some(2));
}

#[tokio::test]
async fn an_unreachable_broker_is_waited_for_until_ctrl_c() {
    let not_listening = TcpSocket::new_v4().unwrap();
    not_listening.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let (address, mock) = (not_listening.local_addr().unwrap(), Mock::start().await);
    for source_line in [
        format!(r#"kafka = {{ brokers = "{address}", topics = ["orders"] }}"#),
        format!(r#"amqp = {{ url = "amqp://me:hunter2@{address}", queue = "orders" }}"#),
    ] {
        let mut steadfast = Steadfast::run(&config(&source_line, &mock));
        let readiness = steadfast.shows("/readyz", &address.to_string()).await;
        assert!(readiness.starts_with("HTTP/1.0 503") && !readiness.contains("hunter2"), "{readiness}");
        steadfast.shows("/healthz", "200 OK").await;
        steadfast.signal(Signal::SIGINT);
        assert_eq!(steadfast.exit_code().await, Some(0));
        assert!(steadfast.log().lines().count() < 20 && !steadfast.log().contains("hunter2"));
    }
}
