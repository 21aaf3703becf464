//! What a copy in one of the consumer's own queues records about itself. It is part of the stored format.

use std::sync::LazyLock;

use lapin::types::{AMQPValue, FieldTable};
use steadfast::adapter::{Attempts, RetryState};

use crate::topology::text;

/// A message that has come back unacknowledged this often may be what kills the process.
const SUSPECT_AFTER: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Trail {
    pub state: RetryState,
    /// How often it has come back unacknowledged since its last call ended.
    pub returns: u32,
    /// Only in the held queue.
    pub stamp: Option<Stamp>,
}

/// Tells copies of one message from those of others, and the newer from the older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// Its place in the source's order, and a random number that makes that unique.
    pub id: (i64, i64),
    /// 0 marks a probe, which stands for no message.
    pub version: i64,
    pub writer: Writer,
}

/// A random number for the process, and one for its channel. Both are zero if the writer kept nothing.
pub(crate) type Writer = (i64, i64);

pub(crate) fn new_writer() -> Writer {
    static PROCESS: LazyLock<i64> = LazyLock::new(|| fastrand::i64(1..));
    (*PROCESS, fastrand::i64(1..))
}

impl Trail {
    pub fn of(state: RetryState) -> Self {
        Self { state, ..Self::default() }
    }

    pub fn is_suspect(&self) -> bool {
        self.returns >= SUSPECT_AFTER || self.state.attempts.is_suspect()
    }

    pub fn write(&self, table: &mut FieldTable) {
        table.insert("due".into(), AMQPValue::LongLongInt(self.state.due.try_into().unwrap_or(i64::MAX)));
        table.insert("attempts".into(), text(&self.state.attempts.to_string()));
        if self.returns > 0 {
            table.insert("returns".into(), AMQPValue::LongLongInt(self.returns.into()));
        }
        if let Some(Stamp { id, version, writer }) = self.stamp {
            let numbers = [id.0, id.1, version, writer.0, writer.1].map(AMQPValue::LongLongInt);
            table.insert("stamp".into(), AMQPValue::FieldArray(numbers.to_vec().into()));
        }
    }

    /// What is missing or damaged reads as a fresh start.
    pub fn read(table: &FieldTable) -> Self {
        let field = |name: &str| table.inner().get(name);
        let number = |name| field(name)?.as_long_long_int();
        let attempts = || Attempts::parse(std::str::from_utf8(field("attempts")?.as_long_string()?.as_bytes()).ok()?);
        let stamp = || {
            let numbers = field("stamp")?.as_array()?.as_slice().iter().map(AMQPValue::as_long_long_int);
            let [place, unique, version, process, channel] = numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
            Some(Stamp { id: (place, unique), version, writer: (process, channel) })
        };
        let due = number("due").and_then(|due| due.try_into().ok()).unwrap_or(0);
        Self {
            state: RetryState { attempts: attempts().unwrap_or_default(), due },
            returns: number("returns").and_then(|returns| returns.try_into().ok()).unwrap_or(0),
            stamp: stamp(),
        }
    }
}

impl Stamp {
    /// For a message that is left to whichever consumer reads the held queue.
    pub fn unowned() -> Self {
        Self { id: (0, fastrand::i64(..)), version: 1, writer: Writer::default() }
    }
}
