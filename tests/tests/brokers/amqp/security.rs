//! TLS, accounts and virtual hosts.

use lapin::BasicProperties;
use lapin::uri::{AMQPScheme, AMQPUri, SASLMechanism};
use steadfast_amqp::Amqp;
use steadfast_tests::{AMQP_PASSWORD, AmqpFixture, Broker, amqp_certificate};

use super::{Scene, consumer, refusal, retried_then_rejected, retry_and_dead_letter, text, until_health_says};

fn source(scene: &Scene, uri: &AMQPUri) -> Amqp {
    Amqp::new(uri.to_string()).queue(&scene.broker.queue)
}

fn trusting(scene: &Scene, uri: &AMQPUri) -> Amqp {
    source(scene, uri).tls_ca(amqp_certificate("ca.pem"))
}

fn presenting(source: Amqp, name: &str) -> Amqp {
    source.tls_certificate(amqp_certificate(&format!("{name}.pem")), amqp_certificate(&format!("{name}.key")))
}

#[tokio::test]
async fn tls_works_with_a_private_authority_on_a_single_thread() {
    let scene = Scene::new().await;
    retry_and_dead_letter(&scene, trusting(&scene, &scene.broker.tls_uri())).await;
    assert_eq!(scene.broker.dead_letters().await.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_certificate_logs_in_to_a_virtual_host_and_copies_another_accounts_message() {
    let mut scene = Scene::new().await;
    scene.broker = AmqpFixture::in_own_vhost().await;
    let mut uri = scene.broker.tls_uri();
    let producer = std::mem::take(&mut uri.authority.userinfo.username);
    (uri.authority.userinfo.password, uri.query.auth_mechanism) = (String::new(), Some(SASLMechanism::External));
    let by_certificate = presenting(trusting(&scene, &uri), "client");
    let error = refusal(by_certificate.clone()).await;
    assert!(error.contains("an account with the certificate's name"), "{error}");

    scene.broker.add_account("client").await;
    scene.broker.permit("client", [".*"; 3]).await;
    // The broker closes the channel of any other account that publishes this.
    let signed = BasicProperties::default().with_user_id(producer.as_str().into());
    scene.broker.publish_raw([("", &b"0"[..], signed)]).await;
    let running = scene.start(consumer(by_certificate), retried_then_rejected);
    running.until("it is a dead letter", |status| status.stats.dead_lettered == 1).await;
    assert_eq!(running.stop().await.retried, 1);
    let letter = scene.broker.peek(&scene.broker.own_queue("dlq")).await.remove(0).properties;
    assert_eq!(letter.headers().as_ref().unwrap().inner()["steadfast-origin-user-id"], text(&producer));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_login_that_cannot_work_ends_the_start_with_its_cause() {
    let scene = Scene::new().await;
    let (plain, tls) = (scene.broker.uri(), scene.broker.tls_uri());
    let changed = |uri: &AMQPUri, change: fn(&mut AMQPUri)| {
        let mut uri = uri.clone();
        change(&mut uri);
        uri
    };
    let wrong_password = changed(&plain, |uri| uri.authority.userinfo.password = AMQP_PASSWORD.into());
    let (pem, key) = (amqp_certificate("client.pem"), amqp_certificate("client.key"));
    for (source, cause) in [
        (source(&scene, &wrong_password), "name and password"),
        (source(&scene, &changed(&plain, |uri| uri.vhost = "no-such-host".into())), "virtual host exists"),
        (source(&scene, &tls), "set `tls.ca`"),
        (source(&scene, &tls).tls_ca(amqp_certificate("stranger.pem")), "is not trusted"),
        (trusting(&scene, &changed(&tls, |uri| uri.authority.host = "localhost".into())), "host name"),
        (trusting(&scene, &changed(&plain, |uri| uri.scheme = AMQPScheme::AMQPS)), "does not speak TLS"),
        (source(&scene, &tls).tls_ca(AMQP_PASSWORD), "`tls.ca` cannot be read"),
        (trusting(&scene, &tls).tls_certificate(&key, &key), "`tls.certificate` holds no certificate"),
        (trusting(&scene, &tls).tls_certificate(&pem, &pem), "`tls.key` holds no unencrypted key"),
        (trusting(&scene, &tls).tls_certificate(&pem, amqp_certificate("stranger.key")), "matching pair"),
    ] {
        let error = refusal(source).await;
        assert!(error.contains(cause) && !error.contains(AMQP_PASSWORD), "{cause}: {error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_port_that_hangs_up_is_reported_with_the_likely_cause() {
    let scene = Scene::new().await;
    let (tls, mut not_offered) = (scene.broker.tls_uri(), scene.broker.uri());
    not_offered.query.auth_mechanism = Some(SASLMechanism::RabbitCrDemo);
    for (source, cause) in [
        (source(&scene, &AMQPUri { scheme: AMQPScheme::AMQP, ..tls.clone() }), "write amqps://"),
        (presenting(trusting(&scene, &tls), "stranger"), "`tls.certificate`"),
        (source(&scene, &not_offered), "auth_mechanisms need RABBIT-CR-DEMO"),
    ] {
        let running = scene.start(consumer(source), async |_| Ok(()));
        until_health_says(&running, cause).await;
        running.stop().await;
    }
}
