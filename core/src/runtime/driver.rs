use std::future::Future;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::task::coop;
use tokio::time::{Instant, Sleep};

use super::Release;
use super::control::Steer;
use super::router::Router;
use super::solo::Pass;
use super::workers::{Refill, Workers};
use crate::adapter::{CLOSE_TIMEOUT, Command, Delivery, EngineEnd, Event, Lane, Record};
use crate::downstream::Seat;
use crate::engine::{Engine, Facts, Gates, Id, Outcome, RouteId, Turn};
use crate::observe::Reporter;
use crate::settings::TenantLimits;
use crate::time::Time;
use crate::{MessageRef, Order, Stats};

/// Carries batches between the adapter, the engine and the workers.
pub(super) struct Driver<R: Record> {
    parts: Parts<R>,
    events: Vec<Event<Arc<R>>>,
    results: Vec<(Id, Outcome)>,
    alarm: Pin<Box<Sleep>>,
    alarm_at: Time,
    pub close_by: Option<Time>,
}

pub(super) struct Parts<R> {
    /// Of the task that runs the driver, whichever takes a turn.
    pub waker: Waker,
    pub engine: Engine<Arc<R>>,
    pub order: Order,
    pub router: Router,
    /// By route, as the workers are.
    pub seats: Vec<Seat>,
    /// For each gate, a route that has a seat at it.
    pub gates: Vec<RouteId>,
    pub pass: Pass,
    pub link: EngineEnd<R>,
    pub workers: Vec<Workers>,
    pub reporter: Reporter,
}

