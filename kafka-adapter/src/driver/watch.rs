//! What librdkafka does not report: a topic that was recreated, and on the newer protocol a coordinator that is silent.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use steadfast::Error;

use super::Driver;
use super::assignment::client_error;
use crate::group::Group;
use crate::offsets::list;
use crate::settings::Plan;
use crate::source::spawn;
use crate::topic_ids::{self, TopicIds};
use crate::topology::TIMEOUT;

const INTERVAL: Duration = Duration::from_secs(2);
/// Only the broker knows the session's length. This is under what a classic group gets by default.
const LONGEST_SILENCE: Duration = Duration::from_secs(8);
const SUBJECT: &str = "coordinator";

/// What the watching thread has seen.
pub(super) struct Watch(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    ids: Option<TopicIds>,
    silent_since: Option<Instant>,
}

impl Watch {
    /// It ends with the member.
    pub fn start(plan: Arc<Plan>, group: Weak<Group>) -> Result<Self, Error> {
        let seen = Arc::<Mutex<Seen>>::default();
        let shared = Arc::clone(&seen);
        spawn("steadfast-watch", move || {
            loop {
                thread::sleep(INTERVAL);
                let Some(group) = group.upgrade() else { return };
                let routes = plan.routes();
                if let Some(route) = routes.first().filter(|_| plan.properties.is("group.protocol", "consumer")) {
                    shared.lock().silent_since.get_or_insert_with(Instant::now);
                    if group.consumer.committed_offsets(list([(&*route.source, 0)]), TIMEOUT).is_err() {
                        continue;
                    }
                }
                shared.lock().silent_since = None;
                let ids = topic_ids::look_up(group.consumer.client(), routes.iter().map(|route| &*route.source));
                shared.lock().ids = Some(ids);
            }
        })?;
        Ok(Self(seen))
    }
}

impl Driver {
    /// Acts on what was seen, and says whether the group has been heard from lately.
    pub(super) fn heed_watch(&mut self, now: Instant) -> Result<bool, Error> {
        let (ids, silent_since) = {
            let mut seen = self.watch.0.lock();
            (seen.ids.take(), seen.silent_since)
        };
        for (ended, start) in ids.iter().flat_map(|ids| self.partitions.follow_topic_ids(ids)) {
            let (consumer, topic, partition) = (&self.link.consumer, &start.route.source, start.number);
            tracing::warn!(consumer, topic, partition, "the topic was recreated; reading it from its start");
            self.pauses.restart(&self.group, ended, &start).map_err(client_error)?;
        }
        let is_cut_off = silent_since.is_some_and(|since| now + INTERVAL > since + LONGEST_SILENCE);
        match (std::mem::replace(&mut self.is_cut_off, is_cut_off), is_cut_off) {
            (false, true) => {
                let problem = "the group's coordinator does not answer, so no call starts; check the cluster";
                self.link.health.problem(SUBJECT, problem);
                self.link.vouch(Duration::ZERO);
            }
            (true, false) => self.link.health.resolved(SUBJECT),
            _ => {}
        }
        Ok(!is_cut_off)
    }
}
