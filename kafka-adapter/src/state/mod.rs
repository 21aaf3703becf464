//! What a member knows of its partitions and their retry logs. Nothing here does I/O or reads a clock.

pub(crate) mod entry;
mod floors;
pub(crate) mod lease;
mod ledger;
pub(crate) mod notes;
pub(crate) mod outbox;
pub(crate) mod output;
pub(crate) mod partition;
pub(crate) mod partitions;
pub(crate) mod reading;
mod retry_log;
pub(crate) mod scan;
mod spares;
pub(crate) mod sweep;
#[cfg(test)]
mod tests;
