//! The stored format, and the SQL that reads and writes it.

use std::io::{ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as NO_CHECKPOINT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags, OptionalExtension};
use steadfast::dedup::{Key, MAX_BATCH};

use super::fault::Fault;

const APPLICATION_ID: [u8; 4] = *b"StDd";
const FORMAT: i32 = 1;
/// No less than a batch adds, so that sweeping keeps up.
const SWEEP_AT_ONCE: usize = MAX_BATCH;

/// Rows lie in the order of their arrival, so only the narrow index of keys is written at random. `expires` is in
/// milliseconds since 1970.
const SCHEMA: &str = "
    CREATE TABLE done (key BLOB NOT NULL UNIQUE, expires INTEGER NOT NULL, result BLOB) STRICT;
    CREATE INDEX done_by_expiry ON done (expires);";

/// A commit is one sync of the log, which is folded into the file at 16 MiB. The cache takes 32 MiB.
const SETTINGS: &str = "
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA wal_autocheckpoint = 4096;
    PRAGMA journal_size_limit = 33554432;
    PRAGMA cache_size = -32768;
    PRAGMA temp_store = MEMORY;
    PRAGMA cell_size_check = ON;";

pub(super) struct Database(Connection);

impl Database {
    /// Refuses what is not ours before SQLite sees it, since SQLite would write to it to finish a recovery.
    pub fn recognize(path: &Path) -> Result<(), Fault> {
        const HEADER_BYTES: u64 = 100;
        const APPLICATION_ID_AT: std::ops::Range<usize> = 68..72;
        match path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(error.into()),
            Ok(found) if !found.is_file() => return Err(Fault::Foreign),
            Ok(_) => {}
        }
        let mut header = Vec::new();
        std::fs::File::open(path)?.take(HEADER_BYTES).read_to_end(&mut header)?;
        let is_ours = header.is_empty() || header.get(APPLICATION_ID_AT) == Some(&APPLICATION_ID);
        if is_ours { Ok(()) } else { Err(Fault::Foreign) }
    }

    /// A thorough opening reads the whole file for damage.
    pub fn open(path: &Path, thorough: bool) -> Result<Self, Fault> {
        let connection = Connection::open_with_flags(path, OpenFlags::default() - OpenFlags::SQLITE_OPEN_URI)?;
        // A file that is refused, or has failed, must not be written by closing it.
        connection.set_db_config(NO_CHECKPOINT_ON_CLOSE, true)?;
        connection.busy_timeout(Duration::ZERO)?;
        connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        let format = connection.query_row("PRAGMA user_version", [], |row| row.get(0))?;
        if format > FORMAT {
            return Err(Fault::LaterFormat(format));
        }
        connection.execute_batch(SETTINGS)?;
        if thorough && connection.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))? != "ok" {
            return Err(Fault::Damaged);
        }
        if format != FORMAT {
            if connection.prepare("SELECT 1 FROM sqlite_schema")?.exists([])? {
                return Err(Fault::Damaged);
            }
            // Before there is a log, so that the id is in the file itself, where `recognize` looks.
            let id = i32::from_be_bytes(APPLICATION_ID);
            connection.execute_batch(&format!(
                "BEGIN; PRAGMA application_id = {id}; PRAGMA user_version = {FORMAT}; {SCHEMA} COMMIT"
            ))?;
        }
        connection.execute_batch("PRAGMA journal_mode = WAL")?;
        Ok(Self(connection))
    }

    /// Folds the log into the file, which then stands alone.
    pub fn close(self) {
        _ = self.0.set_db_config(NO_CHECKPOINT_ON_CLOSE, false);
    }

    /// A transaction that changes nothing writes nothing.
    pub fn in_transaction<T>(&self, work: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
        let transaction = self.0.unchecked_transaction()?;
        let outcome = work()?;
        transaction.commit()?;
        Ok(outcome)
    }

    /// The result that the id left, if it is done.
    pub fn find(&self, key: Key, now: i64) -> Result<Option<Option<Vec<u8>>>, Fault> {
        let mut find = self.0.prepare_cached("SELECT result FROM done WHERE key = ? AND expires > ?")?;
        Ok(find.query_row((key.0, now), |row| row.get(0)).optional()?)
    }

    pub fn insert(&self, key: Key, expires: i64, result: Option<&[u8]>) -> Result<(), Fault> {
        self.0.prepare_cached("INSERT OR REPLACE INTO done VALUES (?, ?, ?)")?.execute((key.0, expires, result))?;
        Ok(())
    }

    /// Says whether there may be more.
    pub fn remove_expired(&self, now: i64) -> Result<bool, Fault> {
        let mut remove = self.0.prepare_cached(
            "DELETE FROM done WHERE rowid IN (SELECT rowid FROM done INDEXED BY done_by_expiry WHERE expires <= ? LIMIT ?)",
        )?;
        Ok(remove.execute((now, SWEEP_AT_ONCE as i64))? == SWEEP_AT_ONCE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only a power cut would show otherwise.
    #[test]
    fn each_commit_syncs_the_log() {
        let folder = tempfile::tempdir().unwrap();
        let Database(connection) = Database::open(&folder.path().join("dedup.db"), false).unwrap();
        let settings = "SELECT journal_mode || ' ' || synchronous FROM pragma_journal_mode, pragma_synchronous";
        assert_eq!(connection.query_row(settings, [], |row| row.get::<_, String>(0)).unwrap(), "wal 2");
    }
}
