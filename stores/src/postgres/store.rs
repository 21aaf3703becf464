//! Answers a batch of requests with one statement, and removes expired records.

use steadfast::dedup::{Action, Answer, Request, Store, StoreError, StoreFuture};
use tokio_postgres::{Client, Statement};

use super::codec::{Uuid, milliseconds};
use super::contention::{PART_WAIT, Search, is_contention};
use super::pool::{Fate, Prepare, Session};
use super::schema::Table;
use super::{Error, Postgres};

const SWEEP_ROWS: u64 = 1000;
/// Long enough for another replica's batch to commit.
const FIRST_WAIT: &str = "500ms";
const NO_LOCK_TIMEOUT: &str = "0";

/// A plan lasts as long as its connection, and one made for an empty table would scan all of it ever after.
/// The timeouts free the locks of a process that has died or frozen.
const SETTINGS: &str = "
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET plan_cache_mode = force_generic_plan; SET jit = off;
    SET default_transaction_isolation = 'read committed';
    SET statement_timeout = '10s'; SET tcp_user_timeout = '10s'";

pub(super) struct Statements {
    apply: Statement,
    sweep: Statement,
}

impl Prepare for Statements {
    async fn prepare(client: &Client, table: &Table) -> Result<Self, Error> {
        // Every action is an upsert, a release being one that has expired, so rows are locked in the order of their
        // keys and batches cannot deadlock. Only what was denied comes back. `IS TRUE` keeps the planner from looking
        // for a key in the index of expiry times.
        let apply = format!(
            "WITH granted AS (
                INSERT INTO {table} AS record (key, token, expires, done, result)
                SELECT key, token, coalesce(now() + life * interval '1 millisecond', '-infinity'), done, result
                FROM unnest($1::uuid[], $2::bigint[], $3::bigint[], $4::boolean[], $5::bytea[])
                    AS request (key, token, life, done, result)
                WHERE (SELECT set_config('lock_timeout', $6, true) || set_config('synchronous_commit',
                    CASE WHEN true = ANY($4) THEN current_setting('synchronous_commit') ELSE 'off' END, true)) <> ''
                ON CONFLICT (key) DO UPDATE
                SET token = excluded.token, expires = excluded.expires, done = excluded.done, result = excluded.result
                WHERE record.expires <= now() OR (record.token = excluded.token AND NOT record.done)
                RETURNING key
            )
            SELECT denied.key, found.done IS TRUE, found.result
            FROM (SELECT unnest($1) EXCEPT SELECT key FROM granted) AS denied (key)
            LEFT JOIN LATERAL (
                SELECT done, result FROM {table} WHERE key = denied.key AND (expires > now()) IS TRUE LIMIT 1
            ) AS found ON true"
        );
        let sweep = format!(
            "DELETE FROM {table} WHERE key = ANY(ARRAY(
                SELECT key FROM {table} WHERE expires <= now() ORDER BY expires LIMIT {SWEEP_ROWS}
                FOR UPDATE SKIP LOCKED
            ))"
        );
        let ((), apply, sweep) =
            tokio::try_join!(client.batch_execute(SETTINGS), client.prepare(&apply), client.prepare(&sweep))?;
        Ok(Self { apply, sweep })
    }
}

impl Session<Statements> {
    async fn apply(&self, requests: &[Request]) -> Result<Vec<Answer>, Error> {
        let mut answers = vec![Answer::Busy; requests.len()];
        let all = Vec::from_iter(0..requests.len());
        match self.upsert(requests, &all, FIRST_WAIT, &mut answers).await {
            Err(error) if is_contention(&error) => {}
            sent => return sent.map(|()| answers),
        }
        // An inbox has one of the keys in progress. A claim can be told so, but a completion must not be lost.
        let (holds, endings): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|&place| matches!(requests[place].action, Action::Hold(_)));
        self.upsert(requests, &endings, NO_LOCK_TIMEOUT, &mut answers).await?;
        let mut search = Search::among(holds.len());
        while let Some(part) = search.next_part() {
            match self.upsert(requests, &holds[part.clone()], PART_WAIT, &mut answers).await {
                Err(error) if is_contention(&error) => search.split(part),
                sent => sent?,
            }
        }
        Ok(answers)
    }

    /// Sends the requests at these places, and fills in their answers.
    async fn upsert(
        &self,
        requests: &[Request],
        places: &[usize],
        lock_timeout: &str,
        answers: &mut [Answer],
    ) -> Result<(), Error> {
        let columns = places.iter().map(|&place| {
            let Request { key, token, action } = &requests[place];
            let (life, done, result) = match action {
                Action::Hold(lease) => (Some(*lease), false, None),
                Action::Complete { ttl, result } => (Some(*ttl), true, result.as_deref()),
                Action::Release => (None, false, None),
            };
            (Uuid(*key), token.cast_signed(), life.map(milliseconds), done, result)
        });
        let (keys, tokens, lives, done, results): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) = columns.collect();
        let statement = &self.statements.apply;
        let denied = self.client.query(statement, &[&keys, &tokens, &lives, &done, &results, &lock_timeout]).await?;
        places.iter().for_each(|&place| answers[place] = Answer::Granted);
        for row in denied {
            let Uuid(key) = row.try_get(0)?;
            let place = requests.binary_search_by_key(&key, |request| request.key);
            let place = place.map_err(|_| Error::new("a batch's keys were not sorted; sort them"))?;
            // A record that is newer than the statement cannot be read, and so is busy.
            answers[place] = if row.try_get(1)? { Answer::Done(row.try_get(2)?) } else { Answer::Busy };
        }
        Ok(())
    }
}

impl Postgres {
    async fn with_session<T>(
        &self,
        work: impl AsyncFnOnce(&Session<Statements>) -> Result<T, Error>,
    ) -> Result<T, StoreError> {
        let mut loan = self.store.take().await.map_err(|error| self.settings.explain(&error))?;
        loan.fate = Fate::CloseAll;
        let value = work(&loan.session).await.map_err(|error| self.settings.explain(&error))?;
        loan.fate = Fate::Reuse;
        Ok(value)
    }
}

impl Store for Postgres {
    fn apply<'a>(&'a self, requests: &'a [Request]) -> StoreFuture<'a, Vec<Answer>> {
        Box::pin(self.with_session(async move |session| session.apply(requests).await))
    }

    fn sweep(&self) -> StoreFuture<'_, bool> {
        Box::pin(self.with_session(async |session| {
            Ok(session.client.execute(&session.statements.sweep, &[]).await? == SWEEP_ROWS)
        }))
    }
}
