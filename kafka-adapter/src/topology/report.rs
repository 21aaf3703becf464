//! Says in one message all that a cluster lacks, for whoever administers it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::copies;
use super::needs::{Needs, Role};
use crate::settings::{Plan, Route};

#[derive(Default)]
pub(crate) struct Report {
    faults: BTreeSet<String>,
    /// The topics to create. Their needs are unknown while no source of theirs can be seen.
    missing: BTreeMap<String, (Role, Option<Needs>)>,
}

impl Report {
    pub fn fault(&mut self, fault: String) {
        self.faults.insert(fault);
    }

    pub(super) fn missing(&mut self, topic: &str, role: Role, needs: Option<Needs>) {
        match (self.missing.entry(topic.to_owned()).or_insert((role, None)), needs) {
            ((_, Some(known)), Some(needs)) => known.include(&needs),
            ((_, known), needs) => *known = known.or(needs),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.faults.is_empty() && self.missing.is_empty()
    }

    /// The ACLs are those that `routes` need, since an account cannot see which of them it has.
    pub fn describe(&self, plan: &Plan, routes: &[Arc<Route>]) -> String {
        let mut lines = vec![format!("Kafka is not set up for group {}.", plan.group)];
        let mut section = |heading: &str, items: Vec<String>| {
            lines.extend((!items.is_empty()).then(|| heading.to_owned()));
            lines.extend(items.iter().map(|item| format!("  {item}")));
        };
        section("Correct these:", self.faults.iter().cloned().collect());
        let topics = self.missing.iter().map(|(name, (role, needs))| format!("{name}: {}", recipe(*role, *needs)));
        section("These topics must exist:", topics.collect());
        section("This account needs these ACLs:", acls(plan, routes));
        lines.join("\n")
    }
}

fn recipe(role: Role, needs: Option<Needs>) -> String {
    let mut settings = Vec::new();
    if let Some(Needs { shape, .. }) = needs {
        settings =
            vec![("partitions", shape.partitions.to_string()), ("replication.factor", shape.replicas.to_string())];
    }
    settings.extend(needs.as_ref().map_or(role.settings(), Needs::essential));
    settings.push(("unclean.leader.election.enable", "false".into()));
    let settings: Vec<_> = settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let rest = ", with its source's replication.factor and min.insync.replicas, and a max.message.bytes 256 KiB higher";
    settings.join(" ") + if needs.is_some() { "" } else { rest }
}

/// Read and Write each include Describe.
fn acls(plan: &Plan, routes: &[Arc<Route>]) -> Vec<String> {
    let mut topics = BTreeMap::new();
    for route in routes {
        topics.insert(route.source.as_str(), "Read");
        for (topic, role) in copies(plan, route) {
            topics.insert(topic, if role == Role::Retry { "Read, Write" } else { "Write" });
        }
    }
    let topics = topics.iter().map(|(topic, operations)| format!("topic {topic}: {operations}, DescribeConfigs"));
    topics.chain([format!("group {}: Read", plan.group)]).collect()
}
