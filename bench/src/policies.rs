//! What each policy and handler form costs, and whether a hung route slows another.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use steadfast::adapter::Source;
use steadfast::{
    AdaptiveConcurrency, AdaptiveTimeout, Batch, Breaker, Consumer, Downstream, Fallback, Handler, Message, Order,
    Retry, Route, Runner, Tenants, decode,
};

use crate::tally::{Measurement, Tally};
use crate::workload::{self, Keys, Workload};
use crate::{Setup, amqp, kafka, name, report, run_child};

const CALL: Duration = Duration::from_millis(10);
/// The share of its rate that a route must keep beside a hung one.
const ISOLATION: f64 = 0.9;

#[derive(Args)]
pub struct Options {
    /// Which sources to measure.
    #[arg(long, value_delimiter = ',', default_value = "kafka-uniform,rabbitmq-quorum")]
    only: Vec<Setup>,
    /// Which policies to measure beside the defaults, or `hung`; all by default.
    #[arg(long, value_delimiter = ',')]
    with: Vec<Policy>,
    /// How many calls each route runs at once, for `hung`.
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1000))]
    concurrency: u32,
    /// Runs of each. They alternate, and the medians are reported.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Policy {
    #[value(hide = true)]
    Defaults,
    /// A retry budget, a deadline, a rate trigger, an adaptive timeout and a fallback.
    Retries,
    AdaptiveConcurrency,
    Routes,
    Tenants,
    Events,
    Batches,
    Blocking,
    Tower,
    #[value(hide = true)]
    Healthy,
    /// Calls of 10 ms, beside a route whose calls never end.
    Hung,
}

/// Says whether every target was met.
pub async fn measure(Options { only, with, concurrency, runs }: Options) -> Result<bool> {
    let wanted = |policy: &Policy| with.is_empty() || with.contains(policy);
    let costs = Policy::value_variants().iter().copied().skip(1).take_while(|&it| it != Policy::Healthy);
    let costs: Vec<Policy> = costs.filter(wanted).collect();
    let mut met = true;
    println!("| Source | With | Rate, CPU, memory | Share of the first row's rate |\n|---|---|---|---|");
    for setup in only {
        if !costs.is_empty() {
            let messages = if setup.is_kafka() { 2_000_000 } else { 100_000 };
            compare(setup, &[&[Policy::Defaults], &costs[..]].concat(), (messages, concurrency), runs).await?;
        }
        if wanted(&Policy::Hung) {
            // With an order, RabbitMQ keeps what is set aside in memory, and it must fit the buffer.
            let messages = if setup == Setup::RabbitmqKeyOrder { 20_000 } else { 120_000 } * concurrency / 64;
            met &= compare(setup, &[Policy::Healthy, Policy::Hung], (messages, concurrency), runs).await? >= ISOLATION;
        }
    }
    Ok(met)
}

/// Prints a row for each, and returns the last one's share of the first one's rate.
async fn compare(setup: Setup, policies: &[Policy], (messages, concurrency): (u32, u32), runs: u32) -> Result<f64> {
    let keys = if setup == Setup::KafkaZipf { Keys::Zipf } else { Keys::Uniform };
    let workload = Workload { messages, payload: 256, keys };
    let source = format!("bench-{}-{}", name(&policies[0]), std::process::id());
    let mut results = vec![Vec::new(); policies.len()];
    if setup.is_kafka() {
        kafka::fill(&source, &workload).await?;
    }
    for run in 0..runs as usize * policies.len() {
        let policy = run % policies.len();
        if let Some(queue) = setup.queue() {
            amqp::fill(&source, queue, &workload).await?;
        }
        let arguments = [
            &name(&setup),
            &name(&policies[policy]),
            &source,
            &run.to_string(),
            &messages.to_string(),
            &concurrency.to_string(),
        ];
        let result: Measurement = run_child(&[&["apply"], &arguments.map(String::as_str)[..]].concat())?.parse()?;
        eprintln!("{} {}: {result:.2?}", arguments[0], arguments[1]);
        results[policy].push(result);
        if !setup.is_kafka() {
            amqp::remove(&source).await?;
        }
    }
    if setup.is_kafka() {
        kafka::remove(&source).await?;
    }
    let (first, mut share) = (report::median(&results[0]), 0.0);
    for (policy, median) in policies.iter().zip(results.iter().map(|runs| report::median(runs))) {
        share = median.per_second / first.per_second;
        println!("| {} | {} | {} | {:.0}% |", name(&setup), name(policy), report::cell(median), share * 100.0);
    }
    Ok(share)
}

