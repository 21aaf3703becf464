//! `steadfast demo`: the real engine on the in-memory broker, in real time, against a pretend payment service.

mod payments;
mod screen;
mod story;
mod totals;

use std::pin::pin;
use std::time::Duration;

use steadfast::testing::MemoryBroker;
use steadfast::{Breaker, Consumer, Dedup, Downstream, Retry};
use tokio::sync::oneshot;

use crate::Outcome;
use payments::Payments;
use screen::Screen;
use story::Story;
use totals::Totals;

const ATTEMPTS: u32 = 3;
const DEADLINE: Duration = Duration::from_secs(27);

pub async fn run() -> Outcome {
    let (broker, payments) = (MemoryBroker::log(), Payments::default());
    let breaker = Breaker::default().open_for(Duration::from_secs(1)).max_open_for(Duration::from_secs(1));
    let runner = Consumer::new("billing", broker.clone())
        .retry(Retry::exponential(Duration::from_millis(400)).attempts(ATTEMPTS))
        .downstream(Downstream::new("payments").concurrency(8).breaker(breaker))
        .dedup(Dedup::header(story::ID_HEADER))
        .grace(Duration::from_secs(1))
        .json({
            let payments = payments.clone();
            |order| payments.charge(order)
        });

    let mut screen = Screen::open()?;
    let mut story = Story::new(broker.clone(), payments.clone(), runner.monitor());
    let (stop, stopped) = oneshot::channel::<()>();
    let mut consumer = pin!(runner.run_until(stopped));
    tokio::select! {
        ended = &mut consumer => return Err(ended.map_or_else(Into::into, |_| "the consumer stopped early".into())),
        // Past the deadline, the totals show what is missing.
        told = tokio::time::timeout(DEADLINE, story.tell(&mut screen)) => told.unwrap_or(Ok(()))?,
    }
    drop(stop);
    let totals = Totals {
        published: story.published(),
        outages: story.outages(),
        stats: consumer.await?,
        charges: payments.charges(),
        dead_letters: broker.dead_letters(),
    };
    let checks = totals.checks();
    screen.close(&checks)?;
    if checks.iter().all(|check| check.holds) { Ok(()) } else { Err("the demo's totals do not add up".into()) }
}
