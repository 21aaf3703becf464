//! Stores copies, on a connection of its own: a resource alarm blocks a publishing connection, acks and all.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use lapin::types::ShortString;
use steadfast::adapter::{self, Health, Id, Record};

use crate::confirms::{Confirms, Letter, Outcome};
use crate::connection::{Connection, Fault, connect};
use crate::record::AmqpRecord;
use crate::settings::{DeadLetters, Plan};
use crate::setup::{Scope, set_up};
use crate::trail::Trail;
use crate::{copy, frame};

const SLOW: Duration = Duration::from_secs(3);
const BLOCKED: &str = "publishing is blocked, so failed messages wait; check that the broker answers, and its alarms";
pub(crate) const SUBJECT: &str = "copies";

/// A copy to store before its original is acknowledged.
pub(crate) struct Job {
    pub record: Arc<AmqpRecord>,
    pub form: Form,
    /// The engine's name for it, unless the adapter is moving it by itself.
    pub id: Option<Id>,
}

pub(crate) enum Form {
    Retry(Trail),
    /// A retry that goes to the side queue with this number.
    Aside(Trail, usize),
    DeadLetter(adapter::Letter),
}

pub(crate) struct Publisher {
    plan: Arc<Plan>,
    consumer: String,
    health: Health,
    link: Option<Link>,
}

struct Link {
    connection: Connection,
    to_queues: Confirms,
    /// Apart, because a missing or forbidden exchange closes its channel.
    to_exchange: Confirms,
}

/// What became of a batch.
pub(crate) struct Published {
    pub publisher: Publisher,
    pub stored: Vec<Job>,
    pub failed: Vec<Job>,
}

impl Publisher {
    pub async fn connect(plan: Arc<Plan>, consumer: &str, health: Health) -> Result<Self, Fault> {
        let link = Link::open(&plan, consumer).await?;
        // Looking again on each connection also brings back a queue that was deleted.
        let findings = set_up(&plan, &link.connection, Scope::Session).await?;
        if !findings.is_empty() {
            return Err(Fault::refused(findings.join(" | ")));
        }
        health.resolved(SUBJECT);
        Ok(Self { plan, consumer: consumer.to_owned(), health, link: Some(link) })
    }

    pub async fn publish(mut self, jobs: Vec<Job>) -> Published {
        let health = self.health.clone();
        let mut outcomes = vec![Outcome::Unknown; jobs.len()];
        let sent = {
            let mut sending = pin!(self.send(&jobs, &mut outcomes));
            match tokio::time::timeout(SLOW, &mut sending).await {
                Ok(sent) => sent,
                Err(_) => {
                    health.problem(SUBJECT, BLOCKED);
                    sending.await
                }
            }
        };
        let problem = sent.unwrap_or_else(|fault| {
            self.link = None;
            self.plan.nodes.pass_turn();
            Some(fault.text)
        });
        if let Some(problem) = problem {
            health.problem(SUBJECT, format!("cannot store copies, so their messages wait: {problem}"));
        }
        let mut outcomes = outcomes.into_iter();
        let (stored, failed) = jobs.into_iter().partition(|_| outcomes.next() == Some(Outcome::Stored));
        Published { publisher: self, stored, failed }
    }

    /// Fills in an outcome for each job, and says why the first that was not stored was not.
    async fn send(&mut self, jobs: &[Job], outcomes: &mut [Outcome]) -> Result<Option<String>, Fault> {
        let (plan, consumer) = (&*self.plan, &self.consumer);
        let link = match self.link.take().filter(|link| link.connection.status().connected()) {
            Some(link) => link,
            None => Link::open(plan, consumer).await?,
        };
        let Link { connection, to_queues, to_exchange } = self.link.insert(link);
        let (frame_max, now) = (connection.configuration().frame_max() as usize, SystemTime::now());
        let (mut for_queues, mut for_exchange) = (Vec::new(), Vec::new());
        for (job, outcome) in jobs.iter().zip(outcomes.iter_mut()) {
            match job.letter(plan, consumer, frame_max, now) {
                Ok(letter) if letter.exchange.is_none() => for_queues.push((letter, outcome)),
                Ok(letter) => for_exchange.push((letter, outcome)),
                Err(unsendable) => *outcome = unsendable,
            }
        }
        to_queues.send(connection, &mut for_queues).await?;
        to_exchange.send(connection, &mut for_exchange).await?;
        if for_queues.iter().any(|(_, outcome)| **outcome == Outcome::Returned) {
            let findings = set_up(plan, connection, Scope::Copies).await?;
            if !findings.is_empty() {
                return Ok(Some(findings.join(" | ")));
            }
        }
        Ok(jobs.iter().zip(outcomes).find_map(|(job, outcome)| job.problem(plan, now, outcome)))
    }
}

