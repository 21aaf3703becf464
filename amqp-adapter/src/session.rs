//! One spell of consuming, on one channel.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::message::Delivery as Delivered;
use lapin::options::BasicAckOptions;
use lapin::types::AMQPValue;
use steadfast::adapter::{Command, Delivery, Epoch, Event, Flow, Intake, Link, MAX_DELAY, Record, RetryState};
use tokio::time::{Instant, Sleep};

use crate::acks::{Ack, Acks};
use crate::connection::{Connection, Fault, connect};
use crate::copy::{self, DELIVERY_COUNT};
use crate::outbox::Outbox;
use crate::prefetch::Prefetch;
use crate::probation::Probation;
use crate::publisher::{Form, Job, Publisher};
use crate::record::{AmqpRecord, Content};
use crate::settings::Plan;
use crate::subscription::Subscription;
use crate::topology::LONGEST_REMAINDER;

/// How long a finished delivery waits for others to share its ack.
const ACK_LINGER: Duration = Duration::from_millis(2);
/// How often the channel is checked while nothing happens on it.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Each stop or crash counts toward a quorum queue's delivery limit, at which it discards the message. After this
/// many, the message moves to the due queue, which has no limit.
const RESCUE_AFTER: i64 = 2;
/// How long a stop waits for copies that the engine no longer waits for.
const LAST_COPIES: Duration = Duration::from_secs(2);
/// Acks older than this are not waited for at a stop.
const ACKS_APPLIED_WITHIN: Duration = Duration::from_secs(30);

pub(crate) struct Session {
    plan: Arc<Plan>,
    epoch: Epoch,
    connection: Connection,
    channel: Channel,
    source: Subscription,
    due: Subscription,
    prefetch: Prefetch,
    probation: Probation,
    acks: Acks,
    outbox: Outbox,
    started: Instant,
    /// Rings when lingering acks are due, or else for a look at the channel.
    alarm: Pin<Box<Sleep>>,
    lingering: bool,
    last_ack: Option<Instant>,
    flow: Flow,
    events: Vec<Event<Arc<AmqpRecord>>>,
    commands: Vec<Command<Arc<AmqpRecord>>>,
    pub closing: bool,
}

impl Session {
    /// Publishing must work first, or failed messages would only pile up.
    pub async fn open(plan: &Arc<Plan>, link: &Link<AmqpRecord>, epoch: Epoch) -> Result<Self, Fault> {
        let publisher = Publisher::connect(Arc::clone(plan), &link.consumer, link.health.clone()).await?;
        let connection = connect(plan, format!("steadfast {}", link.consumer)).await?;
        Ok(Self {
            plan: Arc::clone(plan),
            epoch,
            channel: connection.create_channel().await?,
            connection,
            source: Subscription::new(&plan.source),
            due: Subscription::new(&plan.due),
            prefetch: Prefetch::new(link.limits),
            probation: Probation::NotBegun,
            acks: Acks::default(),
            outbox: Outbox::new(publisher, link.health.clone()),
            started: Instant::now(),
            alarm: Box::pin(tokio::time::sleep(WATCH_INTERVAL)),
            lingering: false,
            last_ack: None,
            flow: Flow::default(),
            events: Vec::new(),
            commands: Vec::new(),
            closing: false,
        })
    }

    pub async fn serve(&mut self, link: &Link<AmqpRecord>) -> Result<(), Fault> {
        while !self.closing {
            let acks_due = poll_fn(|cx| self.poll_work(link, cx)).await?;
            if acks_due {
                self.send_acks().await?;
            }
            if let Some((queue, prefetch)) = self.change() {
                let subscription = if queue == Queue::Due { &mut self.due } else { &mut self.source };
                subscription.change(&self.channel, prefetch).await?;
                self.probation.begin();
            }
        }
        self.close().await
    }

    /// Moves messages and results until something needs the channel. Returns whether acks are due.
    fn poll_work(&mut self, link: &Link<AmqpRecord>, cx: &mut Context<'_>) -> Poll<Result<bool, Fault>> {
        loop {
            while let Poll::Ready(delivery) = self.due.poll_next(cx) {
                self.receive(delivery?, Queue::Due);
            }
            while let Poll::Ready(delivery) = self.source.poll_next(cx) {
                self.receive(delivery?, Queue::Source);
            }
            let events = if self.probation.is_over() { &mut self.events } else { &mut Vec::new() };
            self.flow = link.exchange(cx.waker(), events, &mut self.commands);
            self.obey();
            match self.outbox.poll_stored(cx) {
                Poll::Ready(stored) => self.settle(stored),
                Poll::Pending if self.probation.poll_end(cx, self.outbox.is_busy()) => {}
                Poll::Pending => break,
            }
        }
        if self.acks.finished() > 0 && !std::mem::replace(&mut self.lingering, true) {
            self.alarm.as_mut().reset(Instant::now() + ACK_LINGER);
        }
        let rung = self.alarm.as_mut().poll(cx).is_ready();
        if rung && !self.channel.status().connected() {
            return Poll::Ready(Err(Fault::passing("the channel was closed")));
        }
        let acks_due = rung || self.acks.finished() > self.source.prefetch().unwrap_or(usize::MAX) / 4;
        if acks_due || self.closing || self.change().is_some() { Poll::Ready(Ok(acks_due)) } else { Poll::Pending }
    }

