//! Durable stores for [`steadfast::Dedup`], each behind the feature of its name: `file`, `redis` and `postgres`.

#[cfg(feature = "file")]
mod file;
#[cfg(feature = "redis")]
mod redis;

#[cfg(feature = "file")]
pub use self::file::File;
#[cfg(feature = "redis")]
pub use self::redis::Redis;
#[cfg(feature = "postgres")]
pub mod postgres;
#[cfg(feature = "postgres")]
pub use {postgres::Postgres, tokio_postgres};
