//! A process of consumers for tests to kill, freeze and crash: `member JOURNAL SETTINGS...`
//!
//! It stops gracefully when its input closes. A message's headers say what its handler does:
//!
//! | Header | The call |
//! |---|---|
//! | `takes` | lasts this many milliseconds |
//! | `fails` | fails on this many attempts |
//! | `aborts` | ends by aborting the process |
//! | `contested` | waits for the file `rejects_after`, if that is set, and then rejects the message |

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{env, io, process, thread};

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use nix::sys::resource::{Resource, setrlimit};
use serde::Deserialize;
use steadfast::adapter::Source;
use steadfast::{Consumer, Downstream, Failure, Message, Order, Retry, Runner};
use steadfast_amqp::Amqp;
use steadfast_kafka::Kafka;
use steadfast_tests::CONSUMER;
use steadfast_tests::journal::{Event, Journal};
use tokio::sync::oneshot;
use tokio::time::sleep;

static CALLS: AtomicU64 = AtomicU64::new(0);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    kafka: Option<Kafka>,
    amqp: Option<Amqp>,
    retry: Retry,
    order: Order,
    concurrency: usize,
    rejects_after: Option<PathBuf>,
}

async fn act(message: &Message, rejects_after: Option<&Path>) -> Result<(), Failure> {
    let number = |name| message.header(name).map_or(0, |text| String::from_utf8_lossy(&text).parse().unwrap());
    if number("takes") > 0 {
        sleep(Duration::from_millis(number("takes"))).await;
    }
    if message.header("aborts").is_some() {
        process::abort();
    }
    if let Some(file) = rejects_after.filter(|_| message.header("contested").is_some()) {
        while !file.exists() {
            sleep(Duration::from_millis(10)).await;
        }
        return Err(Failure::reject("as scripted"));
    }
    if u64::from(message.attempt()) <= number("fails") { Err(Failure::retry("as scripted")) } else { Ok(()) }
}

fn runner(source: impl Source, settings: Settings, journal: Arc<Journal>) -> Runner {
    let Settings { retry, order, concurrency, rejects_after, .. } = settings;
    let consumer = Consumer::new(CONSUMER, source).retry(retry).order(order);
    consumer.downstream(Downstream::new("d").concurrency(concurrency)).raw(|message| async move {
        let (id, payload) = (CALLS.fetch_add(1, Ordering::Relaxed), message.payload().escape_ascii().to_string());
        journal.record(process::id(), Event::Began { id, payload, attempt: message.attempt() });
        let result = act(&message, rejects_after.as_deref()).await;
        journal.record(process::id(), Event::Ended { id, succeeded: result.is_ok() });
        result
    })
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<(), steadfast::Error> {
    setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
    let filter = tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or_else(|_| "steadfast=info".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_writer(io::stderr).init();
    let (input, closed) = oneshot::channel();
    thread::spawn(move || input.send(io::copy(&mut io::stdin(), &mut io::sink()).is_ok()));
    let closed = closed.shared();

    let mut arguments = env::args().skip(1);
    let journal = Arc::new(Journal::open(arguments.next().unwrap().as_ref()));
    let run = |settings: String| {
        let mut settings: Settings = serde_json::from_str(&settings).unwrap();
        let runner = match settings.kafka.take() {
            Some(kafka) => runner(kafka, settings, Arc::clone(&journal)),
            None => runner(settings.amqp.take().unwrap(), settings, Arc::clone(&journal)),
        };
        runner.run_until(closed.clone())
    };
    try_join_all(arguments.map(run)).await.map(drop)
}