    fn receive(&mut self, delivery: Delivered, queue: Queue) {
        let is_retry = queue == Queue::Due;
        let Delivered { delivery_tag: tag, exchange, routing_key, redelivered, properties, data: payload, .. } =
            delivery;
        self.acks.deliver(tag);
        let content = Content { exchange, routing_key, properties, payload };
        let (content, state) = if is_retry { copy::restore(content) } else { (content, RetryState::default()) };
        let waiting = is_retry.then(|| state.waiting(SystemTime::now()));
        let moves_on = match waiting {
            Some(waiting) => waiting.delay > LONGEST_REMAINDER && waiting.delay <= MAX_DELAY,
            None => {
                redelivered
                    && content.header(DELIVERY_COUNT).and_then(AMQPValue::as_long_long_int) >= Some(RESCUE_AFTER)
            }
        };
        let record = Arc::new(AmqpRecord { plan: Arc::clone(&self.plan), epoch: self.epoch, tag, content });
        self.prefetch.count_delivery(record.size());
        if moves_on {
            self.outbox.push(Job { record, form: Form::Retry(state), id: None });
        } else {
            self.events.push(Event::Delivered(Delivery { record, epoch: self.epoch, waiting }));
        }
    }

    fn obey(&mut self) {
        for command in self.commands.drain(..) {
            let (id, record, form) = match command {
                Command::Ack(record) if record.epoch == self.epoch => {
                    self.acks.finish(record.tag);
                    continue;
                }
                Command::Requeue(id, record, waiting) => {
                    (id, record, Form::Retry(RetryState::new(waiting, SystemTime::now())))
                }
                Command::DeadLetter(id, record, cause) => (id, record, Form::DeadLetter(cause)),
                Command::Close => {
                    self.closing = true;
                    continue;
                }
                // The rest concern messages that wait in the engine, or an epoch that has ended.
                _ => continue,
            };
            if record.epoch == self.epoch {
                self.outbox.push(Job { record, form, id: Some(id) });
            }
        }
    }

    fn settle(&mut self, stored: Vec<Job>) {
        for job in stored {
            self.acks.finish(job.record.tag);
            self.events.extend(job.id.map(Event::Stored));
        }
    }

    async fn send_acks(&mut self) -> lapin::Result<()> {
        let now = Instant::now();
        self.lingering = false;
        self.last_ack = (self.acks.finished() > 0).then_some(now).or(self.last_ack);
        self.alarm.as_mut().reset(now + WATCH_INTERVAL);
        self.prefetch.count_settled(now - self.started, self.acks.finished());
        let send = |Ack { tag, multiple }| self.channel.basic_ack(tag, BasicAckOptions { multiple });
        try_join_all(self.acks.take().into_iter().map(send)).await.map(drop)
    }

    /// A subscription that the engine's flow calls to change, and its new prefetch, or `None` to cancel it.
    fn change(&self) -> Option<(Queue, Option<usize>)> {
        let paused = self.closing || self.flow.intake == Intake::Paused;
        let deep = self.prefetch.deep();
        let source = if self.flow.intake == Intake::Looking { deep.div_ceil(2) } else { self.prefetch.for_pace() };
        let change = |queue, current: Option<usize>, wanted: usize| {
            // What an old consumer delivered does not count against a new one's prefetch, so both must fit.
            let fits = self.flow.has_room() && self.prefetch.fits(wanted, self.acks.unacknowledged());
            match current {
                Some(current) if paused || wanted * 4 <= current || !self.prefetch.fits(current, 0) => {
                    Some((queue, None))
                }
                Some(current) if wanted < current * 2 => None,
                _ => (fits && !paused).then_some((queue, Some(wanted))),
            }
        };
        let due = change(Queue::Due, self.due.prefetch(), deep).filter(|_| self.probation.is_over());
        due.or_else(|| change(Queue::Source, self.source.prefetch(), source))
    }

    async fn close(&mut self) -> Result<(), Fault> {
        let deadline = Instant::now() + LAST_COPIES;
        while self.outbox.is_busy()
            && let Ok(stored) = tokio::time::timeout_at(deadline, poll_fn(|cx| self.outbox.poll_stored(cx))).await
        {
            self.settle(stored);
        }
        self.send_acks().await?;
        if self.last_ack.is_some_and(|sent| sent.elapsed() < ACKS_APPLIED_WITHIN) {
            self.source.await_acks(&self.channel).await?;
            self.due.await_acks(&self.channel).await?;
        }
        self.channel.close(200, "OK".into()).await?;
        Ok(self.connection.close(200, "OK".into()).await?)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    Source,
    Due,
}
