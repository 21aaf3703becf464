//! Publishes the orders, causes the trouble, and reports what the engine is seen to do about it.

use std::io;
use std::time::Duration;

use steadfast::testing::{MemoryBroker, TestMessage};
use steadfast::{BreakerState, Monitor, Stats, Status};

use super::ATTEMPTS;
use super::payments::{Call, Payments};
use super::screen::{Screen, Tone};

pub const ID_HEADER: &str = "event-id";
pub const ORDERS: u64 = 280;
/// One order is published in each.
const TICK: Duration = Duration::from_millis(50);
const CUSTOMERS: u64 = 40;
const REPEATED_ORDER: u64 = 42;
const REPEAT_AFTER_ORDER: u64 = 54;
const OUTAGE_AFTER_ORDER: u64 = 125;
/// The outage is ended by this count, not by the clock, so that a slow machine tells the same story.
const FAILED_PROBES: u32 = 3;

pub struct Story {
    broker: MemoryBroker,
    payments: Payments,
    monitor: Monitor,
    published: u64,
    /// The status at the last tick.
    seen: Status,
    outages: u32,
    failed_probes: u32,
    catching_up: bool,
}

impl Story {
    pub fn new(broker: MemoryBroker, payments: Payments, monitor: Monitor) -> Self {
        let seen = monitor.status();
        Self { broker, payments, monitor, published: 0, seen, outages: 0, failed_probes: 0, catching_up: false }
    }

    pub fn published(&self) -> u64 {
        self.published
    }

    pub fn outages(&self) -> u32 {
        self.outages
    }

    pub async fn tell(&mut self, screen: &mut Screen) -> io::Result<()> {
        screen.event(Tone::Plain, "flow", "orders arrive, 20 a second, and each is charged")?;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        for order in 1.. {
            ticks.tick().await;
            if order <= ORDERS {
                self.act(order, screen)?;
            }
            let status = self.monitor.status();
            self.report_calls(screen)?;
            self.report_changes(&status, screen)?;
            let backlog = self.backlog(&status.stats);
            screen.progress(self.published - backlog, ORDERS + 1, backlog, is_paused(&status))?;
            self.seen = status;
            if order >= ORDERS && backlog == 0 {
                break;
            }
        }
        Ok(())
    }

    fn act(&mut self, order: u64, screen: &mut Screen) -> io::Result<()> {
        self.publish(order);
        match order {
            REPEAT_AFTER_ORDER => {
                self.publish(REPEATED_ORDER);
                screen.event(Tone::Trouble, "duplicate", format!("the producer sends order {REPEATED_ORDER} again"))
            }
            OUTAGE_AFTER_ORDER => {
                self.payments.set_down(true);
                screen.event(Tone::Bad, "outage", "the payment service goes down")
            }
            _ => Ok(()),
        }
    }

    fn publish(&mut self, order: u64) {
        let message = TestMessage::new(payload(order)).key(format!("customer-{}", order % CUSTOMERS));
        self.broker.publish(message.header(ID_HEADER, order.to_string()));
        self.published += 1;
    }

    fn backlog(&self, stats: &Stats) -> u64 {
        self.published.saturating_sub(stats.succeeded + stats.duplicates + stats.dead_lettered)
    }

    fn report_calls(&mut self, screen: &mut Screen) -> io::Result<()> {
        for call in self.payments.take_calls() {
            match call {
                Call::Failed { order, attempt, error } => {
                    let text = format!("order {order}: {error} (attempt {attempt} of {ATTEMPTS})");
                    screen.event(Tone::Trouble, "failure", text)?;
                }
                Call::SucceededOnRetry { order } => {
                    screen.event(Tone::Good, "retry", format!("order {order} is charged on its delayed retry"))?;
                }
                Call::Refused if is_paused(&self.seen) => self.report_failed_probe(screen)?,
                Call::Refused => {}
            }
        }
        Ok(())
    }

    fn report_failed_probe(&mut self, screen: &mut Screen) -> io::Result<()> {
        let text = format!("still down; {} orders wait, and spend no attempts", self.backlog(&self.seen.stats));
        screen.event(Tone::Trouble, "probe", text)?;
        self.failed_probes += 1;
        if self.failed_probes == FAILED_PROBES {
            self.payments.set_down(false);
            screen.event(Tone::Plain, "outage", "the payment service comes back")?;
        }
        Ok(())
    }

    fn report_changes(&mut self, status: &Status, screen: &mut Screen) -> io::Result<()> {
        if status.stats.duplicates > self.seen.stats.duplicates {
            screen.event(Tone::Good, "dedup", "the copy is dropped, so nobody pays twice")?;
        }
        if status.stats.dead_lettered > self.seen.stats.dead_lettered
            && let Some(letter) = self.broker.dead_letters().pop()
        {
            let payload = String::from_utf8_lossy(&letter.message.payload);
            screen.event(Tone::Good, "dead letter", format!("{payload} is poison: set aside, with its error"))?;
        }
        match (is_paused(&self.seen), is_paused(status)) {
            (false, true) => {
                self.outages += 1;
                screen.event(Tone::Bad, "breaker", "open: consumption is paused, and only probes are sent")
            }
            (true, false) => {
                self.catching_up = true;
                screen.event(Tone::Good, "breaker", "closed: a probe succeeded, and consumption resumes")
            }
            // The order of this tick, and the one before it, may still be running.
            _ if self.catching_up && self.backlog(&status.stats) <= 2 => {
                self.catching_up = false;
                screen.event(Tone::Good, "flow", "the backlog is cleared")
            }
            _ => Ok(()),
        }
    }
}

pub fn payload(order: u64) -> String {
    format!(r#"{{"id":{order}}}"#)
}

fn is_paused(status: &Status) -> bool {
    status.breaker != BreakerState::Closed
}
