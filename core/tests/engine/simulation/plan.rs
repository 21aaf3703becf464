//! Turns a seed into settings, traffic and mishaps.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use steadfast::{Buffer, Retry};

use super::features::{Feature, Features};
use super::layout::Layout;
use crate::rig::{Mode, ms, secs};

/// Traffic and mishaps begin within this time.
pub const LENGTH: Duration = secs(40);

/// What may go wrong in a run, which decides the checkers that apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weather {
    /// A few failures, with capacity to spare.
    Calm,
    /// One long outage among healthy messages.
    Outage,
    Storm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behaviour {
    Healthy,
    FailsOnce,
    DefersOnce(Duration),
    SlowsDownOnce(Duration),
    Errs,
    ClaimsAnOutage,
    Hangs,
    Panics,
    Rejected,
    Kills,
}

impl Behaviour {
    pub fn is_poison(self) -> bool {
        !matches!(self, Self::Healthy | Self::FailsOnce | Self::DefersOnce(_) | Self::SlowsDownOnce(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    Errors,
    Unavailable,
    Hanging,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    Rebalance,
    Disconnect,
    Stop { down_for: Duration },
    Crash { down_for: Duration },
}

#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: Duration,
    pub key: Option<usize>,
    pub behaviour: Behaviour,
    pub latency: Duration,
    pub padding: usize,
    /// The index of the arrival that it duplicates, or its own.
    pub id: usize,
    /// `None` if no route takes it.
    pub route: Option<usize>,
    pub tenant: usize,
}

#[derive(Debug)]
pub struct Settings {
    pub features: Features,
    pub weather: Weather,
    pub mode: Mode,
    pub concurrency: usize,
    pub rate: Option<f64>,
    pub timeout: Duration,
    pub grace: Duration,
    pub attempts: u32,
    pub retry: Retry,
    pub buffer: Buffer,
    pub dedup: bool,
    /// Order or a small buffer can keep every other message from being tried while a few fail.
    pub cramped: bool,
    /// There is room, in the buffer or the broker, for all the messages of a route that is down.
    pub can_set_aside: bool,
    /// Healthy messages without a key arrive all the while, so the queue is never quiet.
    pub busy: bool,
    /// Another consumer, of healthy messages, shares the downstream.
    pub neighbour: bool,
    pub outages: Vec<(Range<Duration>, Symptom)>,
    pub mishaps: Vec<(Duration, Mishap)>,
}

pub struct Plan {
    pub settings: Settings,
    pub layout: Layout,
    pub arrivals: Vec<Arrival>,
}

pub fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

pub fn moment(rng: &mut Rng) -> Duration {
    ms(rng.u64(..LENGTH.as_millis() as u64))
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // A stream of its own, so that a new feature changes no plain plan.
        let extra = &mut Rng::with_seed(!seed);
        let settings = Settings::new(rng, Features::new(extra));
        let layout = Layout::new(extra, &settings);
        let mut arrivals = traffic(rng, &settings);
        spoil(rng, &settings, &mut arrivals);
        address(extra, &layout, &mut arrivals);
        spoil_for_features(extra, &settings, &mut arrivals);
        for index in 0..arrivals.len() {
            let original = rng.usize(index.saturating_sub(5)..=index);
            let healthy = [original, index].iter().all(|&n| arrivals[n].behaviour == Behaviour::Healthy);
            arrivals[index].id = index;
            if settings.dedup && healthy && rng.u8(..10) == 0 {
                arrivals[index].id = arrivals[original].id;
            }
        }
        Self { settings, layout, arrivals }
    }

    /// The arrival behind a payload and its index, if it was planned.
    pub fn arrival(&self, payload: &[u8]) -> Option<(usize, &Arrival)> {
        let index: usize = std::str::from_utf8(payload).ok()?.parse().ok()?;
        Some((index, &self.arrivals[index]))
    }

    pub fn behaviour(&self, payload: &[u8]) -> Behaviour {
        self.arrival(payload).map_or(Behaviour::Healthy, |(_, arrival)| arrival.behaviour)
    }
}

impl Settings {
    fn new(rng: &mut Rng, features: Features) -> Self {
        let weather = pick(rng, &[Weather::Calm, Weather::Outage, Weather::Storm, Weather::Storm, Weather::Storm]);
        // One route's long outage then fills the buffer, unless its messages are set aside.
        let is_squeezed = features.has(Feature::Routes) && features.wants_small_buffer && rng.bool();
        let weather = if is_squeezed { Weather::Outage } else { weather };
        let mode = pick(rng, &[Mode::Keyed, Mode::Keyed, Mode::Unordered, Mode::Queue, Mode::Queue, Mode::Partitioned]);
        let needs_order = features.has_any(&[Feature::OrderedQueue, Feature::HeldKeys]);
        let mode = if needs_order && mode != Mode::Partitioned { Mode::Keyed } else { mode };
        let (messages, bytes) = match rng.u8(..if features.wants_small_buffer { 2 } else { 6 }) {
            _ if is_squeezed => pick(rng, &[(16, 1 << 25), (40, 1 << 25), (50_000, 16_384)]),
            0 if weather != Weather::Calm => (pick(rng, &[1, 2, 7, 40]), 1 << 25),
            1 if weather != Weather::Calm => (50_000, pick(rng, &[1024, 8192])),
            _ => (50_000, 1 << 25),
        };
        let (small, tiny) = (messages < 50_000 || bytes < 1 << 25, messages < 5 || bytes < 8192);
        let attempts = pick(rng, &[1, 2, 3, 3, 5]);
        let delay = ms(pick(rng, &[10, 200, 1000]));
        let cramped = mode == Mode::Partitioned || (small && mode != Mode::Queue);
        let mut outages = outages(rng, weather, cramped);
        if is_squeezed {
            outages[0].0.end = outages[0].0.start + secs(200);
        }
        for (_, symptom) in outages.iter_mut().filter(|(_, symptom)| tiny && !cramped && *symptom == Symptom::Hanging) {
            // Through a buffer this small, calls that hang take too long to add up to a run.
            *symptom = Symptom::Errors;
        }
        let calm = weather == Weather::Calm;
        let concurrency = if calm { 1000 } else { pick(rng, &[1, 2, 8, 64]) };
        let rate = (!calm && rng.u8(..5) == 0).then(|| pick(rng, &[20.0, 500.0]));
        let (timeout, grace) = (secs(pick(rng, &[1, 3])), ms(pick(rng, &[20, 5000])));
        let retry = Retry::exponential(delay).attempts(attempts).jitter(pick(rng, &[0.0, 0.25]));
        let parked = pick(rng, &[3, 1000, 1000]);
        let has_storage = mode == Mode::Queue || (parked == 1000 && !features.has(Feature::OrderedQueue));
        Self {
            can_set_aside: !small || (has_storage && messages >= 16 && bytes >= 16_384),
            features,
            weather,
            mode,
            concurrency,
            rate,
            timeout,
            grace,
            attempts,
            retry,
            buffer: Buffer::default().messages(messages).bytes(bytes).parked(parked),
            dedup: rng.u8(..3) == 0,
            cramped,
            busy: weather == Weather::Outage || rng.bool(),
            neighbour: weather == Weather::Storm && rng.u8(..4) == 0,
            outages,
            mishaps: if weather == Weather::Storm { mishaps(rng) } else { Vec::new() },
        }
    }

