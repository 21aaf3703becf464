//! A consumer's life, from its settings to its stop.

use std::collections::{BTreeMap, BTreeSet};
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::{JoinError, JoinSet};

use super::Control;
use super::driver::{Driver, Parts};
use super::solo::Room;
use super::stations::{self, Station};
use super::workers::{Duties, Workers};
use crate::adapter::{CLOSE_TIMEOUT, Health, Limits, Link, Profile, Record, Source, WaitsIn};
use crate::consumer::{Rest, Settings};
use crate::dedup::keeper::{self, Keeper};
use crate::downstream::Seat;
use crate::engine::{Engine, Role, RouteRules, Rules};
use crate::observe::Reporter;
use crate::time::Time;
use crate::{Consumer, Error, Monitor, Order, Stats};

/// What a stop keeps back from the wait for the dedup store, to end by its deadline.
const EXIT_TIME: Duration = Duration::from_millis(200);

/// The ends of a running consumer that its user holds the other ends of.
pub(super) struct Handles {
    pub monitor: Monitor,
    pub control: Control,
    pub stop: oneshot::Receiver<()>,
}

/// Runs a consumer that has passed its check, until the sender of `stop` is dropped.
pub(super) async fn run<S: Source>(
    consumer: Consumer<S>,
    rest: Rest,
    (profile, order): (Profile, Order),
    mut handles: Handles,
) -> Result<Stats, Error> {
    let Consumer { source, settings } = consumer;
    let (name, grace) = (settings.name.clone(), settings.grace);
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let (keeper, _upkeep) = start_dedup(&settings, &rest, &handles.monitor).unzip();
    let (link, driver) = assemble(settings, rest, (profile, order), keeper.clone(), &handles.monitor, waker);
    handles.control.0.get_or_init(|| Arc::downgrade(&driver) as _);
    let mut adapter = JoinSet::new();
    adapter.spawn(source.run(link));
    let mut grace_ends = None;
    let ended = poll_fn(|cx| {
        if let Poll::Ready(ended) = adapter.poll_join_next(cx) {
            return Poll::Ready(joined(ended));
        }
        let mut driver = driver.lock();
        let now = Time::now();
        if grace_ends.is_none() && Pin::new(&mut handles.stop).poll(cx).is_ready() {
            grace_ends = Some(now + grace);
            driver.stop(now);
        }
        if driver.close_by.is_some_and(|deadline| deadline <= now) && driver.wants_more_time() {
            driver.close_by = driver.close_by.max(grace_ends.map(|end| end + CLOSE_TIMEOUT));
        }
        driver.turn(now, None);
        match driver.close_by {
            Some(deadline) if deadline <= now => Poll::Ready(Err(Error::Unconfirmed(CLOSE_TIMEOUT))),
            _ => Poll::Pending,
        }
    })
    .await;
    let ended = ended.map(|()| driver.lock().end());
    let close_by = driver.lock().close_by;
    // A failure cuts off the calls at once. It leaves messages unacknowledged, so the marks matter most then.
    let _driver = ended.is_ok().then_some(driver);
    let time_left = close_by.map_or(CLOSE_TIMEOUT, |deadline| deadline.since(Time::now())).saturating_sub(EXIT_TIME);
    let flushed = match keeper {
        Some(keeper) => keeper.flush(time_left).await,
        None => Ok(()),
    };
    let stats = ended?;
    flushed?;
    let Stats { succeeded, dead_lettered, cut_off, .. } = stats;
    tracing::info!(consumer = name, succeeded, dead_lettered, cut_off, "stopped");
    Ok(stats)
}

pub(super) fn joined<T>(ended: Option<Result<Result<T, Error>, JoinError>>) -> Result<T, Error> {
    let cause = match ended {
        Some(Ok(result)) => return result,
        Some(Err(error)) => error.to_string(),
        None => "it was never started".to_owned(),
    };
    Err(Error::Runtime(format!("the consumer's task ended unexpectedly ({cause}); start the consumer again")))
}

/// The tasks serve the store until the set is dropped.
fn start_dedup(settings: &Settings, rest: &Rest, monitor: &Monitor) -> Option<(Arc<Keeper>, JoinSet<()>)> {
    let (mut dedup, mut tasks) = (settings.dedup.clone()?, JoinSet::new());
    let mut inboxes = settings.inboxes(rest).cloned();
    // So that the consumer's other handlers see the same marks.
    if !dedup.has_store {
        dedup.store = inboxes.next().unwrap_or(dedup.store);
    }
    inboxes.chain([Arc::clone(&dedup.store)]).for_each(|store| _ = tasks.spawn(keeper::sweep(store)));
    let keeper = Arc::new(Keeper::new(dedup, &settings.name, Health::new(&settings.name, monitor.clone())));
    keeper.start(&mut tasks);
    Some((keeper, tasks))
}

