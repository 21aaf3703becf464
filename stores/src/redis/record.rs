//! The stored format, and the script that applies requests to it.
//!
//! A key is the prefix and the id's hash in hex. A value is the format's number and a letter: `1h` and the token in
//! hex while it is held, then `1d`, or `1r` and the result.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Script, Value};
use steadfast::dedup::{Action, Answer, Request};

const SCRIPT: &str = include_str!("apply.lua");
static SCRIPT_HASH: LazyLock<String> = LazyLock::new(|| Script::new(SCRIPT).get_hash().to_owned());

pub(super) fn key(prefix: &str, request: &Request) -> String {
    format!("{prefix}{:032x}", u128::from_be_bytes(request.key.0))
}

/// Sending the script's text also puts it in the server's cache.
pub(super) fn command(keys: &[String], requests: &[Request], with_text: bool) -> Cmd {
    let mut command = Cmd::with_capacity(3 + 4 * keys.len(), 64 + 128 * keys.len());
    if with_text {
        command.arg("EVAL").arg(SCRIPT)
    } else {
        command.arg("EVALSHA").arg(&*SCRIPT_HASH)
    };
    command.arg(keys.len()).arg(keys);
    for request in requests {
        let claim = format!("1h{:016x}", request.token);
        command.arg(&claim);
        match &request.action {
            Action::Hold(lease) => command.arg(&claim).arg(millis(*lease)),
            Action::Complete { ttl, result: None } => command.arg("1d").arg(millis(*ttl)),
            Action::Complete { ttl, result: Some(result) } => {
                command.arg([b"1r", &result[..]].concat()).arg(millis(*ttl))
            }
            Action::Release => command.arg("").arg(0),
        };
    }
    command
}

/// The server refuses zero, and a time that overflows its clock.
fn millis(duration: Duration) -> u64 {
    duration.as_millis().clamp(1, 1 << 52) as u64
}

/// `None` for a value that this version did not write.
pub(super) fn answer(reply: &Value) -> Option<Answer> {
    match reply {
        Value::Int(1) => Some(Answer::Granted),
        Value::BulkString(value) => match value.as_slice() {
            [b'1', b'h', token @ ..] if token.len() == 16 => Some(Answer::Busy),
            b"1d" => Some(Answer::Done(None)),
            [b'1', b'r', result @ ..] => Some(Answer::Done(Some(result.to_vec()))),
            _ => None,
        },
        _ => None,
    }
}
