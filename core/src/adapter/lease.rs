use std::time::{Duration, Instant};

const RENEW_EVERY: Duration = Duration::from_millis(100);
/// A thread that has not run for this long may have been frozen, and another replica may have taken over.
const LEASE: Duration = Duration::from_secs(3);
/// Any shorter, and a thread that is only waiting for its next turn would look frozen.
const SHORTEST_LEASE: Duration = Duration::from_millis(500);
/// How long it then listens for that news, before any call starts or any copy is written.
const DOUBT: Duration = Duration::from_millis(1500);

/// Notices that the process was frozen.
#[derive(Debug)]
pub struct Lease {
    length: Duration,
    renewed: Instant,
    doubts_until: Instant,
}

impl Lease {
    /// Begins without doubt.
    pub fn new(now: Instant) -> Self {
        Self { length: LEASE, renewed: now, doubts_until: now }
    }

    /// Shortens it for a broker that may drop a consumer that is frozen for only `tolerance`.
    #[must_use]
    pub fn within(self, tolerance: Duration) -> Self {
        Self { length: (tolerance / 2).clamp(SHORTEST_LEASE, LEASE), ..self }
    }

    /// Call it at least once a second. Says whether the adapter's epochs can be taken to be still its own, and tells
    /// `vouch` for how much longer; see [`Link::vouch`](super::Link::vouch).
    pub fn renew(&mut self, now: Instant, vouch: impl FnOnce(Duration)) -> bool {
        if now >= self.renewed + RENEW_EVERY {
            if now >= self.renewed + self.length {
                self.doubts_until = now + DOUBT;
            }
            self.renewed = now;
            if now >= self.doubts_until {
                vouch(self.length);
            }
        }
        now >= self.doubts_until
    }
}
