use std::borrow::Cow;
use std::ffi::CStr;
use std::hash::BuildHasher;
use std::ptr;
use std::sync::Arc;

use foldhash::quality::FixedState;
use rdkafka::Message;
use rdkafka::bindings::{rd_kafka_header_get_all, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;
use serde::{Deserialize, Serialize};
use steadfast::adapter::{Epoch, Record};
use steadfast::{Header, Origin};

use crate::settings::Route;

/// What a producer sent. Retry entries store it, so its fields and their order are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Content {
    pub offset: i64,
    pub timestamp: Option<i64>,
    #[serde(with = "serde_bytes")]
    pub key: Option<Vec<u8>>,
    #[serde(with = "serde_bytes")]
    pub payload: Option<Vec<u8>>,
    pub headers: Vec<RawHeader>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RawHeader {
    #[serde(with = "serde_bytes")]
    pub name: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub value: Option<Vec<u8>>,
}

/// A record in the engine's hands. It is a copy, because a borrowed one would pin its whole fetch in memory.
#[derive(Debug)]
pub struct KafkaRecord {
    pub(crate) route: Arc<Route>,
    pub(crate) partition: i32,
    pub(crate) epoch: Epoch,
    /// Unique within its epoch, which an offset is not once entries have been restored.
    pub(crate) serial: u64,
    pub(crate) content: Content,
}

impl KafkaRecord {
    pub(crate) fn place(&self) -> (i64, u64) {
        (self.content.offset, self.serial)
    }
}

impl Content {
    pub fn copy(message: &BorrowedMessage<'_>, buffers: Self) -> Self {
        Self {
            offset: message.offset(),
            timestamp: message.timestamp().to_millis(),
            key: message.key().map(|key| refill(buffers.key, key)),
            payload: message.payload().map(|payload| refill(buffers.payload, payload)),
            headers: copy_headers(message),
        }
    }

    pub fn size(&self) -> usize {
        let len = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
        let headers: usize = self.headers.iter().map(|header| header.name.len() + len(&header.value)).sum();
        len(&self.key) + len(&self.payload) + headers
    }

    /// Tells it from another record at the same offset. It is never stored.
    pub fn fingerprint(&self) -> u64 {
        FixedState::default().hash_one(self)
    }
}

/// A buffer that is far too large is not used, since the bound on memory counts only what is in it.
fn refill(buffer: Option<Vec<u8>>, bytes: &[u8]) -> Vec<u8> {
    let roomy = bytes.len().max(16) * 2;
    let mut buffer = buffer.filter(|buffer| (bytes.len()..=roomy).contains(&buffer.capacity())).unwrap_or_default();
    bytes.clone_into(&mut buffer);
    buffer
}

/// rdkafka's safe accessors panic on a header name that is not UTF-8.
#[allow(unsafe_code)]
fn copy_headers(message: &BorrowedMessage<'_>) -> Vec<RawHeader> {
    let mut list = ptr::null_mut();
    // SAFETY: the message outlives this call, and owns the list.
    if unsafe { rd_kafka_message_headers(message.ptr(), &mut list) } != NO_ERROR {
        return Vec::new();
    }
    let header = |index| {
        let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
        // SAFETY: on success `name` is a C string and `value` is null or `size` bytes, which the message keeps alive.
        unsafe {
            (rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut size) == NO_ERROR).then(|| RawHeader {
                name: CStr::from_ptr(name).to_bytes().to_vec(),
                value: (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size).to_vec()),
            })
        }
    };
    (0..).map_while(header).collect()
}

impl Record for KafkaRecord {
    fn payload(&self) -> Option<&[u8]> {
        self.content.payload.as_deref()
    }

    fn key(&self) -> Option<&[u8]> {
        self.content.key.as_deref()
    }

    fn headers(&self) -> Vec<Header<'_>> {
        let headers = self.content.headers.iter();
        headers.map(|header| Header { name: &header.name, value: header.value.as_deref().map(Cow::Borrowed) }).collect()
    }

    fn origin(&self) -> Origin<'_> {
        Origin { source: &self.route.source, partition: Some(self.partition), offset: Some(self.content.offset) }
    }

    fn size(&self) -> usize {
        self.content.size()
    }
}
