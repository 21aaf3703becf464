//! What the Kafka adapter logs. A process of its own, since it takes in every thread's log.

use std::time::{Duration, SystemTime};

use steadfast::testing::TestMessage;
use steadfast::{Consumer, Failure};
use steadfast_kafka::Token;
use steadfast_tests::log::{LOG, capture};
use steadfast_tests::{Broker, CONSUMER, KafkaFixture, Listener, eventually, unsigned_jwt};

#[tokio::test(flavor = "multi_thread")]
async fn the_fullest_log_warns_of_expiring_dead_letters_and_holds_no_secret() {
    capture();
    let broker = KafkaFixture::create().await;
    broker.create_topic(&broker.dlq_topic(), 1, &[]).await;
    let expires_at = SystemTime::now() + Duration::from_secs(600);
    let sasl = broker.source_at(Listener::Sasl, &[("security.protocol", "sasl_plaintext"), ("debug", "all")]);
    let by_password = sasl.clone().property("sasl.mechanism", "PLAIN").property("sasl.username", "admin");
    let by_token = sasl.oauth(move || async move { Ok::<_, String>(Token::new(unsigned_jwt(expires_at), expires_at)) });
    for source in [by_password.property("sasl.password", "admin-secret"), by_token] {
        LOG.lock().extend(format!("{source:?}").bytes());
        broker.publish(&[TestMessage::new("1")]).await;
        let runner = Consumer::new(CONSUMER, source).raw(async |_| Err(Failure::reject("bad")));
        let monitor = runner.monitor();
        let done = async move { eventually("it ends", async || monitor.status().stats.dead_lettered == 1).await };
        runner.run_until(done).await.unwrap();
    }

    let log = String::from_utf8_lossy(&LOG.lock()).into_owned();
    assert!(log.contains("retention.ms=604800000, so dead letters expire"));
    assert!(log.contains("sasl.password = [redacted]"), "librdkafka's own log is missing");
    assert!(!log.contains("admin-secret") && !log.contains(&unsigned_jwt(expires_at)));
}
