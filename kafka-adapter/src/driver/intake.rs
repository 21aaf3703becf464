//! Reading records, and pushing back when the engine has no room.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use rdkafka::Message;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use steadfast::Error;
use steadfast::adapter::{Delivery, Event, Flow, Intake, Record};

use super::Driver;
use super::assignment::{Owned, client_error};
use crate::record::Content;
use crate::source::{CONNECTION, failed, spawn, unreachable};
use crate::topology;

/// A pause throws the prefetch away, so a short wait only stops polling. Group events wait as long.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// The most records read before the engine gets them.
const BATCH: usize = 1024;
const PING_INTERVAL: Duration = Duration::from_secs(1);

impl Driver {
    pub(super) fn take_records(&mut self, now: Instant, mut flow: Flow) -> Result<(), Error> {
        // Writes that are left unsent mean that the producer's queue is full.
        if !self.output.writes.is_empty() || self.writer.unconfirmed() >= self.link.limits.messages.max(BATCH) {
            flow.messages = 0;
        }
        self.deliver(&mut flow);
        let full = !flow.has_room();
        let unwanted = |owned: &Owned| full || owned.is_restoring();
        if self.owned.iter().any(|owned| unwanted(owned) && !owned.paused && !owned.revoked) {
            let since = *self.blocked_since.get_or_insert(now);
            if flow.intake != Intake::Paused && now < since + PAUSE_AFTER {
                return Ok(());
            }
        }
        self.blocked_since = None;
        self.set_paused(unwanted)?;

        let group = Arc::clone(&self.group);
        let mut last = 0;
        for _ in 0..BATCH {
            match group.consumer.poll(Duration::ZERO) {
                Some(Ok(message)) => {
                    self.read(&message, &mut last);
                    self.deliver(&mut flow);
                    if !flow.has_room() {
                        break;
                    }
                }
                Some(Err(error)) => self.report(error)?,
                // An event looks like an empty queue, and only an empty queue's next record wakes this thread.
                None => match group.take_rebalance() {
                    Some(rebalance) => {
                        self.rebalance(rebalance)?;
                        break;
                    }
                    None if group.take_event() => {}
                    None => return Ok(()),
                },
            }
        }
        thread::current().unpark();
        Ok(())
    }

    fn set_paused(&mut self, unwanted: impl Fn(&Owned) -> bool) -> Result<(), Error> {
        let changing = |owned: &&Owned| !owned.revoked && owned.paused != unwanted(owned);
        let (to_resume, to_pause): (Vec<_>, Vec<_>) =
            self.owned.iter().filter(changing).partition(|owned| owned.paused);
        if !to_pause.is_empty() {
            self.group.pause(to_pause.iter().map(|owned| &owned.partition)).map_err(client_error)?;
        }
        if !to_resume.is_empty() {
            let partitions: Vec<_> = to_resume.iter().map(|owned| &owned.partition).collect();
            self.group.resume(&partitions).map_err(client_error)?;
        }
        self.owned.iter_mut().filter(|owned| !owned.revoked).for_each(|owned| owned.paused = unwanted(owned));
        Ok(())
    }

    /// `last` is where the previous record's partition was found. Records come in runs from one.
    fn read(&mut self, message: &BorrowedMessage<'_>, last: &mut usize) {
        let (topic, number) = (message.topic(), message.partition());
        let matches = |owned: &Owned| owned.partition.number == number && owned.partition.route.source == topic;
        if !self.owned.get(*last).is_some_and(matches) {
            let Some(index) = self.owned.iter().position(matches) else { return };
            *last = index;
        }
        let owned = &mut self.owned[*last];
        if !owned.revoked {
            owned.partition.read(Content::copy(message, self.output.spares.buffers()), &mut self.output);
        }
    }

    fn deliver(&mut self, flow: &mut Flow) {
        while flow.has_room()
            && let Some((record, state)) = self.output.deliveries.pop_front()
        {
            flow.spend(record.size());
            let (epoch, waiting) = (record.epoch, state.map(|state| state.waiting(SystemTime::now())));
            self.events.push(Event::Delivered(Delivery { record, epoch, waiting }));
        }
    }

    fn report(&mut self, error: KafkaError) -> Result<(), Error> {
        if let Some((code, reason)) = self.group.consumer.client().fatal_error() {
            return Err(failed(&self.plan, code, &reason));
        }
        // One broker of several going away is routine.
        if error.rdkafka_error_code() == Some(RDKafkaErrorCode::BrokerTransportFailure) {
            return Ok(());
        }
        if self.ping.as_ref().is_none_or(JoinHandle::is_finished) {
            self.link.health.problem(CONNECTION, unreachable(&self.plan, &self.group, &error.to_string()));
            let (group, plan, health) = (Arc::downgrade(&self.group), Arc::clone(&self.plan), self.link.health.clone());
            let ping = move || {
                loop {
                    thread::sleep(PING_INTERVAL);
                    let Some(group) = group.upgrade() else { return };
                    let exists = |topic: &str| matches!(topology::shape(group.consumer.client(), topic), Ok(Some(_)));
                    if plan.routes().iter().all(|route| exists(&route.source)) {
                        return health.resolved(CONNECTION);
                    }
                }
            };
            self.ping = Some(spawn("steadfast-ping", ping)?);
        }
        Ok(())
    }
}
