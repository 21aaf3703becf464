//! The in-memory broker's adapter.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{Wake, Waker};

use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::DeadLetter;
use super::broker::{Interruption, MemoryRecord, State, Stored};
use super::side_queues::SideQueues;
use crate::Order;
use crate::adapter::{
    Cause, Command, Delivery, Epoch, Event, Flow, Lane, Letter, Link, Parked, Record, Waiting, WaitsIn,
};

#[derive(Default)]
struct Bell(Notify);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

struct Session {
    requeues: bool,
    order: Order,
    epoch: Epoch,
    revoking: bool,
    next_offset: i64,
    /// Requeued messages, by due time and offset.
    delayed: BTreeSet<(Instant, i64)>,
    last_was_retry: bool,
    side_queues: SideQueues,
    events: Vec<Event<Arc<MemoryRecord>>>,
    closed: bool,
}

pub(super) async fn serve(state: &watch::Sender<State>, waiting: WaitsIn, link: Link<MemoryRecord>) {
    let bell = Arc::new(Bell::default());
    let waker = Waker::from(Arc::clone(&bell));
    let mut changes = state.subscribe();
    let mut commands = Vec::new();
    let mut session = Session {
        requeues: waiting != WaitsIn::Engine && link.order == Order::None,
        order: link.order,
        epoch: 0,
        revoking: false,
        next_offset: 0,
        delayed: BTreeSet::new(),
        last_was_retry: false,
        side_queues: SideQueues::new(link.limits),
        events: Vec::new(),
        closed: false,
    };
    state.send_modify(|state| {
        if state.crashes > 0 && !session.requeues {
            session.events.push(Event::Crashes(state.crashes));
        }
        state.crashes += 1;
        session.begin_epoch(state);
    });
    link.health.started();
    while !session.closed {
        let mut flow = link.exchange(&waker, &mut session.events, &mut commands);
        let mut seen = (0, false);
        state.send_modify(|state| {
            commands.drain(..).for_each(|command| session.obey(state, command));
            session.interrupt(state);
            session.deliver(state, &mut flow);
            seen = (state.published, state.interruption.is_some());
        });
        // Our own change is no news, but another thread may have made one since.
        let news = {
            let state = changes.borrow_and_update();
            seen != (state.published, state.interruption.is_some())
        };
        if session.events.is_empty() && !session.closed && !news {
            let due = session.delayed.first().filter(|_| flow.has_room() && !session.revoking).map(|&(due, _)| due);
            tokio::select! {
                biased;
                () = bell.0.notified() => {}
                _ = changes.changed() => {}
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            }
        }
    }
}

impl Session {
    fn begin_epoch(&mut self, state: &mut State) {
        state.epochs += 1;
        (self.epoch, self.revoking, self.next_offset) = (state.epochs, false, 0);
        let delayed = state.messages.iter().filter(|(_, stored)| self.requeues && stored.aside.is_none());
        self.delayed = delayed.filter_map(|(&offset, stored)| Some((stored.waiting?.1, offset))).collect();
        self.side_queues.begin_epoch(state);
    }

    fn interrupt(&mut self, state: &mut State) {
        if self.revoking {
            return;
        }
        match state.interruption.take() {
            Some(Interruption::Rebalance) => self.events.push(Event::Revoked(vec![self.epoch])),
            // The engine may already have sent results for the lost epoch; they are in before its `Released`.
            Some(Interruption::Disconnect) => {
                self.events.extend([Event::Lost(vec![self.epoch]), Event::Revoked(vec![self.epoch])]);
            }
            None => return,
        }
        self.revoking = true;
    }

