//! Declares what is missing from the broker, and gathers what is still wrong.

use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::protocol::AMQPSoftError;
use lapin::protocol::AMQPSoftError::{ACCESSREFUSED, NOTFOUND, PRECONDITIONFAILED};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, Connection, ExchangeKind};

use crate::connection::within;
use crate::fault::{Fault, channel_refusal, is_missing};
use crate::settings::{DeadLetters, Plan};
use crate::topology::{Queue, quorum};

/// A node that has lost its cluster's majority may never answer.
const TIMEOUT: Duration = Duration::from_secs(30);

/// How much to look at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The queues that copies go to.
    Copies,
    /// The source as well.
    Session,
    /// Mistakes of configuration as well, which are looked for once.
    Start,
}

/// Returns a sentence for each thing that is wrong.
pub(crate) async fn set_up(plan: &Plan, connection: &Connection, scope: Scope) -> Result<Vec<String>, Fault> {
    let mut setup = Setup { plan, connection, scope, channel: None, findings: Vec::new() };
    within(TIMEOUT, async { Ok(setup.run().await?) }).await?;
    Ok(setup.findings)
}

struct Setup<'a> {
    plan: &'a Plan,
    connection: &'a Connection,
    scope: Scope,
    channel: Option<Channel>,
    findings: Vec<String>,
}

type Refusal = Option<(AMQPSoftError, String)>;

impl Setup<'_> {
    async fn run(&mut self) -> lapin::Result<()> {
        let plan = self.plan;
        let has_source = self.scope == Scope::Copies || self.source().await?;
        // A misspelt source must not leave a set of queues behind.
        if has_source || !plan.create_queues {
            for queue in plan.retry_queues() {
                self.retry_queue(&queue, plan.create_queues).await?;
            }
            for name in plan.dead_letter_queues() {
                self.any_queue(name, plan.create_queues).await?;
            }
        }
        if let (DeadLetters::Exchange { name, .. }, Scope::Start) = (&plan.dead_letters, self.scope) {
            self.exchange(name).await?;
        }
        match self.channel.take().filter(|channel| channel.status().connected()) {
            Some(channel) => channel.close(200, "OK".into()).await,
            None => Ok(()),
        }
    }

    /// Says whether it exists.
    async fn source(&mut self) -> lapin::Result<bool> {
        let Plan { source, declare_source, bindings, .. } = self.plan;
        if !self.any_queue(source, *declare_source).await? {
            return Ok(false);
        }
        for (exchange, key) in bindings {
            let (channel, options) = (self.channel().await?, QueueBindOptions::default());
            let bound =
                channel.queue_bind(source.clone(), exchange.clone(), key.clone(), options, FieldTable::default());
            if let Some((_, why)) = refusal(bound.await)? {
                self.findings.push(format!("queue {source} cannot be bound to exchange {exchange}: {why}"));
            }
        }
        if self.scope == Scope::Start && self.is_auto_delete(source).await? {
            self.findings.push(format!(
                "queue {source} is auto-delete, so a pause would delete it and its messages; use one that is not"
            ));
        }
        Ok(true)
    }

    /// AMQP shows a queue's flags only in refusing a declaration, which names the first that differs. This one's
    /// length limit is invalid, so it can neither match a queue nor create one. It needs the configure permission.
    async fn is_auto_delete(&mut self, name: &ShortString) -> lapin::Result<bool> {
        let mut invalid = FieldTable::default();
        invalid.insert("x-max-length".into(), AMQPValue::LongInt(-1));
        for durable in [true, false] {
            let options = QueueDeclareOptions { durable, ..QueueDeclareOptions::default() };
            match self.declare(name, options, invalid.clone()).await? {
                Some((_, why)) if why.contains("inequivalent arg 'durable'") => {}
                refused => return Ok(refused.is_some_and(|(_, why)| why.contains("inequivalent arg 'auto_delete'"))),
            }
        }
        Ok(false)
    }

    /// A queue that is used as it is, if it exists. Says whether it does.
    async fn any_queue(&mut self, name: &ShortString, create: bool) -> lapin::Result<bool> {
        if self.exists(name).await? {
            return Ok(true);
        }
        let finding = if !create {
            format!("queue {name} does not exist; declare the queue, or correct its name")
        } else if let Some((_, why)) = self.declare(name, durable(), quorum()).await? {
            format!("queue {name} does not exist, and cannot be created: {why}")
        } else {
            return Ok(true);
        };
        self.findings.push(finding);
        Ok(false)
    }

    /// A queue that must have our arguments. Declaring it compares them, if the account may.
    async fn retry_queue(&mut self, Queue { name, arguments }: &Queue<'_>, create: bool) -> lapin::Result<()> {
        if !create && !self.exists(name).await? {
            self.findings.push(format!("queue {name} does not exist"));
        } else if create || self.scope == Scope::Start {
            let finding = match self.declare(name, durable(), arguments.clone()).await? {
                None => return Ok(()),
                Some((ACCESSREFUSED, _)) if self.exists(name).await? => return Ok(()),
                Some((PRECONDITIONFAILED, why)) if why.contains("inequivalent") => {
                    format!("queue {name} has other arguments; empty and delete it, or set `prefix`: {why}")
                }
                Some((_, why)) => format!("queue {name} cannot be created: {why}"),
            };
            self.findings.push(finding);
        }
        Ok(())
    }

    async fn exchange(&mut self, name: &ShortString) -> lapin::Result<()> {
        let passive = ExchangeDeclareOptions { passive: true, ..ExchangeDeclareOptions::default() };
        let channel = self.channel().await?;
        let found = channel.exchange_declare(name.clone(), ExchangeKind::Direct, passive, FieldTable::default()).await;
        if let Some((NOTFOUND, _)) = refusal(found)? {
            self.findings.push(format!("exchange {name} does not exist; declare it, or correct its name"));
        }
        Ok(())
    }

    /// A queue that the account may not ask about is taken to exist. If it does not, using it says so.
    async fn exists(&mut self, name: &ShortString) -> lapin::Result<bool> {
        let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
        Ok(!matches!(self.declare(name, passive, FieldTable::default()).await?, Some((NOTFOUND, _))))
    }

    async fn declare(
        &mut self,
        name: &ShortString,
        options: QueueDeclareOptions,
        arguments: FieldTable,
    ) -> lapin::Result<Refusal> {
        refusal(self.channel().await?.queue_declare(name.clone(), options, arguments).await)
    }

    /// Each refusal closes the channel.
    async fn channel(&mut self) -> lapin::Result<Channel> {
        if let Some(channel) = self.channel.as_ref().filter(|channel| channel.status().connected()) {
            return Ok(channel.clone());
        }
        Ok(self.channel.insert(self.connection.create_channel().await?).clone())
    }
}

fn durable() -> QueueDeclareOptions {
    QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() }
}

fn refusal<T>(result: lapin::Result<T>) -> lapin::Result<Refusal> {
    let Err(error) = result else { return Ok(None) };
    match channel_refusal(&error) {
        Some((kind, why)) if kind != NOTFOUND || is_missing(why) => Ok(Some((kind, why.to_owned()))),
        _ => Err(error),
    }
}
