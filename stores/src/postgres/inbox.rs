//! Begins and ends the transaction that holds a call's marks. Each takes one round trip if no key has a record.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use steadfast::dedup::{Answer, CommitError, Inbox, Key, StoreError};
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::{Client, SimpleQueryMessage, Statement};

use super::codec::{Uuid, array_literal, milliseconds};
use super::contention::{PART_WAIT, Search, is_contention};
use super::pool::{Fate, Loan, Prepare, Session};
use super::schema::Table;
use super::transaction::{Cache, Transaction};
use super::{Error, Postgres};

/// A commit runs every `WITH HOLD` cursor to its end, and this one fails when it is run. So only `COMMIT` below can
/// commit: its `CLOSE` disarms the guard, and itself fails if the transaction was aborted or is no longer the same.
const BEGIN: &str = "BEGIN READ WRITE; DECLARE steadfast_guard CURSOR WITH HOLD FOR \
                     SELECT current_setting('only the inbox may commit this transaction')";
const COMMIT: &str = "CLOSE steadfast_guard; COMMIT";
/// How long a duplicate waits for its original. Most have committed by then.
const FIRST_WAIT: &str = "100ms";
/// How long after a handler's timeout the server stops waiting for its process.
const GRACE_SECONDS: u64 = 3;

pub(super) struct Statements {
    look: Statement,
    amend: Statement,
    /// What the session's timeouts are set to.
    limit_seconds: AtomicU64,
    pub of_handlers: Cache,
}

impl Prepare for Statements {
    async fn prepare(client: &Client, table: &Table) -> Result<Self, Error> {
        // Read-only, so that a handler that has ended its transaction can write nothing without a mark.
        // The insert is prepared in SQL so that it can travel in one message with `BEGIN`.
        let session = format!(
            "SET default_transaction_read_only = on;
            PREPARE steadfast_mark (uuid[], bigint, bigint) AS
            INSERT INTO {table} (key, token, expires, done)
            SELECT unnest($1), $2, now() + $3 * interval '1 millisecond', true ON CONFLICT (key) DO NOTHING;
            PREPARE steadfast_mark_one (uuid[], bigint, bigint) AS
            INSERT INTO {table} (key, token, expires, done)
            VALUES ($1[1], $2, now() + $3 * interval '1 millisecond', true) ON CONFLICT (key) DO NOTHING"
        );
        // Takes over expired records, and reads the rest. `IS TRUE` keeps the planner to the primary key.
        let look = format!(
            "WITH taken AS (
                UPDATE {table}
                SET token = $2, expires = now() + $3::bigint * interval '1 millisecond', done = true, result = NULL
                WHERE key = ANY(ARRAY(
                    SELECT key FROM {table} WHERE key = ANY($1) AND (expires <= now()) IS TRUE FOR UPDATE SKIP LOCKED
                ))
                RETURNING key, token, done, result
            )
            SELECT * FROM taken UNION ALL
            SELECT key, token, done, result FROM {table} WHERE key = ANY($1) AND (expires > now()) IS TRUE"
        );
        // Adds a result to a mark, or without one makes it expire. An upsert has no plan that could go wrong.
        let amend = format!(
            "INSERT INTO {table} AS record (key, token, expires, done, result)
            SELECT key, $3, '-infinity', true, result FROM unnest($1::uuid[], $2::bytea[]) AS change (key, result)
            ON CONFLICT (key) DO UPDATE SET result = excluded.result,
                expires = CASE WHEN excluded.result IS NULL THEN excluded.expires ELSE record.expires END
            WHERE record.token = excluded.token"
        );
        let ((), look, amend) =
            tokio::try_join!(client.batch_execute(&session), client.prepare(&look), client.prepare(&amend))?;
        Ok(Self { look, amend, limit_seconds: AtomicU64::new(0), of_handlers: Cache::default() })
    }
}

/// One of an inbox's connections. Dropping it in a transaction closes it, and cancels the handler's statement.
pub struct Connection {
    loan: Loan<Statements>,
    /// Tells this transaction's marks from others.
    token: i64,
    lent: Option<Transaction>,
}

impl Connection {
    /// Shuts the handler out, and says whether all its statements had been answered. If not, it cancels them.
    fn take_back(&mut self) -> bool {
        let is_quiet = self.lent.take().is_none_or(|transaction| transaction.end());
        if !is_quiet {
            self.loan.session.cancel_statement();
        }
        is_quiet
    }

