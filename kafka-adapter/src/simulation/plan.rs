//! Turns a seed into settings, traffic and mishaps.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use steadfast::{Buffer, Order, Retry};

use super::{ms, pick, secs};
use crate::state::partition::Mode;

/// Traffic and mishaps begin within this time. Then all faults heal.
pub const LENGTH: Duration = secs(30);
pub const MOST_PADDING: usize = 600;

/// What may go wrong in a run. Each allows all that those before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weather {
    Graceful,
    Crashes,
    /// Members freeze, and operators interfere.
    Storm,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Behaviour {
    #[default]
    Healthy,
    FailsOnce,
    DefersTwice(Duration),
    Errs,
    Hangs,
    Rejected,
    Kills,
}

/// Where a write goes. Writes to one target are stored in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Log(i32),
    DeadLetters,
}

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Rebalance,
    GrowLog,
    /// All members stop, and one drains the log.
    Drain,
    Stop(Restart),
    /// The process dies once it has made this many more writes and commits.
    Crash(Restart, u32),
    Stall(Target, Duration),
    Refuse(Target, Duration),
    SpoilNotes,
    Freeze(usize, Duration),
    /// All members stop, and the offsets are moved.
    Reset,
}

#[derive(Clone, Copy, Debug)]
pub struct Restart {
    pub seat: usize,
    pub after: Duration,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    pub at: Duration,
    pub partition: i32,
    pub key: Option<i32>,
    pub behaviour: Behaviour,
    pub latency: Duration,
    pub padding: usize,
}