fn assemble<R: Record>(
    settings: Settings,
    rest: Rest,
    (profile, order): (Profile, Order),
    keeper: Option<Arc<Keeper>>,
    monitor: &Monitor,
    waker: Waker,
) -> (Link<R>, Arc<Mutex<Driver<R>>>) {
    let Settings { name, policies, routes, dead_letters, buffer, grace, .. } = settings;
    let (stations, router) = stations::lay_out(&name, policies, routes, rest, dead_letters.hook);
    let main = &stations[..router.routes.len()];
    let concurrency = main.iter().map(Station::width).sum();
    let lease = keeper.as_ref().map(|keeper| keeper.dedup.lease);
    let rules = Rules {
        limits: Limits { concurrency, messages: buffer.messages, bytes: buffer.max_bytes() },
        parked: if profile.waiting == WaitsIn::Engine { buffer.parked } else { 0 },
        order,
        timeout: stations
            .iter()
            .map(|station| station.downstream.longest_timeout())
            .chain(lease)
            .max()
            .unwrap_or_default(),
        waits_in: if order == Order::None { profile.waiting } else { WaitsIn::Engine },
        grace,
        isolates: main.len() > 1 || main.iter().any(|station| station.tenants.is_some()),
        holds_keys: dead_letters.hold_keys,
        destinations: dead_letters.by_reason.into_iter().map(|(reason, name)| (reason, name.into())).collect(),
        seed: profile.seed.unwrap_or_else(|| fastrand::u64(..)),
    };
    let health = Health::new(&name, monitor.clone());
    let (mut link, engine_end) = Link::new(name.clone(), rules.limits, order, health, profile.wake_on_ack);
    link.destinations = rules.destinations.values().cloned().collect::<BTreeSet<_>>().into_iter().collect();
    let sets_aside = rules.isolates || main.iter().any(|station| station.retry.budget.is_some());
    link.side_queues = if sets_aside && rules.waits_in != WaitsIn::Engine { main.len() } else { 0 };

    let seats: Vec<Seat> = stations.iter().map(|station| station.downstream.join(waker.clone())).collect();
    let (gates, route_rules) = seat_routes(&stations, &seats);
    let names = stations.iter().map(|it| (it.role, it.name.clone(), it.downstream.name.clone()));
    let reporter = Reporter::new(&name, monitor.clone(), names.collect());
    // A run that can be replayed must not depend on what else the process does.
    let room = if profile.seed.is_some() { Arc::default() } else { Room::of_process() };
    let driver = Arc::new_cyclic(|driver: &Weak<Mutex<Driver<R>>>| {
        let workers = stations.into_iter().enumerate().map(|(route, Station { role, handler, retry, .. })| {
            let keeper = keeper.clone().filter(|_| matches!(role, Role::Main | Role::Fallback { .. }));
            Workers::new(handler, Duties { route, keeper, classifier: retry.classifier, driver: driver.clone() })
        });
        let (engine, workers) = (Engine::new(Time::now(), rules, route_rules), workers.collect());
        let (pass, link) = (room.enter(waker.clone()), engine_end);
        Mutex::new(Driver::new(Parts { waker, engine, order, router, seats, gates, pass, link, workers, reporter }))
    });
    (link, driver)
}

/// Returns one seat's position for each gate, in the order in which gates must be locked, and each route's rules.
fn seat_routes(stations: &[Station], seats: &[Seat]) -> (Vec<usize>, Vec<RouteRules>) {
    let gates: BTreeMap<usize, usize> = seats.iter().enumerate().map(|(at, seat)| (seat.rank(), at)).collect();
    let rules = stations.iter().zip(seats).map(|(station, seat)| RouteRules {
        role: station.role,
        gate: gates.range(..seat.rank()).count(),
        member: seat.member,
        retry: station.retry.clone(),
        batch: station.handler.batch,
        max_calls: station.handler.max_calls(),
        tenants: station.tenants,
        next: station.next,
    });
    let rules = rules.collect();
    (gates.into_values().collect(), rules)
}
