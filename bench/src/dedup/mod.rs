//! The dedup stores beside a loop that makes one round trip per step, and the inbox beside a hand-written transaction.

mod loops;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use steadfast::dedup::IdPart;
use steadfast::{Batch, Consumer, Dedup, Handler, Message, decode};
use steadfast_stores::postgres::Transaction;
use steadfast_stores::{File, Postgres, Redis};

use crate::tally::{Measurement, Tally};
use crate::workload::{self, Keys, Workload};
use crate::{Contender, address, kafka, name, report, run_child};

/// The default of a downstream, and of the inbox's pool.
const CONCURRENCY: usize = 64;
const CONNECTIONS: usize = 16;
const TTL: Duration = Duration::from_secs(86_400);
const ACCOUNTS: usize = 100_000;
const PAY: &str = "UPDATE accounts SET balance = balance + 1 WHERE id = $1";

#[derive(Args)]
pub struct Options {
    /// Which to measure; all by default.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Kind>,
    /// Runs of each contender. They alternate, and the medians are reported.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Messages in each run; by default enough for a few seconds.
    #[arg(long, value_parser = clap::value_parser!(u32).range(100..))]
    messages: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Redis,
    Postgres,
    File,
    Inbox,
    /// Against the same loop, which has a transaction for each message.
    InboxBatches,
}

/// Says whether every target was met.
pub async fn measure(Options { only, runs, messages }: Options) -> Result<bool> {
    let mut all_met = true;
    println!("| Store | Loop | Steadfast | Ratio | Target |\n|---|---|---|---|---|");
    for &kind in Kind::value_variants().iter().filter(|kind| only.is_empty() || only.contains(kind)) {
        let (usual, target) = match kind {
            Kind::Redis => (300_000, 2.0),
            Kind::Postgres => (60_000, 2.0),
            Kind::File => (20_000, 2.0),
            Kind::Inbox | Kind::InboxBatches => (30_000, 0.9),
        };
        let (topic, messages) = (format!("bench-{}-{}", name(&kind), std::process::id()), messages.unwrap_or(usual));
        kafka::fill(&topic, &Workload { messages, payload: 256, keys: Keys::Distinct }).await?;
        let mut results = [Vec::new(), Vec::new()];
        for run in 0..runs {
            for (contender, results) in [Contender::Bare, Contender::Steadfast].into_iter().zip(&mut results) {
                loops::reset(kind, &topic).await?;
                let (run, messages) = (run.to_string(), messages.to_string());
                let arguments = ["deduplicate", &name(&kind), &name(&contender), &topic, &run, &messages];
                let result: Measurement = run_child(&arguments)?.parse()?;
                loops::check(kind, &topic, messages.parse()?).await?;
                eprintln!("{} {contender:?}: {result:.2?}", name(&kind));
                results.push(result);
            }
        }
        loops::reset(kind, &topic).await?;
        kafka::remove(&topic).await?;
        let [bare, ours] = results.map(|runs| report::median(&runs));
        let ratio = ours.per_second / bare.per_second;
        all_met &= ratio >= target;
        let (verdict, [bare, ours]) =
            (if ratio >= target { "met" } else { "**missed**" }, [bare, ours].map(report::cell));
        println!("| {} | {bare} | {ours} | {ratio:.2} | {target}: {verdict} |", name(&kind));
    }
    Ok(all_met)
}

/// One run.
pub async fn run(kind: Kind, contender: Contender, topic: &str, run: u32, messages: u32) -> Result<Measurement> {
    let tally = Tally::leak(messages);
    match contender {
        Contender::Bare => loops::run(kind, topic, messages as usize, tally).await?,
        Contender::Steadfast => steadfast(kind, topic, run, tally).await?,
    }
    tally.measurement()
}

fn account(payload: &[u8]) -> i32 {
    (workload::id(payload).unwrap_or_default() % ACCOUNTS) as i32
}

async fn steadfast(kind: Kind, topic: &str, run: u32, tally: &'static Tally) -> Result<()> {
    let (dedup, postgres) = (Dedup::of([IdPart::Key]).ttl(TTL), Postgres::new(address("STEADFAST_TEST_POSTGRES")?)?);
    let dedup = match kind {
        Kind::Redis => dedup.store(Redis::new(&address("STEADFAST_TEST_REDIS")?)?),
        Kind::File => dedup.store(File::new(loops::file(topic))),
        Kind::Postgres | Kind::Inbox | Kind::InboxBatches => dedup.store(postgres.clone()),
    };
    let handler = match kind {
        Kind::Inbox => Handler::inbox(postgres, decode::raw, async |message: Message, transaction: Transaction| {
            transaction.execute(PAY, &[&account(message.payload())]).await?;
            tally.count(message.payload());
            Ok(())
        }),
        Kind::InboxBatches => {
            let pay = async |batch: Vec<Message>, transaction: Transaction| {
                let accounts = Vec::from_iter(batch.iter().map(|message| account(message.payload())));
                transaction.execute(&PAY.replace("$1", "ANY($1)"), &[&accounts]).await?;
                batch.iter().for_each(|message| tally.count(message.payload()));
                Ok(())
            };
            Handler::inbox_batch(postgres, decode::raw, Batch::default(), pay)
        }
        _ => Handler::raw(async |message: Message| {
            tally.count(message.payload());
            Ok(())
        }),
    };
    Consumer::new("bench", kafka::source(topic, run)?)
        .dedup(dedup)
        .handler(handler)
        .run_until(tally.completed())
        .await?;
    Ok(())
}
