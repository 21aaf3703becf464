//! Starts the adapter's thread, and waits on it for the broker to be ready.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;
use steadfast::Error;
use steadfast::adapter::{Link, Profile, Source, WaitsIn};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::clients::config_error;
use crate::driver::Driver;
use crate::group::Group;
use crate::record::KafkaRecord;
use crate::settings::{Kafka, Plan};
use crate::topology::{Problem, Topology};
use crate::writer::Writer;

/// Leaving the group lets the others take over at once, but nothing depends on it.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const CONNECTION: &str = "connection";

impl Source for Kafka {
    type Record = KafkaRecord;

    fn profile(&self, consumer: &str) -> Result<Profile, Error> {
        self.plan(consumer)?.admin_config().create_native_config().map_err(config_error)?;
        Ok(Profile { waiting: WaitsIn::Engine, wake_on_ack: false, seed: None })
    }

    async fn run(self, link: Link<KafkaRecord>) -> Result<(), Error> {
        let plan = Arc::new(self.plan(&link.consumer)?);
        let runtime = Handle::current();
        let (finish, finished) = oneshot::channel();
        let (leave, left) = oneshot::channel::<()>();
        // Most librdkafka calls block, and dropping a consumer has no deadline.
        spawn("steadfast-kafka", move || {
            let _leave = leave;
            match start(plan, link, &runtime) {
                Ok(Some(mut driver)) => drop(finish.send(driver.run())),
                not_started => drop(finish.send(not_started.map(drop))),
            }
        })?;
        let result =
            finished.await.map_err(|_| Error::Runtime("the Kafka thread panicked; start the consumer again".into()));
        let _ = tokio::time::timeout(LEAVE_TIMEOUT, left).await;
        result?
    }
}

pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    spawned.map_err(|error| Error::Runtime(format!("cannot start a thread ({error}); raise the process's limits")))
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Returns `None` if the consumer is stopped first.
fn start(plan: Arc<Plan>, link: Link<KafkaRecord>, runtime: &Handle) -> Result<Option<Driver>, Error> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let group = Group::new(&plan)?;
    let topology = Topology::new(&plan, runtime)?;
    while let Err(problem) = topology.ensure(group.consumer.client()) {
        while let Some(Err(error)) = group.consumer.poll(Duration::ZERO) {
            if error.rdkafka_error_code() == Some(RDKafkaErrorCode::Authentication) {
                let reason = group.last_error();
                return Err(Error::Broker(format!(
                    "Kafka refused the login ({reason}); check the `sasl.*` properties"
                )));
            }
        }
        let pause = match problem {
            Problem::Lasting(error) => return Err(error),
            Problem::Settling => Duration::from_millis(50),
            Problem::Passing(problem) => {
                link.health.problem(CONNECTION, unreachable(&plan, &group, &problem));
                Duration::from_millis(500)
            }
        };
        if link.exchange_while_idle(&waker, &mut Vec::new()) || link.is_abandoned() {
            return Ok(None);
        }
        thread::sleep(pause);
    }
    link.health.resolved(CONNECTION);
    let writer = Writer::new(&plan, &link.consumer, link.health.clone())?;
    let topics: Vec<&str> = plan.routes.iter().map(|route| route.source.as_str()).collect();
    let subscribed = group.consumer.subscribe(&topics);
    subscribed.map_err(|error| Error::Broker(format!("cannot subscribe ({error}); check `topics` and `group`")))?;
    link.health.started();
    Ok(Some(Driver::new(Arc::clone(&plan), link, waker, group, writer)))
}

pub(crate) fn unreachable(plan: &Plan, group: &Group, error: &str) -> String {
    let detail = group.last_error();
    // librdkafka ends its reasons with timings, which would make each repeat look like news.
    let detail = detail.split(" (after ").next().filter(|detail| !detail.is_empty()).unwrap_or(error);
    format!(
        "cannot read from Kafka at {} ({detail}); trying again. Check `brokers` and this account's access",
        plan.brokers
    )
}
