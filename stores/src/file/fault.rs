//! What can go wrong with the file, and the remedy.

use std::{fmt, io};

use rusqlite::ErrorCode;

/// Its text reads on from the file's name.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    NoFolder,
    InUse,
    Foreign,
    LaterFormat(i32),
    Damaged,
    DiskFull,
    Unusable(String),
    Stopped,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoFolder => f.write_str("is in a folder that does not exist; create the folder, or mount its volume"),
            Self::InUse => f.write_str(
                "is locked by another process; this one waits for it to stop. Replicas that run at once need Redis or \
                 PostgreSQL",
            ),
            Self::Foreign => f.write_str("is not a Steadfast dedup store, and was left as it is; give another path"),
            Self::LaterFormat(format) => write!(
                f,
                "has format {format}, from a later Steadfast, and was left as it is; upgrade, or give another path"
            ),
            Self::Damaged => f.write_str(
                "is damaged; move it and its `-wal` file away, then restore a copy or start with no ids remembered",
            ),
            Self::DiskFull => f.write_str("is on a full disk; free some space, or shorten `dedup.ttl`"),
            Self::Unusable(cause) => write!(
                f,
                "cannot be used ({cause}); check that this user may write to it and its folder, and that the disk is \
                 sound and has room"
            ),
            Self::Stopped => f.write_str("has lost the thread that serves it; restart the process"),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Self::NoFolder,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull,
            _ => Self::Unusable(error.to_string()),
        }
    }
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => Self::InUse,
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Damaged,
            Some(ErrorCode::DiskFull) => Self::DiskFull,
            _ if matches!(error, rusqlite::Error::InvalidColumnType(..)) => Self::Damaged,
            _ => Self::Unusable(error.to_string()),
        }
    }
}
