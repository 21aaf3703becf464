//! Errors that say what the server said, which those of the client library do not.

use std::error::Error as _;
use std::fmt;

use tokio_postgres::error::{DbError, SqlState};

/// Why a statement failed. Its text has the server's message, but not the detail, which may quote a row.
#[derive(Debug)]
pub struct Error(Cause);

#[derive(Debug)]
enum Cause {
    Client(tokio_postgres::Error),
    Own(String),
}

impl Error {
    /// The server's code, such as [`SqlState::UNIQUE_VIOLATION`].
    pub fn code(&self) -> Option<&SqlState> {
        self.as_db_error().map(DbError::code)
    }

    /// All that the server said, if the error is its own.
    pub fn as_db_error(&self) -> Option<&DbError> {
        match &self.0 {
            Cause::Client(error) => error.as_db_error(),
            Cause::Own(_) => None,
        }
    }

    pub(super) fn new(text: impl Into<String>) -> Self {
        Self(Cause::Own(text.into()))
    }

    /// The first two characters of the code, or none.
    pub(super) fn class(&self) -> &str {
        self.code().and_then(|code| code.code().get(..2)).unwrap_or_default()
    }

    /// What an operator can do if this stops the store.
    pub(super) fn remedy(&self) -> Option<&'static str> {
        let Cause::Client(error) = &self.0 else { return None };
        Some(match (self.class(), self.code().map(SqlState::code)) {
            ("28", _) => "check the URL's user, password and `sslmode`, and the server's pg_hba.conf",
            ("3D", _) => "create the database, or correct its name in the URL",
            (_, Some("42501")) => "grant the account SELECT, INSERT, UPDATE and DELETE on the dedup table",
            (_, Some("53300")) => "lower `pool_size`, or raise the server's `max_connections`",
            (_, Some("25006" | "0A000")) => "connect to the primary, as `target_session_attrs=read-write` does",
            ("42", _) => "compare the dedup table with `Postgres::schema`",
            ("", _) if error.to_string().contains("TLS") => {
                "check `sslrootcert` and the host's name, or set `sslmode=disable` for a server without TLS"
            }
            ("", _) if error.to_string().contains("configuration") => "correct the URL",
            ("" | "08" | "57", _) => "check that the server is running and reachable",
            _ => "see the server's log",
        })
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        Self(Cause::Client(error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Own(text) => f.write_str(text),
            Cause::Client(error) => match (error.as_db_error(), error.source()) {
                (Some(error), _) => write!(f, "{} (SQLSTATE {})", error.message(), error.code().code()),
                (None, Some(cause)) => write!(f, "{error}: {cause}"),
                (None, None) => write!(f, "{error}"),
            },
        }
    }
}

impl std::error::Error for Error {}
