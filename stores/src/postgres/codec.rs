//! Keys and durations, as the server takes them.

use std::time::Duration;

use bytes::BytesMut;
use steadfast::dedup::{Key, StoreError};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, accepts, to_sql_checked};

/// A key as a `uuid`, which is sixteen bytes with no length, and sorts as keys do.
#[derive(Debug)]
pub(super) struct Uuid(pub Key);

impl ToSql for Uuid {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, StoreError> {
        out.extend_from_slice(&self.0.0);
        Ok(IsNull::No)
    }

    accepts!(UUID);
    to_sql_checked!();
}

impl FromSql<'_> for Uuid {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, StoreError> {
        Ok(Self(Key(raw.try_into()?)))
    }

    accepts!(UUID);
}

/// A literal of type `uuid[]`.
pub(super) fn array_literal(keys: &[Key]) -> String {
    let keys = Vec::from_iter(keys.iter().map(|key| format!("{:032x}", u128::from_be_bytes(key.0))));
    format!("'{{{}}}'", keys.join(","))
}

/// At most a thousand years, so that no timestamp overflows.
pub(super) fn milliseconds(duration: Duration) -> i64 {
    duration.as_nanos().div_ceil(1_000_000).min(1000 * 365 * 86_400_000) as i64
}
