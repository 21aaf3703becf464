use bytesize::ByteSize;
use serde::Deserialize;

use super::check_range;
use crate::Error;

/// The most that a consumer holds in memory. At either bound its source waits.
///
/// The default is 50,000 messages and 32 MiB. On Kafka, 2,000,000 more can be parked: retries that have long to wait,
/// and the later messages of their keys, whose bodies are then only in the retry topic.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { messages = 50000, bytes = \"32MiB\" }")]
pub struct Buffer {
    pub(crate) messages: usize,
    bytes: ByteSize,
    pub(crate) parked: usize,
}

impl Default for Buffer {
    fn default() -> Self {
        Self { messages: 50_000, bytes: ByteSize::mib(32), parked: 2_000_000 }
    }
}

impl Buffer {
    /// The bound in messages.
    #[must_use]
    pub fn messages(self, messages: usize) -> Self {
        Self { messages, ..self }
    }

    /// The bound in bytes of keys, payloads and headers. The message that crosses it is still taken, and so is
    /// one parked message that is read back.
    #[must_use]
    pub fn bytes(self, bytes: u64) -> Self {
        Self { bytes: ByteSize(bytes), ..self }
    }

    /// The bound in parked messages, which take about 80 bytes each. Those that an earlier owner parked are always
    /// taken.
    #[must_use]
    pub fn parked(self, parked: usize) -> Self {
        Self { parked, ..self }
    }

    pub(crate) fn max_bytes(&self) -> usize {
        self.bytes.0.try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_range("buffer.messages", self.messages, 1..=100_000_000)?;
        check_range("buffer.parked", self.parked, 0..=1_000_000_000)?;
        check_range("buffer.bytes", self.bytes.0, 1024..=1 << 40)
    }
}
