use std::borrow::Cow;

use crate::adapter::Reason;
use crate::{Header, Message};

/// A message to publish in a test.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TestMessage {
    /// The key.
    pub key: Option<Vec<u8>>,
    /// The payload.
    pub payload: Vec<u8>,
    /// The headers, by name and value.
    pub headers: Vec<(String, Vec<u8>)>,
    /// Whether its value is null, as a Kafka tombstone's is.
    pub is_tombstone: bool,
}

impl TestMessage {
    /// A message with this payload, and no key or headers.
    pub fn new(payload: impl Into<Vec<u8>>) -> Self {
        Self { payload: payload.into(), ..Self::default() }
    }

    /// A Kafka tombstone for this key.
    pub fn tombstone(key: impl Into<Vec<u8>>) -> Self {
        Self { is_tombstone: true, ..Self::default() }.key(key)
    }

    /// Sets the key.
    #[must_use]
    pub fn key(self, key: impl Into<Vec<u8>>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Adds a header.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub(super) fn borrowed_headers(&self) -> Vec<Header<'_>> {
        let headers = self.headers.iter();
        headers.map(|(name, value)| Header { name: name.as_bytes(), value: Some(Cow::Borrowed(value)) }).collect()
    }
}

impl<T> From<&Message<T>> for TestMessage {
    fn from(message: &Message<T>) -> Self {
        let owned = |header: Header<'_>| {
            (String::from_utf8_lossy(header.name).into_owned(), header.value.unwrap_or_default().into_owned())
        };
        Self {
            key: message.key().map(<[u8]>::to_vec),
            payload: message.payload().to_vec(),
            headers: message.headers().into_iter().map(owned).collect(),
            is_tombstone: message.is_tombstone(),
        }
    }
}

/// A message that ended in the dead letters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    /// What was published.
    pub message: TestMessage,
    /// Why it ended there.
    pub reason: Reason,
    /// The attempts that it spent.
    pub attempts: u32,
    /// The last error.
    pub error: String,
    /// The topic or queue that its reason sent it to, in place of the usual one.
    pub destination: Option<String>,
}
