//! Starts the adapter's thread, and waits on it for the broker to be ready.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;
use steadfast::Error;
use steadfast::adapter::{Health, Link, Profile, Source, WaitsIn};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::diagnosis::Complaint;
use crate::driver::Driver;
use crate::group::Group;
use crate::record::KafkaRecord;
use crate::settings::{Kafka, Plan};
use crate::subscription::{SETTLING_PAUSE, Subscription};
use crate::topology::Problem;
use crate::writer::Writer;

/// Leaving the group lets the others take over at once, but nothing depends on it.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);
pub(crate) const CONNECTION: &str = "connection";
const TOKEN: &str = "token";

impl Source for Kafka {
    type Record = KafkaRecord;

    fn profile(&self, consumer: &str) -> Result<Profile, Error> {
        self.plan(consumer)?;
        Ok(Profile { waiting: WaitsIn::Engine, wake_on_ack: false, seed: None })
    }

    fn check_destination(&self, consumer: &str, name: &str) -> Result<(), String> {
        // Other mistakes are for `profile` to report, under their own keys.
        self.plan(consumer).map_or(Ok(()), |plan| plan.naming.check_destination(name))
    }

    async fn run(self, link: Link<KafkaRecord>) -> Result<(), Error> {
        let plan = Arc::new(self.plan_with(&link.consumer, &link.destinations)?);
        let _refreshing = refresh_tokens(&plan, link.health.clone());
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

/// Goes on until the result is dropped.
fn refresh_tokens(plan: &Plan, health: Health) -> JoinSet<()> {
    let (mut task, keyring) = (JoinSet::new(), Arc::clone(&plan.keyring));
    if let Some(tokens) = plan.tokens.clone() {
        task.spawn(tokens.keep_fresh(move |fetched| match fetched {
            Ok(token) => {
                keyring.renew(token);
                health.resolved(TOKEN);
            }
            Err(problem) => health.problem(TOKEN, problem),
        }));
    }
    task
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
    let group = Arc::new(Group::new(&plan)?);
    let mut subscription = Subscription::new(Arc::clone(&plan), link.health.clone(), runtime.clone());
    let routes = loop {
        let awaits_token = plan.tokens.is_some() && !plan.keyring.has_token();
        let prepared =
            if awaits_token { Err(Problem::Settling) } else { subscription.prepare(group.consumer.client()) };
        let pause = match prepared {
            Ok(routes) => break routes,
            Err(Problem::Lasting(error)) => return Err(error),
            Err(Problem::Settling) => SETTLING_PAUSE,
            Err(Problem::Passing(problem)) => {
                hear_complaints(&plan, &group)?;
                link.health.problem(CONNECTION, unreachable(&plan, &group, &problem));
                Duration::from_millis(500)
            }
        };
        if link.exchange_while_idle(&waker, &mut Vec::new()) || link.is_abandoned() {
            return Ok(None);
        }
        thread::sleep(pause);
    };
    link.health.resolved(CONNECTION);
    let writer = Writer::new(&plan, &link.consumer, link.health.clone())?;
    subscription.subscribe(&group, routes)?;
    subscription.follow(Arc::downgrade(&group))?;
    link.health.started();
    Driver::new(plan, link, waker, group, writer).map(Some)
}

/// Polls a member that has not subscribed, and fails if its login was refused.
fn hear_complaints(plan: &Plan, group: &Group) -> Result<(), Error> {
    while group.consumer.poll(Duration::ZERO).is_some() || group.take_event() {
        if let Some(refusal) = group.last_complaint().filter(|complaint| complaint.is_refusal(plan)) {
            let (brokers, remedy) = (&plan.brokers, refusal.remedy(plan));
            return Err(Error::Broker(format!("cannot log in to Kafka at {brokers} ({}). {remedy}", refusal.reason)));
        }
    }
    Ok(())
}

/// Words the member's last complaint, or else `error`, for the consumer's health.
pub(crate) fn unreachable(plan: &Plan, group: &Group, error: &str) -> String {
    let complaint = group.last_complaint().unwrap_or_else(|| Complaint::new(RDKafkaErrorCode::Unknown, error));
    format!(
        "cannot read from Kafka at {} ({}); trying again. {}",
        plan.brokers,
        complaint.reason,
        complaint.remedy(plan)
    )
}

/// Words the member's fatal error.
pub(crate) fn failed(plan: &Plan, code: RDKafkaErrorCode, reason: &str) -> Error {
    let remedy = Complaint::new(code, reason).remedy(plan);
    Error::Broker(format!("the Kafka consumer failed ({reason}). {remedy}; then start it again"))
}