/// Locks every gate for the length of `visit`.
fn at_gates<T>(now: Time, seats: &[Seat], gates: &[RouteId], visit: impl FnOnce(&mut Gates<'_>) -> T) -> T {
    if let &[route] = gates {
        return visit(&mut [&mut seats[route].visit(now)]);
    }
    let mut visits: SmallVec<[_; 8]> = gates.iter().map(|&route| seats[route].visit(now)).collect();
    visit(&mut visits.iter_mut().map(|visit| &mut **visit).collect::<SmallVec<[_; 8]>>())
}

impl<R: Record> Driver<R> {
    pub fn new(parts: Parts<R>) -> Self {
        let alarm = Box::pin(tokio::time::sleep(Duration::ZERO));
        Self { parts, events: Vec::new(), results: Vec::new(), alarm, alarm_at: Time(u64::MAX), close_by: None }
    }

    pub fn stop(&mut self, now: Time) {
        self.parts.reporter.stopping(self.parts.engine.stats());
        self.parts.engine.stop(now);
    }

    pub fn wants_more_time(&self) -> bool {
        self.parts.link.wants_more_time()
    }

    /// A source may end by itself, with its last receipts still uncounted.
    pub fn end(&mut self) -> Stats {
        let now = Time::now();
        self.parts.engine.stop(now);
        self.turn(now, None);
        self.parts.engine.stats()
    }

    /// A worker that takes the turn names its route, whose queue it will look at next.
    pub fn turn(&mut self, now: Time, taken_by: Option<RouteId>) {
        let vouched_for = now < self.parts.link.receive(&self.parts.waker, &mut self.events);
        self.parts.engine.reports = self.parts.reporter.has_listeners();
        self.take_events(now);
        let Parts { waker, engine, seats, gates, pass, link, workers, reporter, .. } = &mut self.parts;
        workers.iter_mut().for_each(|workers| workers.collect(waker, &mut self.results));
        let (flow, wake) = at_gates(now, seats, gates, |gates| {
            engine.finish(now, gates, &mut self.results);
            let turn = |claim| Some(pass.turn(claim)).filter(|_| vouched_for).unwrap_or(Turn::Wait);
            (engine.advance(now, gates, turn), engine.next_wake(now, gates))
        });

        if engine.actions.commands.iter().any(|command| matches!(command, Command::Close)) {
            self.close_by = Some(now + CLOSE_TIMEOUT);
        }
        let report_by = reporter.report(now, engine);
        let hungry = engine.is_hungry();
        link.send(&mut engine.actions.commands, flow, hungry);
        for (route, workers) in workers.iter_mut().enumerate() {
            if !engine.actions.cancels.is_empty() {
                workers.cancel(engine.actions.cancels.extract_if(.., |(of, _)| *of == route).map(|(_, id)| id));
            }
            let running = engine.counts(route).running;
            workers.submit(&mut engine.actions.jobs[route], running);
            if running > 0 && taken_by != Some(route) {
                workers.summon();
            }
        }
        self.set_alarm(now, wake.into_iter().chain(self.close_by).fold(report_by, Time::min));
    }

    fn take_events(&mut self, now: Time) {
        let Parts { engine, order, router, .. } = &mut self.parts;
        // Conditions have no deadline, and any instant at hand will do.
        let instant = self.alarm.deadline();
        let accept = |engine: &mut Engine<_>, delivery: Delivery<Arc<R>>, returned| {
            let record = &delivery.record;
            let (lane, placement) = (Lane::of(*order, record.origin(), record.key()), router.place(record, instant));
            let facts = Facts { lane, size: record.size(), placement, returned };
            engine.accept(now, delivery, facts);
        };
        for event in self.events.drain(..) {
            match event {
                Event::Delivered(delivery) => accept(engine, delivery, false),
                Event::Returned(delivery) => accept(engine, delivery, true),
                Event::Found(parked) => engine.accept_parked(now, parked),
                Event::Checkpointed(receipt, ticket) => engine.checkpointed(receipt, ticket),
                Event::Loaded(id, record, attempts) => {
                    let placement = router.place(&record, instant);
                    engine.loaded(now, id, record, attempts, placement);
                }
                Event::Flushed => engine.flushed(),
                Event::Crashes(crashes) => engine.inherit_crashes(now, crashes),
                Event::Stored(id) => engine.stored(now, id),
                Event::Revoked(epochs) => engine.revoke(now, epochs),
                Event::Lost(epochs) => engine.lose(now, &epochs),
            }
        }
    }

    /// An alarm that rings early only costs a turn, so it is moved only to ring sooner.
    fn set_alarm(&mut self, now: Time, at: Time) {
        let waker = &self.parts.waker;
        if at <= now {
            waker.wake_by_ref();
        } else if at < self.alarm_at || self.alarm.is_elapsed() {
            self.alarm_at = at;
            self.alarm.as_mut().reset(Instant::now() + at.since(now));
            // A task that has used up its budget would not register the waker.
            if pin!(coop::unconstrained(self.alarm.as_mut())).poll(&mut Context::from_waker(waker)).is_ready() {
                waker.wake_by_ref();
            }
        }
    }
}

impl<R: Record> Refill for Mutex<Driver<R>> {
    fn refill(&self, route: RouteId) {
        if let Some(mut driver) = self.try_lock() {
            driver.turn(Time::now(), Some(route));
        }
    }
}

impl<R: Record> Steer for Mutex<Driver<R>> {
    fn held_keys(&self) -> Vec<MessageRef> {
        self.lock().parts.engine.holds().map(|(_, record)| MessageRef::of(&**record)).collect()
    }

    fn release(&self, key: &[u8], release: Release) -> usize {
        let Parts { engine, waker, .. } = &mut self.lock().parts;
        let holds = engine.holds().filter(|(_, record)| record.key().unwrap_or_default() == key);
        let ids: Vec<Id> = holds.map(|(id, _)| id).collect();
        ids.iter().for_each(|&id| engine.end_hold(Time::now(), id, release));
        waker.wake_by_ref();
        ids.len()
    }

    fn set_tenant_limits(&self, limits: TenantLimits) -> bool {
        let Parts { engine, waker, .. } = &mut self.lock().parts;
        waker.wake_by_ref();
        engine.set_tenant_limits(limits)
    }
}

impl<R: Record> Drop for Driver<R> {
    fn drop(&mut self) {
        let (now, Parts { engine, seats, gates, reporter, .. }) = (Time::now(), &mut self.parts);
        at_gates(now, seats, gates, |gates| engine.abandon(now, gates));
        reporter.stopped(engine);
    }
}
