//! A million waiting retries: memory, and on Kafka the takeover, new messages beside them, and how late they run.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use steadfast::adapter::Source;
use steadfast::{Consumer, Failure, Message, Monitor, Retry, Stats};

use crate::tally::{self, Measurement, Tally};
use crate::workload::{self, Keys, Workload};
use crate::{amqp, kafka, run_child};

const PAYLOAD: usize = 1024;
/// Time for the broker to flush and compact what was just written, which it does on the same cores.
const SETTLING: Duration = Duration::from_secs(30);
const FRESH: Workload = Workload { messages: 3_000_000, payload: 256, keys: Keys::Uniform };

#[derive(Args)]
pub struct Options {
    /// How many messages fail once. As many again succeed between them, which keeps the breaker closed.
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(100..100_000_000))]
    retries: u32,
    /// Their delay in seconds, before the default jitter. It must outlast the other steps.
    #[arg(long, default_value_t = 150)]
    delay: u64,
    /// Measure only the memory that they take on RabbitMQ, with a delay of two hours.
    #[arg(long, conflicts_with = "delay")]
    rabbitmq: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Step {
    Fail,
    TakeOver,
    FailOnRabbitmq,
}

/// Says whether every target was met.
pub async fn measure(Options { retries, delay, rabbitmq }: Options) -> Result<bool> {
    if rabbitmq {
        return measure_rabbitmq(retries).await;
    }
    let (topic, usual_topic) =
        (format!("bench-waiting-{}", std::process::id()), format!("bench-{}", std::process::id()));
    let step = |step| run_child(&["wait", step, &topic, &retries.to_string(), &delay.to_string()]);
    kafka::fill(&usual_topic, &FRESH).await?;
    kafka::fill(&topic, &Workload { messages: retries * 2, payload: PAYLOAD, keys: Keys::Distinct }).await?;
    let failing_mib: f64 = step("fail")?.trim().parse()?;
    kafka::append(&topic, &FRESH)?;
    tokio::time::sleep(SETTLING).await;
    let usual: Measurement =
        run_child(&["consume", "kafka-uniform", "steadfast", &usual_topic, "0", &FRESH.messages.to_string()])?
            .parse()?;

    let mut dues = vec![0; retries as usize];
    let bare_read = kafka::read_retry_log(&topic, |_| {})?;
    kafka::read_retry_log(&topic, |entry| {
        if let Ok(((_format, due, _attempts, _offset, _time, _key, Some(payload)), _)) =
            postcard::take_from_bytes::<(u8, u64, &str, i64, Option<i64>, Option<&[u8]>, Option<&[u8]>)>(entry)
        {
            workload::id(payload).and_then(|id| dues.get_mut(id / 2)).into_iter().for_each(|it| *it = due as u32);
        }
    })?;
    let report = step("take-over")?;
    let mut lines = report.lines();
    let mut line = || lines.next().context("the run's report is cut short");
    let (takeover, fresh, peak_mib): (f64, Measurement, f64) = (line()?.parse()?, line()?.parse()?, line()?.parse()?);
    let late = lines.zip(dues).map(|(ran, due)| Ok(ran.parse::<u32>()?.wrapping_sub(due).cast_signed()));
    let mut late = late.collect::<Result<Vec<i32>>>()?;
    late.sort_unstable();
    ensure!(late.len() == retries as usize && late[0] >= 0, "a retry was missed or ran early");
    kafka::remove(&topic).await?;
    kafka::remove(&usual_topic).await?;

    let (share, times) = (fresh.per_second / usual.per_second, takeover / bare_read.as_secs_f64());
    let late_at = |percent: usize| late[(late.len() - 1) * percent / 100];
    let rows = [
        (format!("peak memory: {failing_mib:.0} MiB while they fail"), "256 MiB", failing_mib <= 256.0),
        (format!("peak memory: {peak_mib:.0} MiB for the next owner"), "256 MiB", peak_mib <= 256.0),
        (
            format!("takeover: {takeover:.2} s, {times:.2} times a bare read of {bare_read:.2?}"),
            "2 times",
            times <= 2.0,
        ),
        (
            format!("new messages: {:.0}/s, {:.0}% of the usual rate", fresh.per_second, share * 100.0),
            "80%",
            share >= 0.8,
        ),
        (
            format!("late by: {} ms median, {} ms p99, {} ms at most", late_at(50), late_at(99), late_at(100)),
            "10% of the delay",
            late_at(100) as u64 <= delay * 75,
        ),
    ];
    for (row, target, met) in &rows {
        println!("{row} (target {target}: {})", if *met { "met" } else { "MISSED" });
    }
    Ok(rows.iter().all(|&(_, _, met)| met))
}

