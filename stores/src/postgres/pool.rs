//! Opens connections, and takes back only those that are known to be idle.

use std::future::{Future, ready};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use deadpool::managed::{self, Metrics, Object, PoolError, QueueMode, RecycleError, RecycleResult};
use steadfast::dedup::StoreError;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::Error;
use super::address::Address;
use super::schema::Table;

/// Under the consumer's own limit, so that the error names the server.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// A message is acknowledged once its commit returns, so that must be on disk. A stricter setting is kept.
const BE_DURABLE: &str =
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

#[derive(Clone)]
pub(super) struct Settings {
    pub address: Address,
    pub table: Table,
    pub pool_size: usize,
    pub create_schema: bool,
}

impl Settings {
    pub fn explain(&self, error: &Error) -> StoreError {
        let remedy = error.remedy().map(|remedy| format!("; {remedy}")).unwrap_or_default();
        format!("PostgreSQL at {}: {error}{remedy}", self.address).into()
    }
}

/// What a pool keeps with each of its connections.
pub(super) trait Prepare: Sized + Send + Sync + 'static {
    fn prepare(client: &Client, table: &Table) -> impl Future<Output = Result<Self, Error>> + Send;
}

pub(super) struct Session<S> {
    pub client: Client,
    pub statements: S,
    socket: Socket,
    tls: MakeRustlsConnect,
}

/// The task that serves a client. Left alone, it would wait for ever for the answers of a server that is gone.
struct Socket(AbortHandle);

impl Drop for Socket {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl<S> Session<S> {
    /// The server does not notice a closed connection while it runs a statement.
    pub fn cancel_statement(&self) {
        let (token, tls) = (self.client.cancel_token(), self.tls.clone());
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move { timeout(CONNECT_TIMEOUT, token.cancel_query(tls)).await });
        }
    }
}

struct Opener<S>(Arc<Settings>, PhantomData<S>);

impl<S: Prepare> Opener<S> {
    async fn open(&self) -> Result<Arc<Session<S>>, Error> {
        let Settings { address, table, create_schema, .. } = &*self.0;
        let tls = address.tls.clone();
        let tls = spawn_blocking(move || tls.load()).await.unwrap_or_else(|error| Err(error.to_string()));
        let tls = tls.map_err(Error::new)?;
        let (client, connection) = address.config.connect(tls.clone()).await?;
        let socket = Socket(tokio::spawn(connection).abort_handle());
        client.batch_execute(BE_DURABLE).await?;
        table.set_up(&client, *create_schema).await?;
        let statements = S::prepare(&client, table).await?;
        Ok(Arc::new(Session { client, statements, socket, tls }))
    }
}

impl<S: Prepare> managed::Manager for Opener<S> {
    type Type = Arc<Session<S>>;
    type Error = Error;

    async fn create(&self) -> Result<Self::Type, Error> {
        timeout(CONNECT_TIMEOUT, self.open()).await.unwrap_or_else(|_| {
            let remedy = "check that it is reachable, and that the dedup table is not locked";
            Err(Error::new(format!("no connection within {CONNECT_TIMEOUT:?}; {remedy}")))
        })
    }

    fn recycle(&self, session: &mut Self::Type, _: &Metrics) -> impl Future<Output = RecycleResult<Error>> + Send {
        ready(if session.client.is_closed() { Err(RecycleError::message("closed")) } else { Ok(()) })
    }
}

pub(super) struct Pool<S: Prepare>(managed::Pool<Opener<S>>);

impl<S: Prepare> Clone for Pool<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Prepare> Pool<S> {
    pub fn new(settings: &Arc<Settings>, size: usize) -> Result<Self, steadfast::Error> {
        let builder = managed::Pool::builder(Opener(Arc::clone(settings), PhantomData));
        let pool = builder.max_size(size).queue_mode(QueueMode::Lifo).build();
        pool.map(Self).map_err(|error| steadfast::Error::Runtime(error.to_string()))
    }

    pub async fn take(&self) -> Result<Loan<S>, Error> {
        match self.0.get().await {
            Ok(object) => Ok(Loan { session: Arc::clone(&object), fate: Fate::Reuse, object: Some(object) }),
            Err(PoolError::Backend(error)) => Err(error),
            Err(error) => Err(Error::new(error.to_string())),
        }
    }
}

/// What becomes of a connection if its loan is dropped now.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Reuse,
    Close,
    /// Close the idle ones too. If the server has vanished or stepped down, each would cost another failure.
    CloseAll,
}

pub(super) struct Loan<S: Prepare> {
    pub session: Arc<Session<S>>,
    pub fate: Fate,
    object: Option<Object<Opener<S>>>,
}

impl<S: Prepare> Drop for Loan<S> {
    fn drop(&mut self) {
        let Some(object) = self.object.take().filter(|_| self.fate != Fate::Reuse) else { return };
        self.session.socket.0.abort();
        if let Some(pool) = Object::pool(&object).filter(|_| self.fate == Fate::CloseAll) {
            drop(pool.retain(|_, _| false));
        }
        drop(Object::take(object));
    }
}
