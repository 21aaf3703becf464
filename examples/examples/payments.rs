//! `cargo run -p steadfast-examples --example payments -- postgres://localhost/bank localhost:9092 payments`
//!
//! Credits each payment, such as `{"id": "p-1", "account": "ada", "cents": 250}`, exactly once: however often it is
//! sent, however many replicas run, and whenever they or the database crash. For RabbitMQ, give an `amqp://` URL and a
//! queue. Further arguments, as `name=value`, are Kafka properties. The database needs this table:
//!
//! ```sql
//! CREATE TABLE accounts (name text PRIMARY KEY, cents bigint NOT NULL);
//! ```

use std::time::Duration;

use anyhow::{Context, bail};
use serde::Deserialize;
use steadfast::adapter::Source;
use steadfast::{Consumer, Dedup, Downstream, Failure, Handler, Message, Retry, Stats, decode};
use steadfast_amqp::Amqp;
use steadfast_kafka::Kafka;
use steadfast_stores::Postgres;
use steadfast_stores::postgres::Transaction;

#[derive(Deserialize)]
struct Payment {
    account: String,
    cents: i64,
}

/// Not idempotent, and it need not be: the transaction already holds the mark of the payment's id.
async fn credit(payment: Message<Payment>, transaction: Transaction) -> Result<(), Failure> {
    if payment.cents <= 0 {
        return Err(Failure::reject("the amount is not positive"));
    }
    let sql = "INSERT INTO accounts VALUES ($1, $2)
               ON CONFLICT (name) DO UPDATE SET cents = accounts.cents + excluded.cents
               RETURNING cents";
    let balance: i64 = transaction.query_one(sql, &[&payment.account, &payment.cents]).await?.try_get(0)?;
    payment.set_result(format!("{} has {balance} cents", payment.account))?;
    Ok(())
}

/// A producer that sent a payment again may still be waiting for its receipt.
async fn repeat_receipt(_: Message, receipt: Option<Vec<u8>>) -> Result<(), Failure> {
    println!("already credited: {}", String::from_utf8_lossy(&receipt.unwrap_or_default()));
    Ok(())
}

async fn consume(source: impl Source, database: Postgres) -> Result<Stats, steadfast::Error> {
    let week = Duration::from_secs(7 * 24 * 60 * 60);
    Consumer::new("billing", source)
        .dedup(Dedup::field("id").ttl(week).on_duplicate(repeat_receipt))
        .retry(Retry::exponential(Duration::from_millis(200)).attempts(10))
        .downstream(Downstream::new("database").timeout(Duration::from_secs(5)))
        .handler(Handler::inbox(database, decode::json, credit))
        .run()
        .await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [database, broker, name, properties @ ..] = &arguments[..] else {
        bail!("usage: payments DATABASE_URL KAFKA_BROKERS|AMQP_URL TOPIC|QUEUE [PROPERTY=VALUE]...");
    };
    let database = Postgres::new(database)?.pool_size(8)?;

    let stats = if broker.starts_with("amqp://") || broker.starts_with("amqps://") {
        consume(Amqp::new(broker).queue(name), database).await?
    } else {
        let mut kafka = Kafka::new(broker).topic(name).group(format!("{name}-billing"));
        for property in properties {
            let (name, value) = property.split_once('=').context("write each Kafka property as name=value")?;
            kafka = kafka.property(name, value);
        }
        consume(kafka, database).await?
    };
    println!("credited {} payments, and dropped {} duplicates", stats.succeeded, stats.duplicates);
    Ok(())
}
