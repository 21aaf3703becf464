use std::time::{Duration, Instant};

const RENEW_EVERY: Duration = Duration::from_millis(100);
/// A thread that has not run for this long may have been frozen, and the group may have moved on.
const LEASE: Duration = Duration::from_secs(3);
/// Any shorter, and a thread that is only waiting for its next turn would look frozen.
const SHORTEST_LEASE: Duration = Duration::from_millis(500);
/// How long it then listens for that news, before any call starts or any copy is written.
const DOUBT: Duration = Duration::from_millis(1500);

/// Notices that the process was frozen.
pub(crate) struct Lease {
    length: Duration,
    renewed: Instant,
    doubts_until: Instant,
}

impl Lease {
    pub fn new(now: Instant) -> Self {
        Self { length: LEASE, renewed: now, doubts_until: now }
    }

    /// Shortens it for a group that may evict a member after being frozen for only `tolerance`.
    pub fn within(self, tolerance: Duration) -> Self {
        Self { length: (tolerance / 2).clamp(SHORTEST_LEASE, LEASE), ..self }
    }

    /// Says whether the partitions can be taken to be still this member's. `vouch` is told for how much longer.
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
