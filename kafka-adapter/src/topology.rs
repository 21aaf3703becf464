//! Checks the source topics at the start, and creates their retry and dead-letter topics.

use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::{Client, ClientContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use steadfast::Error;
use tokio::runtime::Handle;

use crate::clients::{Quiet, config_error};
use crate::settings::{Plan, Route};

/// Short enough that a stop while starting still meets its deadline.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(3);
/// Kafka's default, for a source whose settings this account may not read.
const DEFAULT_MAX_MESSAGE_BYTES: u64 = 1_048_588;
/// For what a copy adds, and for a codec that packs it less well than the producer's did.
const HEADROOM: u64 = 256 * 1024;

pub(crate) enum Problem {
    /// May pass by itself.
    Passing(String),
    /// A topic was just created, and is not yet known to every broker.
    Settling,
    Lasting(Error),
}

impl From<KafkaError> for Problem {
    fn from(error: KafkaError) -> Self {
        Self::Passing(error.to_string())
    }
}

fn lasting(problem: String) -> Problem {
    Problem::Lasting(Error::Broker(problem))
}

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub partitions: i32,
    replicas: i32,
}

/// A topic's shape, or `None` if it does not exist.
pub(crate) fn shape(client: &Client<impl ClientContext>, topic: &str) -> Result<Option<Shape>, Problem> {
    let metadata = client.fetch_metadata(Some(topic), TIMEOUT)?;
    let Some(found) = metadata.topics().first() else { return Ok(None) };
    let count = |length: usize| i32::try_from(length).unwrap_or(i32::MAX);
    match (found.error().map(Code::from), found.partitions()) {
        (Some(Code::UnknownTopicOrPartition | Code::UnknownTopic), _) => Ok(None),
        (Some(Code::TopicAuthorizationFailed), _) => {
            Err(lasting(format!("this account may not use topic {topic}; allow it to describe, read and write it")))
        }
        (None, all @ [first, ..]) => {
            Ok(Some(Shape { partitions: count(all.len()), replicas: count(first.replicas().len()) }))
        }
        (error, _) => Err(Problem::Passing(format!("topic {topic} is not ready ({error:?})"))),
    }
}

pub(crate) struct Topology<'a> {
    plan: &'a Plan,
    admin: AdminClient<Quiet>,
    runtime: &'a Handle,
    began: Instant,
}

impl<'a> Topology<'a> {
    pub fn new(plan: &'a Plan, runtime: &'a Handle) -> Result<Self, Error> {
        Ok(Self {
            plan,
            admin: plan.admin_config().create_with_context(Quiet).map_err(config_error)?,
            runtime,
            began: Instant::now(),
        })
    }

    pub fn ensure(&self, client: &Client<impl ClientContext>) -> Result<(), Problem> {
        let mut created = false;
        for route in &self.plan.routes {
            let source = match shape(client, &route.source)? {
                Some(source) => source,
                // One that was created a moment ago may not be known to this broker yet.
                None if self.began.elapsed() < TIMEOUT => return Err(Problem::Settling),
                None => {
                    return Err(lasting(format!(
                        "topic {} does not exist; create it, or correct `topics`",
                        route.source
                    )));
                }
            };
            let retry_policy = [
                ("cleanup.policy", "compact"),
                // Each takeover reads the log, and only closed segments are compacted.
                ("segment.ms", "600000"),
                ("segment.bytes", "104857600"),
                ("min.cleanable.dirty.ratio", "0.1"),
            ];
            let dlq_policy = [("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")];
            for (topic, policy) in [(&route.retry, &retry_policy[..]), (&route.dlq, &dlq_policy[..])] {
                if shape(client, topic)?.is_none() {
                    self.create(route, source, topic, policy)?;
                    created = true;
                } else {
                    self.check_policy(topic, policy[0].1)?;
                }
            }
        }
        if created { Err(Problem::Settling) } else { Ok(()) }
    }

    fn check_policy(&self, topic: &str, needed: &str) -> Result<(), Problem> {
        match self.setting(topic, "cleanup.policy")? {
            Some(policy) if policy != needed => Err(lasting(format!(
                "topic {topic} has cleanup.policy={policy}, which can lose messages; set it to {needed}"
            ))),
            Some(_) => Ok(()),
            None => {
                tracing::warn!(topic, "cannot read this topic's settings to check that its cleanup.policy is {needed}");
                Ok(())
            }
        }
    }

    fn create(&self, route: &Route, source: Shape, name: &str, policy: &[(&str, &str)]) -> Result<(), Problem> {
        let limit = self.setting(&route.source, "max.message.bytes")?.and_then(|bytes| bytes.parse().ok());
        let limit =
            limit.unwrap_or(DEFAULT_MAX_MESSAGE_BYTES).saturating_add(HEADROOM).min(i32::MAX as u64).to_string();
        let in_sync = self.setting(&route.source, "min.insync.replicas")?;
        let mut topic = NewTopic::new(name, source.partitions, TopicReplication::Fixed(source.replicas));
        topic.config.extend(policy);
        topic.config.push(("max.message.bytes", &limit));
        topic.config.extend(in_sync.as_deref().map(|replicas| ("min.insync.replicas", replicas)));
        match self.runtime.block_on(self.admin.create_topics([&topic], &options()))?.pop() {
            Some(Ok(_)) => tracing::info!(topic = name, partitions = source.partitions, "created a topic"),
            None | Some(Err((_, Code::TopicAlreadyExists))) => {}
            Some(Err((_, code @ (Code::RequestTimedOut | Code::NotController | Code::ThrottlingQuotaExceeded)))) => {
                return Err(Problem::Passing(format!("cannot create topic {name} yet ({code})")));
            }
            Some(Err((_, code))) => {
                let settings: Vec<_> = topic.config.iter().map(|(name, value)| format!("{name}={value}")).collect();
                return Err(lasting(format!(
                    "cannot create topic {name} ({code}); create it with {} partitions and {}",
                    source.partitions,
                    settings.join(", ")
                )));
            }
        }
        Ok(())
    }

    fn setting(&self, topic: &str, name: &str) -> Result<Option<String>, KafkaError> {
        let topic = ResourceSpecifier::Topic(topic);
        let described = self.admin.describe_configs([&topic], &options());
        let resource = self.runtime.block_on(described)?.pop().and_then(Result::ok);
        Ok(resource.and_then(|resource| resource.get(name)?.value.clone()))
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}
