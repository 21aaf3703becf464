//! A schema of its own for each test, and what most tests do with it.

use std::time::Duration;

use steadfast::dedup::{Action, Answer, Inbox, Key, Request, Store};
use steadfast_stores::Postgres;
use steadfast_stores::postgres::{Connection, Transaction};
use steadfast_stores::tokio_postgres::types::FromSqlOwned;
use steadfast_stores::tokio_postgres::{self, Client, NoTls};

pub const LONG: Duration = Duration::from_secs(600);
pub const HOLD: Action = Action::Hold(LONG);
pub const COMPLETE: Action = Action::Complete { ttl: LONG, result: None };

pub fn variable(suffix: &str) -> String {
    let name = format!("STEADFAST_TEST_POSTGRES{suffix}");
    std::env::var(&name).unwrap_or_else(|_| panic!("{name} is not set; run the tests with scripts/test"))
}

/// It has a table `effects`, for handlers to write to.
pub struct Database {
    pub name: String,
    /// It ends in the server's options, so more can be added.
    pub url: String,
    server: String,
    admin: Client,
}

pub async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

impl Database {
    pub async fn new() -> Self {
        Self::at(variable("")).await
    }

    pub async fn at(server: String) -> Self {
        let name = format!("test_{:x}", fastrand::u64(..));
        let admin = connect(&format!("{server}?options=-csearch_path={name}")).await;
        let url = format!("{server}?application_name={name}&options=-csearch_path={name}");
        let database = Self { name, url, server, admin };
        database.run(&format!("CREATE SCHEMA {}; CREATE TABLE effects (id text)", database.name)).await;
        database
    }

    pub fn store(&self) -> Postgres {
        Postgres::new(&self.url).unwrap()
    }

    /// A store whose sessions start with this setting, as if it were the server's.
    pub fn store_with(&self, setting: &str) -> Postgres {
        Postgres::new(format!("{}%20-c{setting}", self.url)).unwrap()
    }

    pub async fn run(&self, sql: &str) {
        self.admin.batch_execute(sql).await.unwrap();
    }

    pub async fn value<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.admin.query_one(sql, &[]).await.unwrap().get(0)
    }

    pub async fn count(&self, from: &str) -> i64 {
        self.value(&format!("SELECT count(*) FROM {from}")).await
    }

    /// How many of the stores' connections meet a condition on `pg_stat_activity`.
    pub async fn sessions(&self, condition: &str) -> i64 {
        self.count(&format!("pg_stat_activity WHERE application_name = '{}' AND {condition}", self.name)).await
    }

    pub async fn effects(&self) -> Vec<String> {
        self.value("SELECT ARRAY(SELECT id FROM effects ORDER BY id)").await
    }

    pub async fn marks(&self) -> i64 {
        self.count("steadfast_dedup WHERE done AND expires > now()").await
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let Self { name, server, .. } = &*self;
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = '{name}';
            SET lock_timeout = '2s'; DROP SCHEMA {name} CASCADE"
        );
        let clean_up = async { connect(server).await.batch_execute(&sql).await };
        std::thread::scope(|scope| {
            let _ = scope.spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(clean_up)).join();
        });
    }
}

pub fn key(number: u128) -> Key {
    Key(number.to_be_bytes())
}

pub fn keys(numbers: std::ops::Range<u128>) -> Vec<Key> {
    numbers.map(key).collect()
}

pub fn requests(keys: &[Key], token: u64, action: &Action) -> Vec<Request> {
    keys.iter().map(|&key| Request { key, token, action: action.clone() }).collect()
}

pub async fn ask(store: &Postgres, number: u128, token: u64, action: Action) -> Answer {
    store.apply(&[Request { key: key(number), token, action }]).await.unwrap().remove(0)
}

/// Why the store cannot start.
pub async fn failure(store: &Postgres) -> String {
    store.apply(&[]).await.unwrap_err().to_string()
}

pub async fn begin(inbox: &Postgres, keys: &[Key]) -> (Connection, Transaction, Vec<Answer>) {
    let mut connection = inbox.connect().await.unwrap();
    let (transaction, answers) = soon(inbox.begin(&mut connection, keys, LONG, LONG)).await.unwrap();
    (connection, transaction, answers)
}

pub async fn write(transaction: &Transaction, id: &str) -> Result<u64, steadfast_stores::postgres::Error> {
    transaction.execute("INSERT INTO effects VALUES ($1)", &[&id]).await
}

/// Within the time that a consumer gives its store.
pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(10), work).await.expect("it took over 10 s")
}

pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    assert!(tokio::time::timeout(Duration::from_secs(20), wait).await.is_ok(), "gave up waiting until {what}");
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}
