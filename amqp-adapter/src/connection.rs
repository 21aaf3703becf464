//! Opening connections, and telling the failures that pass from those that last.

use std::time::Duration;

use lapin::protocol::{AMQPErrorKind, AMQPHardError, AMQPSoftError};
use lapin::{Connection, ConnectionProperties, ErrorKind};

use crate::settings::Plan;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// Why talking to the broker failed.
#[derive(Debug)]
pub(crate) struct Fault {
    pub text: String,
    pub kind: FaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FaultKind {
    Passing,
    /// The broker said no, and would again.
    Refused,
    /// The client could not parse what the broker sent.
    Unreadable,
}

impl Fault {
    pub fn passing(text: impl Into<String>) -> Self {
        Self { text: text.into(), kind: FaultKind::Passing }
    }
}

impl From<lapin::Error> for Fault {
    fn from(error: lapin::Error) -> Self {
        if matches!(error.kind(), ErrorKind::ParsingError(_)) {
            return Self { text: "its answer could not be parsed".to_owned(), kind: FaultKind::Unreadable };
        }
        let ErrorKind::ProtocolError(refusal) = error.kind() else { return Self::passing(error.to_string()) };
        let remedy = match refusal.kind() {
            AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED) | AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED) => {
                "check the account, its password, the virtual host and the account's permissions"
            }
            AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND) => "declare the queue, or correct `queue`",
            AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) => "empty and delete that queue, or set `prefix`",
            _ => return Self::passing(error.to_string()),
        };
        Self { text: format!("{}; {remedy}", refusal.get_message()), kind: FaultKind::Refused }
    }
}

/// lapin's own recovery stays off: it restarts delivery tags unannounced, so an old ack would settle a new message.
pub(crate) async fn connect(plan: &Plan, name: String) -> Result<Connection, Fault> {
    let connecting =
        Connection::connect_uri(plan.uri.clone(), ConnectionProperties::default().with_connection_name(name.into()));
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
    Ok(connected.map_err(|_| Fault::passing(format!("no answer within {CONNECT_TIMEOUT:?}")))??)
}

/// The wait before trying again, after this many failures in a row.
pub(crate) fn retry_wait(failures: u32) -> Duration {
    FIRST_WAIT.saturating_mul(2_u32.saturating_pow(failures)).min(LONGEST_WAIT)
}