#[derive(Debug)]
pub struct Settings {
    pub weather: Weather,
    pub partitions: i32,
    /// None exist until a member that is not in place starts.
    pub log_partitions: i32,
    /// The first mode of each member.
    pub seats: Vec<Mode>,
    pub order: Order,
    /// Whether dead letters hold their keys, where there is an order.
    pub holds_keys: bool,
    pub concurrency: usize,
    pub timeout: Duration,
    pub grace: Duration,
    pub attempts: u32,
    pub retry: Retry,
    pub buffer: Buffer,
    /// Without a breaker nothing is refunded, so attempts and delays are known exactly.
    pub breaker: bool,
    pub outage: Range<Duration>,
    pub network: Network,
    pub mishaps: Vec<(Duration, Mishap)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Network {
    pub eager: bool,
    pub session: Duration,
    pub commit_interval: Duration,
    /// The longest that a write, or its answer, is on its way.
    pub latency_ms: u64,
    /// The share of requests that go wrong.
    pub errors: f64,
    pub producer_queue: usize,
    /// The most records of the log that one fetch brings.
    pub fetch: usize,
    /// The chance of a compaction at each opportunity.
    pub compaction: f64,
    /// The most offsets that other writers take between two records of the log.
    pub log_gap: i64,
}

pub struct Plan {
    pub settings: Settings,
    pub arrivals: Vec<Arrival>,
}

fn moment(rng: &mut Rng) -> Duration {
    ms(rng.u64(..LENGTH.as_millis() as u64))
}

impl Plan {
    pub fn new(rng: &mut Rng) -> Self {
        let settings = Settings::new(rng);
        let mut arrivals = traffic(rng, &settings);
        spoil(rng, &settings, &mut arrivals);
        Self { settings, arrivals }
    }
}

impl Settings {
    fn new(rng: &mut Rng) -> Self {
        use Mode::{Drain, InPlace, Log};
        let weather =
            pick(rng, &[Weather::Graceful, Weather::Crashes, Weather::Crashes, Weather::Storm, Weather::Storm]);
        let modes = pick(rng, &[&[Log][..], &[Log], &[Log, Log, Drain], &[Log, InPlace, InPlace, Drain]]);
        // A write is late only if there is another member to take over.
        let (partitions, seats) = (rng.i32(1..=4), rng.usize(1 + usize::from(weather == Weather::Storm)..=3));
        let (messages, bytes) = pick(rng, &[(1, 0), (2, 0), (7, 0), (16, 0), (40, 0), (1000, 0), (1000, 1024)]);
        let buffer = Buffer::default().messages(messages).parked(pick(rng, &[0, 3, 1000, 1000]));
        let (attempts, breaker, outage_starts) = (pick(rng, &[2, 3, 4]), rng.u8(..4) == 0, moment(rng) / 2);
        let outage = if breaker { ms(pick(rng, &[0, 3000, 12_000])) } else { ms(0) };
        let retry = Retry::exponential(ms(pick(rng, &[20, 700, 6000]))).max_delay(secs(12));
        Self {
            weather,
            partitions,
            log_partitions: pick(rng, &[1, 1, partitions.min(2), partitions]),
            seats: (0..seats).map(|_| pick(rng, modes)).collect(),
            order: pick(rng, &[Order::Key, Order::Key, Order::Key, Order::Partition, Order::None]),
            holds_keys: rng.u8(..4) == 0,
            concurrency: pick(rng, &[1, 4, 64]),
            timeout: secs(pick(rng, &[1, 3])),
            grace: ms(pick(rng, &[20, 5000])),
            attempts,
            retry: retry.attempts(attempts).jitter(pick(rng, &[0.0, 0.25])),
            buffer: if bytes > 0 { buffer.bytes(bytes) } else { buffer },
            breaker,
            outage: outage_starts..outage_starts + outage,
            network: Network {
                eager: rng.bool(),
                session: secs(pick(rng, &[1, 1, 4])),
                commit_interval: ms(pick(rng, &[0, 200, 200, 3000])),
                latency_ms: pick(rng, &[2, 40, 400]),
                errors: pick(rng, &[0.0, 0.03, 0.15]),
                producer_queue: pick(rng, &[4, 10_000, 10_000]),
                fetch: pick(rng, &[2, 20, 1000]),
                compaction: pick(rng, &[0.0, 0.02, 0.5]),
                log_gap: pick(rng, &[0, 300, 3000]),
            },
            mishaps: mishaps(rng, weather, partitions, seats, modes),
        }
    }
}

fn mishaps(rng: &mut Rng, weather: Weather, partitions: i32, seats: usize, modes: &[Mode]) -> Vec<(Duration, Mishap)> {
    use Mishap::*;
    let mut mishaps = Vec::new();
    for _ in 0..pick(rng, &[2, 8, 20]) {
        let (seat, length) = (rng.usize(..seats), ms(pick(rng, &[500, 2000, 6000, 14_000])));
        let restart = Restart { seat, after: ms(pick(rng, &[0, 100, 5000])), mode: pick(rng, modes) };
        let any_log = Target::Log(rng.i32(0..partitions));
        let target = pick(rng, &[Target::Log(0), any_log, Target::DeadLetters]);
        let crash = Crash(restart, pick(rng, &[0, 1, 2, 3, 5, 9, 20]));
        let (rarely, freeze) =
            (pick(rng, &[Drain, GrowLog, GrowLog]), Freeze(seat, ms(pick(rng, &[2500, 5000, 9000]))));
        let mut options = vec![Rebalance, Stop(restart), rarely];
        if weather >= Weather::Crashes {
            options.extend([crash, crash, crash, Stall(target, length), Refuse(target, length), SpoilNotes]);
        }
        if weather >= Weather::Storm {
            options.extend([freeze, freeze, freeze, freeze, freeze, freeze, Reset]);
        }
        mishaps.push((moment(rng), pick(rng, &options)));
    }
    mishaps.sort_by_key(|(at, _)| *at);
    mishaps
}

fn traffic(rng: &mut Rng, settings: &Settings) -> Vec<Arrival> {
    let (keys, hot_share, slowest) = (pick(rng, &[2, 6, 40]), pick(rng, &[0.0, 0.5]), pick(rng, &[0, 20, 300]));
    let mut times = Vec::new();
    for _ in 0..rng.usize(2..6) {
        // Starting just before a mishap puts calls and writes in its way.
        let before_mishap = rng.choice(&settings.mishaps).map(|(at, _)| *at).unwrap_or_default();
        let start = before_mishap.saturating_sub(ms(pick(rng, &[100, 1000, 7000])));
        let gap = ms(pick(rng, &[0, 20, 400]));
        times.extend((0..pick(rng, &[3, 15, 50])).map(|n| start + gap * n).filter(|&at| at < LENGTH));
    }
    times.sort_unstable();
    let arrival = |at| {
        let key = if rng.f64() < hot_share { 1 } else { rng.i32(0..keys) };
        Arrival {
            at,
            partition: key % settings.partitions,
            key: Some(key).filter(|_| rng.u8(..10) > 0),
            behaviour: Behaviour::Healthy,
            latency: ms(rng.u64(..=slowest)),
            padding: pick(rng, &[0, 0, 0, 100, MOST_PADDING]),
        }
    };
    times.into_iter().map(arrival).collect()
}

fn spoil(rng: &mut Rng, settings: &Settings, arrivals: &mut [Arrival]) {
    use Behaviour::{DefersTwice, Errs, FailsOnce, Hangs, Kills, Rejected};
    // To a breaker, errors that fill a small buffer are an outage.
    let mut errors = if settings.breaker { 2 } else { 12 };
    for _ in 0..pick(rng, &[3, 10, 30]) {
        let deferral = DefersTwice(ms(pick(rng, &[10, 700, 5000, 9000])));
        let all = [deferral, deferral, Rejected, FailsOnce, FailsOnce, Errs, Hangs];
        let behaviour = pick(rng, if errors > 0 { &all } else { &all[..3] });
        errors -= usize::from(matches!(behaviour, FailsOnce | Errs | Hangs));
        arrivals[rng.usize(..arrivals.len())].behaviour = behaviour;
    }
    if settings.weather >= Weather::Crashes {
        for _ in 0..pick(rng, &[0, 0, 0, 1, 3]) {
            arrivals[rng.usize(..arrivals.len())].behaviour = Kills;
        }
    }
}
