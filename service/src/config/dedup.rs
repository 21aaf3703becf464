//! Turns a `dedup` table into its id and its store.

use bytesize::ByteSize;
use steadfast::Dedup;
use steadfast::dedup::{IdPart, MemoryStore};

use super::{Mistake, schema};

const STORE: &str = "dedup.store";
const STORES: &str = "use \"memory\", a file's path such as \"./dedup.db\", or a redis:// or postgres:// URL";

/// Adds a line to the summary.
pub(super) fn build(table: schema::Dedup, summary: &mut Vec<String>) -> Result<Dedup, Mistake> {
    let each = |names: Option<schema::AnyOf>| names.into_iter().flat_map(|names| names.0);
    // Stored ids depend on this order.
    let flags = [(table.message_id, IdPart::MessageId), (table.key, IdPart::Key), (table.position, IdPart::Position)];
    let named = each(table.header).map(IdPart::Header).chain(each(table.field).map(IdPart::Field));
    let mut dedup = Dedup::of(named.chain(flags.into_iter().filter_map(|(is_set, part)| is_set.then_some(part))));
    dedup = table.ttl.into_iter().fold(dedup, Dedup::ttl);
    dedup = table.lease.into_iter().fold(dedup, Dedup::lease);
    let (dedup, place) = match (table.store.as_deref().map_or("memory", str::trim), table.max_bytes) {
        ("memory", max_bytes) => (in_memory(dedup, max_bytes)?, "memory".to_owned()),
        (_, Some(_)) => return Err(Mistake::new("dedup.max_bytes", "applies only to the store \"memory\"; remove it")),
        (store, None) => durable(dedup, store)?,
    };
    summary.push(format!("  dedup in {place}"));
    Ok(dedup)
}

fn in_memory(dedup: Dedup, max_bytes: Option<ByteSize>) -> Result<Dedup, Mistake> {
    match max_bytes {
        None => Ok(dedup),
        Some(bytes) if bytes < ByteSize::kib(1) => {
            Err(Mistake::new("dedup.max_bytes", "is under 1 KiB; use a size such as \"64MiB\""))
        }
        Some(bytes) => Ok(dedup.store(MemoryStore::with_max_bytes(bytes.0.try_into().unwrap_or(usize::MAX)))),
    }
}

/// Also says where the store is, without its secrets.
#[cfg_attr(not(feature = "stores"), expect(unused, reason = "no durable store can be built"))]
fn durable(dedup: Dedup, store: &str) -> Result<(Dedup, String), Mistake> {
    match store.split_once("://") {
        None if !is_path(store) => Err(Mistake::new(STORE, format!("names no store; {STORES}"))),
        #[cfg(feature = "stores")]
        None => Ok((dedup.store(steadfast_stores::File::new(store)), format!("the file {store}"))),
        #[cfg(feature = "stores")]
        Some((scheme, _)) if scheme.starts_with("redis") || scheme.starts_with("valkey") => {
            Ok((dedup.store(steadfast_stores::Redis::new(store)?), "Redis".to_owned()))
        }
        #[cfg(feature = "stores")]
        Some(("postgres" | "postgresql", _)) => {
            Ok((dedup.store(steadfast_stores::Postgres::new(store)?), "PostgreSQL".to_owned()))
        }
        #[cfg(feature = "stores")]
        Some(_) => Err(Mistake::new(STORE, format!("has an unknown scheme; {STORES}"))),
        #[cfg(not(feature = "stores"))]
        _ => Err(Mistake::new(STORE, "is not in this build; turn on the `stores` feature")),
    }
}

/// A mistyped name or address must not become a file that no other replica sees.
fn is_path(store: &str) -> bool {
    let is_named_so = store.contains(['/', '\\']) || store.ends_with(".db") || store.ends_with(".sqlite");
    // A colon in second place follows a drive's letter.
    is_named_so && store.rfind([':', '=', '@']).is_none_or(|at| at == 1)
}