    async fn roll_back(mut self) -> Result<(), Error> {
        if !self.take_back() {
            return if self.loan.session.client.is_closed() { Err(Error::new("connection closed")) } else { Ok(()) };
        }
        self.loan.fate = Fate::CloseAll;
        self.loan.session.client.batch_execute("ROLLBACK").await?;
        self.release();
        Ok(())
    }

    fn release(mut self) {
        let is_stale = self.loan.session.statements.of_handlers.is_stale();
        self.loan.fate = if is_stale { Fate::CloseAll } else { Fate::Reuse };
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.take_back();
    }
}

/// The marks that a transaction is to make.
struct Marks<'a> {
    keys: &'a [Key],
    token: i64,
    life: i64,
}

impl Marks<'_> {
    fn insert(&self, keys: &[Key], lock_timeout: &str) -> String {
        let Self { token, life, .. } = self;
        // The server plans an `unnest` of one key anew each time, which costs more than the insert.
        let mark = if keys.len() == 1 { "steadfast_mark_one" } else { "steadfast_mark" };
        format!(
            "SET LOCAL lock_timeout = '{lock_timeout}'; EXECUTE {mark} ({}, '{token}', '{life}'); \
             SET LOCAL lock_timeout TO DEFAULT",
            array_literal(keys)
        )
    }
}

impl Session<Statements> {
    /// Makes the server end the transaction of a process that is frozen or cut off, whether it is then waiting for the
    /// process, working, or sending. A lower `statement_timeout` is kept.
    async fn limit(&self, timeout: Duration) -> Result<(), Error> {
        let seconds = timeout.as_secs().saturating_add(1 + GRACE_SECONDS).min(i32::MAX as u64 / 1000);
        if self.statements.limit_seconds.swap(seconds, Relaxed) == seconds {
            return Ok(());
        }
        let sql = format!(
            "SET idle_in_transaction_session_timeout = '{seconds}s'; SET tcp_user_timeout = '{seconds}s';
            SELECT set_config(name, least(nullif(reset_val::integer, 0), {seconds}000)::text, false)
            FROM pg_settings WHERE name = 'statement_timeout'"
        );
        Ok(self.client.batch_execute(&sql).await?)
    }

    async fn begin(&self, marks: &Marks<'_>) -> Result<Vec<Answer>, Error> {
        let marked = match self.mark_at_once(marks).await {
            Err(error) if is_contention(&error) => self.mark_in_parts(marks).await,
            marked => marked,
        };
        match marked {
            // Above read committed, even a look can fail.
            Err(error) if is_contention(&error) => {
                self.client.batch_execute(&format!("ROLLBACK; {BEGIN}")).await?;
                Ok(vec![Answer::Busy; marks.keys.len()])
            }
            marked => marked,
        }
    }

    async fn mark_at_once(&self, marks: &Marks<'_>) -> Result<Vec<Answer>, Error> {
        let replies = self.client.simple_query(&format!("{BEGIN}; {}", marks.insert(marks.keys, FIRST_WAIT))).await?;
        // Of these statements, only the insert counts rows.
        let count = |reply| if let SimpleQueryMessage::CommandComplete(rows) = reply { rows } else { 0 };
        if replies.into_iter().map(count).sum::<u64>() == marks.keys.len() as u64 {
            return Ok(vec![Answer::Granted; marks.keys.len()]);
        }
        self.look(marks).await
    }

    async fn mark_in_parts(&self, marks: &Marks<'_>) -> Result<Vec<Answer>, Error> {
        self.client.batch_execute(&format!("ROLLBACK; {BEGIN}")).await?;
        let mut search = Search::among(marks.keys.len());
        while let Some(part) = search.next_part() {
            let sql = format!("SAVEPOINT part; {}; RELEASE part", marks.insert(&marks.keys[part.clone()], PART_WAIT));
            match self.client.batch_execute(&sql).await.map_err(Error::from) {
                Err(error) if is_contention(&error) => {
                    self.client.batch_execute("ROLLBACK TO part; RELEASE part").await?;
                    search.split(part);
                }
                inserted => inserted?,
            }
        }
        self.look(marks).await
    }

