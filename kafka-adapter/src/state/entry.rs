//! The stored form of a waiting message in the retry topic.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use steadfast::adapter::{Attempts, RetryState, Ticket};

use crate::record::Content;

const FORMAT: u8 = 1;

/// Names an entry. It is never reused, so a tombstone ends this entry and no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub partition: i32,
    pub offset: i64,
    pub unique: u64,
}

/// Where an entry's writes go, and the part of its key that its record does not give.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub log_partition: i32,
    pub unique: u64,
}

/// Where one write to the retry topic is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub log_partition: i32,
    pub offset: i64,
}

/// An entry that was read back.
pub(crate) struct Entry {
    pub key: Key,
    pub state: RetryState,
    pub content: Content,
}

#[derive(Serialize, Deserialize)]
struct Value<'a> {
    format: u8,
    due: u64,
    attempts: String,
    content: Cow<'a, Content>,
}

impl Key {
    pub fn text(self, topic: &str, group: &str) -> String {
        let Self { partition, offset, unique } = self;
        format!("{topic}:{partition}:{offset}:{unique:016x}:{group}")
    }

    /// `None` unless it belongs to this topic and group.
    pub fn parse(text: &[u8], topic: &str, group: &str) -> Option<Self> {
        let mut fields = std::str::from_utf8(text).ok()?.strip_prefix(topic)?.strip_prefix(':')?.splitn(4, ':');
        let (partition, offset) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        let unique = u64::from_str_radix(fields.next()?, 16).ok()?;
        (fields.next()? == group).then_some(Self { partition, offset, unique })
    }
}

/// A source partition's entries are in log partition 0 or in the one with its own number, so one bit says which.
impl Location {
    pub fn ticket(self) -> Ticket {
        self.offset.cast_unsigned() << 1 | u64::from(self.log_partition != 0)
    }

    pub fn of_ticket(ticket: Ticket, partition: i32) -> Self {
        Self { log_partition: if ticket & 1 == 0 { 0 } else { partition }, offset: (ticket >> 1).cast_signed() }
    }
}

impl Entry {
    /// `None` unless it is an entry of this topic and group.
    pub fn read(key: &[u8], value: &[u8], topic: &str, group: &str) -> Option<Self> {
        let (key, (state, content)) = (Key::parse(key, topic, group)?, decode(value).ok()?);
        Some(Self { key, state, content })
    }
}

pub(crate) fn encode(state: RetryState, content: &Content) -> postcard::Result<Vec<u8>> {
    let (attempts, content) = (state.attempts.to_string(), Cow::Borrowed(content));
    postcard::to_allocvec(&Value { format: FORMAT, due: state.due, attempts, content })
}

/// An error reads on from "the entry".
pub(crate) fn decode(value: &[u8]) -> Result<(RetryState, Content), String> {
    if let Some(&format) = value.first().filter(|&&format| format != FORMAT) {
        return Err(format!("has format {format}; run the version of Steadfast that wrote it"));
    }
    let Value { due, attempts, content, .. } = postcard::from_bytes(value)
        .map_err(|error| format!("is damaged ({error}); save it, then write a tombstone for its key"))?;
    Ok((RetryState { attempts: Attempts::parse(&attempts).unwrap_or_default(), due }, content.into_owned()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::record::RawHeader;

    #[test]
    fn format_1_reads_and_writes_as_stored() {
        let stored =
            b"\x01\x80\xa0\xbb\xc4\xb1\x34\x112,1,3,9,0,12345,1\x52\x01\x0a\x01\x01k\x00\x02\x01h\x01\x00\x01\xff\x00";
        let (state, content) = decode(stored).unwrap();
        assert_eq!((state.attempts.spent(), state.due), (3, 1_800_003_309_568));
        let headers =
            vec![RawHeader { name: b"h".into(), value: Some(vec![]) }, RawHeader { name: vec![0xff], value: None }];
        assert_eq!(content, Content { offset: 41, timestamp: Some(5), key: Some(b"k".into()), payload: None, headers });
        assert_eq!(encode(state, &content).unwrap(), stored);
    }

    #[test]
    fn an_entry_belongs_to_one_topic_and_group() {
        let (key, stored) = (Key { partition: 3, offset: 41, unique: 7 }, "orders:3:41:0000000000000007:a:b");
        assert_eq!(key.text("orders", "a:b"), stored);
        assert_eq!(Key::parse(stored.as_bytes(), "orders", "a:b"), Some(key));
        for (text, topic, group) in [(stored, "orders", "a"), (stored, "order", "a:b"), ("junk", "junk", "")] {
            assert_eq!(Key::parse(text.as_bytes(), topic, group), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn content_survives_and_a_cut_entry_is_refused(
            offset: i64, key: Option<Vec<u8>>, payload: Option<Vec<u8>>,
            headers in prop::collection::vec(any::<(Vec<u8>, Option<Vec<u8>>)>(), 0..4), cut: prop::sample::Index,
        ) {
            let headers = headers.into_iter().map(|(name, value)| RawHeader { name, value }).collect();
            let content = Content { offset, timestamp: None, key, payload, headers };
            let value = encode(RetryState::default(), &content).unwrap();
            prop_assert_eq!(decode(&value).unwrap().1, content);
            prop_assert!(decode(&value[..cut.index(value.len())]).is_err());
        }
    }
}
