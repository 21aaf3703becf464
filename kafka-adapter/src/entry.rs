//! The stored form of a waiting message in the retry topic.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use steadfast::adapter::{Attempts, RetryState};

use crate::record::Content;

const FORMAT: u8 = 1;

/// Where an entry lives. Its key is never reused, so a tombstone ends this entry and no other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub log_partition: i32,
    pub key: String,
}

/// An entry that was read back.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub address: Address,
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

pub(crate) fn key(topic: &str, partition: i32, offset: i64, unique: u64, group: &str) -> String {
    format!("{topic}:{partition}:{offset}:{unique:016x}:{group}")
}

/// The source partition of an entry with this key, if it belongs to this topic and group.
pub(crate) fn owner(key: &str, topic: &str, group: &str) -> Option<i32> {
    match key.splitn(5, ':').collect::<Vec<_>>()[..] {
        [its_topic, partition, _, _, its_group] if (its_topic, its_group) == (topic, group) => partition.parse().ok(),
        _ => None,
    }
}

pub(crate) fn encode(state: RetryState, content: &Content) -> postcard::Result<Vec<u8>> {
    let (attempts, content) = (state.attempts.to_string(), Cow::Borrowed(content));
    postcard::to_allocvec(&Value { format: FORMAT, due: state.due, attempts, content })
}

pub(crate) fn decode(address: Address, value: &[u8]) -> Result<Entry, String> {
    let key = address.key.escape_debug();
    if let Some(&format) = value.first().filter(|&&format| format != FORMAT) {
        return Err(format!("entry {key} has format {format}; run the version of Steadfast that wrote it"));
    }
    let Value { due, attempts, content, .. } = postcard::from_bytes(value)
        .map_err(|error| format!("entry {key} is damaged ({error}); save it, then write a tombstone for its key"))?;
    let state = RetryState { attempts: Attempts::parse(&attempts).unwrap_or_default(), due };
    Ok(Entry { address, state, content: content.into_owned() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::record::RawHeader;

    fn address() -> Address {
        Address { log_partition: 0, key: key("orders", 3, 41, 7, "a:b") }
    }

    #[test]
    fn format_1_reads_and_writes_as_stored() {
        let stored =
            b"\x01\x80\xa0\xbb\xc4\xb1\x34\x0f2,1,3,9,0,12345\x52\x01\x0a\x01\x01k\x00\x02\x01h\x01\x00\x01\xff\x00";
        let Entry { state, content, .. } = decode(address(), stored).unwrap();
        assert_eq!((state.attempts.spent(), state.due), (3, 1_800_003_309_568));
        let headers =
            vec![RawHeader { name: b"h".into(), value: Some(vec![]) }, RawHeader { name: vec![0xff], value: None }];
        assert_eq!(content, Content { offset: 41, timestamp: Some(5), key: Some(b"k".into()), payload: None, headers });
        assert_eq!(encode(state, &content).unwrap(), stored);
    }

    #[test]
    fn an_entry_belongs_to_one_topic_and_group() {
        let key = address().key;
        assert_eq!(key, "orders:3:41:0000000000000007:a:b");
        assert_eq!(owner(&key, "orders", "a:b"), Some(3));
        assert_eq!([owner(&key, "orders", "a"), owner(&key, "order", "a:b"), owner("junk", "junk", "")], [None; 3]);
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
            prop_assert_eq!(decode(address(), &value).unwrap().content, content);
            prop_assert!(decode(address(), &value[..cut.index(value.len())]).is_err());
        }
    }
}
