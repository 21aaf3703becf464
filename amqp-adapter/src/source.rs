//! Keeps a session going: connects, and reconnects with backoff.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use steadfast::adapter::{Event, Link, Profile, Source, WaitsIn};
use steadfast::{Error, Order};
use tokio::time::Instant;

use crate::connection::{Fault, FaultKind, connect, retry_wait};
use crate::record::AmqpRecord;
use crate::session::Session;
use crate::settings::{Amqp, Plan};
use crate::setup::{Scope, set_up};

const SUBJECT: &str = "connection";
const UNREADABLE: &str = "consumption has halted at a message whose routing key, header name or property is not UTF-8; \
                          take it out of the queue with another client, then restart";
/// A session that lasts this long resets the backoff.
const STABLE: Duration = Duration::from_secs(10);

impl Source for Amqp {
    type Record = AmqpRecord;

    fn profile(&self, _consumer: &str) -> Result<Profile, Error> {
        Ok(Profile { waiting: WaitsIn::Broker { max_hold: self.plan()?.max_hold }, wake_on_ack: true, seed: None })
    }

    fn check_destination(&self, _consumer: &str, name: &str) -> Result<(), String> {
        // Other mistakes are for `profile` to report, under their own keys.
        self.plan().map_or(Ok(()), |plan| plan.destination(name).map(drop))
    }

    async fn run(self, link: Link<AmqpRecord>) -> Result<(), Error> {
        let plan = Arc::new(self.plan_with(link.side_queues, &link.destinations)?);
        let address = plan.nodes.to_string();
        let (mut epoch, mut failures, mut wait) = (0, 0, Duration::ZERO);
        let (mut events, mut copies_were_stuck) = (Vec::new(), false);
        if plan.key_header.is_some() && link.order != Order::Key {
            tracing::warn!(consumer = link.consumer, "`key_header` keeps no order unless `order` is \"key\"");
        }
        loop {
            let reopen = async {
                tokio::time::sleep(wait).await;
                if epoch == 0 {
                    check(&plan, &link.consumer).await?;
                }
                Session::open(&plan, &link, epoch + 1).await
            };
            let opened = tokio::select! {
                biased;
                () = closed(&link, &mut events) => return Ok(()),
                opened = reopen => opened,
            };
            let fault = match opened {
                Ok(mut session) => {
                    epoch += 1;
                    link.health.resolved(SUBJECT);
                    link.health.started();
                    if copies_were_stuck {
                        session.await_publishing();
                    }
                    let began = Instant::now();
                    let Err(fault) = session.serve(&link).await else { return Ok(()) };
                    if session.closing {
                        return Err(Error::Broker(format!(
                            "the connection failed while stopping ({}), so some finished messages may run again",
                            fault.text
                        )));
                    }
                    if fault.kind == FaultKind::Rivals {
                        return Err(Error::Broker(fault.text));
                    }
                    copies_were_stuck = session.has_unstored_copies();
                    // Nothing of this channel will be stored any more, so the engine must not wait for that.
                    events.extend([Event::Lost(vec![epoch]), Event::Flushed]);
                    // Each reconnect, or restart, would bring it and its neighbours closer to the delivery limit.
                    if fault.kind == FaultKind::Unreadable {
                        link.health.problem(SUBJECT, UNREADABLE);
                        closed(&link, &mut events).await;
                        return Ok(());
                    }
                    failures *= u32::from(began.elapsed() < STABLE);
                    fault
                }
                // Later refusals are waited out: a queue that is being replaced comes back.
                Err(fault) if fault.kind == FaultKind::Refused && epoch == 0 => {
                    return Err(Error::Broker(format!("cannot consume from RabbitMQ at {address}: {}", fault.text)));
                }
                Err(fault) => fault,
            };
            link.health
                .problem(SUBJECT, format!("cannot consume from RabbitMQ at {address} ({}); trying again", fault.text));
            plan.nodes.pass_turn();
            wait = retry_wait(failures);
            failures = failures.saturating_add(1);
        }
    }
}

/// Looks at everything once, so that one error can list all that is missing.
async fn check(plan: &Plan, consumer: &str) -> Result<(), Fault> {
    let connection = connect(plan, format!("steadfast {consumer} (set-up)")).await?;
    let findings = set_up(plan, &connection, Scope::Start).await?;
    if findings.is_empty() { Ok(()) } else { Err(Fault::refused(plan.needs(&findings))) }
}

/// Ends when the engine closes. Its other commands concern channels that are gone.
async fn closed(link: &Link<AmqpRecord>, events: &mut Vec<Event<Arc<AmqpRecord>>>) {
    poll_fn(|cx| if link.exchange_while_idle(cx.waker(), events) { Poll::Ready(()) } else { Poll::Pending }).await;
}
