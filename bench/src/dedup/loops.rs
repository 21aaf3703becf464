//! What a careful user would write without Steadfast. The loops read no broker, which favours them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, ensure};
use redis::aio::MultiplexedConnection;
use steadfast::dedup::Key;
use steadfast_stores::Postgres;
use steadfast_stores::tokio_postgres::{self, Client, NoTls};
use tokio::task::JoinSet;

use super::{ACCOUNTS, CONCURRENCY, CONNECTIONS, Kind, PAY, TTL};
use crate::address;
use crate::tally::Tally;

const MARK: &str = "INSERT INTO steadfast_dedup (key, token, expires, done)";

pub fn file(topic: &str) -> PathBuf {
    // Not the temporary folder, which may be in memory.
    PathBuf::from(format!("target/{topic}.db"))
}

async fn redis() -> Result<MultiplexedConnection> {
    Ok(redis::Client::open(address("STEADFAST_TEST_REDIS")?)?.get_multiplexed_async_connection().await?)
}

async fn postgres() -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(&address("STEADFAST_TEST_POSTGRES")?, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// Empties the store. Both contenders use the same table.
pub async fn reset(kind: Kind, topic: &str) -> Result<()> {
    match kind {
        Kind::Redis => redis::cmd("FLUSHDB").exec_async(&mut redis().await?).await?,
        Kind::File => {
            let remove = |suffix| std::fs::remove_file(format!("{}{suffix}", file(topic).display()));
            ["", "-wal", "-shm", "-lock"].into_iter().for_each(|suffix| drop(remove(suffix)));
        }
        Kind::Postgres | Kind::Inbox | Kind::InboxBatches => {
            let (client, schema) = (postgres().await?, Postgres::new(address("STEADFAST_TEST_POSTGRES")?)?.schema());
            let tables = format!(
                "DROP TABLE IF EXISTS steadfast_dedup, accounts; {schema}
                CREATE TABLE accounts (id integer PRIMARY KEY, balance bigint NOT NULL);
                INSERT INTO accounts SELECT generate_series(0, {ACCOUNTS}), 0; ANALYZE accounts; CHECKPOINT"
            );
            client.batch_execute(&tables).await?;
        }
    }
    Ok(())
}

/// Checks that a run left a mark for every message.
pub async fn check(kind: Kind, topic: &str, messages: i64) -> Result<()> {
    let marks: i64 = match kind {
        Kind::Redis => redis::cmd("DBSIZE").query_async(&mut redis().await?).await?,
        Kind::File => {
            rusqlite::Connection::open(file(topic))?.query_row("SELECT count(*) FROM done", [], |row| row.get(0))?
        }
        _ => postgres().await?.query_one("SELECT count(*) FROM steadfast_dedup WHERE done", &[]).await?.get(0),
    };
    ensure!(marks == messages, "{marks} of {messages} messages were marked");
    Ok(())
}

/// Hands out each message's number and id once.
#[derive(Clone)]
struct Messages(Arc<AtomicUsize>, usize);

impl Iterator for Messages {
    type Item = (usize, [u8; 16]);

    fn next(&mut self) -> Option<Self::Item> {
        let number = Some(self.0.fetch_add(1, Relaxed)).filter(|&number| number < self.1)?;
        Some((number, Key::new("bench", &number.to_be_bytes()).0))
    }
}

pub async fn run(kind: Kind, topic: &str, messages: usize, tally: &'static Tally) -> Result<()> {
    let (messages, mut tasks, file) = (Messages(Arc::default(), messages), JoinSet::new(), file(topic));
    match kind {
        Kind::Redis => (0..CONCURRENCY).for_each(|_| _ = tasks.spawn(on_redis(messages.clone(), tally))),
        Kind::Postgres => (0..CONCURRENCY).for_each(|_| _ = tasks.spawn(on_postgres(messages.clone(), tally))),
        // SQLite has one writer at a time, so more threads would only wait.
        Kind::File => _ = tasks.spawn_blocking(move || on_file(file, messages, tally)),
        _ => (0..CONNECTIONS).for_each(|_| _ = tasks.spawn(in_transactions(messages.clone(), tally))),
    }
    tasks.join_all().await.into_iter().collect()
}

async fn on_redis(messages: Messages, tally: &Tally) -> Result<()> {
    let redis = &mut redis().await?;
    for (_, id) in messages {
        let claimed: bool =
            redis::cmd("SET").arg(&id).arg("held").arg("NX").arg("EX").arg(30).query_async(redis).await?;
        ensure!(claimed, "an id was taken");
        tally.count_any();
        redis::cmd("SET").arg(&id).arg("done").arg("EX").arg(TTL.as_secs()).exec_async(redis).await?;
    }
    Ok(())
}

/// As in the store, only a completion waits for the disk.
async fn on_postgres(messages: Messages, tally: &Tally) -> Result<()> {
    let client = postgres().await?;
    client.batch_execute("SET enable_seqscan = off").await?;
    let claim = format!(
        "{MARK} SELECT encode($1, 'hex')::uuid, 1, now() + interval '30s', false
        WHERE set_config('synchronous_commit', 'off', true) <> '' ON CONFLICT DO NOTHING"
    );
    let complete =
        "UPDATE steadfast_dedup SET done = true, expires = now() + interval '1d' WHERE key = encode($1, 'hex')::uuid";
    let (claim, complete) = (client.prepare(&claim).await?, client.prepare(complete).await?);
    for (_, id) in messages {
        ensure!(client.execute(&claim, &[&&id[..]]).await? == 1, "an id was taken");
        tally.count_any();
        client.execute(&complete, &[&&id[..]]).await?;
    }
    Ok(())
}

/// As in the store, a claim writes nothing.
fn on_file(path: PathBuf, messages: Messages, tally: &Tally) -> Result<()> {
    let file = rusqlite::Connection::open(path)?;
    file.execute_batch(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
        CREATE TABLE done (key BLOB NOT NULL UNIQUE, expires INTEGER NOT NULL); CREATE INDEX by_expiry ON done (expires)",
    )?;
    let (mut claim, mut complete) =
        (file.prepare("SELECT 1 FROM done WHERE key = ?")?, file.prepare("INSERT INTO done VALUES (?, unixepoch())")?);
    for (_, id) in messages {
        ensure!(!claim.exists([id])?, "an id was taken");
        tally.count_any();
        complete.execute([id])?;
    }
    Ok(())
}

async fn in_transactions(messages: Messages, tally: &Tally) -> Result<()> {
    let mut client = postgres().await?;
    let mark =
        format!("{MARK} VALUES (encode($1, 'hex')::uuid, 1, now() + interval '1d', true) ON CONFLICT DO NOTHING");
    let (mark, pay) = (client.prepare(&mark).await?, client.prepare(PAY).await?);
    for (number, id) in messages {
        let transaction = client.transaction().await?;
        ensure!(transaction.execute(&mark, &[&&id[..]]).await? == 1, "an id was taken");
        transaction.execute(&pay, &[&((number % ACCOUNTS) as i32)]).await?;
        tally.count_any();
        transaction.commit().await?;
    }
    Ok(())
}
