//! A dedup store on Redis or Valkey.

mod connection;
mod exchange;
mod fault;
mod record;
mod session;
mod slots;
mod tls;
mod url;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use steadfast::Error;
use steadfast::dedup::{Action, Answer, Key, Request, Store, StoreFuture};

use self::exchange::Exchange;
use self::fault::Fault;
use self::session::Session;
use self::url::{Address, Url};

/// A dedup store on Redis or Valkey: one server, or a cluster. Clones share its connections.
///
/// It remembers as much as the server does. Set `appendonly yes`, `appendfsync always` and
/// `maxmemory-policy noeviction`; even then, a failover can lose the latest ids.
#[derive(Clone)]
pub struct Redis {
    shared: Arc<Shared>,
    prefix: String,
}

struct Shared {
    url: Url,
    session: Mutex<Option<Arc<Session>>>,
    sessions_opened: AtomicUsize,
    /// The nodes that the cluster last named, which may outlive those in the URL.
    known_nodes: Mutex<Vec<Address>>,
    /// Whether what passes for one server has refused keys of several slots, as a proxy for shards does.
    is_sharded: AtomicBool,
    warned_of_eviction: AtomicBool,
}

impl Redis {
    /// Takes `redis[s]://[[user]:password@]host[:port][,host[:port]...][/database][?option=value&...]`, and connects
    /// on first use. A cluster is detected.
    ///
    /// The options are `prefix`; and for TLS, `server_name` and the PEM files `ca`, `certificate` and `key`.
    pub fn new(url: impl AsRef<str>) -> Result<Self, Error> {
        let mut url = Url::parse(url.as_ref()).map_err(|problem| Error::setting("dedup.store", problem))?;
        let prefix = url.prefix.take().unwrap_or_else(|| "steadfast:".to_owned());
        let (session, sessions_opened, known_nodes, is_sharded, warned_of_eviction) = Default::default();
        let shared = Shared { url, session, sessions_opened, known_nodes, is_sharded, warned_of_eviction };
        Ok(Self { shared: Arc::new(shared), prefix })
    }

    /// What each key starts with; `steadfast:` by default. Changing it forgets every id.
    #[must_use]
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    async fn answer(&self, requests: &[Request]) -> Result<Vec<Answer>, Fault> {
        let keys = Vec::from_iter(requests.iter().map(|request| record::key(&self.prefix, request)));
        let current = self.shared.session.lock().clone();
        if let Some(session) = current {
            match self.exchange(session, &keys, requests).await {
                Err(fault) if fault.is_stale => {}
                outcome => return outcome,
            }
        }
        let opened = Arc::new(Session::open(&self.shared).await?);
        *self.shared.session.lock() = Some(opened.clone());
        self.exchange(opened, &keys, requests).await
    }

    async fn exchange(
        &self,
        session: Arc<Session>,
        keys: &[String],
        requests: &[Request],
    ) -> Result<Vec<Answer>, Fault> {
        let mut trial = Trial { shared: &self.shared, session: &session, passed: false };
        let answers = Exchange { shared: &self.shared, session: &session, keys, requests }.run().await?;
        trial.passed = true;
        Ok(answers)
    }
}

/// Stands in for an empty batch, so that a server which takes no writes does not pass for a healthy one. Its keys are
/// many so as to reach a cluster's several nodes.
fn probe() -> Vec<Request> {
    let action = Action::Hold(Duration::from_millis(1));
    (1..=64).map(|byte| Request { key: Key([byte; 16]), token: 0, action: action.clone() }).collect()
}

/// Retires a session whose exchange fails or is dropped: its connections may be dead, or lead to a former primary.
struct Trial<'a> {
    shared: &'a Shared,
    session: &'a Arc<Session>,
    passed: bool,
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        if !self.passed {
            self.shared.session.lock().take_if(|current| Arc::ptr_eq(current, self.session));
        }
    }
}

impl Store for Redis {
    fn lanes(&self) -> usize {
        2
    }

    fn apply<'a>(&'a self, requests: &'a [Request]) -> StoreFuture<'a, Vec<Answer>> {
        Box::pin(async move {
            let answers = match requests {
                [] => self.answer(&probe()).await.map(|_| Vec::new()),
                _ => self.answer(requests).await,
            };
            answers.map_err(|fault| fault.text.into())
        })
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = Vec::from_iter(self.shared.url.seeds.iter().map(Address::to_string));
        f.debug_struct("Redis").field("nodes", &nodes).field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
