//! Stores copies, on a connection of its own: a resource alarm blocks a publishing connection, acks and all.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::ShortString;
use lapin::{Channel, Confirmation, Connection};
use steadfast::adapter::{Cause, Health, Id, Record, RetryState};

use crate::connection::{Fault, connect};
use crate::copy;
use crate::record::{self, AmqpRecord};
use crate::settings::Plan;

const SLOW: Duration = Duration::from_secs(3);
/// Room in the header frame for the other properties, and for the `x-death` that a delay queue adds.
const FRAME_RESERVE: usize = 3072;
pub(crate) const SUBJECT: &str = "copies";

/// A copy to store before its original is acknowledged.
pub(crate) struct Job {
    pub record: Arc<AmqpRecord>,
    pub form: Form,
    /// The engine's name for it, unless the adapter is moving it by itself.
    pub id: Option<Id>,
}

pub(crate) enum Form {
    Retry(RetryState),
    DeadLetter(Cause),
}

pub(crate) struct Publisher {
    plan: Arc<Plan>,
    consumer: String,
    health: Health,
    link: Option<(Connection, Channel)>,
}

/// What became of a batch.
pub(crate) struct Published {
    pub publisher: Publisher,
    pub stored: Vec<Job>,
    pub failed: Vec<Job>,
}

impl Publisher {
    pub async fn connect(plan: Arc<Plan>, consumer: &str, health: Health) -> Result<Self, Fault> {
        let mut publisher = Self { plan, consumer: consumer.to_owned(), health, link: None };
        publisher.open().await?;
        publisher.health.resolved(SUBJECT);
        Ok(publisher)
    }

    /// Declaring again on each connection also brings back a queue that was deleted.
    async fn open(&mut self) -> Result<Channel, Fault> {
        if let Some((_, channel)) = self.link.as_ref().filter(|(_, channel)| channel.status().connected()) {
            return Ok(channel.clone());
        }
        let connection = connect(&self.plan, format!("steadfast {} (copies)", self.consumer)).await?;
        self.plan.declare(&connection).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        self.link = Some((connection, channel.clone()));
        Ok(channel)
    }

    pub async fn publish(mut self, jobs: Vec<Job>) -> Published {
        let health = self.health.clone();
        let outcome = {
            let mut sending = pin!(self.send(&jobs));
            match tokio::time::timeout(SLOW, &mut sending).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    health.problem(
                        SUBJECT,
                        "publishing is blocked, so failed messages wait; check that the broker answers, and its alarms",
                    );
                    sending.await
                }
            }
        };
        let (stored, problem) = outcome.unwrap_or_else(|fault| {
            self.link = None;
            (vec![false; jobs.len()], Some(fault.text))
        });
        if let Some(problem) = problem {
            health.problem(SUBJECT, format!("cannot store copies, so their messages wait: {problem}"));
        }
        let mut stored = stored.into_iter();
        let (stored, failed) = jobs.into_iter().partition(|_| stored.next() == Some(true));
        Published { publisher: self, stored, failed }
    }

    /// Returns which jobs were stored, and why the others were not.
    async fn send(&mut self, jobs: &[Job]) -> Result<(Vec<bool>, Option<String>), Fault> {
        let channel = self.open().await?;
        let negotiated = self.link.as_ref().map_or(0, |(connection, _)| connection.configuration().frame_max());
        let frame_max = if negotiated == 0 { usize::MAX } else { negotiated as usize };
        let now = SystemTime::now();
        let queues: Vec<&ShortString> = jobs.iter().map(|job| job.queue(&self.plan, now)).collect();
        let mandatory = BasicPublishOptions { mandatory: true, ..BasicPublishOptions::default() };
        let (channel, consumer) = (&channel, &self.consumer);
        let confirmations = try_join_all(jobs.iter().zip(&queues).map(|(job, &queue)| async move {
            let content = &job.record.content;
            let properties = match &job.form {
                Form::Retry(state) => copy::retry(content, *state),
                Form::DeadLetter(cause) => copy::dead_letter(content, cause, consumer, job.record.origin()),
            };
            // The broker would close the connection, and so fail the whole batch.
            if record::table_size(properties.headers().as_ref()) + FRAME_RESERVE > frame_max {
                return Ok(Confirmation::NotRequested);
            }
            channel.basic_publish("".into(), queue.clone(), mandatory, &content.payload, properties).await?.await
        }))
        .await?;

        // A returned message is acked too, and lapin may attach its return to another message's confirm. So a
        // return counts against every copy in the batch that was bound for its queue.
        let missing: Vec<&ShortString> = confirmations.iter().filter_map(returned_from).collect();
        let stored: Vec<bool> = (confirmations.iter().zip(&queues))
            .map(|(confirmation, queue)| confirmation.is_ack() && !missing.contains(queue))
            .collect();
        let problem = stored.iter().position(|stored| !stored).map(|index| match queues[index] {
            _ if confirmations[index] == Confirmation::NotRequested => {
                "a message's headers leave no room for ours; raise the broker's frame_max".to_owned()
            }
            queue if missing.contains(&queue) => format!("queue {queue} is gone, and will be declared again"),
            queue => format!("queue {queue} refused them; check its length limit"),
        });
        if !missing.is_empty() {
            self.link = None;
        }
        Ok((stored, problem))
    }
}

fn returned_from(confirmation: &Confirmation) -> Option<&ShortString> {
    match confirmation {
        Confirmation::Ack(returned) | Confirmation::Nack(returned) => Some(&returned.as_ref()?.delivery.routing_key),
        Confirmation::NotRequested => None,
    }
}

impl Job {
    fn queue<'a>(&self, plan: &'a Plan, now: SystemTime) -> &'a ShortString {
        match self.form {
            Form::Retry(state) => plan.queue_for(state.waiting(now).delay),
            Form::DeadLetter(_) => &plan.dlq,
        }
    }
}
