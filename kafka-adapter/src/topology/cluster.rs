//! Asks the cluster about topics and creates them, many to a request.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, NewTopic, OwnedResourceSpecifier, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::{Client, ClientContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::MetadataTopic;
use tokio::runtime::Handle;

use super::needs::{Needs, Settings, Shape};
use super::{Problem, TIMEOUT};
use crate::clients::{Quiet, config_error};
use crate::keyring::Enrolled;
use crate::settings::Plan;

const TOPICS_PER_REQUEST: usize = 200;
/// A controller refuses a request that makes over 10,000 records.
const PARTITIONS_PER_REQUEST: i32 = 2000;

#[derive(Clone, Copy)]
pub(crate) enum Presence {
    Ready(Shape),
    Missing,
    /// This account may not know whether it exists.
    Forbidden,
    NotReady,
}

/// Topics by name. One that the account may not describe is left out of a listing of all.
pub(crate) type Listing = BTreeMap<String, Presence>;

fn presence(topic: &MetadataTopic) -> Presence {
    let count = |length: usize| i32::try_from(length).unwrap_or(i32::MAX);
    // A partition that is being moved has more replicas than the others.
    let replicas = topic.partitions().iter().map(|partition| count(partition.replicas().len())).min();
    match (topic.error().map(Code::from), replicas) {
        (Some(Code::UnknownTopicOrPartition | Code::UnknownTopic), _) => Presence::Missing,
        (Some(Code::TopicAuthorizationFailed), _) => Presence::Forbidden,
        (None, Some(replicas)) => Presence::Ready(Shape { partitions: count(topic.partitions().len()), replicas }),
        _ => Presence::NotReady,
    }
}

pub(super) fn look_up(client: &Client<impl ClientContext>, topic: &str) -> KafkaResult<Presence> {
    Ok(client.fetch_metadata(Some(topic), TIMEOUT)?.topics().first().map_or(Presence::Missing, presence))
}

pub(super) fn list(client: &Client<impl ClientContext>, timeout: Duration) -> KafkaResult<Listing> {
    let metadata = client.fetch_metadata(None, timeout)?;
    Ok(metadata.topics().iter().map(|topic| (topic.name().to_owned(), presence(topic))).collect())
}

/// Nothing can drain an admin client's log, so it must not be kept for long.
pub(super) struct Admin {
    client: Enrolled<AdminClient<Quiet>>,
    runtime: Handle,
}

impl Admin {
    pub fn new(plan: &Plan, runtime: &Handle) -> Result<Self, Problem> {
        let client = plan.admin_config().create_with_context(Quiet);
        Ok(Self { client: client.map_err(|error| Problem::Lasting(config_error(error)))?, runtime: runtime.clone() })
    }

    /// The settings of those topics that this account may read.
    pub fn settings(&self, topics: &[&str]) -> KafkaResult<BTreeMap<String, Settings>> {
        let mut all = BTreeMap::new();
        for topics in topics.chunks(TOPICS_PER_REQUEST) {
            let topics: Vec<_> = topics.iter().map(|topic| ResourceSpecifier::Topic(topic)).collect();
            let described = match self.runtime.block_on(self.client.describe_configs(&topics, &options())) {
                Err(KafkaError::AdminOp(Code::UnsupportedFeature | Code::ClusterAuthorizationFailed)) => break,
                described => described?,
            };
            // rdkafka drops a topic's error, and leaves it with no entries.
            for resource in described.into_iter().flatten().filter(|resource| !resource.entries.is_empty()) {
                if let OwnedResourceSpecifier::Topic(topic) = resource.specifier {
                    all.insert(
                        topic,
                        resource.entries.into_iter().filter_map(|it| Some((it.name, it.value?))).collect(),
                    );
                }
            }
        }
        Ok(all)
    }

    /// Creates topics, and returns the reasons for those that were refused.
    pub fn create(&self, topics: &BTreeMap<&str, Needs>) -> KafkaResult<BTreeMap<String, Code>> {
        let mut refused = self.create_with(topics.iter(), Needs::preferred)?;
        // Managed clusters fix some settings, and cap others.
        let disliked = |_: &String, code: &mut Code| matches!(code, Code::PolicyViolation | Code::InvalidConfig);
        let disliked: BTreeMap<_, _> = refused.extract_if(.., disliked).collect();
        let again = topics.iter().filter(|(name, _)| disliked.contains_key(**name));
        refused.extend(self.create_with(again, Needs::essential)?);
        Ok(refused)
    }

    fn create_with<'a>(
        &self,
        topics: impl Iterator<Item = (&'a &'a str, &'a Needs)>,
        settings: fn(&Needs) -> Vec<(&'static str, String)>,
    ) -> KafkaResult<BTreeMap<String, Code>> {
        let topics: Vec<_> = topics.map(|(name, needs)| (*name, needs.shape, settings(needs))).collect();
        let widest = topics.iter().map(|(_, shape, _)| shape.partitions).max().unwrap_or(1).max(1);
        let per_request = usize::try_from(PARTITIONS_PER_REQUEST / widest).unwrap_or(1).clamp(1, TOPICS_PER_REQUEST);
        let mut refused = BTreeMap::new();
        for topics in topics.chunks(per_request) {
            let mut request = Vec::new();
            for (name, shape, settings) in topics {
                let mut topic = NewTopic::new(name, shape.partitions, TopicReplication::Fixed(shape.replicas));
                topic.config.extend(settings.iter().map(|(name, value)| (*name, value.as_str())));
                request.push(topic);
            }
            for result in self.runtime.block_on(self.client.create_topics(&request, &options()))? {
                match result {
                    Ok(topic) => tracing::info!(topic, "created a topic"),
                    Err((_, Code::TopicAlreadyExists)) => {}
                    Err((topic, code)) => drop(refused.insert(topic, code)),
                }
            }
        }
        Ok(refused)
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}
