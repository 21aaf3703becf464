use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use steadfast::Failure;
use steadfast_kafka::{Kafka, Token};
use steadfast_tests::Listener::{self, MutualTls, Plaintext, Sasl, SaslTls};
use steadfast_tests::{certificate, eventually, unsigned_jwt};
use tokio::time::sleep;

use super::{Scene, consumer, refusal, until_problem, use_every_client};
use crate::scene::{ms, numbered};

fn with_protocol(scene: &Scene, listener: Listener, protocol: &str) -> Kafka {
    scene.broker.source_at(listener, &[("security.protocol", protocol), ("ssl.ca.location", &certificate("ca.pem"))])
}

fn with_password(scene: &Scene, listener: Listener, mechanism: &str) -> Kafka {
    with_protocol(scene, listener, if matches!(listener, SaslTls) { "SASL_SSL" } else { "SASL_PLAINTEXT" })
        .property("sasl.mechanism", mechanism)
        .property("sasl.username", "admin")
        .property("sasl.password", "admin-secret")
}

fn token(lifetime: Duration) -> Token {
    let expires_at = SystemTime::now() + lifetime;
    Token::new(unsigned_jwt(expires_at), expires_at).extension("logicalCluster", "test")
}

#[tokio::test(flavor = "multi_thread")]
async fn every_client_logs_in_by_password() {
    for (listener, mechanism) in [(SaslTls, "PLAIN"), (SaslTls, "SCRAM-SHA-512"), (Sasl, "SCRAM-SHA-256")] {
        let scene = Scene::new().await;
        use_every_client(&scene, with_password(&scene, listener, mechanism)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_client_logs_in_by_certificate() {
    let scene = Scene::new().await;
    let source = with_protocol(&scene, MutualTls, "ssl")
        .property("ssl.certificate.location", certificate("client.pem"))
        .property("ssl.key.location", certificate("client.key"));
    use_every_client(&scene, source).await;
}

/// On one thread, which a client that waited for the callback would block.
#[tokio::test]
async fn every_client_logs_in_by_token() {
    let scene = Scene::new().await;
    let source = scene.broker.source_at(SaslTls, &[("ssl.ca.location", &certificate("ca.pem"))]).oauth(async || {
        sleep(ms(200)).await;
        Ok::<_, String>(token(Duration::from_secs(600)))
    });
    use_every_client(&scene, source).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tokens_are_renewed_and_a_failing_callback_only_pauses_the_consumer() {
    let scene = Scene::new().await;
    let (down, issued) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicUsize::new(0)));
    let (is_down, count) = (Arc::clone(&down), Arc::clone(&issued));
    let source = with_protocol(&scene, Sasl, "sasl_plaintext").oauth(move || {
        let fetched = if is_down.load(SeqCst) { Err("503 from the provider") } else { Ok(token(ms(3000))) };
        count.fetch_add(usize::from(fetched.is_ok()), SeqCst);
        async move { fetched }
    });
    let running = scene.start(consumer(source), async |_| Err(Failure::reject("bad")));
    for round in 1..=2 {
        until_problem(&running, "503 from the provider").await;
        // In the second round, until the last token has expired.
        sleep(ms(2000) * (round - 1)).await;
        scene.publish(numbered(round..round + 1, 1)).await;
        down.store(false, SeqCst);
        running
            .until("it works", |status| status.stats.dead_lettered >= round.into() && status.problems.is_empty())
            .await;
        down.store(round == 1, SeqCst);
    }
    let so_far = issued.load(SeqCst);
    eventually("the token is renewed again", async || issued.load(SeqCst) > so_far).await;
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_login_ends_the_start_and_names_its_cause() {
    let scene = Scene::new().await;
    let login = |mechanism| with_password(&scene, SaslTls, mechanism);
    let cases = [
        (login("PLAIN").property("sasl.password", "hunter2"), "`sasl.password`"),
        (login("SCRAM-SHA-512").property("sasl.password", "hunter2"), "`sasl.password`"),
        (login("SCRAM-SHA-256"), "Set `sasl.mechanism`"),
        (login("PLAIN").property("ssl.ca.location", certificate("stranger.pem")), "not trusted"),
        (with_password(&scene, Plaintext, "PLAIN"), "does not seem to use SASL"),
    ];
    join_all(cases.map(async |(source, cause)| {
        let error = refusal(source).await;
        assert!(error.contains(cause) && !error.contains("hunter2") && !error.contains("admin-secret"), "{error}");
    }))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_wrong_protocol_for_a_port_does_not_read_like_a_closed_port() {
    let scene = Scene::new().await;
    let bad_token = async || Ok::<_, String>(Token::new("a.b.c", SystemTime::now() + ms(600_000)));
    let cases = [
        (with_protocol(&scene, SaslTls, "plaintext"), "may expect TLS"),
        (with_password(&scene, SaslTls, "PLAIN").property("security.protocol", "sasl_plaintext"), "may expect TLS"),
        (with_protocol(&scene, Sasl, "plaintext"), "may expect a SASL login"),
        (with_protocol(&scene, SaslTls, "ssl"), "may expect a SASL login"),
        (with_protocol(&scene, Plaintext, "ssl"), "may not use TLS"),
        (with_protocol(&scene, MutualTls, "ssl"), "want a client certificate"),
        (with_protocol(&scene, Sasl, "sasl_plaintext").oauth(bad_token), "refused the token"),
    ];
    join_all(cases.map(async |(source, cause)| {
        let running = scene.start(consumer(source), async |_| Ok(()));
        until_problem(&running, cause).await;
        running.stop().await;
    }))
    .await;
}
