//! Finds a node that answers, and paces the attempts.

use std::time::Duration;

pub(crate) use crate::fault::{Fault, FaultKind};
use crate::nodes::address;
use crate::settings::Plan;
pub(crate) use crate::socket::Connection;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// Tries each node once. It is a refusal only if they all refuse.
pub(crate) async fn connect(plan: &Plan, name: String) -> Result<Connection, Fault> {
    let mut faults = Vec::new();
    for (place, uri) in plan.nodes.in_turn().collect::<Vec<_>>() {
        let limit = uri.query.connection_timeout().unwrap_or(CONNECT_TIMEOUT);
        match within(limit, Connection::open(uri, &plan.tls, &name)).await {
            Ok(connection) => {
                plan.nodes.prefer(place);
                return Ok(connection);
            }
            Err(fault) => faults.push((place, address(uri), fault)),
        }
    }
    // In one order, so that the same trouble is logged once.
    faults.sort_by_key(|(place, ..)| *place);
    let all_refuse = faults.iter().all(|(.., fault)| fault.kind == FaultKind::Refused);
    let text = match &faults[..] {
        [(.., only)] => only.text.clone(),
        _ => faults.iter().map(|(_, node, fault)| format!("{node}: {}", fault.text)).collect::<Vec<_>>().join(" | "),
    };
    Err(if all_refuse { Fault::refused(text) } else { Fault::passing(text) })
}

pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    tokio::time::timeout(limit, work).await.map_err(|_| Fault::passing(format!("no answer within {limit:?}")))?
}

/// The wait before trying again, after this many failures in a row. Jitter keeps replicas from returning together.
pub(crate) fn retry_wait(failures: u32) -> Duration {
    FIRST_WAIT.saturating_mul(2_u32.saturating_pow(failures)).min(LONGEST_WAIT).mul_f64(1.0 - fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_a_cap_and_stay_spread_there() {
        for (failures, longest) in [(0, FIRST_WAIT), (3, FIRST_WAIT * 8), (u32::MAX, LONGEST_WAIT)] {
            let waits: Vec<_> = (0..200).map(|_| retry_wait(failures)).collect();
            assert!(waits.iter().all(|wait| (longest / 2..=longest).contains(wait)));
            assert!(
                waits.iter().any(|wait| *wait < longest * 3 / 4) && waits.iter().any(|wait| *wait > longest * 3 / 4)
            );
        }
    }
}
