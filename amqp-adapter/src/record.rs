use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use steadfast::adapter::{Epoch, Record};
use steadfast::{Header, Origin};

use crate::settings::Plan;

/// What a producer sent.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Content {
    pub exchange: ShortString,
    pub routing_key: ShortString,
    pub properties: BasicProperties,
    pub payload: Vec<u8>,
}

/// A delivery in the engine's hands.
pub struct AmqpRecord {
    pub(crate) plan: Arc<Plan>,
    pub(crate) epoch: Epoch,
    pub(crate) tag: u64,
    pub(crate) content: Content,
    /// The value of the key's header, as text if it is a number.
    key: OnceLock<Option<Vec<u8>>>,
}

impl AmqpRecord {
    pub(crate) fn new(plan: &Arc<Plan>, epoch: Epoch, tag: u64, content: Content) -> Arc<Self> {
        Arc::new(Self { plan: Arc::clone(plan), epoch, tag, content, key: OnceLock::new() })
    }

    fn header(&self, name: &str) -> Option<Vec<u8>> {
        let header = self.headers().into_iter().rfind(|header| header.name == name.as_bytes())?;
        header.value.map(Cow::into_owned)
    }
}

impl Content {
    pub fn headers(&self) -> impl Iterator<Item = (&ShortString, &AMQPValue)> {
        self.properties.headers().iter().flat_map(FieldTable::inner)
    }

    pub fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.properties.headers().as_ref()?.inner().get(name)
    }
}

impl Record for AmqpRecord {
    fn payload(&self) -> Option<&[u8]> {
        Some(&self.content.payload)
    }

    fn key(&self) -> Option<&[u8]> {
        let Some(name) = &self.plan.key_header else { return Some(self.content.routing_key.as_str().as_bytes()) };
        self.key.get_or_init(|| self.header(name)).as_deref()
    }

    /// A few properties come first, as headers, so that a header of the same name wins.
    fn headers(&self) -> Vec<Header<'_>> {
        let properties = &self.content.properties;
        let named = [
            ("content-type", properties.content_type()),
            ("content-encoding", properties.content_encoding()),
            ("message-id", properties.message_id()),
            ("correlation-id", properties.correlation_id()),
            ("reply-to", properties.reply_to()),
            ("type", properties.kind()),
        ];
        let named = named.into_iter().filter_map(|(name, value)| {
            Some(Header { name: name.as_bytes(), value: Some(value.as_ref()?.as_str().as_bytes().into()) })
        });
        // The broker's count of deliveries is not the producer's, and changes from call to call.
        let sent = self.content.headers().filter(|(name, _)| name.as_str() != crate::copy::DELIVERY_COUNT);
        named.chain(sent.map(|(name, value)| Header { name: name.as_str().as_bytes(), value: bytes(value) })).collect()
    }

    fn origin(&self) -> Origin<'_> {
        Origin { source: self.plan.source.as_str(), partition: None, offset: None }
    }

    fn size(&self) -> usize {
        let Content { routing_key, payload, properties, .. } = &self.content;
        routing_key.as_str().len() + payload.len() + table_size(properties.headers().as_ref())
    }
}

/// No less than a table's size on the wire.
pub(crate) fn table_size(table: Option<&FieldTable>) -> usize {
    table.into_iter().flat_map(FieldTable::inner).map(|(name, value)| 1 + name.as_str().len() + size(value)).sum()
}

fn size(value: &AMQPValue) -> usize {
    const TAG_AND_LENGTH: usize = 5;
    TAG_AND_LENGTH
        + match value {
            AMQPValue::LongString(text) => text.as_bytes().len(),
            AMQPValue::ByteArray(bytes) => bytes.as_slice().len(),
            AMQPValue::FieldArray(array) => array.as_slice().iter().map(size).sum(),
            AMQPValue::FieldTable(table) => table_size(Some(table)),
            _ => size_of::<u32>(),
        }
}

/// Text and bytes as they are, and other single values as text. Tables and arrays have no such form.
pub(crate) fn bytes(value: &AMQPValue) -> Option<Cow<'_, [u8]>> {
    let text = match value {
        AMQPValue::LongString(text) => return Some(text.as_bytes().into()),
        AMQPValue::ShortString(text) => return Some(text.as_str().as_bytes().into()),
        AMQPValue::ByteArray(bytes) => return Some(bytes.as_slice().into()),
        AMQPValue::FieldArray(_) | AMQPValue::FieldTable(_) | AMQPValue::Void => return None,
        AMQPValue::Boolean(value) => value.to_string(),
        AMQPValue::ShortShortInt(number) => number.to_string(),
        AMQPValue::ShortShortUInt(number) => number.to_string(),
        AMQPValue::ShortInt(number) => number.to_string(),
        AMQPValue::ShortUInt(number) => number.to_string(),
        AMQPValue::LongInt(number) => number.to_string(),
        AMQPValue::LongUInt(number) => number.to_string(),
        AMQPValue::LongLongInt(number) => number.to_string(),
        AMQPValue::Timestamp(seconds) => seconds.to_string(),
        AMQPValue::Float(number) => number.to_string(),
        AMQPValue::Double(number) => number.to_string(),
        AMQPValue::DecimalValue(number) => format!("{}e-{}", number.value, number.scale),
    };
    Some(text.into_bytes().into())
}