/// One run.
pub async fn apply(
    setup: Setup,
    policy: Policy,
    source: &str,
    run: u32,
    messages: u32,
    concurrency: usize,
) -> Result<Measurement> {
    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    // Only the route that is not hung is counted, and about half of the messages take it.
    let is_split = matches!(policy, Policy::Healthy | Policy::Hung);
    let tally = Tally::leak(if is_split { messages * 2 / 5 } else { messages });
    let runner = match setup {
        _ if setup.is_kafka() => build(kafka::source(source, run)?, Order::Key, policy, concurrency, tally),
        Setup::RabbitmqKeyOrder => build(amqp::keyed_source(source)?, Order::Key, policy, concurrency, tally),
        _ => build(amqp::source(source)?, Order::None, policy, concurrency, tally),
    };
    if policy == Policy::Events {
        let mut events = runner.monitor().events();
        tokio::spawn(async move { while events.next().await.is_some() {} });
    }
    runner.run_until(tally.completed()).await?;
    tally.measurement()
}

/// Splits by key where there is an order, since a key's messages wait for each other across routes.
fn is_odd(message: &Message) -> bool {
    match message.key().filter(|key| key.starts_with(b"customer")) {
        Some(key) => key.last().is_some_and(|digit| digit % 2 == 1),
        None => workload::id(message.payload()).is_some_and(|id| id % 2 == 1),
    }
}

fn build(source: impl Source, order: Order, policy: Policy, concurrency: usize, tally: &'static Tally) -> Runner {
    let count = move |message: Message| {
        tally.count(message.payload());
        Ok(())
    };
    let no_op = move |message| async move { count(message) };
    let (consumer, downstream) = (Consumer::new("bench", source).order(order), Downstream::new("bench"));
    match policy {
        Policy::Defaults | Policy::Events => consumer.raw(no_op),
        Policy::Retries => {
            let breaker = Breaker::default().failure_rate(0.5);
            let consumer = consumer.retry(Retry::default().budget(0.2, 10.0).max_age(Duration::from_secs(3600)));
            let downstream = downstream.breaker(breaker).adaptive_timeout(AdaptiveTimeout::default());
            consumer.downstream(downstream).fallback(Fallback::new(Handler::raw(no_op))).raw(no_op)
        }
        Policy::AdaptiveConcurrency => {
            consumer.downstream(downstream.adaptive_concurrency(AdaptiveConcurrency::default())).raw(no_op)
        }
        Policy::Routes => consumer.route(Route::new("odd", Handler::raw(no_op)).when(is_odd)).raw(no_op),
        Policy::Tenants => {
            let tenant = |message: &Message| Some(vec![(workload::id(message.payload())? % 100) as u8]);
            consumer.tenants(Tenants::by(tenant).concurrency(8)).raw(no_op)
        }
        Policy::Batches => {
            let handler = async move |batch: Vec<Message>| batch.into_iter().try_for_each(count);
            consumer.handler(Handler::batch(decode::raw, Batch::default(), handler))
        }
        Policy::Blocking => consumer.handler(Handler::blocking(decode::raw, 8, count)),
        Policy::Tower => consumer.handler(Handler::service(decode::raw, tower::service_fn(no_op))),
        Policy::Healthy | Policy::Hung => {
            let other = Handler::raw(async move |_| {
                tokio::time::sleep(if policy == Policy::Hung { Duration::MAX } else { CALL }).await;
                Ok(())
            });
            let other =
                Route::new("other", other).when(is_odd).downstream(Downstream::new("other").concurrency(concurrency));
            consumer.grace(CALL * 10).route(other).downstream(downstream.concurrency(concurrency)).raw(
                async move |_| {
                    tokio::time::sleep(CALL).await;
                    tally.count_any();
                    Ok(())
                },
            )
        }
    }
}
