//! The pretend downstream, and the handler that calls it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use steadfast::{Failure, Message};

/// These orders fail once.
pub const FLAKY: [u64; 2] = [14, 30];
/// This order always fails.
pub const POISON: u64 = 70;
const LATENCY: Duration = Duration::from_millis(40);

#[derive(Deserialize)]
pub struct Order {
    id: u64,
}

/// A call that is worth telling about.
pub enum Call {
    Failed { order: u64, attempt: u32, error: &'static str },
    SucceededOnRetry { order: u64 },
    Refused,
}

#[derive(Clone, Default)]
pub struct Payments(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    down: bool,
    failed_before: BTreeSet<u64>,
    charges: Vec<u64>,
    untold: Vec<Call>,
}

impl Payments {
    pub async fn charge(self, message: Message<Order>) -> Result<(), Failure> {
        tokio::time::sleep(LATENCY).await;
        let (order, attempt) = (message.id, message.attempt());
        let mut state = self.0.lock();
        if state.down {
            state.untold.push(Call::Refused);
            return Err(Failure::unavailable("connection refused"));
        }
        if order == POISON || (FLAKY.contains(&order) && state.failed_before.insert(order)) {
            let error = if order == POISON { "unknown currency" } else { "database is busy" };
            state.untold.push(Call::Failed { order, attempt, error });
            return Err(Failure::retry(error));
        }
        if state.failed_before.contains(&order) {
            state.untold.push(Call::SucceededOnRetry { order });
        }
        state.charges.push(order);
        Ok(())
    }

    pub fn set_down(&self, down: bool) {
        self.0.lock().down = down;
    }

    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.0.lock().untold)
    }

    /// The id of the order behind each charge.
    pub fn charges(&self) -> Vec<u64> {
        self.0.lock().charges.clone()
    }
}
