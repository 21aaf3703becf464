//! The `steadfast` command.

mod demo;
mod logs;

use std::error::Error;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::process::ExitCode;

use anstyle::AnsiColor;
use clap::{Parser, Subcommand};
use steadfast_service::{Config, ConfigError};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The same code as clap gives a bad command line: running again will not help.
const BAD_CONFIG: u8 = 2;

type Outcome = Result<(), Box<dyn Error>>;

/// Feeds Kafka and RabbitMQ messages to an HTTP service, with retries, a circuit breaker, dedup and dead letters
#[derive(Parser)]
#[command(name = "steadfast", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the consumers of a config file until SIGTERM or Ctrl-C
    Run {
        /// The TOML config file
        file: PathBuf,
    },
    /// Finish what waits in the Kafka retry topics, take no new messages, and exit; stop the group's members first
    Drain {
        /// The TOML config file
        file: PathBuf,
        /// Drain only this consumer
        #[arg(long, value_name = "NAME")]
        consumer: Option<String>,
    },
    /// Check a config file without connecting to anything
    Check {
        /// The TOML config file
        file: PathBuf,
    },
    /// Watch retries, an outage, a poison message and a duplicate being handled; needs no broker
    Demo,
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run { file } => block_on(run(|| Config::load(file))),
        Command::Drain { file, consumer } => block_on(run(move || Config::load_drain(file, consumer.as_deref()))),
        Command::Check { file } => check(&file),
        Command::Demo => block_on(demo::run()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // The reader has seen enough, as in `steadfast demo | head`.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let red = AnsiColor::Red.on_default().bold();
    let _ = writeln!(anstream::stderr(), "{red}error:{red:#} {error}");
    if error.is::<ConfigError>() { ExitCode::from(BAD_CONFIG) } else { ExitCode::FAILURE }
}

fn block_on(command: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Runtime::new().map_err(|error| format!("cannot start worker threads: {error}"))?;
    let outcome = runtime.block_on(command);
    // Dropping it would wait for blocked threads, such as one in a DNS lookup that hangs.
    runtime.shutdown_background();
    outcome
}

async fn run(load: impl FnOnce() -> Result<Config, ConfigError> + Send + 'static) -> Outcome {
    let mut shutdown = pin!(steadfast::shutdown_signal()?);
    logs::init();
    let config = tokio::select! {
        loaded = tokio::task::spawn_blocking(load) => loaded??,
        () = &mut shutdown => return Ok(()),
    };
    Ok(config.into_service().run_until(shutdown).await?)
}

fn check(file: &Path) -> Outcome {
    logs::init();
    let config = Config::load(file)?;
    Ok(writeln!(io::stdout(), "{config}\nThe config is valid. No broker or service was contacted.")?)
}