    /// A queue that hands retries back to the broker counts no crashes.
    pub fn has_killers(&self) -> bool {
        self.features.has(Feature::Killers) && self.weather == Weather::Storm && self.mode != Mode::Queue
    }

    pub fn outage_at(&self, at: Duration) -> Option<Symptom> {
        self.outages.iter().find(|(span, _)| span.contains(&at)).map(|&(_, symptom)| symptom)
    }

    pub fn outages_say_so(&self) -> bool {
        self.outages.iter().all(|(_, symptom)| *symptom == Symptom::Unavailable)
    }
}

fn outages(rng: &mut Rng, weather: Weather, cramped: bool) -> Vec<(Range<Duration>, Symptom)> {
    let (count, lengths): (_, &[u64]) = match weather {
        Weather::Calm => (0, &[]),
        Weather::Outage => (1, &[30_000, 200_000]),
        Weather::Storm => (rng.usize(..3), &[100, 800, 3000, 12_000, 90_000]),
    };
    let mut outage = || {
        let start = moment(rng) / 2;
        let symptom = pick(rng, &[Symptom::Errors, Symptom::Unavailable, Symptom::Hanging]);
        let symptom = if cramped && weather == Weather::Outage { Symptom::Unavailable } else { symptom };
        (start..start + ms(pick(rng, lengths)), symptom)
    };
    (0..count).map(|_| outage()).collect()
}

fn mishaps(rng: &mut Rng) -> Vec<(Duration, Mishap)> {
    let kinds = pick(rng, &[2, 4]);
    let mut mishaps = Vec::new();
    for _ in 0..pick(rng, &[0, 2, 10]) {
        let down_for = ms(pick(rng, &[0, 100, 5000]));
        let all = [Mishap::Rebalance, Mishap::Stop { down_for }, Mishap::Disconnect, Mishap::Crash { down_for }];
        mishaps.push((moment(rng), pick(rng, &all[..kinds])));
    }
    mishaps.sort_by_key(|(at, _)| *at);
    mishaps
}

fn traffic(rng: &mut Rng, settings: &Settings) -> Vec<Arrival> {
    let (keys, hot_share) = (pick(rng, &[1, 3, 20, 1000]), pick(rng, &[0.0, 0.6]));
    let slowest = pick(rng, &[0, 20, 300]);
    let mut times = Vec::new();
    for _ in 0..rng.usize(1..5) {
        // Starting just before a mishap puts calls in its way.
        let before_mishap = rng.choice(&settings.mishaps).map(|(at, _)| at.saturating_sub(ms(30)));
        let start = before_mishap.unwrap_or_else(|| moment(rng));
        let gap = ms(pick(rng, &[0, 0, 5, 200]));
        times.extend((0..pick(rng, &[1, 10, 80])).map(|n| (start + gap * n, true)));
    }
    if settings.busy {
        let end = settings.outages.iter().map(|(span, _)| span.start + secs(15)).fold(LENGTH, Duration::max);
        times.extend((0..).map(|n| ms(250) * n).take_while(|&at| at < end).map(|at| (at, false)));
    }
    times.sort_unstable();
    let arrival = |(at, keyed): (Duration, bool)| Arrival {
        at,
        key: keyed.then(|| if rng.f64() < hot_share { 0 } else { rng.usize(..keys) }),
        behaviour: Behaviour::Healthy,
        latency: ms(rng.u64(..=slowest)),
        padding: pick(rng, &[0, 0, 0, 100, 1500]),
        id: 0,
        route: None,
        tenant: 0,
    };
    times.into_iter().map(arrival).collect()
}

/// Makes some of the messages with keys misbehave, singly or in a run.
fn spoil(rng: &mut Rng, settings: &Settings, arrivals: &mut [Arrival]) {
    use Behaviour::{ClaimsAnOutage, DefersOnce, Errs, FailsOnce, Hangs, Panics, Rejected};
    let count = match settings.weather {
        Weather::Calm => 4,
        Weather::Outage => 0,
        Weather::Storm => pick(rng, &[0, 3, 15, 60]),
    };
    // Poison that fills a cramped consumer cannot be told from an outage.
    let mut lasting = if !settings.cramped { count } else { 2 * usize::from(settings.outages_say_so()) };
    let mut keyed: Vec<_> = arrivals.iter_mut().filter(|arrival| arrival.key.is_some()).collect();
    if rng.bool() {
        rng.shuffle(&mut keyed);
    }
    for arrival in keyed.into_iter().take(count) {
        let deferral = DefersOnce(ms(pick(rng, &[10, 700, 20_000])));
        let all = [deferral, Rejected, FailsOnce, Errs, Errs, Hangs, Panics];
        let kinds = if lasting > 0 { 7 } else { 2 + usize::from(settings.attempts > 1) };
        arrival.behaviour = match pick(rng, &all[..kinds]) {
            FailsOnce if settings.attempts == 1 => Errs,
            Errs if settings.weather == Weather::Storm && !settings.cramped && rng.u8(..3) == 0 => ClaimsAnOutage,
            behaviour => behaviour,
        };
        lasting -= usize::from(matches!(arrival.behaviour, Errs | Hangs | Panics));
    }
}

/// Gives each message a route and a tenant. A key's messages take any route, and one tenant has most of the traffic.
fn address(rng: &mut Rng, layout: &Layout, arrivals: &mut [Arrival]) {
    let (routes, tenants) = (layout.routes.len(), pick(rng, &[2, 5, 100]));
    let mut turns = (0..routes).cycle();
    for arrival in arrivals {
        arrival.tenant = if rng.f64() < 0.6 { 0 } else { rng.usize(..tenants) };
        arrival.route = match arrival.key {
            // In turn, so that no route is quiet on a busy queue.
            None => turns.next(),
            Some(_) if layout.unrouted.is_some() && rng.u8(..10) == 0 => None,
            Some(_) => Some(rng.usize(..routes)),
        };
    }
}

fn spoil_for_features(rng: &mut Rng, settings: &Settings, arrivals: &mut [Arrival]) {
    if settings.features.has(Feature::CountRejects) && settings.cramped {
        // Rejects that count are lasting poison, of which `spoil` has already given all that can be told apart.
        let rejected = arrivals.iter_mut().filter(|arrival| arrival.behaviour == Behaviour::Rejected);
        rejected.for_each(|arrival| arrival.behaviour = Behaviour::Healthy);
    }
    let slow_downs = if settings.features.has(Feature::SlowDown) { 4 } else { 0 };
    let killers = if settings.has_killers() { rng.usize(1..=2) } else { 0 };
    for number in 0..slow_downs + killers {
        let pause = ms(pick(rng, &[10, 700, 6000]));
        let behaviour = if number < slow_downs { Behaviour::SlowsDownOnce(pause) } else { Behaviour::Kills };
        arrivals[rng.usize(..arrivals.len())].behaviour = behaviour;
    }
}
