//! Finds the brokers: at the `STEADFAST_TEST_*` addresses if they are set, and otherwise in containers.

use std::any::Any;

use testcontainers_modules::kafka::apache::{KAFKA_PORT, Kafka};
use testcontainers_modules::rabbitmq::RabbitMq;
use testcontainers_modules::testcontainers::runners::AsyncRunner;
use testcontainers_modules::testcontainers::{ContainerRequest, Image, ImageExt};

/// A broker's address. A container lasts as long as this does.
pub(crate) struct Server {
    pub address: String,
    _container: Option<Box<dyn Any + Send + Sync>>,
}

pub(crate) async fn kafka() -> Server {
    let image = Kafka::default().with_jvm_image().with_tag("4.1.0");
    find("STEADFAST_TEST_KAFKA", image, KAFKA_PORT.as_u16(), |port| format!("127.0.0.1:{port}")).await
}

/// Something that only the Kafka of `scripts/brokers` has.
pub(crate) fn secured_kafka(what: &str) -> String {
    let variable = format!("STEADFAST_TEST_KAFKA_{what}");
    std::env::var(&variable).unwrap_or_else(|_| panic!("{variable} is not set; run the tests with scripts/test"))
}

pub(crate) async fn rabbitmq() -> Server {
    let image = RabbitMq::default().with_tag("4.2");
    find("STEADFAST_TEST_AMQP", image, 5672, |port| format!("amqp://guest:guest@127.0.0.1:{port}/%2f")).await
}

/// Something that only the RabbitMQ of `scripts/brokers` has.
pub(crate) fn scripted_rabbitmq(what: &str) -> String {
    let variable = format!("STEADFAST_TEST_AMQP_{what}");
    std::env::var(&variable).unwrap_or_else(|_| panic!("{variable} is not set; run the tests with scripts/test"))
}

async fn find(
    variable: &str,
    image: ContainerRequest<impl Image + 'static>,
    port: u16,
    address: fn(u16) -> String,
) -> Server {
    if let Ok(address) = std::env::var(variable) {
        return Server { address, _container: None };
    }
    let container = image.start().await.unwrap_or_else(|error| {
        panic!("{variable} is not set, and no container could be started ({error}); run the tests with scripts/test")
    });
    Server {
        address: address(container.get_host_port_ipv4(port).await.unwrap()),
        _container: Some(Box::new(container)),
    }
}
