//! The stored form of commit metadata. It holds only hints, so losing it costs only time.

use std::collections::BTreeMap;

const PREFIX: &str = "steadfast:1:";

/// For each partition of the retry topic to read, an offset below which no entry is live. Empty if unknown.
pub(crate) type Starts = BTreeMap<i32, i64>;

/// What one owner of a partition leaves for the next.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notes {
    /// How many owners in a row have died. An owner counts itself in advance.
    pub crashes: u32,
    pub starts: Starts,
    /// Which topic of its name the offset belongs to, or 0 if that is unknown.
    pub topic_id: u64,
}

/// It also covers the partition, and the `log`: the cluster and its retry topic. Notes about another would hide entries.
fn checksum(body: &str, log: &str, partition: i32) -> String {
    format!("{:08x}", crc32fast::hash(format!("{body}:{log}:{partition}").as_bytes()))
}

impl Notes {
    pub fn encode(&self, log: &str, partition: i32) -> String {
        let starts: Vec<_> = self.starts.iter().map(|(partition, offset)| format!("{partition}@{offset}")).collect();
        let body = format!("{PREFIX}{}:{}:{:016x}", self.crashes, starts.join(","), self.topic_id);
        format!("{body}:{}", checksum(&body, log, partition))
    }

    /// `None` if the metadata is damaged, or another program's or version's.
    pub fn decode(metadata: &[u8], log: &str, partition: i32) -> Option<Self> {
        let (body, sum) = std::str::from_utf8(metadata).ok()?.rsplit_once(':')?;
        let (crashes, rest) = body.strip_prefix(PREFIX)?.split_once(':')?;
        let (starts, topic_id) = rest.split_once(':')?;
        let topic_id = u64::from_str_radix(topic_id, 16).ok()?;
        let start = |text: &str| {
            let (partition, offset) = text.split_once('@')?;
            Some((partition.parse().ok()?, offset.parse().ok()?))
        };
        let starts = starts.split_terminator(',').map(start).collect::<Option<_>>()?;
        (sum == checksum(body, log, partition)).then_some(Self { crashes: crashes.parse().ok()?, starts, topic_id })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const STORED: &str = "steadfast:1:2:0@17,3@1024:00000000000000ab:17cf1ca4";

    #[test]
    fn format_1_reads_and_writes_as_stored() {
        let notes = Notes { crashes: 2, starts: [(0, 17), (3, 1024)].into(), topic_id: 0xab };
        assert_eq!(notes.encode("cluster-1:orders.billing.retry", 3), STORED);
        assert_eq!(Notes::decode(STORED.as_bytes(), "cluster-1:orders.billing.retry", 3), Some(notes));
        assert_eq!(Notes::decode(Notes::default().encode("r", 0).as_bytes(), "r", 0), Some(Notes::default()));
    }

    #[test]
    fn notes_about_another_partition_or_log_are_ignored() {
        assert_eq!(Notes::decode(STORED.as_bytes(), "cluster-1:orders.billing.retry", 4), None);
        assert_eq!(Notes::decode(STORED.as_bytes(), "renamed", 3), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn damage_is_noticed(at in 0..STORED.len(), flip in 1..=255_u8, junk: Vec<u8>) {
            let mut changed = STORED.as_bytes().to_vec();
            changed[at] ^= flip;
            for metadata in [&changed, &STORED.as_bytes()[..at], &junk] {
                prop_assert_eq!(Notes::decode(metadata, "cluster-1:orders.billing.retry", 3), None);
            }
        }
    }
}