    fn obey(&mut self, state: &mut State, command: Command<Arc<MemoryRecord>>) {
        if let Command::Ack(record) | Command::Requeue(_, record, _) | Command::DeadLetter(_, record, _) = &command {
            self.side_queues.settle(record.offset);
        }
        let mut store = |record: &MemoryRecord, waiting: Waiting| {
            let due = Instant::now() + waiting.delay;
            state
                .messages
                .entry(record.offset)
                .and_modify(|it| (it.waiting, it.aside) = (Some((waiting.attempts, due)), None));
            due
        };
        match command {
            Command::Checkpoint(receipt, record, waiting) => {
                store(&record, waiting);
                self.events.push(Event::Checkpointed(receipt, record.offset.cast_unsigned()));
            }
            Command::Load(id, _, ticket) => {
                let stored = state.messages.get(&ticket.cast_signed());
                let loaded = |stored: &Stored| Some(Event::Loaded(id, Arc::clone(&stored.record), stored.waiting?.0));
                self.events.extend(stored.and_then(loaded));
            }
            Command::Flush => self.events.push(Event::Flushed),
            // There is only one partition, so a pause would let no other deliver.
            Command::Parked(_) | Command::Pause(_) | Command::Resume(_) => {}
            Command::Survived => state.crashes = 1,
            Command::Requeue(id, record, waiting) => {
                self.delayed.insert((store(&record, waiting), record.offset));
                self.events.push(Event::Stored(id));
            }
            Command::SetAside(id, record, attempts, queue) => {
                store(&record, Waiting { attempts, ..Waiting::default() });
                state.set_aside += 1;
                state.messages.entry(record.offset).and_modify(|stored| stored.aside = Some((queue, state.set_aside)));
                self.side_queues.push((queue, state.set_aside), record.offset);
                self.events.push(Event::Stored(id));
            }
            Command::Ack(record) => drop(state.messages.remove(&record.offset)),
            Command::DeadLetter(
                id,
                record,
                Letter { cause: Cause { reason, attempts, error }, destination, holds_key },
            ) => {
                if !holds_key {
                    state.messages.remove(&record.offset);
                }
                let destination = destination.map(|name| name.to_string());
                state.dead_letters.push(DeadLetter {
                    message: record.message.clone(),
                    reason,
                    attempts,
                    error,
                    destination,
                });
                self.events.push(Event::Stored(id));
            }
            Command::Released(_) => self.begin_epoch(state),
            Command::Close => (self.closed, state.crashes) = (true, state.crashes - 1),
        }
    }

    fn deliver(&mut self, state: &State, flow: &mut Flow) {
        let now = Instant::now();
        while flow.has_room()
            && !self.revoking
            && let Some(offset) = self.next(state, now)
        {
            let Some(stored) = state.messages.get(&offset) else { continue };
            let (record, epoch, size) = (Arc::clone(&stored.record), self.epoch, stored.record.size());
            let waiting = stored.waiting.map(|(attempts, due)| Waiting { attempts, delay: due - now });
            if let Some(Waiting { delay, .. }) = waiting.filter(|_| !self.requeues) {
                let lane = Lane::of(self.order, record.origin(), record.key());
                flow.spend(0);
                self.events.push(Event::Found(Parked { epoch, lane, size, ticket: offset.cast_unsigned(), delay }));
            } else {
                flow.spend(size);
                let event = if stored.aside.is_some() { Event::Returned } else { Event::Delivered };
                self.events.push(event(Delivery { record, epoch, waiting }));
            }
        }
    }

    /// Retries take turns with the source, as two subscriptions do, so that neither can keep the other out.
    fn next(&mut self, state: &State, now: Instant) -> Option<i64> {
        if std::mem::take(&mut self.last_was_retry)
            && let Some(offset) = self.next_unread(state)
        {
            return Some(offset);
        }
        if self.delayed.first().is_some_and(|&(due, _)| due <= now) {
            self.last_was_retry = true;
            return self.delayed.pop_first().map(|(_, offset)| offset);
        }
        if let Some(offset) = self.side_queues.next(state).filter(|_| self.requeues) {
            return Some(offset);
        }
        self.next_unread(state)
    }

    fn next_unread(&mut self, state: &State) -> Option<i64> {
        let mut unread = state.messages.range(self.next_offset..);
        let (&offset, _) = unread.find(|(_, stored)| !self.requeues || stored.waiting.is_none())?;
        self.next_offset = offset + 1;
        Some(offset)
    }
}
