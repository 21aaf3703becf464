//! Consumers that run and stop together.

use std::future::pending;
use std::time::Duration;

use steadfast::adapter::{Link, Profile, Source};
use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{Consumer, Error, Runner};
use steadfast_service::{Service, ServiceError};

/// A source that fails after a second.
struct Failing;

impl Source for Failing {
    type Record = <MemoryBroker as Source>::Record;

    fn profile(&self, consumer: &str) -> Result<Profile, Error> {
        MemoryBroker::log().profile(consumer)
    }

    async fn run(self, _link: Link<Self::Record>) -> Result<(), Error> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Err(Error::Broker("the queue is gone".into()))
    }
}

/// A consumer with one message, whose call takes five seconds.
fn slow_consumer() -> Runner {
    let broker = MemoryBroker::log();
    broker.publish(TestMessage::new("order"));
    Consumer::new("slow", broker).raw(|_| async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        Ok(())
    })
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_lets_every_call_finish() {
    let (first, second) = (slow_consumer(), slow_consumer());
    let monitors = [first.monitor(), second.monitor()];
    let service = Service::new().consumer("first", first).consumer("second", second);
    service.run_until(tokio::time::sleep(Duration::from_secs(1))).await.unwrap();
    assert_eq!(monitors.map(|monitor| monitor.status().stats.succeeded), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn one_consumers_error_stops_the_others_gracefully() {
    let (slow, failing) = (slow_consumer(), Consumer::new("failing", Failing).raw(|_| async { Ok(()) }));
    let monitor = slow.monitor();
    let service = Service::new().consumer("slow", slow).consumer("failing", failing);
    let error = service.run_until(pending::<()>()).await.unwrap_err();
    assert_eq!(error.to_string(), "consumer `failing`: the queue is gone");
    assert_eq!(monitor.status().stats.succeeded, 1);
}

#[tokio::test]
async fn an_admin_port_in_use_stops_the_start() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let service = Service::new().admin(taken.local_addr().unwrap()).consumer("slow", slow_consumer());
    let error = service.run_until(pending::<()>()).await.unwrap_err();
    assert!(matches!(error, ServiceError::Listen { .. }) && error.to_string().contains("admin.listen"), "{error}");
}
