//! Carrying reads and writes of the retry log to the clients that do them.

use std::sync::Arc;
use std::time::Instant;

use steadfast::Error;

use super::Driver;
use super::assignment::client_error;
use crate::reader::loader::Loader;
use crate::reader::restore::Restore;

/// Writes that may be unconfirmed, however small the buffer is.
const MIN_UNCONFIRMED: usize = 1024;

impl Driver {
    pub(super) fn write(&mut self, now: Instant, may_send: bool) -> Result<(), Error> {
        for (write, offset) in self.writer.confirmed(now)? {
            self.partitions.confirm(write, offset);
        }
        if may_send {
            let mut writes = std::mem::take(&mut self.partitions.output.writes);
            self.writer.send(now, &mut writes, |write| self.partitions.still_wants(write));
            self.partitions.output.writes = writes;
        }
        self.partitions.answer_flush();
        Ok(())
    }

    /// Whether to take no more work, since each message may add a write.
    pub(super) fn is_congested(&self) -> bool {
        // Writes that are left unsent mean that the producer's queue is full.
        !self.partitions.output.writes.is_empty()
            || self.writer.unconfirmed() >= self.link.limits.messages.max(MIN_UNCONFIRMED)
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
        let wanted: Vec<_> =
            self.partitions.iter().filter(|it| it.is_restoring()).map(|it| (it.epoch, it.start())).collect();
        // This member's own late writes for partitions that it lost must be in the log that it reads.
        if !wanted.is_empty() && self.writer.epochs_in_flight().all(|epoch| self.partitions.owns(epoch)) {
            self.restore =
                Some(Restore::start(Arc::clone(&self.plan), self.link.order, wanted, self.link.health.clone())?);
        }
        Ok(())
    }
}
