//! Answers requests from the claims, which are in memory, and the completions, which are in the file.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use steadfast::dedup::{Action, Answer, Key, Request};

use super::database::Database;
use super::fault::Fault;
use super::lock::Lock;

pub(super) struct Records {
    path: PathBuf,
    claims: Claims,
    database: Option<Database>,
    lock: Option<Lock>,
    /// Keeps a damaged file refused, though the next batch might miss the damage.
    was_damaged: bool,
}

type Claims = HashMap<Key, Claim>;

struct Claim {
    token: u64,
    since: Instant,
    lease: Duration,
}

impl Claim {
    fn is_live(&self) -> bool {
        self.since.elapsed() < self.lease
    }
}

impl Records {
    pub fn new(path: PathBuf) -> Self {
        Self { path, claims: Claims::new(), database: None, lock: None, was_damaged: false }
    }

    /// All the batches share one commit.
    pub fn apply(&mut self, batches: &[Vec<Request>]) -> Result<Vec<Vec<Answer>>, Fault> {
        let (now, mut completed) = (wall_clock(), Vec::new());
        let answers = self.with_database(|database, claims| {
            let mut answer = |request| answer(database, claims, &mut completed, now, request);
            database.in_transaction(|| batches.iter().map(|batch| batch.iter().map(&mut answer).collect()).collect())
        })?;
        // Only now, so that an id whose completion could not be written stays held.
        completed.iter().for_each(|key| _ = self.claims.remove(key));
        Ok(answers)
    }

    pub fn sweep(&mut self) -> Result<bool, Fault> {
        self.claims.retain(|_, claim| claim.is_live());
        self.with_database(|database, _| database.remove_expired(wall_clock()))
    }

    pub fn close(mut self) {
        if let Some(database) = self.database.take() {
            database.close();
        }
    }

    /// A failure closes the database, and the next call opens it again.
    fn with_database<T>(&mut self, work: impl FnOnce(&Database, &mut Claims) -> Result<T, Fault>) -> Result<T, Fault> {
        let outcome = self.database.take().map_or_else(|| self.open(), Ok).and_then(|database| {
            let outcome = work(&database, &mut self.claims)?;
            self.database = Some(database);
            Ok(outcome)
        });
        self.was_damaged |= matches!(outcome, Err(Fault::Damaged));
        outcome
    }

    fn open(&mut self) -> Result<Database, Fault> {
        Database::recognize(&self.path)?;
        // Kept only once the file has opened, so that a process which refuses it does not bar one that would not.
        let new_lock = if self.lock.is_none() { Some(Lock::take(&self.path)?) } else { None };
        let database = Database::open(&self.path, self.was_damaged)?;
        self.lock = self.lock.take().or(new_lock);
        self.was_damaged = false;
        Ok(database)
    }
}

fn answer(
    database: &Database,
    claims: &mut Claims,
    completed: &mut Vec<Key>,
    now: i64,
    &Request { key, token, ref action }: &Request,
) -> Result<Answer, Fault> {
    if let Some(result) = database.find(key, now)? {
        return Ok(Answer::Done(result));
    }
    if claims.get(&key).is_some_and(|claim| claim.token != token && claim.is_live()) {
        return Ok(Answer::Busy);
    }
    match action {
        &Action::Hold(lease) => _ = claims.insert(key, Claim { token, since: Instant::now(), lease }),
        Action::Release => _ = claims.remove(&key),
        Action::Complete { ttl, result } => {
            database.insert(key, now.saturating_add(millis(*ttl)), result.as_deref())?;
            completed.push(key);
        }
    }
    Ok(Answer::Granted)
}

fn wall_clock() -> i64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}
