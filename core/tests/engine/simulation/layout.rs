//! Turns a seed's features into routes, downstreams and what an operator does.

use std::time::Duration;

use fastrand::Rng;
use steadfast::{Breaker, BreakerMode, Jitter, Retry, Unrouted};

use super::features::Feature;
use super::plan::{Settings, Weather, moment, pick};
use crate::rig::{ms, secs};

#[derive(Debug)]
pub struct Layout {
    /// Without a rule for unrouted messages, the last is the consumer's own handler.
    pub routes: Vec<RoutePlan>,
    /// The outages are those of the first.
    pub downstreams: Vec<DownstreamPlan>,
    pub unrouted: Option<Unrouted>,
    pub hook: Option<Temper>,
    /// How often the operator releases the keys that are held.
    pub releases_every: Option<Duration>,
    pub changes: Vec<(Duration, Change)>,
}

#[derive(Debug)]
pub struct RoutePlan {
    pub downstream: usize,
    pub retry: Retry,
    pub max_age: Option<Duration>,
    /// Its share and floor.
    pub budget: Option<(f64, f64)>,
    pub tenants: Option<Limits>,
    pub batch: Option<BatchPlan>,
    pub fallbacks: Vec<FallbackPlan>,
}

#[derive(Debug)]
pub struct DownstreamPlan {
    pub concurrency: usize,
    pub rate: Option<f64>,
    pub breaker: Breaker,
    pub probes: u32,
    /// Whether its health check passes in an outage too.
    pub health_check_lies: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub concurrency: Option<usize>,
    pub rate: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct BatchPlan {
    pub size: usize,
    pub wait: Duration,
    pub reports: Reports,
}

/// How a batch handler tells of a message that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reports {
    EachItem,
    WholeFailure,
    TooFewResults,
}

#[derive(Clone, Copy, Debug)]
pub struct FallbackPlan {
    pub temper: Temper,
    pub while_open: bool,
    pub batch: Option<BatchPlan>,
}

/// How a fallback or the hook behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temper {
    Works,
    FailsHalf,
    Fails,
    Unavailable,
    Hangs,
    DiesOfPoison,
}

/// The number is a downstream's.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Concurrency(usize, usize),
    Rate(usize, Option<f64>),
    Timeout(usize, Duration),
    Mode(usize, BreakerMode),
    Tenants(Limits),
}

impl Layout {
    pub fn new(rng: &mut Rng, settings: &Settings) -> Self {
        let has = |feature| settings.features.has(feature);
        let (mut routes, mut downstreams) = (Vec::new(), vec![downstream(rng, settings, true)]);
        for number in 0..if has(Feature::Routes) { rng.usize(2..=3) } else { 1 } {
            let is_separate = number > 0 && rng.u8(..4) > 0;
            downstreams.extend(is_separate.then(|| downstream(rng, settings, false)));
            routes.push(route(rng, settings, if is_separate { downstreams.len() - 1 } else { 0 }, number == 0));
        }
        rng.shuffle(&mut routes);
        Self {
            unrouted: has(Feature::Unrouted).then(|| pick(rng, &[Unrouted::DeadLetter, Unrouted::Skip])),
            hook: has(Feature::Hook).then(|| pick(rng, &[Temper::Works, Temper::Fails, Temper::Hangs])),
            releases_every: has(Feature::HeldKeys).then(|| ms(pick(rng, &[300, 7000]))),
            changes: changes(rng, settings, downstreams.len()),
            routes,
            downstreams,
        }
    }
}

fn downstream(rng: &mut Rng, settings: &Settings, is_first: bool) -> DownstreamPlan {
    let has = |feature| settings.features.has(feature);
    let mut breaker = Breaker::default().count_rejects(has(Feature::CountRejects));
    if has(Feature::Triggers) {
        let windowed =
            if rng.bool() { breaker.clone().window_calls(20) } else { breaker.clone().window_time(secs(10)) };
        breaker = match rng.u8(..3) {
            0 => breaker.consecutive_failures(pick(rng, &[1, 3, 10])),
            1 => windowed.min_calls(10).failure_rate(pick(rng, &[0.2, 0.5])),
            _ => windowed.min_calls(10).slow_call_rate(0.5, ms(pick(rng, &[200, 800]))),
        };
    }
    let probes = if has(Feature::Probes) { pick(rng, &[2, 5]) } else { 1 };
    let is_as_set = is_first || settings.weather == Weather::Calm;
    DownstreamPlan {
        concurrency: if is_as_set { settings.concurrency } else { pick(rng, &[1, 4, 64]) },
        rate: if is_as_set { settings.rate } else { pick(rng, &[None, None, Some(20.0)]) },
        breaker: breaker.probes(probes).ramp(probes == 1 || rng.bool()),
        probes,
        health_check_lies: rng.u8(..3) == 0,
    }
}