impl Link {
    async fn open(plan: &Plan, consumer: &str) -> Result<Self, Fault> {
        let connection = connect(plan, format!("steadfast {consumer} (copies)")).await?;
        Ok(Self { connection, to_queues: Confirms::default(), to_exchange: Confirms::default() })
    }
}

impl Job {
    pub fn is_held(&self) -> bool {
        matches!(self.form, Form::Retry(Trail { stamp: Some(_), .. }))
    }

    /// The exchange, unless it goes straight to a queue, and the routing key.
    fn address<'a>(&'a self, plan: &'a Plan, now: SystemTime) -> (Option<&'a ShortString>, &'a ShortString) {
        if let Form::DeadLetter(adapter::Letter { destination: Some(name), .. }) = &self.form
            && let Some(queue) = plan.destinations.iter().find(|queue| queue.as_str() == &**name)
        {
            return (None, queue);
        }
        match (&self.form, &plan.dead_letters) {
            _ if self.is_held() => (None, &plan.held),
            (Form::Retry(trail), _) => (None, plan.queue_for(trail.state.waiting(now).delay)),
            (Form::Aside(_, number), _) => (None, plan.side_queues.get(*number).unwrap_or(&plan.due)),
            (Form::DeadLetter(_), DeadLetters::Queue(name)) => (None, name),
            (Form::DeadLetter(_), DeadLetters::Exchange { name, routing_key }) => {
                (Some(name), routing_key.as_ref().unwrap_or(&self.record.content.routing_key))
            }
        }
    }

    fn letter<'a>(
        &'a self,
        plan: &'a Plan,
        consumer: &str,
        frame_max: usize,
        now: SystemTime,
    ) -> Result<Letter<'a>, Outcome> {
        let content = &self.record.content;
        let (exchange, routing_key) = self.address(plan, now);
        if exchange == Some(&content.exchange) && *routing_key == content.routing_key {
            return Err(Outcome::WouldLoop);
        }
        let fitted = match &self.form {
            Form::Retry(trail) | Form::Aside(trail, _) => {
                frame::fit_retry(copy::retry(content, trail), &content.payload, frame_max)
            }
            Form::DeadLetter(letter) => {
                let properties = copy::dead_letter(content, &letter.cause, consumer, self.record.origin());
                frame::fit_dead_letter(properties, &content.payload, frame_max, exchange.is_none())
            }
        };
        let (properties, body) = fitted.ok_or(Outcome::TooLarge)?;
        Ok(Letter { exchange, routing_key, properties, body })
    }

    fn problem(&self, plan: &Plan, now: SystemTime, outcome: &Outcome) -> Option<String> {
        Some(match (outcome, self.address(plan, now)) {
            (Outcome::Stored, _) => return None,
            (Outcome::Returned, (None, queue)) => format!("queue {queue} was gone, and is back"),
            (Outcome::Returned, (Some(exchange), key)) => {
                format!("exchange {exchange} routes the key {:?} to no queue; bind one", key.as_str())
            }
            (Outcome::Nacked, (None, queue)) => format!("queue {queue} refused them; check its length limit"),
            (Outcome::Nacked, (Some(exchange), _)) => {
                format!("a queue behind exchange {exchange} refused them; check its length limit")
            }
            (Outcome::Refused(why), _) => why.clone(),
            (Outcome::TooLarge, _) => {
                "a message's own headers pass this connection's frame_max; raise it, or use a `dlq`".to_owned()
            }
            (Outcome::WouldLoop, _) => "a dead letter would be routed as its original was, and so come back; set \
                                        another `dead_letter_exchange`, or a `dead_letter_routing_key`"
                .to_owned(),
            (Outcome::Unknown, _) => "the broker did not confirm them".to_owned(),
        })
    }
}
