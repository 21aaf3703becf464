//! The payments example, under duplicates, `kill -9` and a crash of its database.

#[path = "../../stores/tests/postgres/own_server.rs"]
mod own_server;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use own_server::OwnServer;
use steadfast::testing::TestMessage;
use steadfast_stores::tokio_postgres::{self, Client, NoTls};
use steadfast_tests::{AmqpFixture, Broker, KafkaFixture, eventually};
use tokio::process::{Child, Command};

/// Which replicas die together. A message that is running at five deaths is taken for their cause, so there are four.
const DEATHS: [&[usize]; 4] = [&[0], &[1, 2], &[0, 1, 2], &[2]];

/// Commits are slow, so that many a process dies after it has sent one and before it hears the answer.
const SCHEMA: &str = "
    CREATE TABLE accounts (name text PRIMARY KEY, cents bigint NOT NULL);
    CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.01); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER dawdle AFTER UPDATE ON accounts INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION dawdle()";

#[tokio::test]
async fn balances_are_exact_on_kafka() {
    let kafka = KafkaFixture::create().await;
    let arguments = [&kafka.brokers, &kafka.topic, "session.timeout.ms=3000", "heartbeat.interval.ms=300"];
    let group = kafka.watch();
    let is_drained =
        async || group.ends().await == Some(group.commits().await) && kafka.live_entries().await.is_empty();
    balances_are_exact(&kafka, &arguments, is_drained).await;
}

#[tokio::test]
async fn balances_are_exact_on_rabbitmq() {
    let amqp = AmqpFixture::create().await;
    let others = ["retry.due", "retry.held", "retry.aside.0", "retry.aside.1", "retry.aside.2"];
    let own = AmqpFixture::DELAY_QUEUES.into_iter().chain(others).map(|suffix| amqp.own_queue(suffix));
    let queues = Vec::from_iter(own.chain([amqp.queue.clone()]));
    let is_drained = async || {
        for queue in &queues {
            if amqp.inspect(queue).await.is_some_and(|queue| queue.message_count() > 0) {
                return false;
            }
        }
        true
    };
    balances_are_exact(&amqp, &[&amqp.url, &amqp.queue], is_drained).await;
}

async fn balances_are_exact(broker: &impl Broker, arguments: &[&str], is_drained: impl AsyncFn() -> bool) {
    let server = OwnServer::start().await;
    let mut database = connect(&server).await;
    database.batch_execute(SCHEMA).await.unwrap();
    let start = || Replica::start(&server, arguments);
    let (mut replicas, is_over) = ([start(), start(), start()], Cell::new(false));

    let havoc = async {
        for (round, victims) in DEATHS.into_iter().enumerate() {
            until_all_work(&replicas, &database).await;
            if round == 1 {
                server.crash_and_restart().await;
                database = connect(&server).await;
                until_all_work(&replicas, &database).await;
            }
            replicas[victims[0]].until_in_a_transaction(&database).await;
            // Frozen first, so that none inherits a message from another and dies with it too.
            victims.iter().for_each(|&victim| replicas[victim].signal(Signal::SIGSTOP));
            victims.iter().for_each(|&victim| replicas[victim].signal(Signal::SIGKILL));
            victims.iter().for_each(|&victim| replicas[victim] = start());
        }
        is_over.set(true);
    };
    let (sent, ()) = tokio::join!(send_payments(broker, &is_over), havoc);

    let total: i64 = sent.balances.values().sum();
    eventually("it has all been credited", async || balances(&database).await.values().sum::<i64>() >= total).await;
    // Only once the replicas have stopped does RabbitMQ show the duplicates that they still held.
    let mut replicas = Vec::from(replicas);
    loop {
        eventually("the broker has nothing left", &is_drained).await;
        futures_util::future::join_all(replicas.drain(..).map(Replica::stop)).await;
        if is_drained().await {
            break;
        }
        replicas.push(start());
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    println!("{} payments and {} duplicates", sent.payments, sent.payments / 4);
    assert_eq!(balances(&database).await, sent.balances);
    let marks = database.query_one("SELECT count(*) FROM steadfast_dedup", &[]).await.unwrap();
    assert_eq!(marks.get::<_, i64>(0), sent.payments as i64);
    assert_eq!(broker.dead_letters().await, []);
}

struct Sent {
    payments: usize,
    balances: BTreeMap<String, i64>,
}

/// One message in five is a duplicate: half of them of a payment that may be in progress, and half of any so far.
async fn send_payments(broker: &impl Broker, is_over: &Cell<bool>) -> Sent {
    let (mut payments, mut balances) = (Vec::new(), BTreeMap::new());
    while !is_over.get() {
        let first = payments.len();
        for id in first..first + 8 {
            let (account, cents) = (format!("account-{}", fastrand::u8(..40)), fastrand::i64(1..100_000));
            *balances.entry(account.clone()).or_default() += cents;
            let payment = serde_json::json!({ "id": id, "account": account, "cents": cents });
            payments.push(TestMessage::new(payment.to_string()).key(account));
        }
        // Under another key, so that on Kafka too it can reach another replica at the same moment.
        let duplicates = [first, 0].map(|from| payments[fastrand::usize(from..payments.len())].clone().key("resent"));
        broker.publish(&[&payments[first..], &duplicates].concat()).await;
        tokio::time::sleep(Duration::from_millis(60)).await;
    }
    Sent { payments: payments.len(), balances }
}

async fn connect(server: &OwnServer) -> Client {
    let (client, connection) = tokio_postgres::connect(&server.url(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

async fn balances(database: &Client) -> BTreeMap<String, i64> {
    let rows = database.query("SELECT name, cents FROM accounts", &[]).await.unwrap();
    rows.iter().map(|row| (row.get(0), row.get(1))).collect()
}

async fn until_all_work(replicas: &[Replica], database: &Client) {
    futures_util::future::join_all(replicas.iter().map(|replica| replica.until_in_a_transaction(database))).await;
}

struct Replica {
    process: Child,
    /// What the database calls its sessions.
    name: String,
}

impl Replica {
    fn start(server: &OwnServer, arguments: &[&str]) -> Self {
        let name = format!("replica-{}", fastrand::u64(..));
        let mut command = Command::new(env!("CARGO_BIN_EXE_payments"));
        command.arg(format!("{}?application_name={name}", server.url())).args(arguments);
        Self { process: command.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap(), name }
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.id().unwrap().cast_signed()), signal).unwrap();
    }

    async fn until_in_a_transaction(&self, database: &Client) {
        let sql = "SELECT FROM pg_stat_activity WHERE application_name = $1 AND backend_xid IS NOT NULL";
        let has_written = async || !database.query(sql, &[&self.name]).await.unwrap().is_empty();
        eventually("a replica is crediting a payment", has_written).await;
    }

    async fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        self.process.wait().await.unwrap();
    }
}
