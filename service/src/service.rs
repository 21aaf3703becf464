use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;

use futures_util::stream::{FuturesUnordered, StreamExt};
use steadfast::Runner;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::admin::Admin;
use crate::text::printable;

/// Consumers that run and stop together, with an optional admin server.
#[derive(Debug, Default)]
#[must_use = "a service does nothing until it is run"]
pub struct Service {
    admin: Option<SocketAddr>,
    consumers: Vec<(String, Runner)>,
}

/// Why a service could not start, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServiceError {
    /// The admin server's address could not be used.
    #[error("cannot listen on {address}: {error}; set `admin.listen` to a free port on an address of this machine")]
    Listen {
        /// The address.
        address: SocketAddr,
        /// What the system said.
        error: io::Error,
    },
    /// The process already has a `metrics` recorder, which the admin server cannot read.
    #[error("another metrics recorder is installed; remove it, or run without the admin server")]
    Recorder,
    /// A consumer ended with an error. If several did, this is the first, and the others are logged.
    #[error("consumer `{}`: {}", printable(name), error.to_string().lines().map(printable).collect::<Vec<_>>().join("\n"))]
    Consumer {
        /// The consumer's name.
        name: String,
        /// Its error.
        error: steadfast::Error,
    },
}

impl Service {
    /// A service with no consumers and no admin server.
    pub fn new() -> Self {
        Self::default()
    }

    /// Serves `/metrics`, `/healthz` and `/readyz` at this address, without authentication. Running then installs
    /// the process's `metrics` recorder.
    pub fn admin(self, address: SocketAddr) -> Self {
        Self { admin: Some(address), ..self }
    }

    /// Adds a consumer, under the name that `/readyz` and errors give it.
    pub fn consumer(mut self, name: impl Into<String>, runner: Runner) -> Self {
        self.consumers.push((name.into(), runner));
        self
    }

    /// Runs until `shutdown` ends or one consumer fails, then stops all of them gracefully.
    pub async fn run_until(self, shutdown: impl Future) -> Result<(), ServiceError> {
        // Dropping the set stops the server, which answers until the last consumer has drained.
        let mut admin = JoinSet::new();
        if let Some(address) = self.admin {
            let monitors = self.consumers.iter().map(|(name, runner)| (name.clone(), runner.monitor())).collect();
            admin.spawn(Admin::bind(address, monitors).await?.serve());
        }
        supervise(self.consumers, shutdown).await
    }
}

async fn supervise(consumers: Vec<(String, Runner)>, shutdown: impl Future) -> Result<(), ServiceError> {
    let stop = watch::Sender::new(false);
    let mut running: FuturesUnordered<_> = consumers
        .into_iter()
        .map(|(name, runner)| {
            let mut stopping = stop.subscribe();
            async move { (name, runner.run_until(stopping.changed()).await) }
        })
        .collect();
    let mut shutdown = pin!(shutdown);
    let mut first_error = None;
    loop {
        let stopping = *stop.borrow();
        tokio::select! {
            _ = &mut shutdown, if !stopping => {},
            ended = running.next() => match ended {
                None => return first_error.map_or(Ok(()), Err),
                Some((_, Ok(_))) => {}
                Some((name, Err(error))) => {
                    let error = ServiceError::Consumer { name, error };
                    if first_error.is_some() || !running.is_empty() {
                        tracing::error!("{error}");
                    }
                    first_error.get_or_insert(error);
                }
            },
        }
        stop.send_replace(true);
    }
}