/// The first route has all of the seed's features, and each other route some of them.
fn route(rng: &mut Rng, settings: &Settings, downstream: usize, is_first: bool) -> RoutePlan {
    let uses = |rng: &mut Rng, feature| settings.features.has(feature) && (is_first || rng.bool());
    let mut retry = if uses(rng, Feature::Schedules) { schedule(rng, settings) } else { settings.retry.clone() };
    let max_age = uses(rng, Feature::MaxAge).then(|| ms(pick(rng, &[150, 2500, 25_000])));
    let budget = uses(rng, Feature::Budget).then(|| (pick(rng, &[0.0, 0.2]), pick(rng, &[1.0, 10.0])));
    retry = max_age.into_iter().fold(retry, Retry::max_age);
    retry = budget.into_iter().fold(retry, |retry, (share, floor)| retry.budget(share, floor));
    let tenants = uses(rng, Feature::Tenants).then(|| tenant_limits(rng));
    let chain = if uses(rng, Feature::Fallbacks) { rng.usize(1..=3) } else { 0 };
    let fallbacks = (0..chain).map(|_| fallback(rng, settings)).collect();
    let batch = uses(rng, Feature::Batches).then(|| batch(rng));
    RoutePlan { downstream, retry, max_age, budget, tenants, batch, fallbacks }
}

fn schedule(rng: &mut Rng, settings: &Settings) -> Retry {
    let delay = ms(pick(rng, &[10, 200, 1000, 6000]));
    let jitter = pick(rng, &[Jitter::Proportional(0.0), Jitter::Proportional(0.5), Jitter::Full]);
    let retry = match rng.u8(..5) {
        0 => Retry::fixed(delay).jitter(jitter),
        1 => Retry::fibonacci(delay).jitter(jitter),
        2 => Retry::delays([delay * 3, delay]).jitter(jitter),
        3 => Retry::exponential(delay).multiplier(3.0).max_delay(delay * 5).jitter(jitter),
        _ => Retry::exponential(delay).max_delay(delay * 10).jitter(Jitter::Decorrelated),
    };
    retry.attempts(settings.attempts)
}

fn tenant_limits(rng: &mut Rng) -> Limits {
    Limits { concurrency: pick(rng, &[None, Some(1), Some(3)]), rate: pick(rng, &[None, Some(5.0), Some(100.0)]) }
}

fn batch(rng: &mut Rng) -> BatchPlan {
    let reports = pick(rng, &[Reports::EachItem, Reports::WholeFailure, Reports::TooFewResults]);
    BatchPlan { size: pick(rng, &[2, 7, 50]), wait: ms(pick(rng, &[0, 50, 600])), reports }
}

fn fallback(rng: &mut Rng, settings: &Settings) -> FallbackPlan {
    use Temper::{DiesOfPoison, Fails, FailsHalf, Hangs, Unavailable, Works};
    let tempers = [Works, Works, FailsHalf, Fails, Unavailable, Hangs, DiesOfPoison];
    FallbackPlan {
        temper: pick(rng, &tempers[..6 + usize::from(settings.has_killers())]),
        while_open: rng.bool(),
        batch: (settings.features.has(Feature::Batches) && rng.bool()).then(|| batch(rng)),
    }
}

fn changes(rng: &mut Rng, settings: &Settings, downstreams: usize) -> Vec<(Duration, Change)> {
    let mut changes = Vec::new();
    for _ in 0..if settings.features.has(Feature::LiveLimits) { 6 } else { 0 } {
        let downstream = rng.usize(..downstreams);
        let all = [
            Change::Concurrency(downstream, pick(rng, &[1, 3, 64])),
            Change::Rate(downstream, pick(rng, &[None, Some(10.0), Some(200.0)])),
            Change::Timeout(downstream, secs(pick(rng, &[1, 3]))),
            Change::Tenants(tenant_limits(rng)),
        ];
        changes.push((moment(rng), pick(rng, &all[..3 + usize::from(settings.features.has(Feature::Tenants))])));
    }
    for _ in 0..if settings.features.has(Feature::LiveModes) { 2 } else { 0 } {
        use BreakerMode::{Disabled, ForcedOpen, MetricsOnly, Normal};
        let (at, downstream) = (moment(rng), rng.usize(..downstreams));
        changes.push((at, Change::Mode(downstream, pick(rng, &[ForcedOpen, ForcedOpen, Disabled, MetricsOnly]))));
        changes.push((at + ms(pick(rng, &[100, 4000, 20_000])), Change::Mode(downstream, Normal)));
    }
    changes.sort_by_key(|(at, _)| *at);
    changes
}
