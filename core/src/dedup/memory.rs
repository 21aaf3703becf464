use std::fmt;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::{Claim, Key, Store, StoreFuture};
use crate::time::Time;

/// What the map and the allocator spend on an entry, beside its key.
const ENTRY_OVERHEAD: usize = 96;

/// A dedup store in this process's memory. Clones share it. When it is full it forgets the oldest ids first.
///
/// The default of 64 MiB holds about 480,000 ids the length of a UUID.
#[derive(Clone)]
pub struct MemoryStore(Arc<Mutex<Ids>>);

struct Ids {
    /// Oldest first.
    entries: LinkedHashMap<Vec<u8>, Entry>,
    bytes: usize,
    max_bytes: usize,
    claims: u64,
    warned: bool,
}

struct Entry {
    /// `None` once it is done.
    holder: Option<u64>,
    expires: Time,
}

impl MemoryStore {
    /// A store that takes about this many bytes at most.
    pub fn with_max_bytes(max_bytes: usize) -> Self {
        Self(Arc::new(Mutex::new(Ids { entries: LinkedHashMap::new(), bytes: 0, max_bytes, claims: 0, warned: false })))
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::with_max_bytes(64 << 20)
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

impl Ids {
    fn live(&self, key: &[u8], now: Time) -> Option<&Entry> {
        self.entries.get(key).filter(|entry| entry.expires > now)
    }

    fn put(&mut self, key: Vec<u8>, entry: Entry, now: Time) {
        let size = key.len() + ENTRY_OVERHEAD;
        if self.entries.insert(key, entry).is_none() {
            self.bytes += size;
        }
        while let Some((key, oldest)) = self.entries.front()
            && (oldest.expires <= now || self.bytes > self.max_bytes)
        {
            if oldest.expires > now && !std::mem::replace(&mut self.warned, true) {
                tracing::warn!(
                    "the in-memory dedup store is full and forgets ids before their TTL; give it more bytes"
                );
            }
            self.bytes -= key.len() + ENTRY_OVERHEAD;
            self.entries.pop_front();
        }
    }
}

/// 0xFF cannot occur in the consumer's name, which is UTF-8.
fn joined(key: Key<'_>) -> Vec<u8> {
    [key.consumer.as_bytes(), &[0xFF], key.id].concat()
}

impl Store for MemoryStore {
    fn claim<'a>(&'a self, key: Key<'a>, lease: Duration) -> StoreFuture<'a, Claim> {
        let (key, now, mut ids) = (joined(key), Time::now(), self.0.lock());
        let claim = match ids.live(&key, now) {
            Some(Entry { holder: None, .. }) => Claim::Done,
            Some(_) => Claim::Busy,
            None => {
                ids.claims += 1;
                let token = ids.claims;
                ids.put(key, Entry { holder: Some(token), expires: now + lease }, now);
                Claim::Granted(token)
            }
        };
        Box::pin(ready(Ok(claim)))
    }

    fn complete<'a>(&'a self, key: Key<'a>, token: u64, ttl: Duration) -> StoreFuture<'a, ()> {
        let (key, now, mut ids) = (joined(key), Time::now(), self.0.lock());
        if ids.live(&key, now).is_none_or(|entry| entry.holder == Some(token)) {
            ids.put(key, Entry { holder: None, expires: now + ttl }, now);
        }
        Box::pin(ready(Ok(())))
    }

    fn release<'a>(&'a self, key: Key<'a>, token: u64) -> StoreFuture<'a, ()> {
        let (key, mut ids) = (joined(key), self.0.lock());
        if ids.entries.get(&key).is_some_and(|entry| entry.holder == Some(token)) {
            ids.entries.remove(&key);
            ids.bytes -= key.len() + ENTRY_OVERHEAD;
        }
        Box::pin(ready(Ok(())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);
    const KEY: Key<'static> = Key { consumer: "billing", id: b"1" };

    async fn granted(store: &MemoryStore, key: Key<'_>) -> u64 {
        let Claim::Granted(token) = store.claim(key, MINUTE).await.unwrap() else { panic!("{key:?} is taken") };
        token
    }

    #[tokio::test(start_paused = true)]
    async fn a_success_is_remembered_for_its_consumer_until_the_ttl() {
        let store = MemoryStore::default();
        let token = granted(&store, KEY).await;
        assert_eq!(store.claim(KEY, MINUTE).await.unwrap(), Claim::Busy);
        store.complete(KEY, token, MINUTE * 10).await.unwrap();
        assert_eq!(store.claim(KEY, MINUTE).await.unwrap(), Claim::Done);
        granted(&store, Key { consumer: "audit", ..KEY }).await;
        tokio::time::sleep(MINUTE * 10).await;
        granted(&store, KEY).await;
    }

    #[tokio::test(start_paused = true)]
    async fn an_expired_holder_cannot_touch_its_successor() {
        let store = MemoryStore::default();
        let stale = granted(&store, KEY).await;
        tokio::time::sleep(MINUTE).await;
        granted(&store, KEY).await;
        store.release(KEY, stale).await.unwrap();
        store.complete(KEY, stale, MINUTE).await.unwrap();
        assert_eq!(store.claim(KEY, MINUTE).await.unwrap(), Claim::Busy);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_store_forgets_the_oldest() {
        let store = MemoryStore::with_max_bytes(10_000);
        for id in 0..1000_u32 {
            let key = Key { id: &id.to_be_bytes(), ..KEY };
            store.complete(key, granted(&store, key).await, MINUTE).await.unwrap();
        }
        assert!(store.0.lock().entries.len() <= 10_000 / ENTRY_OVERHEAD);
        assert_eq!(store.claim(Key { id: &999_u32.to_be_bytes(), ..KEY }, MINUTE).await.unwrap(), Claim::Done);
        granted(&store, Key { id: &0_u32.to_be_bytes(), ..KEY }).await;
    }
}
