//! Keeps other processes from the file.
//!
//! SQLite's own lock is not enough. It ends when a failure closes the database, though claims are still held, and
//! whenever any code in the process closes that file.

use std::fs::{File, TryLockError};
use std::path::Path;

use super::fault::Fault;

pub(super) struct Lock(File);

impl Lock {
    pub fn take(database: &Path) -> Result<Self, Fault> {
        let mut path = database.as_os_str().to_owned();
        path.push("-lock");
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => Err(Fault::InUse),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }
}

impl Drop for Lock {
    /// Closing alone would leave it locked while a child that is being started has a copy of the descriptor.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}
