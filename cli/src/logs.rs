use std::io;

use anstream::{AutoStream, ColorChoice};
use tracing_subscriber::EnvFilter;

/// The broker clients log every failed reconnect, which the adapters report once, with a remedy.
const DEFAULT_FILTER: &str = "info,lapin=off,amq_protocol=off,rdkafka=off,librdkafka=off";

/// Logs to stderr. `RUST_LOG` is laid over the defaults, so the clients stay quiet unless it names them.
pub fn init() {
    let chosen = std::env::var("RUST_LOG").unwrap_or_default();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("{DEFAULT_FILTER},{chosen}")))
        .with_writer(io::stderr)
        .with_ansi(AutoStream::choice(&io::stderr()) != ColorChoice::Never)
        .with_target(!chosen.is_empty())
        // It would report a closed stderr on stderr, which panics.
        .log_internal_errors(false)
        .init();
}
