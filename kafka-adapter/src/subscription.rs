//! Keeps the member subscribed to the topics that are set up: those named, and those that a pattern finds.
//!
//! librdkafka's own patterns would subscribe to retry topics, and to a new topic before its copies have a place.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rdkafka::client::{Client, ClientContext};
use rdkafka::consumer::{BaseConsumer, Consumer};
use steadfast::Error;
use steadfast::adapter::Health;
use tokio::runtime::Handle;

use crate::clients::{Quiet, config_error};
use crate::group::Group;
use crate::keyring::Enrolled;
use crate::settings::{Plan, Route};
use crate::source::spawn;
use crate::topology::{Outcome, Problem, Topology, Verdict};

pub(crate) const SETTLING_PAUSE: Duration = Duration::from_millis(100);
const LOOK_INTERVAL: Duration = Duration::from_secs(30);
/// How long topics that are ready wait for those that are not, to save a rebalance.
const PATIENCE: Duration = Duration::from_secs(10);
const SUBJECT: &str = "topics";

type Routes = BTreeMap<String, Arc<Route>>;

pub(crate) struct Subscription {
    plan: Arc<Plan>,
    health: Health,
    topology: Topology,
    /// The topics of the first look that still exist. Only they can start at their end.
    original: Option<BTreeSet<String>>,
    /// The topics that match, and were logged as being left out.
    skipped: BTreeSet<String>,
    pending_since: Option<Instant>,
}

impl Subscription {
    pub fn new(plan: Arc<Plan>, health: Health, runtime: Handle) -> Self {
        let topology = Topology::new(Arc::clone(&plan), runtime);
        Self { plan, health, topology, original: None, skipped: BTreeSet::new(), pending_since: None }
    }

