use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Command, Event, Health, Record};
use crate::Order;
use crate::time::Time;

/// Room worth waking a source for while the engine still has work.
const WORTHWHILE_ROOM: usize = 512;

/// Whether the engine wants messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Intake {
    /// It does.
    Open,
    /// The breaker is open, but a message further on may make a better probe.
    Looking,
    /// The breaker is open, or the consumer is stopping: pause at the broker.
    #[default]
    Paused,
}

/// How much the engine will take now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    /// Whether it wants messages at all.
    pub intake: Intake,
    /// Room in messages.
    pub messages: usize,
    /// Room in bytes.
    pub bytes: usize,
    /// How many messages may be in calls at once, by the limits as they are now. It can be 0 while paused.
    pub concurrency: usize,
}

impl Flow {
    /// Whether one more message may be delivered.
    pub fn has_room(&self) -> bool {
        self.intake != Intake::Paused && self.messages > 0 && self.bytes > 0
    }

    /// Accounts for one delivery.
    pub fn spend(&mut self, size: usize) {
        self.messages = self.messages.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(size);
    }
}

/// The consumer's fixed limits, for a source that the broker pushes to.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How many messages may be in calls at once, at the start. See [`Flow::concurrency`].
    pub concurrency: usize,
    /// The buffer's bound in messages.
    pub messages: usize,
    /// The buffer's bound in bytes.
    pub bytes: usize,
}

/// An adapter's end of its connection to the engine.
pub struct Link<R> {
    /// The consumer's name.
    pub consumer: String,
    /// The consumer's limits.
    pub limits: Limits,
    /// Which of its messages run one at a time.
    pub order: Order,
    /// The topics or queues that dead letters may go to, beside the usual one. Each name occurs once.
    pub destinations: Vec<Arc<str>>,
    /// How many queues the engine sets messages aside in, so that a route or tenant that is behind holds up no other.
    /// It is 0 unless messages [wait in the broker](super::WaitsIn::Broker).
    pub side_queues: usize,
    /// Where to report problems.
    pub health: Health,
    mail: Arc<Mutex<Mail<R>>>,
}

pub(crate) struct EngineEnd<R> {
    mail: Arc<Mutex<Mail<R>>>,
    wake_on_ack: bool,
    worthwhile_room: usize,
}

struct Mail<R> {
    events: Vec<Event<Arc<R>>>,
    commands: Vec<Command<Arc<R>>>,
    flow: Flow,
    /// What the adapter last saw.
    seen: Flow,
    /// The messages and bytes in `events`, which the engine has yet to count.
    in_transit: (usize, usize),
    engine: Option<Waker>,
    adapter: Option<Waker>,
    vouched_until: Time,
    wants_more_time: bool,
    abandoned: bool,
}

impl<R> Mail<R> {
    fn room(&self) -> Flow {
        let (messages, bytes) = self.in_transit;
        Flow {
            messages: self.flow.messages.saturating_sub(messages),
            bytes: self.flow.bytes.saturating_sub(bytes),
            ..self.flow
        }
    }
}

impl<R: Record> Link<R> {
    pub(crate) fn new(
        consumer: String,
        limits: Limits,
        order: Order,
        health: Health,
        wake_on_ack: bool,
    ) -> (Self, EngineEnd<R>) {
        let mail = Arc::new(Mutex::new(Mail {
            events: Vec::new(),
            commands: Vec::new(),
            flow: Flow::default(),
            seen: Flow::default(),
            in_transit: (0, 0),
            engine: None,
            adapter: None,
            vouched_until: Time(u64::MAX),
            wants_more_time: false,
            abandoned: false,
        }));
        let worthwhile_room = WORTHWHILE_ROOM.min(limits.messages / 8);
        (
            Self { consumer, limits, order, destinations: Vec::new(), side_queues: 0, health, mail: Arc::clone(&mail) },
            EngineEnd { mail, wake_on_ack, worthwhile_room },
        )
    }

