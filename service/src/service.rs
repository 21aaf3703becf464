use std::collections::BTreeMap;
use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;

use futures_util::stream::{FuturesUnordered, StreamExt};
use steadfast::{Downstream, Runner};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::admin::{Admin, Fleet, Listen};
use crate::text::printable;

/// Consumers that run and stop together, with an optional admin server.
#[derive(Debug, Default)]
#[must_use = "a service does nothing until it is run"]
pub struct Service {
    admin: Option<Listen>,
    consumers: Vec<Member>,
    downstreams: BTreeMap<String, Downstream>,
}

/// One of a service's consumers.
#[derive(Debug)]
pub(crate) struct Member {
    pub name: String,
    pub runner: Runner,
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
    /// The socket that was given for the admin server could not be used.
    #[error("cannot use the admin server's socket: {0}; give one that is bound and listening")]
    Socket(io::Error),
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

    /// Serves `/metrics`, `/healthz`, `/readyz` and `/status` at this address, without authentication. On loopback
    /// it also serves the controls. Running then installs the process's `metrics` recorder.
    pub fn admin(self, address: SocketAddr) -> Self {
        Self { admin: Some(Listen::At(address)), ..self }
    }

    /// Like [`admin`](Self::admin), on a socket that is already bound.
    pub fn admin_on(self, listener: std::net::TcpListener) -> Self {
        Self { admin: Some(Listen::On(listener)), ..self }
    }

    /// Adds a consumer, under the name that the admin server and errors give it.
    pub fn consumer(self, name: impl Into<String>, runner: Runner) -> Self {
        self.member(Member { name: name.into(), runner })
    }

    pub(crate) fn member(mut self, member: Member) -> Self {
        self.consumers.push(member);
        self
    }

    /// Lets the admin server show and steer a downstream. Give a clone of what the consumers have, and its name.
    pub fn downstream(mut self, name: impl Into<String>, downstream: Downstream) -> Self {
        self.downstreams.insert(name.into(), downstream);
        self
    }

    /// Runs until `shutdown` ends or one consumer fails, then stops all of them gracefully.
    pub async fn run_until(self, shutdown: impl Future) -> Result<(), ServiceError> {
        // Dropping the set stops the server, which answers until the last consumer has drained.
        let mut admin = JoinSet::new();
        if let Some(listen) = self.admin {
            admin.spawn(Admin::bind(listen, Fleet::new(&self.consumers, self.downstreams)).await?.serve());
        }
        supervise(self.consumers, shutdown).await
    }
}

async fn supervise(consumers: Vec<Member>, shutdown: impl Future) -> Result<(), ServiceError> {
    let stop = watch::Sender::new(false);
    let mut running: FuturesUnordered<_> = consumers
        .into_iter()
        .map(|Member { name, runner }| {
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
