//! What happened in a run, beyond the calls and dead letters that every test records.

use std::ops::Range;
use std::time::Duration;

use steadfast::testing::Call;
use steadfast::testing::guarantees::Evidence;
use steadfast::{Reason, Release, Stats};
use tokio::time::Instant;

use super::layout::Limits;

/// A handler, by the number of its route and its place in the chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Station {
    Route(usize),
    Fallback(usize, usize),
}

/// Where one message's call was made.
#[derive(Clone, Copy, Debug)]
pub struct Visit {
    pub station: Station,
    /// Its place in its batch, and the size of that.
    pub place: usize,
    pub of: usize,
    pub cause: Option<Reason>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limited {
    Downstream(usize),
    TenantsOf(usize),
}

#[derive(Debug, Default)]
pub struct Journal {
    /// One for each call in the evidence.
    pub visits: Vec<Visit>,
    /// The consumer's stats at the start of each call.
    pub samples: Vec<Stats>,
    /// When each process started.
    pub starts: Vec<Instant>,
    /// When the messages began to be taken from the consumer, and whether that was graceful.
    pub handovers: Vec<(Instant, bool)>,
    /// The limits that came into force.
    pub limits: Vec<(Instant, Limited, Limits)>,
    /// The pauses that each downstream asked for.
    pub slow_downs: Vec<(usize, Range<Instant>)>,
    pub hook_calls: Vec<(Vec<u8>, Reason)>,
    /// By the message's place among those published.
    pub releases: Vec<(Instant, usize, Release)>,
    /// How many events told of a success, and of a degraded result.
    pub announced: (u64, u64),
}

pub struct Run {
    pub began: Instant,
    pub length: Duration,
    pub evidence: Evidence,
    pub neighbour: Evidence,
    pub journal: Journal,
    /// The last stats of each process.
    pub totals: Vec<Stats>,
    /// How often the runtime ran out of work, and was woken again.
    pub wakes: u64,
}

impl Run {
    pub fn calls(&self) -> impl Iterator<Item = (&Call, &Visit)> {
        self.evidence.calls.iter().zip(&self.journal.visits)
    }

    /// The calls of a route's own handler.
    pub fn calls_of(&self, route: usize) -> impl Iterator<Item = (&Call, &Visit)> {
        self.calls().filter(move |(_, visit)| visit.station == Station::Route(route))
    }
}