    /// Hands over `events`, appends to `commands`, and returns the room that is left. `waker` is woken once, when
    /// there are commands or the flow has changed enough to act on.
    pub fn exchange(
        &self,
        waker: &Waker,
        events: &mut Vec<Event<Arc<R>>>,
        commands: &mut Vec<Command<Arc<R>>>,
    ) -> Flow {
        let (messages, bytes) = events.iter().fold((0, 0), |(messages, bytes), event| match event {
            Event::Delivered(delivery) | Event::Returned(delivery) => (messages + 1, bytes + delivery.record.size()),
            Event::Found(_) => (messages + 1, bytes),
            _ => (messages, bytes),
        });
        let mut mail = self.mail.lock();
        let engine = if events.is_empty() { None } else { mail.engine.take() };
        mail.in_transit = (mail.in_transit.0 + messages, mail.in_transit.1 + bytes);
        hand_over(events, &mut mail.events);
        hand_over(&mut mail.commands, commands);
        mail.adapter.get_or_insert_with(|| waker.clone()).clone_from(waker);
        mail.seen = mail.room();
        let flow = mail.seen;
        drop(mail);
        engine.into_iter().for_each(Waker::wake);
        flow
    }

    /// [`exchange`](Self::exchange) for an adapter that holds no epoch, so that only [`Command::Close`] matters.
    /// Says whether it has come.
    pub fn exchange_while_idle(&self, waker: &Waker, events: &mut Vec<Event<Arc<R>>>) -> bool {
        let mut commands = Vec::new();
        self.exchange(waker, events, &mut commands);
        if commands.iter().any(|command| matches!(command, Command::Flush)) {
            self.exchange(waker, &mut vec![Event::Flushed], &mut commands);
        }
        commands.iter().any(|command| matches!(command, Command::Close))
    }

    /// Says that the adapter's epochs are still its own, and will be for this long. Once an adapter has said so, no
    /// call starts after that time until it says so again. So a process that was frozen checks before it carries on.
    pub fn vouch(&self, duration: Duration) {
        let (now, mut mail) = (Time::now(), self.mail.lock());
        let lapsed = std::mem::replace(&mut mail.vouched_until, now + duration) <= now;
        mail.engine.take_if(|_| lapsed).into_iter().for_each(Waker::wake);
    }

    /// Asks that closing may also take whatever the calls have left of their grace, since the broker is there.
    pub fn ask_for_time(&self) {
        self.mail.lock().wants_more_time = true;
    }

    /// Whether the engine is gone. An adapter with a thread of its own must then end it.
    pub fn is_abandoned(&self) -> bool {
        self.mail.lock().abandoned
    }
}

impl<R> EngineEnd<R> {
    /// Returns until when calls may start.
    pub fn receive(&self, waker: &Waker, events: &mut Vec<Event<Arc<R>>>) -> Time {
        let mut mail = self.mail.lock();
        hand_over(&mut mail.events, events);
        mail.flow = mail.room();
        mail.in_transit = (0, 0);
        mail.engine.get_or_insert_with(|| waker.clone());
        mail.vouched_until
    }

    pub fn wants_more_time(&self) -> bool {
        self.mail.lock().wants_more_time
    }

    pub fn send(&self, commands: &mut Vec<Command<Arc<R>>>, flow: Flow, idle: bool) {
        let urgent =
            commands.iter().any(|command| self.wake_on_ack || !matches!(command, Command::Ack(_) | Command::Parked(_)));
        let mut mail = self.mail.lock();
        hand_over(commands, &mut mail.commands);
        mail.flow = flow;
        let room = mail.room();
        let refill = !mail.seen.has_room()
            && room.has_room()
            && (idle || self.wake_on_ack || room.messages >= self.worthwhile_room);
        let adapter = if urgent || refill || room.intake != mail.seen.intake { mail.adapter.take() } else { None };
        drop(mail);
        adapter.into_iter().for_each(Waker::wake);
    }
}

impl<R> Drop for EngineEnd<R> {
    fn drop(&mut self) {
        let mut mail = self.mail.lock();
        mail.abandoned = true;
        mail.adapter.take().into_iter().for_each(Waker::wake);
    }
}

/// Moves everything across, by swapping where that saves the copy.
fn hand_over<T>(from: &mut Vec<T>, to: &mut Vec<T>) {
    if to.is_empty() { std::mem::swap(from, to) } else { to.append(from) }
}
