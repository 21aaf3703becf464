//! Steadfast beside the bare clients, on real brokers: `scripts/bench`.

mod amqp;
mod dedup;
mod kafka;
mod policies;
mod report;
mod tally;
mod waiting;
mod workload;

use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use report::Row;
use steadfast::adapter::Source;
use steadfast::{Consumer, Message, Order};
use tally::{Measurement, Tally};
use workload::{Keys, Workload};

/// Drains a backlog with a no-op handler, through the bare client and through Steadfast with its defaults.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Action>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args)]
struct Options {
    /// Which sources to measure; all by default.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Setup>,
    /// Runs of each contender. They alternate, and the medians are reported.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Bytes in each message.
    #[arg(long, default_value_t = 256)]
    payload: usize,
    /// Messages in each run; by default 3,000,000 on Kafka and 300,000 on RabbitMQ.
    #[arg(long, value_parser = clap::value_parser!(u32).range(100..))]
    messages: Option<u32>,
}

#[derive(Subcommand)]
enum Action {
    /// Measure a million waiting retries instead.
    Waiting(waiting::Options),
    /// Measure each policy and handler form against the defaults instead, and a route beside a hung one.
    Policies(policies::Options),
    /// Measure the dedup stores and the inbox instead.
    Dedup(dedup::Options),
    #[command(hide = true)]
    Deduplicate { kind: dedup::Kind, contender: Contender, topic: String, run: u32, messages: u32 },
    #[command(hide = true)]
    Apply { setup: Setup, policy: policies::Policy, source: String, run: u32, messages: u32, concurrency: usize },
    #[command(hide = true)]
    Wait { step: waiting::Step, topic: String, retries: u32, delay: u64 },
    /// One run, in a process of its own so that its CPU and memory are its own.
    #[command(hide = true)]
    Consume { setup: Setup, contender: Contender, source: String, run: u32, messages: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Setup {
    KafkaUniform,
    KafkaZipf,
    RabbitmqClassic,
    RabbitmqQuorum,
    RabbitmqKeyOrder,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Contender {
    Bare,
    Steadfast,
}

impl Setup {
    fn is_kafka(self) -> bool {
        self.queue().is_none()
    }

    fn queue(self) -> Option<amqp::Queue> {
        match self {
            Self::KafkaUniform | Self::KafkaZipf => None,
            Self::RabbitmqClassic => Some(amqp::Queue::Classic),
            Self::RabbitmqQuorum => Some(amqp::Queue::Quorum),
            Self::RabbitmqKeyOrder => Some(amqp::Queue::Keyed),
        }
    }
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn address(variable: &str) -> Result<String> {
    std::env::var(variable).with_context(|| format!("{variable} is not set; run the benchmark with scripts/bench"))
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let Cli { command, options } = Cli::parse();
    let met = match command {
        Some(Action::Waiting(options)) => waiting::measure(options).await?,
        Some(Action::Policies(options)) => policies::measure(options).await?,
        Some(Action::Dedup(options)) => dedup::measure(options).await?,
        Some(Action::Deduplicate { kind, contender, topic, run, messages }) => {
            println!("{}", dedup::run(kind, contender, &topic, run, messages).await?);
            true
        }
        Some(Action::Apply { setup, policy, source, run, messages, concurrency }) => {
            println!("{}", policies::apply(setup, policy, &source, run, messages, concurrency).await?);
            true
        }
        Some(Action::Wait { step, topic, retries, delay }) => {
            waiting::run(step, &topic, retries, delay).await?;
            true
        }
        Some(Action::Consume { setup, contender, source, run, messages }) => {
            let tally = Tally::leak(messages);
            match (setup.is_kafka(), contender) {
                (true, Contender::Bare) => kafka::bare(&source, run, tally)?,
                (true, Contender::Steadfast) => steadfast(kafka::source(&source, run)?, Order::Key, tally).await?,
                (false, Contender::Bare) => tokio::spawn(amqp::bare(source, tally)).await??,
                (false, Contender::Steadfast) if setup == Setup::RabbitmqKeyOrder => {
                    steadfast(amqp::keyed_source(&source)?, Order::Key, tally).await?
                }
                (false, Contender::Steadfast) => steadfast(amqp::source(&source)?, Order::None, tally).await?,
            }
            println!("{}", tally.measurement()?);
            true
        }
        None => {
            let mut rows = Vec::new();
            for &setup in
                Setup::value_variants().iter().filter(|it| options.only.is_empty() || options.only.contains(it))
            {
                rows.push(measure(setup, &options).await?);
            }
            report::print(&rows)
        }
    };
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs this program again, and returns what it printed.
fn run_child(arguments: &[&str]) -> Result<String> {
    let output = Command::new(std::env::current_exe()?).args(arguments).output()?;
    ensure!(output.status.success(), "a run failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

async fn measure(setup: Setup, options: &Options) -> Result<Row> {
    let source = format!("bench-{}-{}", name(&setup), std::process::id());
    let workload = Workload {
        messages: options.messages.unwrap_or(if setup.is_kafka() { 3_000_000 } else { 300_000 }),
        payload: options.payload,
        keys: if setup == Setup::KafkaZipf { Keys::Zipf } else { Keys::Uniform },
    };
    if setup.is_kafka() {
        kafka::fill(&source, &workload).await?;
    }
    let mut row = Row { name: name(&setup), is_kafka: setup.is_kafka(), bare: Vec::new(), steadfast: Vec::new() };
    for run in 0..options.runs {
        for (contender, results) in [(Contender::Bare, &mut row.bare), (Contender::Steadfast, &mut row.steadfast)] {
            if let Some(queue) = setup.queue() {
                amqp::fill(&source, queue, &workload).await?;
            }
            let (run, messages) = (run.to_string(), workload.messages.to_string());
            let result: Measurement =
                run_child(&["consume", &row.name, &name(&contender), &source, &run, &messages])?.parse()?;
            eprintln!("{} {contender:?}: {result:.2?}", row.name);
            results.push(result);
        }
    }
    if setup.is_kafka() {
        kafka::remove(&source).await?
    } else {
        amqp::remove(&source).await?
    }
    Ok(row)
}

async fn steadfast(source: impl Source, order: Order, tally: &'static Tally) -> Result<()> {
    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    let handler = move |message: Message| async move {
        tally.count(message.payload());
        Ok(())
    };
    Consumer::new("bench", source).order(order).raw(handler).run_until(tally.completed()).await?;
    Ok(())
}
