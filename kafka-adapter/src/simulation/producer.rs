//! A member's writes on their way: in order for each target, and independent across targets.

use std::collections::{BTreeMap, VecDeque};

use steadfast::adapter::{Cause, Letter};
use steadfast::testing::DeadLetter;
use tokio::time::Instant;

use super::audit::index_of;
use super::cluster::{Body, Cluster, GROUP, Request, test_message};
use super::plan::Target;
use super::rare::Rare;
use crate::state::entry;
use crate::state::outbox::Number;
use crate::state::output::{Purpose, Write};

pub struct Producer {
    process: usize,
    pipes: BTreeMap<Target, Pipe>,
}

#[derive(Default)]
struct Pipe {
    requests: VecDeque<Flight>,
    answers: VecDeque<Answer>,
    /// A tombstone was refused, and the member has yet to hear of it.
    is_refusing: bool,
}

struct Flight {
    number: Number,
    arrives: Instant,
    request: Request,
    /// What refuses a tombstone, such as a missing permission, is taken to last for those sent behind it unawares.
    doomed: bool,
}

struct Answer {
    number: Number,
    arrives: Instant,
    offset: Option<i64>,
    ends_refusal: bool,
}

fn is_tombstone(request: &Request) -> bool {
    matches!(request.body, Body::Entry { value: None, .. })
}

impl Producer {
    pub fn new(process: usize) -> Self {
        Self { process, pipes: BTreeMap::new() }
    }

    pub fn is_full(&self, cluster: &Cluster) -> bool {
        let queued: usize = self.pipes.values().map(|pipe| pipe.requests.len() + pipe.answers.len()).sum();
        queued >= cluster.network.producer_queue
    }

    pub fn is_writing_to_log(&self, cluster: &Cluster, partition: i32) -> bool {
        let to_log = self.pipes.range(..Target::DeadLetters).flat_map(|(_, pipe)| &pipe.requests);
        to_log.map(|flight| &cluster.audit.fates[flight.request.message]).any(|it| it.arrival.partition == partition)
    }

    pub fn produce(&mut self, cluster: &mut Cluster, number: Number, write: &Write, tenure: u32) {
        let (content, partition) = (&write.record.content, write.record.partition);
        let entry = |address: entry::Address, value| {
            let (log_partition, key) = (address.log_partition, write.key(address, GROUP).into());
            (Target::Log(log_partition), Body::Entry { log_partition, key, value })
        };
        let (target, body) = match write.purpose {
            Purpose::Put { address, state, receipt, .. } => {
                cluster.audit.reach_if(receipt.is_none(), Rare::StragglerStored);
                entry(address, Some((entry::encode(state, content).unwrap(), state)))
            }
            Purpose::Tombstone { address, .. } => entry(address, None),
            Purpose::DeadLetter {
                letter: Letter { cause: Cause { reason, attempts, ref error }, holds_key, .. },
                ..
            } => {
                let letter = DeadLetter {
                    message: test_message(content),
                    reason,
                    attempts,
                    error: error.clone(),
                    destination: None,
                };
                (Target::DeadLetters, Body::DeadLetter { letter, holds_key })
            }
        };
        let original = cluster.source[partition as usize].iter().find(|it| it.offset == content.offset).unwrap();
        let request = Request { message: index_of(original.payload.as_ref().unwrap()), tenure, body };
        let pipe = self.pipes.entry(target).or_default();
        let (arrives, doomed) = (Instant::now() + cluster.latency(), pipe.is_refusing && is_tombstone(&request));
        pipe.requests.push_back(Flight { number, arrives, request, doomed });
    }

    /// Lets the cluster have the requests that have arrived by `until`.
    pub fn deliver(&mut self, cluster: &mut Cluster, until: Instant) {
        let was_alive = cluster.fleet.processes[self.process].alive;
        for (target, pipe) in &mut self.pipes {
            let applies = |(troubled, ends): &(Target, Instant)| troubled == target && *ends > Instant::now();
            while cluster.fleet.processes[self.process].alive == was_alive
                && !cluster.stalls.iter().any(applies)
                && let Some(Flight { number, request, doomed, .. }) =
                    pipe.requests.pop_front_if(|it| it.arrives <= until)
            {
                let refused = doomed || cluster.refusals.iter().any(applies) || cluster.goes_wrong();
                let ends_refusal = refused && !doomed && is_tombstone(&request);
                if ends_refusal {
                    cluster.audit.reach(Rare::TombstoneRefused);
                    pipe.is_refusing = true;
                    pipe.requests.iter_mut().for_each(|behind| behind.doomed = is_tombstone(&behind.request));
                }
                let mut offset = (!refused).then(|| cluster.store(self.process, request));
                if !refused && cluster.goes_wrong() {
                    cluster.audit.reach(Rare::StoredButUnconfirmed);
                    // A dead letter that is reported as failed is stored twice, which a graceful run would not allow.
                    offset = (cluster.rng.bool() || *target == Target::DeadLetters).then_some(-1);
                }
                let arrives = Instant::now() + cluster.latency();
                pipe.answers.push_back(Answer { number, arrives, offset, ends_refusal });
            }
        }
    }

    /// The next answer that has come: an offset, or `None` for a failure.
    pub fn answer(&mut self) -> Option<(Number, Option<i64>)> {
        self.pipes.values_mut().find_map(|pipe| {
            let answer = pipe.answers.pop_front_if(|answer| answer.arrives <= Instant::now())?;
            pipe.is_refusing &= !answer.ends_refusal;
            Some((answer.number, answer.offset))
        })
    }

    pub fn next_wake(&self) -> Option<Instant> {
        let fronts = self.pipes.values().flat_map(|pipe| {
            [pipe.requests.front().map(|flight| flight.arrives), pipe.answers.front().map(|answer| answer.arrives)]
        });
        fronts.flatten().filter(|&at| at > Instant::now()).min()
    }
}
