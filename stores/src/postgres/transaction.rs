//! What an inbox handler runs its statements on.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row, Statement};

use super::Error;
use super::inbox::Statements;
use super::pool::Session;

const MAX_CACHED: usize = 256;

/// The transaction that holds a call's dedup marks. It commits if the handler returns `Ok`, and once the call is over
/// every method fails.
///
/// Each connection prepares a statement once and keeps it. Statements that are awaited together, as by `try_join!`,
/// share a round trip. They may then run in any order, since one may still have to be prepared.
#[derive(Clone)]
pub struct Transaction(Arc<Mutex<Access>>);

struct Access {
    session: Option<Arc<Session<Statements>>>,
    /// Statements whose futures were dropped stay counted, since the server may still be running them.
    unanswered: usize,
}

impl Transaction {
    /// Runs a statement, and returns the number of rows that it changed.
    pub async fn execute(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<u64, Error> {
        let (session, statement) = self.start(sql).await?;
        self.finish(&session, session.client.execute(&statement, parameters).await)
    }

    /// Runs a statement, and returns its rows.
    pub async fn query(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>, Error> {
        let (session, statement) = self.start(sql).await?;
        self.finish(&session, session.client.query(&statement, parameters).await)
    }

    /// Runs a statement that must return exactly one row.
    pub async fn query_one(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Row, Error> {
        let (session, statement) = self.start(sql).await?;
        self.finish(&session, session.client.query_one(&statement, parameters).await)
    }

    /// Runs a statement that must return at most one row.
    pub async fn query_opt(&self, sql: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Option<Row>, Error> {
        let (session, statement) = self.start(sql).await?;
        self.finish(&session, session.client.query_opt(&statement, parameters).await)
    }

    pub(super) fn on(session: Arc<Session<Statements>>) -> Self {
        Self(Arc::new(Mutex::new(Access { session: Some(session), unanswered: 0 })))
    }

    /// Lets no more statements start. Unless all were answered, which it returns, the connection must not be reused.
    pub(super) fn end(&self) -> bool {
        let mut access = self.0.lock();
        access.session = None;
        access.unanswered == 0
    }

    async fn start(&self, sql: &str) -> Result<(Arc<Session<Statements>>, Statement), Error> {
        let session = {
            let mut access = self.0.lock();
            let ended = || Error::new("the inbox transaction has ended; use it only until the handler returns");
            let session = access.session.clone().ok_or_else(ended)?;
            access.unanswered += 1;
            session
        };
        match session.statements.of_handlers.prepare(&session.client, sql).await {
            Ok(statement) => Ok((session, statement)),
            Err(error) => {
                self.0.lock().unanswered -= 1;
                Err(error.into())
            }
        }
    }

    fn finish<T>(&self, session: &Session<Statements>, answer: Result<T, tokio_postgres::Error>) -> Result<T, Error> {
        let answer = answer.map_err(Error::from).inspect_err(|error| session.statements.of_handlers.notice(error));
        self.0.lock().unanswered -= 1;
        answer
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("is_open", &self.0.lock().session.is_some()).finish()
    }
}

/// The statements that handlers have prepared on one connection.
#[derive(Default)]
pub(super) struct Cache {
    statements: Mutex<HashMap<String, Statement>>,
    is_stale: AtomicBool,
}

impl Cache {
    /// Whether a migration has broken one. It has then done so on every connection.
    pub fn is_stale(&self) -> bool {
        self.is_stale.load(Relaxed)
    }

    async fn prepare(&self, client: &Client, sql: &str) -> Result<Statement, tokio_postgres::Error> {
        if let Some(statement) = self.statements.lock().get(sql) {
            return Ok(statement.clone());
        }
        let statement = client.prepare(sql).await?;
        let mut statements = self.statements.lock();
        // A handler that puts values in its SQL would fill the server's memory.
        if statements.len() >= MAX_CACHED {
            statements.clear();
        }
        statements.insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    /// A statement keeps the types that it was prepared with, and these errors follow when a column's has changed.
    fn notice(&self, error: &Error) {
        let outdated = [SqlState::FEATURE_NOT_SUPPORTED, SqlState::DATATYPE_MISMATCH, SqlState::UNDEFINED_FUNCTION];
        if error.code().is_some_and(|code| outdated.contains(code)) {
            self.is_stale.store(true, Relaxed);
        }
    }
}
