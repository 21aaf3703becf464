//! Carrying reads and writes of the retry log to the clients that do them.

use std::sync::Arc;
use std::time::Instant;

use rdkafka::consumer::CommitMode;
use steadfast::Error;

use super::assignment::client_error;
use super::{Driver, try_commit};
use crate::reader::loader::Loader;
use crate::reader::restore::Restore;

impl Driver {
    pub(super) fn write(&mut self, now: Instant, may_send: bool) -> Result<(), Error> {
        self.writer.confirm(now, &mut self.partitions)?;
        if may_send {
            self.partitions.commit_past_killers(|it| try_commit(&self.group, &self.link, [it], CommitMode::Sync));
            self.writer.send(now, &mut self.partitions);
        }
        self.partitions.answer_flush();
        Ok(())
    }

    pub(super) fn is_congested(&self) -> bool {
        self.writer.outbox.is_congested(&self.partitions, self.link.limits.messages)
    }

    pub(super) fn load(&mut self) -> Result<(), Error> {
        if !self.partitions.output.loads.is_empty() && !self.is_congested() {
            let loader = match &mut self.loader {
                Some(loader) => loader,
                none => none.insert(Loader::start(Arc::clone(&self.plan), self.link.health.clone())?),
            };
            loader.request(std::mem::take(&mut self.partitions.output.loads));
        }
        for (load, entry) in self.loader.iter().flat_map(Loader::results) {
            let (epoch, at) = (load.epoch, load.at);
            if let Some(start) = self.partitions.loaded(load, entry) {
                tracing::warn!(
                    consumer = self.link.consumer,
                    topic = start.route.retry,
                    partition = at.log_partition,
                    at.offset,
                    "a parked entry has moved; reading the log again, and some work may be repeated"
                );
                self.pauses.restart(&self.group, epoch, &start).map_err(client_error)?;
            }
        }
        Ok(())
    }

    pub(super) fn advance_restore(&mut self) -> Result<(), Error> {
        if let Some(restore) = &self.restore {
            if !restore.poll(|epoch, restored| self.partitions.restore(epoch, restored)) {
                return Ok(());
            }
            self.restore = None;
        }
        let wanted = self.writer.outbox.restorable(&self.partitions);
        if !wanted.is_empty() {
            self.restore =
                Some(Restore::start(Arc::clone(&self.plan), self.link.order, wanted, self.link.health.clone())?);
        }
        Ok(())
    }
}
