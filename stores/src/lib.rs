//! Durable stores for [`steadfast::Dedup`], each behind the feature of its name: `file`, `redis` and `postgres`.

#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "postgres")]
pub use {postgres::Postgres, tokio_postgres};