    async fn look(&self, Marks { keys, token, life }: &Marks<'_>) -> Result<Vec<Answer>, Error> {
        let uuids = Vec::from_iter(keys.iter().copied().map(Uuid));
        // A plan made for an empty table would scan all of it ever after. The handler's plans are left alone.
        let ((), rows, ()) = futures_util::future::try_join3(
            self.client.batch_execute("SET LOCAL enable_seqscan = off"),
            self.client.query(&self.statements.look, &[&uuids, token, life]),
            self.client.batch_execute("SET LOCAL enable_seqscan TO DEFAULT"),
        )
        .await?;
        // A record that cannot be seen is another transaction's.
        let mut answers = vec![Answer::Busy; keys.len()];
        for row in rows {
            let Uuid(key) = row.try_get(0)?;
            let place =
                keys.binary_search(&key).map_err(|_| Error::new("a batch's keys were not sorted; sort them"))?;
            if row.try_get::<_, i64>(1)? == *token {
                answers[place] = Answer::Granted;
            } else if row.try_get(2)? {
                answers[place] = Answer::Done(row.try_get(3)?);
            }
        }
        Ok(answers)
    }

    async fn commit(&self, token: i64, results: &[(Key, Vec<u8>)], unhandled: &[Key]) -> Result<(), Error> {
        if results.is_empty() && unhandled.is_empty() {
            return Ok(self.client.batch_execute(COMMIT).await?);
        }
        let kept = results.iter().map(|(key, result)| (Uuid(*key), Some(&result[..])));
        let (keys, results): (Vec<_>, Vec<_>) = kept.chain(unhandled.iter().map(|&key| (Uuid(key), None))).unzip();
        futures_util::future::try_join(
            self.client.execute(&self.statements.amend, &[&keys, &results, &token]),
            self.client.batch_execute(COMMIT),
        )
        .await?;
        Ok(())
    }
}

/// Why the commit failed, if the handler is to blame and not the server.
fn refusal(error: &Error) -> Option<String> {
    let said = error.as_db_error().filter(|said| said.parsed_severity() == Some(Severity::Error))?;
    let cause = match *said.code() {
        SqlState::IN_FAILED_SQL_TRANSACTION => "the handler ignored a failed statement; return its error",
        SqlState::INVALID_CURSOR_NAME | SqlState::READ_ONLY_SQL_TRANSACTION => {
            "the handler ended the transaction; leave COMMIT and ROLLBACK to the inbox"
        }
        _ if matches!(error.class(), "08" | "53" | "58" | "XX") => return None,
        _ => &error.to_string(),
    };
    Some(format!("the transaction did not commit: {cause}"))
}

impl Inbox for Postgres {
    type Connection = Connection;
    type Transaction = Transaction;

    fn connections(&self) -> usize {
        self.settings.pool_size
    }

    async fn connect(&self) -> Result<Connection, StoreError> {
        let loan = self.inbox.take().await.map_err(|error| self.settings.explain(&error))?;
        Ok(Connection { loan, token: fastrand::i64(..), lent: None })
    }

    async fn begin(
        &self,
        connection: &mut Connection,
        keys: &[Key],
        ttl: Duration,
        timeout: Duration,
    ) -> Result<(Transaction, Vec<Answer>), StoreError> {
        let Connection { loan, token, lent } = connection;
        let (marks, explain) =
            (Marks { keys, token: *token, life: milliseconds(ttl) }, |error| self.settings.explain(&error));
        loan.fate = Fate::CloseAll;
        loan.session.limit(timeout).await.map_err(explain)?;
        let answers = loan.session.begin(&marks).await.map_err(explain)?;
        loan.fate = Fate::Close;
        Ok((lent.insert(Transaction::on(Arc::clone(&loan.session))).clone(), answers))
    }

    async fn commit(
        &self,
        mut connection: Connection,
        results: &[(Key, Vec<u8>)],
        unhandled: &[Key],
    ) -> Result<(), CommitError> {
        if !connection.take_back() {
            let cause = "the handler returned before a statement was answered; await each one";
            return Err(CommitError::Refused(format!("the transaction did not commit: {cause}").into()));
        }
        // A commit is never cancelled: that would end its wait for a standby, and show marks that a failover loses.
        connection.loan.fate = Fate::CloseAll;
        let Err(error) = connection.loan.session.commit(connection.token, results, unhandled).await else {
            connection.release();
            return Ok(());
        };
        let Some(refusal) = refusal(&error) else { return Err(CommitError::Unknown(self.settings.explain(&error))) };
        // The refusal stands even if this fails.
        let _ = connection.roll_back().await;
        Err(CommitError::Refused(refusal.into()))
    }

    async fn roll_back(&self, connection: Connection) -> Result<(), StoreError> {
        connection.roll_back().await.map_err(|error| self.settings.explain(&error))
    }
}
