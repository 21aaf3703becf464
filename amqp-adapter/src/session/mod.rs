//! One spell of consuming, on one channel.

mod deliveries;
mod standing;
mod subscriptions;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use deliveries::Rescues;
use futures_util::future::try_join_all;
use futures_util::stream::BoxStream;
use lapin::Channel;
use lapin::options::BasicAckOptions;
use lapin::types::ShortString;
use standing::Standing;
use steadfast::Order;
use steadfast::adapter::{Attempts, Command, Epoch, Event, Flow, Lease, Link, RetryState};
use tokio::time::{Instant, Sleep};

use crate::acks::{Ack, Acks};
use crate::connection::{Connection, Fault, connect};
use crate::held::Held;
use crate::leftovers;
use crate::outbox::Outbox;
use crate::prefetch::Prefetch;
use crate::probation::Probation;
use crate::publisher::{Form, Job, Publisher};
use crate::record::AmqpRecord;
use crate::settings::Plan;
use crate::side_queues::SideQueues;
use crate::subscription::Subscription;
use crate::trail::{self, Trail};

/// How long a finished delivery waits for others to share its ack.
const ACK_LINGER: Duration = Duration::from_millis(2);
/// How often the channel and the ages of deliveries are checked.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// How long a stop waits for copies that the engine no longer waits for.
const LAST_COPIES: Duration = Duration::from_secs(2);
/// Acks older than this are not waited for at a stop.
const ACKS_APPLIED_WITHIN: Duration = Duration::from_secs(30);
const ACK_ROUNDS: usize = 3;

pub(crate) struct Session {
    plan: Arc<Plan>,
    epoch: Epoch,
    /// Messages keep their order, so only the held queue's active consumer reads the source.
    ordered: bool,
    connection: Arc<Connection>,
    channel: Channel,
    source: Subscription,
    due: Subscription,
    held_queue: Subscription,
    side_queues: SideQueues,
    leftovers: BoxStream<'static, Vec<ShortString>>,
    held: Held<Arc<AmqpRecord>>,
    standing: Standing,
    lease: Lease,
    prefetch: Prefetch,
    probation: Probation,
    acks: Acks,
    outbox: Outbox,
    rescues: Rescues,
    started: Instant,
    /// Rings when lingering acks are due, or else for a look at the channel.
    alarm: Pin<Box<Sleep>>,
    lingering: bool,
    last_ack: Option<Instant>,
    flush_wanted: bool,
    flow: Flow,
    events: Vec<Event<Arc<AmqpRecord>>>,
    commands: Vec<Command<Arc<AmqpRecord>>>,
    pub closing: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    Source,
    Due,
    Held,
    /// By its place among those that are read.
    Side(usize),
}

impl Session {
    /// Publishing must work first, or failed messages would only pile up.
    pub async fn open(plan: &Arc<Plan>, link: &Link<AmqpRecord>, epoch: Epoch) -> Result<Self, Fault> {
        let publisher = Publisher::connect(Arc::clone(plan), &link.consumer, link.health.clone()).await?;
        let connection = Arc::new(connect(plan, format!("steadfast {}", link.consumer)).await?);
        let (channel, now) = (connection.create_channel().await?, Instant::now());
        let mut held_queue = Subscription::new(&plan.held);
        held_queue.change(&channel, Some(usize::MAX)).await?;
        let side_queues = SideQueues::new(&plan.side_queues, link.limits);
        let mut prefetch = Prefetch::new(link.limits);
        prefetch.cut_buffer(side_queues.parts_for_source());
        Ok(Self {
            plan: Arc::clone(plan),
            epoch,
            ordered: link.order != Order::None,
            leftovers: leftovers::watch(Arc::clone(plan), Arc::clone(&connection)),
            connection,
            channel,
            source: Subscription::new(&plan.source),
            due: Subscription::new(&plan.due),
            held_queue,
            side_queues,
            held: Held::new(trail::new_writer()),
            standing: Standing::new(now),
            lease: Lease::new(now.into_std()),
            prefetch,
            probation: Probation::NotBegun,
            acks: Acks::default(),
            outbox: Outbox::new(publisher, link.health.clone()),
            rescues: Rescues::default(),
            started: now,
            alarm: Box::pin(tokio::time::sleep_until(now)),
            lingering: false,
            last_ack: None,
            flush_wanted: false,
            flow: Flow::default(),
            events: Vec::new(),
            commands: Vec::new(),
            closing: false,
        })
    }

