use std::borrow::Cow;
use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::{Error, Message, Origin};

/// Something that identifies a message, alone or with other parts.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum IdPart {
    /// The value of the last header with this name.
    Header(String),
    /// A field of a JSON payload, by names joined with dots. A string counts as its text, `null` as missing, and
    /// anything else as it was written.
    Field(String),
    /// RabbitMQ's `message_id` property, or without one the header `message-id`.
    MessageId,
    /// The message's key. Alone, it makes every later message of a key a duplicate.
    Key,
    /// A Kafka record's topic, partition and offset. This drops redeliveries, but not what a producer sent twice. Its
    /// key and payload count too, since a topic that is made anew uses the same offsets.
    Position,
}

/// A hash of a consumer's name and a message's id, which is all that a store sees of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub [u8; 16]);

impl Key {
    /// The first half of the SHA-256 of the name, a byte 0xFF, and the id. Stored records depend on this.
    pub fn new(consumer: &str, id: &[u8]) -> Self {
        Self::finish(Self::begin(consumer, 0xFF).chain_update(id))
    }

    /// Neither 0xFF nor 0xFE can occur in the name, which is UTF-8.
    fn begin(consumer: &str, separator: u8) -> Sha256 {
        Sha256::new().chain_update(consumer).chain_update([separator])
    }

    fn finish(hash: Sha256) -> Self {
        Self(hash.finalize().first_chunk().copied().unwrap_or_default())
    }

    /// Several parts follow a byte 0xFE, each after its length.
    pub(super) fn of_parts(consumer: &str, parts: &[IdPart], message: &Message) -> Option<Self> {
        if let [only] = parts {
            return Some(Self::new(consumer, &only.read(message)?));
        }
        let add = |hash, part: &IdPart| Some(with_length(hash, &part.read(message)?));
        parts.iter().try_fold(Self::begin(consumer, 0xFE), add).map(Self::finish)
    }
}

fn with_length(hash: Sha256, bytes: &[u8]) -> Sha256 {
    hash.chain_update((bytes.len() as u64).to_be_bytes()).chain_update(bytes)
}

impl IdPart {
    fn read<'a>(&self, message: &'a Message) -> Option<Cow<'a, [u8]>> {
        let value = match self {
            Self::Header(name) => message.header(name)?,
            Self::Field(path) => field(message.payload(), path)?,
            // The property comes before any header of that name, which other messages may share.
            Self::MessageId => message.headers().into_iter().find(|header| header.name == b"message-id")?.value?,
            Self::Key => message.key()?.into(),
            Self::Position => {
                let Origin { source, partition, offset } = message.origin();
                let (partition, offset) = (partition?.to_be_bytes(), offset?.to_be_bytes());
                let parts =
                    [source.as_bytes(), &partition, &offset, message.key().unwrap_or_default(), message.payload()];
                parts.into_iter().fold(Sha256::new(), with_length).finalize().to_vec().into()
            }
        };
        Some(value).filter(|value| !value.is_empty())
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        match self {
            Self::Header(name) if name.trim().is_empty() => {
                Err(Error::setting("dedup.header", "is empty; name the header that holds the id, such as \"event-id\""))
            }
            Self::Field(path) if path.split('.').any(str::is_empty) || path.starts_with(['$', '/']) => {
                Err(Error::setting("dedup.field", "must be names joined by dots, such as \"payment.id\""))
            }
            _ => Ok(()),
        }
    }
}

/// Numbers stay as text, because two long ones can round to the same float.
fn field<'a>(payload: &'a [u8], path: &str) -> Option<Cow<'a, [u8]>> {
    let member = |json: &'a [u8], name: &str| {
        Some(serde_json::from_slice::<HashMap<String, &RawValue>>(json).ok()?.remove(name)?.get().as_bytes())
    };
    match path.split('.').try_fold(payload, member)? {
        b"null" => None,
        json => Some(serde_json::from_slice::<String>(json).map_or(json.into(), |text| text.into_bytes().into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_its_text_and_long_numbers_stay_apart() {
        let json = br#"{"a": {"text": "caf\u00e9", "long": 100000000000000000000000001, "none": null}, "b": 7}"#;
        let found = ["a.text", "a.long", "b", "a.none", "a.missing", "b.c"].map(|path| field(json, path));
        let found = found.map(|id| id.map(|id| String::from_utf8(id.into_owned()).unwrap()).unwrap_or_default());
        assert_eq!(found, ["café", "100000000000000000000000001", "7", "", "", ""]);
        assert_eq!(field(b"\xff not json", "a"), None);
    }

    #[test]
    fn the_stored_form_of_an_id_never_changes() {
        assert_eq!(u128::from_be_bytes(Key::new("billing", b"order-1").0), 0xd0fbd692dbce7224ac15aeba37d87b49);
    }
}
