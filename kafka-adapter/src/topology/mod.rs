//! Checks source topics, and checks or creates their retry and dead-letter topics.

mod cluster;
mod needs;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cluster::{Admin, Listing, Presence};
pub(crate) use needs::Shape;
use needs::{Needs, Role, Settings};
use rdkafka::client::{Client, ClientContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
pub(crate) use report::Report;
use steadfast::Error;
use tokio::runtime::Handle;

use crate::settings::{Plan, Route};

/// Short enough that a stop while starting still meets its deadline.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(3);
/// For listing a cluster that has proved too large for that.
const LONG_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a new topic may take to be known to every broker.
const SETTLING_TIME: Duration = Duration::from_secs(3);
/// Up to this many sources, asking for each topic is cheaper than listing a large cluster.
const FEW_SOURCES: usize = 4;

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

/// A topic's shape, or `None` if it does not exist.
pub(crate) fn shape(client: &Client<impl ClientContext>, topic: &str) -> Result<Option<Shape>, Problem> {
    match cluster::look_up(client, topic)? {
        Presence::Ready(shape) => Ok(Some(shape)),
        Presence::Missing => Ok(None),
        Presence::NotReady => Err(Problem::Passing(format!("topic {topic} is not ready"))),
        Presence::Forbidden => Err(Problem::Lasting(Error::Broker(format!(
            "this account may not use topic {topic}; allow it to describe, read and write it"
        )))),
    }
}

/// The topics that a route's copies need.
fn copies<'a>(plan: &Plan, route: &'a Route) -> impl Iterator<Item = (&'a str, Role)> + use<'a> {
    let retry = (!plan.in_place).then_some((route.retry.as_str(), Role::Retry));
    let dead_letters: BTreeSet<_> = route.destinations.values().chain([&route.dlq]).collect();
    retry.into_iter().chain(dead_letters.into_iter().map(|topic| (topic.as_str(), Role::DeadLetters)))
}

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    Ready,
    Refused,
    /// Too early to say. This outranks a refusal, so that the report is whole when it is made.
    Pending,
}

/// What one look at the cluster found.
#[derive(Default)]
pub(crate) struct Outcome {
    /// In the order of the routes.
    pub verdicts: Vec<Verdict>,
    pub report: Report,
    /// About the routes that are ready.
    pub warnings: BTreeSet<String>,
}

