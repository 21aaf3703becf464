use std::fmt;
use std::future::ready;
use std::sync::Arc;

use foldhash::HashMap;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::{Action, Answer, Key, Request, Store, StoreFuture};
use crate::time::Time;

/// What the map and the allocator spend on an entry, beside its result.
const ENTRY_BYTES: usize = 96;
const SWEEP_AT_ONCE: usize = 4096;

/// A dedup store in this process's memory. Clones share it. When it is full it forgets the oldest successes first.
///
/// The default of 64 MiB holds about 700,000 ids.
#[derive(Clone)]
pub struct MemoryStore(Arc<Mutex<Records>>);

struct Records {
    /// The token of each claim, and when its lease ends.
    held: HashMap<Key, (u64, Time)>,
    /// Oldest first.
    done: LinkedHashMap<Key, Done>,
    bytes: usize,
    max_bytes: usize,
    warned: bool,
}

struct Done {
    expires: Time,
    result: Option<Box<[u8]>>,
}

impl Done {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.result.as_ref().map_or(0, |result| result.len())
    }
}

impl MemoryStore {
    /// A store that takes about this many bytes at most.
    pub fn with_max_bytes(max_bytes: usize) -> Self {
        let (held, done) = Default::default();
        Self(Arc::new(Mutex::new(Records { held, done, bytes: 0, max_bytes, warned: false })))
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

impl Records {
    fn apply(&mut self, now: Time, &Request { key, token, ref action }: &Request) -> Answer {
        if let Some(done) = self.done.get(&key).filter(|done| done.expires > now) {
            return Answer::Done(done.result.as_deref().map(Vec::from));
        }
        if self.held.get(&key).is_some_and(|&(holder, expires)| holder != token && expires > now) {
            return Answer::Busy;
        }
        match action {
            Action::Hold(lease) => _ = self.held.insert(key, (token, now + *lease)),
            Action::Release => _ = self.held.remove(&key),
            Action::Complete { ttl, result } => {
                self.held.remove(&key);
                self.remember(now, key, Done { expires: now + *ttl, result: result.as_deref().map(Box::from) });
            }
        }
        Answer::Granted
    }

    fn remember(&mut self, now: Time, key: Key, done: Done) {
        self.bytes += done.bytes();
        self.bytes -= self.done.insert(key, done).map_or(0, |old| old.bytes());
        while self.bytes > self.max_bytes {
            if self.forget_oldest().is_some_and(|expires| expires > now) && !std::mem::replace(&mut self.warned, true) {
                tracing::warn!(
                    "the in-memory dedup store is full and forgets ids before their TTL; give it more bytes"
                );
            }
        }
    }

    /// Returns when it would have expired.
    fn forget_oldest(&mut self) -> Option<Time> {
        let (_, done) = self.done.pop_front()?;
        self.bytes -= done.bytes();
        Some(done.expires)
    }
}

impl Store for MemoryStore {
    fn apply<'a>(&'a self, requests: &'a [Request]) -> StoreFuture<'a, Vec<Answer>> {
        let (now, mut records) = (Time::now(), self.0.lock());
        Box::pin(ready(Ok(requests.iter().map(|request| records.apply(now, request)).collect())))
    }

    fn sweep(&self) -> StoreFuture<'_, bool> {
        let (now, mut records) = (Time::now(), self.0.lock());
        records.held.retain(|_, (_, expires)| *expires > now);
        let expired = records.done.values().take(SWEEP_AT_ONCE).take_while(|done| done.expires <= now).count();
        (0..expired).for_each(|_| _ = records.forget_oldest());
        Box::pin(ready(Ok(expired == SWEEP_AT_ONCE)))
    }

    fn is_instant(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    async fn ask(store: &MemoryStore, id: u32, action: Action) -> Answer {
        let request = Request { key: Key::new("billing", &id.to_be_bytes()), token: fastrand::u64(..), action };
        store.apply(&[request]).await.unwrap().remove(0)
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_store_forgets_the_oldest_success_and_no_claim_and_a_sweep_empties_it() {
        let store = MemoryStore::with_max_bytes(10_000);
        ask(&store, 5000, Action::Hold(MINUTE)).await;
        for id in 0..1000 {
            ask(&store, id, Action::Complete { ttl: MINUTE, result: Some(vec![7; 4]) }).await;
        }
        assert_eq!(store.0.lock().done.len(), 100);
        for (id, answer) in [(999, Answer::Done(Some(vec![7; 4]))), (0, Answer::Granted), (5000, Answer::Busy)] {
            assert_eq!(ask(&store, id, Action::Hold(MINUTE)).await, answer);
        }
        tokio::time::sleep(MINUTE).await;
        assert!(!store.sweep().await.unwrap());
        let records = store.0.lock();
        assert_eq!((records.held.len(), records.done.len(), records.bytes), (0, 0, 0));
    }
}