    pub fn has_unstored_copies(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Reads nothing until a copy has been stored. Each delivery that can be neither finished nor copied brings its
    /// message closer to the source's delivery limit.
    pub fn await_publishing(&mut self) {
        self.standing.awaits_publishing = true;
        self.send_probe();
    }

    pub async fn serve(&mut self, link: &Link<AmqpRecord>) -> Result<(), Fault> {
        while !self.closing {
            let acks_due = poll_fn(|cx| self.poll_work(link, cx)).await?;
            if self.may_answer_flush() {
                self.send_acks().await?;
                self.await_acks().await?;
                self.flush_wanted = false;
                self.events.push(Event::Flushed);
            } else if acks_due {
                self.send_acks().await?;
            }
            self.review_rescues();
            self.review_standing(&link.health).await?;
            self.change_subscription().await?;
        }
        self.close().await
    }

    /// Moves messages and results until something needs the channel. Returns whether acks are due.
    fn poll_work(&mut self, link: &Link<AmqpRecord>, cx: &mut Context<'_>) -> Poll<Result<bool, Fault>> {
        if self.ordered {
            self.lease.renew(Instant::now().into_std(), |lease| link.vouch(lease));
        }
        self.poll_leftovers(cx);
        loop {
            self.poll_deliveries(cx)?;
            let events = if self.probation.is_over() { &mut self.events } else { &mut Vec::new() };
            self.flow = link.exchange(cx.waker(), events, &mut self.commands);
            self.prefetch.follow(self.flow.concurrency);
            self.side_queues.follow(self.flow.concurrency);
            self.obey();
            if self.poll_copies(cx).is_ready() || self.deliver_held() || self.look_further() {
                continue;
            }
            if !self.probation.poll_end(cx, self.outbox.is_busy() || !self.held.is_settled()) {
                break;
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
        let needs_channel = self.closing || self.may_answer_flush() || self.next_change().is_some();
        if acks_due || needs_channel { Poll::Ready(Ok(acks_due)) } else { Poll::Pending }
    }

    fn obey(&mut self) {
        let state = |waiting| RetryState::new(waiting, SystemTime::now());
        for command in self.commands.drain(..) {
            match command {
                Command::Ack(record) if record.epoch == self.epoch => self.held.finish(record.tag),
                Command::Checkpoint(receipt, record, waiting) if record.epoch == self.epoch => {
                    self.held.checkpoint(record.tag, state(waiting), Some(receipt));
                }
                Command::Requeue(id, record, waiting) if record.epoch == self.epoch => {
                    self.outbox.push(Job { record, form: Form::Retry(Trail::of(state(waiting))), id: Some(id) });
                }
                Command::SetAside(id, record, attempts, number) if record.epoch == self.epoch => {
                    let trail = Trail::of(RetryState { attempts, due: 0 });
                    self.outbox.push(Job { record, form: Form::Aside(trail, number), id: Some(id) });
                }
                Command::DeadLetter(id, record, letter) if record.epoch == self.epoch => {
                    self.outbox.push(Job { record, form: Form::DeadLetter(letter), id: Some(id) });
                }
                Command::Flush => self.flush_wanted = true,
                Command::Close => self.closing = true,
                // The rest concern parking, partitions, or a channel that is gone.
                _ => {}
            }
        }
    }

    /// Publishes, and settles what has been stored. It is ready if that left something for the engine.
    fn poll_copies(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.acks.finished() == 0 {
            self.held.make_copies();
        }
        for (record, trail) in self.held.out.copies.drain(..) {
            self.outbox.push(Job { record, form: Form::Retry(trail), id: None });
        }
        let polled = self.outbox.poll_stored(cx).map(|stored| {
            for Job { record, form, id } in stored {
                match form {
                    // A copy that this channel keeps is settled when it comes back.
                    Form::Retry(trail) if self.held.is_mine(&trail) => {}
                    // The engine stores the hold too, unless its grace has run out meanwhile.
                    Form::DeadLetter(letter) if letter.holds_key => {
                        self.held.checkpoint(
                            record.tag,
                            RetryState { attempts: Attempts::holding_key(), due: 0 },
                            None,
                        );
                    }
                    _ => self.held.finish(record.tag),
                }
                self.rescues.stored(record.tag);
                self.events.extend(id.map(Event::Stored));
            }
        });
        self.standing.awaits_publishing &= !self.outbox.is_empty();
        for tag in self.held.out.acks.drain(..) {
            self.acks.finish(tag);
            self.side_queues.finish(tag);
        }
        polled
    }

    fn may_answer_flush(&self) -> bool {
        self.flush_wanted && self.held.is_settled() && !self.outbox.is_busy()
    }

    async fn send_acks(&mut self) -> lapin::Result<()> {
        let now = Instant::now();
        self.lingering = false;
        self.last_ack = (self.acks.finished() > 0).then_some(now).or(self.last_ack);
        self.alarm.as_mut().reset(now + WATCH_INTERVAL);
        self.prefetch.count_settled(now - self.started, self.acks.finished());
        // Tags follow a key's order only until a message is stored.
        let stored_lately = std::mem::replace(&mut self.standing.has_stored, self.held.has_stored());
        let acks = if self.ordered && stored_lately { self.acks.take_in_order() } else { self.acks.take() };
        let send = |Ack { tag, multiple }| self.channel.basic_ack(tag, BasicAckOptions { multiple });
        try_join_all(acks.into_iter().map(send)).await?;
        self.held.make_copies();
        Ok(())
    }

    /// A quorum queue applies acks in the background, and closing the channel overtakes them. The calls that it would
    /// answer in turn all take a message from it, which counts toward its delivery limit. So this waits for its leader
    /// to answer, and for the log that a node's queues share to be written, a few times over.
    async fn await_acks(&mut self) -> lapin::Result<()> {
        for _ in 0..ACK_ROUNDS {
            self.source.count_consumers(&self.channel).await?;
            self.due.count_consumers(&self.channel).await?;
            for side_queue in self.side_queues.that_delivered() {
                side_queue.count_consumers(&self.channel).await?;
            }
            self.held_queue.write_through(&self.channel).await?;
        }
        Ok(())
    }

    async fn close(&mut self) -> Result<(), Fault> {
        while self.next_change().is_some() {
            self.change_subscription().await?;
        }
        tokio::time::timeout(LAST_COPIES, self.store_last_copies()).await.unwrap_or(Ok(()))?;
        self.send_acks().await?;
        if self.last_ack.is_some_and(|sent| sent.elapsed() < ACKS_APPLIED_WITHIN) {
            self.await_acks().await?;
        }
        // The held queue's consumer is never cancelled: the next would begin before this one's messages were back.
        self.channel.close(200, "OK".into()).await?;
        Ok(self.connection.close(200, "OK".into()).await?)
    }

    async fn store_last_copies(&mut self) -> Result<(), Fault> {
        while poll_fn(|cx| self.poll_last_copies(cx)).await? {
            self.send_acks().await?;
        }
        Ok(())
    }

    /// Ends when all are stored, or else says that acks must go first.
    fn poll_last_copies(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Fault>> {
        loop {
            self.poll_deliveries(cx)?;
            match self.poll_copies(cx) {
                _ if !self.outbox.is_busy() && self.held.is_settled() => return Poll::Ready(Ok(false)),
                _ if self.acks.finished() > 0 => return Poll::Ready(Ok(true)),
                Poll::Ready(()) => {}
                Poll::Pending => return Poll::Pending,
            }
        }
    }
}
