//! What the RabbitMQ adapter logs. A process of its own, since it takes in every thread's log.

use steadfast::testing::TestMessage;
use steadfast::{Consumer, Failure};
use steadfast_amqp::Amqp;
use steadfast_tests::log::{LOG, capture};
use steadfast_tests::{AMQP_PASSWORD, AmqpFixture, Broker, CONSUMER, amqp_certificate, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn the_fullest_log_holds_no_secret() {
    capture();
    let broker = AmqpFixture::create().await;
    let mut right = broker.tls_uri();
    right.authority.userinfo = broker.add_account(&broker.queue).await.authority.userinfo;
    broker.permit(&broker.queue, [".*"; 3]).await;
    let mut wrong = right.clone();
    wrong.authority.userinfo.password.push('2');
    broker.publish(&[TestMessage::new("1")]).await;
    for (uri, gets_in) in [(wrong, false), (right, true)] {
        let source = Amqp::new(uri.to_string()).queue(&broker.queue).tls_ca(amqp_certificate("ca.pem"));
        let source = source.tls_certificate(amqp_certificate("client.pem"), amqp_certificate("client.key"));
        LOG.lock().extend(format!("{source:?}").bytes());
        let runner = Consumer::new(CONSUMER, source).raw(async |_| Err(Failure::reject("bad")));
        let monitor = runner.monitor();
        let done = async move { eventually("it ends", async || monitor.status().stats.dead_lettered == 1).await };
        let result = runner.run_until(done).await;
        assert_eq!(result.is_ok(), gets_in);
        LOG.lock().extend(format!("{result:?}").bytes());
    }

    let log = String::from_utf8_lossy(&LOG.lock()).into_owned();
    assert!(log.contains("lapin::io_loop"), "the client's own log is missing");
    let key = std::fs::read_to_string(amqp_certificate("client.key")).unwrap();
    let as_bytes = format!("{:?}", AMQP_PASSWORD.as_bytes());
    for secret in [AMQP_PASSWORD, as_bytes.trim_matches(['[', ']']), key.lines().nth(1).unwrap()] {
        assert!(!log.contains(secret), "{secret}");
    }
}