async fn measure_rabbitmq(retries: u32) -> Result<bool> {
    let queue = format!("bench-waiting-{}", std::process::id());
    let workload = Workload { messages: retries * 2, payload: PAYLOAD, keys: Keys::Uniform };
    amqp::fill(&queue, amqp::Queue::Quorum, &workload).await?;
    let began = Instant::now();
    let peak_mib: f64 =
        run_child(&["wait", "fail-on-rabbitmq", &queue, &retries.to_string(), "7200"])?.trim().parse()?;
    println!("peak memory: {peak_mib:.0} MiB while {retries} fail, in {:.0?} (target 256 MiB)", began.elapsed());
    amqp::remove(&queue).await?;
    Ok(peak_mib <= 256.0)
}

/// Fails every other message, and prints the peak memory once they all wait.
async fn fail(consumer: Consumer<impl Source>, retries: u32) -> Result<()> {
    let is_odd = |message: &Message| workload::id(message.payload()).is_some_and(|id| id % 2 == 1);
    let runner =
        consumer.raw(move |message| async move { if is_odd(&message) { Err(Failure::retry("500")) } else { Ok(()) } });
    let monitor = runner.monitor();
    runner.run_until(until(&monitor, |stats| stats.retried.min(stats.succeeded) >= retries.into())).await?;
    println!("{}", tally::peak_mib()?);
    Ok(())
}

async fn until(monitor: &Monitor, condition: impl Fn(Stats) -> bool) {
    while !condition(monitor.status().stats) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// One step, in a process of its own.
pub async fn run(step: Step, topic: &str, retries: u32, delay: u64) -> Result<()> {
    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    let retry = Retry::exponential(Duration::from_secs(delay)).max_delay(Duration::from_secs(delay) * 2);
    let consumer = match step {
        Step::Fail => return fail(Consumer::new("bench", kafka::source(topic, 0)?).retry(retry), retries).await,
        Step::FailOnRabbitmq => return fail(Consumer::new("bench", amqp::source(topic)?).retry(retry), retries).await,
        Step::TakeOver => Consumer::new("bench", kafka::source(topic, 0)?).retry(retry),
    };
    let (fresh, ran) = (Tally::leak(FRESH.messages), &*Vec::leak((0..retries).map(|_| AtomicU32::new(0)).collect()));
    let retried = &*Box::leak(Box::new(AtomicUsize::new(0)));
    let runner = consumer.raw(move |message: Message| async move {
        if message.payload().len() < PAYLOAD {
            fresh.count(message.payload());
        } else if let Some(time) = workload::id(message.payload()).and_then(|id| ran.get(id / 2)) {
            time.store(SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u32, Relaxed);
            retried.fetch_add(1, Relaxed);
        }
        Ok(())
    });
    let (monitor, began) = (runner.monitor(), Instant::now());
    let watch = async {
        until(&monitor, |stats| stats.received >= retries.into()).await;
        println!("{}", began.elapsed().as_secs_f64());
        until(&monitor, |_| fresh.is_complete() && retried.load(Relaxed) >= ran.len()).await;
    };
    runner.run_until(watch).await?;
    println!("{}\n{}", fresh.measurement()?, tally::peak_mib()?);
    println!("{}", ran.iter().map(|time| time.load(Relaxed).to_string()).collect::<Vec<_>>().join("\n"));
    Ok(())
}
