//! Reads parked entries back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use steadfast::Error;
use steadfast::adapter::Health;

use super::{RETRY_AFTER, Reader, TIMEOUT};
use crate::clients::{Quiet, config_error};
use crate::settings::Plan;
use crate::state::entry::Entry;
use crate::state::output::Load;
use crate::state::sweep::{Step, Sweep};

const SUBJECT: &str = "parked messages";
/// How long new requests may wait while nothing arrives.
const POLL: Duration = Duration::from_millis(5);
/// The most records read between two looks at the requests.
const BATCH: usize = 512;

type Found = Vec<(Load, Option<Entry>)>;

/// What its channels hold is bounded by the room that the engine has set aside for loads.
pub(crate) struct Loader {
    requests: Sender<Vec<Load>>,
    results: Receiver<Found>,
}

impl Loader {
    /// Results wake the calling thread.
    pub fn start(plan: Arc<Plan>, health: Health) -> Result<Self, Error> {
        let mut config = plan.log_reader_config();
        // What is fetched past the last entry that is wanted is wasted.
        config.set("enable.partition.eof", "false").set("max.partition.fetch.bytes", "262144");
        let reader =
            config.set("queued.max.messages.kbytes", "4096").create_with_context(Quiet).map_err(config_error)?;
        let ((requests, inbox), (outbox, results)) = (mpsc::channel(), mpsc::channel());
        let (sweeps, found, driver) = (BTreeMap::new(), Vec::new(), thread::current());
        let worker = Worker { plan, health, sweeps, found, outbox, driver, error: None };
        crate::source::spawn("steadfast-load", move || worker.run(&reader, &inbox))?;
        Ok(Self { requests, results })
    }

    pub fn request(&self, loads: Vec<Load>) {
        let _ = self.requests.send(loads);
    }

    pub fn results(&self) -> impl Iterator<Item = (Load, Option<Entry>)> {
        self.results.try_iter().flatten()
    }
}

struct Worker {
    plan: Arc<Plan>,
    health: Health,
    /// By topic and partition.
    sweeps: BTreeMap<String, BTreeMap<i32, Sweep>>,
    found: Found,
    outbox: Sender<Found>,
    driver: Thread,
    error: Option<KafkaError>,
}

impl Worker {
    fn run(mut self, reader: &Reader, inbox: &Receiver<Vec<Load>>) {
        let mut progress = Instant::now();
        loop {
            let loads = match inbox.try_recv() {
                Ok(loads) => loads,
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) => {
                    if self.sweeps.is_empty() {
                        // The client's own events, such as a token's expiry, are served only by a poll.
                        while reader.poll(Duration::ZERO).is_some() {}
                        progress = Instant::now();
                        inbox.recv_timeout(RETRY_AFTER).unwrap_or_default()
                    } else {
                        match self.read(reader) {
                            Ok(true) => progress = Instant::now(),
                            Ok(false) if progress.elapsed() < TIMEOUT => {}
                            stuck => {
                                self.restart(reader, stuck.err());
                                progress = Instant::now();
                            }
                        }
                        self.report();
                        continue;
                    }
                }
            };
            for load in loads {
                let sweeps = self.sweeps.entry(load.route.retry.clone()).or_default();
                sweeps.entry(load.at.log_partition).or_default().want(load);
            }
        }
    }

    /// Says whether any record came.
    fn read(&mut self, reader: &Reader) -> KafkaResult<bool> {
        for (topic, sweeps) in &mut self.sweeps {
            for (&partition, sweep) in &mut *sweeps {
                steer(reader, topic, partition, sweep)?;
            }
            sweeps.retain(|_, sweep| !sweep.is_done());
        }
        self.sweeps.retain(|_, sweeps| !sweeps.is_empty());
        let (mut wait, mut any) = (if self.sweeps.is_empty() { Duration::ZERO } else { POLL }, false);
        for _ in 0..BATCH {
            match reader.poll(std::mem::take(&mut wait)) {
                Some(Ok(message)) => {
                    any = true;
                    self.take(reader, &message)?;
                }
                Some(Err(error)) => self.error = Some(error),
                None => break,
            }
        }
        Ok(any)
    }

    fn take(&mut self, reader: &Reader, message: &BorrowedMessage<'_>) -> KafkaResult<()> {
        let (topic, partition) = (message.topic(), message.partition());
        let Some(sweep) = self.sweeps.get_mut(topic).and_then(|it| it.get_mut(&partition)) else { return Ok(()) };
        for load in sweep.reach(message.offset(), message.payload_len()) {
            let entry = load.entry_in(message.offset(), message.key(), message.payload(), &self.plan.group);
            self.found.push((load, entry));
        }
        steer(reader, topic, partition, sweep)
    }

    fn report(&mut self) {
        if !self.found.is_empty() {
            self.health.resolved(SUBJECT);
            let _ = self.outbox.send(std::mem::take(&mut self.found));
            self.driver.unpark();
        }
    }

    /// Nothing comes: the cluster is away, or the log ends before what is wanted.
    fn restart(&mut self, reader: &Reader, error: Option<KafkaError>) {
        let cause = error.or(self.error.take()).map_or("nothing came".to_owned(), |error| error.to_string());
        let problem = format!("cannot read from the retry topic ({cause}), so retries are late; check the cluster");
        self.health.problem(SUBJECT, problem);
        let _ = reader.unassign();
        for (topic, sweeps) in &mut self.sweeps {
            let held = crate::offsets::held(reader, topic, sweeps.keys().copied()).unwrap_or_default();
            for (partition, sweep) in sweeps {
                let end = held.get(partition).map_or(i64::MAX, |held| held.end);
                self.found.extend(sweep.restart(end).map(|load| (load, None)));
            }
        }
        thread::sleep(RETRY_AFTER);
    }
}

fn steer(reader: &Reader, topic: &str, partition: i32, sweep: &mut Sweep) -> KafkaResult<()> {
    let at = |offset| {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, partition, offset).map(|()| list)
    };
    match sweep.step() {
        None => Ok(()),
        Some(Step::Start(offset)) => reader.incremental_assign(&at(Offset::Offset(offset))?),
        Some(Step::Seek(offset)) => reader.seek(topic, partition, Offset::Offset(offset), TIMEOUT),
        Some(Step::Stop) => reader.incremental_unassign(&at(Offset::Invalid)?),
    }
}