    /// Sets up the topics that are not subscribed to yet, and returns all that should be. Only a named topic can make
    /// it fail for good.
    pub fn prepare(&mut self, client: &Client<impl ClientContext>) -> Result<Routes, Problem> {
        let existing = self.topology.look(client)?;
        let wanted = self.choose(existing);
        let mut routes: Routes = self.plan.routes().into_iter().map(|route| (route.source.clone(), route)).collect();
        routes.retain(|topic, _| wanted.contains(topic));
        let original = self.original.get_or_insert_with(|| wanted.clone());
        original.retain(|topic| wanted.contains(topic));

        let (mut new, mut unnameable) = (Vec::new(), Vec::new());
        for topic in wanted.iter().filter(|topic| !routes.contains_key(*topic)) {
            match self.plan.naming.route(topic, self.plan.properties.starts_at_end && original.contains(topic)) {
                Ok(route) => new.push(Arc::new(route)),
                Err(error) => unnameable.push(format!("topic {topic} cannot be read: {error}")),
            }
        }
        let Outcome { verdicts, mut report, warnings } = self.topology.ensure(client, &new)?;
        let judged = |wanted| new.iter().zip(&verdicts).filter(move |(_, it)| **it == wanted).map(|(route, _)| route);
        if judged(Verdict::Pending).next().is_some() {
            if self.pending_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                return Err(Problem::Settling);
            }
            for route in judged(Verdict::Pending) {
                let slow = format!("topic {} or its copies are slow to appear; check the controller", route.source);
                if self.plan.naming.topics.contains(&route.source) {
                    self.start_afresh();
                    return Err(Problem::Passing(slow));
                }
                report.fault(slow);
            }
        }
        unnameable.into_iter().for_each(|fault| report.fault(fault));
        // A drain that left a topic out would end with its retries still waiting.
        if (self.plan.drain && !report.is_empty())
            || judged(Verdict::Refused).any(|route| self.plan.naming.topics.contains(&route.source))
        {
            return Err(Problem::Lasting(Error::Broker(report.describe(&self.plan, &new))));
        }
        if report.is_empty() {
            self.health.resolved(SUBJECT);
        } else {
            let report = report.describe(&self.plan, &Vec::from_iter(judged(Verdict::Refused).cloned()));
            self.health.problem(SUBJECT, format!("some topics that match `pattern` are not read. {report}"));
        }
        warnings.iter().for_each(|warning| tracing::warn!(group = self.plan.group, "{warning}"));
        routes.extend(judged(Verdict::Ready).map(|route| (route.source.clone(), Arc::clone(route))));
        self.start_afresh();
        Ok(routes)
    }

    fn start_afresh(&mut self) {
        self.pending_since = None;
        self.topology.forget();
    }

    fn choose(&mut self, existing: Vec<String>) -> BTreeSet<String> {
        let (naming, group) = (&self.plan.naming, &self.plan.group);
        let matching = existing.into_iter().filter(|topic| naming.matches(topic));
        let (skipped, mut wanted): (BTreeSet<_>, _) = matching.partition(|topic| naming.is_copy(topic));
        for topic in skipped.difference(&self.skipped) {
            tracing::info!(group, topic, "not reading what looks like a retry, dead-letter or internal topic");
        }
        self.skipped = skipped;
        wanted.extend(naming.topics.iter().cloned());
        if wanted.is_empty() && self.original.is_none() {
            tracing::warn!(
                group,
                "no topic matches `pattern` yet; it must match a whole name that this account can see"
            );
        }
        wanted
    }

    pub fn subscribe(&self, group: &Group, routes: Routes) -> Result<(), Error> {
        let before = self.plan.routes();
        if before.iter().map(|route| &route.source).eq(routes.keys()) {
            return Ok(());
        }
        // An assignment may arrive before the call returns.
        self.plan.set_routes(routes.clone());
        tracing::info!(group = self.plan.group, topics = routes.len(), "subscribing");
        if routes.is_empty() {
            group.consumer.unsubscribe();
            return Ok(());
        }
        group.consumer.subscribe(&Vec::from_iter(routes.keys().map(String::as_str))).map_err(|error| {
            self.plan.set_routes(before.into_iter().map(|route| (route.source.clone(), route)).collect());
            Error::Broker(format!("cannot subscribe ({error}); check `topics` and `group`"))
        })
    }

    /// With a pattern, follows the cluster's topics until the member is dropped.
    pub fn follow(mut self, group: Weak<Group>) -> Result<(), Error> {
        if !self.plan.naming.has_pattern() {
            return Ok(());
        }
        let interval = self.plan.properties.number("topic.metadata.refresh.interval.ms");
        let interval = interval.map_or(LOOK_INTERVAL, |millis| Duration::from_millis(millis.unsigned_abs()));
        // A client of its own, so that a slow look does not keep the member from leaving.
        let scout: Enrolled<BaseConsumer<Quiet>> =
            self.plan.admin_config().create_with_context(Quiet).map_err(config_error)?;
        let follow = move || {
            let mut next_look = Instant::now() + interval;
            loop {
                // Waits, and drains the client's log.
                let _ = scout.poll(SETTLING_PAUSE);
                if group.strong_count() == 0 {
                    return;
                }
                if Instant::now() >= next_look && self.update(scout.client(), &group) {
                    next_look = Instant::now() + interval;
                }
            }
        };
        spawn("steadfast-topics", follow).map(drop)
    }

    /// Returns false if it is worth looking again at once.
    fn update(&mut self, client: &Client<impl ClientContext>, group: &Weak<Group>) -> bool {
        let problem = match self.prepare(client) {
            Ok(routes) => match group.upgrade().map(|group| self.subscribe(&group, routes)) {
                Some(Err(error)) => error.to_string(),
                _ => return true,
            },
            Err(Problem::Settling) => return false,
            Err(Problem::Passing(problem)) => format!("{problem}; check that the cluster is reachable"),
            Err(Problem::Lasting(error)) => error.to_string(),
        };
        self.health.problem(SUBJECT, format!("cannot look for new topics: {problem}"));
        self.start_afresh();
        true
    }
}