type Doubts = BTreeMap<(String, &'static str), Instant>;

pub(crate) struct Topology {
    plan: Arc<Plan>,
    runtime: Handle,
    admin: Option<Admin>,
    listing: Listing,
    list_timeout: Duration,
    settings: BTreeMap<String, Settings>,
    /// Since when each topic has been missing, or its settings unreadable, at this look and the one before.
    doubts: Doubts,
    earlier_doubts: Doubts,
    /// The topics that the cluster was asked to create, with its reason if it would not.
    requested: BTreeMap<String, Option<Code>>,
}

impl Topology {
    pub fn new(plan: Arc<Plan>, runtime: Handle) -> Self {
        Self {
            plan,
            runtime,
            admin: None,
            listing: Listing::new(),
            list_timeout: TIMEOUT,
            settings: BTreeMap::new(),
            doubts: Doubts::new(),
            earlier_doubts: Doubts::new(),
            requested: BTreeMap::new(),
        }
    }

    /// Ends a series of looks, so that the next one tries everything again.
    pub fn forget(&mut self) {
        self.admin = None;
        self.listing.clear();
        self.settings.clear();
        self.requested.clear();
    }

    /// Finds out which topics exist, for [`ensure`](Self::ensure) to work from. With a pattern, that is all of them.
    pub fn look(&mut self, client: &Client<impl ClientContext>) -> Result<Vec<String>, Problem> {
        let naming = &self.plan.naming;
        if naming.has_pattern() || naming.topics.len() > FEW_SOURCES {
            let listing = cluster::list(client, self.list_timeout);
            if matches!(listing, Err(KafkaError::MetadataFetch(Code::OperationTimedOut))) {
                self.list_timeout = LONG_TIMEOUT;
            }
            self.listing = listing?;
        } else {
            for route in naming.topics.iter().filter_map(|topic| self.plan.route(topic)) {
                for topic in copies(&self.plan, &route).map(|(topic, _)| topic).chain([route.source.as_str()]) {
                    self.listing.insert(topic.to_owned(), cluster::look_up(client, topic)?);
                }
            }
        }
        Ok(self.listing.keys().cloned().collect())
    }

    /// Judges each route, and asks for the topics that are missing. Look and call again while any is pending.
    pub fn ensure(&mut self, client: &Client<impl ClientContext>, routes: &[Arc<Route>]) -> Result<Outcome, Problem> {
        let plan = Arc::clone(&self.plan);
        self.earlier_doubts = std::mem::take(&mut self.doubts);
        let mut existing = BTreeSet::new();
        for route in routes {
            for topic in copies(&plan, route).map(|(topic, _)| topic).chain([route.source.as_str()]) {
                // Only asking by name tells a hidden topic from one that is slow to appear.
                if !self.listing.contains_key(topic) && self.is_awaited(topic) && !self.doubt(topic, "missing") {
                    self.listing.insert(topic.to_owned(), cluster::look_up(client, topic)?);
                }
                existing.extend(matches!(self.presence(topic), Presence::Ready(_)).then_some(topic));
            }
        }
        if !existing.is_empty() {
            self.settings = self.admin()?.settings(&Vec::from_iter(existing))?;
        }
        let (mut outcome, mut to_create) = (Outcome::default(), BTreeMap::new());
        for route in routes {
            let verdict = self.judge(route, &mut outcome, &mut to_create);
            outcome.verdicts.push(verdict);
        }
        if !to_create.is_empty() {
            let refused = self.admin()?.create(&to_create)?;
            for topic in to_create.into_keys() {
                match refused.get(topic) {
                    Some(Code::RequestTimedOut | Code::NotController | Code::ThrottlingQuotaExceeded) => {}
                    reason => drop(self.requested.insert(topic.to_owned(), reason.copied())),
                }
            }
        }
        Ok(outcome)
    }

    fn judge<'a>(&mut self, route: &'a Route, outcome: &mut Outcome, create: &mut BTreeMap<&'a str, Needs>) -> Verdict {
        let (name, report, mut warnings) = (route.source.as_str(), &mut outcome.report, Vec::new());
        let source = match self.presence(name) {
            Presence::Ready(shape) => Some(shape),
            Presence::NotReady => return Verdict::Pending,
            Presence::Missing if self.doubt(name, "missing") => return Verdict::Pending,
            Presence::Missing | Presence::Forbidden => {
                report.fault(format!(
                    "topic {name} does not exist, or is hidden from this account; create it, allow it, or correct `topics`"
                ));
                None
            }
        };
        if source.is_some() && !self.settings.contains_key(name) {
            warnings.push(format!(
                "topic {name} has settings that this account cannot read, so its copies may get too low a size limit \
                 or min.insync.replicas; allow DescribeConfigs"
            ));
        }
        let mut verdict = if source.is_some() { Verdict::Ready } else { Verdict::Refused };
        for (topic, role) in copies(&self.plan, route) {
            let needs = source.map(|source| Needs::new(role, source, self.settings.get(name)));
            let refusal = self.requested.get(topic).copied().flatten();
            verdict = verdict.max(match (self.presence(topic), needs) {
                (Presence::NotReady, _) => Verdict::Pending,
                (Presence::Ready(_), _) if self.may_become_readable(topic, role) => Verdict::Pending,
                (Presence::Ready(shape), _) => {
                    let found = needs.unwrap_or(Needs::new(role, shape, None)).audit(shape, self.settings.get(topic));
                    found.faults.iter().for_each(|fault| report.fault(format!("topic {topic} {fault}")));
                    warnings.extend(found.warnings.iter().map(|warning| format!("topic {topic} {warning}")));
                    if found.faults.is_empty() { Verdict::Ready } else { Verdict::Refused }
                }
                (Presence::Missing, Some(needs)) if self.plan.create_topics && refusal.is_none() => {
                    if !self.is_awaited(topic) {
                        create.entry(topic).and_modify(|shared| shared.include(&needs)).or_insert(needs);
                    }
                    Verdict::Pending
                }
                // It will be created once its source is there.
                (Presence::Missing, None) if self.plan.create_topics => Verdict::Refused,
                (Presence::Missing, _) if !self.plan.create_topics && self.doubt(topic, "missing") => Verdict::Pending,
                (Presence::Missing | Presence::Forbidden, _) => {
                    refusal.iter().for_each(|code| report.fault(format!("topic {topic} cannot be created ({code})")));
                    report.missing(topic, role, needs);
                    Verdict::Refused
                }
            });
        }
        if verdict == Verdict::Ready {
            outcome.warnings.extend(warnings);
        }
        verdict
    }

    fn presence(&self, topic: &str) -> Presence {
        self.listing.get(topic).copied().unwrap_or(Presence::Missing)
    }

    /// Whether the cluster has agreed to create it.
    fn is_awaited(&self, topic: &str) -> bool {
        self.requested.get(topic) == Some(&None)
    }

    fn may_become_readable(&mut self, topic: &str, role: Role) -> bool {
        role == Role::Retry && !self.settings.contains_key(topic) && self.doubt(topic, "unreadable")
    }

    /// Whether this may be only because the topic was created a moment ago.
    fn doubt(&mut self, topic: &str, about: &'static str) -> bool {
        let subject = (topic.to_owned(), about);
        let since = self.earlier_doubts.get(&subject).copied().unwrap_or_else(Instant::now);
        self.doubts.entry(subject).or_insert(since).elapsed() < SETTLING_TIME
    }

    fn admin(&mut self) -> Result<&Admin, Problem> {
        let admin = self.admin.take().map_or_else(|| Admin::new(&self.plan, &self.runtime), Ok)?;
        Ok(self.admin.insert(admin))
    }
}
