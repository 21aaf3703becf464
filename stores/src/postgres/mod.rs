//! A dedup store in a PostgreSQL table, and an inbox that commits its marks with the handler's writes.

mod address;
mod codec;
mod contention;
mod error;
mod inbox;
mod pool;
mod schema;
mod store;
mod tls;
mod transaction;

use std::fmt;
use std::sync::Arc;

pub use error::Error;
pub use inbox::Connection;
pub use transaction::Transaction;

use self::address::Address;
use self::pool::{Pool, Settings};
use self::schema::Table;

/// For the batches and sweeps of the consumers that share a store. They are opened only when needed.
const STORE_CONNECTIONS: usize = 4;
const MAX_POOL_SIZE: usize = 10_000;

/// A [`Store`](steadfast::dedup::Store) for [`Dedup::store`](steadfast::Dedup::store), and an
/// [`Inbox`](steadfast::dedup::Inbox) for [`Handler::inbox`](steadfast::Handler::inbox). Clones share their
/// connections.
#[derive(Clone)]
pub struct Postgres {
    settings: Arc<Settings>,
    /// Apart from the inbox's, so that a batch never waits for a handler to finish.
    store: Pool<store::Statements>,
    inbox: Pool<inbox::Statements>,
}

impl Postgres {
    /// Takes a URL as libpq does, such as `postgres://user:password@host/database`, and does not connect yet.
    ///
    /// Without `sslmode`, any host but a local one must have a certificate that is valid for its name.
    pub fn new(url: impl AsRef<str>) -> Result<Self, steadfast::Error> {
        let address = Address::parse(url.as_ref()).map_err(|it| steadfast::Error::setting("dedup.store", it))?;
        Self::with(Settings { address, table: Table::default(), pool_size: 16, create_schema: true })
    }

    /// The table's name, or `schema.name`; `steadfast_dedup` by default. Case matters.
    pub fn table(self, name: &str) -> Result<Self, steadfast::Error> {
        let table = Table::parse(name).map_err(|problem| steadfast::Error::setting("dedup.table", problem))?;
        Self::with(Settings { table, ..Arc::unwrap_or_clone(self.settings) })
    }

    /// How many inbox transactions can be open at once; 16 by default. The store has up to 4 connections besides.
    pub fn pool_size(self, pool_size: usize) -> Result<Self, steadfast::Error> {
        if !(1..=MAX_POOL_SIZE).contains(&pool_size) {
            let problem = format!("is {pool_size}; use a number from 1 to {MAX_POOL_SIZE}");
            return Err(steadfast::Error::setting("dedup.pool_size", problem));
        }
        Self::with(Settings { pool_size, ..Arc::unwrap_or_clone(self.settings) })
    }

    /// Whether to create the table if it is missing, which is the default. If not, consumption waits for it.
    pub fn create_schema(self, create_schema: bool) -> Result<Self, steadfast::Error> {
        Self::with(Settings { create_schema, ..Arc::unwrap_or_clone(self.settings) })
    }

    /// The SQL that creates the table, for your own migrations.
    pub fn schema(&self) -> String {
        self.settings.table.schema()
    }

    fn with(settings: Settings) -> Result<Self, steadfast::Error> {
        let settings = Arc::new(settings);
        let (store, inbox) = (Pool::new(&settings, STORE_CONNECTIONS)?, Pool::new(&settings, settings.pool_size)?);
        Ok(Self { settings, store, inbox })
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { address, table, pool_size, .. } = &*self.settings;
        f.debug_struct("Postgres")
            .field("address", &format_args!("{address}"))
            .field("table", &format_args!("{table}"))
            .field("pool_size", pool_size)
            .finish_non_exhaustive()
    }
}
