use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::{JoinError, JoinSet, coop};
use tokio::time::{Instant, Sleep};

use super::solo::{Pass, Room};
use super::workers::{Refill, Workers};
use crate::adapter::{CLOSE_TIMEOUT, Command, EngineEnd, Event, Health, Lane, Limits, Link, Record, Source, WaitsIn};
use crate::downstream::Seat;
use crate::engine::{Engine, Id, Outcome, Rules, Turn};
use crate::handler::Handler;
use crate::observe::Metrics;
use crate::observe::log::Log;
use crate::time::Time;
use crate::{Consumer, Error, Monitor, Order, Phase, Stats};

const METRICS_INTERVAL: Duration = Duration::from_millis(250);
/// An adapter's problems do not wake the driver, so it publishes this often even when idle.
const IDLE_METRICS_INTERVAL: Duration = Duration::from_secs(5);

/// Runs a consumer until the sender of `stop` is dropped.
pub(super) async fn run<S: Source>(
    consumer: Consumer<S>,
    handler: impl Handler,
    monitor: Monitor,
    mut stop: oneshot::Receiver<()>,
) -> Result<Stats, Error> {
    let profile = consumer.profile()?;
    let Consumer { source, settings } = consumer;
    let (name, downstream, buffer) = (settings.name, settings.downstream, settings.buffer);
    let limits = Limits { concurrency: downstream.concurrency, messages: buffer.messages, bytes: buffer.max_bytes() };
    let order = settings.order.unwrap_or(profile.waiting.default_order());
    let (link, engine_end) =
        Link::new(name.clone(), limits, order, Health::new(&name, monitor.clone()), profile.wake_on_ack);
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let seat = downstream.join(waker.clone());
    // A run that can be replayed must not depend on what else the process does.
    let room = if profile.seed.is_some() { Arc::default() } else { Room::of_process() };
    let driver = Arc::new_cyclic(|driver: &Weak<Mutex<Driver<_, _>>>| {
        Mutex::new(Driver {
            engine: Engine::new(Rules {
                retry: settings.retry,
                limits,
                parked: if profile.waiting == WaitsIn::Engine { buffer.parked } else { 0 },
                order,
                timeout: downstream.timeout,
                waits_in: if order == Order::None { profile.waiting } else { WaitsIn::Engine },
                grace: settings.grace,
                member: seat.member,
                seed: profile.seed.unwrap_or_else(|| fastrand::u64(..)),
            }),
            order,
            pass: room.enter(waker.clone()),
            link: engine_end,
            workers: Workers::new(&name, handler, downstream.timeout, settings.dedup, driver.clone()),
            events: Vec::new(),
            results: Vec::new(),
            alarm: Box::pin(tokio::time::sleep(Duration::ZERO)),
            alarm_at: Time(u64::MAX),
            metrics: Metrics::new(&name, &downstream.name),
            published: Time(0),
            log: Log::default(),
            close_by: None,
            seat,
            monitor,
            name: name.clone(),
            waker,
        })
    });
    let mut adapter = JoinSet::new();
    adapter.spawn(source.run(link));
    let mut grace_ends = None;
    poll_fn(|cx| {
        if let Poll::Ready(ended) = adapter.poll_join_next(cx) {
            return Poll::Ready(joined(ended));
        }
        let mut driver = driver.lock();
        let now = Time::now();
        if grace_ends.is_none() && Pin::new(&mut stop).poll(cx).is_ready() {
            grace_ends = Some(now + settings.grace);
            driver.stop(now);
        }
        if driver.close_by.is_some_and(|deadline| deadline <= now) && driver.link.wants_more_time() {
            driver.close_by = driver.close_by.max(grace_ends.map(|end| end + CLOSE_TIMEOUT));
        }
        driver.turn(now);
        driver.workers.summon();
        match driver.close_by {
            Some(deadline) if deadline <= now => Poll::Ready(Err(Error::Unconfirmed(CLOSE_TIMEOUT))),
            _ => Poll::Pending,
        }
    })
    .await?;
    let stats = driver.lock().end();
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

/// Carries batches between the adapter, the engine and the workers.
struct Driver<R: Record, H> {
    name: String,
    /// Of the task that runs the driver, whichever takes a turn.
    waker: Waker,
    engine: Engine<Arc<R>>,
    order: Order,
    seat: Seat,
    pass: Pass,
    link: EngineEnd<R>,
    workers: Workers<R, H>,
    events: Vec<Event<Arc<R>>>,
    results: Vec<(Id, Outcome)>,
    alarm: Pin<Box<Sleep>>,
    alarm_at: Time,
    monitor: Monitor,
    metrics: Metrics,
    published: Time,
    log: Log,
    close_by: Option<Time>,
}

impl<R: Record, H: Handler> Driver<R, H> {
    fn stop(&mut self, now: Time) {
        tracing::info!(consumer = self.name, running = self.engine.stats().running, "stopping");
        self.monitor.enter(Phase::Stopping);
        self.engine.stop(now);
    }

    /// A source may end by itself, with its last receipts still uncounted.
    fn end(&mut self) -> Stats {
        let now = Time::now();
        self.engine.stop(now);
        self.turn(now);
        self.engine.stats()
    }

    fn turn(&mut self, now: Time) {
        let vouched_for = now < self.link.receive(&self.waker, &mut self.events);
        self.workers.collect(&self.waker, &mut self.results);
        let engine = &mut self.engine;
        for event in self.events.drain(..) {
            match event {
                Event::Delivered(delivery) | Event::Returned(delivery) => {
                    let record = &delivery.record;
                    let (lane, size) = (Lane::of(self.order, record.origin(), record.key()), record.size());
                    engine.accept(now, delivery, lane, size);
                }
                Event::Found(parked) => engine.accept_parked(now, parked),
                Event::Checkpointed(receipt, ticket) => engine.checkpointed(receipt, ticket),
                Event::Loaded(id, record, attempts) => engine.loaded(now, id, record, attempts),
                Event::Flushed => engine.flushed(),
                Event::Crashes(crashes) => engine.inherit_crashes(now, crashes),
                Event::Stored(id) => engine.stored(now, id),
                Event::Revoked(epochs) => engine.revoke(now, epochs),
                Event::Lost(epochs) => engine.lose(now, &epochs),
            }
        }
        let (flow, breaker, wake) = {
            let gate = &mut *self.seat.visit(now);
            for (id, outcome) in self.results.drain(..) {
                engine.finish(now, gate, id, outcome);
            }
            let turn = |claim| Some(self.pass.turn(claim)).filter(|_| vouched_for).unwrap_or(Turn::Wait);
            (engine.advance(now, gate, turn), gate.circuit.state(), engine.next_wake(now, gate))
        };

        if engine.actions.commands.iter().any(|command| matches!(command, Command::Close)) {
            self.close_by = Some(now + CLOSE_TIMEOUT);
        }
        self.monitor.update(engine.stats(), breaker);
        let hungry = engine.is_hungry();
        self.workers.cancel(&mut engine.actions.cancels);
        self.link.send(&mut engine.actions.commands, flow, hungry);
        self.workers.submit(&mut engine.actions.jobs);
        for notice in engine.actions.notices.drain(..) {
            self.log.notice(now, &self.name, notice);
        }
        let interval = if self.published + METRICS_INTERVAL <= now {
            self.published = now;
            self.metrics.publish(&self.monitor.status());
            IDLE_METRICS_INTERVAL
        } else {
            METRICS_INTERVAL
        };
        self.set_alarm(now, wake.into_iter().chain(self.close_by).fold(self.published + interval, Time::min));
    }

    /// An alarm that rings early only costs a turn, so it is moved only to ring sooner.
    fn set_alarm(&mut self, now: Time, at: Time) {
        if at < self.alarm_at || self.alarm.is_elapsed() {
            self.alarm_at = at;
            self.alarm.as_mut().reset(Instant::now() + at.since(now));
            // A task that has used up its budget would not register the waker.
            if pin!(coop::unconstrained(self.alarm.as_mut())).poll(&mut Context::from_waker(&self.waker)).is_ready() {
                self.waker.wake_by_ref();
            }
        }
    }
}

impl<R: Record, H: Handler> Refill for Mutex<Driver<R, H>> {
    fn refill(&self) {
        if let Some(mut driver) = self.try_lock() {
            driver.turn(Time::now());
        }
    }
}

impl<R: Record, H> Drop for Driver<R, H> {
    fn drop(&mut self) {
        let now = Time::now();
        let breaker = {
            let gate = &mut *self.seat.visit(now);
            self.engine.abandon(now, gate);
            gate.circuit.state()
        };
        self.monitor.update(self.engine.stats(), breaker);
        self.monitor.enter(Phase::Stopped);
        self.metrics.publish(&self.monitor.status());
    }
}
